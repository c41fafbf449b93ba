"""Conditions that limit a result, reported as the export's `{code, message}` entries."""

from statistics import median

import numpy as np

from tuner.data.dataset import Dataset
from tuner.fileio import CorruptFileError, read_archive
from tuner.search.statistics import exceeds_chance
from tuner.search.surface import estimate_score_std
from tuner.store import audit
from tuner.store.records import StudySnapshot
from tuner.trial import TrialRecord

MIN_VALIDATION_SIZE = 100
_MAX_VOTER_COUNT = 64
AT_CHANCE_MESSAGE = (
    "The models are no better than chance, so there is no recommendation, noise rate or list of "
    "suspect labels. Check that the labels match the images; then try more data, more "
    "training.epochs, another training.lr or a pretrained model."
)
_NOISE_UNKNOWN_MESSAGE = (
    "The search trials that estimate the label noise are no better than chance on the validation "
    "set, so there is no noise rate. Use more validation data or more training.epochs."
)


def read_result_array(snapshot: StudySnapshot, trial: TrialRecord, name: str) -> np.ndarray:
    """Return the array `name` of the result file of `trial`, or raise CorruptFileError."""
    return read_archive(snapshot.directory.get_result_path(trial.key), [name])[0][name]


def are_trials_at_chance(snapshot: StudySnapshot, trials: list[TrialRecord]) -> bool:
    """Return whether `trials`, taken together, fail to beat chance on every held-out split.

    Raises:
        CorruptFileError: If a file of a confirm trial is unreadable. Search trials with unreadable
            files count as above chance, so a running study can be reported from the database alone.
    """
    if not trials or snapshot.study.trainable:
        return False
    is_confirmed = trials[0].stage == "confirm"
    metric = snapshot.metadata.spec["search"]["metric"]
    try:
        dataset = Dataset.load(snapshot.directory.dataset)
        for split in ("validation", "test") if is_confirmed else ("validation",):
            top_class = [read_result_array(snapshot, t, f"{split}_top_class")[:, 0] for t in trials]
            if exceeds_chance(np.array(top_class), dataset.get_split(split).labels, metric, split):
                return False
    except CorruptFileError:
        if is_confirmed:
            raise
        return False
    return True


def _select_noise_voters(snapshot: StudySnapshot) -> list[TrialRecord]:
    """Return the more accurate half of the broad-stage trials, which estimates the label noise."""
    scored = [
        (trial, trial.result.validation)
        for trial in snapshot.trials
        if trial.stage == "broad" and trial.result and trial.result.validation is not None
    ]
    scored = sorted(scored, key=lambda pair: -pair[1])[:_MAX_VOTER_COUNT]
    threshold = median(accuracy for _, accuracy in scored) if scored else 0
    return [trial for trial, accuracy in scored if accuracy >= threshold]


def collect_warnings(
    snapshot: StudySnapshot, winner_trials: list[TrialRecord], at_chance: bool
) -> list[dict[str, str]]:
    """Return every warning of a study.

    Args:
        snapshot: The study.
        winner_trials: The trials of its leading setting, if it has one.
        at_chance: The value of `are_trials_at_chance` for `winner_trials`.
    """
    warnings = []
    if at_chance:
        warnings.append(("at_chance", AT_CHANCE_MESSAGE))
    elif snapshot.metadata.noise and are_trials_at_chance(snapshot, _select_noise_voters(snapshot)):
        warnings.append(("noise_unknown", _NOISE_UNKNOWN_MESSAGE))
    if 0 < (size := snapshot.scored_count) < MIN_VALIDATION_SIZE:
        message = (
            f"The validation set has only {size} images, so settings within "
            f"{2 * estimate_score_std(size):.0f} points of each other cannot be ranked reliably."
        )
        warnings.append(("small_validation", message))
    if winner_trials and (winner := winner_trials[0]).stage == "confirm" and not at_chance:
        for axis in snapshot.metadata.families[winner.family].axes:
            if (
                axis.searched
                and axis.bounds
                and (value := winner.params.get(axis.name)) in axis.bounds
            ):
                side = "lower" if value == axis.bounds[0] else "upper"
                message = (
                    f"The winner's {axis.name} = {value:g} is on its {side} bound, and the optimum "
                    "may lie beyond it. Widen its bounds, if the parameter allows."
                )
                warnings.append(("on_bound", message))
    return audit.list_warnings(snapshot) + [
        {"code": code, "message": message} for code, message in warnings
    ]
