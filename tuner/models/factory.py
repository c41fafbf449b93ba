"""Building networks by name: built-in ones, timm's, torchvision's and the user's own."""

import hashlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tuner.errors import InputError, suggest_name
from tuner.models import architectures
from tuner.models.architectures import InputShape
from tuner.user_code import is_code_reference, load_reference, unload_reference


def get_logits(output: Any) -> Tensor:
    """Accept a tensor, an object with `.logits`, or a tuple whose first item is the main head."""
    if isinstance(output, Tensor):
        return output
    return output.logits if hasattr(output, "logits") else output[0]


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Hash names, shapes, dtypes and values, independently of device and memory format."""
    state = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        state.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
        state.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return state.hexdigest()[:20]


def hash_initial_weights(reference: str, class_count: int, shape: InputShape) -> str:
    """Hash the weights that the user's function loads or sets, and the shapes of the others.

    Values that depend on the seed are excluded: they differ between CPU types and torch releases.
    """
    unload_reference(reference)
    tensors = build_model(reference, class_count, shape, seed=0).state_dict()
    reseeded = build_model(reference, class_count, shape, seed=1).state_dict()
    for name, tensor in tensors.items():
        if not torch.equal(tensor.nan_to_num(), reseeded[name].nan_to_num()):
            tensors[name] = torch.tensor(tensor.shape)
    return hash_tensors(tensors)


def find_last_linear(network: nn.Module) -> tuple[str, nn.Linear]:
    """Return the submodule path and the layer of a network's classifier."""
    for path, layer in reversed(list(network.named_modules())):
        if isinstance(layer, nn.Linear):
            return path, layer
    raise InputError("model does not end in a linear layer to replace; choose one that does")


IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def get_pretraining_statistics(model: str) -> tuple[list[float], list[float]]:
    """Return the mean and standard deviation that the network's inputs were normalised by."""
    if model.startswith("torchvision/") and (weights := _find_default_weights(model)):
        transforms = weights.transforms()
        return list(transforms.mean), list(transforms.std)
    if model.startswith("timm/"):
        import timm

        if config := timm.get_pretrained_cfg(model.removeprefix("timm/")):
            return list(config.mean), list(config.std)
    return IMAGENET


def get_interpolation(model: str) -> str:
    """Return the resampling filter that the network was pretrained with; bicubic if unknown."""
    if model.startswith("torchvision/") and (weights := _find_default_weights(model)):
        return str(weights.transforms().interpolation.value)
    if model.startswith("timm/"):
        import timm

        if (name := model.removeprefix("timm/")) in timm.list_pretrained() + timm.list_models():
            config = timm.get_pretrained_cfg(name)
            return str(config.interpolation) if config else "bicubic"
    return "bicubic"


def get_constructor_arguments(model: str, pretrained: bool) -> dict[str, Any] | None:
    """Return the arguments that build a pretrained torchvision network without its weights.

    None for any other model, whose architecture does not depend on `pretrained`.
    """
    if not (pretrained and model.startswith("torchvision/")):
        return None
    name, metadata = model.removeprefix("torchvision/"), _find_default_weights(model).meta
    arguments: dict[str, Any] = {"num_classes": len(metadata["categories"])}
    if name in ("googlenet", "inception_v3"):
        has_auxiliary_head = name == "inception_v3"
        arguments |= {"transform_input": True, "aux_logits": has_auxiliary_head}
        arguments["init_weights"] = False
    elif name.startswith("vit_"):
        arguments["image_size"] = metadata["min_size"][0]
    return arguments


def build_from_arguments(model: str, class_count: int, arguments: dict[str, Any]) -> nn.Module:
    """Construct a torchvision network, and replace its last linear layer."""
    from torchvision import models

    network: nn.Module = models.get_model(model.removeprefix("torchvision/"), **arguments)
    path, head = find_last_linear(network)
    network.set_submodule(path, nn.Linear(head.in_features, class_count))
    return network


def _find_default_weights(model: str) -> Any:
    from torchvision import models

    name = model.removeprefix("torchvision/")
    return models.get_model_weights(name).DEFAULT if name in models.list_models(models) else None


def _build_timm_model(
    name: str, class_count: int, shape: InputShape, pretrained: bool
) -> nn.Module:
    import timm

    pretrained_names = timm.list_pretrained()
    if name not in pretrained_names and name not in timm.list_models():
        raise InputError(
            f"model is timm/{name}, which timm lacks; {suggest_name(name, pretrained_names)}"
        )
    config = timm.get_pretrained_cfg(name)
    size: dict[str, Any] = {"img_size": shape[1:]} if config and config.fixed_input_size else {}
    return timm.create_model(name, pretrained, num_classes=class_count, **size)


def _build_torchvision_model(
    name: str, class_count: int, shape: InputShape, pretrained: bool
) -> nn.Module:
    from torchvision import models

    if name not in (model_names := models.list_models(models)):
        fix = suggest_name(name, model_names)
        raise InputError(f"model is torchvision/{name}, which torchvision lacks; {fix}")
    if pretrained:
        return build_from_arguments(name, class_count, {"weights": "DEFAULT"})
    return models.get_model(name, num_classes=class_count)


NETWORKS = {
    "linear": architectures.build_linear,
    "mlp": architectures.build_mlp,
    "fashion-cnn": architectures.build_fashion_cnn,
    "cnn8": architectures.build_cnn8,
    "wrn-40-2": architectures.build_wrn_40_2,
    "resnet34": architectures.build_resnet34,
    "resnet34-cifar": architectures.build_resnet34_cifar,
}


def build_model(
    model: str, class_count: int, shape: InputShape, pretrained: bool = False, seed: int = 0
) -> nn.Module:
    """Return the network that a study's `model` names. Its initial weights depend only on `seed`.

    Raises:
        InputError: If the name is unknown, or the user's function returns no module.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if model in NETWORKS:
            return NETWORKS[model](class_count, shape)
        if not is_code_reference(model):
            hub, _, name = model.partition("/")
            build_hub_model = _build_timm_model if hub == "timm" else _build_torchvision_model
            return build_hub_model(name, class_count, shape, pretrained)
        function = load_reference(model)
        accepts_shape = "shape" in inspect.signature(function).parameters
        network = function(class_count, shape=shape) if accepts_shape else function(class_count)
    if not isinstance(network, nn.Module):
        raise InputError(f"{model} returned {type(network).__name__}; return a torch.nn.Module")
    return network.float()
