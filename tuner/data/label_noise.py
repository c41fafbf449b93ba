"""Label noise: synthetic noise from transition matrices, and CIFAR-N's human labels."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

from tuner.errors import InputError, suggest_name
from tuner.spec.schema import Noise

# CIFAR-10's truck → automobile, bird → airplane, cat ↔ dog and deer → horse, in the authors' order.
_TEN_CLASS_FLIPS = {9: 1, 2: 0, 3: 5, 5: 3, 4: 7}
_BLOCK_SIZE = 5
_DEFAULT_HUMAN_LABELS = {"cifar10": "worse_label", "cifar100": "noisy_label"}
# fmt: off
SUPERCLASS = np.array([
    4, 1, 14, 8, 0, 6, 7, 7, 18, 3, 3, 14, 9, 18, 7, 11, 3, 9, 7, 11,
    6, 11, 5, 10, 7, 6, 13, 15, 3, 15, 0, 11, 1, 10, 12, 14, 16, 9, 11, 5,
    5, 19, 8, 8, 15, 13, 14, 17, 18, 10, 16, 4, 17, 4, 2, 0, 17, 4, 18, 17,
    10, 3, 2, 12, 12, 16, 12, 1, 9, 19, 2, 10, 0, 1, 16, 12, 9, 13, 15, 13,
    16, 19, 2, 4, 6, 19, 5, 5, 8, 19, 18, 1, 2, 15, 6, 0, 17, 8, 14, 13,
])
"""CIFAR-100's coarse label for each fine one."""
# fmt: on


def build_transition_matrix(noise: Noise, class_count: int, source: str, seed: int) -> np.ndarray:
    """Return the matrix whose entry (i, j) is the probability that class i is labelled j.

    Args:
        noise: The study's `noise` section, of any kind except `human`.
        class_count: The number of rows and columns.
        source: The value of `data.source`, since some kinds are specific to CIFAR-100.
        seed: Selects the pairs of `superclass_pairs`.

    Raises:
        InputError: If the kind or `noise.matrix` does not fit the data set.
    """
    if noise.matrix is not None:
        return _normalize_matrix(noise.matrix, class_count)
    assert noise.rate is not None
    kind = "superclass" if (noise.kind, source) == ("asymmetric", "cifar100") else noise.kind
    _validate_kind(kind, class_count, source)
    identity, classes = np.eye(class_count), range(class_count)

    def mix_with_identity(targets: np.ndarray, rate: float = noise.rate) -> np.ndarray:
        return (1 - rate) * identity + rate * targets

    def build_flip_matrix(flips: dict[int, int]) -> np.ndarray:
        return mix_with_identity(identity[[flips.get(label, label) for label in classes]])

    match kind:
        case "symmetric":
            return mix_with_identity((1 - identity) / (class_count - 1))
        case "asymmetric" if class_count == 10:
            return build_flip_matrix(_TEN_CLASS_FLIPS)
        case "asymmetric":
            return build_flip_matrix({label: (label + 1) % class_count for label in classes})
        case "sequential":
            steps = (build_flip_matrix({old: new}) for old, new in _TEN_CLASS_FLIPS.items())
            return functools.reduce(np.matmul, steps)
        case "superclass":
            shares_superclass = np.equal.outer(SUPERCLASS, SUPERCLASS)
            return mix_with_identity((shares_superclass - identity) / (_BLOCK_SIZE - 1))
        case "superclass_pairs":
            members = np.argsort(SUPERCLASS, kind="stable").reshape(-1, _BLOCK_SIZE)
            pairs = np.random.default_rng([seed, 3]).permuted(members, axis=1)[:, :2].tolist()
            return build_flip_matrix({a: b for pair in pairs for a, b in (pair, pair[::-1])})
        case _:
            flips = {n: n - n % _BLOCK_SIZE + (n + 1) % _BLOCK_SIZE for n in classes}
            return build_flip_matrix(flips)


def flip_labels(
    labels: np.ndarray, matrix: np.ndarray, exact: bool, rng: np.random.Generator
) -> np.ndarray:
    """Return noisy labels sampled from the transition `matrix`.

    If `exact` is true, each class has exactly its flip rate of labels changed, rounded down. The
    random draws are independent of `matrix`, so a higher rate flips a superset of the samples.
    """
    flip_draws, target_draws = rng.random((2, len(labels)))
    noisy_labels = labels.copy()
    for label, row in enumerate(matrix):
        targets = np.flatnonzero((row > 0) & (np.arange(len(row)) != label))
        if not len(targets):
            continue
        cumulative = np.cumsum(row[targets])
        members, rate = np.flatnonzero(labels == label), cumulative[-1]
        if exact:
            count = math.floor(round(rate * len(members), 6))
            order = np.argsort(flip_draws[members], kind="stable")
            flipped = members[order][:count]
        else:
            is_flipped = flip_draws[members] < rate
            flipped = members[is_flipped]
        target_indices = np.searchsorted(cumulative, target_draws[flipped] * rate)
        noisy_labels[flipped] = targets[target_indices]
    return noisy_labels


def _validate_kind(kind: str, class_count: int, source: str) -> None:
    if kind.startswith("superclass") and source != "cifar100":
        requirement = "data.source: cifar100"
    elif kind == "sequential" and class_count != 10:
        requirement = f"10 classes, not {class_count}"
    elif kind == "block_cyclic" and class_count % _BLOCK_SIZE:
        requirement = f"a multiple of {_BLOCK_SIZE} classes, not {class_count}"
    else:
        return
    raise InputError(f"noise.kind is {kind}, which needs {requirement}; use asymmetric or matrix")


def _normalize_matrix(rows: list[list[float]], class_count: int) -> np.ndarray:
    if len(rows) != class_count or any(len(row) != class_count for row in rows):
        lengths = " or ".join(map(str, sorted({len(row) for row in rows}))) or "no"
        raise InputError(
            f"noise.matrix has {len(rows)} rows of {lengths} numbers; "
            f"give {class_count} rows of {class_count}, one for each class"
        )
    matrix = np.array(rows)
    totals = matrix.sum(axis=1)
    # The tolerance accepts thirds written as 0.33.
    if len(invalid := np.flatnonzero(np.abs(totals - 1) > 0.0101)):
        raise InputError(
            f"noise.matrix's row {invalid[0] + 1} sums to {totals[invalid[0]]:g}; expected 1"
        )
    return matrix / totals[:, None]


def load_human_labels(noise: Noise, source: str, clean_labels: np.ndarray) -> np.ndarray:
    """Return a human label from `noise.file` for each training image of CIFAR-10 or CIFAR-100.

    Raises:
        InputError: If the file is invalid, or its `clean_label` differs from `clean_labels`.
    """
    if source not in _DEFAULT_HUMAN_LABELS:
        raise InputError(
            f"noise.kind is human, but data.source is {source}; use cifar10 or cifar100"
        )
    label_sets = _load_label_sets(Path(str(noise.file)))
    if not np.array_equal(label_sets["clean_label"], clean_labels):
        raise InputError(
            f"noise.file is {noise.file}, whose clean_label does not match the labels of {source} "
            "image for image; use that data set's file, with its original Python batches"
        )
    name = noise.labels or _DEFAULT_HUMAN_LABELS[source]
    set_names = [key for key in label_sets if "coarse" not in key]
    if name not in set_names:
        raise InputError(
            f"noise.labels is {name}, which is not a set of {source} labels in {noise.file}; "
            f"{suggest_name(name, set_names)}"
        )
    labels = np.asarray(label_sets[name])
    if labels.shape != clean_labels.shape or not np.isin(labels, clean_labels).all():
        raise InputError(f"{name} in {noise.file} lacks a label per image; download it again")
    return labels.astype(np.int64)


def _load_label_sets(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise InputError(f"noise.file is {file}, which does not exist; check the path")
    import torch

    # The published files name NumPy's array builder by its path before NumPy 2.
    reconstruct = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [reconstruct, (reconstruct, "numpy.core.multiarray._reconstruct")]
    allowed += [np.ndarray, np.dtype, np.dtypes.Int64DType]
    try:
        with torch.serialization.safe_globals(allowed):
            label_sets = torch.load(file, map_location="cpu", weights_only=True)
        return {**label_sets, "clean_label": label_sets["clean_label"]}
    except Exception as error:  # torch's message would advise loading it unsafely.
        raise InputError(
            f"noise.file is {file}, which is not a file of label arrays ({type(error).__name__}); "
            "give CIFAR-10_human.pt or CIFAR-100_human.pt"
        ) from error
