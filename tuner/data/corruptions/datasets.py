"""Corrupted test and validation sets, generated and cached or read from CIFAR-C's files."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tuner.data.cache import fill_shared_arrays
from tuner.data.corruptions.functions import (
    CORRUPTIONS,
    CORRUPTIONS_VERSION,
    SETS,
    SEVERITIES,
    corrupt_images,
    get_batch_slices,
)
from tuner.data.dataset import Dataset
from tuner.errors import InputError
from tuner.fileio import hash_json

GENERATE = "generate"
NAMES = tuple(CORRUPTIONS)
_OR_GENERATE = "or set corruptions: generate"


def validate_corruptions(source: str, dataset: Dataset, cache_directory: Path) -> None:
    """Check that corrupted test sets can be read or generated for `dataset`.

    Args:
        source: `generate`, or the directory of CIFAR-10-C or CIFAR-100-C.
        dataset: The study's data set.
        cache_directory: Holds the generated sets. Existing sets need no more space.

    Raises:
        InputError: If the published files do not match `dataset`, or disk space is insufficient.
    """
    if source != GENERATE:
        _read_published_sets(Path(source), dataset)
        return
    paths = _get_generated_paths(dataset, cache_directory)
    missing_count = sum(not path.exists() for path in paths)
    # The extra set is the temporary copy of the set being generated.
    size = (missing_count + 1) * len(dataset.test.indices) * dataset.load_images()[0].nbytes
    ancestors = cache_directory, *cache_directory.absolute().parents
    existing_parent = next(filter(Path.exists, ancestors))
    if missing_count and size > (free_bytes := shutil.disk_usage(existing_parent).free):
        raise InputError(
            f"corruptions is generate, which needs {size / 1e6:,.0f} MB in {cache_directory}; "
            f"{free_bytes / 1e6:,.0f} MB is free. Free disk space, or lower data.test_limit"
        )


def iter_corrupted_test_sets(
    source: str, dataset: Dataset, cache_directory: Path
) -> Iterator[tuple[str, int, np.ndarray]]:
    """Yield each corruption's name, severity and uint8 images, ordered like the test split.

    The arguments are those of `validate_corruptions`. Missing generated sets are created first.
    """
    if source == GENERATE:
        paths = _get_generated_paths(dataset, cache_directory)
        fill_shared_arrays(paths, lambda index: _generate_set(dataset, index, paths[index].parent))
        arrays: Iterator[np.ndarray] = (np.load(path, mmap_mode="r") for path in paths)
    else:
        arrays = _read_published_sets(Path(source), dataset)
    for (name, severity), images in zip(SETS, arrays, strict=True):
        yield name, severity, images


def corrupt_validation_images(images: np.ndarray, seed: int) -> np.ndarray:
    """Apply one corruption and severity to each of uint8 `images`, using all equally often."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(images))
    result = np.empty(images.shape, np.uint8)
    for set_index in range(len(SETS)):
        # The diagonal order covers every corruption and severity even with few images.
        cycle, name_index = divmod(set_index, len(NAMES))
        name, severity = NAMES[name_index], SEVERITIES[(cycle + name_index) % len(SEVERITIES)]
        indices = order[set_index :: len(SETS)]
        for batch in get_batch_slices(images, len(indices)):
            rows = indices[batch]
            result[rows] = corrupt_images(images.take(rows, axis=0), name, severity, rng)
    return result


def _get_generated_paths(dataset: Dataset, cache_directory: Path) -> list[Path]:
    images, indices = dataset.load_images(), dataset.test.indices
    hasher = hashlib.sha256()
    for batch in get_batch_slices(images, len(indices)):
        hasher.update(images.take(indices[batch], axis=0).tobytes())
    key = hash_json([images.shape[1:], hasher.hexdigest()])
    directory = cache_directory / f"corruptions-v{CORRUPTIONS_VERSION}-{key}"
    return [directory / f"{name}-{severity}.npy" for name, severity in SETS]


def _generate_set(dataset: Dataset, index: int, directory: Path) -> np.ndarray:
    images, indices = dataset.load_images(), dataset.test.indices
    name, severity = SETS[index]
    rng = np.random.default_rng(index)
    # An unlinked file backs the array, so it can exceed memory and needs no cleanup.
    with tempfile.TemporaryFile(dir=directory) as temporary_file:
        result = np.memmap(temporary_file, np.uint8, "w+", shape=(len(indices), *images.shape[1:]))
    for batch in get_batch_slices(images, len(indices)):
        result[batch] = corrupt_images(images.take(indices[batch], axis=0), name, severity, rng)
    return result


def _read_published_sets(directory: Path, dataset: Dataset) -> Iterator[np.ndarray]:
    """Validate every file in `directory`, then return the sets in the order of SETS."""
    labels = _open_array(directory, "labels")
    indices = _locate_test_images(directory, labels, dataset)
    shape = (len(labels), *dataset.load_images().shape[1:])
    files = [_open_images(directory, name, shape) for name in CORRUPTIONS]
    is_complete = np.array_equal(indices, np.arange(len(labels) // len(SEVERITIES)))
    return (
        part if is_complete else part[indices]
        for file in files
        for part in np.split(file, len(SEVERITIES))
    )


def _open_array(directory: Path, name: str) -> np.ndarray:
    path = directory / f"{name}.npy"
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except FileNotFoundError, NotADirectoryError:
        raise InputError(
            f"corruptions is {directory}, which has no {path.name}; give the "
            f"unpacked CIFAR-10-C or CIFAR-100-C directory, {_OR_GENERATE}"
        ) from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"corruptions: {path} cannot be read ({error}); unpack it again, {_OR_GENERATE}"
        ) from error


def _open_images(directory: Path, name: str, shape: tuple[int, ...]) -> np.ndarray:
    images = _open_array(directory, name)
    if images.shape != shape or images.dtype != np.uint8:
        raise InputError(
            f"corruptions: {directory / name}.npy holds {images.dtype} {images.shape}; "
            f"expected uint8 {shape}. Match data.image_size to the files, {_OR_GENERATE}"
        )
    return images


def _locate_test_images(directory: Path, labels: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Return the indices of the study's test images within one severity's block of a file."""
    count, remainder = divmod(labels.size, len(SEVERITIES))
    if labels.ndim != 1 or remainder:
        raise InputError(
            f"corruptions: {directory / 'labels.npy'} has shape {labels.shape}; expected the test "
            f"labels repeated {len(SEVERITIES)} times; unpack it again, {_OR_GENERATE}"
        )
    # A source's test images are the last of its images, in published order.
    offset, published = len(dataset.load_images()) - count, dataset.get_uncorrected_split("test")
    indices = published.indices - offset
    by_severity = labels.reshape(len(SEVERITIES), count)
    if (indices < 0).any() or (by_severity[:, indices] != published.source_labels).any():
        raise InputError(
            f"corruptions: {directory / 'labels.npy'} does not match the test labels, so the "
            "files are of another test set or in another order; use CIFAR-10-C with data.source "
            f"cifar10 and CIFAR-100-C with cifar100, in the published order, {_OR_GENERATE}"
        )
    return dataset.test.indices - offset
