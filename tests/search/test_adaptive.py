import math
import statistics
import subprocess
import sys
from collections import Counter

import pytest

from search_spaces import Axis, Space
from tests.search.studies import (
    CE,
    LINE,
    PLANE,
    QUICKSTART,
    compute_peaked_score,
    get_stage_trials,
    run_family,
    run_study,
    sample_noise,
)
from tuner.search.planner import plan_trials
from tuner.spec.schema import Search


def run_adaptive(spaces, train, **options):
    return run_study(spaces, train, strategy="adaptive", **options)


def run_fixed_families(levels, **options):
    """Return the plan and the seed counts of families that have one setting each."""
    plan, scores = run_adaptive(dict.fromkeys(levels, CE), lambda t: levels[t.family], **options)
    return plan, Counter(trial.family for trial in scores if trial.seed)


@pytest.mark.parametrize("optimum", [(1.5, 3), (4.5, 4.5), (8, 7)])
def test_narrow_stage_approaches_optimum_inside_or_beyond_grid(optimum):
    def get_distance(point):
        return math.dist(dict(point).values(), optimum)

    runs = [
        run_family(PLANE, lambda **p: 90 - 3 * get_distance(p), 0.33, seed, strategy="adaptive")
        for seed in range(5)
    ]
    broad = min(get_distance(trial.point) for trial in get_stage_trials(runs[0], "broad"))
    assert statistics.median(get_distance(family.selected) for family in runs) < broad * 2 / 3


def test_adaptive_needs_a_third_of_the_grid_trials():
    adaptive, grid = (
        run_study(QUICKSTART, compute_peaked_score, strategy=strategy)[1]
        for strategy in ("adaptive", "grid")
    )
    assert 3 * len(adaptive) <= len(grid)


def test_losing_family_is_searched_but_not_confirmed():
    plan, _ = run_adaptive(
        QUICKSTART, lambda trial: compute_peaked_score(trial) - 30 * (trial.family == "moments")
    )
    moments = plan.families["moments"]
    assert set(moments.trials.values()) == {"broad", "narrow"}
    assert moments.selected in {trial.point for trial in moments.trials}
    assert plan.winner != "moments"


def test_race_confirms_clear_winner_and_baseline_only():
    plan, seed_counts = run_fixed_families({"ce": 40, "a": 60, "b": 50, "c": None})
    assert (plan.winner, seed_counts) == ("a", {"ce": 3, "a": 3})


def test_race_drops_finalist_after_one_bad_seed():
    def train(trial):
        return {"ce": 40, "a": 60, "b": 50 if trial.seed else 60.1}[trial.family]

    plan, scores = run_adaptive(dict.fromkeys(["ce", "a", "b"], CE), train)
    assert plan.winner == "a"
    assert [trial.seed for trial in scores if trial.family == "b"] == [0, 1]


def test_race_gives_extra_seeds_to_tied_finalists_and_baseline():
    levels = {"ce": 40, "a": 60, "b": 60}
    assert run_fixed_families(levels, validation_size=288)[1] == {"ce": 5, "a": 5, "b": 5}
    assert set(run_fixed_families(levels, validation_size=288, extra_seeds=0)[1].values()) == {3}


@pytest.mark.parametrize("diverging_family", ["a", "ce"])
def test_setting_that_diverges_on_confirm_seed_never_wins(diverging_family):
    levels = {"ce": 40, "a": 45, "b": 50} | {diverging_family: 70}

    def train(trial):
        return None if (trial.family, trial.seed) == (diverging_family, 3) else levels[trial.family]

    plan, _ = run_adaptive(dict.fromkeys(levels, CE), train)
    assert plan.winner == "b"
    assert len(get_stage_trials(plan.families["b"], "confirm")) == 3


@pytest.mark.parametrize(("validation_size", "keeps_default"), [(60, True), (20000, False)])
def test_default_is_left_only_on_evidence(validation_size, keeps_default):
    family = run_family(
        LINE, lambda x: 60 + 0.2 * min(x, 10), strategy="adaptive", validation_size=validation_size
    )
    assert (family.selected == (("x", 5),)) == keeps_default


@pytest.mark.parametrize("strategy", ["grid", "adaptive"])
def test_plan_is_independent_of_score_unit_without_score_std(strategy):
    def run_with_unit(scale, offset):
        def train(trial):
            return offset + scale * compute_peaked_score(trial)

        return run_study(QUICKSTART, train, validation_size=None, strategy=strategy)[0]

    assert run_with_unit(1, 0) == run_with_unit(2**-10, -4)


def test_new_process_plans_same_trials_without_torch():
    code = (
        "import sys; from tests.search.studies import *;"
        "plan = run_study(QUICKSTART, compute_peaked_score, strategy='adaptive')[0];"
        "print(plan, 'torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True)
    assert output.stderr == ""
    assert output.stdout == f"{run_adaptive(QUICKSTART, compute_peaked_score)[0]} False\n"


def test_broad_stage_is_linear_in_axis_count():
    axes = tuple(Axis(f"x{index}", tuple(range(9)), (0, 8)) for index in range(12))
    plan = plan_trials({"ce": CE, "loss": Space(axes)}, Search(strategy="adaptive"), {}, 0.5)
    assert len(plan.families["loss"].trials) == 13


@pytest.mark.parametrize("strategy", ["grid", "adaptive"])
def test_initial_points_replace_search(strategy):
    initial = {"ce": [{}], "loss": [{"x": 7.5}], "removed": [{"x": 1}]}
    plan, _ = run_study(
        {"ce": CE, "loss": LINE},
        lambda trial: 60 + 9 * len(trial.point) + sample_noise(trial, 0.3),
        strategy=strategy,
        initial_points=initial,
    )
    family = plan.families["loss"]
    assert {trial.point for trial in family.trials} == {(("x", 7.5),)}
    assert list(family.trials.values()) == ["broad", "confirm", "confirm", "confirm"]
