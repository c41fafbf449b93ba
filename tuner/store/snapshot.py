"""Copying a SQLite database that is in use: `python -m tuner.store.snapshot FROM TO`."""

import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tuner.fileio import atomic_write


def write_snapshot(source: Path, target: Path) -> None:
    """Atomically replace `target` with a consistent copy that needs no write-ahead log."""
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        closing(sqlite3.connect(f"{source.absolute().as_uri()}?mode=rw", uri=True)) as connection,
    ):
        # SQLite must not write to the target directly, which may be on a network file system.
        connection.execute("VACUUM INTO ?", [f"{temporary_directory}/copy.db"])
        _expire_leases(Path(temporary_directory, "copy.db"))
        with atomic_write(target) as partial_path:
            shutil.copyfile(f"{temporary_directory}/copy.db", partial_path)


def _expire_leases(path: Path) -> None:
    """Expire the copy's leases, since no driver writes to it.

    The rows stay to show which studies a live SLURM job is running. A copy of the copy drops them.
    """
    with closing(sqlite3.connect(path)) as connection, connection:
        if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'tuner_leases'").fetchall():
            connection.execute("DELETE FROM tuner_leases WHERE expires_at = 0")
            connection.execute("UPDATE tuner_leases SET expires_at = 0")


if __name__ == "__main__":
    try:
        write_snapshot(*map(Path, sys.argv[1:]))
    except (sqlite3.Error, OSError) as error:
        sys.exit(f"error: {sys.argv[1]} was not copied to {sys.argv[2]}: {error}")
