"""A pack: tasks that share a data set and a model, trained together in one process."""

import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from tuner.training.batches import Batch, BatchBlock, BatchKey, iter_batch_blocks
from tuner.training.cuda_graphs import CudaGraphRunner, GraphCache, get_graph_cache
from tuner.training.device import (
    DeviceArray,
    compute_logits,
    copy_to_device,
    get_free_bytes,
    use_evaluation_backend,
)
from tuner.training.inputs import InputPipeline
from tuner.training.member import PackMember, build_network
from tuner.training.methods import correct_labels, get_ema_decay, is_relabeling_epoch
from tuner.training.stack import MemberStack, create_stacks
from tuner.trial import TrainingTask

_MAX_RELABELING_LOGITS = 2**25
# Input values in an evaluation batch.
_EVALUATION_VALUES = {"cpu": 2**17, "cuda": 2**23}


def _combine_memory_needs(tasks: Sequence[TrainingTask]) -> TrainingTask:
    """Return a task that needs at least as much memory as any of `tasks`."""
    settings = [task.training for task in tasks]
    update = {
        "batch_size": max(training.batch_size for training in settings),
        "augmix": any(training.augmix for training in settings),
        "ema_decay": max(map(get_ema_decay, settings)),
        "optimizer": "adamw" if any(t.optimizer == "adamw" for t in settings) else "sgd",
        "method": "elr" if any(t.method == "elr" for t in settings) else "standard",
    }
    return replace(tasks[0], training=settings[0].model_copy(update=update))


class Pack:
    """Trains the leading `tasks` that fit in memory. They may differ in seed and settings.

    `expected_trials` is the number of tasks that this process will train in all, which decides
    whether compiling is worthwhile.
    """

    def __init__(
        self, pipeline: InputPipeline, tasks: Sequence[TrainingTask], expected_trials: int = 1
    ) -> None:
        self.pipeline = pipeline
        get_initial_network = functools.cache(functools.partial(build_network, pipeline))

        def create_member(task: TrainingTask) -> PackMember:
            return PackMember(task, copy.deepcopy(get_initial_network(task.seed)), pipeline)

        self._graph_cache: GraphCache | None = None
        reusable_count = 0
        if pipeline.device.type == "cuda":
            training, sample_count = tasks[0].training, len(pipeline.dataset.train.indices)
            step_count = expected_trials * training.epochs * (sample_count // training.batch_size)
            self._graph_cache = get_graph_cache(pipeline, step_count)
            reusable_count = self._graph_cache.keep_reusable_steps(tasks)
        if len(tasks) > 1:
            capacity = self._measure_capacity(create_member(_combine_memory_needs(tasks)))
            tasks = tasks[: reusable_count + capacity]
        self.members = [create_member(task) for task in tasks]
        self._graph_runner: CudaGraphRunner | None = None
        self._stacks: list[MemberStack] = []
        self._stacked_for: list[PackMember] = []

    def capture_graphs(self) -> None:
        """On a GPU, capture the members' steps, unless that is done or has failed."""
        if self._graph_cache and not self._graph_runner:
            self._graph_runner = self._graph_cache.create_runner(
                self.members, self._get_first_batch
            )

    def iter_epochs(self) -> Iterator[list[PackMember]]:
        """Yield the result of `train_epoch` until the caller has removed every member."""
        while self.members:
            yield self.train_epoch()
        if self._graph_cache and self._graph_runner:
            self._graph_cache.idle_steps = list(self._graph_runner.captured_steps.values())

    def train_epoch(self) -> list[PackMember]:
        """Train the members with the fewest finished epochs for one epoch, and return them."""
        epoch = min(member.epoch for member in self.members)
        members = [member for member in self.members if member.epoch == epoch]
        for member in self.members:
            member.network.train()
            member.loss_sum.zero_()
        self.capture_graphs()
        if members != self._stacked_for:
            self._stacks, self._stacked_for = create_stacks(self.pipeline, members), members
        keys = dict.fromkeys(member.batch_key for member in members)
        streams = [iter_batch_blocks(self.pipeline, key, epoch) for key in keys]
        # The streams advance together, so that members of different seeds can train at once.
        for blocks in itertools.zip_longest(*streams):
            block_by_key = dict(zip(keys, blocks, strict=True))
            assignments = {m: block for m in members if (block := block_by_key[m.batch_key])}
            if self._graph_runner:
                self._graph_runner.train_blocks(assignments)
            else:
                self._train_eagerly(assignments)
        if self._graph_runner:
            self._graph_runner.join()
        finite_flags = torch.stack([member.is_finite() for member in members]).tolist()
        for member, is_finite in zip(members, finite_flags, strict=True):
            member.epoch, member.has_diverged = epoch + 1, not is_finite
        self._correct_labels([m for m in members if is_relabeling_epoch(m.task.training, m.epoch)])
        return members

    def predict(
        self, split_name: str, networks: Sequence[nn.Module] | None = None, exact: bool = False
    ) -> Tensor:
        """Return logits (networks, n, K), by default of each member's trained network.

        `exact` computes in float32, as an exported model does.
        """
        samples, indices = self.pipeline.get_split_samples(split_name)
        networks = networks or [member.network for member in self.members]
        return self.predict_samples(samples, indices, networks, exact)

    @torch.no_grad()
    def predict_samples(
        self,
        samples: DeviceArray,
        indices: np.ndarray,
        networks: Sequence[nn.Module],
        exact: bool = False,
    ) -> Tensor:
        """Return logits (networks, n, K) for the rows of `samples` at `indices`."""
        pipeline, device = self.pipeline, self.pipeline.device
        networks = [network.eval() for network in networks]
        batch_size = max(16, _EVALUATION_VALUES[device.type] // samples.array[0].size)
        logits = torch.empty(len(networks), len(indices), pipeline.class_count, device=device)
        starts = range(0, len(indices), batch_size)
        batches = samples.iter_rows(indices[start : start + batch_size] for start in starts)
        with use_evaluation_backend():
            for start, batch in zip(starts, batches, strict=True):
                inputs = pipeline.transform(batch, torch.float32 if exact else pipeline.dtype)
                for index, network in enumerate(networks):
                    logits[index, start : start + batch_size] = compute_logits(network, inputs)
        return logits

    def _correct_labels(self, members: Sequence[PackMember]) -> None:
        """Replace each member's training labels, using the predictions of its weight average."""
        labels = self.pipeline.dataset.train.labels
        group_size = max(1, _MAX_RELABELING_LOGITS // (len(labels) * self.pipeline.class_count))
        for start in range(0, len(members), group_size):
            group = members[start : start + group_size]
            given_labels = copy_to_device(labels, self.pipeline.device)
            group_logits = self.predict("train", [member.networks[-1] for member in group])
            for member, logits in zip(group, group_logits, strict=True):
                member.sample_state["labels"].copy_(correct_labels(logits, given_labels))

    def _get_first_batch(self, key: BatchKey) -> Batch:
        return next(iter_batch_blocks(self.pipeline, key, 0)).batches[0]

    def _train_eagerly(self, assignments: dict[PackMember, BatchBlock]) -> None:
        device, generator = self.pipeline.device, torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
        for stack in self._stacks:
            if stack.members[0] in assignments:
                stack.train_blocks({member: assignments.pop(member) for member in stack.members})
        for member, block in assignments.items():
            generator.manual_seed(block.seed)
            for step, batch in enumerate(block.batches, block.first_step):
                member.optimizer.lr.fill_(member.get_learning_rate(step))
                member.train_step(batch)
                member.update_average(step)

    def _measure_capacity(self, probe: PackMember) -> int:
        """Return how many members like `probe` fit in memory."""
        device = self.pipeline.device
        # The state, plus a copy of the best weights and a checkpoint's buffer.
        member_bytes = 2 * sum(tensor.nbytes for tensor in probe.state_dict().values())
        if device.type == "cuda":
            # Each graph holds its activations. The first step also includes cuDNN's autotuning.
            batch = self._get_first_batch(probe.batch_key)
            for _ in range(2):
                torch.cuda.reset_peak_memory_stats(device)
                idle_bytes = torch.cuda.memory_allocated(device)
                probe.train_step(batch)
            member_bytes += 3 * (torch.cuda.max_memory_allocated(device) - idle_bytes) // 2
        # One member's memory is reserved for evaluation and for verifying the graphs.
        return max(1, get_free_bytes(device) // member_bytes - 1)
