"""Batched filters and textures that the corruptions share. Images are float32 (N, H, W, C)."""

import math
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageDraw

CIFAR_SIDE = 32


def apply_gaussian_blur(
    images: np.ndarray, sigma: float, border: str, truncate: float = 4
) -> np.ndarray:
    """Blur with a kernel of radius `truncate` × `sigma`. `border` is a SciPy boundary mode."""
    from scipy import ndimage  # Slow to import, and not needed to list the corruptions.

    return ndimage.gaussian_filter(images, sigma, mode=border, truncate=truncate, axes=(1, 2))


def apply_motion_blur(
    images: np.ndarray, degrees: np.ndarray, radius: int, sigma: float
) -> np.ndarray:
    """Apply ImageMagick's one-sided motion blur and rounding, at one angle per image."""
    padding = 2 * radius
    weights = np.exp(-(np.arange(padding + 1, dtype=np.float32) ** 2) / (2 * sigma**2))
    padded = np.pad(images, ((0, 0), (padding, padding), (padding, padding), (0, 0)), mode="edge")
    windows = sliding_window_view(padded, images.shape[1:3], axis=(1, 2))
    shifted = np.moveaxis(windows, 3, 5)
    direction = np.stack([np.sin(np.radians(degrees)), np.cos(np.radians(degrees))])
    total = np.zeros_like(images)
    for tap, weight in enumerate(weights / weights.sum()):
        row_offset, column_offset = padding + np.ceil(tap * direction - 0.5).astype(int)
        total += weight * shifted[np.arange(len(images)), row_offset, column_offset]
    return total.round()


def zoom_center(planes: np.ndarray, factor: float) -> np.ndarray:
    """Enlarge the center of `planes` (..., H, W) by `factor`, bilinearly with aligned corners."""
    height, width = planes.shape[-2:]
    widened = planes.reshape(-1, width) @ _build_zoom_matrix(width, factor).T
    return _build_zoom_matrix(height, factor) @ widened.reshape(planes.shape)


def _build_zoom_matrix(size: int, factor: float) -> np.ndarray:
    # The crop is in whole pixels, which would round a slight zoom of a tiny image down to none.
    side = max(size, CIFAR_SIDE)
    crop_size = math.ceil(side / factor)
    enlarged = round(crop_size * factor)
    enlarged_coordinates = (side - crop_size) // 2 + np.linspace(0, crop_size - 1, enlarged)
    coordinates = enlarged_coordinates[(enlarged - side) // 2 :][:side]
    sources = np.linspace(coordinates[0], coordinates[-1], size) * (size - 1) / (side - 1)
    return np.maximum(1 - abs(sources[:, None] - np.arange(size)), 0).astype(np.float32)


def sample_bilinear(
    images: np.ndarray, y: np.ndarray, x: np.ndarray, repeat_edge: bool
) -> np.ndarray:
    """Interpolate at rows `y` and columns `x`, both (N, H, W), reflecting at the border."""
    count, height, width, channels = images.shape
    pixels = images.reshape(-1, channels)
    first_rows = height * np.arange(count)[:, None, None]
    columns = _get_neighbors(x, width, repeat_edge)
    total = np.zeros_like(images)
    for row, row_weight in _get_neighbors(y, height, repeat_edge):
        for column, column_weight in columns:
            values = pixels.take((first_rows + row) * width + column, axis=0)
            total += (row_weight * column_weight)[..., None] * values
    return total


def _get_neighbors(
    coordinates: np.ndarray, size: int, repeat_edge: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the indices and weights of the pixels before and after each of `coordinates`."""
    indices = np.arange(size)
    mirrored = np.concatenate([indices, indices[::-1] if repeat_edge else indices[-2:0:-1]])
    floor_values = np.floor(coordinates)
    fraction, index = (coordinates - floor_values).astype(np.float32), floor_values.astype(np.intp)
    return [
        (mirrored.take(index, mode="wrap"), 1 - fraction),
        (mirrored.take(index + 1, mode="wrap"), fraction),
    ]


def convert_to_grayscale(images: np.ndarray) -> np.ndarray:
    """Return the luma (..., 1) of grayscale or RGB `images`."""
    if images.shape[-1] == 1:
        return images
    return images @ np.array([[0.299], [0.587], [0.114]], np.float32)


FROST_SIDE = 384
_CRYSTAL_COUNT = 700
_OVERSAMPLING = 3
_THIN_ICE_RGB = np.array([60, 90, 120], np.float32)
_THICK_ICE_RGB = np.array([240, 248, 255], np.float32)


@cache
def draw_frost_texture() -> np.ndarray:
    """Return a tileable float32 (FROST_SIDE, FROST_SIDE, 3) frost texture in [0, 255]."""
    rng = np.random.default_rng(0)
    background = (
        0.35
        + 0.15 * _draw_smooth_noise(20, rng)
        + 0.07 * _draw_smooth_noise(3, rng)
        + 0.07 * _draw_smooth_noise(0.6, rng)
    )
    thickness = (background + (1 - background) * _draw_crystals(rng)).clip(0, 1)[..., None]
    return _THIN_ICE_RGB + thickness * (_THICK_ICE_RGB - _THIN_ICE_RGB)


def _draw_smooth_noise(sigma: float, rng: np.random.Generator) -> np.ndarray:
    noise = rng.standard_normal((1, FROST_SIDE, FROST_SIDE), np.float32)
    field = apply_gaussian_blur(noise, sigma, "wrap")[0]
    return field / field.std()


def _draw_crystals(rng: np.random.Generator) -> np.ndarray:
    """Return a (FROST_SIDE, FROST_SIDE) mask in [0, 1] of ice crystals that branch at 60°."""
    # Draw on a canvas of twice the size, then wrap its margins around so that the texture tiles.
    side = FROST_SIDE * _OVERSAMPLING
    canvas = Image.new("L", (2 * side, 2 * side))
    draw = ImageDraw.Draw(canvas)
    for _ in range(_CRYSTAL_COUNT):
        root = complex(*rng.uniform(side / 2, 3 * side / 2, 2))
        stem = _OVERSAMPLING * rng.uniform(8, 36) * np.exp(2j * np.pi * rng.random())
        strokes = [(root, stem)]
        for offset in rng.random(12):
            rotation = np.exp(rng.choice([-1j, 1j]) * np.pi / 3)
            strokes.append((root + offset * stem, 0.4 * (1 - offset) * stem * rotation))
        intensity = int(rng.integers(130, 256))
        for start, stroke in strokes:
            end = start + stroke
            draw.line((start.real, start.imag, end.real, end.imag), fill=intensity, width=2)
    drawn = np.asarray(canvas.reduce(_OVERSAMPLING), np.float32) / 255
    return drawn.reshape(2, FROST_SIDE, 2, FROST_SIDE).max((0, 2))
