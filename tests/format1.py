"""Working copies of the format-1 fixture."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

FIXTURE = Path(__file__).parent / "fixtures" / "format1"


def copy_fixture(directory):
    """Copy the fixture into `directory`, and return its TUNER_HOME."""
    shutil.copytree(FIXTURE, directory, dirs_exist_ok=True)
    home = directory / "home"
    _rewrite_headers(home, lambda text: text.replace("/FIXTURE", str(directory)))
    return home


def edit_headers(home, values):
    """Set values in every stored header, by dotted path."""

    def edit(text):
        header = json.loads(text)
        for path, value in values.items():
            *parents, key = path.split(".")
            section = header
            for parent in parents:
                section = section[parent]
            section[key] = value
        return json.dumps(header)

    _rewrite_headers(home, edit)


def _rewrite_headers(home, rewrite):
    with contextlib.closing(sqlite3.connect(home / "studies.db")) as connection, connection:
        connection.create_function("rewrite", 1, rewrite)
        connection.execute("UPDATE study_user_attributes SET value_json = rewrite(value_json)")
