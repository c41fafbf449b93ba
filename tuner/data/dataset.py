"""A prepared data set: one array of images, and the indices and labels of each split."""

import os
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np

from tuner.data.images import Preprocessing, hash_samples
from tuner.data.splits import assign_folds
from tuner.fileio import read_archive, write_archive

SPLITS = ("train", "validation", "test")
Labels = Literal["clean", "noisy"]

# The names in `dataset.npz`, by attribute. Changing a stored name needs a migration.
_STORED_SPLIT_NAMES = {"indices": "rows", "labels": "labels", "source_labels": "original"}
_STORED_ARRAY_NAMES = ("hashes", "file_keys", "group_ids")
_FOLD_COUNT = 5
_STORED_METADATA_NAMES = (
    *("names", "classes", "validation_labels", "test_labels", "mean", "std"),
    *("realised_noise", "digest", "notices", "test_held_out", "corrections", "noise_digest"),
)


@dataclass(frozen=True)
class Split:
    """The samples of the training, validation or test split."""

    indices: np.ndarray
    """(n,) int64: indices into the data set's images."""
    labels: np.ndarray
    """(n,) int64: the labels used for training and scoring, including injected noise."""
    source_labels: np.ndarray
    """(n,) int64: the source's labels, before noise injection."""

    def __getitem__(self, rows: slice | np.ndarray) -> Split:
        return Split(*(array[rows] for array in vars(self).values()))

    def __add__(self, other: Split) -> Split:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Split(*map(np.concatenate, pairs))


@dataclass(frozen=True)
class Dataset:
    """A study's decoded images, splits and labels."""

    images_file: Path
    """A `.npy` file of uint8 (N, H, W, C), where C is 1 or 3, or of float32 features (N, D)."""
    names: list[str]
    """Each sample's file name, or its array and index, such as `x_train[0]`."""
    classes: list[str]
    train: Split
    validation: Split
    test: Split
    validation_labels: Labels
    test_labels: Labels
    mean: list[float]
    """The mean of each channel over the training images, scaled to [0, 1]; or of each feature."""
    std: list[float]
    realised_noise: float | None
    """The fraction of training and validation labels that noise injection made wrong."""
    digest: str
    """A hash of the pixels, splits and labels, independent of the source's format."""
    notices: list[str]
    """Messages for the user about samples that were skipped, merged or moved."""
    preprocessing: Preprocessing
    test_held_out: bool
    """Whether the test split was drawn from the training images because the source has none."""
    hashes: np.ndarray | None = None
    """(N, 2) uint64: the content hashes. Format 1 did not store them, so use `sample_ids`."""
    file_keys: np.ndarray | None = None
    """(N,) uint64: a hash of each image file's path, size and times, to detect unchanged files."""
    group_ids: np.ndarray | None = None
    """(N,): equal for samples that must stay in one split or fold. Older studies lack them."""
    stored_shape: tuple[int, ...] | None = None
    """The shape of one input. Format 1 did not store it, so use `input_shape`."""
    corrections: dict[str, str] = field(default_factory=dict)
    """The labels of `data.corrections` by sample name. An empty label removes the sample."""
    uncorrected_splits: dict[str, Split] = field(default_factory=dict)
    """The splits before `corrections` were applied. Empty if there are none."""
    noise_digest: str = ""
    """A hash of the settings and seed of injected synthetic noise. Empty if there is none."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        """(H, W, C) for images, or (D,) for features."""
        return self.stored_shape or self.load_images().shape[1:]

    @property
    def is_features(self) -> bool:
        """Whether the inputs are feature vectors rather than images."""
        return len(self.stored_shape or ()) == 1

    @cached_property
    def sample_ids(self) -> np.ndarray:
        """(N,) of dtype S16: a hash of each decoded input, independent of its name and label."""
        hashes = hash_samples(self.load_images()) if self.hashes is None else self.hashes
        return hashes.view("S16").ravel()

    @cached_property
    def rotations(self) -> list[Self]:
        """The copies that each validate on one part of the training split, and train on the rest.

        With this data set, they are the folds of a cross-validation. The parts are stratified, and
        divide no group.
        """
        train = self.train
        group_ids = train.indices if self.group_ids is None else self.group_ids[train.indices]
        folds = assign_folds(train.labels, group_ids, _FOLD_COUNT - 1)
        return [
            replace(self, train=train[folds != i] + self.validation, validation=train[folds == i])
            for i in np.unique(folds)
        ]

    def get_scored_labels(self, cross_validate: bool) -> np.ndarray:
        """Return the labels that a trial is scored on, with the validation split's first."""
        folds = [self, *(self.rotations if cross_validate else ())]
        return np.concatenate([fold.validation.labels for fold in folds])

    def load_images(self) -> np.ndarray:
        """Return all images or feature vectors as a read-only memory map."""
        return np.load(self.images_file, mmap_mode="r")

    def get_split(self, name: str) -> Split:
        """Return the split called `name`, which is one of SPLITS."""
        return {"train": self.train, "validation": self.validation, "test": self.test}[name]

    def get_uncorrected_split(self, name: str) -> Split:
        """Return the split called `name` as it would be without `data.corrections`."""
        return self.uncorrected_splits.get(name) or self.get_split(name)

    def save(self, path: Path) -> None:
        """Write everything except the images, which stay in the cache, to the archive `path`."""
        splits = {name: self.get_split(name) for name in SPLITS}
        splits |= {f"uncorrected_{name}": split for name, split in self.uncorrected_splits.items()}
        arrays = {
            f"{name}_{stored_name}": getattr(split, attribute)
            for name, split in splits.items()
            for attribute, stored_name in _STORED_SPLIT_NAMES.items()
        }
        arrays |= {
            name: x for name in _STORED_ARRAY_NAMES if (x := getattr(self, name)) is not None
        }
        metadata = {name: getattr(self, name) for name in _STORED_METADATA_NAMES}
        # The path is relative, so that TUNER_HOME can be moved or mounted elsewhere.
        metadata["images_file"] = os.path.relpath(self.images_file, path.parent)
        metadata |= {"preprocessing": asdict(self.preprocessing), "shape": self.stored_shape}
        write_archive(path, arrays, metadata)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read an archive that `save` wrote.

        Raises:
            CorruptFileError: If the file is missing or corrupt.
        """
        arrays, fields = read_archive(path)

        def read_splits(prefix: str) -> dict[str, Split]:
            return {
                name: Split(*(arrays[f"{prefix}{name}_{x}"] for x in _STORED_SPLIT_NAMES.values()))
                for name in SPLITS
                if f"{prefix}{name}_rows" in arrays
            }

        fields |= read_splits("") | {name: arrays.get(name) for name in _STORED_ARRAY_NAMES}
        fields["uncorrected_splits"] = read_splits("uncorrected_")
        fields["images_file"] = (path.parent / fields["images_file"]).resolve()
        # Format 1 has none of these keys.
        fields["stored_shape"] = tuple(fields.pop("shape", None) or ()) or None
        fields["preprocessing"] = Preprocessing(**fields.get("preprocessing", {}))
        fields.setdefault("test_held_out", fields["test_labels"] == "noisy")
        return cls(**fields)
