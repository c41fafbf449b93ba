"""Batch streams: an epoch's samples, drawn and augmented once for all the members that use them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tuner.training import augment
from tuner.training.augmix import augmix, distort_images
from tuner.training.device import copy_to_device
from tuner.training.inputs import InputPipeline
from tuner.trial import TrainingTask

# Input values in a block. A GPU is fastest with few large kernels, and a CPU within its cache.
_BLOCK_VALUES = {"cpu": 2**20, "cuda": 2**24}


@dataclass(frozen=True)
class BatchKey:
    """Everything that determines a task's batches. Tasks with equal keys share one stream."""

    seed: int
    batch_size: int
    sampling: str
    augment: str
    padding: str
    augmix: bool
    mixup_alpha: float
    input_dropout: float
    is_strong: bool
    """Whether images get the strong augmentation of label correction."""

    @classmethod
    def from_task(cls, task: TrainingTask) -> Self:
        training = task.training
        is_strong = training.method == "relabel" and training.augment != "none"
        settings = training.model_dump(include=set[str](cls.__match_args__))
        return cls(seed=task.seed, is_strong=is_strong, **settings)


class Batch(NamedTuple):
    """The tensors of one training step."""

    inputs: Tensor
    """(views × n, ...), with the view that AugMix leaves unchanged first."""
    labels: Tensor
    """(n,) given labels."""
    indices: Tensor
    """(n,) indices into the training split."""
    mixup_weight: Tensor | None
    """The weight of each sample in its mixture with the previous sample of the batch."""


@dataclass(frozen=True)
class BatchBlock:
    """Consecutive batches that were augmented together."""

    batches: list[Batch]
    first_step: int
    """The index of the first batch, from the start of training."""
    seed: int
    """The seed for randomness inside the network, such as dropout."""


def iter_batch_blocks(pipeline: InputPipeline, key: BatchKey, epoch: int) -> Iterator[BatchBlock]:
    """Yield an epoch's batches, which depend only on the arguments. A partial batch is dropped."""
    rng, train = np.random.default_rng([key.seed, epoch]), pipeline.dataset.train
    step_count = len(train.indices) // key.batch_size
    if key.sampling == "balanced":
        order = sample_balanced_indices(train.labels, step_count * key.batch_size, rng)
    else:
        order = rng.permutation(len(train.indices))
    order = order[: step_count * key.batch_size].reshape(step_count, key.batch_size)
    batch_values = key.batch_size * pipeline.samples.array[0].size
    block_size = max(1, _BLOCK_VALUES[pipeline.device.type] // batch_values)
    starts = range(0, step_count, block_size)
    block_indices = [order[start : start + block_size] for start in starts]
    blocks = pipeline.samples.iter_rows(train.indices[indices.ravel()] for indices in block_indices)
    for start, indices, samples in zip(starts, block_indices, blocks, strict=True):
        inputs, mixup_weights = _augment_block(pipeline, key, samples, rng)
        labels = copy_to_device(train.labels[indices], pipeline.device)
        columns = (inputs, labels, copy_to_device(indices, pipeline.device), mixup_weights)
        batches = [Batch(*tensors) for tensors in zip(*columns, strict=True)]
        yield BatchBlock(batches, epoch * step_count + start, int(rng.integers(2**62)))


def _augment_block(
    pipeline: InputPipeline, key: BatchKey, samples: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Sequence[Tensor | None]]:
    """Return network inputs (steps, views × n, ...), and each step's mixup weight."""
    samples = _crop_images(pipeline, key, samples, rng)
    if key.is_strong:
        samples = distort_images(samples, rng)
    views = [samples, augmix(samples, rng), augmix(samples, rng)] if key.augmix else [samples]
    views = [view.unflatten(0, (-1, 1, key.batch_size)) for view in views]
    samples = torch.cat(views, 1) if key.augmix else views[0]
    step_count = len(samples)
    mixup_weights: Sequence[Tensor | None] = [None] * step_count
    if key.mixup_alpha:
        draws = rng.beta(key.mixup_alpha, key.mixup_alpha, step_count).astype(np.float32)
        weights = copy_to_device(np.maximum(draws, 1 - draws), pipeline.device)
        partners = samples.roll(1, 2).float()
        samples = partners.lerp_(samples.float(), weights.view(-1, *[1] * (samples.ndim - 1)))
        mixup_weights = weights.unbind()
    inputs = pipeline.transform(samples.flatten(0, 2), pipeline.dtype)
    if key.input_dropout:
        is_kept = rng.random(inputs.shape, np.float32) >= key.input_dropout
        inputs.mul_(copy_to_device(is_kept, pipeline.device)).div_(1 - key.input_dropout)
    return inputs.unflatten(0, (step_count, -1)), mixup_weights


def sample_balanced_indices(
    labels: np.ndarray, sample_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return at least `sample_count` shuffled indices into `labels`, equally many per class."""
    classes = np.unique(labels)
    class_size = -(-sample_count // len(classes))
    indices = [np.resize(rng.permutation(np.flatnonzero(labels == c)), class_size) for c in classes]
    return rng.permutation(np.concatenate(indices))


def _crop_images(
    pipeline: InputPipeline, key: BatchKey, images: Tensor, rng: np.random.Generator
) -> Tensor:
    if key.augment in ("crop", "flip_crop"):
        color = np.multiply(pipeline.dataset.mean, 255 if key.padding == "mean" else 0)
        fill = copy_to_device(color.round().astype(np.uint8), pipeline.device)
        return augment.flip_crop(images, fill, rng, flip=key.augment == "flip_crop")
    if key.augment in ("scale_crop", "resized_crop"):
        return augment.resized_crop(images, rng, flip=key.augment == "resized_crop")
    return images
