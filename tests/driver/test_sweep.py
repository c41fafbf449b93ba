import pytest

import tuner
from tuner.analysis.sweep import make_sweep_name
from tuner.store.database import Database
from tuner.store.reader import get_study

EVERY_TYPE = {
    "batch_size": [64, 128],
    "nesterov": [True, False],
    "model": ["mlp", "linear"],
    "epochs": {"bounds": [1, 2]},
}


@pytest.mark.parametrize("tune", ["auto", EVERY_TYPE], ids=["auto", "every_type"])
def test_sweep_trains_each_winner_with_its_tuned_recipe(tmp_path, tune):
    study = {
        "data": {"source": "digits"},
        "noise": {"rate": 0.4},
        "training": {"epochs": 2},
        "losses": ["alpha"],
        "search": {"tune": tune, "confirm_seeds": 1, "extra_seeds": 0, "max_trials": 6},
        "resources": {"executor": "in_process", "gpus": 0},
    }
    result = tuner.run(study, home=tmp_path)
    assert len(tuner.sweep("study", [0.2], 1, home=tmp_path)) == 2

    trials = get_study(Database(home=tmp_path), make_sweep_name("study", 0.2, False)).trials
    winner = next(family for family in result.families if family.family == "alpha")
    expected = winner.params | winner.training
    assert len(winner.training) == (5 if tune == "auto" else len(tune))
    alpha_trials = [trial for trial in trials if trial.family == "alpha"]
    assert {(trial.state, trial.params == expected) for trial in alpha_trials} == {
        ("complete", True)
    }


def test_fixed_text_for_a_numeric_parameter_is_refused(tmp_path):
    study = {"data": {"source": "digits"}, "losses": [{"name": "alpha", "fixed": {"alpha": "two"}}]}
    with pytest.raises(tuner.InputError, match=r"fixed\.alpha is 'two'; give a number"):
        tuner.run(study, home=tmp_path)


def test_sweep_confirms_every_family_of_an_adaptive_study(tmp_path):
    study = {
        "data": {"source": "digits"},
        "training": {"epochs": 2},
        "losses": ["alpha", "nce_rce", "moments", "mae"],
        "search": {"tune": [], "confirm_seeds": 2, "extra_seeds": 0, "max_trials": 5},
        "resources": {"executor": "in_process", "gpus": 0},
    }
    tuner.run(study, home=tmp_path)
    tuner.sweep("study", [0.2], home=tmp_path)
    trials = get_study(Database(home=tmp_path), make_sweep_name("study", 0.2, False)).trials
    assert {trial.family for trial in trials if trial.seed == 2} == {"ce", *study["losses"]}
