"""A probabilistic model of label errors, fitted to the predictions of several classifiers.

Noisy labels cannot calibrate a classifier: a hard sample and a wrong label look alike. So the
probabilities of the true class are calibrated without labels, from how well the logits separate
into one cluster per class. The disagreement that those probabilities leave unexplained is noise.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

_MAX_BLOCK_ELEMENTS = 2**22
_MAX_FIT_SAMPLE_COUNT = 20_000
_MIN_PROBABILITY = 1e-30
# Real logits have heavier tails than a Gaussian, which limits the evidence per standard deviation.
_MAX_SEPARATION = 3.0
# At 1, the error rate of the hardest samples is three times that of the easiest.
_MAX_HARDNESS_SLOPE = 1.0
_MAX_ERROR_RATE = 0.95
_PRIOR_COUNT = 5.0
_ITERATION_COUNT = 60
_TEMPERATURE_FACTORS = 1.15 ** np.arange(7)
_MAX_SIMILAR_NOISE_GROWTH = 0.7


@dataclass(frozen=True)
class EnsemblePredictions:
    """Each sample's k most probable classes, most probable first."""

    classes: np.ndarray
    """(n, k) class indices."""
    logits: np.ndarray
    """(n, k), on an arbitrary scale."""
    class_count: int

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return type(self)(self.classes[rows], self.logits[rows], self.class_count)


def combine_predictions(
    predictions: Iterable[tuple[np.ndarray, np.ndarray]], class_count: int
) -> EnsemblePredictions:
    """Average the logits of several models, each scaled to unit variance.

    Args:
        predictions: Each model's top classes (n, k) and their probabilities (n, k). A class that
            a model omits takes that model's lowest stored probability.
        class_count: The number of classes.
    """
    voters = []
    for classes, probabilities in predictions:
        logits = np.log(np.nan_to_num(probabilities).clip(_MIN_PROBABILITY), dtype=np.float32)
        logits -= logits.min(axis=1, keepdims=True)
        voters.append((classes, logits / (np.sqrt(logits.var(axis=1).mean()) or 1)))
    top_classes, top_logits = sum_top_classes(voters, class_count)
    return EnsemblePredictions(top_classes, top_logits / len(voters), class_count)


def sum_top_classes(
    voters: Sequence[tuple[np.ndarray, np.ndarray]], class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sum the voters' (classes, values), each (n, k), and return the top k classes and sums."""
    sample_count, top_count = voters[0][0].shape
    top_classes = np.empty((sample_count, top_count), np.int64)
    top_sums = np.empty((sample_count, top_count))
    step = max(_MAX_BLOCK_ELEMENTS // class_count, 1)
    for start in range(0, sample_count, step):
        block = slice(start, start + step)
        total = np.zeros((len(top_classes[block]), class_count))
        for classes, values in voters:
            rows, columns = np.arange(len(total))[:, None], classes[block]
            total[rows, columns] += values[block]
        top_classes[block] = np.argsort(-total, axis=1, kind="stable")[:, :top_count]
        top_sums[block] = np.take_along_axis(total, top_classes[block], 1)
    return top_classes, top_sums


@dataclass(frozen=True)
class LabelErrorModel:
    """P(given label | true class, hardness), and the calibration of the true class's logits."""

    inverse_temperature: float
    tail_odds: float
    """The mean odds of each class outside the top k, relative to the k-th class."""
    class_rates: np.ndarray
    """(K,): the error rate of each true class, at median hardness."""
    hardness_slope: float
    """A class's rate is multiplied by 1 + slope × (hardness − 0.5), for hardness from 0 to 1."""
    confusions: np.ndarray
    """(K, K): P(given label | true class, the label is wrong), indexed [true, given]."""

    def compute_log_odds(self, predictions: EnsemblePredictions, labels: np.ndarray) -> np.ndarray:
        """Return (n,): the log-odds that each of `labels` is wrong."""
        samples = _CalibratedSamples(predictions, labels, self.inverse_temperature, self.tail_odds)
        correct, wrong, wrong_tail = samples.compute_joint(self)
        return np.log((wrong.sum(axis=1) + wrong_tail) / correct)

    def estimate_rate(self, predictions: EnsemblePredictions, labels: np.ndarray) -> float:
        """Return the expected fraction of `labels` that are wrong."""
        return float(np.mean(1 / (1 + np.exp(-self.compute_log_odds(predictions, labels)))))


def fit_label_error_model(predictions: EnsemblePredictions, labels: np.ndarray) -> LabelErrorModel:
    """Fit the model by expectation-maximization, to samples that the models did not train on."""
    rows = np.random.default_rng(0).permutation(len(labels))[:_MAX_FIT_SAMPLE_COUNT]
    predictions, labels = predictions[rows], labels[rows]
    inverse_temperature, tail_logits = _calibrate_without_labels(predictions)
    max_rate = _compute_max_rate(predictions, labels)
    # Unevenly hard classes make the calibration overconfident, which inflates the rate.
    for factor in _TEMPERATURE_FACTORS:
        model = _run_expectation_maximization(
            predictions, labels, inverse_temperature / factor, tail_logits
        )
        if model.estimate_rate(predictions, labels) <= max_rate:
            break
    return model


def _compute_max_rate(predictions: EnsemblePredictions, labels: np.ndarray) -> float:
    """Return the highest error rate that the more confident half of each class supports.

    Uniform noise is as frequent in those samples as in the others. Noise towards similar classes
    may be more frequent in the others.
    """
    classes, class_count = predictions.classes, predictions.class_count
    margins = predictions.logits[:, 0] - predictions.logits[:, 1]
    is_confident = compute_confidence_rank(classes[:, 0], margins) < 0.5
    is_label = (classes == labels[:, None])[is_confident]
    rate, similar_count = 1 - is_label[:, 0].mean(), max(classes.shape[1] // 2, 3)
    uniform_rate = 0.0
    if class_count > similar_count + 1:
        dissimilar_rate = 1 - is_label[:, :similar_count].any(axis=1).mean()
        uniform_rate = dissimilar_rate * (class_count - 1) / (class_count - similar_count)
    standard_error = np.sqrt((rate * (1 - rate) + 1 / len(is_label)) / len(is_label))
    return float(rate + _MAX_SIMILAR_NOISE_GROWTH * max(rate - uniform_rate, 0) + standard_error)


def compute_confidence_rank(vote: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """Return the fraction of the samples with the same vote that have a higher confidence."""
    order = np.lexsort((-confidence, vote))
    sizes = np.bincount(vote)
    ranks = np.empty(len(vote))
    offsets = np.repeat(sizes.cumsum() - sizes, sizes)
    ranks[order] = np.arange(len(vote)) - offsets
    return ranks / sizes[vote]


def _run_expectation_maximization(
    predictions: EnsemblePredictions,
    labels: np.ndarray,
    inverse_temperature: float,
    tail_logits: np.ndarray,
) -> LabelErrorModel:
    class_count = predictions.class_count
    tail_odds = float(np.exp(inverse_temperature * tail_logits).mean()) if len(tail_logits) else 0.0
    calibration = inverse_temperature, tail_odds
    samples = _CalibratedSamples(predictions, labels, *calibration)
    classes, hardness = predictions.classes, samples.hardness
    uniform = (1 - np.eye(class_count)) / (class_count - 1)
    model = LabelErrorModel(*calibration, np.full(class_count, 0.2), 0.0, uniform)
    pairs = (classes * class_count + labels[:, None]).ravel()
    for _ in range(_ITERATION_COUNT):
        correct, wrong, wrong_tail = samples.compute_joint(model)
        total = correct + wrong.sum(axis=1) + wrong_tail
        correct, wrong = correct / total, wrong / total[:, None]
        rate = max(1 - correct.mean(), 1e-4)
        counts = np.bincount(pairs, wrong.ravel(), class_count**2).reshape(uniform.shape)
        error_counts = counts.sum(axis=1) + (wrong_tail / total).sum() / class_count
        sizes = error_counts + np.bincount(labels, correct, class_count)
        confusions = counts + _PRIOR_COUNT * uniform
        slope = -12 * (correct * hardness).mean() / rate
        model = LabelErrorModel(
            *calibration,
            class_rates=(error_counts + _PRIOR_COUNT * rate) / (sizes + _PRIOR_COUNT),
            hardness_slope=float(np.clip(slope, 0, _MAX_HARDNESS_SLOPE)),
            confusions=confusions / confusions.sum(axis=1, keepdims=True),
        )
    return model


class _CalibratedSamples:
    """Labelled samples, with the probability of each true class before the label is seen."""

    def __init__(
        self,
        predictions: EnsemblePredictions,
        labels: np.ndarray,
        inverse_temperature: float,
        relative_tail_odds: float,
    ) -> None:
        self._classes, self._labels, logits = predictions.classes, labels, predictions.logits
        tail_count = predictions.class_count - logits.shape[1]
        odds = np.exp(inverse_temperature * (logits - logits[:, :1])).clip(_MIN_PROBABILITY)
        tail_odds = odds[:, -1] * relative_tail_odds
        total = odds.sum(axis=1) + tail_count * tail_odds
        self._probabilities = odds / total[:, None]
        is_label = self._classes == labels[:, None]
        is_in_tail = ~is_label.any(axis=1)
        self._label_probabilities = ((odds * is_label).sum(axis=1) + is_in_tail * tail_odds) / total
        self._tail_probabilities = (tail_count - is_in_tail) * tail_odds / total
        negative_margins = logits[:, 1] - logits[:, 0]
        ranks = np.argsort(np.argsort(negative_margins, kind="stable"))
        self.hardness = (ranks + 0.5) / len(labels) - 0.5

    def compute_joint(self, model: LabelErrorModel) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the joint probability of the given label and each possible true class.

        Returns:
            For the true class being the label (n,), each other top class (n, k), and any other
            class (n,).
        """
        factors = 1 + model.hardness_slope * self.hardness
        label_rates = np.minimum(model.class_rates[self._labels] * factors, _MAX_ERROR_RATE)
        rates = model.class_rates[self._classes] * factors[:, None]
        rates = np.minimum(rates, _MAX_ERROR_RATE)
        label_column = self._labels[:, None]
        confusions = model.confusions[self._classes, label_column]
        tail_rates = model.class_rates.mean() * factors / (len(model.class_rates) - 1)
        return (
            self._label_probabilities * (1 - label_rates),
            self._probabilities * rates * confusions,
            self._tail_probabilities * tail_rates,
        )


def _calibrate_without_labels(predictions: EnsemblePredictions) -> tuple[float, np.ndarray]:
    """Return the inverse temperature, and the logits outside the top k relative to the k-th.

    The logits are modelled as Gaussian with one variance, and a higher mean for the true class.
    The posterior of the true class is then a softmax with inverse temperature mean / variance.
    """
    from scipy.special import ndtri, softmax

    class_count, top_count = predictions.class_count, predictions.logits.shape[1]
    logits = predictions.logits[: max(_MAX_BLOCK_ELEMENTS // class_count, 1)]
    tail = np.zeros(0)
    if class_count > top_count:
        # The missing logits are extrapolated along the expected order statistics of a Gaussian.
        quantiles = -ndtri((np.arange(class_count - 1) + 0.5) / (class_count - 1))
        scale = np.polyfit(quantiles[: top_count - 1], logits[:, 1:].mean(axis=0), 1)[0]
        tail = scale * (quantiles[top_count - 1 :] - quantiles[top_count - 2])
        logits = np.hstack([logits, logits[:, -1:] + tail])
    logits = logits - logits.mean(axis=1, keepdims=True)
    total_variance = (logits**2).sum(axis=1).mean() / (class_count - 1)
    if total_variance < 1e-12:
        return 0.0, tail
    true_logits = logits[:, 0]
    for _ in range(10):
        mean = true_logits.mean() * class_count / (class_count - 1)
        std = np.sqrt(max(total_variance - mean**2 / class_count, 1e-3 * total_variance))
        true_logits = (softmax(logits * mean / std**2, axis=1) * logits).sum(axis=1)
    return float(min(mean / std, _MAX_SEPARATION) / std), tail
