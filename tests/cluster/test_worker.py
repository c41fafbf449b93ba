"""The worker's classification of errors, through the in-process executor."""

import shutil
from unittest import mock

import pytest

import tuner
from tests.cluster.fault_study import STUDY_NAME, write_study
from tuner.cluster.local_executor import InProcessExecutor


def test_wrong_path_in_a_loss_fails_only_its_trial(tmp_path):
    study_path = write_study(tmp_path, epochs=1, executor="in_process")
    loss_path = tmp_path / "loss.py"
    statement = 'raise ValueError("this setting always crashes")'
    loss_path.write_text(loss_path.read_text().replace(statement, 'Path("absent.pt").read_bytes()'))
    result = tuner.run(study_path)
    assert (result.state, result.trials["failed"]) == ("finished", 1)
    assert "absent.pt" in tuner.export(STUDY_NAME, "csv")


def test_cache_deleted_during_a_run_is_reported_and_rebuilt(tmp_path):
    study_path = write_study(tmp_path, epochs=1, executor="in_process")
    run_tasks = InProcessExecutor.run_tasks

    def delete_cache_and_run(executor, source):
        shutil.rmtree(tmp_path / "cache")
        run_tasks(executor, source)

    with (
        mock.patch.object(InProcessExecutor, "run_tasks", delete_cache_and_run),
        pytest.raises(tuner.StudyError, match=r"cache .* deleted"),
    ):
        tuner.run(study_path, home=tmp_path)
    assert tuner.run(study_path, home=tmp_path).state == "finished"


def test_setup_error_is_raised_at_once(tmp_path):
    with (
        mock.patch("tuner.cluster.worker.Worker._prepare_pack", side_effect=KeyError("bug")),
        pytest.raises(KeyError, match="bug"),
    ):
        tuner.run(write_study(tmp_path, executor="in_process"))


def test_trainable_error_fails_its_trial_with_the_function_traceback(tmp_path):
    (tmp_path / "train.py").write_text("""
def train(trial):
    if trial.params.get("alpha") == 2:
        raise RuntimeError("CUDA out of memory")
    return 1.0
""")
    study = {
        "name": "function",
        "trainable": f"{tmp_path}/train.py:train",
        "losses": [{"name": "alpha", "grid": {"alpha": [1, 2]}, "bounds": {"alpha": [1, 2]}}],
        "search": {"strategy": "grid", "confirm_seeds": 2, "extra_seeds": 0},
        "resources": {"executor": "in_process", "retries": 0},
    }
    assert tuner.run(study).state == "finished"
    [failure] = tuner.status("function")["failed"]
    assert 'train.py", line 4, in train' in failure["reason"]
