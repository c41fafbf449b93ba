"""Parallel passes over a source's images, in order and in bounded memory."""

import os
import sys
import warnings
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import islice

import numpy as np
from PIL import ExifTags, Image
from rich.console import Console
from rich.progress import Progress

from tuner.data.images import (
    Preprocessing,
    ShapeHWC,
    UnreadableImageError,
    convert_image,
    open_image,
)
from tuner.data.sources.base import Item, SourceSplit

# Each thread can hold a full-resolution image, so the thread count bounds the memory.
_MAX_THREADS = 16
_MAX_CHUNK_IMAGES = 64
_MAX_CHUNK_VECTORS = 2048
_MAX_CHUNK_PIXELS = 1_000_000
_MAX_NATIVE_SIZE = 128
_DEFAULT_SIZE = 64
_WHITE_LEVEL_SAMPLE_COUNT = 2000
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


def map_chunks[Result](
    function: Callable[[list[Item]], Result], items: Iterable[Item], item_count: int, title: str
) -> Generator[Result]:
    """Yield `function(chunk)` for consecutive chunks of `items`, with progress on a terminal.

    Threads suffice because Pillow releases the GIL to decode and resize. Processes would have to
    fork alongside Ray's threads, or import the user's script again.
    """
    thread_count = min(os.process_cpu_count() or 1, _MAX_THREADS)
    bar = Progress(console=Console(stderr=True), transient=True)
    task = bar.add_task(title, total=item_count)

    def process_chunk(chunk: list[Item]) -> Result:
        result = function(chunk)
        bar.advance(task, len(chunk))
        return result

    with bar if sys.stderr.isatty() else nullcontext(), ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(process_chunk, _iter_chunks(items), buffersize=thread_count)


def _iter_chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    chunk, pixel_count = list[Item](), 0
    for item in items:
        chunk.append(item)
        if not isinstance(item, str):
            pixel_count += item.size if isinstance(item, np.ndarray) else item.width * item.height
        is_vector = isinstance(item, np.ndarray) and item.ndim == 1
        max_length = _MAX_CHUNK_VECTORS if is_vector else _MAX_CHUNK_IMAGES
        if len(chunk) >= max_length or pixel_count > _MAX_CHUNK_PIXELS:
            yield chunk
            chunk, pixel_count = [], 0
    if chunk:
        yield chunk


def get_image_shape(image: Image.Image) -> ShapeHWC:
    """Return the shape of `image` after EXIF rotation, with 3 channels for any color mode."""
    width, height = image.size
    # PNG's override of getexif decodes the pixels. A TIFF's size already reflects its rotation.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    if orientation in _TRANSPOSING_ORIENTATIONS and image.format != "TIFF":
        width, height = height, width
    return height, width, 1 if image.mode != "P" and Image.getmodebase(image.mode) == "L" else 3


def scan_image_shapes(parts: Iterable[SourceSplit], sample_count: int = 0) -> set[tuple[int, ...]]:
    """Return the distinct image shapes, from every file or about `sample_count` files per part.

    Raises:
        UnreadableImageError: If a file is unreadable. When sampling, only if all of them are.
    """
    shapes: set[tuple[int, ...]] = set()
    paths: list[Item] = []
    for part in parts:
        if part.shapes is None:
            paths += _sample_items(part, sample_count) if sample_count else part.items()
        shapes |= part.shapes or set()
    file_shapes, errors = _map_files(get_image_shape, paths, "Checking images")
    if errors and not (sample_count and (file_shapes or shapes)):
        raise UnreadableImageError(next(iter(errors.values())))
    return shapes | set(file_shapes)


def find_unreadable(parts: Iterable[SourceSplit]) -> dict[str, str]:
    """Decode every file, and return an error message by path for those that fail."""
    paths = [path for part in parts if part.shapes is None for path in part.items()]

    def decode_image(image: Image.Image) -> None:
        convert_image(image, (1, 1, 1), Preprocessing("stretch", "nearest"))

    return _map_files(decode_image, paths, "Finding unreadable images")[1]


def choose_white_level(training_split: SourceSplit) -> int:
    """Return the smallest 2^bits - 1 that covers 99% of the sampled 16-bit training images.

    One level applies to the whole data set, so brightness stays comparable between images.
    """

    def find_maximum(image: Image.Image) -> int | None:
        return int(np.asarray(image).max()) if image.mode.startswith("I") else None

    items = _sample_items(training_split, _WHITE_LEVEL_SAMPLE_COUNT)
    if training_split.shapes is None:
        values = _map_files(find_maximum, list(items), "Checking images")[0]
    else:
        values = [find_maximum(item) for item in items if isinstance(item, Image.Image)]
    if not (maxima := [value for value in values if value is not None]):
        return Preprocessing.white_level
    bit_count = int(np.quantile(maxima, 0.99, method="higher")).bit_length()
    return 2 ** min(max(bit_count, 8), 16) - 1


def _sample_items(part: SourceSplit, sample_count: int) -> Iterator[Item]:
    return islice(part.items(), 0, None, 1 + len(part.names) // sample_count)


def _map_files[T](
    function: Callable[[Image.Image], T], paths: Sequence[Item], title: str
) -> tuple[list[T], dict[str, str]]:
    """Return `function` of each readable image, and an error message by path for the others."""

    def process_chunk(chunk: list[Item]) -> tuple[list[T], dict[str, str]]:
        values, errors = [], {}
        for path in map(str, chunk):
            try:
                with open_image(path) as image:
                    values.append(function(image))
            except UnreadableImageError as error:
                errors[path] = str(error)
        return values, errors

    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        chunks = list(map_chunks(process_chunk, paths, len(paths), title))
    errors = {path: message for _, failed in chunks for path, message in failed.items()}
    return [value for values, _ in chunks for value in values], errors


def choose_cached_shape(shapes: Collection[tuple[int, ...]], image_size: int | None) -> ShapeHWC:
    """Return the shape to decode to. Decoding reduces 3 channels to 1 if every image is gray."""
    channel_count = 3 if any(shape[2] >= 3 for shape in shapes) else 1
    sizes = {shape[:2] for shape in shapes}
    if image_size is None and len(sizes) == 1 and max(size := sizes.pop()) <= _MAX_NATIVE_SIZE:
        return size[0], size[1], channel_count
    return image_size or _DEFAULT_SIZE, image_size or _DEFAULT_SIZE, channel_count
