"""Statistical decisions: the chance test, the winner, its gain and its equivalent settings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tuner.metrics import compute_sample_weights
from tuner.search.surface import (
    Surface,
    build_neighbor_graph,
    estimate_score_std,
    get_score,
    rank_points,
    resolve_score_std,
)
from tuner.trial import Point

# The kept epoch and the winner are selected on the validation split, which inflates its z-score.
_VALIDATION_Z_SCORE = 3.5
_TEST_Z_SCORE = 2.0
# A model fitted to random labels errs on whole clusters, so a small test excess is no evidence.
_TEST_KAPPA = 0.2


def measure_agreement(
    predictions: np.ndarray, labels: np.ndarray, metric: str
) -> tuple[float, float]:
    """The z-score and Cohen's kappa of `predictions` (seeds, n) against `labels` (n,).

    The null model predicts each class as often as that seed does, independently of the image,
    so a majority-class predictor scores 0 at any class imbalance. Samples are weighted as in
    `metric`. Seeds share their samples, so the standard error is that of a single seed.
    """
    weights = compute_sample_weights(labels, metric) / len(labels)
    counts = [np.bincount(row, minlength=labels.max() + 1)[labels] for row in predictions]
    null_probability = np.array(counts) / len(labels)
    expected = float((null_probability @ weights).mean())
    excess = float(((predictions == labels) @ weights).mean()) - expected
    variance = float(((null_probability * (1 - null_probability)) @ weights**2).mean())
    return (excess / variance**0.5, excess / (1 - expected)) if variance else (0.0, 0.0)


def exceeds_chance(predictions: np.ndarray, labels: np.ndarray, metric: str, split: str) -> bool:
    """Return whether `predictions` (seeds, n) beat chance on `split`, "validation" or "test"."""
    z_score, kappa = measure_agreement(predictions, labels, metric)
    if split == "validation":
        return z_score > _VALIDATION_Z_SCORE
    return z_score > _TEST_Z_SCORE and kappa >= _TEST_KAPPA


type Finalists[K] = Mapping[K, Mapping[int, float | None]]
"""Each finalist's scores by seed. None means that the trial diverged."""


def rank_finalists[K](finalists: Finalists[K]) -> dict[K, float]:
    """Return each finalist's mean score on the seeds that all of them ran, best first.

    Ties are ordered by key. One diverged seed disqualifies a finalist. If no seed is common to
    all, each mean is over that finalist's seeds.
    """
    eligible = {
        key: scores for key, scores in finalists.items() if scores and None not in scores.values()
    }
    shared = set.intersection(*map(set, eligible.values())) if eligible else set()
    means = {
        key: math.fsum(scores[seed] or 0.0 for seed in shared or scores) / len(shared or scores)
        for key, scores in eligible.items()
    }
    return dict(sorted(means.items(), key=lambda item: (-round(item[1], 9), item[0])))


def select_best[K](finalists: Finalists[K]) -> K | None:
    """Return the finalist with the best mean score, or None if all are disqualified.

    Finalists are ranked on their common seeds. If the first ran extra seeds, the finalists that
    ran extra seeds are ranked again with those included.
    """
    ranked = list(rank_finalists(finalists))
    if not ranked:
        return None
    min_seed_count = min(len(finalists[key]) for key in ranked)
    if len(finalists[ranked[0]]) == min_seed_count:
        return ranked[0]
    return select_best(
        {key: finalists[key] for key in ranked if len(finalists[key]) > min_seed_count}
    )


Verdict = Literal["better", "no_clear_gain", "worse"]

_NORMAL_QUANTILE = 1.959964


@dataclass(frozen=True)
class PairedGain:
    """A gain in percentage points, with its 95% interval. One seed gives only the mean."""

    mean: float
    low: float | None
    high: float | None
    verdict: Verdict | None


def compute_paired_gain(
    first: np.ndarray,
    second: np.ndarray,
    sample_weights: np.ndarray | None = None,
    paired_count: int | None = None,
) -> PairedGain:
    """Return the mean accuracy of `first` minus that of `second`, with a 95% interval.

    Seeds and samples are crossed random effects. Each variance component uses a separate quantile,
    because Satterthwaite's pooled quantile is too narrow at three seeds.

    Args:
        first: A boolean array (seeds, samples) of whether each prediction is correct.
        second: The same for the setting to compare with. Its number of seeds may differ.
        sample_weights: The weight of each sample. The default is uniform.
        paired_count: The number of leading rows that have the same seeds in both arrays. The
            default is the length of the shorter array.
    """
    from scipy.special import stdtrit

    first, second = 100 * np.asarray(first, dtype=float), 100 * np.asarray(second, dtype=float)
    paired_count = paired_count or min(len(first), len(second))
    weights = np.ones(first.shape[1]) if sample_weights is None else np.asarray(sample_weights)
    weights = weights / weights.sum()
    sample_gains = first.mean(axis=0) - second.mean(axis=0)
    mean = float(sample_gains @ weights)
    if paired_count < 2:
        return PairedGain(mean, None, None, None)
    first_scores, second_scores = first @ weights, second @ weights
    # The variance over seeds already includes the seed-by-sample interaction.
    interaction_variance = weights**2 @ estimate_seed_variance(
        first - first_scores[:, None], second - second_scores[:, None], paired_count
    )
    sample_variance = max(weights**2 @ (sample_gains - mean) ** 2 - interaction_variance, 0.0)
    seed_variance = estimate_seed_variance(first_scores, second_scores, paired_count)
    seed_margin = stdtrit(paired_count - 1, 0.975) * math.sqrt(seed_variance)
    # The variance of one extra sample keeps the interval valid on a very small test set.
    sample_margin = _NORMAL_QUANTILE * math.sqrt(sample_variance + (100 * weights.max()) ** 2)
    half_width = math.hypot(seed_margin, sample_margin)
    low, high = max(mean - half_width, -100.0), min(mean + half_width, 100.0)
    verdict: Verdict = "better" if low > 0 else "worse" if high < 0 else "no_clear_gain"
    return PairedGain(mean, low, high, verdict)


def estimate_detectable_gain(test_size: int) -> float:
    """Return the gain in percentage points that a 95% interval detects with 80% probability.

    It assumes two models of which exactly one is correct on 10% of `test_size` test samples.
    """
    return (_NORMAL_QUANTILE + 0.8416) * estimate_score_std(test_size)


def estimate_seed_variance(first: np.ndarray, second: np.ndarray, paired_count: int) -> np.ndarray:
    """The variance of `first.mean(0) - second.mean(0)`, with `paired_count` leading rows paired."""
    overlap = paired_count / (len(first) * len(second))
    variance = overlap * (first[:paired_count] - second[:paired_count]).var(axis=0, ddof=1)
    for scores in (first, second):
        variance = variance + (1 / len(scores) - overlap) * scores.var(axis=0, ddof=1)
    return np.asarray(variance)


def exclude_setting(
    ranges: dict[str, tuple[float, float]],
    best: Mapping[str, float],
    excluded: Mapping[str, float],
    evaluated: Sequence[Mapping[str, float]],
) -> dict[str, tuple[float, float]]:
    """Shrink one of `ranges` so that the box holds `best` but not `excluded`.

    The new endpoint is in `evaluated`, on the axis that keeps the most of `evaluated` in the box.
    """

    def contains_setting(box: dict[str, tuple[float, float]], setting: Mapping[str, float]) -> bool:
        return all(
            box[name][0] <= value <= box[name][1] if name in box else value == best.get(name)
            for name, value in setting.items()
        )

    if not contains_setting(ranges, excluded):
        return ranges
    inside = [best, *(setting for setting in evaluated if contains_setting(ranges, setting))]
    boxes = []
    for name, limit in excluded.items():
        if name in ranges and limit != best[name]:
            values = [s[name] for s in inside if (s[name] - limit) * (best[name] - limit) > 0]
            boxes.append(ranges | {name: (min(values), max(values))})
    return max(boxes, key=lambda box: sum(contains_setting(box, s) for s in inside), default=ranges)


def find_equivalent_ranges(
    scores: Surface, best: Point, score_std: float | None
) -> dict[str, tuple[float, float]]:
    """Return each axis's range over the connected points within 2 × `score_std` of `best`.

    If `best` has no score, the highest score is used in its place.
    """
    # Ranges are defined for numbers only, so other parameters keep their values in `best`.
    fixed = {(name, value) for name, value in best if isinstance(value, str | bool)}
    names = [name for name, _ in best]
    scores = {p: s for p, s in scores.items() if fixed <= set(p) and list(dict(p)) == names}
    region = {best}
    if ranked := rank_points(scores):
        level = get_score(scores, best if best in ranked else ranked[0])
        score_std, _ = resolve_score_std(score_std, [get_score(scores, point) for point in ranked])
        threshold = level - 2 * score_std
        equivalent = {point for point in ranked if get_score(scores, point) >= threshold}
        graph = build_neighbor_graph(tuple(sorted({*scores, best})))
        frontier = region
        while (
            frontier := {other for point in frontier for other in graph[point] & equivalent}
            - region
        ):
            region = region | frontier
    values = {
        name: [dict(point)[name] for point in region] for name in names if name not in dict(fixed)
    }
    return {name: (min(column), max(column)) for name, column in values.items()}
