import subprocess
import sys
from unittest import mock

import pytest

import tuner
from tests.cluster.fault_study import write_study
from tuner.cluster import watchdog

# `train` is compiled under a path in the package, as the training loop is.
SCRIPT = """
import re, sys, time
from pathlib import Path
from tuner.cluster import watchdog

def compute_loss():
    {body}

source = "def train():\\n for _ in range(12): compute_loss()\\n yield 1"
exec(compile(source, str(Path(watchdog.__file__).with_name("loop.py")), "exec"))
list(watchdog.monitor_progress(train(), 1.5, Path(sys.argv[1])))
"""


def run_monitored(body, traceback_path):
    command = [sys.executable, "-c", SCRIPT.format(body=body), traceback_path]
    return subprocess.run(command, timeout=120).returncode


@pytest.mark.parametrize(
    "body", ["time.sleep(999)", "while True: pass", "re.compile('(a+)+b').match('a' * 99)"]
)
def test_monitor_progress_ends_a_stalled_process(tmp_path, body):
    assert run_monitored(body, tmp_path / "traceback") == 1
    reason = watchdog.read_timeout_reason(tmp_path / "traceback")
    assert "no progress for 0:00:01.5" in reason and "in compute_loss" in reason


def test_monitor_progress_allows_an_epoch_longer_than_the_timeout(tmp_path):
    assert run_monitored("time.sleep(0.3)", tmp_path / "traceback") == 0
    assert watchdog.read_timeout_reason(tmp_path / "traceback") is None


def test_compute_timeout_scales_with_the_epoch_time():
    assert [watchdog.compute_timeout(interval) for interval in (None, 1, 3600)] == [
        1800,
        600,
        36000,
    ]


@pytest.mark.slow
def test_run_retries_a_trial_that_hangs(tmp_path, capfd):
    study_path = write_study(tmp_path, epochs=1, cpus=1, timeout_seconds=8)
    (tmp_path / "loss.py").write_text("""
import pathlib, time, torch, tuner

def loss(logits, labels, q):
    marker = pathlib.Path(__file__).with_name("has_hung")
    if len(labels) > 2 and not marker.exists():
        marker.touch()
        time.sleep(9999)
    return torch.nn.functional.cross_entropy(logits, labels)

family = tuner.Family(loss, (tuner.Axis("q", (0.5,), (0.1, 1.0)),))
""")
    result = tuner.run(study_path, ["search.max_trials=2"])
    assert result.state == "finished" and not result.trials.get("failed")
    stderr = capfd.readouterr().err
    assert "no progress for 0:00:08" in stderr and 'loss.py", line 8' in stderr


def test_monitor_progress_has_no_default_timeout_before_a_user_function_reports(tmp_path):
    with mock.patch.object(watchdog, "exit_on_stall") as exit_on_stall:
        reports = watchdog.monitor_progress(iter("ab"), None, tmp_path / "traceback", True)
        assert (next(reports), exit_on_stall.call_count) == ("a", 0)
        assert (next(reports), exit_on_stall.call_count) == ("b", 1)
