"""Locating a table's header and its file, label, split and group columns."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from tuner.data.images import is_image_file
from tuner.data.sources.base import SPLIT_NAMES, parse_split_name
from tuner.data.sources.image_paths import ImagePathResolver
from tuner.data.sources.table_formats import SAMPLE_ROW_COUNT, TableRow, open_table
from tuner.data.text import format_notice, format_truncated_list, normalize_text
from tuner.errors import InputError, suggest_name
from tuner.spec.schema import Data

INFERRED_LABEL_NOTICE = "Labels come from the column"
# Normalized headings, in order of preference.
FILE_HEADINGS = (
    *("file", "filename", "filepath", "path", "imagepath", "imagefile", "imagename", "image"),
    *("img", "imgpath", "photo", "imageid", "id", "fname", "imgname", "imgid", "imageurl", "url"),
)
LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target", "y")
_SECONDARY_LABEL_HEADINGS = ("choice", "classid", "labelid", "labelname", "categoryid", "tags")
_SPLIT_HEADING = re.compile(r"(data|dataset)?(split|set|subset|partition)(name|type)?|usage")
_FLAG_PREFIX = re.compile(r"(is|in|for|usefor)(set|image|data)?")
_NON_LABEL_HEADING = re.compile(r"|unnamed:\d+|index|idx|#|(note|comment|remark)s?")
# The apostrophe that tuner's CSV output puts before a cell that looks like a formula.
FORMULA_GUARD = re.compile(r"^'(?=['\s]*[=+@-])")
_BOOLEANS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "f", "no", "n", ""), False),
}


class NotLabelTableError(InputError):
    """The file has no identifiable file and label columns, or lists none of the images."""


@dataclass
class Table:
    """A table's cells below its header, by column."""

    path: Path
    header: list[str]
    lines: list[int]
    columns: list[list[str]]
    notices: list[str]

    def get_booleans(self, index: int) -> list[bool] | None:
        """Return column `index` as booleans, or None if it has other values or is blank."""
        values = {cell: _BOOLEANS.get(normalize_text(cell)) for cell in set(self.columns[index])}
        if None in values.values() or not "".join(values).strip():
            return None
        return [bool(values[cell]) for cell in self.columns[index]]

    def find_column(self, key: str, name: str | None) -> int | None:
        """Return the index of the column `name`, which is the value of `data.<key>`, if set."""
        if name is None:
            return None
        if (index := find_heading(self.header, name, ())) is None:
            error_type = InputError if key == "group" else NotLabelTableError
            raise error_type(
                f"data.{key} is {name}, which is no column of {self.path}; "
                + suggest_name(name, filter(None, self.header))
            )
        return index


@dataclass(frozen=True)
class Annotations:
    """A value for each row of a table. A blank label or split means that the row has none."""

    lines: list[int]
    files: list[str]
    labels: list[str]
    splits: list[str] | None
    groups: list[str]
    notices: list[str]


def read_annotations(path: Path, data: Data, resolver: ImagePathResolver) -> Annotations:
    """Read the table at `path`, inferring the columns that `data` does not name.

    Raises:
        NotLabelTableError: If the file column or the label column cannot be identified.
        InputError: If the table is malformed or has several labels in a row.
    """
    table = _load_table(path, data, resolver)
    file_index = _find_file_column(table, data, resolver)
    group_index = table.find_column("group", data.group)
    label_index = table.find_column("label_column", data.label_column)
    if label_index is None:
        label_index = find_heading(table.header, None, LABEL_HEADINGS)
    unused = [index for index in range(len(table.header)) if index not in (file_index, group_index)]
    splits, split_indices = read_splits(table, [i for i in unused if i != label_index])
    unused = [index for index in unused if index not in split_indices]

    labels = None if data.label_column else _read_one_hot(table, unused, label_index)
    if labels is None:
        if splits is None:
            # Only now, since a one-hot table may have a class called "train".
            flags = [i for i in unused if normalize_text(table.header[i]) in SPLIT_NAMES]
            splits, split_indices = _read_split_flags(table, [i for i in flags if i != label_index])
        if label_index is None:
            label_index = _infer_label_column(table, [i for i in unused if i not in split_indices])
        labels = _unwrap_lists(table, label_index)
        heading_count = sum(normalize_heading(name) in LABEL_HEADINGS for name in table.header)
        if data.label_column is None and heading_count != 1:
            table.notices.append(
                f"{INFERRED_LABEL_NOTICE} {table.header[label_index]}; data.label_column changes it"
            )
    for index in (file_index, label_index, group_index, *split_indices):
        if index is not None and table.header.count(table.header[index]) > 1:
            raise InputError(f"{path} has two columns named {table.header[index]}; rename one")
    split_headings = [table.header[index] for index in split_indices]
    if names := [name for name in split_headings if normalize_heading(name) != "split"]:
        table.notices.append(f"Splits come from the column {', '.join(names)}")
    groups = [""] * len(labels) if group_index is None else table.columns[group_index]
    file_cells = [FORMULA_GUARD.sub("", cell.strip()) for cell in table.columns[file_index]]
    labels = [FORMULA_GUARD.sub("", label) for label in labels]
    groups = [cell.strip() for cell in groups]
    return Annotations(table.lines, file_cells, labels, splits, groups, table.notices)


def _load_table(path: Path, data: Data, resolver: ImagePathResolver) -> Table:
    """Return the first reading of `path` with known headings, or else with image names."""
    loaders = open_table(path)
    errors: dict[str, InputError] = {}
    for infer, key in product((False, True), loaders):
        try:
            rows = [] if key in errors else loaders[key]()
        except InputError as error:
            if key == next(iter(loaders)) and key != " ":
                raise
            errors[key] = error
            continue
        sample = [[cell.strip() for cell in row.cells] for row in rows[:SAMPLE_ROW_COUNT]]
        position = _infer_header(sample, data, resolver) if infer else _find_header(sample, data)
        if position is not None:
            table = make_table(path, rows, *position)
            if path.suffix.lower() == ".xlsx":
                others = [name for name in loaders if name != key and loaders[name]()]
                title = f"Read the sheet {key}, and skipped the others"
                table.notices += format_notice(title, others)
            return table
    raise NotLabelTableError(
        f"{path} has no header that names its files and labels, and no column of images; "
        "add the header file,label or set data.file_column and data.label_column"
    )


def _find_header(sample: list[list[str]], data: Data) -> tuple[int, bool] | None:
    for index, cells in enumerate(sample):
        file_index = find_heading(cells, data.file_column, FILE_HEADINGS)
        label_index = find_heading(cells, data.label_column, LABEL_HEADINGS)
        is_complete = None not in (file_index, label_index) and file_index != label_index
        if is_complete and not any(map(is_image_file, cells)):
            return index, True
    return None


def _infer_header(
    sample: list[list[str]], data: Data, resolver: ImagePathResolver
) -> tuple[int, bool] | None:
    """Return the index of the table's first row, and whether that row is a header."""
    rows = {index: cells for index, cells in enumerate(sample) if sum(map(bool, cells)) > 1}
    start = next((i for i, cells in rows.items() if any(map(is_image_file, cells))), None)
    headers = [
        index
        for index, cells in rows.items()
        if (start is None or index < start)
        and find_heading(cells, data.file_column, FILE_HEADINGS) is not None
    ]
    if headers:
        return max(headers, key=lambda index: (sum(map(bool, rows[index])), index)), True
    if start is None:
        start = next((i for i, cells in rows.items() if _has_images(cells, resolver)), None)
    if start is None:
        return None
    while start and any(map(is_image_file, sample[start - 1])):
        start -= 1
    previous = rows.get(start - 1, [])
    if previous and sum(map(bool, previous)) >= sum(map(bool, sample[start])) - 1:
        # A heading does not recur as a value, unlike the label of a row whose image is missing.
        values = {cell for cells in sample[start:] for cell in cells if cell}
        if values.isdisjoint(previous):
            return start - 1, True
    return start, False


def make_table(path: Path, rows: list[TableRow], start: int, has_header: bool) -> Table:
    """Return the table that begins at `rows[start]`, which is its header if `has_header`."""
    titles = [f"line {row.line}" for row in rows[:start]]
    body = rows[start:]
    if has_header:
        header = [cell.strip() for cell in body[0].cells]
        body = [row for row in body if row.cells != rows[start].cells]
    else:
        width = max(len(row.cells) for row in body)
        header = [f"column{number + 1}" for number in range(width)]
    for row in body:
        if "".join(row.cells[len(header) :]).strip():
            raise InputError(
                f"{path}, line {row.line} has more cells than the header; "
                "quote any value that contains the delimiter"
            )
    columns = [
        [cells[index] if index < len(cells) else "" for _, cells in body]
        for index in range(len(header))
    ]
    notices = format_notice(f"Skipped lines above the header of {path.name}", titles)
    return Table(path, header, [row.line for row in body], columns, notices)


def _find_file_column(table: Table, data: Data, resolver: ImagePathResolver) -> int:
    if (index := table.find_column("file_column", data.file_column)) is not None:
        return index
    samples = [[cell.strip() for cell in column[:SAMPLE_ROW_COUNT]] for column in table.columns]
    headings = list(map(normalize_heading, table.header))
    candidates = [headings.index(name) for name in FILE_HEADINGS if name in headings]
    candidates += [i for i, cells in enumerate(samples) if any(map(is_image_file, cells))]
    candidates = candidates or [i for i in range(len(samples)) if headings[i]]
    # Row numbers can match files named 1.png, 2.png, ... by coincidence.
    candidates.sort(key=lambda index: _is_counter(samples[index]))
    if len(set(candidates)) == 1:
        return candidates[0]
    return next((i for i in candidates if _has_images(samples[i], resolver)), candidates[0])


def _has_images(cells: list[str], resolver: ImagePathResolver) -> bool:
    cells = list(filter(None, cells))
    try:
        return any(map(resolver.resolve_path, cells)) or any(map(resolver.search_path, cells))
    except InputError:  # An ambiguous name is reported when its row is resolved.
        return True


def _is_counter(cells: list[str]) -> bool:
    return len(cells) > 2 and any(
        all(cell.strip() == str(number) for number, cell in enumerate(cells, first))
        for first in (0, 1)
    )


def read_splits(table: Table, indices: list[int]) -> tuple[list[str] | None, list[int]]:
    """Return each row's split, or None if no column gives it, and the columns used."""
    for index in sorted(indices, key=lambda i: normalize_heading(table.header[i]) != "split"):
        heading = normalize_heading(table.header[index])
        values = {cell: _parse_split(cell) for cell in set(table.columns[index])}
        splits = set(values.values()) & set(SPLIT_NAMES.values())
        # Up to three unknown values, such as 0, 1 and 2, may be splits: they must not be ignored.
        is_plausible = splits or 1 < len(values) <= 3
        if (
            heading == "split"
            or (_SPLIT_HEADING.fullmatch(heading) and is_plausible)
            or (len(splits) > 1 and len(values) <= 10)
        ):
            return [values[cell] for cell in table.columns[index]], [index]
    flags = [index for index in indices if _FLAG_PREFIX.fullmatch(_get_flag(table, index)[1])]
    return _read_split_flags(table, flags)


def _parse_split(cell: str) -> str:
    split, remainder = parse_split_name(cell)
    return split if split and remainder in ("", "set", "public", "private") else cell.strip()


def _get_flag(table: Table, index: int) -> tuple[str | None, str]:
    return parse_split_name(re.sub(r"(?i)^is(?=train|val|test)", "is_", table.header[index]))


def _read_split_flags(table: Table, indices: list[int]) -> tuple[list[str] | None, list[int]]:
    """Return the splits that boolean columns such as `is_valid` give, and the columns used."""
    flags, used = {}, []
    for index in indices:
        split, prefix = _get_flag(table, index)
        values = table.get_booleans(index)
        if split and prefix and values is None and "".join(table.columns[index]).strip():
            raise InputError(
                f"{table.path}: the column {table.header[index]} has values other than true and "
                "false (or 1 and 0); correct them, or rename the column"
            )
        # A column "valid" that is mostly true marks usable rows, not the validation split.
        if split and values and (prefix or split == "train" or 2 * sum(values) <= len(values)):
            flags[split] = values
            used.append(index)
    if not flags:
        return None, []
    default = next((split for split in ("train", "test") if split not in flags), "")
    splits = [default] * len(table.lines)
    for split in ("train", "validation", "test"):
        for row_index, is_member in enumerate(flags.get(split, [])):
            if is_member:
                splits[row_index] = split
    return splits, used


def get_value_columns(table: Table, indices: list[int]) -> list[int]:
    """Return `indices` without blank columns, row indices, notes and further file columns."""
    return [
        index
        for index in indices
        if not _NON_LABEL_HEADING.fullmatch(heading := normalize_heading(table.header[index]))
        and (len(indices) == 1 or heading not in FILE_HEADINGS)
        and (len(indices) == 1 or not _is_counter(table.columns[index]))
        and "".join(table.columns[index]).strip()
    ]


def _read_one_hot(table: Table, indices: list[int], label_index: int | None) -> list[str] | None:
    """Return the labels of a table with a boolean column for each class, or else None."""
    if label_index is not None and table.get_booleans(label_index) is None:
        return None
    candidates = get_value_columns(table, indices)
    columns = {i: values for i in candidates if (values := table.get_booleans(i))}
    if len(columns) < 2:
        return None
    counts = list(map(sum, zip(*columns.values(), strict=True)))
    is_exclusive = counts.count(1) >= 0.9 * len(counts)
    if label_index is None:
        is_one_hot = is_exclusive or len(columns) == len(candidates)
    elif normalize_heading(table.header[label_index]) == "y":
        is_one_hot = is_exclusive or len(columns) == len(candidates) > 2
    else:
        is_one_hot = is_exclusive and len(columns) > 2
    if not is_one_hot:
        return None
    names = [table.header[index] for index in columns]
    if all(re.match(r"(?i)(label|class)_.", name) for name in names):
        names = [name.partition("_")[2] for name in names]
    labels = []
    for line, *values in zip(table.lines, *columns.values(), strict=True):
        row_labels = [name for name, value in zip(names, values, strict=True) if value]
        if len(row_labels) > 1:
            raise make_multi_label_error(table.path, line, format_truncated_list(row_labels))
        labels.append("".join(row_labels))
    table.notices += format_notice("Labels come from one-hot columns", names)
    return labels


def _infer_label_column(table: Table, indices: list[int]) -> int:
    index = find_heading(table.header, None, _SECONDARY_LABEL_HEADINGS)
    candidates = [index] if index in indices else get_value_columns(table, indices)
    if len(candidates) != 1:
        raise NotLabelTableError(
            f"{table.path} has no header that names its files and labels; set data.label_column "
            f"to the labels' column (the columns are {format_truncated_list(table.header, 20)})"
        )
    return candidates[0]


def _unwrap_lists(table: Table, index: int) -> list[str]:
    """Return column `index`, with `["cat"]` and `{"choices": ["cat"]}` read as `cat`."""
    labels = list(table.columns[index])
    for row_index, cell in enumerate(labels):
        if cell.startswith(("[", "{")):
            value = None
            with suppress(json.JSONDecodeError, RecursionError):
                value = json.loads(cell if '"' in cell else cell.replace("'", '"'))
            value = value.get("choices") if isinstance(value, dict) else value
            if isinstance(value, list):
                if len(value) > 1:
                    raise make_multi_label_error(table.path, table.lines[row_index], cell)
                labels[row_index] = "".join(map(str, value))
    return labels


def make_multi_label_error(path: Path, line: int, labels: str) -> InputError:
    """Return the error for a row that has several `labels`."""
    return InputError(
        f"{path}, line {line} has several labels ({labels}), and multi-label targets are not "
        "supported; set data.label_column to a column with one class for each image"
    )


def find_heading(header: list[str], name: str | None, defaults: tuple[str, ...]) -> int | None:
    """Return the index of the column `name`, or if it is None, of the first of `defaults`."""
    if name in header:
        return header.index(name)
    headings = list(map(normalize_heading, header))
    expected = defaults if name is None else (normalize_heading(name),)
    return next((headings.index(heading) for heading in expected if heading in headings), None)


def normalize_heading(heading: str) -> str:
    """Return `heading` without case, spaces, dashes and underscores."""
    return re.sub(r"[ _-]", "", normalize_text(heading))
