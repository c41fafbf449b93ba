"""The executor that runs packs on Ray Tune.

One Tune trial is one pack. The driver chooses the trials and stores the results, so Tune only
places actors and reuses them: `PackSearcher` gives it packs, `PackTrainable` trains them, and
`TuneEventForwarder` returns the messages and the crashes to the searcher.
"""

import logging
import pickle
import socket
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.search import Searcher
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tuner.cluster import ray_compat, watchdog
from tuner.cluster.capacity import WorkerCapacity
from tuner.cluster.local_node import LocalNode
from tuner.cluster.runtime import connect_to_ray
from tuner.cluster.worker import Worker, WorkerMessage
from tuner.errors import StudyError
from tuner.memory import count_oom_kills
from tuner.protocols import FailureCause, TaskSource
from tuner.spec.schema import Resources
from tuner.trial import PackRequest

logger = logging.getLogger(__name__)

# An actor that is idle for this long is released to the cluster.
_IDLE_TIMEOUT_SECONDS = 120.0
# A pack takes an idle actor if there is no free slot, or if it has waited this long for a new one.
_ACTOR_START_TIMEOUT_SECONDS = 15.0
_PENDING_WARNING_SECONDS = 90.0
_MAX_BACKOFF_SECONDS = 60.0
_TUNE_ENVIRONMENT = {
    # The database holds the state, so Tune needs no logs or snapshots.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    # By default, Tune returns normally on Ctrl-C, and starts actors one at a time.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "4096",
    "RAY_AIR_NEW_OUTPUT": "0",
}


@dataclass(frozen=True)
class RayTuneExecutor:
    """Runs packs in parallel on Ray actors, each with `resources.threads` CPUs and at most one GPU.

    Attributes:
        resources: The study's resource limits.
        target: A cluster's address, a local node, or None for this process's Ray connection or,
            without one, a new local node.
        scratch_directory: A directory for temporary files, which every node can write.
    """

    resources: Resources
    target: str | LocalNode | None
    scratch_directory: Path

    def run_tasks(self, source: TaskSource) -> None:
        """Run the packs of `source`, and return when it is finished."""
        self.scratch_directory.mkdir(exist_ok=True)
        needs_node = self.target is None and not ray.is_initialized()
        with (
            LocalNode(self.resources) if needs_node else nullcontext(self.target) as target,
            connect_to_ray(target),
            ray_compat.override_environment(_TUNE_ENVIRONMENT),
            tempfile.TemporaryDirectory(
                dir=self.scratch_directory, ignore_cleanup_errors=True
            ) as storage_path,
            redirect_stdout(sys.stderr),
            _unwrap_tune_errors(),
        ):
            logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
            capacity = WorkerCapacity(self.resources)
            searcher = PackSearcher(source, capacity, Path(storage_path))
            forwarder = TuneEventForwarder(searcher)
            tune.run(
                PackTrainable,
                name="packs",
                search_alg=searcher,
                stop=forwarder,
                callbacks=[forwarder],
                num_samples=-1,
                resources_per_trial=tune.PlacementGroupFactory([capacity.bundle]),
                reuse_actors=True,
                storage_path=storage_path,
                trial_dirname_creator=lambda trial: trial.trial_id,
                raise_on_failed_trial=False,
                verbose=0,
            )


@dataclass(frozen=True)
class WorkerRequest:
    """A pack, with the settings of the actor that trains it."""

    pack: PackRequest
    use_gpu: bool
    traceback_path: Path
    """The file to which the actor writes its stack if it times out."""


class PackTrainable(tune.Trainable):
    """A Ray actor that runs a `Worker`.

    Configs and results are pickled, because Tune would flatten and copy their fields.
    """

    def setup(self, config: dict[str, Any]) -> None:
        self._worker, self._has_started = Worker(), False
        self._is_training, self._backoff_seconds = False, 1.0
        self._log_handler = BufferingHandler(sys.maxsize)
        self._log_handler.setLevel(logging.WARNING)
        logging.getLogger("tuner").addHandler(self._log_handler)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        # Nothing runs before the first step, because Tune may still move the pack to another actor.
        self._messages = self._run_request(pickle.loads(new_config["request"]))
        return True

    def step(self) -> dict[str, Any]:
        try:
            message = next(self._messages)
        except Exception as error:
            if self._is_training:
                raise  # Tune replaces this actor, whose CUDA context is unusable.
            reason = "".join(traceback.format_exception_only(error)).strip()
            return {"setup_error": f"set-up failed on {socket.gethostname()}: {reason}"}
        message.update.warnings += [record.getMessage() for record in self._log_handler.buffer]
        self._log_handler.flush()
        return {
            "message": pickle.dumps(message),
            "node_id": ray.get_runtime_context().get_node_id(),
            "oom_kill_count": count_oom_kills(),
        }

    def _run_request(self, request: WorkerRequest) -> Iterator[WorkerMessage]:
        resources = request.pack.study.resources

        def get_device() -> Any:
            from tuner.training.device import configure_device

            return configure_device(request.use_gpu, resources.threads)

        monitor = partial(
            watchdog.monitor_progress,
            timeout_seconds=resources.timeout_seconds,
            traceback_path=request.traceback_path,
            is_user_function=bool(request.pack.study.trainable),
        )
        if not self._has_started:
            self._has_started = True
            yield WorkerMessage()  # Ends the pack's wait for an actor before the slow set-up.
        self._is_training = False
        for message in self._worker.run_request(request.pack, get_device, monitor):
            self._is_training |= message.is_training
            if message.cause == "node_failure":
                # Without a backoff, a short outage of a mount would exhaust the retries at once.
                time.sleep(self._backoff_seconds)
                self._backoff_seconds = min(2 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)
            elif message.is_done:
                self._backoff_seconds = 1.0
            yield message

        poll_seconds = 0.01
        while True:
            time.sleep(poll_seconds := min(1.25 * poll_seconds, 0.5))
            yield WorkerMessage(is_done=True)


class PackSearcher(Searcher):
    """Gives Tune the packs of a `TaskSource`, and keeps idle actors alive between packs.

    Tune keeps one idle actor and kills the others, and a new actor takes seconds to start. A Tune
    trial therefore stays alive after its pack has finished, until there is a pack to replace it.
    """

    def __init__(
        self, source: TaskSource, capacity: WorkerCapacity, scratch_directory: Path = Path()
    ) -> None:
        super().__init__()
        self._source, self._capacity, self._scratch_directory = source, capacity, scratch_directory
        self._queued_packs: deque[PackRequest] = deque()
        # The following are indexed by Tune's trial ID.
        self._active_packs: dict[str, PackRequest] = {}
        self._pending_since: dict[str, float] = {}
        self._training_ids: set[str] = set()
        self._idle_since: dict[str, float] = {}
        self._has_warned = False

    def suggest(self, trial_id: str) -> Any:
        if self._source.is_finished:
            return Searcher.FINISHED
        if self._get_pending_seconds() > _PENDING_WARNING_SECONDS and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Waiting for a worker with %s. The cluster is busy, growing or has lost nodes.",
                self._capacity.describe_worker(),
            )
        needs_actor = not self._queued_packs and not self._idle_since
        if needs_actor and len(self._active_packs) < self._capacity.count_workers():
            self._queue_next_pack()
        if not self._queued_packs:
            return None
        pack = self._active_packs[trial_id] = self._queued_packs.popleft()
        self._pending_since[trial_id] = time.monotonic()
        traceback_path = self._get_traceback_path(trial_id)
        request = WorkerRequest(pack, self._capacity.use_gpu, traceback_path)
        return {"request": pickle.dumps(request)}

    def on_trial_complete(self, trial_id: str, *_: Any, **__: Any) -> None:
        self._idle_since.pop(trial_id, None)

    def handle_message(self, trial_id: str, message: WorkerMessage) -> bool:
        """Forward `message` to the source, and return whether the Tune trial should end."""
        self._pending_since.pop(trial_id, None)
        if trial_id in self._active_packs:
            if message.is_training:
                self._training_ids.add(trial_id)
            self._source.on_update(self._active_packs[trial_id], message.update)
            if not message.is_done:
                return False
            self._finish_pack(trial_id, message.error_message, message.cause)
            self._idle_since[trial_id] = time.monotonic()
        actor_count = len(self._active_packs) + len(self._idle_since)
        return (
            (bool(self._pending_since) and actor_count > self._capacity.count_slots())
            or self._get_pending_seconds() > _ACTOR_START_TIMEOUT_SECONDS
            or self._queue_next_pack()
            or self._source.is_finished
            or time.monotonic() - self._idle_since[trial_id] > _IDLE_TIMEOUT_SECONDS
        )

    def handle_worker_exit(
        self, trial_id: str, error_text: str, was_oom_killed: bool = False
    ) -> None:
        """Report the pack of an actor that has exited as failed, given Ray's `error_text`."""
        self._pending_since.pop(trial_id, None)
        if trial_id not in self._active_packs:
            return
        if reason := watchdog.read_timeout_reason(self._get_traceback_path(trial_id)):
            self._finish_pack(trial_id, reason, "worker_crash")
        elif was_oom_killed:
            reason = (
                "the kernel killed the worker, because its node, container or job ran out of memory"
            )
            self._finish_pack(trial_id, reason, "out_of_memory")
        else:
            was_training = trial_id in self._training_ids
            summary, cause = ray_compat.parse_worker_exit(error_text, was_training)
            self._finish_pack(trial_id, f"the worker process exited: {summary}", cause)

    def save(self, checkpoint_path: str) -> None:
        """Save nothing, because the database holds the state."""

    def _finish_pack(self, trial_id: str, error_message: str | None, cause: FailureCause) -> None:
        self._training_ids.discard(trial_id)
        self._source.on_pack_finished(self._active_packs.pop(trial_id), error_message, cause)

    def _get_traceback_path(self, trial_id: str) -> Path:
        return self._scratch_directory / f"{trial_id}.traceback"

    def _get_pending_seconds(self) -> float:
        """Return the longest time that a pack has been waiting for an actor."""
        now = time.monotonic()
        return now - min(self._pending_since.values(), default=now)

    def _queue_next_pack(self) -> bool:
        worker_count = self._capacity.count_workers()
        if pack := self._source.get_next_request(worker_count, self._capacity.use_gpu):
            self._queued_packs.append(pack)
        return pack is not None


class TuneEventForwarder(tune.Stopper, tune.Callback):
    """Forwards results and actor exits to the searcher, whose hooks do not receive all of them."""

    def __init__(self, searcher: PackSearcher) -> None:
        self._searcher = searcher

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if "setup_error" in result:
            raise StudyError(result["setup_error"])
        return self._searcher.handle_message(trial_id, pickle.loads(result["message"]))

    def stop_all(self) -> bool:
        return False

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        # `trial.get_error` reads a copy in Tune's storage, which only a later snapshot writes.
        error_text = Path(trial.error_file).read_text(errors="replace")
        was_oom_killed = _was_oom_killed(trial.last_result)
        self._searcher.handle_worker_exit(trial.trial_id, error_text, was_oom_killed)

    def __reduce__(self) -> tuple[Any, ...]:
        # Tune pickles its settings for a restore that is never used.
        return TuneEventForwarder, (None,)


def _was_oom_killed(last_result: dict[str, Any]) -> bool:
    """Return whether an actor's node has had an out-of-memory kill since its `last_result`.

    Ray reports such a kill as it does a segmentation fault.
    """
    if "node_id" not in last_result:
        return False
    strategy = NodeAffinitySchedulingStrategy(last_result["node_id"], soft=False)
    task = ray.remote(count_oom_kills).options(num_cpus=0, scheduling_strategy=strategy)
    try:
        return bool(ray.get(task.remote(), timeout=120) > last_result["oom_kill_count"])
    except ray.exceptions.RayError:
        return False


@contextmanager
def _unwrap_tune_errors() -> Iterator[None]:
    """Raise the original exception where Tune, or Ray's compiled code, has wrapped it."""
    try:
        yield
    except (tune.TuneError, SystemError) as wrapper:
        error: BaseException = wrapper
        while isinstance(error, tune.TuneError | SystemError) and error.__context__:
            error = error.__context__
        raise error from None
