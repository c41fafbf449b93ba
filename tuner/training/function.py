"""Running the user's own training function, which a study names as `trainable`."""

import contextlib
import math
import queue
import random
import shutil
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tuner.artifacts import StudyDirectory
from tuner.fileio import CorruptFileError, read_archive, write_archive
from tuner.losses.criterion import make_loss
from tuner.training.device import get_device_name
from tuner.trial import PackRequest, Params, ProgressUpdate, TrainingTask, TrialResult
from tuner.user_code import load_reference, split_reference


class UserFunctionError(Exception):
    """The training function raised an error. The message is its traceback."""


@dataclass(frozen=True)
class TrialContext:
    """The argument of a training function.

    Attributes:
        loss: The loss to train with, as `tuner.make_loss` returns it.
        params: The trial's parameters: those of the loss, and those in `search.tune`.
        seed: The trial's seed. Python's, NumPy's and torch's generators are seeded with it.
        checkpoint_directory: A directory that keeps its files when the trial is interrupted.
    """

    loss: nn.Module
    params: Params
    seed: int
    checkpoint_directory: Path
    _on_score: Callable[[int, float], None] = field(repr=False)

    def report_score(self, epoch: int, score: float) -> None:
        """Record the score after `epoch`, for the learning curves and the progress display."""
        self._on_score(int(epoch), _convert_to_float(score))


def run_function_tasks(request: PackRequest) -> Iterator[ProgressUpdate]:
    """Call the study's function for each task, and yield its scores as it reports them.

    Raises:
        UserFunctionError: If the function raises an error, or does not return a number.
    """
    for task in request.tasks:
        try:
            # A result can outlive a driver that died before recording it.
            result = TrialResult(**read_archive(request.directory.get_result_path(task.key))[1])
        except CorruptFileError:
            yield from _run_task(str(request.study.trainable), task, request.directory)
        else:
            yield ProgressUpdate(results={task.key: result})


def _run_task(
    reference: str, task: TrainingTask, directory: StudyDirectory
) -> Iterator[ProgressUpdate]:
    checkpoint_directory = directory.checkpoints / task.key
    checkpoint_directory.mkdir(parents=True, exist_ok=True)
    curve_path, scores = directory.get_checkpoint_path(task.key), dict[int, float]()
    with contextlib.suppress(CorruptFileError):
        scores = dict(read_archive(curve_path)[1]["scores"])
    start_time, final_score = time.monotonic(), math.nan
    for epoch, score in _call_function(reference, task, checkpoint_directory):
        if epoch is None:
            final_score = score
        elif math.isfinite(score):
            scores[epoch] = score
            write_archive(curve_path, {}, {"scores": list(scores.items())})
            curve = [scores[epoch] for epoch in sorted(scores)]
            yield ProgressUpdate(epochs={task.key: len(curve)}, curves={task.key: curve})
    is_finite = math.isfinite(final_score)
    result = TrialResult(
        "complete" if is_finite else "diverged",
        epochs=len(scores),
        reason=None if is_finite else f"the function returned {final_score}",
        validation=final_score if is_finite else None,
        score=final_score if is_finite else None,
        seconds=time.monotonic() - start_time,
        device=get_device_name(torch.device("cuda" if torch.cuda.is_initialized() else "cpu")),
    )
    if task.is_confirmation and any(checkpoint_directory.iterdir()):
        kept_directory = directory.get_weights_path(task.key).with_suffix("")
        shutil.rmtree(kept_directory, ignore_errors=True)
        kept_directory.parent.mkdir(exist_ok=True)
        checkpoint_directory.rename(kept_directory)
    curve_array = np.array([scores[epoch] for epoch in sorted(scores)])
    write_archive(directory.get_result_path(task.key), {"curve": curve_array}, vars(result))
    shutil.rmtree(checkpoint_directory, ignore_errors=True)
    curve_path.unlink(missing_ok=True)
    yield ProgressUpdate(results={task.key: result})


def _call_function(
    reference: str, task: TrainingTask, checkpoint_directory: Path
) -> Iterator[tuple[int | None, float]]:
    """Yield (epoch, score) for each report, and then (None, the return value).

    The function runs in a thread, since a worker must return to its executor to send an update.
    """
    events = queue.SimpleQueue[tuple[int | None, float] | BaseException]()
    is_cancelled = threading.Event()

    def report_score(epoch: int, score: float) -> None:
        if is_cancelled.is_set():
            raise KeyboardInterrupt
        events.put((epoch, score))

    def run_function() -> None:
        try:
            function = load_reference(reference)
            for set_seed in (random.seed, np.random.seed, torch.manual_seed):
                set_seed(task.seed)
            loss = make_loss(task.loss, **task.args)
            context = TrialContext(
                loss, dict(task.params), task.seed, checkpoint_directory, report_score
            )
            events.put((None, _convert_to_float(function(context))))
        except BaseException as error:
            events.put(error)

    with contextlib.chdir(split_reference(reference)[0].parent):
        threading.Thread(target=run_function, daemon=True).start()
        try:
            while True:
                if isinstance(event := events.get(), BaseException):
                    raise UserFunctionError(_format_traceback(event)) from event
                yield event
                if event[0] is None:
                    return
        finally:
            is_cancelled.set()


def _convert_to_float(score: float) -> float:
    try:
        return float(score.detach() if isinstance(score, torch.Tensor) else score)
    except TypeError, ValueError, RuntimeError:
        raise TypeError(
            f"the score is {score!r:.80}; the training function must return one number, "
            "where higher is better"
        ) from None


def _format_traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if frame.filename != __file__]
    return "".join(summary.format()).strip()
