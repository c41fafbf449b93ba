"""Saving arrays or a torch Dataset from memory, so that a study can name them as its source."""

import csv
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tuner.data.sources.base import SourceSplit
from tuner.data.sources.torch_dataset import convert_to_numpy, read_dataset
from tuner.errors import InputError
from tuner.fileio import atomic_write, hash_json

_LOCATION = "data.source"


def save_in_memory_source(source: Any, cache_directory: Path) -> str:
    """Save `source` under a name derived from its content, unless that file exists.

    Args:
        source: A pair `(x, y)`; a dict with the keys of a .npz source, such as `x_train`; or a
            torch Dataset of (input, label). Arrays may also be tensors, lists or pandas objects.
        cache_directory: The file is written to its subdirectory `sources`.

    Returns:
        The absolute path to use as `data.source`: a .npz file, or a label table for a Dataset
        whose images differ in size or mode.

    Raises:
        InputError: If `source` has another type, or an array or item is invalid.
    """
    directory = cache_directory.absolute() / "sources"
    if isinstance(source, tuple | list) and len(source) == 2:
        source = {"x_train": source[0], "y_train": source[1]}
    is_sequence = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if isinstance(source, Mapping):
        arrays = {str(key): _convert_array(str(key), value) for key, value in source.items()}
    elif is_sequence and not hasattr(source, "shape"):
        part = read_dataset(source, _LOCATION, "dataset").parts["train"]
        if (inputs := _stack_inputs(part)) is None:
            return _save_image_files(part, directory)
        arrays = {"x_train": inputs, "y_train": np.array(part.labels)}
    else:
        raise InputError(
            f"{_LOCATION} has the type {type(source).__name__}; expected a path, a pair (x, y), "
            "a dict of arrays or a torch Dataset with a length"
        )
    contents = {
        key: [array.dtype.str, array.shape, hashlib.sha256(array.ravel().view("u1")).hexdigest()]
        for key, array in arrays.items()
    }
    path = directory / f"memory-{hash_json(contents)}.npz"
    if not path.exists():
        with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
    return str(path)


def _convert_array(key: str, value: Any) -> np.ndarray:
    """Return `value` in a form that the .npz reader accepts: images become uint8 (N, H, W, C)."""
    try:
        array = convert_to_numpy(value.toarray() if hasattr(value, "toarray") else value)
        if array.dtype.hasobject and array.ndim == 2 and array.shape[1] > 1:
            array = array.astype(np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{_LOCATION}: {key} is not a rectangular numeric array ({error}); encode text columns "
            "as numbers, and pass images of different sizes as a Dataset"
        ) from error
    if array.dtype.hasobject:
        import pandas as pd

        return np.where(pd.isna(array), "", array).astype(str)
    if array.ndim < 3 or not len(array):
        return np.ascontiguousarray(array)
    items = [(image, 0) for image in (value if hasattr(value, "detach") else array)]
    part = read_dataset(items, f"{_LOCATION}: {key}", key).parts["train"]
    return np.stack([np.asarray(image) for image in part.items()])


def _stack_inputs(part: SourceSplit) -> np.ndarray | None:
    """Return the inputs as one array, or None if they are images of mixed or unusual formats."""
    if len(part.shapes or ()) > 1:
        if part.is_features:
            raise InputError(f"{_LOCATION} has feature vectors of different lengths; pad them")
        return None
    arrays = []
    for item in part.items():
        if isinstance(item, Image.Image):
            if item.mode not in ("L", "RGB") or item.has_transparency_data:
                return None
            item = ImageOps.exif_transpose(item)
        arrays.append(np.asarray(item))
    return np.stack(arrays)


def _save_image_files(part: SourceSplit, parent: Path) -> str:
    """Write each image losslessly, then their label table, whose existence marks completion."""
    table_path = parent / f"memory-{hash_json([part.fingerprint(), part.labels])}" / "labels.csv"
    if not table_path.exists():
        rows = [("file", "label")]
        for index, (image, label) in enumerate(zip(part.items(), part.labels, strict=True)):
            assert isinstance(image, Image.Image)
            suffix = "tiff" if image.mode in ("CMYK", "F", "I", "YCbCr") else "png"
            rows.append((name := f"{index}.{suffix}", label))
            with atomic_write(table_path.with_name(name)) as temporary_path:
                ImageOps.exif_transpose(image).save(temporary_path, suffix)
        with atomic_write(table_path) as path, path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
    return str(table_path)
