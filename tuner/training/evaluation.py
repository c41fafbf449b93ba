"""Test evaluation of confirm trials, and verifying that stored weights reproduce it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tuner.data.dataset import Dataset
from tuner.errors import InputError
from tuner.fileio import Arrays, hash_json, read_archive
from tuner.metrics import compute_accuracy
from tuner.models.classifier import Classifier, ModelMetadata, restore_classifier
from tuner.models.factory import get_constructor_arguments
from tuner.spec.schema import Study
from tuner.training.device import select_local_device, use_evaluation_backend
from tuner.training.inputs import InputPipeline
from tuner.training.pack import Pack

TOP_CLASS_COUNT = 10
# Both sides compute in float32. Devices and batch sizes differ by far less than this.
_PROBABILITY_TOLERANCE = 0.02
_MAX_NEAR_TIE_FRACTION = 0.02
_BATCH_SIZE = 64


def convert_to_arrays(tensors: Mapping[str, Tensor], prefix: str = "") -> Arrays:
    return {prefix + name: t.detach().cpu().contiguous().numpy() for name, t in tensors.items()}


def summarize_predictions(split_name: str, logits: Tensor, labels: np.ndarray) -> Arrays:
    """Return the top classes of `logits` (..., n, K), their probabilities, and the label's."""
    probabilities = logits.softmax(-1)
    top = probabilities.topk(min(TOP_CLASS_COUNT, logits.shape[-1]))
    tensors = {
        "top_class": top.indices.short(),
        "top_probability": top.values,
        "label_probability": probabilities[..., torch.arange(len(labels)), torch.tensor(labels)],
    }
    return convert_to_arrays(tensors, f"{split_name}_")


def evaluate_confirm_trials(
    pack: Pack, best_weights: Mapping[nn.Module, dict[str, Tensor]]
) -> dict[nn.Module, tuple[Arrays, dict[str, Any]]]:
    """Load each network's selected weights, and evaluate them on the test and training splits.

    Returns:
        For each network, arrays for its result file and fields for its `TrialResult`.
    """
    dataset, metric = pack.pipeline.dataset, pack.pipeline.study.search.metric
    evaluations = {}
    for network, weights in best_weights.items():
        last_logits = logits = pack.predict("test", [network], exact=True)[0]
        if not all(torch.equal(t, weights[name]) for name, t in network.state_dict().items()):
            network.load_state_dict(weights)
            logits = pack.predict("test", [network], exact=True)[0]
        arrays = summarize_predictions("test", logits, dataset.test.labels)
        train_logits = pack.predict("train", [network])[0]
        arrays |= summarize_predictions("train", train_logits, dataset.train.labels)
        last_predictions = last_logits.argmax(1).cpu().numpy()
        fields = {
            "test": compute_accuracy(arrays["test_top_class"][:, 0], dataset.test.labels, metric),
            "test_last": compute_accuracy(last_predictions, dataset.test.labels, metric),
        }
        evaluations[network] = arrays, fields
    if (source := pack.pipeline.study.corruptions) is not None:
        from tuner.data.corruptions.functions import SEVERITIES

        errors = 100 - np.array(list(_evaluate_corruptions(pack, list(best_weights), source)))
        for (arrays, fields), network_errors in zip(evaluations.values(), errors.T, strict=True):
            arrays["corruption_error"] = network_errors.reshape(-1, len(SEVERITIES)).copy()
            fields["mce"] = float(arrays["corruption_error"].mean())
    return evaluations


def _evaluate_corruptions(
    pack: Pack, networks: list[nn.Module], source: str
) -> Iterator[list[float]]:
    """Yield the networks' accuracies for each corruption at each severity."""
    from tuner.data.corruptions.datasets import iter_corrupted_test_sets
    from tuner.data.corruptions.functions import CORRUPTIONS_VERSION

    pipeline, dataset = pack.pipeline, pack.pipeline.dataset
    for name, severity, images in iter_corrupted_test_sets(source, dataset, pipeline.cache):
        cache_key = hash_json([dataset.digest, CORRUPTIONS_VERSION, source, name, severity])
        samples = pipeline.load_derived_samples(cache_key, images)
        logits = pack.predict_samples(samples, np.arange(len(images)), networks)
        yield [
            compute_accuracy(predictions, dataset.test.labels, pipeline.study.search.metric)
            for predictions in logits.argmax(2).cpu().numpy()
        ]


def create_model_metadata(pipeline: InputPipeline, trained: dict[str, Any]) -> ModelMetadata:
    """Describe the study's model for `model.json`. `trained` describes the weights' origin."""
    study = pipeline.study
    return ModelMetadata(
        study.model,
        pipeline.dataset.classes,
        list(pipeline.images.shape[1:]),
        pipeline.mean,
        pipeline.std,
        trained,
        preprocessing=asdict(pipeline.dataset.preprocessing),
        arguments=get_constructor_arguments(study.model, study.training.pretrained),
    )


def read_weights(path: Path) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in read_archive(path)[0].items()}


def verify_record(study: Study, dataset: Dataset, result_path: Path, weights_path: Path) -> None:
    """Raise InputError unless a confirm trial's weights reproduce its test predictions."""
    pipeline = InputPipeline(study, dataset, Path())
    weights = pipeline.get_backbone_weights() | read_weights(weights_path)
    model = restore_classifier(create_model_metadata(pipeline, {}), weights)
    verify_predictions(model, study, dataset, read_archive(result_path)[0])


@torch.no_grad()
def verify_predictions(
    model: Classifier, study: Study, dataset: Dataset, stored: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Return the class index that `model` predicts for each test image.

    Raises:
        InputError: If its probabilities differ from `stored`, a confirm trial's arrays.
    """
    model.to(select_local_device(study))
    images, indices = dataset.load_images(), dataset.test.indices
    batches = np.split(indices, range(_BATCH_SIZE, len(indices), _BATCH_SIZE))
    with use_evaluation_backend():
        probabilities = torch.cat([model.probabilities(list(images[b])) for b in batches]).numpy()
    top_classes, predictions = stored["test_top_class"].astype(np.int64), probabilities.argmax(1)
    errors = np.take_along_axis(probabilities, top_classes, 1) - stored["test_top_probability"]
    max_error, changed_count = np.abs(errors).max(), int((predictions != top_classes[:, 0]).sum())
    max_changed_count = max(2, _MAX_NEAR_TIE_FRACTION * len(indices))
    if not max_error <= _PROBABILITY_TOLERANCE or changed_count > max_changed_count:
        raise InputError(
            f"{study.model} does not reproduce the stored results of {study.name}: "
            f"{changed_count:,} of {len(indices):,} test predictions differ, and probabilities by "
            f"up to {max_error:.2f}. Its code, weights or libraries changed after training, or it "
            "is random in eval mode; restore them, or run the study under another name"
        )
    return predictions
