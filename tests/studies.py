"""Small studies for tests."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import tuner
from tuner.cluster.local_executor import InProcessExecutor
from tuner.data.prepare import prepare_dataset
from tuner.spec.schema import Resources, Study

DIGITS = {"data": {"source": "digits"}, "noise": {"kind": "symmetric", "rate": 0.4}}
TINY = DIGITS | {
    "name": "tiny",
    "training": {"epochs": 3},
    "losses": [{"name": "alpha", "grid": {"alpha": [1, 2, 4]}, "bounds": {"alpha": [1, 4]}}],
    "search": {"strategy": "grid", "tune": [], "confirm_seeds": 2, "extra_seeds": 0},
}


def create_digits_pipeline(directory, device="cpu", **keys):
    import torch

    from tuner.training.inputs import InputPipeline

    study = Study(**DIGITS | keys)
    cache = directory / "cache"
    return InputPipeline(study, prepare_dataset(study, cache), cache, torch.device(device))


def run_tasks_in_process(source):
    InProcessExecutor(Resources()).run_tasks(source)


@contextlib.contextmanager
def patch_executor(run_tasks=run_tasks_in_process):
    """Replace Ray Tune, which takes seconds to start, by an executor with this `run_tasks`."""
    executor = SimpleNamespace(run_tasks=run_tasks)
    with (
        mock.patch("tuner.driver.runner.create_executor", lambda *_: executor),
        mock.patch("tuner.cluster.local_node.LocalNode", contextlib.nullcontext),
    ):
        yield


def run_in_process(study, home, db=None, overrides=()):
    """Run a study through the public API, without starting Ray."""
    with patch_executor():
        return tuner.run(study, overrides, home=home, db=db)


def sweep_in_process(name, home, rates, seeds, **options):
    with patch_executor():
        return tuner.sweep(name, rates, seeds, home=home, **options)
