"""Encoding text labels as class indices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from tuner.data.sources.base import Source
from tuner.data.text import format_notice, format_truncated_list, normalize_text
from tuner.errors import InputError, suggest_name

MAX_CLASSES = 1000


@dataclass(frozen=True)
class EncodedLabels:
    """The class names of a source, and each sample's index into them."""

    names: list[str]
    labels: np.ndarray
    """(N,) int64: the class index of each sample of the source's parts, in order."""
    notices: list[str]


def encode_labels(source: Source, location: str) -> EncodedLabels:
    """Encode the labels of `source`, whose `data.source` value is `location`.

    Only the training labels define the classes, so test labels cannot change them.

    Raises:
        InputError: If the class count is out of range, or a label occurs only outside training.
    """
    counts = Counter(source.parts["train"].labels)
    names = source.published_classes or _get_class_names(counts)
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(
            f"data.source is {location}, whose training images have {len(names):,} different "
            f"labels ({format_truncated_list(names)}); give 2 to {MAX_CLASSES:,} classes, and "
            "check that the directories or the label column name them"
        )
    index_by_key = {get_class_key(name): index for index, name in enumerate(names)}
    indices: dict[str, int] = {}
    for split, part in source.parts.items():
        for label in dict.fromkeys(part.labels):
            if get_class_key(label) not in index_by_key:
                raise InputError(
                    f"the {split} image {part.names[part.labels.index(label)]} has the label "
                    f"{label!r}, which no training image has; {suggest_name(label, names[:50])} "
                    "(data.exclude_labels skips a label's images)"
                )
            indices[label] = index_by_key[get_class_key(label)]
    labels = [indices[label] for part in source.parts.values() for label in part.labels]
    merged = [f"{label!r} as {names[n]!r}" for label, n in indices.items() if label != names[n]]
    notices = format_notice("Labels that differ only in case or spaces were merged", merged)
    similar_names = _find_similar_names(names)
    notices += format_notice("Labels that look alike but stay separate classes", similar_names)
    return EncodedLabels(names, np.array(labels, np.int64), notices)


def find_excluded_labels(labels: Iterable[str], exclude_labels: list[str]) -> set[str]:
    """Return the `labels` that are spellings of a class in `exclude_labels`."""
    keys = set(map(get_class_key, exclude_labels))
    return {label for label in set(labels) if get_class_key(label) in keys}


def find_unlabelled_markers(labels: Iterable[str], train_labels: set[str]) -> set[str]:
    """Return the spellings of -1 in `labels` if `train_labels` are integers numbered from 0."""
    markers = {label for label in set(labels) if re.fullmatch(r"-1(\.0*)?", label.strip())}
    matches = [re.fullmatch(r"([0-9]+)(\.0*)?", label.strip()) for label in train_labels - markers]
    has_zero = any(match and not match[1].strip("0") for match in matches)
    return markers if has_zero and all(matches) else set()


def _normalize_label(label: str) -> str:
    return " ".join(unicodedata.normalize("NFC", label).split())


def get_class_key(label: str) -> str:
    """Return a key shared by all spellings of a class. Single letters stay case-sensitive."""
    return normalized if len(normalized := _normalize_label(label)) == 1 else normalize_text(label)


def _get_class_names(counts: Counter[str]) -> list[str]:
    """Return each class's most common spelling, in natural order (2 before 10)."""
    spellings: dict[str, Counter[str]] = {}
    for label, count in sorted(counts.items(), reverse=True):
        spellings.setdefault(get_class_key(label), Counter())[_normalize_label(label)] += count
    names = [variants.most_common(1)[0][0] for variants in spellings.values()]
    return sorted(names, key=_get_sort_key)


def _get_sort_key(name: str) -> tuple[list[str | int], str]:
    tokens = re.split(r"([0-9]+)", name.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name


def _find_similar_names(names: list[str]) -> list[str]:
    """Describe the class names that are numerically equal or differ only in punctuation."""
    by_key: dict[Decimal | str, list[str]] = {}
    for name in names:
        is_number = re.fullmatch(r"[+-]?[0-9]+(\.[0-9]*)?", name)
        key = Decimal(name) if is_number else re.sub(r"[\W_]", "", get_class_key(name)) or name
        by_key.setdefault(key, []).append(name)
    return [" and ".join(map(repr, variants)) for variants in by_key.values() if len(variants) > 1]
