"""The controller of one study: it plans trials from scores, and records their results."""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from search_spaces import Choice
from tuner.analysis.results import select_best_trials, select_winning_family
from tuner.artifacts import StudyDirectory
from tuner.driver.families import resolve_families
from tuner.driver.fingerprint import (
    apply_task_settings,
    create_metadata,
    create_task,
    get_package_versions,
    hash_task,
)
from tuner.driver.scoring import TrialScorer
from tuner.driver.table import TrialTable
from tuner.driver.validation import ResolvedStudy, get_class_count
from tuner.fileio import hash_json
from tuner.search.planner import FamilyPlan, Plan, plan_trials
from tuner.search.statistics import find_equivalent_ranges
from tuner.store.lock import get_driver_id
from tuner.store.reader import find_study
from tuner.store.records import AxisRecord, FamilyRecord, StudySnapshot, load_stored_study
from tuner.store.writer import StudyWriter
from tuner.trial import PackRequest, Scores, TrainingTask, TrialKey, TrialResult

_PLAN_KEYS = {"losses", "search"}


class StudyController:
    """Owns a study's metadata and its trial table.

    The loop is: `update_plan` queues tasks; the scheduler passes them to `start_pack`; an executor
    trains them; `record_result` stores each result, and plans again when a round is complete.
    """

    def __init__(self, resolved: ResolvedStudy, writer: StudyWriter) -> None:
        study, dataset, name, previous = resolved
        self.name, self.study, self._dataset, self._writer = name, study, dataset, writer
        self._families = resolve_families(study, get_class_count(dataset))
        self.metadata = create_metadata(name, study, dataset, writer.database)
        if previous:
            self.metadata.revision = previous.metadata.revision + 1
            self.metadata.initial_points = {
                family: [trials[0].params]
                for family in previous.metadata.families
                if (trials := select_best_trials(previous, family))
            }
        self.directory = StudyDirectory(Path(self.metadata.directory))
        if stored := find_study(writer.database, name, exact=True):
            if stored.metadata.format == 1:
                stored.metadata.pinned_fingerprint = self.metadata.fingerprint
            self.metadata = stored.metadata
            if stored.directory.root.exists():
                self.directory = stored.directory
        self.table = TrialTable(name, self._families, self.directory, writer)
        self._scorer = TrialScorer(study, dataset, self.directory)
        self._keep_weights = "/" not in name and not study.trainable
        self._start_time = time.monotonic() - self.metadata.seconds

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def is_search_stopped(self) -> bool:
        return self.metadata.exhausted_time_budget is not None

    def start_study(self) -> None:
        """Load the stored trials, mark the study as running, and queue its first tasks."""
        metadata = self.metadata
        self.directory.root.mkdir(parents=True, exist_ok=True)
        if self._dataset:
            self._dataset.save(self.directory.dataset)
        # Failed trials are retried only if they are why the study failed, not after a full disk.
        has_ended = all(family.finished >= family.planned for family in metadata.families.values())
        self.table.load_records(metadata.state == "failed" and has_ended, self._keep_weights)
        is_complete = self._is_complete()
        if metadata.exhausted_time_budget != self.study.search.max_time:
            metadata.exhausted_time_budget = None
        metadata.spec = self.study.model_dump(mode="json")
        if metadata.format > 1:
            metadata.explicit_keys = self.study.get_explicit_keys()
        metadata.directory, metadata.driver = str(self.directory.root), get_driver_id()
        metadata.state, metadata.error = "running", None
        metadata.versions = metadata.versions or get_package_versions()
        if not is_complete:
            self.update_plan()

    def update_plan(self) -> None:
        """Queue every trial that the scores so far call for, and save the metadata."""
        running_tasks = self.table.list_tasks(is_running=True)
        if self.is_search_stopped and not all(task.is_confirmation for task in running_tasks):
            return  # Their results could change the finalists.
        finished_count = -1
        # A planned trial may have a stored result already, which lets the planner go further.
        while finished_count < len(self.table.finished):
            plan = self._create_plan()
            finished_count = len(self.table.finished)
            for family_plan in plan.families.values():
                for trial, stage in family_plan.trials.items():
                    if trial not in self.table.finished:
                        self.table.add_trial(trial, stage, self._create_task(trial))
        self.metadata.noise = self._scorer.noise_record
        self.metadata.families = {
            name: self._build_family_record(name, family_plan, plan.winner)
            for name, family_plan in plan.families.items()
        }
        self.save_metadata()

    def start_pack(self, tasks: Sequence[TrainingTask], expected_trials: int) -> PackRequest:
        """Mark queued `tasks` as running, and return the request for their worker."""
        for task in tasks:
            self.table.start_task(task.key)
        return PackRequest(
            apply_task_settings(self.study, tasks[0]),
            self.directory,
            self._writer.database.cache,
            tuple(tasks),
            expected_trials,
            keep_weights=self._keep_weights,
            corrected=self._scorer.weights is not None,
        )

    def record_result(self, key: str, result: TrialResult) -> None:
        """Store a task's result, and plan again if it completes a family's round."""
        trials = self.table.finish_task(key, result)
        for trial in trials:
            self.metadata.families[trial.family].finished += 1
        pending = self.table.pending.values()
        if self.is_search_stopped or not all(
            any(other.family == trial.family for entry in pending for other in entry.trials)
            for trial in trials
        ):
            self.update_plan()

    def requeue_task(self, key: str) -> None:
        """Return a running task to the queue. A search task is dropped if the search stopped."""
        self.table.pending[key].is_running = False
        if self.is_search_stopped and not self.table.pending[key].task.is_confirmation:
            self.stop_search()

    def stop_search(self) -> None:
        """Drop the queued broad and narrow tasks, because `search.max_time` is used up."""
        self.metadata.exhausted_time_budget = self.study.search.max_time
        for task in self.table.list_tasks(is_running=False):
            if not task.is_confirmation:
                del self.table.pending[task.key]
        self.update_plan()

    def save_metadata(self) -> None:
        self.metadata.seconds = self.elapsed_seconds
        self._writer.save_metadata(self.metadata)

    def finalize_study(self) -> None:
        """Mark the study as finished, or as failed if it has no trustworthy winner."""
        self.table.prune_unfinished(self.table.records.values())
        shutil.rmtree(self.directory.checkpoints, ignore_errors=True)
        self.metadata.error = self._find_failure_reason()
        self.metadata.state = "failed" if self.metadata.error else "finished"
        self.metadata.seconds_left = None
        self.save_metadata()

    def abort_study(self, error: BaseException) -> None:
        """Mark the study as failed, or as interrupted if `error` is a signal's."""
        has_failed = isinstance(error, Exception)
        self.metadata.state = "failed" if has_failed else "interrupted"
        self.metadata.error = str(error) if has_failed else None
        # The database may be what failed. A free lock then shows that the driver is gone.
        self._writer.disable_retries()
        with suppress(Exception):
            self.save_metadata()

    def _is_complete(self) -> bool:
        """Whether the stored study is finished, intact and unchanged, whichever planner ran it."""
        if self.metadata.state != "finished":
            return False
        stored = load_stored_study(self.metadata)
        sources = {name: family.source for name, family in self.metadata.families.items()}
        records = self.table.records.values()
        return (
            stored.model_dump(include=_PLAN_KEYS) == self.study.model_dump(include=_PLAN_KEYS)
            and sources == {name: family.source for name, family in self._families.items()}
            and all(record.key in self.table.results for record in records)
        )

    def _create_plan(self) -> Plan:
        if self.is_search_stopped:
            # The plan will hold only scored trials, so first finish all that have a result.
            for trial, record in list(self.table.records.items()):
                if record.stage != "confirm" and record.key in self.table.results:
                    self.table.add_trial(trial, record.stage, self._create_task(trial))
        if not self._scorer.is_noise_estimated:
            # The noise is estimated once, between the broad and the narrow stage.
            broad_plan = self._call_planner({}, is_search_stopped=False)
            records = [
                self.table.finished.get(trial)
                for family_plan in broad_plan.families.values()
                for trial, stage in family_plan.trials.items()
                if stage == "broad"
            ]
            if self.is_search_stopped or all(records):
                self._scorer.estimate_noise([record for record in records if record])
            elif self._scorer.use_noise_correction:
                return broad_plan
        return self._call_planner(self._get_scores(), self.is_search_stopped)

    def _get_scores(self) -> Scores:
        finished = self.table.finished
        return {trial: self._scorer.get_score(record) for trial, record in finished.items()}

    def _call_planner(self, scores: Scores, is_search_stopped: bool) -> Plan:
        score = "corrected" if self._scorer.use_noise_correction else "noisy"
        return plan_trials(
            {name: family.space for name, family in self._families.items()},
            self.study.search.model_copy(update={"score": score}),
            scores,
            self._scorer.score_std,
            is_search_stopped,
            self.metadata.initial_points,
        )

    def _create_task(self, trial: TrialKey) -> TrainingTask:
        family = self._families[trial.family]
        task = create_task(self.study, family.loss, dict(trial.point), trial.seed)
        return hash_task(
            task, family.source, hash_json(self.metadata.fingerprint), self._scorer.weights
        )

    def _build_family_record(self, name: str, plan: FamilyPlan, winner: str | None) -> FamilyRecord:
        family = self._families[name]
        finished_count = sum(trial in self.table.finished for trial in plan.trials)
        confirm_trials = [trial for trial, stage in plan.trials.items() if stage == "confirm"]
        equivalent_ranges = []
        if finished_count == len(plan.trials):
            surface = {
                trial.point: self._scorer.get_score(self.table.finished[trial])
                for trial, stage in plan.trials.items()
                if stage != "confirm"
            }
            equivalent_ranges = [
                find_equivalent_ranges(surface, point, self._scorer.score_std)
                for point in plan.finalists
            ]
        return FamilyRecord(
            loss=family.loss,
            source=family.source,
            axes=[
                AxisRecord(
                    name=axis.name,
                    scale=axis.scale,
                    searched=len(axis.grid) > 1,
                    bounds=None if isinstance(axis, Choice) else axis.bounds,
                    choices=list(axis.values) if isinstance(axis, Choice) else None,
                )
                for axis in family.space.axes
            ],
            published=family.published,
            stage=plan.stage,
            planned=len(plan.trials),
            finished=finished_count,
            peaks=[dict(point) for point in plan.peaks],
            finalists=[
                (
                    dict(point),
                    sorted(trial.seed for trial in confirm_trials if trial.point == point),
                )
                for point in plan.finalists
            ],
            as_good=equivalent_ranges,
            selected=None if plan.selected is None else dict(plan.selected),
            is_winner=name == winner,
        )

    def _find_failure_reason(self) -> str | None:
        records = list(self.table.records.values())
        winner = select_winning_family(StudySnapshot(self.metadata, self.directory, records))
        for record in reversed(records):
            is_fatal = winner is None or record.stage == "confirm"
            if is_fatal and record.result and record.state == "failed":
                return f"a {record.stage} trial of {record.family} failed: {record.result.reason}"
        if winner is None:
            if self.study.trainable:
                return "no finalist returned a finite score"
            return "every finalist diverged, cross-entropy included; try a lower training.lr"
        return None
