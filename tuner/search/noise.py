"""The label noise matrix, estimated from validation predictions, and the corrected score."""

from dataclasses import dataclass

import numpy as np

from tuner.fileio import Arrays
from tuner.search.label_errors import (
    combine_predictions,
    compute_confidence_rank,
    fit_label_error_model,
    sum_top_classes,
)
from tuner.spec.schema import Search

_MIN_VOTE = 1e-6
_RIDGE = 0.01
_CONFIDENT_FRACTIONS = (0.25, 0.4, 0.6, 0.8)
_MIN_CONFIDENT_COUNT = 400


@dataclass(frozen=True)
class NoiseEstimate:
    """The estimated label noise of the validation split."""

    matrix: np.ndarray
    """(K, K): T[true, given], whose rows sum to 1."""
    rate: float
    """The expected fraction of wrong labels. It does not affect `matrix` or `weights`."""
    low: float
    high: float
    """The rate's range, which allows for sampling and for a miscalibrated ensemble."""
    weights: np.ndarray
    """(K, K): W[given, prediction], each pair's contribution to the corrected score."""
    counts: np.ndarray
    """(K, K): measured [voted class, given label] counts of the confident images, unsmoothed."""
    posterior_class: np.ndarray
    """(n, k): the classes with the most votes."""
    posterior_probability: np.ndarray
    """(n, k): the probability that each is the true class, given the votes and the label."""


def estimate_noise(
    labels: np.ndarray, top_class: np.ndarray, top_probability: np.ndarray, class_count: int
) -> NoiseEstimate:
    """Estimate the noise from the validation predictions of the better half of the trials.

    Args:
        labels: The given labels (n,).
        top_class: Each trial's k most probable classes (trials, n, k).
        top_probability: Their probabilities (trials, n, k).
        class_count: The number of classes.
    """
    labels = np.asarray(labels, dtype=np.int64)
    predictions = np.take_along_axis(top_class, top_probability.argmax(axis=2)[..., None], 2)
    error_rates = (predictions[..., 0] != labels).mean(axis=1)
    voters = np.flatnonzero(error_rates <= np.median(error_rates))
    voter_predictions = [(top_class[t], np.nan_to_num(top_probability[t])) for t in voters]
    classes, votes = sum_top_classes(voter_predictions, class_count)
    vote, confidence = classes[:, 0], votes[:, 0]
    ranks, disagrees = compute_confidence_rank(vote, confidence), vote != labels
    fraction = _select_confident_fraction(ranks, disagrees)
    is_confident = ranks < fraction
    counts = np.zeros((class_count, class_count))
    np.add.at(counts, (vote[is_confident], labels[is_confident]), 1)
    matrix = _regularize_transition_matrix(counts)
    weights = _rescale_weights(_invert_with_ridge(matrix), matrix)

    ensemble = combine_predictions(voter_predictions, class_count)
    rate = fit_label_error_model(ensemble, labels).estimate_rate(ensemble, labels)
    # The disagreement above `rate` was attributed to the models, and that split is uncertain.
    model_error = max(float(disagrees.mean()) - rate, 0)
    low = rate - model_error / 2 - _compute_margin(rate, len(labels))
    high = rate + model_error + _compute_margin(min(rate + model_error, 1), len(labels))
    joint = (votes + _MIN_VOTE) * matrix[classes, labels[:, None]]
    posterior = classes, joint / joint.sum(axis=1, keepdims=True)
    return NoiseEstimate(matrix, rate, max(low, 0.0), min(high, 1.0), weights, counts, *posterior)


def create_score_weights(estimate: NoiseEstimate, labels: np.ndarray, search: Search) -> Arrays:
    """Return the arrays with which `metrics.score_epochs` computes `search.score`."""
    if search.metric == "balanced_accuracy":
        # The votes of models that were trained on balanced batches are not class probabilities.
        return {"weights": compute_balanced_weights(estimate.matrix, labels)}
    posterior_names = ("posterior_class", "posterior_probability") * (search.score == "posterior")
    return {name: getattr(estimate, name) for name in ("weights", *posterior_names)}


def compute_balanced_weights(matrix: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return W[given, prediction], whose mean ranks models as clean balanced accuracy does."""
    present = np.bincount(labels, minlength=len(matrix)) > 0
    inverse = _invert_with_ridge(matrix)
    class_weights = (
        present / np.where(present, _estimate_class_priors(labels, inverse), 1) / present.sum()
    )
    return _rescale_weights(inverse * class_weights, matrix)


def _estimate_class_priors(labels: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """Return the true class frequencies, bounded below so that rare classes stay positive."""
    given = np.bincount(labels, minlength=len(inverse)) / len(labels)
    return np.maximum(given @ inverse, given / 4)


def _compute_margin(fraction: float, count: int) -> float:
    """Return two standard errors of `fraction` over `count` samples. The result is positive."""
    return 2 * float(np.sqrt((fraction * (1 - fraction) + 1 / count) / count))


def _select_confident_fraction(ranks: np.ndarray, disagrees: np.ndarray) -> float:
    """Return the fraction of each class to treat as confident.

    It grows while there are too few samples and the disagreement rate does not rise significantly.
    """
    accepted = [_CONFIDENT_FRACTIONS[0]]
    for fraction in _CONFIDENT_FRACTIONS[1:]:
        wider = disagrees[ranks < fraction]
        for earlier in accepted:
            narrower = disagrees[ranks < earlier]
            standard_error = np.sqrt(wider.var() * (1 / len(narrower) - 1 / len(wider)))
            if (
                len(narrower) >= _MIN_CONFIDENT_COUNT
                or wider.mean() - narrower.mean() > 2 * standard_error
            ):
                return accepted[-1]
        accepted.append(fraction)
    return accepted[-1]


def _regularize_transition_matrix(counts: np.ndarray) -> np.ndarray:
    """Return symmetric noise, plus the confusions that are significantly more frequent."""
    from scipy.special import bdtrc

    class_count = len(counts)
    totals = counts.sum(axis=1, keepdims=True)
    off_diagonal = ~np.eye(class_count, dtype=bool)
    significant = np.zeros_like(off_diagonal)
    for _ in range(4):
        symmetric = off_diagonal & ~significant
        background = (counts[symmetric].sum() + 0.5) / ((totals * symmetric).sum() + class_count)
        p_values = bdtrc(counts - 1, totals.astype(int), background)
        significant = off_diagonal & (p_values < 0.1 / class_count**2)
    matrix = (
        np.where(significant, (counts + 2 * background) / (totals + 2), background) * off_diagonal
    )
    # The diagonal entry stays the largest of its row, so that the matrix is invertible.
    matrix /= np.maximum((matrix.sum(axis=1) + 1.2 * matrix.max(axis=1))[:, None], 1)
    return matrix + np.diag(1 - matrix.sum(axis=1))


def _invert_with_ridge(matrix: np.ndarray) -> np.ndarray:
    identity = np.eye(len(matrix))
    return np.linalg.solve(matrix.T @ matrix + _RIDGE * identity, matrix.T + _RIDGE * identity)


def _rescale_weights(weights: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Scale `weights` so that a changed prediction changes the score and accuracy equally."""

    def compute_sensitivity(w: np.ndarray) -> float:
        # The mean of (w[given, true] − w[given, other])² over the true, given and other classes.
        squared_changes = w.T**2 - 2 * w.T * w.mean(axis=1) + (w**2).mean(axis=1)
        return float(np.sqrt((matrix * squared_changes).sum()))

    scaled = weights * compute_sensitivity(np.eye(len(matrix))) / compute_sensitivity(weights)
    # A row offset changes all scores equally. This one yields accuracy under symmetric noise.
    return scaled + (1 - scaled.sum(axis=1, keepdims=True)) / len(matrix)
