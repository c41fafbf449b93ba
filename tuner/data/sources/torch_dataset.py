"""A torch Dataset of (input, label), which the user's function `file.py:name` returns."""

import hashlib
import operator
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from tuner.data.images import MAX_PIXELS, convert_features, convert_to_pillow, make_too_large_error
from tuner.data.scanning import get_image_shape
from tuner.data.sources.base import Source, SourceSplit, make_item_names
from tuner.errors import InputError
from tuner.user_code import load_reference, split_reference

_DETERMINISM_SAMPLE_COUNT = 16
# In 8-bit levels. float32 rounding stays far below it.
_LEVEL_TOLERANCE = 0.05
_MAX_TRANSFORM_DEPTH = 5

Input = Image.Image | np.ndarray
"""An image, or a feature vector."""


class _NormalizedImageError(Exception):
    """A float image has values outside [0, 1]."""


@dataclass(frozen=True)
class _Normalization:
    """Per-channel constants such that `value * std + mean` is in [0, 1]."""

    mean: np.ndarray
    std: np.ndarray
    is_inferred: bool


def read_torch_dataset(reference: str) -> Source:
    """Read the Dataset that the function `reference` returns, as a training split.

    Raises:
        InputError: If the function fails, or the Dataset is empty, random or has invalid items.
    """
    function = load_reference(reference)
    try:
        dataset = function()
        len(dataset)
    except Exception as error:
        raise InputError(
            f"{reference} gave no Dataset ({type(error).__name__}: {error}); "
            "it should take no arguments and return a Dataset with a length"
        ) from error
    return read_dataset(dataset, reference, split_reference(reference)[1])


def read_dataset(dataset: Any, location: str, name: str) -> Source:
    """Read `dataset` as a training split, undoing any per-channel normalization of its images.

    Every item is read, since only the pixels show whether the underlying files have changed.

    Args:
        location: Identifies `dataset` in error messages.
        name: The prefix of the sample names, as in `name[0]`.
    """
    if len(dataset) == 0:
        raise InputError(f"{location} is an empty Dataset; check where it reads from")
    for index in range(min(len(dataset), _DETERMINISM_SAMPLE_COUNT)):
        with _translate_errors(location, index):
            first, second = (_read_item(dataset, index)[0] for _ in range(2))
        if np.asarray(first).tobytes() != np.asarray(second).tobytes():
            raise InputError(
                f"{location} gives a different image each time; remove its random transforms, "
                "and augment with training.augment"
            )
    with suppress(_NormalizedImageError):
        return Source({"train": _read_split(dataset, location, name, None)})
    part = _read_split(dataset, location, name, _find_normalization(dataset, location))
    return Source({"train": part}, [f"Undid the normalization of the images of {name}"])


def _read_split(
    dataset: Any, location: str, name: str, normalization: _Normalization | None
) -> SourceSplit:
    def iterate_samples() -> Iterator[tuple[Input, str]]:
        for index in range(len(dataset)):
            with _translate_errors(location, index):
                value, label = _read_item(dataset, index)
                sample = _convert_input(value, normalization)
            yield sample, label

    labels, shapes, hasher = [], set[tuple[int, ...]](), hashlib.sha256()
    for sample, label in iterate_samples():
        labels.append(label)
        if isinstance(sample, np.ndarray):
            shapes.add(sample.shape)
        else:
            shapes.add(shape := get_image_shape(sample))
            hasher.update(repr((shape, sample.mode, sample.getpalette(), sample.info)).encode())
        hasher.update(sample.tobytes())
    names = make_item_names(name, len(labels))
    return SourceSplit(
        names, labels, lambda: (sample for sample, _ in iterate_samples()), hasher.hexdigest, shapes
    )


@contextmanager
def _translate_errors(location: str, index: int) -> Iterator[None]:
    try:
        yield
    except _NormalizedImageError:
        raise
    except Image.DecompressionBombError:
        raise make_too_large_error(f"{location}, item {index},") from None
    except Exception as error:
        raise InputError(
            f"{location}, item {index}: {type(error).__name__}: {error}; each item should be "
            "(image, label), where the image is a Pillow image, an array or a feature vector"
        ) from error


def _read_item(dataset: Any, index: int) -> tuple[Input, str]:
    """Return an item's Pillow image or channels-last array, and its label."""
    value, label = dataset[index]
    label = _convert_label(label, getattr(dataset, "classes", None))
    if isinstance(value, Image.Image):
        if value.width * value.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        value.load()
        return value, label
    array = convert_to_numpy(value)
    if array.ndim == 3 and array.shape[0] <= 4 and (hasattr(value, "detach") or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    return (array[..., None] if array.ndim == 2 else array), label


def convert_to_numpy(value: Any) -> np.ndarray:
    """Return a tensor on any device, or any other array-like, as a NumPy array."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    # NumPy has no bfloat16.
    return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()


def _convert_input(value: Input, normalization: _Normalization | None) -> Input:
    if isinstance(value, Image.Image):
        return value
    if value.ndim == 1:
        return convert_features(value, "features")
    if value.dtype.kind == "f":
        if not np.isfinite(value).all():
            raise ValueError("the image has NaN or infinite values")
        if normalization is not None:
            value = value * normalization.std + normalization.mean
        elif not 0 <= value.min() <= value.max() <= 1:
            raise _NormalizedImageError
        levels = np.rint(value * 255)
        is_inferred = normalization is not None and normalization.is_inferred
        if is_inferred and np.abs(levels - value * 255).max() > _LEVEL_TOLERANCE:
            raise ValueError(
                "the image is normalized by unknown constants, and its range does not reveal "
                "them. Remove the normalization, or use torchvision's Normalize as its transform"
            )
        value = levels.astype(np.uint8)
    if value.dtype != np.uint8 or value.ndim != 3:
        raise ValueError(f"the image is {value.dtype} of shape {value.shape}")
    if value.shape[0] * value.shape[1] > MAX_PIXELS:
        raise Image.DecompressionBombError
    return convert_to_pillow(value)


def _find_normalization(dataset: Any, location: str) -> _Normalization:
    """Return the constants of the Dataset's Normalize transform, or else infer them.

    Inference assumes that each channel's extremes are 0 and 255. `_convert_input` verifies it.
    """
    low, high = np.array(np.inf), np.array(-np.inf)
    for index in range(len(dataset)):
        with _translate_errors(location, index):
            array = np.asarray(_read_item(dataset, index)[0])
            low, high = np.fmin(low, array.min((0, 1))), np.fmax(high, array.max((0, 1)))
    if len(constants := set(_find_normalize_constants(dataset, _MAX_TRANSFORM_DEPTH))) == 1:
        mean, std = map(np.array, constants.pop())
        if len(mean) in (1, len(low)) and len(std) in (1, len(low)):
            extremes = 255 * (np.stack([low, high]) * std + mean)
            if np.abs(extremes - extremes.clip(0, 255)).max() <= _LEVEL_TOLERANCE:
                return _Normalization(mean, std, is_inferred=False)
    std = 1 / np.where(high > low, high - low, 1)
    return _Normalization(-low * std, std, is_inferred=True)


def _find_normalize_constants(value: Any, depth: int) -> Iterator[tuple[tuple[float, ...], ...]]:
    """Yield the mean and std of each Normalize among the nested attributes of `value`."""
    if type(value).__name__ == "Normalize" and hasattr(value, "mean") and hasattr(value, "std"):
        yield tuple(tuple(convert_to_numpy(x).ravel().tolist()) for x in (value.mean, value.std))
    elif depth:
        attributes = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        children = value if isinstance(value, list | tuple) else list(attributes.values())
        # A long list holds samples, not transforms.
        for child in children if len(children) < 50 else ():
            yield from _find_normalize_constants(child, depth - 1)


def _convert_label(value: Any, classes: Any) -> str:
    """Return a string label, or an integer label's name in `classes` if that is not None."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, str):
        return value
    is_whole_float = isinstance(value, float) and value.is_integer()
    number = int(value) if is_whole_float else operator.index(value)
    if classes is not None and not 0 <= number < len(classes):
        raise ValueError(f"the label {number} is none of its {len(classes)} classes")
    return str(number if classes is None else classes[number])
