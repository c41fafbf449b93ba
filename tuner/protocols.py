"""The interfaces between the driver and the processes that train."""

from typing import Literal, Protocol

from tuner.trial import PackRequest, ProgressUpdate

FailureCause = Literal[
    "trial", "worker_crash", "out_of_memory", "node_failure", "disk_full", "missing_cache"
]
"""Why a pack failed. Only `trial` and `worker_crash` can count against one of its tasks."""


class TaskSource(Protocol):
    """Supplies packs to an executor, and receives their results."""

    @property
    def is_finished(self) -> bool:
        """Whether no task is queued or running."""

    def get_next_request(self, worker_count: int, use_gpu: bool) -> PackRequest | None:
        """Return a pack for an idle worker, or None if no task is queued now."""

    def on_update(self, request: PackRequest, update: ProgressUpdate) -> None:
        """Record the progress and the results of a running pack."""

    def on_pack_finished(
        self, request: PackRequest, error_message: str | None = None, cause: FailureCause = "trial"
    ) -> None:
        """Requeue or fail the tasks of `request` that have no result."""


class Executor(Protocol):
    """Runs packs on workers."""

    def run_tasks(self, source: TaskSource) -> None:
        """Run the packs of `source`, and return when it is finished."""
