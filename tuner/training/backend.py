"""Running a pack request: validation, checkpoints and result files. Also retraining a winner."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tuner.data.dataset import Dataset
from tuner.errors import StudyError
from tuner.fileio import Arrays, CorruptFileError, read_archive, write_archive
from tuner.metrics import (
    compute_trial_score,
    compute_typical_score,
    read_predictions,
    score_epochs,
    select_epoch_index,
)
from tuner.spec.schema import Study
from tuner.training.device import get_device_name, select_local_device
from tuner.training.evaluation import (
    convert_to_arrays,
    evaluate_confirm_trials,
    summarize_predictions,
)
from tuner.training.folds import FoldPredictions
from tuner.training.inputs import InputPipeline
from tuner.training.member import PackMember, export_weights
from tuner.training.pack import Pack
from tuner.trial import PackRequest, ProgressUpdate, TrainingTask, TrialResult

logger = logging.getLogger(__name__)
_UPDATE_INTERVAL_SECONDS = 1.0
# A GPU can train a large pack faster than a disk can store it. This bounds the time spent writing.
_MIN_TRAINING_TO_CHECKPOINT_RATIO = 30


def run_pack(pipeline: InputPipeline, request: PackRequest) -> Iterator[ProgressUpdate]:
    """Train the tasks of `request`, and yield progress between epochs.

    Results and checkpoints are written to `request.directory`. Stopping at any point loses no
    result, and a task that already has one is not trained again.
    """
    results = {t.key: result for t in request.tasks if (result := _load_cached_result(request, t))}
    update = ProgressUpdate(results=results)
    if tasks := [task for task in request.tasks if task.key not in results]:
        for progress in pipeline.iter_feature_extraction():
            yield ProgressUpdate(embedded=progress)
        yield from _PackRun(pipeline, request, tasks, update).iter_updates()
    else:
        yield update


def _load_cached_result(request: PackRequest, task: TrainingTask) -> TrialResult | None:
    """Return a result whose driver stopped before recording it, if its files are intact."""
    try:
        result = TrialResult(**read_archive(request.directory.get_result_path(task.key))[1])
        if task.is_confirmation and request.keep_weights and result.state == "complete":
            read_archive(request.directory.get_weights_path(task.key))
    except CorruptFileError:
        return None
    return result


class _ValidationHistory:
    """The validation results so far of one network: a member's trained one, or its average."""

    def __init__(self, task: TrainingTask, network: nn.Module, is_averaged: bool) -> None:
        self.task, self.network, self.is_averaged = task, network, is_averaged
        self.prefix = "average_" if is_averaged else ""
        self.predictions: list[np.ndarray] = []
        """The (n,) predicted validation classes of each epoch."""
        self.scores: list[float] = []
        self.best_state: dict[str, Tensor] = {}
        """The validation logits at the selected epoch and, for a confirm trial, the weights."""

    @property
    def selected_index(self) -> int:
        return select_epoch_index(np.array(self.scores), self.task.training.keep)

    def record_epoch(self, logits: Tensor, predictions: np.ndarray, score: float) -> None:
        self.predictions.append(predictions)
        self.scores.append(score)
        if self.selected_index == len(self.scores) - 1:
            state = {"logits": logits}
            if self.task.is_confirmation:
                state |= self.network.state_dict(prefix="network.")
            self.best_state = {name: tensor.clone() for name, tensor in state.items()}


class _TrainingHistory:
    """A member's validation histories and time so far, which a checkpoint stores with its state."""

    def __init__(self, member: PackMember, checkpoint_path: Path) -> None:
        self.member, self.checkpoint_path = member, checkpoint_path
        self.validations = [
            _ValidationHistory(member.task, network, network is not member.network)
            for network in member.networks
        ]
        self.seconds = self.epoch_seconds = 0.0

    def select_validation(self) -> _ValidationHistory:
        """Return the history of the better network. A tie goes to the average."""
        if not self.validations[0].scores:
            return self.validations[0]
        keep, validations = self.member.task.training.keep, reversed(self.validations)
        return max(validations, key=lambda v: compute_typical_score(np.array(v.scores), keep))

    def save_checkpoint(self) -> None:
        arrays = convert_to_arrays(self.member.state_dict())
        metadata: dict[str, Any] = {"seconds": self.seconds}
        for validation in self.validations:
            arrays |= convert_to_arrays(validation.best_state, f"{validation.prefix}kept.")
            arrays[f"{validation.prefix}epoch_predictions"] = np.array(validation.predictions)
            metadata[f"{validation.prefix}scores"] = validation.scores
        write_archive(self.checkpoint_path, arrays, metadata)

    def load_checkpoint(self, labels: np.ndarray) -> None:
        """Resume from the checkpoint, if it exists and is intact."""
        try:
            arrays, metadata = read_archive(self.checkpoint_path)
        except CorruptFileError as error:
            if self.checkpoint_path.exists():
                logger.warning("%s; its trial restarts from the first epoch", error)
            return
        self.member.load_state_dict({name: torch.from_numpy(a) for name, a in arrays.items()})
        self.member.epoch, self.seconds = len(metadata["scores"]), metadata["seconds"]
        device = self.member.loss_sum.device
        for validation in self.validations:
            network_arrays = _select_prefixed(arrays, validation.prefix)
            validation.predictions = list(read_predictions(network_arrays, labels))
            validation.scores = metadata[f"{validation.prefix}scores"]
            validation.best_state = {
                name: torch.from_numpy(array).to(device)
                for name, array in _select_prefixed(network_arrays, "kept.").items()
            }


def _select_prefixed[T](values: Mapping[str, T], prefix: str) -> dict[str, T]:
    return {name.removeprefix(prefix): v for name, v in values.items() if name.startswith(prefix)}


class _PackRun:
    """Trains a pack to its end, and collects what the next `ProgressUpdate` reports."""

    def __init__(
        self,
        pipeline: InputPipeline,
        request: PackRequest,
        tasks: Sequence[TrainingTask],
        update: ProgressUpdate,
    ) -> None:
        self.pipeline, self.request, self.update = pipeline, request, update
        search, self.folds = request.study.search, FoldPredictions()
        self.labels = pipeline.dataset.get_scored_labels(search.cross_validate)
        self.metric = search.metric
        self.pack = Pack(pipeline, tasks, request.expected_trials)
        if len(self.pack.members) < len(tasks):
            update.capacity = len(self.pack.members)
        self.histories = {
            member: _TrainingHistory(member, request.directory.get_checkpoint_path(member.task.key))
            for member in self.pack.members
        }
        for history in self.histories.values():
            history.load_checkpoint(self.labels)
        self.score_weights = request.directory.read_score_weights() if request.corrected else None
        self.pack.capture_graphs()
        self.allocated_until = time.monotonic()
        self.checkpoint_time = self.allocated_until + request.study.resources.checkpoint_seconds

    def iter_updates(self) -> Iterator[ProgressUpdate]:
        update_time = time.monotonic() + _UPDATE_INTERVAL_SECONDS
        for _ in self._iter_epochs():
            if not self.pack.members or time.monotonic() >= update_time:
                update, self.update = self.update, ProgressUpdate()
                update_time = time.monotonic() + _UPDATE_INTERVAL_SECONDS
                yield update

    def _iter_epochs(self) -> Iterator[None]:
        yield from self.folds.iter_training(self.pipeline, [m.task for m in self.pack.members])
        for members in self.pack.iter_epochs():
            self._validate_members(members)
            histories = [self.histories[m] for m in members if not m.has_diverged]
            self._complete_trials(
                [h for h in histories if h.member.epoch == h.member.task.training.epochs]
            )
            if time.monotonic() >= self.checkpoint_time:
                self._save_checkpoints([h for h in histories if h.member in self.pack.members])
            yield

    def _validate_members(self, members: Sequence[PackMember]) -> None:
        """Record the validation score of each network, and end the trials that diverged."""
        histories = [self.histories[member] for member in members]
        pairs = [(h.member, validation) for h in histories for validation in h.validations]
        logits = self.pack.predict("validation", [validation.network for _, validation in pairs])
        finite_flags = logits.isfinite().flatten(1).all(1).tolist()
        predictions = logits.argmax(2).cpu().numpy().astype(np.int32)
        for (member, _), is_finite in zip(pairs, finite_flags, strict=True):
            member.has_diverged |= not is_finite
        for index, (member, validation) in enumerate(pairs):
            if member.has_diverged:
                continue
            # A search trial's result must not depend on whether the noise was estimated before it.
            weights = self.score_weights if member.task.is_confirmation else None
            classes = predictions[index]
            if arrays := self.folds.get_arrays(
                member.task.key, validation.is_averaged, member.epoch
            ):
                classes = np.concatenate([classes, arrays["fold_top_class"][:, 0]])
            score = score_epochs(classes, self.labels, self.metric, weights)
            validation.record_epoch(logits[index], classes, float(score))
            self.update.epochs[member.task.key] = member.epoch
        epoch_seconds = self._allocate_elapsed_time(histories)
        for history in histories:
            history.epoch_seconds = epoch_seconds
            if history.member.has_diverged:
                reason = f"the loss or the weights were not finite in epoch {history.member.epoch}"
                self._write_result(history, {}, state="diverged", reason=reason)

    def _save_checkpoints(self, histories: Sequence[_TrainingHistory]) -> None:
        start_time = time.monotonic()
        for history in histories:
            history.save_checkpoint()
            self.update.curves[history.member.task.key] = self._compute_curve(history).tolist()
        self.allocated_until = self.checkpoint_time = time.monotonic()
        if interval := self.request.study.resources.checkpoint_seconds:
            write_seconds = self.checkpoint_time - start_time
            self.checkpoint_time += max(interval, _MIN_TRAINING_TO_CHECKPOINT_RATIO * write_seconds)

    def _allocate_elapsed_time(self, histories: Sequence[_TrainingHistory]) -> float:
        """Divide the time since the last call among `histories`, and return the time per trial."""
        start_time, self.allocated_until = self.allocated_until, time.monotonic()
        seconds = (self.allocated_until - start_time) / len(histories)
        for history in histories:
            history.seconds += seconds
        return seconds

    def _complete_trials(self, histories: Sequence[_TrainingHistory]) -> None:
        selected = {history: history.select_validation() for history in histories}
        evaluations = {}
        if confirmations := [h for h in histories if h.member.task.is_confirmation]:
            best_weights = {
                selected[h].network: _select_prefixed(selected[h].best_state, "network.")
                for h in confirmations
            }
            evaluations = evaluate_confirm_trials(self.pack, best_weights)
            self._allocate_elapsed_time(confirmations)
        for history, validation in selected.items():
            task, index, network = validation.task, validation.selected_index, validation.network
            arrays, fields = evaluations.get(network, ({}, {}))
            logits = validation.best_state["logits"]
            arrays |= summarize_predictions("validation", logits, self.labels[: len(logits)])
            arrays |= self.folds.get_arrays(task.key, validation.is_averaged, index + 1)
            if task.is_confirmation and self.request.keep_weights:
                weights = convert_to_arrays(export_weights(self.pipeline, network))
                write_archive(self.request.directory.get_weights_path(task.key), weights, {})
            scores, score_name = np.array(validation.scores), self.request.study.search.score
            score = compute_trial_score(scores, task.training.keep, score_name)
            fields |= {"kept_epoch": index + 1, "score": score}
            fields["validation"] = float(self._compute_curve(history)[index])
            fields["is_averaged"] = validation.is_averaged
            self._write_result(history, arrays, state="complete", **fields)

    def _write_result(self, history: _TrainingHistory, arrays: Arrays, **fields: Any) -> None:
        member, device_name = history.member, get_device_name(self.pipeline.device)
        fields |= {"seconds": history.seconds, "epoch_seconds": history.epoch_seconds}
        result = TrialResult(epochs=member.epoch, device=device_name, **fields)
        arrays["curve"] = self._compute_curve(history)
        arrays["epoch_predictions"] = np.array(history.select_validation().predictions)
        result_path = self.request.directory.get_result_path(member.task.key)
        write_archive(result_path, arrays, asdict(result), compress=True)
        history.checkpoint_path.unlink(missing_ok=True)
        self.pack.members.remove(member)
        self.update.results[member.task.key] = result

    def _compute_curve(self, history: _TrainingHistory) -> np.ndarray:
        predictions = np.reshape(history.select_validation().predictions, (-1, len(self.labels)))
        return score_epochs(predictions, self.labels, self.metric)


def retrain_on_all_data(
    study: Study,
    dataset: Dataset,
    cache: Path,
    task: TrainingTask,
    epoch_count: int,
    use_average: bool = False,
) -> tuple[dict[str, Tensor], Arrays, bool]:
    """Train `task` on the training and validation splits, for `epoch_count` epochs of its schedule.

    A test split that was held out of the training images is trained on too. `use_average` selects
    the weight average, if the task has one.

    Returns:
        The weights, their test predictions, and whether the test split was excluded from training.

    Raises:
        StudyError: If training diverges.
    """
    merged = dataset.train + dataset.validation
    if dataset.test_held_out:
        merged += dataset.test
    device = select_local_device(study)
    pack = Pack(InputPipeline(study, replace(dataset, train=merged), cache, device), [task])
    for (member,) in pack.iter_epochs():
        if member.has_diverged:
            raise StudyError(
                f"the winner diverged in epoch {member.epoch}; export it without --retrain"
            )
        logger.info("Retrained epoch %d of %d", member.epoch, epoch_count)
        if member.epoch == epoch_count:
            break
    network = member.networks[-1] if use_average else member.network
    logits = pack.predict("test", [network], exact=True)[0]
    arrays = summarize_predictions("test", logits, dataset.test.labels)
    return export_weights(pack.pipeline, network), arrays, not dataset.test_held_out
