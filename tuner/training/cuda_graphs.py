"""Training on a GPU: each member's step is a CUDA graph, replayed on a separate stream."""

import functools
import gc
import logging
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from tuner.fileio import hash_json
from tuner.training.batches import Batch, BatchBlock, BatchKey
from tuner.training.inputs import InputPipeline
from tuner.training.member import EAGER, PackMember, StepFunctions
from tuner.trial import TrainingTask

logger = logging.getLogger(__name__)
StateUpdates = dict[str, Tensor]
"""What a step added to each group of state tensors, flattened."""

# On an H100, compiling takes about 30 s and saves about 0.25 ms per step.
_MIN_STEPS_FOR_COMPILE = 120_000
_WARMUP_STEPS = 3
# Each loss compiles once for each batch size and method, which exceeds the default limit of 8.
_RECOMPILE_LIMIT = 256
# These settings act outside the captured step, or through a tensor that it reads.
_UNCAPTURED_SETTINGS = {
    *("epochs", "keep", "lr", "final_lr", "schedule", "step_epochs", "warmup_epochs"),
    *("sampling", "augment", "padding", "ema_decay", "mixup_alpha", "input_dropout"),
}
_graph_caches = weakref.WeakKeyDictionary[InputPipeline, "GraphCache"]()


class MismatchError(RuntimeError):
    """A graph's update differs from the eager update."""


def get_graph_cache(pipeline: InputPipeline, expected_steps: int) -> "GraphCache":
    """Return the cache of `pipeline`. The first call decides whether to compile."""
    if pipeline not in _graph_caches:
        setting = pipeline.study.resources.compile
        is_long = expected_steps >= _MIN_STEPS_FOR_COMPILE
        use_compile = is_long if setting == "auto" else setting == "always"
        modes = [_compile_step_functions(), EAGER] if use_compile else [EAGER]
        _graph_caches[pipeline] = GraphCache(modes)
    return _graph_caches[pipeline]


@functools.cache
def _compile_step_functions() -> StepFunctions:
    from torch._dynamo import config

    config.recompile_limit = _RECOMPILE_LIMIT
    return StepFunctions(*(torch.compile(function, dynamic=False) for function in EAGER))


def _get_graph_key(task: TrainingTask) -> str:
    """Return a key that is equal for tasks that can replay the same graph."""
    settings = task.training.model_dump(exclude=_UNCAPTURED_SETTINGS)
    arg_shapes = [(name, np.shape(value)) for name, value in task.args.items()]
    return hash_json([task.loss, arg_shapes, settings, task.training.mixup_alpha > 0])


@functools.cache
def _get_stream(index: int) -> torch.cuda.Stream:
    # Reused between packs, because cuBLAS keeps a workspace for every stream that it has used.
    return torch.cuda.Stream()


class CapturedStep:
    """One member's graph, with its input buffers, stream and random generator.

    Capturing leaves the member's state unchanged.

    Raises:
        MismatchError: If the graph does not reproduce the eager step.
    """

    def __init__(
        self, stream_index: int, member: PackMember, batch: Batch, functions: StepFunctions
    ) -> None:
        self.stream_index, self.stream = stream_index, _get_stream(stream_index)
        self.key = _get_graph_key(member.task)
        # The graph reads the tensors of `_owner` for as long as it exists.
        self.member = self._owner = member
        self.batch = Batch(*(t if t is None else t.clone() for t in batch))  # type: ignore[arg-type]
        self.generator = torch.Generator(batch.inputs.device)
        self.graph = torch.cuda.CUDAGraph()
        with self._run_test_steps() as measure_updates:
            for _ in range(_WARMUP_STEPS):
                measure_updates(lambda: member.train_step(self.batch, functions), 0.0)
            with torch.cuda.graph(self.graph, stream=self.stream):
                member.train_step(self.batch, functions)
        self._verify_graph()

    @torch.no_grad()
    def _move_tensors(self, member: PackMember) -> None:
        def list_tensors(source: PackMember) -> list[Tensor]:
            extras = [
                source.optimizer.lr,
                *source.loss_args.values(),
                *source.sample_state.values(),
            ]
            return source.get_trained_tensors() + extras

        for tensor, captured in zip(list_tensors(member), list_tensors(self._owner), strict=True):
            tensor.data = captured.copy_(tensor).data

    def reassign(self, member: PackMember) -> bool:
        """Move the state of `member` into the graph's memory, and return whether it verifies."""
        self._move_tensors(member)
        self.member = member
        try:
            self._verify_graph()
        except MismatchError:
            return False  # The network has state other than its parameters and buffers.
        return True

    @contextmanager
    def _run_test_steps(self) -> Iterator[Callable[[Callable[[], None], float], StateUpdates]]:
        """Yield a function that measures a step from the current state, which is then restored."""
        member, initial_state = self.member, self.member.clone_state_dict()

        def measure_updates(run_step: Callable[[], None], lr: float) -> StateUpdates:
            member.load_state_dict(initial_state)
            member.optimizer.lr.fill_(lr)
            self.generator.manual_seed(0)
            run_step()
            return _compute_updates(initial_state, member.state_dict())

        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), _use_generator(self.generator):
            try:
                yield measure_updates
            finally:
                member.load_state_dict(initial_state)
                member.optimizer.zero_grad()
                torch.cuda.synchronize()

    def _verify_graph(self) -> None:
        member, batch = self.member, self.batch
        # The learning rate was 0 during capture, so a graph that stored it as a constant fails.
        lr, float32_batch = member.task.training.lr, batch._replace(inputs=batch.inputs.float())
        with self._run_test_steps() as measure:
            _verify_updates(
                measure(self.graph.replay, lr),
                measure(lambda: member.train_step(batch), lr),
                functools.cache(lambda: measure(lambda: member.train_step(float32_batch), lr)),
            )

    def replay(self, batch: Batch, step: int) -> None:
        member, buffers = self.member, self.batch
        with torch.cuda.stream(self.stream):
            buffers.inputs.copy_(batch.inputs)
            buffers.labels.copy_(batch.labels)
            if member.sample_state:
                buffers.indices.copy_(batch.indices)
            if buffers.mixup_weight is not None and batch.mixup_weight is not None:
                buffers.mixup_weight.copy_(batch.mixup_weight)
            member.optimizer.lr.fill_(member.get_learning_rate(step))
            self.graph.replay()
            member.update_average(step)


class CudaGraphRunner:
    """Replays the graphs of a pack's members concurrently."""

    def __init__(self, captured_steps: dict[PackMember, CapturedStep]) -> None:
        self.captured_steps = captured_steps
        self._in_flight: deque[tuple[list[BatchBlock], list[torch.cuda.Event]]] = deque()

    def train_blocks(self, assignments: dict[PackMember, BatchBlock]) -> None:
        """Queue each member's block, without waiting for the device."""
        pairs = [(self.captured_steps[member], block) for member, block in assignments.items()]
        inputs_ready = torch.cuda.current_stream().record_event()
        for captured, block in pairs:
            captured.stream.wait_event(inputs_ready)
            captured.generator.manual_seed(block.seed)
        for offset in range(max(len(block.batches) for _, block in pairs)):
            for captured, block in pairs:
                if offset < len(block.batches):
                    captured.replay(block.batches[offset], block.first_step + offset)
        events = [captured.stream.record_event() for captured, _ in pairs]
        self._in_flight.append((list(assignments.values()), events))
        # These blocks stay in flight, so that the next are augmented while the members train.
        self.join(max_in_flight=1)

    def join(self, max_in_flight: int = 0) -> None:
        """Make the main stream wait for the members before it reuses the memory of a block."""
        while len(self._in_flight) > max_in_flight:
            for event in self._in_flight.popleft()[1]:
                torch.cuda.current_stream().wait_event(event)


class GraphCache:
    """What one pack leaves for the next: its graphs, and the modes that have not failed."""

    def __init__(self, modes: list[StepFunctions]) -> None:
        self.modes = modes
        """Fastest first."""
        self.idle_steps: list[CapturedStep] = []

    def keep_reusable_steps(self, tasks: Iterable[TrainingTask]) -> int:
        """Free the idle graphs that `tasks` cannot use, and return how many remain."""
        needed_counts, reusable_steps = Counter(map(_get_graph_key, tasks)), []
        for step in self.idle_steps:
            needed_counts[step.key] -= 1
            if needed_counts[step.key] >= 0:
                reusable_steps.append(step)
        self.idle_steps = reusable_steps
        return len(reusable_steps)

    def create_runner(
        self, members: Sequence[PackMember], get_batch: Callable[[BatchKey], Batch]
    ) -> CudaGraphRunner | None:
        """Give each member an idle graph or a new one. Return None if no mode can be captured."""
        reused_steps, get_batch = self._reassign_idle_steps(members), functools.cache(get_batch)
        used_indices = {step.stream_index for step in reused_steps.values()}
        free_indices = [index for index in range(len(members)) if index not in used_indices]
        new_members = [member for member in members if member not in reused_steps]
        while self.modes:
            # Earlier graphs on these streams must not be freed during a capture.
            gc.collect()
            try:
                new_steps = {
                    member: CapturedStep(index, member, get_batch(member.batch_key), self.modes[0])
                    for index, member in zip(free_indices, new_members, strict=False)
                }
                return CudaGraphRunner(reused_steps | new_steps)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                kind = "a CUDA graph" if self.modes.pop(0) is EAGER else "a compiled CUDA graph"
                logger.warning(
                    "The model does not run as %s, so it runs more slowly: %s", kind, error
                )
        return None

    def _reassign_idle_steps(self, members: Sequence[PackMember]) -> dict[PackMember, CapturedStep]:
        idle_steps, self.idle_steps, reused_steps = self.idle_steps, [], {}
        for member in members:
            key = _get_graph_key(member.task)
            if step := next((step for step in idle_steps if step.key == key), None):
                idle_steps.remove(step)
                if step.reassign(member):
                    reused_steps[member] = step
        return reused_steps


@contextmanager
def _use_generator(generator: torch.Generator) -> Iterator[None]:
    """Replace the default generator, on whose offset concurrent graphs would race."""
    default = torch.cuda.default_generators[torch.cuda.current_device()]
    original_state = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    try:
        yield
    finally:
        default.graphsafe_set_state(original_state)


def _compute_updates(before: dict[str, Tensor], after: dict[str, Tensor]) -> StateUpdates:
    groups: dict[str, list[Tensor]] = {}
    for name, tensor in after.items():
        if tensor.is_floating_point():
            group = "running statistics" if ".running_" in name else name.partition(".")[0]
            groups.setdefault(group, []).append((tensor - before[name]).flatten())
    return {group: torch.cat(updates) for group, updates in groups.items()}


def _verify_updates(
    actual: StateUpdates, expected: StateUpdates, get_float32: Callable[[], StateUpdates]
) -> None:
    if not all(update.isfinite().all() for update in expected.values()):
        return  # The member diverges, which the check after each epoch reports.
    for group, update in expected.items():
        # bf16 rounding changes a deep network's gradient far more than its loss. A missing,
        # doubled or unrelated update has a relative error of 1 or more.
        tolerance = 0.02 if group == "loss_sum" else 0.5
        error_norm, update_norm = float((actual[group] - update).norm()), float(update.norm())
        if error_norm <= tolerance * update_norm + 1e-6:
            continue
        # The eager step is rounded too, so a graph that is about as close to float32 passes.
        exact = get_float32()[group]
        graph_error, eager_error = (actual[group] - exact).norm(), float((update - exact).norm())
        if not graph_error <= min(1.25 * eager_error, 0.8 * update_norm):
            raise MismatchError(
                f"CUDA graph update of {group} differs from the eager update: "
                f"{error_norm=:.3g}, {update_norm=:.3g}, relative_tolerance={tolerance}"
            )
