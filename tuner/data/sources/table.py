"""A table with a row for each image: its file, its label, and optionally a split or group."""

import os
import re
from collections import Counter
from pathlib import Path

from tuner.data import classes
from tuner.data.sources.base import SPLIT_NAMES, Source, SourceSplit
from tuner.data.sources.image_paths import ImagePathResolver
from tuner.data.sources.table_columns import (
    Annotations,
    NotLabelTableError,
    make_multi_label_error,
    read_annotations,
)
from tuner.data.sources.table_formats import SUFFIXES
from tuner.data.text import format_notice, format_truncated_list, normalize_text
from tuner.errors import InputError
from tuner.spec.schema import Data

BLANK_LABELS = {"", "#N/A", "#NV", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NULL!", "#NUM!"}
_MAX_FRACTIONAL_CLASSES = 20


def is_table(location: str | None) -> bool:
    """Return whether `location` has the suffix of a supported table format."""
    return location is not None and location.lower().endswith(SUFFIXES)


def list_image_paths(path: Path, data: Data, roots: list[Path]) -> list[Path]:
    """Return the normalized paths of the existing images that `read_table` would list."""
    parts = read_table(path, data, roots).parts.values()
    return [Path(os.path.normpath(str(item))) for part in parts for item in part.items() if item]


def read_table(
    path: Path, data: Data, roots: list[Path], default_split: str | None = None
) -> Source:
    """Read a label table and resolve its image paths.

    Args:
        path: The table file.
        data: The study's column names, `exclude_labels` and `skip_unreadable`.
        roots: The directories that image paths may start from, in the order to try.
        default_split: The split of every row if the table has no split column; train if None.

    Returns:
        The labelled rows. A row whose label the study ignores is included for the caller to
        remove, with an empty path if its file is missing.

    Raises:
        NotLabelTableError: If the table has no file and label columns or matches no image.
        InputError: If a row is invalid, a file is missing, or the target is not one class.
    """
    resolver = ImagePathResolver(roots)
    table = read_annotations(path, data, resolver)
    splits = table.splits or [default_split or "train"] * len(table.lines)
    indices, unlabelled, fileless = [], [], []
    for index, label in enumerate(table.labels):
        if label.strip().upper() in BLANK_LABELS:
            unlabelled.append(f"line {table.lines[index]}")
        elif normalize_text(table.files[index]) in ("", "total"):
            fileless.append(f"line {table.lines[index]}")
        else:
            indices.append(index)
    if not indices:
        raise NotLabelTableError(
            f"{path} has no row with a file and a label; add one for each image"
        )
    ignored = classes.find_excluded_labels(table.labels, data.exclude_labels)
    train_labels = {table.labels[index] for index in indices if splits[index] == "train"}
    ignored |= classes.find_unlabelled_markers(table.labels, train_labels - ignored)

    paths = {index: resolver.resolve_path(table.files[index]) for index in indices}
    # Searching only as a last resort keeps a missing file from matching another of its name.
    if not any(paths.values()):
        for index in indices:
            split = splits[index] if table.splits else default_split
            paths[index] = resolver.search_path(table.files[index], split)
    missing, by_split = [], dict[str, list[int]]()
    for index in indices:
        is_ignored = table.labels[index] in ignored
        if not is_ignored:
            check_split_name(path, table.lines[index], splits[index])
        if paths[index] or is_ignored:
            by_split.setdefault(SPLIT_NAMES.get(splits[index], "train"), []).append(index)
        else:
            missing.append(f"'{table.files[index]}' (line {table.lines[index]})")
    message = f"{path} lists files that are not under {' or '.join(resolver.roots)}: "
    message += format_truncated_list(missing)
    if not any(paths.values()):
        raise NotLabelTableError(
            f"{message}; set data.root to the images' directory, or data.file_column to the paths"
        )
    used = [index for index in indices if table.labels[index] not in ignored]
    check_single_class_target(path, table.lines, table.labels, used)
    if missing and not data.skip_unreadable:
        raise InputError(
            f"{message}; correct those rows, set data.root to the images' directory, "
            "or set data.skip_unreadable to true to skip them"
        )
    parts = {
        split: SourceSplit.from_files(
            [table.files[index] for index in members],
            [table.labels[index] for index in members],
            [paths[index] or "" for index in members],
            [normalize_text(table.groups[index]) for index in members],
        )
        for split, members in by_split.items()
    }
    relocated = [cell for cell in table.files if cell in resolver.relocated_cells]
    return Source(
        parts,
        table.notices
        + format_notice(f"Skipped rows of {path.name} with no label", unlabelled)
        + format_notice(f"Skipped rows of {path.name} that name no file", fileless)
        + format_notice(f"Skipped rows of {path.name} whose files are missing", missing)
        + (_describe_groups(path, table, data.group) if data.group else [])
        + format_notice("Paths from another machine, matched by their ends", relocated),
    )


def check_split_name(path: Path, line: int, split: str) -> None:
    """Raise InputError if `split`, the value on `line` of the table `path`, names no split."""
    if split not in SPLIT_NAMES:
        raise InputError(
            f"{path}, line {line}: split is {split!r}; "
            "write train, val or test, or rename the column"
        )


def check_single_class_target(
    path: Path, lines: list[int], labels: list[str], indices: list[int]
) -> None:
    """Refuse continuous values, and labels that are lists of other labels."""
    counts = Counter(labels[index].strip() for index in indices)
    fractions = [label for label in counts if re.fullmatch(r"-?\d*[.,]\d*[1-9][\de+-]*", label)]
    rare_count = sum(counts[label] == 1 for label in fractions)
    if 2 * len(fractions) > len(counts) and (
        rare_count > min(_MAX_FRACTIONAL_CLASSES, len(indices) / 2)
        or len(fractions) > max(_MAX_FRACTIONAL_CLASSES, len(indices) / 10)
    ):
        raise InputError(
            f"{path} has continuous labels ({format_truncated_list(fractions)}), and regression "
            "targets are not supported; bin them, or set data.label_column to a class column"
        )
    # Class names often contain spaces, so one combination such as "hot dog" is no evidence.
    for separator, minimum_count in ((r"\s*[|;,]\s*", 1), (r"\s+", 3)):
        combinations = {
            label
            for label in counts
            if len(words := re.split(separator, label)) > 1
            and all(word in counts or (minimum_count > 1 and word.isdecimal()) for word in words)
            and label not in fractions
        }
        if len(combinations) >= minimum_count:
            index = next(i for i in indices if labels[i].strip() in combinations)
            error = make_multi_label_error(path, lines[index], labels[index])
            raise InputError(f"{error}, or list such labels in data.exclude_labels")


def _describe_groups(path: Path, table: Annotations, column_name: str) -> list[str]:
    rows = zip(table.lines, table.groups, strict=True)
    ungrouped = [f"line {line}" for line, group in rows if not group]
    first_spellings: dict[str, str] = {}
    merged = [
        f"{group!r} as {first!r}"
        for group in dict.fromkeys(table.groups)
        if (first := first_spellings.setdefault(normalize_text(group), group)) != group
    ]
    return [
        *format_notice(f"Rows of {path.name} with no {column_name}, each its own group", ungrouped),
        *format_notice("Groups that differ only in case or spaces were merged", merged),
    ]
