"""The trial table: the state of every trial of one study, kept in step with the database."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tuner.artifacts import StudyDirectory
from tuner.driver.families import ResolvedFamily
from tuner.fileio import CorruptFileError, read_archive
from tuner.store.reader import read_trials, select_current_trials
from tuner.store.writer import StudyWriter
from tuner.trial import Stage, TrainingTask, TrialKey, TrialRecord, TrialResult

_PRUNED = TrialResult("pruned", reason="the study no longer needs it")


@dataclass
class PendingTask:
    """A queued or running task, and the trials that wait for its result."""

    task: TrainingTask
    trials: dict[TrialKey, Stage] = field(default_factory=dict)
    is_running: bool = False


class TrialTable:
    """Moves trials from queued to running to finished, and writes each change.

    Attributes:
        records: The stored record of each trial that has started, in this run or an earlier one.
        results: By task key, the results whose files are intact.
        pending: By task key, the planned tasks that have no result.
        finished: The records of the planned trials that have a result.
    """

    def __init__(
        self,
        name: str,
        families: Mapping[str, ResolvedFamily],
        directory: StudyDirectory,
        writer: StudyWriter,
    ) -> None:
        self._name, self._families = name, families
        self._directory, self._writer = directory, writer
        self.records: dict[TrialKey, TrialRecord] = {}
        self.results: dict[str, TrialResult] = {}
        self.pending: dict[str, PendingTask] = {}
        self.finished: dict[TrialKey, TrialRecord] = {}

    def load_records(self, retry_failed: bool, require_weights: bool) -> None:
        """Read the stored trials, and prune the unfinished ones that the study cannot use.

        Args:
            retry_failed: Whether to ignore failed trials, so that they are trained again.
            require_weights: Whether a confirm trial without its weights is trained again.
        """
        ignored_states = ("pruned", "failed") if retry_failed else ("pruned",)
        for label, family in self._families.items():
            stored = read_trials(self._writer.database, self._name, label)
            axis_names = [axis.name for axis in family.space.axes]
            for record in select_current_trials(stored, family.source):
                if record.params.keys() == set(axis_names) and record.state not in ignored_states:
                    point = tuple((name, record.params[name]) for name in axis_names)
                    self.records[TrialKey(label, point, record.seed)] = record
                    if record.result and self._has_intact_files(record, require_weights):
                        self.results[record.key] = record.result
            loaded_ids = {record.id for record in self.records.values()}
            self.prune_unfinished(record for record in stored if record.id not in loaded_ids)

    def list_tasks(self, is_running: bool) -> list[TrainingTask]:
        """Return the running or the queued tasks, in the order of planning."""
        return [entry.task for entry in self.pending.values() if entry.is_running == is_running]

    def add_trial(self, trial: TrialKey, stage: Stage, task: TrainingTask) -> None:
        """Finish `trial` if `task` has a result, and otherwise queue it."""
        if task.key in self.results:
            self._finish_trial(trial, stage, task.key)
        else:
            self.pending.setdefault(task.key, PendingTask(task)).trials[trial] = stage

    def start_task(self, key: str) -> list[TrialRecord]:
        """Mark a task as running, and return the records of its trials."""
        self.pending[key].is_running = True
        trials = self.pending[key].trials.items()
        return [self._get_or_create_record(trial, stage, key) for trial, stage in trials]

    def save_curves(self, curves: Mapping[str, Sequence[float]]) -> None:
        """Store the validation curves so far of running tasks, given by task key."""
        records = [record for key in curves for record in self.start_task(key)]
        self._writer.save_curves({r.id: curves[r.key] for r in records if r.result is None})

    def finish_task(self, key: str, result: TrialResult) -> list[TrialKey]:
        """Store a task's result, and return the trials that it finishes."""
        self.results[key] = result
        trials = self.pending.pop(key).trials
        for trial, stage in trials.items():
            self._finish_trial(trial, stage, key)
        return list(trials)

    def prune_unfinished(self, records: Iterable[TrialRecord]) -> None:
        """Mark those of `records` that have no result as pruned."""
        for record in records:
            if record.result is None:
                self._writer.finish_trial(record, _PRUNED)

    def _get_or_create_record(self, trial: TrialKey, stage: Stage, key: str) -> TrialRecord:
        if (record := self.records.get(trial)) is None or record.key != key:
            self.prune_unfinished([record] if record else [])
            family = self._families[trial.family]
            record = TrialRecord(
                trial.family, stage, trial.seed, dict(trial.point), key, family.source
            )
            self.records[trial] = self._writer.create_trial(self._name, record, family.space.axes)
        return self.records[trial]

    def _finish_trial(self, trial: TrialKey, stage: Stage, key: str) -> None:
        record, result = self._get_or_create_record(trial, stage, key), self.results[key]
        # A stored result is immutable, even if its task ran again to replace a lost file.
        if record.result is None:
            if result.state != "failed":
                arrays, _ = read_archive(self._directory.get_result_path(key), ["curve"])
                self._writer.save_curves({record.id: arrays["curve"].tolist()})
            self.records[trial] = self._writer.finish_trial(record, result)
        self.finished[trial] = self.records[trial]

    def _has_intact_files(self, record: TrialRecord, require_weights: bool) -> bool:
        try:
            if record.state != "failed":
                read_archive(self._directory.get_result_path(record.key))
            if require_weights and record.stage == "confirm" and record.state == "complete":
                # Opening the archive detects a missing or truncated file without reading it all.
                read_archive(self._directory.get_weights_path(record.key), ())
        except CorruptFileError:
            return False
        return True
