"""A study's results, derived from its stored trials.

Settings are selected on the validation split. The test split is used only for reporting.
"""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tuner.analysis.warnings import are_trials_at_chance, collect_warnings, read_result_array
from tuner.data.dataset import Dataset
from tuner.fileio import CorruptFileError
from tuner.losses.parameters import convert_to_loss_args
from tuner.metrics import compute_sample_weights
from tuner.search.statistics import (
    PairedGain,
    compute_paired_gain,
    estimate_detectable_gain,
    estimate_seed_variance,
    exclude_setting,
    select_best,
)
from tuner.store.records import StudySnapshot
from tuner.trial import BASELINE_FAMILY, Params, TrialRecord
from tuner.user_code import split_reference

EXPORT_FORMAT = 1
# Each of these losses equals cross-entropy when all its searched parameters have this value.
_CROSS_ENTROPY_VALUES = {"alpha": 1, "gce": 0, "term": 0, "moments": 0}


@dataclass(frozen=True)
class MeanStd:
    """The mean and sample standard deviation over `n` seeds, in percent. `std` is 0 if `n` is 1."""

    mean: float
    std: float
    n: int

    def __str__(self) -> str:
        return f"{self.mean:.1f} ± {self.std:.1f}" if self.n > 1 else f"{self.mean:.1f}"


class UnitlessMeanStd(MeanStd):
    """The same statistics of a trainable's return values, which may have any scale."""

    def __str__(self) -> str:
        return f"{self.mean:.4g} ± {self.std:.2g}" if self.n > 1 else f"{self.mean:.4g}"


@dataclass(frozen=True)
class Gain(PairedGain):
    """A difference in test accuracy, in percentage points, with its 95% confidence interval."""

    labels: str | None
    """Whether the test labels are "clean" or "noisy". Noisy labels shrink every gain.

    None for a trainable, whose gain is in its own unit and whose interval covers only seeds.
    """

    def __str__(self) -> str:
        spec = "+.1f" if self.labels else "+.3g"
        if self.verdict is None:
            return f"{self.mean:{spec}} (one seed)"
        return f"{self.mean:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


@dataclass(frozen=True)
class FamilyResult:
    """The best setting of one loss family. The field names are keys of the export."""

    family: str
    loss: str
    source: str | None
    """The `file.py:name` reference of a user's loss; None for a built-in loss."""
    source_digest: str | None
    params: Params
    loss_args: dict[str, Any]
    training: Params
    """The values of the settings in `search.tune`."""
    recipe: dict[str, Any]
    """The model and every training setting, tuned or not. For a trainable, equal to `training`."""
    default_params: Params | None
    """The family's published default parameters, if the study's bounds allow them."""
    confirmed: bool
    """False until the family's confirm trials end; the figures are then of a search trial."""
    validation: MeanStd | None
    """None if no trial of the family has completed."""
    test: MeanStd | None = None
    test_last_epoch: MeanStd | None = None
    mce: MeanStd | None = None
    as_good: dict[str, tuple[float, float]] | None = None
    """For each parameter, the range whose scores cannot be distinguished from the best."""
    gain: Gain | None = None
    """The gain over cross-entropy with its own tuned recipe."""
    gain_over_default: Gain | None = None
    """The gain over the family's published default setting."""
    gain_over_best: Gain | None = None
    """The gain over the study's winner."""


@dataclass(frozen=True)
class Result:
    """The results of a study. The field names are keys of the export."""

    study: str
    revision: int
    state: str
    best: FamilyResult | None
    baseline: FamilyResult
    """Cross-entropy, with the same search over the recipe as every other family."""
    untuned_baseline: FamilyResult | None
    """Cross-entropy with the study's own settings. None until it has a result."""
    families: list[FamilyResult]
    gain: Gain | None
    """The gain of `best` over `baseline`."""
    recipe_gain: Gain | None
    """The gain of `baseline` over `untuned_baseline`. None if no setting is tuned."""
    total_gain: Gain | None
    """The gain of `best` over `untuned_baseline`."""
    detectable_gain: float | None
    """The smallest gain, in points, that the test split is likely to detect."""
    noise: dict[str, Any]
    """`realised_rate` of the injected noise, and the study's `estimate` of all label noise."""
    cut_short: bool
    """Whether `search.max_time` ended the search early."""
    trials: dict[str, int]
    """The number of trials in each state."""
    spec: dict[str, Any]
    provenance: dict[str, Any]
    warnings: list[dict[str, str]]
    """Conditions that limit the result, each with a `code` and a `message`."""

    @property
    def at_chance(self) -> bool:
        """Whether the leading setting is no better than chance."""
        return any(warning["code"] == "at_chance" for warning in self.warnings)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `tuner export`."""
        return {"format": EXPORT_FORMAT} | asdict(self)

    def _repr_html_(self) -> str:
        from tuner.report.html import render_result_html

        return render_result_html(self)


def summarize_study(snapshot: StudySnapshot, state: str | None = None) -> Result:
    """Select the best setting of each family and the winner, and compute their gains.

    Args:
        snapshot: A study in any state.
        state: The state to report, if it differs from the stored one because the driver died.

    Raises:
        CorruptFileError: If the dataset index or a result file of a best setting is unreadable.
    """
    metadata = snapshot.metadata
    best_trials = {name: select_best_trials(snapshot, name) for name in metadata.families}
    results = {name: build_family_result(snapshot, name, t) for name, t in best_trials.items()}
    winner = select_winning_family(snapshot)
    winner_trials = best_trials[winner] if winner else []
    at_chance = are_trials_at_chance(snapshot, winner_trials)
    compute_gain = _GainCalculator(snapshot)
    for name, family in metadata.families.items():
        trials = best_trials[name]
        default_trials = _get_confirm_trials(snapshot, name, family.published)
        result = replace(
            results[name],
            gain=compute_gain(trials, best_trials[BASELINE_FAMILY]),
            gain_over_default=compute_gain(trials, default_trials) if family.axes else None,
            gain_over_best=compute_gain(trials, winner_trials),
        )
        as_good = _restrict_as_good(snapshot, result, trials, compute_gain)
        results[name] = replace(result, as_good=None if at_chance else as_good)
    baseline, untuned_trials = results[BASELINE_FAMILY], select_untuned_trials(snapshot)
    test_size = metadata.data.sizes.get("test")
    warnings = collect_warnings(snapshot, winner_trials, at_chance)
    is_noise_unknown = any(w["code"] in ("at_chance", "noise_unknown") for w in warnings)
    estimate = metadata.noise.model_dump() if metadata.noise and not is_noise_unknown else None
    return Result(
        study=metadata.name,
        revision=metadata.revision,
        state=state or metadata.state,
        best=results[winner] if winner else None,
        baseline=baseline,
        untuned_baseline=(
            build_family_result(snapshot, BASELINE_FAMILY, untuned_trials)
            if untuned_trials
            else None
        ),
        families=[
            result
            for name, result in results.items()
            if name != BASELINE_FAMILY or name in metadata.spec["losses"]
        ],
        gain=results[winner].gain if winner else None,
        recipe_gain=baseline.gain_over_default,
        total_gain=compute_gain(winner_trials, untuned_trials),
        detectable_gain=estimate_detectable_gain(test_size) if test_size else None,
        noise={"realised_rate": metadata.data.realised_noise, "estimate": estimate},
        cut_short=metadata.exhausted_time_budget is not None,
        trials=dict(Counter(sorted(trial.state for trial in snapshot.trials))),
        spec=metadata.spec,
        provenance={
            "versions": metadata.versions,
            "data": metadata.data.model_dump() | {"test_held_out": _is_test_held_out(snapshot)},
            "devices": sorted({t.result.device for t in snapshot.trials if t.result} - {""}),
            "seconds": round(metadata.seconds, 1),
        },
        warnings=warnings,
    )


def _is_test_held_out(snapshot: StudySnapshot) -> bool | None:
    """Return whether tuner drew the test split, or None if the dataset index is unreadable."""
    try:
        return Dataset.load(snapshot.directory.dataset).test_held_out
    except CorruptFileError:
        return None


def _restrict_as_good(
    snapshot: StudySnapshot,
    best: FamilyResult,
    best_trials: list[TrialRecord],
    compute_gain: _GainCalculator,
) -> dict[str, tuple[float, float]] | None:
    """Return `best.as_good` without the settings whose confirm trials differ from `best`."""
    if not best.as_good or not best.confirmed:
        return best.as_good

    def is_significant(gain: Gain | None) -> bool:
        return gain is not None and gain.verdict in ("better", "worse")

    excluded = [
        params
        for params, trials in get_finalist_trials(snapshot, best.family)
        if any(trial.state == "diverged" for trial in trials)
        or is_significant(compute_gain(best_trials, trials))
    ]
    if is_significant(best.gain) and not best.source and best.loss in _CROSS_ENTROPY_VALUES:
        cross_entropy = dict.fromkeys(best.params, _CROSS_ENTROPY_VALUES[best.loss])
        excluded.insert(0, best.training | cross_entropy)
    tried = [trial.params for trial in snapshot.trials if trial.family == best.family]
    ranges = best.as_good
    for setting in excluded:
        ranges = exclude_setting(ranges, best_trials[0].params, setting, tried)
    return ranges


def get_finalist_trials(
    snapshot: StudySnapshot, family: str
) -> list[tuple[Params, list[TrialRecord]]]:
    """Return each finalist of `family` with its finished confirm trials, in order of seed."""
    trials = [t for t in snapshot.trials if (t.family, t.stage) == (family, "confirm") and t.result]
    trials.sort(key=lambda trial: trial.seed)
    return [
        (params, [trial for trial in trials if trial.params == params and trial.seed in seeds])
        for params, seeds in snapshot.metadata.families[family].finalists
    ]


def _get_confirm_trials(
    snapshot: StudySnapshot, family: str, params: Params | None
) -> list[TrialRecord]:
    """Return the finished confirm trials of the finalist `params`, or [] if it is no finalist."""
    return next((t for other, t in get_finalist_trials(snapshot, family) if other == params), [])


def select_untuned_trials(snapshot: StudySnapshot) -> list[TrialRecord]:
    """Return the trials of cross-entropy with the study's own settings."""
    family = snapshot.metadata.families[BASELINE_FAMILY]
    if not family.axes:
        return select_best_trials(snapshot, BASELINE_FAMILY)
    trials = _get_confirm_trials(snapshot, BASELINE_FAMILY, family.published)
    return trials if all(trial.state == "complete" for trial in trials) else []


def select_best_trials(snapshot: StudySnapshot, family: str) -> list[TrialRecord]:
    """Return the confirm trials of the best finalist of `family`.

    For a family that was not fully confirmed, or not yet, return its best search trial alone, or
    [] if there is none.
    """
    seed_count = snapshot.metadata.spec["search"]["confirm_seeds"]
    search_trials = [
        t for t in snapshot.trials if t.family == family and t.stage != "confirm" and t.result
    ]
    if (selected := snapshot.metadata.families[family].selected) is not None:
        trials = _get_confirm_trials(snapshot, family, selected)
        trials = trials if all(trial.state == "complete" for trial in trials) else []
        searched = [t for t in search_trials if (t.params, t.state) == (selected, "complete")]
        return trials if len(trials) >= seed_count else searched[:1] or trials
    finalists = [trials for _, trials in get_finalist_trials(snapshot, family)]
    if finalists and all(len(trials) >= seed_count for trials in finalists):
        return _select_setting(finalists, "score")
    return _select_setting([[trial] for trial in search_trials], "validation")


def select_winning_family(snapshot: StudySnapshot) -> str | None:
    """Return the planner's winner, or else the family with the best setting so far, if any."""
    families = snapshot.metadata.families
    if winner := next((name for name, family in families.items() if family.is_winner), None):
        return winner
    leaders = [trials for name in families if (trials := select_best_trials(snapshot, name))]
    is_confirmed = all(trials[0].stage == "confirm" for trials in leaders)
    winner_trials = _select_setting(leaders, "score" if is_confirmed else "validation")
    return winner_trials[0].family if winner_trials else None


def _select_setting(settings: Sequence[list[TrialRecord]], field: str) -> list[TrialRecord]:
    """Return the element of `settings` with the best mean of the TrialResult attribute `field`."""
    # Ties go to the smallest key, so cross-entropy wins against a setting that equals it.
    by_key = {
        (t[0].family != BASELINE_FAMILY, t[0].family, *t[0].params.items()): t for t in settings
    }
    scores = {key: {t.seed: getattr(t.result, field) for t in by_key[key]} for key in by_key}
    best_key = select_best(scores)
    return [] if best_key is None else by_key[best_key]


def build_family_result(
    snapshot: StudySnapshot, family: str, trials: list[TrialRecord]
) -> FamilyResult:
    """Aggregate `trials`, the seeds of one setting of `family`. The gains are left unset."""
    study = snapshot.study

    def select_loss_params(values: Params) -> Params:
        return {key: value for key, value in values.items() if key not in study.search.tuned_names}

    def aggregate_field(field: str) -> MeanStd | None:
        values = [value for trial in trials if (value := getattr(trial.result, field)) is not None]
        if not values:
            return None
        std = statistics.stdev(values) if len(values) > 1 else 0.0
        result_type = UnitlessMeanStd if study.trainable else MeanStd
        return result_type(statistics.fmean(values), std, len(values))

    family_record = snapshot.metadata.families[family]
    params = trials[0].params if trials else {}
    loss_params, published = select_loss_params(params), family_record.published
    tuned = {key: value for key, value in params.items() if key not in loss_params}
    untuned = {} if study.trainable else {"model": study.model} | study.training.model_dump()
    ranges = zip(family_record.finalists, family_record.as_good, strict=False)
    return FamilyResult(
        family=family,
        loss=split_reference(family_record.loss)[1] if family_record.source else family_record.loss,
        source=family_record.loss if family_record.source else None,
        source_digest=family_record.source,
        params=loss_params,
        loss_args=convert_to_loss_args(family_record.loss, loss_params),
        training=tuned,
        recipe=untuned | tuned,
        default_params=None if published is None else select_loss_params(published),
        confirmed=bool(trials) and trials[0].stage == "confirm",
        validation=aggregate_field("validation"),
        test=aggregate_field("test"),
        test_last_epoch=aggregate_field("test_last"),
        mce=aggregate_field("mce"),
        as_good=next((bounds for (setting, _), bounds in ranges if setting == params), None),
    )


class _GainCalculator:
    """Computes the gain of one setting over another, paired on their common seeds."""

    def __init__(self, snapshot: StudySnapshot) -> None:
        self._snapshot = snapshot

    @cached_property
    def _labels(self) -> np.ndarray:
        return Dataset.load(self._snapshot.directory.dataset).test.labels

    def __call__(self, first: list[TrialRecord], second: list[TrialRecord]) -> Gain | None:
        """Return `first` minus `second`, or None unless all are complete confirm trials."""
        seeds = {trial.seed for trial in first} & {trial.seed for trial in second}
        if not seeds or any((t.stage, t.state) != ("confirm", "complete") for t in first + second):
            return None
        first, second = (sorted(x, key=lambda t: t.seed not in seeds) for x in (first, second))
        study = self._snapshot.study
        if study.trainable:
            scores = [np.array([t.result.score for t in x if t.result]) for x in (first, second)]
            gain, labels = _compute_seed_gain(scores[0], scores[1], len(seeds)), None
        else:
            weights = compute_sample_weights(self._labels, study.search.metric)
            correct = self._mark_correct(first), self._mark_correct(second)
            gain = compute_paired_gain(*correct, weights, len(seeds))
            labels = self._snapshot.metadata.data.test_labels
        if gain.verdict and first[0].key == second[0].key:
            # One loss under two names can differ only by its extra seeds.
            gain = PairedGain(gain.mean, min(gain.mean, 0), max(gain.mean, 0), "no_clear_gain")
        return Gain(**asdict(gain), labels=labels)

    def _mark_correct(self, trials: list[TrialRecord]) -> np.ndarray:
        """Return (trials, test samples) booleans."""
        top_classes = [read_result_array(self._snapshot, t, "test_top_class") for t in trials]
        return np.array([top_class[:, 0] == self._labels for top_class in top_classes])


def _compute_seed_gain(first: np.ndarray, second: np.ndarray, paired_count: int) -> PairedGain:
    """Return the difference of mean scores, with a 95% t interval over seeds.

    The first `paired_count` elements of `first` and `second` have the same seeds.
    """
    from scipy.special import stdtrit

    mean = float(first.mean() - second.mean())
    if paired_count < 2:
        return PairedGain(mean, None, None, None)
    variance = estimate_seed_variance(first, second, paired_count)
    margin = float(stdtrit(paired_count - 1, 0.975)) * math.sqrt(variance)
    low, high = mean - margin, mean + margin
    return PairedGain(
        mean, low, high, "better" if low > 0 else "worse" if high < 0 else "no_clear_gain"
    )


def build_status(snapshot: StudySnapshot, state: str) -> dict[str, Any]:
    """Return the content of `tuner status --json` for a study whose actual state is `state`."""
    metadata = snapshot.metadata
    families = {}
    for name, family in metadata.families.items():
        trials = [trial for trial in snapshot.trials if trial.family == name]
        best = build_family_result(snapshot, name, select_best_trials(snapshot, name))
        families[name] = {
            "stage": "done" if state == "finished" else family.stage,
            "planned": family.planned,
            "trials": dict(Counter(trial.state for trial in trials)),
            "params": best.params | best.training,
            "validation": best.validation and best.validation.mean,
        }
    leader = select_winning_family(snapshot)
    leader_trials = select_best_trials(snapshot, leader) if leader else []
    try:
        at_chance = are_trials_at_chance(snapshot, leader_trials)
    except CorruptFileError:
        # Status also works on a machine that has the database but not the result files.
        at_chance = False
    return {
        "study": metadata.name,
        "revision": metadata.revision,
        "state": state,
        "error": metadata.error,
        "driver": metadata.driver,
        "trials": dict(Counter(trial.state for trial in snapshot.trials)),
        "failed": [
            {"loss": t.family, "params": t.params, "seed": t.seed, "reason": t.result.reason}
            for t in snapshot.trials
            if t.result and t.state == "failed"
        ],
        "faults": metadata.recent_errors,
        "families": families,
        "best": leader
        and {"loss": leader} | {key: families[leader][key] for key in ("params", "validation")},
        "warnings": collect_warnings(snapshot, leader_trials, at_chance),
        "seconds": round(metadata.seconds, 1),
        "seconds_left": metadata.seconds_left if state == "running" else None,
    }
