import pytest

import tuner
from tests.deploy.slurm import SlurmCluster, Workspace, require_slurm, wait_until


@pytest.fixture(scope="module")
def cluster():
    require_slurm()
    with SlurmCluster() as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def workspace(cluster, tmp_path):
    yield Workspace(cluster, tmp_path)
    cluster.run_command("scancel", "--partition=main")
    wait_until(lambda: not cluster.run_command("squeue", "--noheader"))


@pytest.fixture(scope="module")
def expected_trials(cluster, tmp_path_factory):
    """The CSV export of an uninterrupted run without SLURM."""
    workspace = Workspace(cluster, tmp_path_factory.mktemp("reference"))
    command = ["python", "-m", "tuner", "run", "study.yaml", "--set", "resources.cpus=1"]
    cluster.run_command(*command, cwd=workspace.directory, TUNER_HOME=workspace.home)
    return tuner.export("tiny", "csv", home=workspace.home)
