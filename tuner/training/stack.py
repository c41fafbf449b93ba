"""Training linear heads or perceptrons on a CPU with one batched matrix product per layer.

For such small networks, most of a step's time is Python and dispatch overhead, which a stack pays
once for all its members. Every operation computes a member's slice in the same way at any stack
size, so a result does not depend on the other members.
"""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from tuner.losses.functions import LOSSES
from tuner.training.batches import Batch, BatchBlock
from tuner.training.device import CPU
from tuner.training.inputs import InputPipeline
from tuner.training.member import PackMember
from tuner.training.methods import compute_elr_penalty, list_weighted_targets

# A larger stack's weights and activations no longer fit in the CPU's cache.
_MAX_STACK_PARAMETERS = 2**20


def create_stacks(pipeline: InputPipeline, members: Iterable[PackMember]) -> list["MemberStack"]:
    """Stack the members that qualify. Whether one does is independent of the others."""
    # Threads would divide a batched product differently for each stack size.
    is_serial = pipeline.device == CPU and torch.get_num_threads() == 1
    if not (pipeline.study.is_dense and is_serial and pipeline.dtype == torch.float32):
        return []
    groups: dict[tuple[int, bool], list[PackMember]] = {}
    for member in sorted(members, key=_get_loss_key):
        training = member.task.training
        is_plain_sgd = training.optimizer == "sgd" and training.clip_norm is None
        # A user's loss may not support vmap.
        if is_plain_sgd and not training.augmix and member.task.loss in LOSSES:
            groups.setdefault((training.batch_size, training.nesterov), []).append(member)
    stacks = []
    for group in groups.values():
        parameter_count = sum(parameter.numel() for parameter in group[0].optimizer.parameters)
        stack_size = max(1, _MAX_STACK_PARAMETERS // parameter_count)
        starts = range(0, len(group), stack_size)
        stacks += [MemberStack(group[start : start + stack_size]) for start in starts]
    return stacks


def _get_loss_key(member: PackMember) -> tuple:
    """Return a key that is equal for members whose losses one `vmap` call can compute."""
    return member.task.loss, sorted((name, tuple(t.shape)) for name, t in member.loss_args.items())


def _share_storage(tensors: Sequence[Tensor]) -> Tensor:
    """Stack `tensors`, and turn each into a view of the result."""
    stacked = torch.stack([tensor.detach() for tensor in tensors])
    for tensor, view in zip(tensors, stacked, strict=True):
        tensor.data = view
    return stacked


class MemberStack:
    """Members whose tensors are views of stacked tensors, so that one step trains them all.

    Evaluation, checkpoints and the weight average still work on the individual members.
    """

    def __init__(self, members: Sequence[PackMember]) -> None:
        self.members = members
        # The first member's layers describe the network, and its tensors key the stacked ones.
        self._layers = list(members[0].network.children()) or [members[0].network]
        self._stacked: dict[Tensor | None, Tensor] = {
            tensors[0]: _share_storage(tensors)
            for tensors in zip(*(member.get_trained_tensors() for member in members), strict=True)
        }
        optimizer = members[0].optimizer
        self._parameters = [self._stacked[p].requires_grad_() for p in optimizer.parameters]
        self._momenta = [self._stacked[momentum] for momentum in optimizer.momenta]
        weight_decays = torch.tensor([member.optimizer.weight_decays for member in members])
        self._weight_decays = weight_decays.split(1, dim=1)
        self._momentum_factors = torch.tensor([[m.task.training.momentum] for m in members])
        self._l1_penalties = torch.tensor([[m.optimizer.l1_penalty] for m in members])
        self._has_l1_penalty = bool(self._l1_penalties.any())
        # A row is one evaluation of a loss. Under mixup, a member has two.
        rows = [m for m in members for _ in range(1 + (m.task.training.mixup_alpha > 0))]
        self._row_members = torch.tensor([members.index(member) for member in rows])
        groups = [list(group) for _, group in itertools.groupby(rows, _get_loss_key)]
        self._group_sizes = [len(group) for group in groups]
        self._losses = [
            functools.partial(
                torch.vmap(lambda args, *tensors, loss=group[0].loss: loss(*tensors, **args)),
                {key: torch.stack([m.loss_args[key] for m in group]) for key in group[0].loss_args},
            )
            for group in groups
        ]

    def train_blocks(self, assignments: Mapping[PackMember, BatchBlock]) -> None:
        """Train each member on its block. Equal batch sizes give blocks of the same steps."""
        blocks = [assignments[member] for member in self.members]
        shares_block = all(block is blocks[0] for block in blocks)
        steps = zip(*(block.batches for block in blocks), strict=True)
        for step, batches in enumerate(steps, blocks[0].first_step):
            if shares_block:
                inputs = batches[0].inputs.flatten(1).expand(len(blocks), -1, -1)
            else:
                inputs = torch.stack([batch.inputs.flatten(1) for batch in batches])
            batch_by_member = dict(zip(self.members, batches, strict=True))
            values = self._compute_objectives(self._compute_logits(inputs), batch_by_member)
            gradients = torch.autograd.grad(values.sum(), self._parameters)
            self._update_parameters(gradients, step)
            self._stacked[self.members[0].loss_sum] += values.detach()
            for member in self.members:
                member.update_average(step)

    def _compute_logits(self, inputs: Tensor) -> Tensor:
        """Map inputs (members, n, D) to logits (members, n, K)."""
        # With the samples last, the members' features together are the channels of one batch norm.
        hidden = inputs.mT
        for layer in self._layers:
            if isinstance(layer, nn.Linear):
                weight, bias = self._stacked[layer.weight], self._stacked[layer.bias]
                hidden = torch.baddbmm(bias[..., None], weight, hidden)
            elif isinstance(layer, nn.BatchNorm1d):
                tensors = (layer.running_mean, layer.running_var, layer.weight, layer.bias)
                mean, variance, weight, bias = (self._stacked[t].flatten() for t in tensors)
                channels = hidden.flatten(0, 1)[None]
                channels = functional.batch_norm(channels, mean, variance, weight, bias, True)
                hidden = channels.view(hidden.shape)
                self._stacked[layer.num_batches_tracked] += 1
            elif isinstance(layer, nn.ReLU):
                hidden = hidden.relu()
        return hidden.mT.contiguous()

    def _compute_objectives(self, logits: Tensor, batches: Mapping[PackMember, Batch]) -> Tensor:
        """Return (members,): what `compute_objective` gives, with one call of each loss."""
        rows, penalties = [], []
        for index, (member, detached) in enumerate(zip(self.members, logits.detach(), strict=True)):
            labels, mixup_weight, elr_targets = member.prepare_targets(batches[member], detached)
            rows += list_weighted_targets(labels, mixup_weight)
            if elr_targets is not None:
                penalty = compute_elr_penalty(logits[index], elr_targets, mixup_weight)
                penalties.append((index, penalty))
        weights = torch.tensor([float(weight) for weight, _ in rows])
        targets = torch.stack([labels for _, labels in rows])
        row_logits = logits.index_select(0, self._row_members).split(self._group_sizes)
        groups = zip(self._losses, row_logits, targets.split(self._group_sizes), strict=True)
        row_values = weights * torch.cat([loss(*tensors) for loss, *tensors in groups])
        values = torch.zeros(len(logits)).index_add(0, self._row_members, row_values)
        for index, penalty in penalties:
            values[index] += penalty
        return values

    @torch.no_grad()
    def _update_parameters(self, gradients: Sequence[Tensor], step: int) -> None:
        """Apply `Optimizer`'s SGD update, with a column of values for each hyperparameter."""
        rates = torch.tensor([[member.get_learning_rate(step)] for member in self.members])
        rows = zip(self._parameters, gradients, self._momenta, self._weight_decays, strict=True)
        for *tensors, decays in rows:
            parameter, gradient, momentum = (tensor.flatten(1) for tensor in tensors)
            if self._has_l1_penalty:
                gradient.addcmul_(self._l1_penalties, parameter.sign())
            gradient.addcmul_(decays, parameter)
            torch.addcmul(gradient, self._momentum_factors, momentum, out=momentum)
            update = momentum
            if self.members[0].task.training.nesterov:
                update = gradient.addcmul_(self._momentum_factors, momentum)
            parameter.addcmul_(rates, update, value=-1)
