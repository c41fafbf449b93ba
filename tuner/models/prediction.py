"""Predictions for files and directories, as `tuner predict` lists them."""

import itertools
import logging
import os
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tuner.data.images import is_image_file
from tuner.errors import InputError
from tuner.models.classifier import BATCH_SIZE, Classifier

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    """One row of `tuner predict`. An unreadable file has no prediction and no probability."""

    file: str
    prediction: str | None
    probability: float | None


def predict_paths(model: Classifier, paths: Iterable[str | Path]) -> list[Prediction]:
    """Classify image files, the images under directories, and the rows of `.npy` arrays.

    Raises:
        InputError: If no input is readable.
    """
    predictions = []
    samples = (sample for file in _list_files(paths) for sample in _load_samples(model, file))
    for batch in itertools.batched(samples, BATCH_SIZE, strict=False):
        arrays = [array for _, array in batch if array is not None]
        probabilities, indices = model.probabilities(arrays).max(1)
        results = zip(indices.tolist(), probabilities.tolist(), strict=True)
        for name, array in batch:
            index, probability = (None, None) if array is None else next(results)
            class_name = None if index is None else model.classes[index]
            predictions.append(Prediction(name, class_name, probability and round(probability, 6)))
    if not any(row.probability for row in predictions):
        raise InputError(
            "no readable input was found; give images, directories of them, or .npy arrays"
        )
    return predictions


def _list_files(paths: Iterable[str | Path]) -> Iterator[str]:
    for path in map(str, paths):
        if not Path(path).is_dir():
            yield path
            continue
        visited = set()
        for parent, directories, names in os.walk(path, followlinks=True):
            visited.add(os.path.realpath(parent))
            directories[:] = sorted(
                name
                for name in directories
                if not name.startswith((".", "__MACOSX"))
                and os.path.realpath(Path(parent, name)) not in visited
            )
            for name in sorted(names):
                if is_image_file(name) and not name.startswith("."):
                    yield str(Path(parent, name))


def _load_samples(model: Classifier, file: str) -> Iterator[tuple[str, np.ndarray | None]]:
    """Yield each sample's name, and its resized pixels or features; None if it is unreadable."""
    samples: Iterable[tuple[str, Any]] = [(file, file)]
    if file.lower().endswith(".npy"):
        try:
            rows = model.list_samples(np.load(file, mmap_mode="r"))
            samples = ((f"{file}[{index}]", row) for index, row in enumerate(rows))
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            logger.warning("%s cannot be read as an array (%s)", file, error)
            samples = []
            yield file, None
    for name, sample in samples:
        try:
            yield name, model.load_sample(sample)
        except InputError as error:
            logger.warning("%s", error if name == file else f"{name}: {error}")
            yield name, None
