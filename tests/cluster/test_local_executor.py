import subprocess
import sys

import pytest

import tuner
from tests.cluster.fault_study import write_study
from tuner.cluster.local_executor import InProcessExecutor
from tuner.spec.schema import Resources

SCRIPT = """
import sys, torch, tuner

def get_settings():
    is_flushing = sys.float_info.min / 2 == 0
    return torch.get_num_threads(), torch.backends.cudnn.benchmark, is_flushing

torch.set_num_threads(2)
expected = get_settings()
assert tuner.run(sys.argv[1]).state == "finished"
assert get_settings() == expected
assert "ray" not in sys.modules
"""


def test_run_tasks_restores_torch_settings_and_imports_no_ray(tmp_path):
    study_path = write_study(tmp_path, epochs=1, executor="in_process")
    subprocess.run([sys.executable, "-c", SCRIPT, study_path], check=True)


def test_several_gpus_are_rejected():
    with pytest.raises(tuner.InputError, match=r"resources\.gpus is 2, but the in_process"):
        InProcessExecutor(Resources(gpus=2))
