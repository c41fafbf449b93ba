"""Default settings that depend on other settings, or on the training data."""

from collections.abc import Sequence
from typing import Any

# Label noise dilutes imbalance: 95:5 with 30% symmetric noise is observed as 2.1:1.
_MIN_IMBALANCE_RATIO = 1.5
_MIN_STEPS_PER_EPOCH = 4
_SMALL_SAMPLE_COUNT = 256

HUB_PREFIXES = ("timm/", "torchvision/")
_MODEL_BY_SOURCE = {"digits": "mlp", "fashion-mnist": "fashion-cnn", "cifar100": "resnet34-cifar"}
# A mirrored digit is another symbol, and the paper trains Fashion-MNIST without augmentation.
_UNAUGMENTED_SOURCES = ("digits", "fashion-mnist")
# Only these are known to keep their class when mirrored.
_FLIPPED_SOURCES = ("cifar10", "cifar100")

_MLP_RECIPE = {"epochs": 30, "lr": 0.05}
_SCRATCH_RECIPE = {"epochs": 60, "lr": 0.01}
_FROZEN_RECIPE = {"epochs": 20, "lr": 0.01, "batch_size": 64}
_FINE_TUNING_RECIPE = {
    "epochs": 10,
    "lr": 3e-4,
    "batch_size": 64,
    "optimizer": "adamw",
    "weight_decay": 0.05,
    "warmup_epochs": 1,
}
# DINOv2 loses its pretrained features at the learning rates that suit convolutional networks.
_DINOV2_FINE_TUNING_RECIPE = {"lr": 1e-5, "head_init": "fitted"}


def get_tuned_models(study: dict[str, Any]) -> list[Any]:
    """Return the list `search.tune.model` of an unvalidated study, or an empty list."""
    match study:
        case {"search": {"tune": {"model": list() as models}}} if not study.get("trainable"):
            return models
    return []


def apply_defaults(study: dict[str, Any]) -> dict[str, Any]:
    """Return an unvalidated `study` with its default model and recipe. Invalid parts are kept."""
    study = dict(study)
    data = study.get("data")
    source = str(data.get("source")) if isinstance(data, dict) else ""
    default_model = next(iter(get_tuned_models(study)), _MODEL_BY_SOURCE.get(source, "cnn8"))
    model = str(study.setdefault("model", str(default_model)))
    training = study.get("training", {})
    if not isinstance(training, dict):
        return study

    pretrained = training.get("pretrained", model.startswith(HUB_PREFIXES))
    recipe: dict[str, Any]
    if training.get("frozen") or model == "linear":
        recipe = _FROZEN_RECIPE
    elif pretrained:
        recipe = _FINE_TUNING_RECIPE | {
            "augment": "resized_crop" if source in _FLIPPED_SOURCES else "scale_crop"
        }
        if "dinov2" in model:
            recipe |= _DINOV2_FINE_TUNING_RECIPE
    elif model == "mlp":
        recipe = _MLP_RECIPE
    else:
        augment = "flip_crop" if source in _FLIPPED_SOURCES else "crop"
        recipe = _SCRATCH_RECIPE | {
            "augment": "none" if source in _UNAUGMENTED_SOURCES else augment
        }
    if pretrained:
        recipe = recipe | {"pretrained": True, "normalize": "pretrained"}
        if isinstance(data, dict):
            study["data"] = {"image_size": 224} | data
    return study | {"training": recipe | training}


def choose_data_defaults(class_counts: Sequence[int]) -> dict[str, Any]:
    """Return values by dotted key, for the keys that a new study leaves unset."""
    counts = [int(count) for count in class_counts if count > 0]
    defaults: dict[str, Any] = {}
    if counts and max(counts) > _MIN_IMBALANCE_RATIO * min(counts):
        defaults |= {"search.metric": "balanced_accuracy", "training.sampling": "balanced"}
    if sum(counts) < _SMALL_SAMPLE_COUNT:
        max_batch_size = max(sum(counts) // _MIN_STEPS_PER_EPOCH, 2)
        defaults["training.batch_size"] = 1 << (max_batch_size.bit_length() - 1)
    return defaults
