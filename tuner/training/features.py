"""Features from a frozen backbone, on which each trial trains a linear head."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from tuner.data.cache import iter_fill_shared_arrays
from tuner.models.factory import find_last_linear, hash_tensors
from tuner.training.device import compute_logits, copy_to_device, use_evaluation_backend

_IMAGES_PER_FILE = {"cpu": 64, "cuda": 1024}
_BATCH_SIZES = {"cpu": 16, "cuda": 256}
_HEAD_L2_PENALTY = 0.1
_HEAD_MAX_ITERATIONS = 50


class FrozenBackbone:
    """A network without its last linear layer, and a disk cache of its outputs.

    The cache is keyed by sample ID, so an image is embedded once, whichever data sets contain it.
    Each file holds a structured array with the fields `id` and `features`.
    """

    def __init__(
        self,
        network: nn.Module,
        normalizer: Callable[[Tensor, torch.dtype], Tensor],
        image_shape: tuple[int, ...],
        dtype: torch.dtype,
        cache: Path,
    ) -> None:
        self.head_path, head = find_last_linear(network)
        self.device, self.dtype, self.width = head.weight.device, dtype, head.in_features
        network.set_submodule(self.head_path, nn.Identity())
        self.network, self.normalizer = network.eval(), normalizer
        self.batch_size = _BATCH_SIZES[self.device.type]
        self._image_shape, self._cache = image_shape, cache

    @cached_property
    def _directory(self) -> Path:
        # The features of a fixed image cover what no digest of the weights does: the code, the
        # normalization, the image size, the arithmetic and the library versions.
        probe = np.random.default_rng(0).integers(0, 256, (1, *self._image_shape), np.uint8)
        tensors = {"probe": torch.from_numpy(self.compute_features(probe))}
        return self._cache / hash_tensors(self.network.state_dict() | tensors)

    def iter_extraction(
        self, images: np.ndarray, indices: np.ndarray, sample_ids: np.ndarray, group: str = ""
    ) -> Iterator[tuple[int, int]]:
        """Add the missing features of `images[indices]` to the cache, dividing them among workers.

        `sample_ids` has an entry for each of `images`. `group` is a subdirectory for images that
        no other set shares. Yields how many missing images are done, and their total.
        """
        cached_ids = [np.array(records["id"]) for records in self._iter_records(group)]
        ids, positions = np.unique(sample_ids[indices], return_index=True)
        is_missing = ~np.isin(ids, np.concatenate([ids[:0], *cached_ids]))
        missing = indices[positions[is_missing]]
        # The order is by ID, so a worker that starts later finds the same chunks, minus some.
        size = _IMAGES_PER_FILE[self.device.type]
        chunks = [missing[start : start + size] for start in range(0, len(missing), size)]
        paths = [
            self._directory / group / f"{_hash_ids(sample_ids[chunk])}.npy" for chunk in chunks
        ]

        def compute_records(index: int) -> np.ndarray:
            chunk = chunks[index]
            records = np.empty(len(chunk), [("id", ids.dtype), ("features", "f4", (self.width,))])
            records["id"], records["features"] = (
                sample_ids[chunk],
                self.compute_features(images[chunk]),
            )
            return records

        if chunks:
            yield 0, len(missing)
            for _ in iter_fill_shared_arrays(paths, compute_records):
                done_count = sum(len(c) for c, p in zip(chunks, paths, strict=True) if p.exists())
                yield done_count, len(missing)
            yield len(missing), len(missing)

    def load_features(
        self, images: np.ndarray, indices: np.ndarray, sample_ids: np.ndarray, group: str = ""
    ) -> np.ndarray:
        """Return float32 features (len(images), width). Rows that are not in `indices` are 0."""
        deque(self.iter_extraction(images, indices, sample_ids, group), maxlen=0)
        ids, inverse = np.unique(sample_ids[indices], return_inverse=True)
        unique_features = np.empty((len(ids), self.width), np.float32)
        for records in self._iter_records(group):
            positions = np.searchsorted(ids, records["id"]).clip(max=len(ids) - 1)
            is_needed = ids[positions] == records["id"]
            unique_features[positions[is_needed]] = records["features"][is_needed]
        features = np.zeros((len(images), self.width), np.float32)
        features[indices] = unique_features[inverse]
        return features

    @torch.no_grad()
    def compute_features(self, images: np.ndarray) -> np.ndarray:
        """Run the backbone on uint8 `images` (n, H, W, C)."""
        batch_size, outputs = self.batch_size, []
        for start in range(0, len(images), batch_size):
            # A partial batch is padded, so that an image's features do not depend on its batch.
            rows = np.resize(np.arange(start, min(start + batch_size, len(images))), batch_size)
            inputs = self.normalizer(copy_to_device(images[rows], self.device), self.dtype)
            with use_evaluation_backend():
                outputs.append(compute_logits(self.network, inputs))
        return torch.cat(outputs)[: len(images)].cpu().numpy()

    def _iter_records(self, group: str) -> Iterator[np.ndarray]:
        return (
            np.load(path, mmap_mode="r") for path in sorted((self._directory / group).glob("*.npy"))
        )


def _hash_ids(ids: np.ndarray) -> str:
    return hashlib.sha256(ids.tobytes()).hexdigest()[:20]


class Standardizer:
    """Computes (features − mean) × scale."""

    def __init__(self, mean: ArrayLike, scale: ArrayLike, device: torch.device) -> None:
        self.mean, self.scale = (
            torch.tensor(values, dtype=torch.float32, device=device) for values in (mean, scale)
        )

    @classmethod
    def fit(cls, features: np.ndarray, device: torch.device) -> Self:
        """Center `features`, and scale them all by one factor to a mean square of 1.

        One learning rate then suits any backbone.
        """
        scale = 1 / max(float(np.sqrt(features.var(0).mean())), 1e-12)
        return cls(features.mean(0), scale, device)

    def __call__(self, features: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return ((features - self.mean) * self.scale).to(dtype)

    def fold_into(self, head: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the state dict of a linear layer that equals standardization and then `head`."""
        weight = head["weight"] * self.scale
        return {"weight": weight, "bias": head["bias"] - weight @ self.mean}


def fit_linear_head(
    features: np.ndarray,
    labels: np.ndarray,
    sample_weights: np.ndarray,
    class_count: int,
    device: torch.device,
) -> dict[str, Tensor]:
    """Return the state dict of an L2-regularized logistic regression on raw `features`."""
    standardizer = Standardizer.fit(features, device)
    inputs, targets = standardizer(copy_to_device(features, device)), copy_to_device(labels, device)
    weights = copy_to_device(sample_weights.astype(np.float32), device)
    head = create_zero_head(features.shape[1], class_count, device)
    optimizer = torch.optim.LBFGS(
        head.parameters(), max_iter=_HEAD_MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        losses = nn.functional.cross_entropy(head(inputs), targets, reduction="none")
        value = (weights * losses).mean() + _HEAD_L2_PENALTY / 2 * head.weight.square().sum()
        value.backward()
        return value

    optimizer.step(compute_objective)
    return standardizer.fold_into(head.state_dict())


def create_zero_head(width: int, class_count: int, device: torch.device) -> nn.Linear:
    head = nn.Linear(width, class_count, device=device)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head
