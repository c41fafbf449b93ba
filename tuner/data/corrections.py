"""Reading `data.corrections`, a table of reviewed labels, and applying it to the splits."""

from pathlib import Path

import numpy as np

from tuner.data.classes import get_class_key
from tuner.data.dataset import Dataset, Split
from tuner.data.sources.table_columns import (
    FILE_HEADINGS,
    FORMULA_GUARD,
    LABEL_HEADINGS,
    find_heading,
    make_table,
)
from tuner.data.sources.table_formats import SAMPLE_ROW_COUNT, SUFFIXES, open_table
from tuner.data.text import format_notice, format_truncated_list, normalize_text
from tuner.errors import InputError, suggest_name

_REMOVED = -1


def read_corrections(
    path: Path, names: list[str], classes: list[str], exclude_labels: list[str]
) -> tuple[dict[str, str], list[str]]:
    """Read the table at `path`, which has the columns `file` and `label`.

    Args:
        names: The names of the data set's samples.
        classes: The class names. A correction cannot add a class.
        exclude_labels: Labels that remove their sample, as an empty label does.

    Returns:
        The corrected class name, or "" for removal, by sample name; and notices.

    Raises:
        InputError: If the table is invalid, has an unknown label, or matches no sample.
    """
    name_set, names_by_key = set(names), dict[str, list[str]]()
    for name in name_set:
        names_by_key.setdefault(_normalize_name(name), []).append(name)
    class_by_key = dict.fromkeys(map(get_class_key, ["", *exclude_labels]), "")
    class_by_key |= {get_class_key(name): name for name in classes}

    corrections, unknown, replaced = dict[str, str](), [], []
    for line, cell, label in _read_rows(path, names_by_key):
        location = f"data.corrections: {path}, line {line}"
        candidates = [cell] if cell in name_set else names_by_key.get(_normalize_name(cell), [])
        if not candidates:
            unknown.append(f"{cell!r} (line {line})")
            continue
        if len(candidates) > 1:
            raise InputError(
                f"{location}: {cell} could be {' or '.join(sorted(candidates))}; "
                "write the name as tuner labels does"
            )
        if (class_name := class_by_key.get(get_class_key(label))) is None:
            raise InputError(
                f"{location}: {label!r} is not a class; {suggest_name(label, classes)} "
                "(an empty label removes the sample)"
            )
        if corrections.get(candidates[0], class_name) != class_name:
            replaced.append(f"{cell} (line {line})")
        corrections[candidates[0]] = class_name
    if unknown and not corrections:
        raise InputError(
            f"data.corrections is {path}, which names no sample: {format_truncated_list(unknown)}; "
            f"write names as tuner labels does, such as {names[0]}, or remove data.corrections"
        )
    removed_count = list(corrections.values()).count("")
    return corrections, [
        f"{path.name} sets {len(corrections) - removed_count:,} labels and removes "
        f"{removed_count:,} samples",
        *format_notice(f"Skipped rows of {path.name} that name no sample", unknown),
        *format_notice(f"Rows of {path.name} that override an earlier row", replaced),
    ]


def validate_corrected_names(
    corrections: dict[str, str], names: list[str], previous: Dataset, matches: np.ndarray
) -> None:
    """Raise InputError if a corrected name now refers to another sample than in `previous`."""
    current_names = set(names)
    for name, match in zip(names, matches.tolist(), strict=True):
        old_name = previous.names[match] if match >= 0 else name
        if old_name != name and old_name in corrections and old_name in current_names:
            raise InputError(
                f"data.corrections names {old_name}, but that sample is now {name}; restore the "
                "order and append new samples, or correct the source and remove data.corrections"
            )


def apply_corrections(
    split: Split, corrections: dict[str, str], names: list[str], classes: list[str], is_noised: bool
) -> Split:
    """Return `split` with its corrected labels, and without its removed samples.

    If `is_noised` is true, noise was injected, and `source_labels` remain the true labels.
    """
    index_by_class = {name: index for index, name in enumerate(classes)} | {"": _REMOVED}
    labels = split.labels.copy()
    for position, index in enumerate(split.indices.tolist()):
        if (class_name := corrections.get(names[index])) is not None:
            labels[position] = index_by_class[class_name]
    if not (is_kept := labels != _REMOVED).any():
        raise InputError("data.corrections removes every sample of a split; keep some of them")
    source_labels = split.source_labels if is_noised else labels
    return Split(split.indices[is_kept], labels[is_kept], source_labels[is_kept])


def _read_rows(path: Path, names_by_key: dict[str, list[str]]) -> list[tuple[int, str, str]]:
    """Return the line number, file and label of each row."""
    if not path.is_file() or path.suffix.lower() not in SUFFIXES:
        problem = "is not a table" if path.exists() else "does not exist"
        raise InputError(
            f"data.corrections is {path}, which {problem}; give a .csv with the columns file,label"
        )
    for key, load_rows in open_table(path).items():
        if key == "list":  # A space-separated list cannot express an empty label.
            break
        rows = load_rows()
        for start, (_, cells) in enumerate(rows[:SAMPLE_ROW_COUNT]):
            indices = [find_heading(cells, None, each) for each in (FILE_HEADINGS, LABEL_HEADINGS)]
            is_sample = _normalize_name(_unescape(cells[0])) in names_by_key
            if None in indices and not is_sample:
                continue
            if is_sample and any(
                "".join(row.cells[2:]) or not row.cells[1:] for row in rows[start:]
            ):
                break
            table = make_table(path, rows, start, has_header=not is_sample)
            columns = table.columns[:2] if is_sample else [table.columns[i or 0] for i in indices]
            files, labels = (list(map(_unescape, column)) for column in columns)
            return list(zip(table.lines, files, labels, strict=True))
    raise InputError(
        f"data.corrections is {path}, which has no header with the columns file and label; add "
        "one. In the output of tuner labels, rename suggested to label"
    )


def _unescape(cell: str) -> str:
    return FORMULA_GUARD.sub("", cell.strip())


def _normalize_name(name: str) -> str:
    return normalize_text(name.replace("\\", "/"))
