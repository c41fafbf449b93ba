"""Scores and accuracies, on a scale of 0 to 100."""

import math

import numpy as np

from tuner.fileio import Arrays


def score_epochs(
    predictions: np.ndarray, labels: np.ndarray, metric: str, weights: Arrays | None = None
) -> np.ndarray:
    """Score the validation predictions of each epoch.

    Args:
        predictions: (..., n) predicted class indices.
        labels: (n,) given labels.
        metric: `accuracy` or `balanced_accuracy`. It is used if `weights` is None.
        weights: The arrays of `search.noise.create_score_weights`.

    Returns:
        (...) scores.
    """
    if weights is None:
        credit = (predictions == labels) * compute_sample_weights(labels, metric)
    else:
        credit = weights["weights"][labels, predictions]
        if (classes := weights.get("posterior_class")) is not None:
            is_predicted = predictions[..., None] == classes
            credit = (credit + (is_predicted * weights["posterior_probability"]).sum(-1)) / 2
    scores: np.ndarray = 100 * credit.sum(-1) / len(labels)
    # Equal counts of correct predictions must tie exactly, in any order of summation.
    return scores.round(9)


def select_epoch_index(scores: np.ndarray, keep: str) -> int:
    """Return the index of the `last` or `best` epoch. Ties go to the later epoch."""
    last_index = len(scores) - 1
    return last_index if keep == "last" else last_index - int(np.argmax(scores[::-1]))


def compute_typical_score(scores: np.ndarray, keep: str) -> float:
    """Return the mean of the best quarter of the epochs, which varies less than the best epoch."""
    typical = scores[-1:] if keep == "last" else np.sort(scores)[-math.ceil(len(scores) / 4) :]
    return math.fsum(typical) / len(typical)


def compute_trial_score(scores: np.ndarray, keep: str, score_name: str) -> float:
    """Return what ranks a trial, given its epochs' `scores`, `training.keep` and `search.score`."""
    if score_name == "posterior":
        return compute_typical_score(scores, keep)
    return float(scores[select_epoch_index(scores, keep)])


def read_predictions(arrays: dict[str, np.ndarray], labels: np.ndarray) -> np.ndarray:
    """Return the (epochs, n) validation predictions in the arrays of a result or checkpoint.

    Format 1 stores confusion matrices. They determine the predictions up to a permutation
    within each label, which changes no score.
    """
    if "epoch_predictions" in arrays:
        return arrays["epoch_predictions"]
    predictions = np.empty((len(arrays["confusion"]), len(labels)), np.int32)
    order = np.argsort(labels, kind="stable")
    for row, confusion in zip(predictions, arrays["confusion"], strict=True):
        cells = confusion.nonzero()
        row[order] = np.repeat(cells[1], confusion[cells])
    return predictions


def compute_accuracy(predictions: np.ndarray, labels: np.ndarray, metric: str) -> float:
    """Return the plain or balanced accuracy of (n,) predictions, unrounded."""
    weights = compute_sample_weights(labels, metric)
    return 100 * float(np.average(predictions == labels, weights=weights))


def compute_sample_weights(labels: np.ndarray, metric: str) -> np.ndarray:
    """Return (n,) weights with a mean of 1. Balanced accuracy gives each class the same total."""
    if metric == "accuracy":
        return np.ones(len(labels))
    counts = np.bincount(labels)
    weights: np.ndarray = len(labels) / np.count_nonzero(counts) / counts[labels]
    return weights
