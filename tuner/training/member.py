"""One task's network and optimizer, and the training step that every device runs."""

import copy
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from tuner.losses.criterion import convert_to_tensors, get_loss_function
from tuner.models.factory import find_last_linear
from tuner.training import methods
from tuner.training.batches import Batch, BatchKey
from tuner.training.device import compute_logits
from tuner.training.features import Standardizer, create_zero_head
from tuner.training.inputs import InputPipeline
from tuner.training.optimizer import Optimizer, compute_learning_rate
from tuner.trial import TrainingTask


def build_network(pipeline: InputPipeline, seed: int) -> nn.Module:
    """Build what a trial trains: the study's model, or a zero linear head on frozen features."""
    if not pipeline.study.training.frozen:
        network = pipeline.build_full_network(seed).train()
        if pipeline.fits_head:
            find_last_linear(network)[1].load_state_dict(pipeline.fitted_head)
        return network
    return create_zero_head(pipeline.backbone.width, pipeline.class_count, pipeline.device)


def export_weights(pipeline: InputPipeline, network: nn.Module) -> dict[str, Tensor]:
    """Return a trained network's weights, as they are named and scaled in the study's model."""
    if not (pipeline.study.training.frozen and isinstance(pipeline.transform, Standardizer)):
        return network.state_dict()
    head = pipeline.transform.fold_into(network.state_dict())
    return {f"{pipeline.backbone.head_path}.{name}": tensor for name, tensor in head.items()}


class StepFunctions(NamedTuple):
    """The two parts of a step. They compile separately, so one network serves every loss."""

    forward: Callable[..., Tensor] = compute_logits
    objective: Callable[..., Tensor] = methods.compute_objective


EAGER = StepFunctions()


class PackMember:
    """The training state of one task."""

    def __init__(self, task: TrainingTask, network: nn.Module, pipeline: InputPipeline) -> None:
        device, labels = pipeline.device, pipeline.dataset.train.labels
        self.task, self.network, self.batch_key = task, network, BatchKey.from_task(task)
        self.loss = get_loss_function(task.loss)
        self.loss_args = convert_to_tensors(task.args, device)
        l1_penalty = methods.get_l1_penalty(task, pipeline.class_count)
        scales_loss = pipeline.dtype == torch.float16
        self.optimizer = Optimizer(network, task.training, device, l1_penalty, scales_loss)
        self.steps_per_epoch = len(labels) // task.training.batch_size
        self.loss_sum = torch.zeros((), device=device)
        self.epoch = 0
        """The number of finished epochs."""
        self.has_diverged = False

        self.sample_state: dict[str, Tensor] = {}
        """The method's tensors, with a row for each training sample."""
        if task.training.method == "relabel":
            self.sample_state["labels"] = torch.tensor(labels, device=device)
        elif task.training.method == "elr":
            shape = (len(labels), pipeline.class_count)
            self.sample_state["elr_targets"] = torch.zeros(shape, device=device)

        self.networks = [network]
        """The networks to evaluate: the trained one, and then its weight average if it has one."""
        self._ema_decay = methods.get_ema_decay(task.training)
        if self._ema_decay:
            self.networks.append(copy.deepcopy(network).requires_grad_(False))
        self._float_tensors = [
            [t for t in (*n.parameters(), *n.buffers()) if t.is_floating_point()]
            for n in self.networks
        ]

    def get_learning_rate(self, step: int) -> float:
        return compute_learning_rate(self.task.training, step, self.steps_per_epoch)

    def prepare_targets(
        self, batch: Batch, logits: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Update the method's state, and return the last three arguments of `compute_objective`."""
        labels, elr_targets = batch.labels, None
        if (corrected_labels := self.sample_state.get("labels")) is not None:
            labels = corrected_labels[batch.indices]
        if (all_targets := self.sample_state.get("elr_targets")) is not None:
            first_view = logits[: len(labels)]
            elr_targets = methods.update_elr_targets(all_targets[batch.indices], first_view)
            all_targets[batch.indices] = elr_targets
        return labels, batch.mixup_weight, elr_targets

    def train_step(self, batch: Batch, functions: StepFunctions = EAGER) -> None:
        """Take one step at the rate in `optimizer.lr`. A CUDA graph captures this call."""
        logits = functions.forward(self.network, batch.inputs)
        js_weight, targets = self.task.training.js_weight, self.prepare_targets(batch, logits)
        value = functions.objective(self.loss, self.loss_args, js_weight, logits, *targets)
        self.optimizer.minimize(value)
        self.loss_sum += value.detach()

    def update_average(self, step: int) -> None:
        """Move the average toward the weights and running statistics, if `step` is due."""
        if self._ema_decay and (step + 1) % methods.AVERAGE_INTERVAL_STEPS == 0:
            current, average = self._float_tensors
            weight = methods.compute_average_weight(self._ema_decay, step + 1)
            get_ema_multi_avg_fn(1 - weight)(average, current, None)

    def get_trained_tensors(self) -> list[Tensor]:
        """Return the tensor objects of the network, the optimizer and the loss sum."""
        network_tensors = [*self.network.parameters(), *self.network.buffers()]
        return [*network_tensors, *self.optimizer.state_dict().values(), self.loss_sum]

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live tensors that training changes, under the names that checkpoints store."""
        state = self.optimizer.state_dict() | self.sample_state | {"loss_sum": self.loss_sum}
        for prefix, network in zip(("network.", "average."), self.networks, strict=False):
            state |= network.state_dict(prefix=prefix)
        return state

    def clone_state_dict(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.state_dict().items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copy `state` in place, because a captured graph holds the tensors' addresses."""
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])

    @torch.no_grad()
    def is_finite(self) -> Tensor:
        """Return whether the epoch's loss and the weights are finite, as a device tensor."""
        tensors = [self.loss_sum, *self.optimizer.parameters]
        return nn.utils.get_total_norm(tensors, foreach=True).isfinite()
