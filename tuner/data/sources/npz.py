"""A `.npz` with an array of images or features and a label array for each split."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tuner.data.images import MAX_PIXELS, convert_features, fingerprint_files, make_too_large_error
from tuner.data.sources.base import Source, SourceSplit, make_item_names, parse_split_name
from tuner.data.text import format_notice, format_truncated_list
from tuner.errors import InputError

# Array names without their split, in order of preference.
_INPUT_KEYS = (
    *("x", "images", "image", "imgs", "img", "data", "inputs", "features", "arr0"),
    *("embeddings", "embedding", "feats"),
)
_LABEL_KEYS = ("y", "labels", "label", "targets", "target", "arr1")
_BLOCK_BYTES = 1 << 20


def read_npz(path: Path) -> Source:
    """Read arrays named like `x_train` and `y_train`, `test_images` and `test_labels`, or `X`, `y`.

    Raises:
        InputError: If the file is damaged, or an array is unpaired or has the wrong type or shape.
    """
    with _open_archive(path) as file:
        arrays = [name.removesuffix(".npy") for name in file.namelist() if name.endswith(".npy")]
    by_split: dict[str | None, dict[str, str]] = {}
    for name in arrays:
        split, key = parse_split_name(name)
        by_split.setdefault(split, {}).setdefault(key, name)
    parts, unused = {}, list(arrays)
    for split in ("train", "validation", "test"):
        names = by_split.get(split, by_split.get(None, {}) if split == "train" else {})
        images, labels = (
            next((names[key] for key in keys if key in names), None)
            for keys in (_INPUT_KEYS, _LABEL_KEYS)
        )
        if images and labels:
            parts[split] = _read_split(path, images, labels)
            unused = [name for name in unused if name not in (images, labels)]
        elif images or labels:
            raise InputError(
                f"{path} has no {'y' if images else 'x'}_{split} to go with {images or labels}; "
                "save both the images and the labels"
            )
    if not parts:
        raise InputError(
            f"{path} holds {format_truncated_list(arrays) or 'no arrays'}; "
            "save it with numpy.savez(file, x_train=images, y_train=labels)"
        )
    return Source(parts, format_notice(f"Arrays in {path.name} that are not used", unused))


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as file:
            yield file
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read as a .npz ({error}); save it again with numpy.savez"
        ) from error


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return an array's shape, whether it is in Fortran order, and its type."""
    first = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)


def _read_split(path: Path, images: str, labels: str) -> SourceSplit:
    with _open_archive(path) as file:
        with file.open(f"{images}.npy") as stream:
            dims, _, dtype = _read_header(stream)
        shape = _get_sample_shape(f"{path}: {images}", dims, dtype)
        with file.open(f"{labels}.npy") as stream:
            texts = _read_labels(f"{path}: {labels}", stream)
    if len(texts) != dims[0] or not texts:
        raise InputError(
            f"{path}: {images} has {dims[0]:,} images and {labels} has {len(texts):,} labels; "
            "save one or more images, with a label for each"
        )
    return SourceSplit(
        make_item_names(images, len(texts)),
        texts,
        lambda: _iterate_samples(path, images, shape),
        lambda: fingerprint_files([path]) + images,
        {shape},
    )


def _get_sample_shape(where: str, dims: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    if len(dims) == 2 and dims[1] and dtype.kind in "biuf":
        return dims[1:]
    if dtype != np.uint8:
        raise InputError(
            f"{where} is {dtype} of shape {dims}; save images as uint8 from 0 to 255, "
            "or features as an N×D array of numbers"
        )
    shape = (*dims[1:], 1) if len(dims) == 3 else dims[1:]
    if len(shape) != 3 or shape[2] > 4 or 0 in shape:
        first = len(shape) == 3 and shape[0] <= 4
        raise InputError(
            f"{where} has shape {dims}; save it as N×H×W or N×H×W×C"
            + (", with transpose(0, 2, 3, 1)" if first else "")
        )
    if shape[0] * shape[1] > MAX_PIXELS:
        raise make_too_large_error(where)
    return shape


def _read_labels(where: str, stream: IO[bytes]) -> list[str]:
    if _read_header(stream)[2].hasobject:
        raise InputError(
            f"{where} holds Python objects, which are not safe to load; "
            "save it with astype(str) or astype(int)"
        )
    stream.seek(0)
    values = npy.read_array(stream, allow_pickle=False)
    if values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind in "biuf":
        is_binary = np.isin(values, (0, 1)).all()
        if is_binary and (values.sum(axis=1) == 1).all():
            values = values.argmax(axis=1)
    if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
        raise InputError(
            f"{where} has shape {values.shape} and is not one-hot; multi-label and regression "
            "targets are not supported, so save one label for each image"
        )
    values = values.ravel()
    if values.dtype.kind == "f":
        if len(bad := np.flatnonzero(~np.isfinite(values) | (values != np.rint(values)))):
            raise InputError(
                f"{where}[{bad[0]}] is {values[bad[0]]}; regression targets are not supported, "
                "so use integers or strings"
            )
        values = values.astype(np.int64)
    texts = [item.decode() if isinstance(item, bytes) else str(item) for item in values.tolist()]
    if blank := [str(index) for index, text in enumerate(texts) if not text.strip()]:
        raise InputError(
            f"{where} is blank at {format_truncated_list(blank)}; give every image a label"
        )
    return texts


def _iterate_samples(path: Path, name: str, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield one sample at a time, reading in blocks so that an array larger than memory loads."""
    with _open_archive(path) as file, file.open(f"{name}.npy") as stream:
        dims, fortran_order, dtype = _read_header(stream)
        sample_bytes = math.prod(shape) * dtype.itemsize
        # In Fortran order, each sample is spread over the whole array.
        block_size = dims[0] if fortran_order else max(1, _BLOCK_BYTES // sample_bytes)
        for start in range(0, dims[0], block_size):
            count = min(block_size, dims[0] - start)
            values = np.frombuffer(stream.read(count * sample_bytes), dtype)
            block = values.reshape(count, *shape, order="F" if fortran_order else "C")
            if len(shape) == 1:
                block = convert_features(block, f"{path}: {name}", start)
            yield from block
