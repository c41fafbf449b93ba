import csv
import io

from tuner.data.sources.table_columns import FORMULA_GUARD
from tuner.report import text


def test_format_csv_round_trips_formula_cells():
    cells = [
        "-1",
        "'-1",
        "''=a",
        " @b",
        "' +c",
        "'quoted",
        "'",
        "",
        'a,"b"',
        "a\r\nb",
        "\t=d",
    ]
    _, escaped = csv.reader(io.StringIO(text.format_csv(["column"], [cells]), newline=""))
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in escaped)
    assert [FORMULA_GUARD.sub("", cell) for cell in escaped] == cells
