import numpy as np
import pytest

import tuner
from tests.format1 import copy_fixture
from tests.report.studies import list_codes, set_results
from tests.studies import TINY, run_in_process
from tuner.analysis import results
from tuner.search.statistics import exceeds_chance, exclude_setting


def test_as_good_excludes_cross_entropy_only_for_a_significant_gain(snapshot):
    better = results.summarize_study(set_results(snapshot, 2, [0.9] * 3, [0.6] * 3))
    assert (better.gain.verdict, better.best.as_good) == ("better", {"alpha": (2, 4)})
    unclear = results.summarize_study(set_results(snapshot, 2, [0.9] * 3, [0.9] * 3))
    assert unclear.best.as_good == {"alpha": (0.9, 4)}


def test_exclude_setting_shrinks_one_axis():
    tried = [{"x": x, "y": y} for x in (-2, -1, 0) for y in (-1, 0)]
    box, best = {"x": (-2, 0), "y": (-1, 0)}, {"x": -2, "y": -1}
    assert exclude_setting(box, best, {"x": 0, "y": 0}, tried) == {"x": (-2, -1), "y": (-1, 0)}
    assert exclude_setting(box, best, {"x": 1, "y": 0}, tried) == box


def test_gain_matches_accuracy_columns_when_seed_counts_differ(snapshot):
    result = results.summarize_study(set_results(snapshot, 2, [0.9] * 3, [0.8, 0.8, 0.8, 0.5, 0.5]))
    assert (result.best.test.n, result.baseline.test.n) == (3, 5)
    assert result.gain.mean == pytest.approx(result.best.test.mean - result.baseline.test.mean)


def test_small_validation_set_is_reported(snapshot):
    snapshot.metadata.data.sizes["validation"] = 30
    assert "small_validation" in list_codes(results.summarize_study(snapshot))


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy"])
@pytest.mark.parametrize("split", ["validation", "test"])
def test_exceeds_chance_allows_for_class_imbalance(metric, split):
    given = (np.arange(400) < 20).astype(int)
    assert not exceeds_chance(np.zeros((3, 400), int), given, metric, split)
    # As accurate as the majority predictor, but it finds the whole minority class.
    assert exceeds_chance((np.arange(400) < 40).astype(int)[None], given, metric, split)


def test_noise_rate_is_withheld_when_its_voters_are_at_chance(tmp_path):
    result = tuner.result("finished", home=copy_fixture(tmp_path))
    assert not result.at_chance and "noise_unknown" in list_codes(result)
    assert result.noise["estimate"] is None


def test_noise_rate_is_reported_when_its_voters_beat_chance(snapshot):
    assert (
        results.summarize_study(snapshot).noise["estimate"]["rate"] == snapshot.metadata.noise.rate
    )


def test_untuned_baseline_equals_baseline_when_no_setting_is_tuned(snapshot):
    result = results.summarize_study(set_results(snapshot, 2, [0.9] * 3, [0.6] * 3))
    assert result.untuned_baseline.test == result.baseline.test
    assert (result.recipe_gain, result.total_gain) == (None, result.gain)


def test_gains_of_the_steps_add_up_to_the_total_gain(tmp_path):
    search = TINY["search"] | {"strategy": "grid", "tune": {"lr": [0.0002, 0.05]}}
    study = TINY | {"training": {"epochs": 3, "lr": 0.0002}, "search": search}
    result = run_in_process(study, tmp_path)
    assert result.untuned_baseline.recipe["lr"] == 0.0002
    assert (result.baseline.recipe["lr"], result.baseline.recipe["model"]) == (0.05, "mlp")
    assert "lr" not in result.best.params and result.best.training == {"lr": 0.05}
    assert result.recipe_gain.mean > 10
    assert result.total_gain.mean == pytest.approx(result.recipe_gain.mean + result.gain.mean)


def test_planner_selection_overrides_the_mean_scores(snapshot):
    snapshot = set_results(snapshot, 2, [0.9] * 3, [0.6] * 3)
    alpha, baseline = (snapshot.metadata.families[name] for name in ("alpha", "ce"))
    alpha.selected, alpha.finalists = {"alpha": 4}, []
    baseline.selected, baseline.is_winner = {}, True
    result = results.summarize_study(snapshot)
    assert result.best == result.baseline
    skipped = result.families[0]
    assert (skipped.params, skipped.confirmed, skipped.gain) == ({"alpha": 4}, False, None)
