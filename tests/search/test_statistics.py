import numpy as np
import pytest

from benchmarks.coverage import simulate_studies
from tuner.search.statistics import compute_paired_gain, find_equivalent_ranges, select_best
from tuner.search.surface import estimate_score_std


def build_correct_mask(*priors, sample_count=2000):
    return np.arange(sample_count) < sample_count * np.array(priors)[:, None]


def test_paired_gain_verdict_follows_interval():
    high, low = build_correct_mask(0.9, 0.91, 0.9), build_correct_mask(0.8, 0.8, 0.81)
    ahead, behind = compute_paired_gain(high, low), compute_paired_gain(low, high)
    assert (ahead.verdict, behind.verdict) == ("better", "worse")
    assert ahead.mean == pytest.approx(10)
    assert (ahead.low, ahead.high) == pytest.approx((-behind.high, -behind.low))


def test_paired_gain_is_unclear_with_high_seed_variance():
    assert (
        compute_paired_gain(
            build_correct_mask(0.9, 0.8, 0.86), build_correct_mask(0.8, 0.81, 0.8)
        ).verdict
        == "no_clear_gain"
    )


def test_paired_gain_is_unclear_with_few_samples():
    assert (
        compute_paired_gain(
            build_correct_mask(1, 1, 1, sample_count=20),
            build_correct_mask(0.9, 0.9, 0.9, sample_count=20),
        ).low
        < 0
    )


def test_paired_gain_has_interval_for_identical_predictions():
    same = compute_paired_gain(build_correct_mask(0.9, 0.9), build_correct_mask(0.9, 0.9))
    assert same.low < same.mean == 0 < same.high


def test_paired_gain_has_no_interval_for_one_seed():
    result = compute_paired_gain(build_correct_mask(0.9), build_correct_mask(0.4))
    assert result.mean == pytest.approx(50)
    assert (result.low, result.high, result.verdict) == (None, None, None)


def test_paired_gain_mean_with_unequal_seed_counts():
    result = compute_paired_gain(
        build_correct_mask(0.9, 0.9, 0.9), build_correct_mask(0.8, 0.8, 0.8, 0.7, 0.7)
    )
    assert result.mean == pytest.approx(90 - 76)


def test_paired_gain_coverage_with_unequal_seed_counts():
    random, covered_count = np.random.default_rng(0), 0
    for _ in range(1000):
        accuracy = 0.7 + random.normal(0, 0.03, (5, 1)) + random.normal(0, 0.02, (2, 5, 1))
        first, second = random.random((2, 5, 300)) < accuracy
        result = compute_paired_gain(first[:3], second)
        covered_count += result.low <= 0 <= result.high
    assert covered_count >= 940


def test_paired_gain_with_sample_weights():
    weights = np.where(np.arange(2000) < 1800, 1, 9)
    assert compute_paired_gain(
        build_correct_mask(1, 1), build_correct_mask(0.9, 0.9), weights
    ).mean == pytest.approx(50)


@pytest.mark.parametrize(
    ("seed_count", "sample_count", "noise_std"), [(3, 360, 1), (3, 500, 4), (5, 360, 0)]
)
def test_paired_gain_coverage_in_simulation(seed_count, sample_count, noise_std):
    result = simulate_studies(0, seed_count, sample_count, noise_std, study_count=1000)
    assert result.coverage >= 93
    assert result.better_rate <= 5


def build_surface(*scores):
    return {(("x", x),): score for x, score in enumerate(scores)}


def test_equivalent_ranges_widen_with_score_std():
    scores = build_surface(50, 58, 59.5, 60, 59.8, 57, None)
    assert find_equivalent_ranges(scores, (("x", 3),), estimate_score_std(10000)) == {"x": (2, 4)}
    assert find_equivalent_ranges(scores, (("x", 3),), estimate_score_std(300)) == {"x": (1, 5)}


def test_equivalent_ranges_are_connected():
    assert find_equivalent_ranges(
        build_surface(60, 60, 40, 60), (("x", 0),), estimate_score_std(1000)
    ) == {"x": (0, 1)}


def test_equivalent_ranges_contain_unscored_winner():
    assert find_equivalent_ranges(
        build_surface(40, 60, 60, 40), (("x", 0.5),), estimate_score_std(1000)
    ) == {"x": (0.5, 2)}
    assert find_equivalent_ranges({}, (("x", 2),), estimate_score_std(1000)) == {"x": (2, 2)}
    assert find_equivalent_ranges({(): 50}, (), estimate_score_std(1000)) == {}


def index_by_seed(*scores):
    return dict(enumerate(scores, start=1))


def test_select_best_breaks_ties_by_key():
    assert select_best({"a": index_by_seed(70, 50), "b": index_by_seed(61, 61)}) == "b"
    assert select_best({"b": index_by_seed(0.1 + 0.2, 0.0), "a": index_by_seed(0.3, 0.0)}) == "a"


def test_select_best_disqualifies_diverged_finalist():
    assert select_best({"a": index_by_seed(99, None, 99), "b": index_by_seed(10, 10, 10)}) == "b"
    assert select_best({"a": index_by_seed(99, None), "b": {}}) is None
    assert select_best({}) is None


def test_select_best_uses_extra_seeds():
    finalists = {
        "a": index_by_seed(60, 60, 40),
        "b": index_by_seed(59, 59, 45),
        "dropped": index_by_seed(57, 57),
    }
    assert select_best(finalists) == "b"


def test_select_best_ignores_extra_seeds_of_lower_ranks():
    assert select_best({"ce": index_by_seed(50, 50, 99), "a": index_by_seed(55, 55)}) == "a"


def test_select_best_when_leader_diverges_on_extra_seed():
    assert (
        select_best(
            {
                "a": index_by_seed(60, 60, None),
                "b": index_by_seed(55, 55),
                "ce": index_by_seed(50, 50, 70),
            }
        )
        == "b"
    )
