"""Detection of likely label errors from the predictions of a study's confirm trials."""

import logging
from dataclasses import dataclass

import numpy as np

from tuner.analysis.results import select_best_trials, select_winning_family
from tuner.analysis.warnings import AT_CHANCE_MESSAGE, are_trials_at_chance
from tuner.data.dataset import SPLITS, Dataset
from tuner.errors import InputError, StudyError
from tuner.search.label_errors import (
    EnsemblePredictions,
    combine_predictions,
    fit_label_error_model,
)
from tuner.store.records import StudySnapshot
from tuner.trial import BASELINE_FAMILY

log = logging.getLogger(__name__)

# More models would add only memory to the ensemble.
_MAX_MODEL_COUNT = 32


@dataclass(frozen=True)
class LabelIssue:
    """A sample, its given label and the label that the models suggest."""

    row: int
    """The sample's index in the dataset."""
    file: str
    given: str
    suggested: str
    """The most probable class other than `given`."""
    score: float
    """From 0 to 1: the estimated probability that `given` is wrong."""
    split: str
    """train, validation or test."""


def find_label_issues(snapshot: StudySnapshot, everything: bool = False) -> list[LabelIssue]:
    """Return the samples of the splits with noisy labels, in descending order of score.

    Args:
        snapshot: The study.
        everything: Whether to include the samples whose score is at most 0.5.

    Returns:
        The samples, or [] with a logged warning if the models are no better than chance.

    Raises:
        InputError: If the study tunes a trainable.
        StudyError: If no confirm trial has completed, or a result file is unreadable.
    """
    if snapshot.study.trainable:
        raise InputError(f"{snapshot.metadata.name} tunes a trainable, so it has no labels to list")
    if not (keys := _select_ensemble(snapshot)):
        raise StudyError(f"{snapshot.metadata.name} has no confirm trial yet; finish its run first")
    winner_trials = select_best_trials(snapshot, select_winning_family(snapshot) or BASELINE_FAMILY)
    if are_trials_at_chance(snapshot, winner_trials):
        log.warning("%s", AT_CHANCE_MESSAGE)
        return []

    dataset = Dataset.load(snapshot.directory.dataset)
    label_quality = {"validation": dataset.validation_labels, "test": dataset.test_labels}
    names = [name for name in SPLITS if label_quality.get(name) != "clean"]
    splits = [dataset.get_split(name) for name in names]
    labels = np.concatenate([split.labels for split in splits])
    indices = np.concatenate([split.indices for split in splits])
    split_names = np.repeat(names, [len(split.labels) for split in splits])
    predictions = combine_predictions(
        (snapshot.directory.read_top_classes(key, names) for key in keys), len(dataset.classes)
    )
    log_odds, own_log_odds = score_labels(predictions, labels, split_names == "train")
    is_top_class = predictions.classes[:, 0] == labels
    suggestions = predictions.classes[np.arange(len(labels)), is_top_class.astype(int)]
    scores = (1 / (1 + np.exp(-log_odds))).round(7)
    return [
        LabelIssue(
            row=int(indices[i]),
            file=dataset.names[indices[i]],
            given=dataset.classes[labels[i]],
            suggested=dataset.classes[suggestions[i]],
            score=float(scores[i]),
            split=str(split_names[i]),
        )
        for i in np.lexsort((indices, -own_log_odds, -log_odds))
        if everything or scores[i] > 0.5
    ]


def score_labels(
    predictions: EnsemblePredictions, labels: np.ndarray, is_train: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-odds that each label is wrong, with and without a memorization correction.

    Models partly memorize their training labels, which lowers those samples' log-odds. The splits
    have the same label noise, so a training sample is raised to the held-out log-odds at its own
    quantile. If no held-out sample is given, the model is fitted to the training samples.
    """
    is_reference = is_train if is_train.all() else ~is_train
    model = fit_label_error_model(predictions[is_reference], labels[is_reference])
    log_odds = np.empty(len(labels))
    for rows in (is_train, ~is_train):
        log_odds[rows] = model.compute_log_odds(predictions[rows], labels[rows])
    train_log_odds, corrected = log_odds[is_train], log_odds.copy()
    quantiles = np.searchsorted(np.sort(train_log_odds), train_log_odds) / len(train_log_odds)
    reference = np.sort(log_odds[is_reference])
    matched = np.interp(quantiles, (np.arange(len(reference)) + 0.5) / len(reference), reference)
    corrected[is_train] = np.maximum(train_log_odds, matched)
    return corrected, log_odds


def _select_ensemble(snapshot: StudySnapshot) -> list[str]:
    """Return the task keys of the better half of the complete confirm trials, by score."""
    scores = {
        trial.key: trial.result.score or 0.0
        for trial in snapshot.trials
        if trial.result and (trial.stage, trial.state) == ("confirm", "complete")
    }
    ranked = sorted(scores, key=lambda key: -scores[key])
    return ranked[: min((len(ranked) + 1) // 2, _MAX_MODEL_COUNT)]
