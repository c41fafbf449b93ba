"""An exported model: its metadata, its preprocessing, and loading it from its directory."""

import functools
import json
import os
import site
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from tuner.data.images import Preprocessing, convert_image, convert_to_pillow, open_image
from tuner.errors import InputError
from tuner.fileio import FORMAT_VERSION, check_format_version
from tuner.models.factory import build_from_arguments, build_model, get_logits
from tuner.user_code import is_code_reference

# Module, function name and the name of its path parameter.
_LOADERS = (
    (torch, "load", "f"),
    (safetensors.torch, "load_file", "filename"),
    (np, "load", "file"),
)


@contextmanager
def redirect_checkpoints(translate_path: Callable[[Path], Path]) -> Iterator[None]:
    """Pass the path of each loader call through `translate_path`, unless a library makes the call.

    The loaders are patched for the whole process, so this is not thread-safe.
    """
    library_directories = (*site.getsitepackages(), site.getusersitepackages())
    originals = [getattr(module, name) for module, name, _ in _LOADERS]
    is_active = True

    def wrap_loader(loader: Callable[..., Any], parameter: str) -> Callable[..., Any]:
        @functools.wraps(loader)
        def load(*args: Any, **kwargs: Any) -> Any:
            file = args[0] if args else kwargs.pop(parameter)
            is_library = sys._getframe(1).f_code.co_filename.startswith(library_directories)
            if is_active and not is_library and isinstance(file, str | os.PathLike):
                file = translate_path(Path(file))
            return loader(file, *args[1:], **kwargs)

        return load

    for (module, name, parameter), loader in zip(_LOADERS, originals, strict=True):
        setattr(module, name, wrap_loader(loader, parameter))
    try:
        yield
    finally:
        # `from torch import load` keeps a wrapper alive.
        is_active = False
        for (module, name, _), loader in zip(_LOADERS, originals, strict=True):
            setattr(module, name, loader)


class Normalizer:
    """Pixels (n, H, W, C) from 0 to 255 -> inputs (n, channels, H, W), channels-last in memory.

    Grey images are spread over as many channels as `mean` has.
    """

    def __init__(self, mean: list[float], std: list[float], device: torch.device) -> None:
        self.mean, self.std = mean, std
        mean_tensor = torch.tensor(mean, device=device)
        std_tensor = torch.tensor(std, device=device)
        self._scale, self._shift = 1 / (255 * std_tensor), -mean_tensor / std_tensor

    def __call__(self, pixels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.addcmul(self._shift, pixels, self._scale).to(dtype).permute(0, 3, 1, 2)


METADATA_FILE, WEIGHTS_FILE, SOURCE_FILE = "model.json", "model.safetensors", "network.py"
CHECKPOINT_DIRECTORY = "checkpoints"
ImageInput = str | Path | Image.Image | np.ndarray
BATCH_SIZE = 64


@dataclass(frozen=True)
class ModelMetadata:
    """The content of `model.json`. The field names are its keys."""

    model: str
    classes: list[str]
    image_shape: list[int]
    """Height, width and channels; or, for a model of feature vectors, their length alone."""
    mean: list[float]
    std: list[float]
    trained: dict[str, Any]
    """The study, the loss, the seed, the epoch and the accuracy of these very weights."""
    format: int = FORMAT_VERSION
    preprocessing: dict[str, Any] | None = None
    """The fields of the data set's `Preprocessing`. None in format 1."""
    arguments: dict[str, Any] | None = None
    """The constructor arguments of a pretrained torchvision network."""
    files: list[str] = field(default_factory=list)
    """The model's other files, relative to its directory. Empty in format 1."""
    onnx: dict[str, Any] | None = None
    """The inputs, outputs and preprocessing steps of `model.onnx`, if it was written."""

    @property
    def is_features(self) -> bool:
        return len(self.image_shape) == 1


class Classifier(nn.Module):
    """`predict` takes files or images. Calling it takes what `preprocess` gives, for logits."""

    def __init__(self, metadata: ModelMetadata, network: nn.Module) -> None:
        super().__init__()
        self.metadata, self.classes, self.network = metadata, metadata.classes, network

    def forward(self, inputs: Tensor) -> Tensor:
        return get_logits(self.network(inputs))

    def preprocess(self, images: Iterable[ImageInput] | ImageInput) -> Tensor:
        """Return the network's inputs, (n, channels, H, W), on its device."""
        device = next(self.parameters()).device
        mean, std = self.metadata.mean, self.metadata.std
        batch = np.stack([self.load_sample(image) for image in self.list_samples(images)])
        if self.metadata.is_features:
            return torch.from_numpy((batch - mean) / std).float().to(device)
        return Normalizer(mean, std, device)(torch.from_numpy(batch).to(device))

    @torch.no_grad()
    def probabilities(self, images: Iterable[ImageInput] | ImageInput) -> Tensor:
        """Return probabilities (n, classes). An array of (H, W) or (H, W, C) is one image."""
        batches = batched(self.list_samples(images), BATCH_SIZE, strict=False)
        parts = [self(self.preprocess(batch)).softmax(1).cpu() for batch in batches]
        return torch.cat([torch.empty(0, len(self.classes)), *parts])

    def predict(self, images: Iterable[ImageInput] | ImageInput) -> list[str]:
        """Return the class name of each file, Pillow image, uint8 array or feature vector."""
        return [self.classes[index] for index in self.probabilities(images).argmax(1).tolist()]

    def list_samples(self, images: Iterable[ImageInput] | ImageInput) -> list[ImageInput]:
        """Return one sample, or a batch of them, as a list."""
        if self.metadata.is_features and isinstance(images, np.ndarray):
            return list(np.atleast_2d(images))
        if isinstance(images, np.ndarray) and images.dtype.kind in "buif":
            # The last axis is a width only if it cannot be channels, or if it fits the model.
            is_grey_batch = images.ndim == 3 and (
                images.shape[2] not in (1, 3, 4)
                or [*images.shape[1:], 1] == self.metadata.image_shape
            )
            return list(images) if is_grey_batch or images.ndim > 3 else [images]
        return [images] if isinstance(images, str | Path | Image.Image) else list(images)

    def load_sample(self, image: ImageInput) -> np.ndarray:
        """Return an image's resized uint8 pixels, or a feature vector as float32.

        Raises:
            InputError: If `image` cannot be read, or is not what the model takes.
        """
        if self.metadata.is_features:
            features = np.asarray(image)
            has_shape = list(features.shape) == self.metadata.image_shape
            if not (has_shape and features.dtype.kind in "buif" and np.isfinite(features).all()):
                raise InputError(
                    f"the model takes rows of {self.metadata.image_shape[0]} finite numbers, "
                    f"as an array or a .npy file; it was given {str(image)[:80]}"
                )
            return features.astype(np.float32)
        height, width, channels = self.metadata.image_shape
        preprocessing = Preprocessing(**self.metadata.preprocessing or {})
        if isinstance(image, str | Path):
            with open_image(str(image)) as opened:
                return convert_image(opened, (height, width, channels), preprocessing)
        if isinstance(image, np.ndarray):
            array = image
            try:
                image = convert_to_pillow(array)
            except TypeError:
                raise InputError(
                    f"an array of {array.dtype} {array.shape} is not an image; give uint8"
                ) from None
        return convert_image(image, (height, width, channels), preprocessing)


def load_model(folder: str | Path) -> Classifier:
    """Load a directory that `tuner model` wrote. Python files in it are run.

    Returns:
        A torch module in eval mode, with `predict`, `probabilities` and `preprocess`.

    Raises:
        InputError: If the directory holds no readable model.
    """
    root = Path(folder).absolute()
    try:
        stored = json.loads((root / METADATA_FILE).read_bytes())
        check_format_version(stored["format"], str(root / METADATA_FILE))
        metadata, weights = ModelMetadata(**stored), load_file(root / WEIGHTS_FILE)
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        fix = "write one with: tuner model NAME -o DIR"
        raise InputError(f"{folder} holds no readable model ({error}); {fix}") from None
    if not is_code_reference(metadata.model):
        return restore_classifier(metadata, weights)

    def find_checkpoint(path: Path) -> Path:
        copy = root / CHECKPOINT_DIRECTORY / path.name
        return copy if copy.is_file() else path

    with redirect_checkpoints(find_checkpoint):
        return restore_classifier(metadata, weights, root)


def restore_classifier(
    metadata: ModelMetadata, weights: Mapping[str, Tensor], directory: Path = Path()
) -> Classifier:
    network = build_network(metadata, directory)
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"the weights do not fit the network {metadata.model}: {cause}") from error
    return Classifier(metadata, network).eval()


def build_network(metadata: ModelMetadata, directory: Path = Path()) -> nn.Module:
    """Build the untrained network. A relative `file.py:name` is resolved against `directory`."""
    if metadata.arguments is not None:
        with torch.random.fork_rng(devices=[]):
            return build_from_arguments(metadata.model, len(metadata.classes), metadata.arguments)
    model = str(directory / metadata.model) if is_code_reference(metadata.model) else metadata.model
    # `mean` has a value for each input channel, or for each feature.
    shape: Any = (len(metadata.mean), *metadata.image_shape[:-1])
    return build_model(model, len(metadata.classes), shape)
