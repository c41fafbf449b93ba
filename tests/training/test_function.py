"""Studies with a `trainable`."""

import json
import shutil
from pathlib import Path

import pytest

import tuner
from tests.studies import run_in_process
from tuner.report.console import render_result

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
FUNCTION = """
import math, random
import torch

def train(trial):
    trial.loss(torch.zeros(2, 3), torch.arange(2))
    marker = trial.checkpoint_directory / "attempted"
    is_retry = marker.exists()
    marker.touch()
    trial.report_score(1, -1.0)
    {statement}
    error = (math.log(trial.params.get("alpha", 1) / 3)) ** 2 + (trial.params["width"] != "wide")
    return 1e-3 * (random.gauss(0, 0.01) - error)
"""


def write_study(directory, statement="pass", **search):
    (directory / "train.py").write_text(FUNCTION.format(statement=statement))
    study = {
        "trainable": "train.py:train",
        "losses": ["alpha"],
        "search": {"tune": {"width": ["narrow", "wide"]}} | search,
        "resources": {"retries": 1},
    }
    (directory / "own.yaml").write_text(json.dumps(study))
    return directory / "own.yaml"


@pytest.mark.parametrize("strategy", ["grid", "adaptive"])
def test_run_finds_the_optimum_of_a_score_in_any_unit(tmp_path, strategy):
    result = run_in_process(write_study(tmp_path, strategy=strategy), tmp_path / "home")
    assert 2 <= result.best.params["alpha"] <= 4.5
    assert result.best.training == result.baseline.training == {"width": "wide"}
    assert result.gain.verdict == "better" and "seeds" in render_result(result)
    assert json.loads(tuner.export("own", home=tmp_path / "home"))["best"]["loss"] == "alpha"
    assert "surface-alpha-alpha" in tuner.figures("own", home=tmp_path / "home")
    assert "Train with" in tuner.report_page("own", home=tmp_path / "home")
    assert list(tmp_path.glob("home/studies/*/weights/*/attempted"))


def test_retry_keeps_the_checkpoint_directory(tmp_path):
    result = run_in_process(write_study(tmp_path, "assert is_retry"), tmp_path / "home")
    assert result.trials.keys() == {"complete"}


@pytest.mark.parametrize(
    ("statement", "expected"),
    [("open('missing.csv')", r'train\.py", line 11, in train'), ("return None", "one number")],
)
def test_run_fails_with_the_users_traceback(tmp_path, statement, expected):
    with pytest.raises(tuner.StudyError, match=expected):
        run_in_process(write_study(tmp_path, statement), tmp_path / "home")


def test_edited_function_starts_a_new_revision(tmp_path):
    assert run_in_process(write_study(tmp_path), tmp_path / "home").revision == 1
    assert run_in_process(write_study(tmp_path), tmp_path / "home").revision == 1
    assert run_in_process(write_study(tmp_path, "unused = 1"), tmp_path / "home").revision == 2


def test_plain_pytorch_example_beats_chance(tmp_path):
    for name in ("train.py", "train.yaml"):
        shutil.copy(EXAMPLES / name, tmp_path)
    result = run_in_process(
        tmp_path / "train.yaml", tmp_path / "home", overrides=["search.max_trials=6"]
    )
    assert result.best.validation.mean > 50


def test_hugging_face_example_reports_each_epoch(tmp_path):
    overrides = [
        "losses=[{name: gce, fixed: {q: 0.7}}]",
        "search={confirm_seeds: 1, extra_seeds: 0}",
    ]
    result = run_in_process(EXAMPLES / "train_text.yaml", tmp_path, overrides=overrides)
    assert result.trials.keys() == {"complete"}
    assert ",complete,2," in tuner.export("train_text", "csv", home=tmp_path)
