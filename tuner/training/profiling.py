"""Checks before a study runs: that its model and losses work, and how long a trial takes."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tuner.data.dataset import Dataset
from tuner.errors import InputError
from tuner.losses.criterion import Loss
from tuner.models.factory import find_last_linear, hash_initial_weights
from tuner.spec.schema import Study
from tuner.training.device import DeviceArray, compute_logits
from tuner.training.inputs import InputPipeline
from tuner.training.pack import Pack
from tuner.trial import TrainingTask
from tuner.user_code import is_code_reference

_TIMED_STEP_COUNT = 4


def validate_model_and_losses(
    study: Study, dataset: Dataset, tasks: Sequence[TrainingTask]
) -> None:
    """Run the model and the tasks' losses on two images. This also downloads pretrained weights.

    Raises:
        InputError: If one of them raises an exception or returns the wrong shape.
    """
    expected_shape = (2, len(dataset.classes))
    with _wrap_user_errors(f"model {study.model}"):
        pipeline = InputPipeline(study, dataset, Path())
        network = pipeline.build_full_network(seed=0).eval()
        with torch.no_grad():
            logits = compute_logits(network, pipeline.normalizer(torch.tensor(pipeline.images[:2])))
    if (shape := tuple(logits.shape)) != expected_shape:
        raise InputError(f"model {study.model} gives {shape} for 2 images; give {expected_shape}")
    if study.training.frozen and find_last_linear(network)[1].out_features != shape[1]:
        raise InputError(f"model {study.model} does not end in a linear layer; remove frozen")
    for task in tasks:
        with _wrap_user_errors(f"loss {task.loss}"):
            value = Loss(task.loss, task.args)(logits.requires_grad_(), torch.arange(2))
        if not (isinstance(value, torch.Tensor) and value.ndim == 0 and value.requires_grad):
            raise InputError(
                f"loss {task.loss} must return one differentiable number for the batch"
            )


def get_weights_digest(study: Study, dataset: Dataset) -> str | None:
    """Return the digest of the initial weights of a user's model, or None for any other model."""
    if not is_code_reference(study.model):
        return None
    pipeline = InputPipeline(study, dataset, Path())
    with _wrap_user_errors(f"model {study.model}"):
        return hash_initial_weights(study.model, pipeline.class_count, pipeline.input_shape)


def measure_trial_seconds(
    study: Study, dataset: Dataset, device: torch.device
) -> tuple[float, float]:
    """Estimate the seconds of one trial, and of feature extraction, from a few steps."""
    training, feature_seconds = study.training, 0.0
    sample_count = min(_TIMED_STEP_COUNT * training.batch_size, len(dataset.train.indices))
    subset = dataset.train[:sample_count]
    truncated = replace(dataset, train=subset, validation=subset)
    # Cache entries for the truncated splits must not outlive this call.
    with tempfile.TemporaryDirectory(prefix="tuner-dry-run-") as cache:
        pipeline = InputPipeline(study, truncated, Path(cache), device)
        if image_count := len(InputPipeline(study, dataset, Path()).embedded_indices):
            backbone = pipeline.backbone
            images = pipeline.images[np.arange(backbone.batch_size) % len(pipeline.images)]
            seconds, features = _time_second_call(lambda: backbone.compute_features(images))
            feature_seconds = seconds * image_count / len(images)
            # The timed steps need no real features and no fitted head.
            pipeline.fits_head = False
            if training.frozen:
                rows = np.arange(len(pipeline.images)) % len(images)
                pipeline.samples = DeviceArray(features[rows], device)
        pack = Pack(pipeline, [TrainingTask("", "ce", {}, 0, training)])
        train_seconds, (member,) = _time_second_call(pack.train_epoch)
        validation_seconds, _ = _time_second_call(lambda: pack.predict("validation").cpu())
    step_count = len(dataset.train.indices) // training.batch_size
    epoch_seconds = train_seconds * step_count / member.steps_per_epoch
    epoch_seconds += validation_seconds * len(dataset.validation.indices) / sample_count
    fold_count = 1 + len(dataset.rotations) if study.search.cross_validate else 1
    return epoch_seconds * training.epochs * fold_count, feature_seconds


def _time_second_call[T](function: Callable[[], T]) -> tuple[float, T]:
    """Call `function` twice, because the first call includes set-up."""
    function()
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


@contextmanager
def _wrap_user_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{subject} does not run: {type(error).__name__}: {error}") from error
