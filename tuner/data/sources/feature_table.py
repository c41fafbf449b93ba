"""A table of numeric feature columns and a label column, with no images."""

import hashlib
from pathlib import Path

import numpy as np

from tuner.data.images import is_image_file
from tuner.data.sources.base import Source, SourceSplit, make_item_names
from tuner.data.sources.table import BLANK_LABELS, check_single_class_target, check_split_name
from tuner.data.sources.table_columns import (
    FILE_HEADINGS,
    LABEL_HEADINGS,
    Table,
    find_heading,
    get_value_columns,
    make_table,
    normalize_heading,
    read_splits,
)
from tuner.data.sources.table_formats import SAMPLE_ROW_COUNT, open_table
from tuner.data.text import format_notice, normalize_text
from tuner.errors import InputError
from tuner.spec.schema import Data

_NUMBER = r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?"
_BOOLEANS = {"true": "1", "false": "0"}


def read_feature_table(path: Path, data: Data, default_split: str) -> Source | None:
    """Read the table at `path` as feature vectors, or return None if it is not such a table.

    It must have a label column, two or more numeric columns, and no column of files.

    Raises:
        InputError: If a numeric column has another value, or a split or the target is invalid.
    """
    if (table := _load_table(path, data)) is None:
        return None
    label_index = find_heading(table.header, data.label_column, LABEL_HEADINGS) or 0
    group_index = table.find_column("group", data.group)
    unused = [i for i in range(len(table.header)) if i not in (label_index, group_index)]
    splits, split_indices = read_splits(table, unused)
    unused = [index for index in unused if index not in split_indices]
    labels = table.columns[label_index]
    is_labelled = np.array([label.strip().upper() not in BLANK_LABELS for label in labels], bool)
    columns = {
        index: values
        for index in get_value_columns(table, unused)
        if (values := _parse_numbers(table, index, is_labelled)) is not None
    }
    if len(columns) < 2:
        return None
    for index, values in columns.items():
        if len(invalid := np.flatnonzero(~np.isfinite(values) & is_labelled)):
            raise InputError(
                f"{path}, line {table.lines[invalid[0]]}: {table.header[index]} is "
                f"{table.columns[index][invalid[0]]!r}; expected a finite number, such as 1234.5"
            )
    rows = np.flatnonzero(is_labelled).tolist()
    check_single_class_target(path, table.lines, labels, rows)
    rows_by_split: dict[str, list[int]] = {}
    for row in rows:
        split = splits[row] if splits else default_split
        check_split_name(path, table.lines[row], split)
        rows_by_split.setdefault(split, []).append(row)
    features = np.stack(list(columns.values()), axis=1)
    whole = SourceSplit(
        make_item_names("row", len(labels)),
        labels,
        lambda: features,
        lambda: hashlib.sha256(features).hexdigest() + str(features.shape),
        {features.shape[1:]},
        None if group_index is None else list(map(normalize_text, table.columns[group_index])),
        [table.header[index] for index in columns],
    )
    skipped = [table.header[index] for index in unused if index not in columns]
    unlabelled = [f"line {table.lines[row]}" for row in np.flatnonzero(~is_labelled)]
    return Source(
        {split: whole.select(members) for split, members in rows_by_split.items()},
        table.notices
        + format_notice("Features come from the columns", whole.feature_names or [])
        + format_notice("Skipped columns of text or identifiers", skipped)
        + format_notice(f"Skipped rows of {path.name} with no label", unlabelled),
    )


def _load_table(path: Path, data: Data) -> Table | None:
    """Return the table under the first header with a label column, unless it refers to files."""
    if data.root or data.file_column:
        return None
    for key, load_rows in open_table(path).items():
        rows = [] if key == "list" else load_rows()
        sample = [[cell.strip() for cell in row.cells] for row in rows[:SAMPLE_ROW_COUNT]]
        if any(is_image_file(cell) for cells in sample for cell in cells):
            return None
        for start, cells in enumerate(sample):
            label_index = find_heading(cells, data.label_column, LABEL_HEADINGS)
            if len(cells) > 2 and label_index is not None:
                has_files = set(map(normalize_heading, cells)) & set(FILE_HEADINGS) - {"id"}
                return None if has_files else make_table(path, rows, start, has_header=True)
    return None


def _parse_numbers(table: Table, index: int, is_used: np.ndarray) -> np.ndarray | None:
    """Return a column as float32 with NaN for invalid cells, or None if most cells are text."""
    import pandas as pd

    cells = pd.Series(table.columns[index], dtype=str).str.strip().str.lower().replace(_BOOLEANS)
    is_number = cells.str.fullmatch(_NUMBER).to_numpy(bool)
    if 2 * is_number[is_used].sum() <= (cells[is_used] != "").sum():
        return None
    # A comma is a decimal mark unless all commas could be thousands separators, as in 1,234.
    with_comma = cells[is_number & cells.str.contains(",").to_numpy(bool)]
    if with_comma.str.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}").all():
        is_number = is_number & ~cells.index.isin(with_comma.index)
    with np.errstate(over="ignore"):
        return cells.where(is_number, "nan").str.replace(",", ".").to_numpy(float).astype("f4")
