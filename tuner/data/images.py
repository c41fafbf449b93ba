"""Opening image files and converting them to network inputs. Imports only Pillow and NumPy."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tuner.errors import InputError

ShapeHWC = tuple[int, int, int]
"""Height, width and channels (1 or 3)."""

MAX_PIXELS = 80_000_000
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".jp2", ".ppm", ".pgm", ".pbm"),
)
# An allowlist, since Pillow detects formats by content and would pass EPS to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM")


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes 8-bit pixels. The defaults are the behavior of format 1."""

    resize: str = "crop"
    """`stretch` scales each side separately; `crop` scales to cover and keeps the center."""
    interpolation: str = "bicubic"
    white_level: int = 65535
    """The value of a 16- or 32-bit integer image that becomes 255. Higher values are clipped."""


def convert_image(image: Image.Image, shape: ShapeHWC, preprocessing: Preprocessing) -> np.ndarray:
    """Return `image` as uint8 (H, W, C): upright, in 8 bits, and resized to `shape`."""
    height, width, channels = shape
    image = _convert_to_8_bit(ImageOps.exif_transpose(image), preprocessing.white_level)
    if image.size != (width, height):
        resize = ImageOps.fit if preprocessing.resize == "crop" else Image.Image.resize
        resampling = Image.Resampling[preprocessing.interpolation.upper()]
        image = resize(image, (width, height), resampling)
    return np.array(image.convert("L" if channels == 1 else "RGB")).reshape(shape)


def convert_to_pillow(pixels: np.ndarray) -> Image.Image:
    """Return (H, W) or (H, W, C) `pixels` as an image. Pillow itself rejects a C of 1."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _convert_to_8_bit(image: Image.Image, white_level: int) -> Image.Image:
    """Return `image` in mode L or RGB, with transparency composited over white."""
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255, which turns a 16-bit image white.
        values = np.asarray(image)
        limit, white = (1, 1) if image.mode == "F" else (65535, white_level)
        if not 0 <= values.min() <= values.max() <= limit:
            raise ValueError(f"its values are outside 0 to {limit}; save it with 8 or 16 bits")
        scaled = np.rint(values * np.float32(255 / white)).clip(max=255)
        return Image.fromarray(scaled.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


class UnreadableImageError(InputError):
    """An image file is corrupt, truncated or too large."""


def is_image_file(name: str) -> bool:
    """Return whether `name` has the suffix of a supported image format."""
    return name.lower().endswith(SUFFIXES)


def make_too_large_error(name: str) -> InputError:
    """Return the error for the image `name`, which has more than MAX_PIXELS pixels."""
    return UnreadableImageError(f"{name} exceeds the limit of {MAX_PIXELS:,} pixels; downscale it")


@contextmanager
def open_image(path: str) -> Iterator[Image.Image]:
    """Open the image at `path`, reading only its header.

    Raises:
        UnreadableImageError: If the image is too large, or fails to decode here or in the block.
    """
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise make_too_large_error(path) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = "not a known format" if isinstance(error, UnidentifiedImageError) else error
        raise UnreadableImageError(f"{path} cannot be read as an image ({cause})") from error


def convert_features(values: np.ndarray, name: str, first_row: int = 0) -> np.ndarray:
    """Return `values`, a feature vector or the rows of `name` from `first_row`, as float32.

    Raises:
        InputError: If a value is NaN, infinite or too large for float32.
    """
    with np.errstate(over="ignore"):
        features = values.astype(np.float32, copy=False)
    if not (is_finite := np.isfinite(features)).all():
        first, *others = np.argwhere(~is_finite)[0].tolist()
        raise InputError(
            f"{name}{[first_row + first, *others]} is {values[first, *others]}; expected a finite "
            "float32 number, so impute the value or remove the sample"
        )
    return features


def hash_samples(samples: Iterable[np.ndarray]) -> np.ndarray:
    """Return (N, 2) uint64: a 128-bit hash of each C-contiguous array in `samples`."""
    hashes = b"".join(hashlib.sha256(sample.data).digest()[:16] for sample in samples)
    return np.frombuffer(hashes, "<u8").reshape(-1, 2)


def fingerprint_files(paths: Iterable[str | Path]) -> str:
    """Hash the files' paths, sizes and times. The ctime detects an edit that restores the mtime."""
    hasher = hashlib.sha256()
    for path in paths:
        stat = os.stat(path)  # noqa: PTH116 (a Path for each of a million files costs seconds)
        hasher.update(repr((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return hasher.hexdigest()
