"""Stratified splitting that keeps each group (duplicates, or rows of `data.group`) in one split."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tuner.errors import InputError
from tuner.spec.schema import Data

SplitIndices = dict[str, np.ndarray]
"""Sample indices by split name."""

_MIN_SAMPLE_COUNT = 10
_LARGE_SAMPLE_COUNT = 10_000


def compute_group_ids(hashes: np.ndarray, group_names: Sequence[str]) -> np.ndarray:
    """Return a group ID below the sample count for each sample.

    Two samples are linked if they have equal rows in `hashes` or the same non-empty group name. A
    group is a connected component of these links.
    """
    order = np.lexsort(hashes.T)
    is_duplicate = (hashes[order[1:]] == hashes[order[:-1]]).all(axis=1)
    first_indices: dict[str, int] = {}
    edges = [(i, first_indices.setdefault(name, i)) for i, name in enumerate(group_names) if name]
    edges += zip(order[1:][is_duplicate].tolist(), order[:-1][is_duplicate].tolist(), strict=True)
    if not edges:
        return np.arange(len(hashes))
    from scipy.sparse import coo_array, csgraph  # Slow to import, and most data has no links.

    graph = coo_array((np.ones(len(edges)), tuple(np.transpose(edges))), (len(hashes),) * 2)
    return csgraph.connected_components(graph, directed=False)[1]


def renumber_groups(group_ids: np.ndarray) -> np.ndarray:
    """Replace each group ID with the index of its first occurrence, making the IDs canonical."""
    _, first_indices, inverse = np.unique(group_ids, return_index=True, return_inverse=True)
    return first_indices[inverse]


def choose_stratified(
    labels: np.ndarray, count: int, rng: np.random.Generator, leave_one: bool = False
) -> np.ndarray:
    """Return a mask that selects `count` samples in proportion to the class sizes.

    If `leave_one` is true, one sample of each class stays unselected, so fewer may be selected.
    """
    class_sizes = np.bincount(labels)
    shuffled = rng.permutation(len(labels))
    order = shuffled[np.argsort(labels[shuffled], kind="stable")]
    class_size = np.repeat(class_sizes, class_sizes)
    rank = np.arange(len(labels)) - np.repeat(np.cumsum(class_sizes) - class_sizes, class_sizes)
    # One sample of each class comes first, and the rest follow Sainte-Laguë apportionment.
    priority = np.where(rank == 0, -class_size, (rank + 0.5) / class_size)
    by_priority = np.lexsort((shuffled[order], priority))
    if leave_one:
        is_eligible = (rank < class_size - 1)[by_priority]
        by_priority = by_priority[is_eligible]
    chosen = by_priority[:count]
    return np.isin(np.arange(len(labels)), order[chosen])


def hold_out_stratified(
    labels: np.ndarray, group_ids: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask of about `count` samples that divides no group and exhausts no class."""
    mask = choose_stratified(labels, count, rng, leave_one=True)
    unique_ids, group_ids = np.unique(group_ids, return_inverse=True)
    if len(unique_ids) == len(labels):
        return mask

    class_counts: list[Counter[int]] = [Counter() for _ in unique_ids]
    for group, label in zip(group_ids.tolist(), labels.tolist(), strict=True):
        class_counts[group][label] += 1
    remaining = np.bincount(labels).tolist()
    deficit = np.bincount(labels[mask], minlength=len(remaining)).tolist()
    is_selected = np.zeros(len(unique_ids), bool)

    def compute_gain(group: int) -> int:
        """Return the decrease in squared class deficits if `group` were selected."""
        return sum(n * (2 * deficit[label] - n) for label, n in class_counts[group].items())

    def is_selectable(group: int) -> bool:
        counts = class_counts[group].items()
        return not is_selected[group] and all(n < remaining[label] for label, n in counts)

    def select_group(group: int) -> None:
        is_selected[group] = True
        for label, n in class_counts[group].items():
            deficit[label] -= n
            remaining[label] -= n

    order = rng.permutation(len(unique_ids)).tolist()
    # Select the groups that fit within the deficits, then those that overshoot but still gain.
    for group in order:
        if all(n <= deficit[label] for label, n in class_counts[group].items()):
            select_group(group)
    for group in order:
        if compute_gain(group) > 0 and is_selectable(group):
            select_group(group)
    if not is_selected.any() and (candidates := list(filter(is_selectable, order))):
        select_group(max(candidates, key=compute_gain))
    return is_selected[group_ids]


def assign_folds(labels: np.ndarray, group_ids: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each sample's fold index. The folds are stratified, and divide no group."""
    folds, rng = np.zeros(len(labels), int), np.random.default_rng(0)
    for fold in range(fold_count - 1, 0, -1):
        pool = np.flatnonzero(folds == 0)
        groups, count = renumber_groups(group_ids[pool]), len(pool) // (fold + 1)
        mask = hold_out_stratified(labels[pool], groups, count, rng)
        folds[pool[mask]] = fold
    return folds


def remove_leaks(splits: SplitIndices, group_ids: np.ndarray) -> tuple[SplitIndices, SplitIndices]:
    """Remove each sample whose group also occurs in a later split.

    Returns:
        The remaining indices and the removed indices, both by split.

    Raises:
        InputError: If a split would become empty.
    """
    kept, removed = {}, {}
    is_claimed = np.zeros(len(group_ids), bool)
    for split, indices in reversed(splits.items()):
        is_leak = is_claimed[group_ids[indices]]
        if is_leak.all():
            raise InputError(
                f"every {split} image is also in another split, or shares a group with one "
                "that is; use different images for each split"
            )
        kept[split], removed[split] = indices[~is_leak], indices[is_leak]
        is_claimed[group_ids[indices]] = True
    return kept, removed


def assign_splits(
    source_splits: SplitIndices, labels: np.ndarray, group_ids: np.ndarray, data: Data, seed: int
) -> SplitIndices:
    """Return all three splits, holding those that `source_splits` lacks out of its training split.

    `data.limit` and `data.test_limit` are applied, and the order within each split is preserved.

    Raises:
        InputError: If there are too few samples or groups to split, or `data.limit` is too low.
    """
    splits, pool = dict(source_splits), source_splits["train"]
    missing = [split for split in ("test", "validation") if split not in source_splits]
    class_sizes = np.bincount(labels[pool])
    if missing and (len(pool) < _MIN_SAMPLE_COUNT or np.sum(class_sizes > len(missing)) < 2):
        raise InputError(
            f"data.source is {data.source}, whose {len(pool):,} training images are too few to "
            f"split; give at least {_MIN_SAMPLE_COUNT}, with {len(missing) + 1} or more in each "
            "of two classes"
        )
    if data.limit is not None and data.limit < (class_count := np.count_nonzero(class_sizes)):
        raise InputError(f"data.limit is {data.limit}; give at least {class_count}, one per class")

    count = compute_holdout_size(len(pool), data) if missing else 0
    for split in missing:
        rng = np.random.default_rng([seed, int(split == "test")])
        mask = hold_out_stratified(labels[pool], renumber_groups(group_ids[pool]), count, rng)
        if not mask.any():
            groups = f"each {data.group} (data.group)" if data.group else "duplicates"
            raise InputError(
                f"no {split} images can be held out of {data.source} while keeping {groups} "
                f"together and every class in training; add images, or set data.{split}"
            )
        splits[split], pool = pool[mask], pool[~mask]
    if data.limit is not None:
        is_kept = choose_stratified(labels[pool], data.limit, np.random.default_rng([seed, 2]))
        pool = pool[is_kept]
    if data.test_limit is not None:
        # The subset is independent of `seed`, like the complete test set of a source.
        subset = np.random.default_rng(0).permutation(len(splits["test"]))[: data.test_limit]
        splits["test"] = splits["test"][np.sort(subset)]
    return splits | {"train": pool}


def compute_holdout_size(sample_count: int, data: Data) -> int:
    """Return the size of each split that is held out of `sample_count` training samples."""
    is_small = min(sample_count, data.limit or sample_count) < _LARGE_SAMPLE_COUNT
    fraction = data.holdout or (0.2 if is_small else 0.1)
    size = sample_count * fraction
    if data.limit is not None:
        size = min(size, data.limit * fraction / (1 - fraction))
    return max(1, math.ceil(round(size, 6)))
