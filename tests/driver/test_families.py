import pytest

import tuner
from tests.search.studies import run_study
from tuner.driver.families import choose_tuned_settings, resolve_families
from tuner.search.planner import estimate_trial_count, plan_trials
from tuner.spec.schema import Search


def resolve_family(loss, classes=10, **keys):
    study = tuner.Study(data={"source": "digits"}, losses=[loss], **keys)
    return list(resolve_families(study, classes).values())[-1]


def get_grids(family):
    return {axis.name: axis.grid for axis in family.space.axes}


@pytest.mark.parametrize(
    ("classes", "augmix", "points"),
    [(10, False, 20), (100, False, 30), (10, True, 30), (100, True, 42)],
)
def test_nce_rce_starts_on_the_published_grid(classes, augmix, points):
    k, c = get_grids(resolve_family("nce_rce", classes, training={"augmix": augmix})).values()
    assert len(k) * len(c) == points


def test_bounds_trim_the_grid_and_can_exclude_the_default():
    family = resolve_family({"name": "alpha", "bounds": {"alpha": [4, 20]}})
    assert get_grids(family) == {"alpha": (4, 6, 20)}
    assert family.published is None


def test_fixed_value_is_constant_while_other_axes_are_searched():
    family = resolve_family({"name": "nce_rce", "fixed": {"k": 3, "A": 4}})
    assert get_grids(family) == {"k": (3,), "c": (0.8, 0.9, 0.99, 0.999), "A": (4,)}
    assert (family.space.default, family.published) == ({"k": 3, "c": 0.99, "A": 4}, None)


def test_moments_accepts_any_number_of_terms():
    assert list(get_grids(resolve_family({"name": "moments", "terms": 5}))) == [
        f"lambda_{i}" for i in (2, 3, 4, 5)
    ]


def test_tuned_lr_is_an_axis_of_cross_entropy():
    family = resolve_family("ce", search={"strategy": "adaptive", "tune": ["lr"]})
    assert get_grids(family) == {"lr": (0.0167, 0.05, 0.15)}


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ({"name": "alpha", "grid": {"alpha": [0, 1]}}, "alpha is 0; give a value from 0.5 to 1000"),
        ({"name": "alpha", "grid": {"alfa": [1]}}, "alfa is not one of its parameters"),
        ({"name": "alpha", "bounds": {"alpha": [0.1, 3]}}, "stay within 0.5 to 1000"),
        ({"name": "alpha", "fixed": {"beta": 1}}, "no argument beta"),
        ({"name": "alpha", "fixed": {"alpha": [1, 2]}}, "move the list to grid"),
        ({"name": "taylor", "grid": {"t": [1.5, 2]}}, "whole number"),
    ],
)
def test_resolve_families_rejects_an_invalid_space(loss, message):
    with pytest.raises(tuner.InputError, match=f"losses: .*{message}"):
        resolve_family(loss)


def test_ranges_and_choices_become_axes_that_start_at_the_study_values():
    tune = {"lr": {"bounds": [0.001, 0.1], "scale": "log"}, "optimizer": ["adamw", "sgd"]}
    family = resolve_family("alpha", search={"tune": tune})
    assert get_grids(family)["lr"] == (0.00215, 0.01, 0.05)
    assert family.published == {"alpha": 3, "lr": 0.05, "optimizer": "sgd"}


@pytest.mark.parametrize("strategy", ["grid", "adaptive"])
def test_every_family_tunes_the_recipe_and_the_untuned_baseline_is_confirmed(strategy):
    tune = {
        "ema_decay": [0.99],
        "method": ["standard", "relabel"],
        "weight_decay": {"bounds": [0.001, 0.1], "scale": "log"},
        "clip_norm": [1.0, 5.0],
    }
    study = tuner.Study(data={"source": "digits"}, search={"tune": tune})
    spaces = {name: family.space for name, family in resolve_families(study, 10).items()}

    def train(trial):
        params = dict(trial.point)
        return 60 + 9 * (params["method"] == "relabel") + 5 * (trial.family == "alpha")

    plan, scores = run_study(spaces, train, strategy=strategy)
    untuned = (("ema_decay", 0.0), ("method", "standard"), ("weight_decay", 0.0005))
    assert sorted(trial.seed for trial in scores if trial.point == untuned)[:3] == [1, 2, 3]
    for name in ("ce", "alpha"):
        assert dict(plan.families[name].finalists[0])["method"] == "relabel"
    assert estimate_trial_count(spaces, study.search, 0.5) > 0


def test_grid_maps_each_loss_at_one_recipe():
    family = resolve_family("nce_rce", search={"tune": ["lr", "method"]})
    plan = plan_trials({"nce_rce": family.space}, Search(strategy="grid"), {}, 0.5)
    assert len(trials := plan.get_pending_trials({})) == 20
    assert {trial.point[2:] for trial in trials} == {(("lr", 0.05), ("method", "standard"))}


def test_tuned_name_without_default_range_is_refused():
    with pytest.raises(tuner.InputError, match="tune: momentum has no default range"):
        resolve_family("ce", search={"tune": ["momentum"]})


def test_choose_tuned_settings_leaves_out_what_the_user_wrote():
    study = tuner.Study(data={"source": "digits"})
    assert {"lr", "ema_decay"} <= choose_tuned_settings(study).keys()
    study = tuner.Study(data={"source": "digits"}, training={"lr": 0.05, "ema_decay": 0})
    assert not {"lr", "ema_decay"} & choose_tuned_settings(study).keys()


def test_choose_tuned_settings_sets_input_dropout_only_for_a_perceptron_on_images():
    study = tuner.Study(data={"source": "digits"})
    assert choose_tuned_settings(study)["input_dropout"] == [0.2]
    assert "input_dropout" not in choose_tuned_settings(study, has_features=True)
    assert "input_dropout" not in choose_tuned_settings(tuner.Study(data={"source": "cifar10"}))
