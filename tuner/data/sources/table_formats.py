"""Reading a table file of any supported format as rows of strings."""

import csv
import io
import json
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from tuner.data import images
from tuner.data.images import is_image_file
from tuner.data.sources.base import SPLIT_NAMES
from tuner.errors import InputError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".parquet", ".jsonl", ".ndjson")
MAX_CELLS = 200_000_000
SAMPLE_ROW_COUNT = 50
_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_LIST_LINE = re.compile(
    rf"(.+?(?:{'|'.join(map(re.escape, images.SUFFIXES))})\"?|.+(?=\s\S+$))"
    rf"\s+(.+?)(?:\s+({'|'.join(SPLIT_NAMES)}))?",
    re.IGNORECASE,
)


class TableRow(NamedTuple):
    """A row that is not blank, and the line on which it starts."""

    line: int
    cells: list[str]


RowLoader = Callable[[], list[TableRow]]


def open_table(path: Path) -> dict[str, RowLoader]:
    """Return a loader for each way to read `path`, the most likely first.

    The keys are a workbook's sheet names or a text file's candidate delimiters.

    Raises:
        InputError: If the file cannot be read in the format of its suffix.
    """
    import pandas as pd

    suffix = path.suffix.lower()
    try:
        if suffix in TEXT_SUFFIXES:
            return _open_text(path, _decode_text(path))
        if suffix == ".xlsx":
            sheets = pd.read_excel(
                path, None, header=None, dtype=object, na_filter=False, engine="calamine"
            )
            return {
                name: cache(partial(_format_rows, sheet.to_numpy().tolist(), 1))
                for name, sheet in sheets.items()
            }
        if suffix == ".parquet":
            frame = pd.read_parquet(path)
            frame = frame.reset_index(drop=frame.index.names == [None])
        else:
            stream = io.StringIO(_decode_text(path), newline=None)
            frame = pd.read_json(stream, lines=True, dtype=False, precise_float=True)
        values = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
        return {"": cache(partial(_format_rows, [list(frame.columns), *values], 0))}
    except InputError:
        raise
    except Exception as error:  # Each format's library has its own exception types.
        raise InputError(
            f"{path} cannot be read as a {suffix} table ({error}); check the file or save it again"
        ) from error


def _decode_text(path: Path) -> str:
    from charset_normalizer import from_bytes

    matches = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=10)
    # `best()` ranks by plausibility, and reads short valid UTF-8 as Windows-1252.
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in (text := str(match)):
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text; save it as CSV UTF-8")
    return text


def _open_text(path: Path, text: str) -> dict[str, RowLoader]:
    lines = io.StringIO(text, newline=None).readlines()
    if lines and (declaration := re.fullmatch(r'"?sep=(.)"?\n', lines[0], re.IGNORECASE)):
        return {"": cache(partial(_parse_delimited, path, ["\n", *lines[1:]], declaration[1]))}
    sample = lines[: 2 * SAMPLE_ROW_COUNT]
    counts = {delimiter: sum(delimiter in line for line in sample) for delimiter in _DELIMITERS}
    loaders: dict[str, RowLoader] = {
        delimiter: cache(partial(_parse_delimited, path, lines, delimiter))
        for delimiter in sorted(counts, key=lambda delimiter: -counts[delimiter])
        if counts[delimiter]
    }
    if 2 * sum(" " in line for line in sample) > sum(bool(line.strip()) for line in sample):
        loaders["list"] = cache(partial(_parse_list, lines))
        loaders[" "] = cache(partial(_parse_delimited, path, lines, " "))
    return loaders


def _parse_delimited(path: Path, lines: list[str], delimiter: str) -> list[TableRow]:
    import pandas as pd

    text = "".join(lines)
    # A quoted line break joins lines into one row, so count delimiters outside quotes too.
    unquoted_lines = re.sub(r'"[^"]*"', "", text).split("\n") if '"' in text else []
    width = 1 + max(line.count(delimiter) for line in lines + unquoted_lines)
    if width * len(lines) > MAX_CELLS:
        raise InputError(f"{path} exceeds the limit of {MAX_CELLS:,} cells; remove unused columns")
    rows, start = [], 0
    try:
        frame = pd.read_csv(
            io.StringIO(text),
            sep=delimiter,
            names=range(width),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
        for cells in frame.to_numpy().tolist():
            content = "".join(cells)
            row_lines = lines[start : start + 1 + content.count("\n")]
            if len(row_lines) > 1:
                # pandas lets an unclosed quote absorb every row up to the next quote.
                next(csv.reader(row_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
            if content.strip():
                rows.append(TableRow(start + 1, cells[: 1 + "".join(row_lines).count(delimiter)]))
            start += len(row_lines)
    except (ValueError, csv.Error) as error:
        if row_match := re.search(r"starting at row (\d+)", str(error)):
            start = int(row_match[1])
        raise InputError(
            f"{path}, line {start + 1}: a quote is not closed ({str(error).strip()}); "
            "close or remove it"
        ) from error
    return rows


def _parse_list(lines: list[str]) -> list[TableRow]:
    """Parse `path label [split]` lines, where the path and the label may contain spaces."""
    rows = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if line:
            match = None if is_image_file(line) else _LIST_LINE.fullmatch(line)
            cells = [cell.strip('"') for cell in match.groups() if cell] if match else [line]
            rows.append(TableRow(number, cells))
    return rows


def _format_rows(values: list[list[Any]], first_line: int) -> list[TableRow]:
    rows = enumerate((list(map(_format_cell, row)) for row in values), first_line)
    return [TableRow(line, cells) for line, cells in rows if "".join(cells).strip()]


def _format_cell(value: Any) -> str:
    """Return a typed cell as the text that a CSV of the same table would hold."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict) and "path" in value:
        value = value["path"]
    if isinstance(value, list | dict):
        return json.dumps(value, default=str, ensure_ascii=False)
    if isinstance(value, float):
        return "" if value != value else str(int(value) if value.is_integer() else value)
    return "" if value is None else str(value)
