import random
import subprocess
import sys

import pytest

from search_spaces import Axis, Space, Task, names, space_of
from tests.search.studies import (
    CE,
    LINE,
    QUICKSTART,
    compute_peaked_score,
    get_pending_trials,
    get_stage_trials,
    run_study,
    sample_noise,
)
from tuner.search.planner import plan_trials
from tuner.search.surface import estimate_score_std
from tuner.spec.schema import Search
from tuner.trial import TrialKey

SCORE_STD = estimate_score_std(288)
GRID = Search(strategy="grid")
strategies = pytest.mark.parametrize("strategy", ["grid", "adaptive"])


@strategies
@pytest.mark.parametrize("max_trials", [None, 14])
def test_plan_is_independent_of_completion_order(strategy, max_trials):
    options = {"validation_size": 288, "strategy": strategy, "max_trials": max_trials}
    expected = run_study(QUICKSTART, compute_peaked_score, **options)
    for shuffle in range(4):
        assert (
            run_study(QUICKSTART, compute_peaked_score, order=random.Random(shuffle), **options)
            == expected
        )
    assert set(expected[1]) == set(get_pending_trials(expected[0], {}))


@strategies
def test_plan_stays_within_bounds(strategy):
    spaces = {name: space_of(name, Task()) for name in names()}
    _, scores = run_study(spaces, lambda trial: 50 + sample_noise(trial, 10), strategy=strategy)
    for trial in scores:
        for axis, (name, value) in zip(spaces[trial.family].axes, trial.point, strict=True):
            assert name == axis.name
            assert axis.bounds[0] <= value <= axis.bounds[1]


def test_plan_advances_families_independently():
    scores = {}
    while pending := get_pending_trials(
        planned := plan_trials(QUICKSTART, GRID, scores, SCORE_STD), scores
    ):
        if not (family_trials := [trial for trial in pending if trial.family == "alpha"]):
            break
        scores |= {trial: compute_peaked_score(trial) for trial in family_trials}
    stages = {name: family.stage for name, family in planned.families.items()}
    assert stages == {"ce": "broad", "alpha": "confirm", "nce_rce": "broad", "moments": "broad"}


@strategies
def test_plan_ignores_unplanned_scores(strategy):
    planned, scores = run_study(QUICKSTART, compute_peaked_score, strategy=strategy)
    unplanned_scores = {
        TrialKey("alpha", (("alpha", 7.77),), 0): 99.0,
        TrialKey("gone", (), 0): 99.0,
    }
    assert (
        plan_trials(
            QUICKSTART,
            Search(strategy=strategy),
            unplanned_scores | scores,
            estimate_score_std(5000),
            0,
        )
        == planned
    )


@pytest.mark.parametrize(("score", "seeds"), [("corrected", [0]), ("noisy", [1, 2, 3])])
def test_plan_runs_fixed_family_on_seed_0_only_if_corrected(score, seeds):
    family = plan_trials({"ce": CE}, Search(strategy="grid", score=score), {}, SCORE_STD).families[
        "ce"
    ]
    assert [trial.seed for trial in family.trials] == seeds


def test_plan_confirms_published_default():
    planned, scores = run_study(QUICKSTART, compute_peaked_score)
    default = (("k", 0.6), ("c", 0.99))
    assert default in planned.families["nce_rce"].finalists
    assert all(TrialKey("nce_rce", default, seed) in scores for seed in (1, 2, 3))


@strategies
def test_plan_terminates_when_all_trials_diverge(strategy):
    planned, _ = run_study(QUICKSTART, lambda trial: None, strategy=strategy)
    assert planned.winner is None
    assert planned.families["alpha"].finalists == (((("alpha", 3),),) if strategy == "grid" else ())


def count_seeds_by_family(levels, **search):
    _, scores = run_study(dict.fromkeys(levels, CE), lambda trial: levels[trial.family], **search)
    return {name: max(trial.seed for trial in scores if trial.family == name) for name in levels}


def test_extra_seeds_go_to_close_finalists_and_baseline():
    levels = {"ce": 40, "a": 60, "b": 59.9, "c": 55, "d": None}
    assert count_seeds_by_family(levels) == {"ce": 5, "a": 5, "b": 5, "c": 3, "d": 3}
    assert count_seeds_by_family(levels, extra_seeds=7)["ce"] == 10
    assert set(count_seeds_by_family(levels, extra_seeds=0).values()) == {3}


def test_extra_seeds_are_skipped_for_clear_leader():
    assert set(count_seeds_by_family({"ce": 40, "a": 60, "b": 57}).values()) == {3}


@strategies
@pytest.mark.parametrize("score", ["corrected", "noisy"])
@pytest.mark.parametrize("cap", [4, 5, 11, 40])
def test_max_trials_limits_search_but_not_confirmation(strategy, score, cap):
    _, scores = run_study(
        QUICKSTART, compute_peaked_score, strategy=strategy, score=score, max_trials=cap
    )
    searching = [trial.family for trial in scores if trial.seed == 0]
    assert len(searching) <= cap
    assert set(searching) >= {"alpha", "nce_rce", "moments"}
    confirmed = {trial.family for trial in scores if trial.seed == 3}
    assert confirmed == set(QUICKSTART) if strategy == "grid" else confirmed > {"ce"}


def test_max_trials_subsamples_grid_evenly():
    family = plan_trials(
        {"ce": CE, "loss": LINE}, Search(strategy="grid", max_trials=4), {}, SCORE_STD
    ).families["loss"]
    assert [trial.point[0][1] for trial in family.trials] == [0, 5, 10]


def test_max_trials_has_no_effect_when_large():
    assert run_study(QUICKSTART, compute_peaked_score, max_trials=1000) == run_study(
        QUICKSTART, compute_peaked_score
    )


def test_plan_confirms_scored_points_after_time_limit():
    scores = {TrialKey("alpha", (("alpha", alpha),), 0): 50.0 + alpha for alpha in (1.0, 2.0, 6.0)}
    planned = plan_trials(QUICKSTART, GRID, scores, SCORE_STD, time_limit_reached=True)
    assert planned.families["alpha"].finalists[0] == (("alpha", 6),)
    assert planned.families["nce_rce"].finalists == ((("k", 0.6), ("c", 0.99)),)
    pending = get_pending_trials(planned, scores)
    assert {trial.seed for trial in pending} == {1, 2, 3}
    scores |= dict.fromkeys(pending, 50.0)
    assert plan_trials(QUICKSTART, GRID, scores, SCORE_STD, time_limit_reached=True) == planned


def test_default_point_is_clamped_to_bounds():
    space = Space((Axis("x", (1, 2), (1, 2)),), {"x": 9})
    planned = plan_trials({"ce": CE, "loss": space}, GRID, {}, SCORE_STD, time_limit_reached=True)
    assert planned.families["loss"].finalists == ((("x", 2),),)


def test_search_imports_no_heavy_package():
    code = (
        "import sys, tuner.search.planner, tuner.search.noise, tuner.search.statistics;"
        "print(*{'torch', 'ray', 'optuna', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_adaptive_plan_confirms_scored_points_after_time_limit():
    search = Search(strategy="adaptive")
    scores = {TrialKey("alpha", (("alpha", 3.0),), 0): 50.0}
    while pending := (
        plan := plan_trials(QUICKSTART, search, scores, SCORE_STD, time_limit_reached=True)
    ).get_pending_trials(scores):
        assert {trial.seed for trial in pending} <= {1, 2, 3}
        scores |= {trial: 50.0 if trial.family == "alpha" else 30.0 for trial in pending}
    assert plan.winner == "alpha"
    assert len(get_stage_trials(plan.families["ce"], "confirm")) == 3
