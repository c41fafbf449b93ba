"""Formatting of parameters, durations and CSV."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

# Leading apostrophes match too, so that the table reader can invert `escape_formula`.
_FORMULA = re.compile(r"['\s]*[=+\-@]")


def format_value(value: object) -> str:
    """Return a parameter value: a float with six significant digits, a boolean as in YAML."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def format_params(values: Mapping[str, object]) -> str:
    """Return `values` as "name=value" pairs."""
    return ", ".join(f"{name}={format_value(value)}" for name, value in values.items())


def format_duration(seconds: float) -> str:
    """Return `seconds` in seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe to a `cell` that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def format_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return CSV text, with `escape_formula` applied to each string in `rows`."""
    escaped = ([escape_formula(c) if isinstance(c, str) else c for c in row] for row in rows)
    buffer = io.StringIO()
    csv.writer(buffer).writerows([columns, *escaped])
    return buffer.getvalue()
