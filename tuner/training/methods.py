"""The formulas of the training methods: mixup, ELR, label correction, L1 and the weight average.

They apply to any loss. None of them branches on a tensor's value, so that a step can run in a CUDA
graph or under `torch.vmap`.
"""

from typing import cast

import torch
from torch import Tensor

from tuner.losses.functions import LossFunction, compute_jensen_shannon
from tuner.spec.schema import Training
from tuner.trial import TrainingTask

AVERAGE_INTERVAL_STEPS = 4
_RELABEL_EMA_DECAY = 0.998
_RELABEL_START_FRACTION = 0.2
_NOISE_RATE_RANGE = (0.01, 0.8)
# The authors give one value for CIFAR-10 and one for CIFAR-100. This count is between the two.
_MANY_CLASSES = 32
_L1_PENALTIES = {"anl": (5e-5, 5e-7), "jal": (5e-5, 5e-6)}
_ELR_MOMENTA, _ELR_WEIGHTS = (0.7, 0.9), (3.0, 7.0)
_ELR_MIN_PROBABILITY = 1e-4


def compute_objective(
    loss: LossFunction,
    args: dict[str, Tensor],
    js_weight: float,
    logits: Tensor,
    labels: Tensor,
    mixup_weight: Tensor | None = None,
    elr_targets: Tensor | None = None,
) -> Tensor:
    """Return the scalar that a training step minimizes.

    Args:
        loss: The trial's loss function.
        args: Its arguments.
        js_weight: The weight of AugMix's consistency term, if there are several views.
        logits: (views × n, K). Only the first view is compared with the labels.
        labels: (n,) class indices.
        mixup_weight: The weight of each sample in its mixture with the previous sample.
        elr_targets: (n, K) running averages of the samples' predicted probabilities.
    """
    first_view = logits if len(logits) == len(labels) else logits[: len(labels)]
    targets = list_weighted_targets(labels, mixup_weight)
    value = sum(weight * loss(first_view, target, **args) for weight, target in targets)
    if elr_targets is not None:
        value = value + compute_elr_penalty(first_view, elr_targets, mixup_weight)
    if first_view is not logits:
        value = value + js_weight * compute_jensen_shannon(logits.unflatten(0, (-1, len(labels))))
    return cast(Tensor, value)


def list_weighted_targets(
    targets: Tensor, mixup_weight: Tensor | None
) -> list[tuple[Tensor | float, Tensor]]:
    """Return (weight, targets) for the samples and, under mixup, for their partners."""
    if mixup_weight is None:
        return [(1.0, targets)]
    return [(mixup_weight, targets), (1 - mixup_weight, targets.roll(1, 0))]


def compute_elr_penalty(logits: Tensor, targets: Tensor, mixup_weight: Tensor | None) -> Tensor:
    """Return ELR's regularizer, for `logits` and running average `targets`, both (n, K)."""
    mixture = sum(weight * rows for weight, rows in list_weighted_targets(targets, mixup_weight))
    agreement = (mixture * _clamp_probabilities(logits)).sum(1)
    return _ELR_WEIGHTS[logits.shape[1] >= _MANY_CLASSES] * torch.log1p(-agreement).mean()


def update_elr_targets(targets: Tensor, logits: Tensor) -> Tensor:
    """Return `targets` (n, K), moved toward the probabilities of `logits` (Liu et al., 2020)."""
    probabilities = _clamp_probabilities(logits.detach())
    momentum = _ELR_MOMENTA[logits.shape[1] >= _MANY_CLASSES]
    return targets.lerp(probabilities / probabilities.sum(1, keepdim=True), 1 - momentum)


def _clamp_probabilities(logits: Tensor) -> Tensor:
    return logits.softmax(1).clamp(_ELR_MIN_PROBABILITY, 1 - _ELR_MIN_PROBABILITY)


def is_relabeling_epoch(training: Training, epoch: int) -> bool:
    """Return whether labels are corrected after `epoch` finished epochs."""
    first_epoch = _RELABEL_START_FRACTION * training.epochs
    return training.method == "relabel" and first_epoch <= epoch < training.epochs


def correct_labels(logits: Tensor, given_labels: Tensor) -> Tensor:
    """Return each sample's most probable class, given a model's `logits` and the sample's label.

    The prior is the model's probability, squared. The likelihood is that of symmetric noise at the
    rate at which the model disagrees with `given_labels`.
    """
    noise_rate = (logits.argmax(1) != given_labels).float().mean().clamp(*_NOISE_RATE_RANGE)
    log_likelihood_ratio = ((1 - noise_rate) * (logits.shape[1] - 1) / noise_rate).log()
    bonus = log_likelihood_ratio.clamp(min=0).expand(len(logits), 1)
    return (2 * logits).scatter_add_(1, given_labels[:, None], bonus).argmax(1)


def get_ema_decay(training: Training) -> float:
    """Return the decay of the weight average, or 0 for none. Label correction always uses one."""
    return training.ema_decay or (_RELABEL_EMA_DECAY if training.method == "relabel" else 0.0)


def compute_average_weight(decay: float, step_count: int) -> float:
    """Return the weight of the current weights in the update after `step_count` steps.

    The decay per step warms up, so that the average covers at most about the last tenth of the
    steps so far, and one `decay` suits short and long schedules.
    """
    return 1 - min(decay, (1 + step_count) / (10 + step_count)) ** AVERAGE_INTERVAL_STEPS


def get_l1_penalty(task: TrainingTask, class_count: int) -> float:
    """Return the weight of the L1 penalty. `auto` is the value that the loss's authors use."""
    if task.training.l1_penalty != "auto":
        return task.training.l1_penalty
    return _L1_PENALTIES.get(task.loss, (0.0, 0.0))[class_count >= _MANY_CLASSES]
