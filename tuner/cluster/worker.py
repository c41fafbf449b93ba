"""The task loop that every executor runs: train a pack, and classify its errors."""

import socket
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from tuner.cluster.failures import classify_exception, is_cache_deleted, is_from_user_code
from tuner.protocols import FailureCause
from tuner.trial import PackRequest, ProgressUpdate

if TYPE_CHECKING:
    import torch

    from tuner.training.inputs import InputPipeline


@dataclass(frozen=True)
class WorkerMessage:
    """One step of a pack, as a worker reports it to its executor."""

    update: ProgressUpdate = field(default_factory=ProgressUpdate)
    is_training: bool = False
    """True once, when set-up has ended. An earlier crash cannot count against a task."""
    is_done: bool = False
    error_message: str | None = None
    cause: FailureCause = "trial"


class Worker:
    """Trains packs one after another, and reuses its input pipeline between them."""

    def __init__(self) -> None:
        self._inputs: tuple[object, InputPipeline] | None = None

    def run_request(
        self,
        request: PackRequest,
        get_device: Callable[[], torch.device],
        monitor: Callable[[Iterator[Any]], Iterator[Any]] = iter,
    ) -> Iterator[WorkerMessage]:
        """Train the tasks of `request`. The last message has `is_done` set, and holds any error.

        Args:
            request: The pack to train.
            get_device: Returns the training device. It is called when a study's data is loaded.
            monitor: Wraps each iterator whose steps can hang.

        Raises:
            Exception: If set-up fails for a reason other than the node or the user's code, or if a
                CUDA error has made this process unusable.
        """
        updates = None
        try:
            [updates] = monitor(map(partial(self._prepare_pack, request), [get_device]))
            yield WorkerMessage(is_training=True)
            yield from map(WorkerMessage, monitor(updates))
            last_message = WorkerMessage(is_done=True)
        except Exception as error:
            last_message = _describe_failure(error, request, is_setup=updates is None)
        if last_message.error_message and updates is not None:
            import torch

            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # Raises a sticky CUDA error again.
        yield last_message

    def _prepare_pack(
        self, request: PackRequest, get_device: Callable[[], torch.device]
    ) -> Iterator[ProgressUpdate]:
        """Load what `request` needs, and return the iterator that trains it."""
        if request.study.trainable:
            from tuner.training.function import run_function_tasks

            return run_function_tasks(request)
        from tuner.data.dataset import Dataset
        from tuner.training.backend import run_pack
        from tuner.training.inputs import InputPipeline

        if self._inputs is None or self._inputs[0] != request.pipeline_key:
            self._inputs = None  # Frees the previous pipeline's device memory first.
            device, dataset = get_device(), Dataset.load(request.directory.dataset)
            inputs = InputPipeline(request.study, dataset, request.cache, device)
            self._inputs = (request.pipeline_key, inputs)
        return run_pack(self._inputs[1], request)


def _describe_failure(error: Exception, request: PackRequest, is_setup: bool) -> WorkerMessage:
    """Return the last message of a pack that raised `error`, or raise it if no retry can help."""
    error_message = "".join(traceback.format_exception_only(error)).strip()
    cause = classify_exception(error)
    if is_cache_deleted(error, request):
        cause = "missing_cache"
    elif is_setup and cause == "trial" and not is_from_user_code(error):
        if "CUDA error" not in error_message:
            raise error
        cause = "node_failure"
    elif request.study.trainable and not is_setup and error.__cause__:
        # The message is the function's traceback. A pack of one task cannot be halved, so running
        # out of memory counts against the trial.
        error_message, cause = str(error), classify_exception(error.__cause__)
        cause = "trial" if cause == "out_of_memory" else cause
    if cause == "node_failure":
        error_message += f" (on {socket.gethostname()})"
    return WorkerMessage(is_done=True, error_message=error_message, cause=cause)
