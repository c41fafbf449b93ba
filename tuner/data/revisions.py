"""Relating a data set to its previous revision: matching samples and preserving their splits."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tuner.data.dataset import SPLITS, Dataset, Split
from tuner.data.images import hash_samples
from tuner.data.splits import (
    SplitIndices,
    compute_holdout_size,
    hold_out_stratified,
    renumber_groups,
)
from tuner.errors import InputError
from tuner.spec.schema import Data

# A sample's split code is an index into SPLITS, or one of these.
_UNUSED, _NEW = -1, -2
_MIN_LABEL_AGREEMENT = 0.8
_MAX_NEW_HOLDOUT_FRACTION = 1 / 3


@dataclass(frozen=True)
class Samples:
    """The attributes by which samples are recognized in another data set."""

    names: list[str]
    labels: list[str | None]
    """The source's class names. None if the sample is in no split."""
    ids: np.ndarray | None
    """Content hashes. None if they were not stored and the image cache was deleted."""
    shape: tuple[int, ...] | None
    inputs: np.ndarray | None

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Return the samples of `dataset`, with their labels before noise and corrections."""
        labels = np.full(len(dataset.names), None)
        for split in map(dataset.get_uncorrected_split, SPLITS):
            labels[split.indices] = np.array(dataset.classes, object)[split.source_labels]
        inputs = dataset.load_images() if dataset.images_file.exists() else None
        if inputs is None and dataset.hashes is None:
            return cls(dataset.names, labels.tolist(), None, None, None)
        return cls(dataset.names, labels.tolist(), dataset.sample_ids, dataset.input_shape, inputs)


def match_samples(old: Dataset, new: Dataset) -> np.ndarray:
    """Return, for each sample of `new`, the index of the same sample in `old`, or -1.

    Samples are matched one-to-one by content. Those left over, such as images that were saved
    again or decoded at another size, are matched if both their name and their label are equal.
    """
    return find_matches(Samples.from_dataset(old), Samples.from_dataset(new))


def find_matches(old: Samples, new: Samples) -> np.ndarray:
    """Implement `match_samples` for samples that have not been assigned to splits yet."""
    matches = np.full(len(new.names), -1)

    def match_keys(old_keys: Sequence[Hashable], new_keys: Sequence[Hashable]) -> np.ndarray:
        """Return `matches`, extended by pairing unmatched samples that have equal keys."""
        available: dict[Hashable, list[int]] = {}
        for index in np.flatnonzero(~np.isin(np.arange(len(old.names)), matches))[::-1].tolist():
            available.setdefault(old_keys[index], []).append(index)
        extended = matches.copy()
        for index in np.flatnonzero(matches < 0).tolist():
            if candidates := available.get(new_keys[index]):
                extended[index] = candidates.pop()
        return extended

    if old.ids is not None and (new_ids := _get_comparable_ids(new, old.shape)) is not None:
        old_keys, new_keys = old.ids.tolist(), new_ids.tolist()
        if old_keys == new_keys:
            return np.arange(len(new.names))
        # Among duplicates, prefer the sample with the same name, then the same label.
        for old_values, new_values in ((old.names, new.names), (old.labels, new.labels)):
            matches = match_keys(
                list(zip(old_keys, old_values, strict=True)),
                list(zip(new_keys, new_values, strict=True)),
            )
        matches = match_keys(old_keys, new_keys)

    by_name = match_keys(old.names, new.names)
    has_content_match = (matches >= 0).any()
    # An array index such as x_train[3] identifies a sample only if the whole array was recomputed.
    candidates = [
        index
        for index in np.flatnonzero(by_name != matches).tolist()
        if not (has_content_match and new.names[index].endswith("]"))
    ]
    pairs = [(old.labels[int(by_name[index])], new.labels[index]) for index in candidates]
    agrees = np.array([None in pair or pair[0] == pair[1] for pair in pairs], bool)
    known = [pair[0] == pair[1] for pair in pairs if None not in pair]
    if sum(known) >= _MIN_LABEL_AGREEMENT * len(known):
        # Without content hashes, a relabelled sample can be recognized only by its name.
        accepted = np.array(candidates, int)[agrees | (old.ids is None)]
        matches[accepted] = by_name[accepted]
    return matches


def _get_comparable_ids(samples: Samples, shape: tuple[int, ...] | None) -> np.ndarray | None:
    """Return the content hashes, for the channel count of `shape` if only that differs."""
    inputs = samples.inputs
    if inputs is None or shape is None or len(shape) < 3 or inputs.shape[1:] == shape:
        return samples.ids
    if inputs.shape[1:3] != shape[:2]:
        return None
    converted = (np.repeat(image[..., :1], shape[2], axis=2) for image in inputs)
    return hash_samples(converted).view("S16").ravel()


def get_split_codes(previous: Dataset, matches: np.ndarray) -> np.ndarray:
    """Return each current sample's split code in `previous`, given its index there."""
    codes = np.full(len(previous.names), _UNUSED)
    for code, name in enumerate(SPLITS):
        codes[previous.get_uncorrected_split(name).indices] = code
    return np.where(matches < 0, _NEW, codes[matches])


def extend_splits(
    source_splits: SplitIndices,
    labels: np.ndarray,
    group_ids: np.ndarray,
    data: Data,
    seed: int,
    previous_codes: np.ndarray,
) -> SplitIndices:
    """Return all three splits, with each known sample in its previous split.

    A new sample joins the split of its group. The other new samples fill the held-out splits up to
    their usual size, and then the training split. Splits that the source defines take precedence.

    Args:
        previous_codes: The result of `get_split_codes`. The other arguments are those of
            `assign_splits`.

    Raises:
        InputError: If a split would be empty.
    """
    splits, pool = dict(source_splits), source_splits["train"]
    missing = [split for split in ("test", "validation") if split not in source_splits]
    codes = previous_codes[pool]
    retained_codes = [_NEW, *map(SPLITS.index, missing)]
    if data.limit or (data.test_limit and "test" in missing):
        retained_codes.append(_UNUSED)
    codes[~np.isin(codes, retained_codes)] = 0
    group_codes = np.full(len(group_ids), _NEW)
    pool_groups = group_ids[pool]
    np.maximum.at(group_codes, pool_groups, codes)
    codes = np.where(codes == _NEW, group_codes[pool_groups], codes)

    max_count = math.ceil(np.sum(codes == _NEW) * max(data.holdout or 0, _MAX_NEW_HOLDOUT_FRACTION))
    for split in missing:
        code = SPLITS.index(split)
        count, candidates = compute_holdout_size(len(pool), data), np.flatnonzero(codes == _NEW)
        if kept_count := int(np.sum(codes == code)):
            limit = data.test_limit if split == "test" else None
            count = min(min(count, limit or count) - kept_count, max_count)
        elif len(candidates) <= 2 * count:
            candidates = np.flatnonzero(codes <= 0)
        if count > 0 and len(candidates):
            indices, rng = pool[candidates], np.random.default_rng([seed, int(split == "test")])
            groups = renumber_groups(group_ids[indices])
            mask = hold_out_stratified(labels[indices], groups, count, rng)
            # One large new group must not dominate a split that already has samples.
            if not kept_count or mask.sum() <= 2 * count:
                codes[candidates[mask]] = code
        splits[split] = pool[codes == code]
    splits["train"] = pool[np.isin(codes, (0, _NEW))]

    for split, limit in (("train", data.limit), ("test", data.test_limit)):
        if limit is not None and len(indices := splits[split]) > limit:
            is_other = previous_codes[indices] != SPLITS.index(split)
            order = np.lexsort((np.random.default_rng(0).random(len(indices)), is_other))
            splits[split] = indices[np.sort(order[:limit])]
    if empty := [split for split in SPLITS if not len(splits[split])]:
        raise InputError(
            f"data.source is {data.source}, which has no samples left for the {empty[0]} split; "
            "add samples, or start a study with another name"
        )
    return {split: splits[split] for split in SPLITS}


def restore_injected_labels(
    split: Split, classes: list[str], previous: Dataset, name: str, matches: np.ndarray
) -> Split:
    """Return `split` with the noisy labels that its samples had in the split `name` of `previous`.

    New samples, and samples whose source label changed, keep their newly drawn labels.
    """
    old = previous.get_uncorrected_split(name)
    index_by_class = {class_name: index for index, class_name in enumerate(classes)}
    translation = np.array([index_by_class.get(class_name, -1) for class_name in previous.classes])
    # The extra column is what a match of -1 selects.
    table = np.full((2, len(previous.names) + 1), -1)
    table[:, old.indices] = translation[[old.source_labels, old.labels]]
    previous_indices = matches[split.indices]
    source_labels, labels = table[:, previous_indices]
    is_unchanged = (source_labels == split.source_labels) & (labels >= 0)
    return Split(split.indices, np.where(is_unchanged, labels, split.labels), split.source_labels)


def describe_changes(old: Dataset, new: Dataset) -> str:
    """Return one line that counts the samples added, removed, relabelled and moved."""
    (old_codes, old_labels), (new_codes, new_labels) = map(_tabulate_samples, (old, new))
    matches = match_samples(old, new)
    shared = np.flatnonzero((matches >= 0) & (new_codes >= 0) & (old_codes[matches] >= 0))
    old_shared = matches[shared]
    counts = {
        "added": np.sum(new_codes >= 0) - len(shared),
        "removed": np.sum(old_codes >= 0) - len(shared),
        "relabelled": np.sum(new_labels[shared] != old_labels[old_shared]),
        "moved to another split": np.sum(new_codes[shared] != old_codes[old_shared]),
    }
    if old.hashes is not None and old.input_shape == new.input_shape:
        counts["edited"] = np.sum(new.sample_ids[shared] != old.sample_ids[old_shared])
    changes = [f"{count:,} {verb}" for verb, count in counts.items() if count]
    return f"Samples: {', '.join(changes) or 'none added, removed or relabelled'}."


def _tabulate_samples(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's split code and class name, after corrections."""
    codes, labels = np.full(len(dataset.names), _UNUSED), np.full(len(dataset.names), None)
    for code, split in enumerate(map(dataset.get_split, SPLITS)):
        codes[split.indices] = code
        labels[split.indices] = np.array(dataset.classes, object)[split.labels]
    return codes, labels
