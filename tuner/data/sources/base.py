"""What every reader returns: a source's splits, with labels read and pixels still unread."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from tuner.data.images import fingerprint_files
from tuner.data.text import normalize_text

Item = str | np.ndarray | Image.Image
"""One sample: an image's path, a uint8 (H, W, C) array, a Pillow image or a float32 (D,) array."""

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class SourceSplit:
    """The images that a source gives for one split."""

    names: list[str]
    labels: list[str]
    items: Callable[[], Iterable[Item]]
    fingerprint: Callable[[], str]
    """Changes whenever the pixels may have."""
    shapes: set[tuple[int, ...]] | None = None
    """The shapes that occur, or None if the items are paths, whose headers must be read."""
    groups: list[str] | None = None
    feature_names: list[str] | None = None
    """The headings of a feature table's columns."""

    @property
    def is_features(self) -> bool:
        """Whether the items are feature vectors rather than images."""
        return any(len(shape) == 1 for shape in self.shapes or ())

    @classmethod
    def from_files(
        cls, names: list[str], labels: list[str], paths: list[str], groups: list[str] | None = None
    ) -> SourceSplit:
        """Return the split whose images are the files at `paths`."""
        return cls(names, labels, lambda: paths, lambda: fingerprint_files(paths), groups=groups)

    def select(self, indices: Sequence[int]) -> SourceSplit:
        """Return the subset at `indices`, which must be in ascending order."""
        selected = set(indices)

        def filter_items[T](values: Iterable[T]) -> Iterable[T]:
            return (value for index, value in enumerate(values) if index in selected)

        names, labels = list(filter_items(self.names)), list(filter_items(self.labels))
        groups = self.groups and list(filter_items(self.groups))
        if self.shapes is None:
            paths = list(map(str, filter_items(self.items())))
            return self.from_files(names, labels, paths, groups)
        index_hash = hashlib.sha256(np.array(indices, "<i8").data).hexdigest()
        return replace(
            self,
            names=names,
            labels=labels,
            groups=groups,
            items=lambda: filter_items(self.items()),
            fingerprint=lambda: self.fingerprint() + index_hash,
        )


@dataclass(frozen=True)
class Source:
    """A source's splits, and notices of what its reader skipped or inferred."""

    parts: dict[str, SourceSplit]
    """By split, in the order train, validation, test."""
    notices: list[str] = field(default_factory=list)
    published_classes: list[str] | None = None
    """A built-in data set's classes, whose order is kept."""


def make_item_names(array_name: str, count: int) -> list[str]:
    """Return names such as `x_train[0]` for `count` images that have no file."""
    return [f"{array_name}[{index}]" for index in range(count)]


def parse_split_name(name: str) -> tuple[str | None, str]:
    """Find the split in a name such as `train_images` or `testLabels`.

    Returns:
        The split, or None unless `name` has exactly one; and the other words, in lower case.
    """
    words = re.findall(r"[^\W\d_]+|\d+", normalize_text(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    remainder = "".join(word for word in words if word not in SPLIT_NAMES)
    return splits.pop() if len(splits) == 1 else None, remainder
