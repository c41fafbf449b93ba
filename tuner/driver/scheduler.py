"""Pack formation, the time budget and retries. Only the time budget can affect a result."""

import logging
import math
import operator
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence

from tuner.driver.controller import StudyController
from tuner.errors import StudyError
from tuner.protocols import FailureCause
from tuner.spec.schema import Study
from tuner.trial import PackRequest, ProgressUpdate, TrainingTask, TrialResult

logger = logging.getLogger(__name__)

MAX_INFRASTRUCTURE_FAILURES = 10
# One crash can have any cause, so fewer than this never fail a trial, whatever `retries` is.
_MIN_WORKER_CRASHES = 3
_FATAL_ERRORS = {
    "disk_full": "{}; free some space, and rerun the command to resume",
    "missing_cache": "the cache in TUNER_HOME was deleted or damaged during the run ({}); "
    "rerun the command to rebuild it and resume",
}
# A GPU gains from every member. On a CPU, members share only their batches, unless they are linear
# heads or perceptrons, which train as one batched product.
_GPU_PACK_SIZE, _CPU_PACK_SIZE, _BATCHED_PACK_SIZE = 16, 8, 64
_EXPECTED_FINALIST_COUNT = 3
_SAVE_INTERVAL_SECONDS = 5.0
_MAX_RECENT_ERRORS = 10


class RetryPolicy:
    """Halves failed packs, which isolates a crashing task and makes a large pack fit in memory."""

    def __init__(self, max_retries: int) -> None:
        self._max_retries = max_retries
        self.pack_size_limits: dict[str, int] = {}
        self._epoch_counts: Counter[str] = Counter()
        self._task_failures: Counter[str] = Counter()
        self._infrastructure_failures: Counter[str] = Counter()

    def record_checkpoint(self, task_key: str, epoch_count: int) -> None:
        """Forget a task's failures if it has come further than in any earlier attempt."""
        if epoch_count > self._epoch_counts[task_key]:
            self._epoch_counts[task_key] = epoch_count
            del self._task_failures[task_key], self._infrastructure_failures[task_key]

    def record_failure(
        self,
        task_keys: Sequence[str],
        is_single_task: bool,
        error_message: str,
        cause: FailureCause,
    ) -> bool:
        """Count a failure of the pack that held `task_keys`, and halve their pack size limit.

        Returns:
            True if the pack held one task, and that task has used up its retries.

        Raises:
            StudyError: If retrying cannot help, or after MAX_INFRASTRUCTURE_FAILURES consecutive
                memory or node failures of one task.
        """
        if cause in _FATAL_ERRORS:
            raise StudyError(_FATAL_ERRORS[cause].format(error_message))
        self.pack_size_limits |= dict.fromkeys(task_keys, math.ceil(len(task_keys) / 2))
        if cause in ("out_of_memory", "node_failure"):
            failures = self._infrastructure_failures
            failures.update(task_keys)
            if max(failures[key] for key in task_keys) >= MAX_INFRASTRUCTURE_FAILURES:
                fix = (
                    "lower training.batch_size"
                    if cause == "out_of_memory"
                    else "repair or remove the node"
                )
                raise StudyError(
                    f"a pack had {MAX_INFRASTRUCTURE_FAILURES} consecutive failures. "
                    f"Last error: {error_message}; {fix}, and rerun the command to resume"
                )
            return False
        self._task_failures[task_keys[0]] += is_single_task
        min_attempts = _MIN_WORKER_CRASHES if cause == "worker_crash" else 1
        return self._task_failures[task_keys[0]] >= max(self._max_retries + 1, min_attempts)


class PackScheduler:
    """The `TaskSource` of one or more studies that share a set of workers.

    Args:
        on_progress: Called after each update, with the mean epoch of the running tasks and the
            progress of feature extraction.
    """

    def __init__(
        self,
        controllers: Sequence[StudyController],
        on_progress: Callable[[float | None, tuple[int, int] | None], None],
    ) -> None:
        self._controllers = {controller.directory: controller for controller in controllers}
        self._on_progress = on_progress
        self._resources = controllers[0].study.resources
        self._retry_policy = RetryPolicy(self._resources.retries)
        self._worker_count = 1
        self._memory_capacity = math.inf
        self._epochs: dict[str, int] = {}
        results = [result for c in controllers for result in c.table.results.values()]
        self._timed_count = sum(result.seconds > 0 for result in results)
        self._timed_seconds = sum(result.seconds for result in results)
        self._last_save_time = time.monotonic()

    @property
    def is_finished(self) -> bool:
        return not any(controller.table.pending for controller in self._controllers.values())

    def get_next_request(self, worker_count: int, use_gpu: bool) -> PackRequest | None:
        self._worker_count, controllers = worker_count, self._controllers.values()
        for controller in controllers:
            affordable_count = self._count_affordable_trials(controller)
            queued_tasks = controller.table.list_tasks(is_running=False)
            if affordable_count < 1 and not all(task.is_confirmation for task in queued_tasks):
                controller.stop_search()
                queued_tasks = controller.table.list_tasks(is_running=False)
            if not queued_tasks:
                continue
            max_size = self._choose_pack_size(controller.study, use_gpu)
            # Search tasks go first, since later rounds wait for them. Equal seeds share their
            # batches, but a stack gains more from equal losses, which share one call.
            sort_key = "loss" if controller.study.is_dense and not use_gpu else "seed"
            queued_tasks.sort(key=operator.attrgetter("is_confirmation", sort_key))
            tasks = self._form_pack(queued_tasks, max_size, affordable_count)
            expected_count = sum(map(count_remaining_trials, controllers)) // worker_count
            return controller.start_pack(tasks, max(expected_count, len(tasks)))
        return None

    def on_update(self, request: PackRequest, update: ProgressUpdate) -> None:
        controller = self._controllers[request.directory]
        for warning in update.warnings:
            logger.warning("%s", warning)
        self._memory_capacity = update.capacity or self._memory_capacity
        self._epochs |= update.epochs
        for key, curve in update.curves.items():
            self._retry_policy.record_checkpoint(key, len(curve))
        controller.table.save_curves(update.curves)
        for key, result in update.results.items():
            self._epochs.pop(key, None)
            if result.state == "complete":
                self._timed_count += 1
                self._timed_seconds += result.seconds
            controller.record_result(key, result)
        self._publish_progress(update.embedded)

    def on_pack_finished(
        self, request: PackRequest, error_message: str | None = None, cause: FailureCause = "trial"
    ) -> None:
        controller, pack_size = self._controllers[request.directory], len(request.tasks)
        keys = [task.key for task in request.tasks if task.key in controller.table.pending]
        has_failed = False
        if error_message is not None and keys:
            errors = controller.metadata.recent_errors
            errors[:] = [*errors, error_message][-_MAX_RECENT_ERRORS:]
            has_failed = self._retry_policy.record_failure(
                keys, pack_size == 1, error_message, cause
            )
            logger.warning("A pack failed: %s", error_message)
            if cause == "out_of_memory":
                self._memory_capacity = min(self._memory_capacity, math.ceil(pack_size / 2))
        for key in keys:
            epoch_count = self._epochs.pop(key, 0)
            if has_failed:
                controller.record_result(key, TrialResult("failed", epoch_count, error_message))
            else:
                controller.requeue_task(key)
        self._publish_progress()

    @property
    def _seconds_per_trial(self) -> float | None:
        return self._timed_seconds / self._timed_count if self._timed_count else None

    def _count_affordable_trials(self, controller: StudyController) -> float:
        """Return how many search trials each worker can start and still leave time to confirm."""
        if (time_budget := controller.study.search.max_time) is None:
            return math.inf
        if not self._seconds_per_trial:
            return 1
        pending = controller.table.pending.values()
        committed_count = sum(entry.is_running or entry.task.is_confirmation for entry in pending)
        committed_count += _estimate_confirm_trial_count(controller)
        slot_count = (time_budget - controller.elapsed_seconds) / self._seconds_per_trial
        return slot_count - committed_count / self._worker_count

    def _choose_pack_size(self, study: Study, use_gpu: bool) -> float:
        if study.trainable:
            return 1
        pending = [entry for c in self._controllers.values() for entry in c.table.pending.values()]
        # Packs shrink with the queue, so that every worker has work until the end of a round.
        task_count = sum(not entry.is_running for entry in pending)
        default_size = _GPU_PACK_SIZE if use_gpu else _CPU_PACK_SIZE
        if study.is_dense and not use_gpu:
            # A small batched pack takes nearly as long as a large one, so a round is split evenly.
            task_count, default_size = len(pending), _BATCHED_PACK_SIZE
        even_size = math.ceil(task_count / self._worker_count)
        return min(self._resources.pack_size or default_size, even_size, self._memory_capacity)

    def _form_pack(
        self, queued_tasks: list[TrainingTask], max_size: float, affordable_count: float
    ) -> list[TrainingTask]:
        tasks = [t for t in queued_tasks if t.pipeline_key == queued_tasks[0].pipeline_key]
        limits = self._retry_policy.pack_size_limits
        limit = limits.get(tasks[0].key)
        size = min(
            max_size, limit or max_size, max_size if tasks[0].is_confirmation else affordable_count
        )
        return [task for task in tasks if limits.get(task.key) == limit][: int(size)]

    def _publish_progress(self, embedded: tuple[int, int] | None = None) -> None:
        is_save_due = time.monotonic() - self._last_save_time >= _SAVE_INTERVAL_SECONDS
        for controller in self._controllers.values():
            if seconds := self._seconds_per_trial:
                remaining_count = count_remaining_trials(controller)
                controller.metadata.seconds_left = remaining_count * seconds / self._worker_count
            if is_save_due:
                controller.save_metadata()
                self._last_save_time = time.monotonic()
        self._on_progress(
            statistics.fmean(self._epochs.values()) if self._epochs else None, embedded
        )


def count_remaining_trials(controller: StudyController) -> int:
    """Count the pending tasks and the expected confirm trials. Later narrow rounds are unknown."""
    return len(controller.table.pending) + _estimate_confirm_trial_count(controller)


def _estimate_confirm_trial_count(controller: StudyController) -> int:
    search = controller.study.search
    if search.strategy == "adaptive":
        # The race confirms about two finalists, the baseline and, if it differs, the untuned one.
        is_searching = any(f.stage != "confirm" for f in controller.metadata.families.values())
        return search.confirm_seeds * (3 + bool(search.tuned_names)) * is_searching
    return search.confirm_seeds * sum(
        _EXPECTED_FINALIST_COUNT if any(axis.searched for axis in family.axes) else 1
        for family in controller.metadata.families.values()
        if family.stage != "confirm"
    )
