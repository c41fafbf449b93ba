"""The 15 corruption functions and their constants.

Each takes float32 images (N, H, W, C) in [0, 255], a random generator and the constants of one
severity, and returns unclipped images of the same shape.
"""

import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from tuner.data.corruptions import filters
from tuner.data.corruptions.filters import FROST_SIDE, convert_to_grayscale, draw_frost_texture
from tuner.data.images import convert_to_pillow


def gaussian_noise(images: np.ndarray, rng: np.random.Generator, std: float) -> np.ndarray:
    return images + 255 * std * rng.standard_normal(images.shape, np.float32)


def shot_noise(images: np.ndarray, rng: np.random.Generator, photons: float) -> np.ndarray:
    return rng.poisson(images * (photons / 255)) * 255 / photons


def impulse_noise(images: np.ndarray, rng: np.random.Generator, fraction: float) -> np.ndarray:
    draws = rng.random(images.shape, np.float32)
    return np.where(draws < fraction, np.float32(255) * (draws < fraction / 2), images)


def defocus_blur(
    images: np.ndarray, rng: np.random.Generator, radius: float, sigma: float
) -> np.ndarray:
    from scipy import ndimage

    kernel_radius = int(radius) + 1
    offsets = np.arange(-kernel_radius, kernel_radius + 1)
    disc = np.hypot(offsets[:, None], offsets) <= radius
    kernel = ndimage.gaussian_filter(disc / disc.sum(), sigma, radius=1, mode="constant")
    return ndimage.correlate(images, kernel[None, :, :, None], mode="mirror")


def glass_blur(
    images: np.ndarray, rng: np.random.Generator, sigma: float, pass_count: int
) -> np.ndarray:
    images = np.floor(filters.apply_gaussian_blur(images, sigma, "nearest"))
    image, row, column = np.indices(images.shape[:3], sparse=True)
    # The reference loop runs backwards and reads only unvisited pixels, so it can be vectorized.
    # It does not change the first two rows and columns.
    is_movable = (row >= 2) & (column >= 2)
    for _ in range(pass_count):
        up, left = rng.integers(2, size=(2, *images.shape[:3])) * is_movable
        images = images[image, row - up, column - left]
    return filters.apply_gaussian_blur(images, sigma, "nearest")


def motion_blur(
    images: np.ndarray, rng: np.random.Generator, radius: int, sigma: float
) -> np.ndarray:
    return filters.apply_motion_blur(images, rng.uniform(-45, 45, len(images)), radius, sigma)


def zoom_blur(images: np.ndarray, rng: np.random.Generator, zoom_count: int) -> np.ndarray:
    planes = np.moveaxis(images, 3, 1).copy()
    total = planes.copy()
    for step in range(zoom_count):
        total += filters.zoom_center(planes, 1 + step / 100)
    return np.moveaxis(total / (zoom_count + 1), 1, 3)


def snow(
    images: np.ndarray,
    rng: np.random.Generator,
    mean: float,
    std: float,
    zoom: float,
    threshold: float,
    radius: int,
    sigma: float,
    image_weight: float,
) -> np.ndarray:
    noise = mean + std * rng.standard_normal(images.shape[:3], np.float32)
    noise = filters.zoom_center(noise, zoom)[..., None]
    flakes = np.floor(255 * noise.clip(0, 1) * (noise >= threshold))
    flakes = filters.apply_motion_blur(flakes, rng.uniform(-135, -45, len(images)), radius, sigma)
    whitened = np.maximum(images, 1.5 * convert_to_grayscale(images) + 127.5)
    return image_weight * images + (1 - image_weight) * whitened + (flakes + flakes[:, ::-1, ::-1])


def frost(
    images: np.ndarray, rng: np.random.Generator, image_weight: float, amount: float
) -> np.ndarray:
    count, height, width, channels = images.shape
    top, left = rng.integers(FROST_SIDE, size=(2, count, 1, 1))
    rows, columns = top + np.arange(height)[:, None], left + np.arange(width)
    crops = draw_frost_texture()[rows % FROST_SIDE, columns % FROST_SIDE]
    overlay = crops if channels == 3 else convert_to_grayscale(crops)
    return image_weight * images + amount * overlay


def fog(images: np.ndarray, rng: np.random.Generator, depth: float, decay: float) -> np.ndarray:
    count, height, width, _ = images.shape
    side = max(2, 1 << (max(height, width) - 1).bit_length())
    haze = _draw_diamond_square(count, side, decay, rng)[:, :height, :width, None]
    brightest = images.max((1, 2, 3), keepdims=True)
    return (images + 255 * depth * haze) * (brightest / (brightest + 255 * depth))


def _draw_diamond_square(
    count: int, side: int, decay: float, rng: np.random.Generator
) -> np.ndarray:
    """Return (count, side, side) tileable height maps in [0, 1] by the diamond-square algorithm."""
    maps = np.zeros((count, 1, 1), np.float32)
    amplitude = 100.0
    while (size := maps.shape[1]) < side:
        noise = rng.uniform(-(amplitude**2), amplitude**2, (3, *maps.shape))
        horizontal_sums, vertical_sums = maps + np.roll(maps, -1, 2), maps + np.roll(maps, -1, 1)
        centers = (horizontal_sums + np.roll(horizontal_sums, -1, 1)) / 4 + noise[0]
        finer = np.empty((count, 2 * size, 2 * size), np.float32)
        finer[:, ::2, ::2] = maps
        finer[:, 1::2, 1::2] = centers
        finer[:, ::2, 1::2] = (horizontal_sums + centers + np.roll(centers, 1, 1)) / 4 + noise[1]
        finer[:, 1::2, ::2] = (vertical_sums + centers + np.roll(centers, 1, 2)) / 4 + noise[2]
        maps, amplitude = finer, amplitude / decay
    maps -= maps.min((1, 2), keepdims=True)
    return maps / maps.max((1, 2), keepdims=True)


def brightness(images: np.ndarray, rng: np.random.Generator, amount: float) -> np.ndarray:
    # At a fixed hue and saturation every channel is proportional to HSV's value; black turns gray.
    value = np.maximum.reduce(list(np.moveaxis(images, 3, 0)))[..., None]
    ratios = np.divide(images, value, out=np.ones_like(images), where=value > 0)
    return ratios * np.minimum(value + 255 * amount, 255)


def contrast(images: np.ndarray, rng: np.random.Generator, image_weight: float) -> np.ndarray:
    means = images.mean((1, 2), keepdims=True, dtype=np.float64).astype(np.float32)
    return means + image_weight * (images - means)


def elastic_transform(
    images: np.ndarray, rng: np.random.Generator, strength: float, sigma: float, jitter: float
) -> np.ndarray:
    count, height, width, _ = images.shape
    side = min(height, width)
    scale = side / filters.CIFAR_SIDE
    grid = np.indices((height, width), np.float32)

    corners = np.array([[1, 1], [-1, 1], [-1, -1]])
    anchors = np.array([height // 2, width // 2]) + max(side // 3, 1) * corners
    moved = anchors + scale * rng.uniform(-jitter, jitter, (count, 3, 2))
    inverse_affine = np.linalg.solve(np.dstack([moved, np.ones((count, 3))]), anchors[None])
    coefficients = inverse_affine.astype(np.float32).transpose(1, 2, 0)
    per_row, per_column, offset = coefficients[..., None, None]
    y, x = per_row * grid[0] + per_column * grid[1] + offset
    images = filters.sample_bilinear(images, y, x, repeat_edge=False)

    noise = rng.uniform(-1, 1, (2 * count, height, width)).astype(np.float32)
    smooth_noise = filters.apply_gaussian_blur(noise, sigma * scale, "reflect", truncate=3)
    # A Gaussian `scale` times as wide leaves 1/scale of the noise, hence the square.
    shifts = strength * scale**2 * smooth_noise
    y, x = grid[0] + shifts[:count], grid[1] + shifts[count:]
    return filters.sample_bilinear(images, y, x, repeat_edge=True)


def pixelate(images: np.ndarray, rng: np.random.Generator, side: int) -> np.ndarray:
    def pixelate_image(image: Image.Image) -> Image.Image:
        width, height = (max(1, size * side // filters.CIFAR_SIDE) for size in image.size)
        small = image.resize((width, height), Image.Resampling.BOX)
        return small.resize(image.size, Image.Resampling.BOX)

    return _map_pillow_images(images, pixelate_image)


def jpeg_compression(images: np.ndarray, rng: np.random.Generator, quality: int) -> np.ndarray:
    def compress_image(image: Image.Image) -> Image.Image:
        encoded = io.BytesIO()
        image.save(encoded, "JPEG", quality=quality)
        return Image.open(encoded)

    return _map_pillow_images(images, compress_image)


def _map_pillow_images(
    images: np.ndarray, transform: Callable[[Image.Image], Image.Image]
) -> np.ndarray:
    results = [np.asarray(transform(convert_to_pillow(array))) for array in images.astype(np.uint8)]
    return np.stack(results).reshape(images.shape)


CORRUPTIONS_VERSION = 1
"""Part of every cached set's path. Increment it when the generated pixels change."""
SEVERITIES = (1, 2, 3, 4, 5)
_MAX_BATCH_VALUES = 400_000

# Each corruption's arguments by severity. Function names are stored in file names and results.
_ARGUMENTS: dict[Callable[..., np.ndarray], Sequence[Any]] = {
    gaussian_noise: [0.04, 0.06, 0.08, 0.09, 0.10],
    shot_noise: [500, 250, 100, 75, 50],
    impulse_noise: [0.01, 0.02, 0.03, 0.05, 0.07],
    defocus_blur: [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
    glass_blur: [(0.05, 1), (0.25, 1), (0.4, 1), (0.25, 2), (0.4, 2)],
    motion_blur: [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
    zoom_blur: [7, 12, 16, 21, 26],
    snow: [
        (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
        (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
        (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
        (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
        (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
    ],
    frost: [(1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45)],
    fog: [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
    brightness: [0.05, 0.1, 0.15, 0.2, 0.3],
    contrast: [0.75, 0.5, 0.4, 0.3, 0.15],
    elastic_transform: [
        (0, 0, 2.56),
        (1.6, 6.4, 2.24),
        (2.56, 1.92, 1.92),
        (3.2, 1.28, 1.6),
        (3.2, 0.96, 0.96),
    ],
    pixelate: [30, 28, 27, 24, 20],
    jpeg_compression: [80, 65, 58, 50, 40],
}
CORRUPTIONS = {function.__name__: function for function in _ARGUMENTS}
SETS = [(name, severity) for name in CORRUPTIONS for severity in SEVERITIES]


def corrupt_images(
    images: np.ndarray, name: str, severity: int, rng: np.random.Generator
) -> np.ndarray:
    """Apply the corruption `name` to uint8 (N, H, W, C) `images`, truncating like the reference."""
    function = CORRUPTIONS[name]
    entry = _ARGUMENTS[function][SEVERITIES.index(severity)]
    arguments = entry if isinstance(entry, tuple) else (entry,)
    corrupted = function(np.asarray(images, np.float32), rng, *arguments)
    return corrupted.clip(0, 255).astype(np.uint8, order="C")


def get_batch_slices(images: np.ndarray, count: int) -> list[slice]:
    """Return slices that divide `count` images shaped like `images` into bounded batches."""
    size = max(1, _MAX_BATCH_VALUES // math.prod(images.shape[1:]))
    return [slice(start, start + size) for start in range(0, count, size)]
