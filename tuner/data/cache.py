"""On-disk caches: decoded inputs, and arrays that several workers compute cooperatively."""

import hashlib
import math
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, product
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.lib import format as npy
from PIL import Image

from tuner.data import scanning
from tuner.data.dataset import Dataset
from tuner.data.images import (
    Preprocessing,
    ShapeHWC,
    UnreadableImageError,
    convert_image,
    convert_to_pillow,
    fingerprint_files,
    hash_samples,
    open_image,
)
from tuner.data.sources.base import Item, Source, SourceSplit
from tuner.errors import InputError, StudyError
from tuner.fileio import (
    Arrays,
    CorruptFileError,
    atomic_write,
    hash_json,
    read_archive,
    write_archive,
)
from tuner.spec.schema import Data

# Part of every cache key. Increment it when the same file would decode to different pixels.
_DECODER_VERSION = 2
_MAX_LISTED_ERRORS = 1000
_STATISTICS_BLOCK_VALUES = 1 << 20


def fill_shared_arrays(paths: Sequence[Path], compute_array: Callable[[int], np.ndarray]) -> None:
    """Create each missing `.npy` file in `paths`, sharing the work with concurrent callers.

    The first pass skips files that another process has locked, and the second waits for them. A
    lock is released when its process dies, so a waiting caller then computes the array itself.

    Args:
        paths: The files that must exist on return.
        compute_array: Returns the array for `paths[index]`, given `index`.
    """
    for _ in iter_fill_shared_arrays(paths, compute_array):
        pass


def iter_fill_shared_arrays(
    paths: Sequence[Path], compute_array: Callable[[int], np.ndarray]
) -> Iterator[None]:
    """Run `fill_shared_arrays`, yielding after each attempted file to allow progress reports."""
    for blocking, (index, path) in product((False, True), enumerate(paths)):
        if path.exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f".{path.name}.lock"), blocking=blocking)
        with suppress(Timeout), lock:
            if not path.exists():
                array = compute_array(index)
                with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
                    np.save(file, array, allow_pickle=False)
        yield


@dataclass(frozen=True)
class ImageCacheEntry:
    """A file of decoded images or feature vectors, with a hash for each sample."""

    file: Path
    shape: tuple[int, ...]
    resized: bool
    preprocessing: Preprocessing
    hashes: np.ndarray
    """(N, 2) uint64: a 128-bit hash of each image's pixels."""
    sums: np.ndarray
    """(N, 2, C) int64: each channel's sum of values and of squares. C is 0 for features."""
    file_keys: np.ndarray | None = None
    """See `Dataset.file_keys`. None if no sample is a file."""

    def compute_statistics(self, indices: np.ndarray) -> tuple[list[float], list[float]]:
        """Return the mean and standard deviation over `indices`, as in `Dataset.mean`."""
        if len(self.shape) == 1:
            return _compute_feature_statistics(np.load(self.file, mmap_mode="r"), indices)
        pixel_count = len(indices) * self.shape[0] * self.shape[1]
        mean, mean_square = self.sums[indices].sum(axis=0) / pixel_count
        std = np.sqrt(np.maximum(mean_square - mean**2, 0)) / 255
        # Normalization divides by std, which is zero for a constant channel.
        return (mean / 255).tolist(), np.where(std > 0, std, 1.0).tolist()


class _NotGrayscaleError(Exception):
    """An image has color, so the cache needs three channels."""


def load_image_cache(
    parts: Sequence[SourceSplit], data: Data, directory: Path, previous: Dataset | None = None
) -> ImageCacheEntry:
    """Return the inputs of `parts` in order, decoding them only if `directory` lacks them.

    If `previous` is an earlier revision of the same image files, its unchanged images are copied
    instead of decoded. Its image size and white level are kept, so that content hashes stay equal.

    Raises:
        InputError: If an image is unreadable, or the disk has too little free space.
        StudyError: If `directory` cannot be written.
    """
    fingerprints = [part.fingerprint() for part in parts]
    settings: list[object] = [data.image_size, data.resize, data.interpolation, data.white_level]
    key = hash_json([_DECODER_VERSION, settings, fingerprints])
    if previous is not None and not _is_reusable(previous, parts, data):
        previous = None
    inherited = previous and (previous.input_shape[:2], previous.preprocessing)
    with suppress(CorruptFileError):
        entry = _read_entry(directory.absolute() / f"index-{key}.npz")
        if inherited in (None, (entry.shape[:2], entry.preprocessing)):
            return entry
    key = hash_json([key, repr(inherited)]) if inherited else key
    index_path = directory.absolute() / f"index-{key}.npz"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(index_path.with_suffix(".lock")):
            with suppress(CorruptFileError):
                return _read_entry(index_path)
            for stale_path in directory.glob(f".*{key}*.partial"):
                stale_path.unlink()
            _build_entry(parts, data, index_path, previous)
    except UnreadableImageError as error:
        messages = list(scanning.find_unreadable(parts).values()) or [str(error)]
        raise InputError(
            "\n".join(messages[:_MAX_LISTED_ERRORS])
            + f"\nUnreadable images: {len(messages):,}. Replace or remove them, "
            "or set data.skip_unreadable: true"
        ) from None
    except OSError as error:
        raise StudyError(
            f"the image cache in {directory} cannot be written ({error}); "
            "free disk space, or set TUNER_HOME to another directory"
        ) from error
    return _read_entry(index_path)


def remove_unreadable(source: Source, directory: Path, previous: Dataset | None) -> Source:
    """Return `source` without the files that cannot be decoded, caching their list in `directory`.

    Files that are unchanged since `previous` are known to be readable, and are not decoded.

    Raises:
        InputError: If a split has no readable image.
    """
    parts, notices = {}, list(source.notices)
    for split, part in source.parts.items():
        path = directory / f"unreadable-{hash_json([_DECODER_VERSION, part.fingerprint()])}.npz"
        try:
            errors = read_archive(path)[1]
        except CorruptFileError:
            is_new = _find_unchanged_files(_compute_file_keys([part]), previous) < 0
            errors = scanning.find_unreadable([part.select(np.flatnonzero(is_new).tolist())])
            write_archive(path, {}, errors)
        if len(errors) == len(part.names):
            raise InputError(f"no {split} image is readable: {next(iter(errors.values()))}")
        if errors:
            part = part.select([i for i, item in enumerate(part.items()) if item not in errors])
            notices += [f"Skipped: {message}" for message in errors.values()][:_MAX_LISTED_ERRORS]
        parts[split] = part
    return replace(source, parts=parts, notices=notices)


def _read_entry(index_path: Path) -> ImageCacheEntry:
    arrays, metadata = read_archive(index_path)
    file = index_path.with_name(metadata["file"])
    if not file.is_file() or file.stat().st_size != metadata["bytes"]:
        raise CorruptFileError(f"{file} is missing or truncated")
    preprocessing = Preprocessing(**metadata["preprocessing"])
    shape = tuple(metadata["shape"])
    return ImageCacheEntry(file, shape, metadata["resized"], preprocessing, **arrays)


def _is_reusable(previous: Dataset, parts: Sequence[SourceSplit], data: Data) -> bool:
    """Return whether `previous` has some of the files of `parts`, decoded as `data` specifies."""
    if previous.is_features or not (previous.stored_shape or previous.images_file.exists()):
        return False
    file_names = (name for part in parts if part.shapes is None for name in part.names)
    return (
        _get_preprocessing(data, previous.preprocessing.white_level) == previous.preprocessing
        and (not data.image_size or previous.input_shape[:2] == (data.image_size,) * 2)
        and not set(previous.names).isdisjoint(file_names)
    )


def _get_preprocessing(data: Data, default_white_level: int) -> Preprocessing:
    white_level = data.white_level or default_white_level
    return Preprocessing(data.resize, data.interpolation or "bicubic", white_level)


def _compute_file_keys(parts: Sequence[SourceSplit]) -> np.ndarray:
    """Return `Dataset.file_keys`, with 0 for each sample that is not a file."""
    keys: list[int] = []
    for part in parts:
        if part.shapes is None:
            keys += (int(fingerprint_files([str(path)])[:16], 16) for path in part.items())
        else:
            keys += [0] * len(part.names)
    return np.array(keys, np.uint64)


def _find_unchanged_files(file_keys: np.ndarray, previous: Dataset | None) -> np.ndarray:
    """Return each file's index in `previous`, or -1 if it is new or has changed."""
    if previous is None or previous.file_keys is None:
        return np.full(len(file_keys), -1)
    index_by_key = {key: index for index, key in enumerate(previous.file_keys.tolist()) if key}
    return np.array([index_by_key.get(key, -1) for key in file_keys.tolist()])


def _build_entry(
    parts: Sequence[SourceSplit], data: Data, index_path: Path, previous: Dataset | None
) -> None:
    file_keys = _compute_file_keys(parts)
    sample_count = len(file_keys)
    cached_indices, cached_images = np.full(sample_count, -1), np.empty(0)
    if previous is not None:
        with suppress(OSError, ValueError, EOFError):  # The file may be deleted or truncated.
            cached_images = previous.load_images()
            cached_indices = _find_unchanged_files(file_keys, previous)

    def iterate_items() -> Iterable[Item]:
        items = chain.from_iterable(part.items() for part in parts)
        for item, index in zip(items, cached_indices.tolist(), strict=True):
            yield item if index < 0 else cached_images[index]

    shape: tuple[int, ...]
    if parts[0].is_features:
        (shape,) = shapes = parts[0].shapes or set()
        preprocessing, candidate_shapes = Preprocessing(), [shape]
    else:
        if previous is None:
            shapes = scanning.scan_image_shapes(parts)
            shape = scanning.choose_cached_shape(shapes, data.image_size)
            white_level = data.white_level or scanning.choose_white_level(parts[0])
            preprocessing = _get_preprocessing(data, white_level)
        else:
            shape, shapes, preprocessing = previous.input_shape, set(), previous.preprocessing
        # An RGB file can hold a gray image. Color data nearly always fails within the first chunk.
        candidate_shapes = [(*shape[:2], 1), (*shape[:2], 3)]
    _check_free_space(sample_count, shape, index_path.parent)

    staging_path = index_path.with_suffix(".npy")
    for shape in candidate_shapes:
        with suppress(_NotGrayscaleError):
            arrays = _write_inputs(
                iterate_items(), sample_count, shape, preprocessing, staging_path
            )
            break
    content_hash = hash_json([shape, hashlib.sha256(arrays["hashes"].data).hexdigest()])
    file = staging_path.replace(index_path.with_name(f"images-{content_hash}.npy"))
    resized = any(source_shape[:2] != shape[:2] for source_shape in shapes)
    metadata = {"file": file.name, "bytes": file.stat().st_size, "shape": shape, "resized": resized}
    arrays |= {"file_keys": file_keys} if file_keys.any() else {}
    write_archive(index_path, arrays, metadata | {"preprocessing": asdict(preprocessing)})


def _check_free_space(sample_count: int, shape: tuple[int, ...], directory: Path) -> None:
    is_features = len(shape) == 1
    required_bytes = sample_count * math.prod(shape) * (4 if is_features else 1)
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        inputs = (
            f"rows of {shape[0]} features" if is_features else f"images of {shape[1]}×{shape[0]}"
        )
        fix = "" if is_features else "lower data.image_size, or "
        raise InputError(
            f"{sample_count:,} {inputs} need {required_bytes / 1e6:,.0f} MB in {directory}, which "
            f"has {free_bytes / 1e6:,.0f} MB free; {fix}set TUNER_HOME to a larger disk"
        )


def _write_inputs(
    items: Iterable[Item],
    sample_count: int,
    shape: tuple[int, ...],
    preprocessing: Preprocessing,
    path: Path,
) -> Arrays:
    """Stream the decoded `items` to the `.npy` file `path`, and return their hashes and sums."""
    decode_chunk = partial(_decode_chunk, shape=shape, preprocessing=preprocessing)
    title, dtype = ("Reading features", "<f4") if len(shape) == 1 else ("Decoding images", "|u1")
    chunks = scanning.map_chunks(decode_chunk, items, sample_count, title)
    hashes, sums = [], []
    with (
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        closing(chunks),
        atomic_write(path) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        header = {"descr": dtype, "fortran_order": False, "shape": (sample_count, *shape)}
        npy.write_array_header_1_0(file, header)
        for inputs, chunk_hashes, chunk_sums in chunks:
            file.write(inputs.data)
            hashes.append(chunk_hashes)
            sums.append(chunk_sums)
    return {"hashes": np.concatenate(hashes), "sums": np.concatenate(sums)}


def _decode_chunk(
    items: list[Item], shape: tuple[int, ...], preprocessing: Preprocessing
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the inputs of `items`, and their `hashes` and `sums` as in `ImageCacheEntry`."""
    if len(shape) == 1:
        # Adding zero turns -0.0 into 0.0, so that equal vectors have equal hashes.
        features = np.array(items, "<f4") + 0
        return features, hash_samples(features), np.empty((len(items), 2, 0), np.int64)
    images = np.empty((len(items), *shape[:2], 3), np.uint8)
    for image, item in zip(images, items, strict=True):
        image[:] = _decode_item(item, (shape[0], shape[1], 3), preprocessing)
    if shape[2] == 1:
        if not all(np.array_equal(images[..., 0], images[..., channel]) for channel in (1, 2)):
            raise _NotGrayscaleError
        images = np.ascontiguousarray(images[..., :1])
    planes = np.ascontiguousarray(images.reshape(len(items), -1, shape[2]).transpose(0, 2, 1))
    squares = np.square(planes, dtype=np.uint16)
    sums = np.stack([values.sum(axis=2, dtype=np.int64) for values in (planes, squares)], axis=1)
    return images, hash_samples(images), sums


def _compute_feature_statistics(
    features: np.ndarray, indices: np.ndarray
) -> tuple[list[float], list[float]]:
    """Return each feature's mean and standard deviation, reading `features` in blocks."""
    # Shifting by one sample avoids cancellation in features with a large mean, such as timestamps.
    origin, sums = features[indices[0]].astype(np.float64), np.zeros((2, features.shape[1]))
    block_count = math.ceil(len(indices) * features.shape[1] / _STATISTICS_BLOCK_VALUES)
    for block_indices in np.array_split(np.sort(indices), block_count):
        block = features[block_indices] - origin
        sums += block.sum(axis=0), np.square(block).sum(axis=0)
    mean, mean_square = sums / len(indices)
    std = np.sqrt(np.maximum(mean_square - mean**2, 0))
    return (origin + mean).tolist(), np.where(std > 0, std, 1.0).tolist()


def _decode_item(item: Item, shape: ShapeHWC, preprocessing: Preprocessing) -> np.ndarray:
    if isinstance(item, str):
        with open_image(item) as image:
            return convert_image(image, shape, preprocessing)
    if isinstance(item, np.ndarray):
        if item.shape[:2] == shape[:2] and item.shape[2] in (1, 3):
            return item
        item = convert_to_pillow(item)
    return convert_image(item, shape, preprocessing)
