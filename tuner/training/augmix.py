"""AugMix (Hendrycks et al., ICLR 2020) on a whole batch, on the images' device.

The host draws every chain and groups the images by operation, so the number of kernels does not
grow with the batch. An operation takes uint8 planes (N, C, H, W) and a signed level (N,) for each,
and computes what Pillow does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tuner.training.augment import compute_source_points, sample_bilinear
from tuner.training.device import copy_to_device

CHAINS = 3
MAX_DEPTH = 3
LEVELS = (0.1, 3.0)
X, Y = 0, 1
_MAX_DISTORTION_LEVEL = 6.0
_CUTOUT_FRACTION = 0.4


def _autocontrast(planes: Tensor, levels: np.ndarray) -> Tensor:
    low, high = planes.amin((2, 3), keepdim=True), planes.amax((2, 3), keepdim=True)
    is_constant = low == high
    span = (high - low).masked_fill_(is_constant, 255).float()
    return (planes - low.masked_fill_(is_constant, 0)).float().mul_(255).div_(span).to(torch.uint8)


def _equalize(planes: Tensor, levels: np.ndarray) -> Tensor:
    pixels = planes.flatten(2)
    values = pixels.long()
    counts = planes.new_zeros((*pixels.shape[:2], 256), dtype=torch.int32)
    counts.scatter_add_(2, values, counts.new_ones(()).expand_as(values))
    brightest = counts.gather(2, pixels.amax(2, keepdim=True).long())
    step = (pixels.shape[2] - brightest) // 255
    darker = counts.cumsum(2, dtype=torch.int32) - counts
    table = ((darker + step // 2) / step.clamp(min=1)).clamp_(max=255).to(torch.uint8)
    table = torch.where(step > 0, table, torch.arange(256, device=table.device, dtype=table.dtype))
    return table.gather(2, values).view(planes.shape)


def _posterize(planes: Tensor, levels: np.ndarray) -> Tensor:
    bits = 4 - np.floor(0.4 * abs(levels))
    return planes & _to_byte_tensor(256 - 2 ** (8 - bits), planes)


def _solarize(planes: Tensor, levels: np.ndarray) -> Tensor:
    bright = planes >= _to_byte_tensor(256 - np.floor(25.6 * abs(levels)), planes)
    return planes ^ bright.view(torch.uint8).mul_(255)


def _to_byte_tensor(values: np.ndarray, planes: Tensor) -> Tensor:
    return copy_to_device(values.astype(np.uint8).reshape(-1, 1, 1, 1), planes.device)


def _rotate(planes: Tensor, levels: np.ndarray) -> Tensor:
    angles = np.radians(np.trunc(3 * levels))
    cos, sin = np.cos(angles), np.sin(angles)
    rotations = np.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 2, 2)
    center = np.array([[planes.shape[3]], [planes.shape[2]]]) / 2
    return _warp(planes, np.concatenate([rotations, center - rotations @ center], axis=2))


def _shear(axis: int, planes: Tensor, levels: np.ndarray) -> Tensor:
    matrices = np.tile(np.eye(2, 3), (len(levels), 1, 1))
    matrices[:, axis, 1 - axis] = 0.03 * levels
    return _warp(planes, matrices)


def _warp(planes: Tensor, matrices: np.ndarray) -> Tensor:
    points = compute_source_points(matrices, planes)
    values = sample_bilinear(planes, points)
    inside = points.abs_().amax(1, keepdim=True).le_(1)
    # Pillow truncates. The offset keeps float32 error from lowering an integer value by 1.
    return values.add_(0.01).mul_(inside).to(torch.uint8)


def _translate(axis: int, planes: Tensor, levels: np.ndarray) -> Tensor:
    dim = 3 - axis
    size = planes.shape[dim]
    shifts = np.trunc(size * levels / 30).astype(np.int64)
    max_shift = int(abs(shifts).max())
    padded = functional.pad(planes, (0, 0) * axis + (max_shift, max_shift))
    # A view of every shift of every image: (N, 2 max_shift + 1, C, H, W).
    shifted = padded.unfold(dim, size, 1).movedim(dim, 1).movedim(-1, dim + 1)
    image, shift = copy_to_device(
        np.stack([np.arange(len(shifts)), shifts + max_shift]), planes.device
    )
    return shifted[image, shift]


# Color, contrast, brightness and sharpness are left out: they overlap the test corruptions.
OPERATIONS: dict[str, Callable[[Tensor, np.ndarray], Tensor]] = {
    "autocontrast": _autocontrast,
    "equalize": _equalize,
    "posterize": _posterize,
    "rotate": _rotate,
    "solarize": _solarize,
    "shear_x": partial(_shear, X),
    "shear_y": partial(_shear, Y),
    "translate_x": partial(_translate, X),
    "translate_y": partial(_translate, Y),
}


@dataclass(frozen=True)
class AugMixParams:
    """The random parameters of one mixed view of N images."""

    operations: np.ndarray
    """(MAX_DEPTH, CHAINS, N): indices in OPERATIONS, and -1 past the end of a chain."""
    levels: np.ndarray
    """(MAX_DEPTH, CHAINS, N), each with a random sign."""
    weights: np.ndarray
    """(1 + CHAINS, N): the weight of the clean image, then of each chain."""

    @classmethod
    def draw(cls, image_count: int, rng: np.random.Generator) -> Self:
        shape = (MAX_DEPTH, CHAINS, image_count)
        depths = rng.integers(1, MAX_DEPTH + 1, size=shape[1:])
        operations = rng.integers(len(OPERATIONS), size=shape)
        operations[np.arange(MAX_DEPTH)[:, None, None] >= depths] = -1
        levels = rng.uniform(*LEVELS, size=shape) * rng.choice([-1, 1], size=shape)
        mixed = rng.random(image_count)
        weights = np.vstack([1 - mixed, mixed * rng.dirichlet(np.ones(CHAINS), size=image_count).T])
        return cls(operations, levels, weights)


def augmix(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Return one mixed view of uint8 `images` (N, H, W, C), as float32 from 0 to 255."""
    params = AugMixParams.draw(len(images), rng)
    clean = images.permute(0, 3, 1, 2).contiguous()
    chains = clean.repeat(CHAINS, 1, 1, 1)
    for operations, levels in zip(params.operations, params.levels, strict=True):
        chains = _apply_operations(chains, operations.ravel(), levels.ravel())

    weights = copy_to_device(
        params.weights.astype(np.float32)[..., None, None, None], images.device
    )
    mixed = clean * weights[0]
    for chain, weight in zip(chains.chunk(CHAINS), weights[1:], strict=True):
        mixed.addcmul_(chain, weight)
    return mixed.permute(0, 2, 3, 1).contiguous()


def distort_images(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply one random operation, and a gray cutout, to each of uint8 `images` (N, H, W, C)."""
    image_count, height, width, _ = images.shape
    operations = rng.integers(len(OPERATIONS), size=image_count)
    levels = rng.uniform(-_MAX_DISTORTION_LEVEL, _MAX_DISTORTION_LEVEL, image_count)
    planes = _apply_operations(images.permute(0, 3, 1, 2).contiguous(), operations, levels)
    offsets = [
        (np.arange(size) + 0.5) / size - rng.random((image_count, 1)) for size in (height, width)
    ]
    rows, columns = (copy_to_device(abs(o) < _CUTOUT_FRACTION / 2, images.device) for o in offsets)
    planes.masked_fill_(rows[:, None, :, None] & columns[:, None, None, :], 128)
    return planes.permute(0, 2, 3, 1).contiguous()


def _apply_operations(chains: Tensor, operations: np.ndarray, levels: np.ndarray) -> Tensor:
    """Apply one operation to each image in `chains`."""
    groups = [np.flatnonzero(operations == index) for index in range(-1, len(OPERATIONS))]
    order = np.concatenate(groups)
    # Two gathers, as they copy whole images at a time and a scatter does not.
    sort_order, inverse_order = copy_to_device(np.stack([order, order.argsort()]), chains.device)
    finished, *inputs = chains.index_select(0, sort_order).split([len(group) for group in groups])
    outputs = [
        operation(planes, levels[group]) if len(group) else planes
        for operation, planes, group in zip(OPERATIONS.values(), inputs, groups[1:], strict=True)
    ]
    return torch.cat([finished, *outputs]).index_select(0, inverse_order)
