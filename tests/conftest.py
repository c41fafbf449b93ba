import os

import pytest

# Results are bit-identical at one thread count, and workers use one.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def no_stray_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_HOME", str(tmp_path / "default-home"))
    monkeypatch.delenv("TUNER_DB", raising=False)


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that no worker is left running one of them alone."""
    longest_files = {"test_tutorial.py", "test_cluster.py", "test_slurm.py", "test_function.py"}
    items.sort(key=lambda item: item.path.name not in longest_files)
