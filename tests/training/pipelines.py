"""Small pipelines and tasks for the trainer's tests."""

import numpy as np
import torch

from tuner.artifacts import StudyDirectory
from tuner.data.prepare import prepare_dataset
from tuner.spec.schema import Study
from tuner.training.backend import run_pack
from tuner.training.inputs import InputPipeline
from tuner.trial import PackRequest, TrainingTask

NOISY_DIGITS = {"data": {"source": "digits"}, "noise": {"kind": "symmetric", "rate": 0.4}}
DROPOUT_NETWORK = """
from torch import nn
def build(classes):
    return nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3),
        nn.Linear(288, classes))
"""


def create_pipeline(directory, device="cpu", **keys):
    study, cache = Study(**NOISY_DIGITS | keys), directory / "cache"
    return InputPipeline(study, prepare_dataset(study, cache), cache, torch.device(device))


def write_model(directory, source=DROPOUT_NETWORK):
    (directory / "net.py").write_text(source)
    return f"{directory}/net.py:build"


def write_features(directory, class_count):
    rng = np.random.default_rng(0)
    labels = np.arange(200) % class_count
    features = rng.normal(size=(class_count, 51))[labels] + rng.normal(size=(200, 51))
    np.savez(directory / "features.npz", x_train=features, y_train=labels)
    return str(directory / "features.npz")


def create_task(pipeline, key="ce", loss="ce", args=None, seed=0, confirm=False, **settings):
    training = pipeline.study.training.model_copy(update=settings)
    return TrainingTask(key, loss, args or {}, seed, training, is_confirmation=confirm)


def iter_updates(pipeline, directory, *tasks):
    request = PackRequest(pipeline.study, StudyDirectory(directory), pipeline.cache, tasks)
    return run_pack(pipeline, request)


def run_tasks(pipeline, directory, *tasks):
    updates = iter_updates(pipeline, directory, *tasks)
    return {key: result for update in updates for key, result in update.results.items()}
