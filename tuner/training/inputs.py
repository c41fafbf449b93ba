"""A study's samples on the training device, and their conversion to network inputs."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from tuner.data.cache import fill_shared_arrays
from tuner.data.dataset import SPLITS, Dataset
from tuner.fileio import hash_json
from tuner.metrics import compute_sample_weights
from tuner.models.classifier import Normalizer
from tuner.models.factory import IMAGENET, build_model, get_pretraining_statistics
from tuner.spec.defaults import HUB_PREFIXES
from tuner.spec.schema import Study
from tuner.training.device import CPU, DeviceArray, select_dtype, select_reduced_dtype
from tuner.training.features import FrozenBackbone, Standardizer, fit_linear_head


class InputPipeline:
    """Supplies the inputs of the network that trials train: images or feature vectors.

    Construction is cheap. Arrays and the backbone are loaded on first use, and a worker reuses
    them for all the packs of a study.
    """

    def __init__(
        self, study: Study, dataset: Dataset, cache: Path, device: torch.device = CPU
    ) -> None:
        self.study, self.dataset, self.cache, self.device = study, dataset, cache, device
        self.class_count = len(dataset.classes)
        self.images = dataset.load_images()
        """The uint8 images (N, H, W, C), or the float32 feature vectors (N, D)."""
        self.normalizer: Normalizer | Standardizer
        self.input_shape: tuple[int, ...]
        if dataset.is_features:
            # An export repeats these values, so they are rounded as training rounds them.
            self.mean, self.std = np.array([dataset.mean, dataset.std], np.float32).tolist()
            self.normalizer = Standardizer(self.mean, np.reciprocal(self.std), device)
            self.input_shape = self.images.shape[1:]
        else:
            self.mean, self.std = _get_channel_statistics(study, dataset)
            self.normalizer = Normalizer(self.mean, self.std, device)
            self.input_shape = (len(self.mean), *self.images.shape[1:3])
        training = study.training
        self.fits_head = (
            training.pretrained and training.head_init == "fitted" and not training.frozen
        )
        """Whether fine-tuning starts from `fitted_head`."""

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type of the inputs and activations. Weights and losses are float32."""
        return select_dtype(self.study, self.class_count, self.input_shape, self.device)

    @cached_property
    def samples(self) -> DeviceArray:
        """The inputs of the whole data set, or the frozen features of those in its splits."""
        array = self._load_features() if self.study.training.frozen else self.images
        return DeviceArray(array, self.device)

    @cached_property
    def transform(self) -> Normalizer | Standardizer:
        """The function from a batch of `samples` to network inputs."""
        if not self.study.training.frozen:
            return self.normalizer
        return Standardizer.fit(self.samples.array[self.dataset.train.indices], self.device)

    @cached_property
    def backbone(self) -> FrozenBackbone:
        """The study's model as a feature extractor."""
        is_reduced = self.device.type == "cuda" and self.study.training.precision == "auto"
        dtype = select_reduced_dtype(self.device) if is_reduced else torch.float32
        network, image_shape = self.build_full_network(seed=0), self.images.shape[1:]
        return FrozenBackbone(network, self.normalizer, image_shape, dtype, self.cache / "features")

    @cached_property
    def fitted_head(self) -> dict[str, Tensor]:
        """The weights of a last layer that is fitted to the backbone's training features."""
        train, is_balanced = self.dataset.train, self.study.training.sampling == "balanced"
        weights = compute_sample_weights(
            train.labels, "balanced_accuracy" if is_balanced else "accuracy"
        )
        features = self._load_features()[train.indices]
        return fit_linear_head(features, train.labels, weights, self.class_count, self.device)

    @cached_property
    def embedded_indices(self) -> np.ndarray:
        """The indices of the images whose features the study needs."""
        if self.study.training.frozen:
            return np.concatenate([self.dataset.get_split(name).indices for name in SPLITS])
        return self.dataset.train.indices if self.fits_head else np.empty(0, np.int64)

    @cached_property
    def rotations(self) -> list[InputPipeline]:
        """The pipelines of the other folds, which share this one's samples and their scaling."""
        folds = self.dataset.rotations if self.study.search.cross_validate else []
        pipelines = [InputPipeline(self.study, fold, self.cache, self.device) for fold in folds]
        for pipeline in pipelines:
            pipeline.samples, pipeline.transform = self.samples, self.transform
        return pipelines

    def iter_feature_extraction(self) -> Iterator[tuple[int, int]]:
        """Fill the feature cache, and yield the number of images that are done, and their total."""
        if len(self.embedded_indices) and not {"samples", "fitted_head"} & vars(self).keys():
            ids = self.dataset.sample_ids
            yield from self.backbone.iter_extraction(self.images, self.embedded_indices, ids)

    def _load_features(self) -> np.ndarray:
        ids = self.dataset.sample_ids
        return self.backbone.load_features(self.images, self.embedded_indices, ids)

    def build_full_network(self, seed: int) -> nn.Module:
        """Build the study's model on the device, with channels-last convolution weights."""
        pretrained = self.study.training.pretrained
        network = build_model(
            self.study.model, self.class_count, self.input_shape, pretrained, seed
        )
        for parameter in network.to(self.device).parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
        return network

    def get_backbone_weights(self) -> dict[str, Tensor]:
        """Return the weights that no trial trains."""
        return self.backbone.network.state_dict() if self.study.training.frozen else {}

    def load_derived_samples(self, cache_key: str, images: np.ndarray) -> DeviceArray:
        """Return corrupted `images`, or their features. `cache_key` identifies the images."""
        if self.study.training.frozen:
            indices = np.arange(len(images))
            ids = np.array([hash_json([cache_key, index]) for index in range(len(images))], "S16")
            images = self.backbone.load_features(images, indices, ids, cache_key)
        return DeviceArray(images, self.device)

    def get_split_samples(self, split_name: str) -> tuple[DeviceArray, np.ndarray]:
        """Return the array on which a split is evaluated, and the split's indices in it."""
        indices = self.dataset.get_split(split_name).indices
        if split_name == "validation" and self.study.search.images == "corrupted":
            return self._corrupted_validation, np.arange(len(indices))
        return self.samples, indices

    @cached_property
    def _corrupted_validation(self) -> DeviceArray:
        from tuner.data.corruptions.datasets import corrupt_validation_images
        from tuner.data.corruptions.functions import CORRUPTIONS_VERSION

        dataset, indices, seed = self.dataset, self.dataset.validation.indices, self.study.seed
        identity = [dataset.digest, CORRUPTIONS_VERSION, seed, dataset.images_file.name]
        cache_key = hash_json([*identity, indices.tolist()])
        path = self.cache / "corrupted-validation" / f"{cache_key}.npy"
        fill_shared_arrays([path], lambda _: corrupt_validation_images(self.images[indices], seed))
        return self.load_derived_samples(cache_key, np.load(path, mmap_mode="r"))


def _get_channel_statistics(study: Study, dataset: Dataset) -> tuple[list[float], list[float]]:
    """Return the mean and standard deviation of each input channel, on a scale of 0 to 1."""
    if study.training.normalize == "pretrained":
        is_torchvision = study.model.startswith("torchvision/")
        if is_torchvision and study.training.torchvision_normalization == "imagenet":
            return IMAGENET
        return get_pretraining_statistics(study.model)
    mean, std = dataset.mean, [max(value, 1e-3) for value in dataset.std]
    if study.training.normalize == "half":
        mean = std = [0.5] * len(mean)
    repeat_count = 3 // len(mean) if study.model.startswith(HUB_PREFIXES) else 1
    return mean * repeat_count, std * repeat_count
