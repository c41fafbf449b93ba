"""Learning rate schedules, and an optimizer that a CUDA graph can capture."""

import math

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from tuner.spec.schema import Training

_INITIAL_LOSS_SCALE = 1024.0
# The scale doubles in 2,000 steps, as with torch.amp.GradScaler.
_LOSS_SCALE_GROWTH = 2 ** (1 / 2000)


def compute_learning_rate(training: Training, step: int, steps_per_epoch: int) -> float:
    """Return the learning rate at `step`, which counts from 0 at the start of training."""
    warmup_steps = round(training.warmup_epochs * steps_per_epoch)
    if step < warmup_steps:
        return training.lr * (step + 1) / warmup_steps
    if training.schedule == "step":
        return training.lr / 10 ** (step // steps_per_epoch // training.step_epochs)
    if training.schedule == "cosine":
        progress = (step - warmup_steps) / (training.epochs * steps_per_epoch - warmup_steps)
        amplitude = training.lr - training.final_lr
        return training.final_lr + amplitude * (1 + math.cos(math.pi * progress)) / 2
    return training.lr


class Optimizer:
    """Fused SGD or AdamW. All its state is allocated up front, and `lr` is a tensor.

    `scales_loss` enables dynamic loss scaling for fp16: a step whose gradients overflow is skipped
    and halves the scale, which otherwise grows slowly.
    """

    def __init__(
        self,
        network: nn.Module,
        training: Training,
        device: torch.device,
        l1_penalty: float = 0.0,
        scales_loss: bool = False,
    ) -> None:
        self.training, self.l1_penalty = training, l1_penalty
        self.loss_scale = torch.tensor(_INITIAL_LOSS_SCALE, device=device) if scales_loss else None
        self.lr = torch.zeros((), device=device)
        self.parameters = [p for p in network.parameters() if p.requires_grad]
        self.momenta = [torch.zeros_like(p) for p in self.parameters]
        adaptive = self.parameters if training.optimizer == "adamw" else []
        self.second_moments = [torch.zeros_like(p) for p in adaptive]
        self.step_counts = [torch.zeros((), device=device) for _ in adaptive]

        self.weight_decays: list[float] = []
        layers = [m for m in network.modules() if isinstance(m, nn.Linear | nn.BatchNorm1d)]
        linear_ids = {id(parameter) for layer in layers for parameter in layer.parameters()}
        for parameter in self.parameters:
            decay = training.weight_decay
            if training.linear_weight_decay is not None and id(parameter) in linear_ids:
                decay = training.linear_weight_decay
            # SGD decays every parameter, as in the sources. AdamW skips biases and norm layers.
            if adaptive and parameter.ndim < 2:
                decay = 0.0
            self.weight_decays.append(decay)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live state tensors, under the names that checkpoints store."""
        groups = {"momentum": self.momenta, "square": self.second_moments, "step": self.step_counts}
        groups["loss_scale"] = [] if self.loss_scale is None else [self.loss_scale]
        return {f"{name}.{i}": t for name, group in groups.items() for i, t in enumerate(group)}

    def minimize(self, value: Tensor) -> None:
        """Backpropagate the scalar `value`, and update the parameters."""
        value.backward(self.loss_scale)
        self._apply_gradients(
            {i: p.grad for i, p in enumerate(self.parameters) if p.grad is not None}
        )
        self.zero_grad()

    @torch.no_grad()
    def _apply_gradients(self, gradients: dict[int, Tensor]) -> None:
        overflow, tensors = None, list(gradients.values())
        if self.loss_scale is not None:
            torch._foreach_div_(tensors, self.loss_scale)
            is_finite = nn.utils.get_total_norm(tensors).isfinite()
            overflow = (~is_finite).float()
            self.loss_scale *= torch.where(is_finite, _LOSS_SCALE_GROWTH, 0.5)
        if self.l1_penalty:
            signs = torch._foreach_sign([self.parameters[index] for index in gradients])
            torch._foreach_add_(tensors, signs, alpha=self.l1_penalty)
        if self.training.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self.training.clip_norm)
        for decay in dict.fromkeys(self.weight_decays):
            if group := {i: g for i, g in gradients.items() if self.weight_decays[i] == decay}:
                self._update_parameters(group, decay, overflow)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _update_parameters(
        self, gradients: dict[int, Tensor], decay: float, overflow: Tensor | None
    ) -> None:
        def select(tensors: list) -> list:
            return [tensors[index] for index in gradients]

        tensors = (select(self.parameters), list(gradients.values()), select(self.momenta))
        options: dict = {"lr": self.lr, "weight_decay": decay, "fused": True, "maximize": False}
        options["found_inf"] = overflow
        momentum, nesterov = self.training.momentum, self.training.nesterov
        if self.training.optimizer == "sgd":
            sgd(*tensors, momentum=momentum, dampening=0.0, nesterov=nesterov, **options)
        else:
            options |= {"amsgrad": False, "beta1": momentum, "beta2": 0.999, "eps": 1e-8}
            adamw(*tensors, select(self.second_moments), [], select(self.step_counts), **options)
