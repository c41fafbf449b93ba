"""Flips and crops of a whole batch, on the images' device.

Every random number is drawn on the host, so a seed gives the same draws on any device, and
nothing here waits for the device.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tuner.training.device import copy_to_device

PADDING = 4
_AREA = (0.35, 1.0)
_LOG_ASPECT = (math.log(3 / 4), math.log(4 / 3))


def flip_crop(images: Tensor, fill: Tensor, rng: np.random.Generator, flip: bool = True) -> Tensor:
    """Flip, pad with the color `fill` (C,) and crop each of uint8 `images` (N, H, W, C)."""
    image_count, height, width, channels = images.shape
    top, left = rng.integers(2 * PADDING + 1, size=(2, image_count, 1))
    flipped = (rng.random((image_count, 1)) < 0.5) & flip

    padded_height, padded_width = height + 2 * PADDING, width + 2 * PADDING
    padded = fill.repeat(padded_width).expand(image_count, padded_height, -1).contiguous()
    padded[:, PADDING:-PADDING, PADDING * channels : -PADDING * channels] = images.flatten(2)

    rows = padded_height * np.arange(image_count)[:, None] + top + np.arange(height)
    columns = left + np.where(flipped, np.arange(width)[::-1], np.arange(width))
    values = (channels * columns[:, :, None] + np.arange(channels)).reshape(image_count, 1, -1)
    selected_rows = padded.flatten(0, 1).index_select(
        0, copy_to_device(rows.ravel(), images.device)
    )
    column_indices = copy_to_device(values, images.device).expand(-1, height, -1)
    return selected_rows.view(image_count, height, -1).gather(2, column_indices).view(images.shape)


def resized_crop(images: Tensor, rng: np.random.Generator, flip: bool = True) -> Tensor:
    """Enlarge a random part of each of uint8 `images` (N, H, W, C) to full size, and flip it.

    The aspect ratio is relative to the image's own, so it bounds the distortion at any shape.
    """
    image_count, height, width, _ = images.shape
    fractions = _sample_crop_fractions(image_count, rng)
    corners = rng.random((image_count, 2)) * (1 - fractions)
    flipped = (rng.random(image_count) < 0.5) & flip

    matrices = np.zeros((image_count, 2, 3))
    widths = fractions[:, 0]
    matrices[:, 0, 0] = np.where(flipped, -widths, widths)
    matrices[:, 0, 2] = (corners[:, 0] + flipped * widths) * width
    matrices[:, 1, 1] = fractions[:, 1]
    matrices[:, 1, 2] = corners[:, 1] * height
    planes = images.permute(0, 3, 1, 2)
    resized = (
        sample_bilinear(planes, compute_source_points(matrices, planes))
        .round_()
        .permute(0, 2, 3, 1)
    )
    return resized.to(torch.uint8, memory_format=torch.contiguous_format)


def _sample_crop_fractions(image_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (N, 2) fractions of the width and height, redrawing crops that exceed the image."""
    fractions = np.full((image_count, 2), np.inf)
    while (rows := np.flatnonzero(fractions.max(1) > 1)).size:
        area = rng.uniform(*_AREA, size=(rows.size, 1))
        aspect = np.exp(rng.uniform(*_LOG_ASPECT, size=(rows.size, 1)))
        fractions[rows] = np.sqrt(area * aspect ** np.array([1, -1]))
    return fractions


def compute_source_points(matrices: np.ndarray, planes: Tensor) -> Tensor:
    """Return the (N, 2, H, W) source x and y of each pixel of `planes`, with the edges at ±1.

    `matrices` (N, 2, 3) map an output's (x, y, 1) to the input's (x, y) in pixels, as Pillow's do.
    """
    height, width = planes.shape[2:]
    scaled = matrices * (2 / np.array([[width], [height]]))
    x_terms = scaled[:, :, :1] * (np.arange(width) + 0.5)
    y_terms = scaled[:, :, 1:2] * (np.arange(height) + 0.5) + scaled[:, :, 2:] - 1
    # A sum, as affine_grid's matrix product loses whole gray levels under TF32 or autocast.
    terms = copy_to_device(
        np.concatenate([x_terms, y_terms], axis=2, dtype=np.float32), planes.device
    )
    return terms[:, :, None, :width] + terms[:, :, width:, None]


def sample_bilinear(planes: Tensor, points: Tensor) -> Tensor:
    """Interpolate `planes` (N, C, H, W) at `points` in float32, repeating the edge pixels."""
    values = planes.to(torch.float32, memory_format=torch.contiguous_format)
    grid = points.permute(0, 2, 3, 1)
    return functional.grid_sample(values, grid, padding_mode="border", align_corners=False)
