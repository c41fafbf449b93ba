import math

import pytest

from search_spaces import Axis, Space
from tests.search.studies import LINE, PLANE, get_stage_trials, run_family

# With 5,000 validation images, a score's own noise is about this many points.
NOISE_STD = 0.33


def compute_gaussian(height, distance):
    return height * math.exp(-(distance**2) / 2)


@pytest.mark.parametrize("noise_seed", range(10))
def test_grid_refines_two_peaks(noise_seed):
    def surface(x, y):
        return (
            50
            + compute_gaussian(20, math.hypot(x - 1.4, y - 1.5))
            + compute_gaussian(20, math.hypot(x - 5, y - 4.6))
        )

    family = run_family(PLANE, surface, NOISE_STD, noise_seed)
    for optimum in ((1.4, 1.5), (5, 4.6)):
        assert min(math.dist(optimum, dict(p).values()) for p in family.finalists) < 0.35
    assert len(family.peaks) == 2


def test_grid_refines_secondary_peak_into_winner():
    family = run_family(
        LINE, lambda x: 50 + compute_gaussian(10, x - 2) + compute_gaussian(16, (x - 7.5) * 2.5)
    )
    assert family.finalists[0] == (("x", 7.5),)


@pytest.mark.parametrize("noise_seed", range(10))
@pytest.mark.parametrize("optimum", [(13, 3), (-6, 11)])
def test_grid_extends_beyond_its_edge(optimum, noise_seed):
    family = run_family(
        PLANE, lambda x, y: 90 - 3 * math.dist((x, y), optimum), NOISE_STD, noise_seed
    )
    assert math.dist(dict(family.finalists[0]).values(), optimum) < 1.1


def test_grid_extension_stops_at_bounds():
    family = run_family(
        Space((Axis("x", (1, 2, 4), (0.5, 50), "log"),)), lambda x: 10 * math.log(x)
    )
    assert max(trial.point for trial in family.trials) == family.finalists[0] == (("x", 50),)


@pytest.mark.parametrize("space", [LINE, PLANE])
def test_grid_skips_refinement_on_flat_surface(space):
    runs = [
        run_family(space, lambda **params: 60, NOISE_STD, noise_seed) for noise_seed in range(400)
    ]
    assert sum(not get_stage_trials(family, "narrow") for family in runs) >= 370
    narrow, broad = (
        sum(len(get_stage_trials(f, stage)) for f in runs) for stage in ("narrow", "broad")
    )
    assert narrow < broad / 10


def test_grid_follows_slope_smaller_than_noise():
    family = run_family(LINE, lambda x: 60 - 0.4 * abs(x - 14), validation_size=300)
    assert family.finalists[0][0][1] > 10


def test_find_peaks_threshold_depends_on_score_std():
    def surface(x):
        return 60 - x + (3 if x == 6 else 0)

    assert len(run_family(LINE, surface, validation_size=300).peaks) == 1
    assert len(run_family(LINE, surface, validation_size=30000).peaks) == 2


def test_find_peaks_count_is_capped():
    assert len(run_family(LINE, lambda x: 60 + 10 * math.cos(math.pi * x)).peaks) == 3


def test_grid_refines_on_axis_scale():
    space = Space((Axis("k", (1, 100, 10000), (1, 10000), "log"),))
    family = run_family(space, lambda k: 60 - 5 * abs(math.log10(k) - 2))
    assert [trial.point[0][1] for trial in get_stage_trials(family, "narrow")[:2]] == [10, 1000]


def test_grid_preserves_integer_and_fixed_axes():
    axes = (Axis("t", (1, 4, 16), (1, 64), "log", integer=True), Axis("a", (2,), (0, 9)))
    family = run_family(Space(axes, {"t": 2, "a": 5}), lambda t, a: 60 - 4 * abs(t - 6))
    assert family.finalists[0] == (("t", 6), ("a", 2))
    assert {(type(t.point[0][1]), t.point[1][1]) for t in family.trials} == {(int, 2)}


def test_select_finalists_excludes_diverged_points():
    family = run_family(LINE, lambda x: None if x > 6 else 5 * x)
    assert family.finalists[0] == (("x", 6),)
    assert all(point[0][1] <= 6 for point in family.finalists)


def build_coordinate_space(count):
    axes = tuple(Axis(f"l{index}", (-2, -1, 0, 1, 2), (-9, 9)) for index in range(count))
    return Space(axes, {axis.name: 0 for axis in axes}, ascending=True)


def test_grid_searches_ascending_axes_in_order():
    family = run_family(
        build_coordinate_space(6),
        lambda **params: 90 - 5 * sum(abs(v - 1) for v in params.values()),
    )
    assert set(dict(family.finalists[0]).values()) == {1}
    reached = [
        max((index for index, (_, value) in enumerate(trial.point) if value), default=0)
        for trial in family.trials
        if trial.seed == 0
    ]
    assert reached == sorted(reached)
    assert len(get_stage_trials(family, "broad")) == 5


def test_grid_revisits_axis_after_another_changes():
    family = run_family(
        build_coordinate_space(2), lambda l0, l1: 90 - 4 * abs(l0 - l1) - 9 * abs(l1 - 2)
    )
    assert family.finalists[0] == (("l0", 2), ("l1", 2))
