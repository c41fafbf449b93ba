import json
import os
import subprocess
import sys

import pytest
import torch
import yaml

from tests.studies import TINY, run_in_process


def run_command(*arguments, home):
    command = [sys.executable, "-m", "tuner", *map(str, arguments)]
    environment = os.environ | {"TUNER_HOME": str(home)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, cwd=home)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    directory = tmp_path_factory.mktemp("home")
    run_in_process(TINY, directory)
    return directory


@pytest.mark.parametrize(
    ("arguments", "expected_parts"),
    [
        ("run quickstart --set trainig.epochs=3", ["trainig", "3", "did you mean training"]),
        ("run quickstart --set noise.rate=40", ["noise.rate is 40", "such as 0.4"]),
        ("run quickstart --set losses=[focal]", ["losses holds focal", "choose from"]),
        (
            "run quickstart --set data.source=gone.npz",
            ["data.source is", "gone.npz", "give a path"],
        ),
        ("run quickstart --set training.batch_size=4096", ["batch_size is 4096", "1149"]),
        (
            "run quickstart --set resources.gpus=99",
            ["resources.gpus is 99", str(torch.cuda.device_count())],
        ),
        ("run gone.yaml", ["gone.yaml does not exist"]),
        ("run quikstart", ["did you mean quickstart"]),
        ("export tyny", ["no study tyny", "did you mean tiny"]),
        ("export tiny -o studies.db/best.json", ["cannot be written"]),
        ("status tiny --db nonsense", ["not a database URL"]),
        ("sweep tiny --rates 0.2 lots", ["--rates is 0.2 lots"]),
        ("init digits -o studies.db", ["studies.db exists"]),
    ],
)
def test_bad_input_exits_2_with_key_value_and_fix(home, arguments, expected_parts):
    process = run_command(*arguments.split(), home=home)
    assert (process.returncode, process.stdout) == (2, "")
    assert all(part in process.stderr for part in expected_parts), process.stderr
    assert "Traceback" not in process.stderr


def test_results_go_to_standard_output(home):
    (home / "tiny.yaml").write_text(yaml.safe_dump(TINY))
    assert "Train with" in run_command("run", "tiny.yaml", home=home).stdout
    assert "tiny: finished" in run_command("status", home=home).stdout
    status = json.loads(run_command("status", "tiny", "--json", home=home).stdout)
    export = json.loads(run_command("export", "tiny", home=home).stdout)
    assert status["best"]["params"] == export["best"]["params"]
    assert (
        yaml.safe_load(run_command("export", "tiny", "--format", "yaml", home=home).stdout)
        == export
    )
    run_command("export", "tiny", "-o", "trials.csv", home=home)
    assert (home / "trials.csv").read_text().startswith("loss,stage,seed,params,state,epochs,")
    assert "quickstart" in run_command("presets", home=home).stdout


def test_cache_lists_the_study_that_uses_an_entry(home):
    assert "tiny" in run_command("cache", home=home).stdout


def test_status_creates_nothing_in_an_empty_home(tmp_path):
    assert "No studies yet" in run_command("status", home=tmp_path).stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        ("--help", {"numpy", "pydantic", "sqlalchemy"}),
        ("status tiny", {"torch", "ray", "optuna", "scipy"}),
        ("export tiny", {"torch", "ray", "optuna"}),
    ],
)
def test_read_commands_import_no_slow_library(home, arguments, absent, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    lines = run_command(*arguments.split(), home=home).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported and not absent & imported
