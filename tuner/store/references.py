"""Tracking which databases use a study directory, since a copy of a database shares its files."""

import os
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sql

from tuner.fileio import hash_json, read_archive, write_archive
from tuner.store import tables
from tuner.store.database import Database, DatabaseError

_SQLITE_MAGIC = b"SQLite format 3\0"
# Unlike a URL, this is the same for each host name and user that reaches the database.
_POSTGRESQL_ID = "SELECT system_identifier || '-' || current_database() FROM pg_control_system()"


def get_database_id(database: Database, connection: sql.Connection) -> str:
    return hash_json(str(database.file or connection.scalar(sql.text(_POSTGRESQL_ID))))


def add_reference(database: Database, database_id: str, study_directory: Path) -> None:
    """Record in `study_directory` that `database` uses it."""
    # A file in TUNER_HOME is found by listing it, even after TUNER_HOME is moved or copied.
    is_in_home = database.file and database.file.parent == database.home
    path = study_directory / "databases" / f"{database_id}.npz"
    if not is_in_home and study_directory.is_dir() and not path.exists():
        write_archive(path, {}, {"database": str(database), "is_sqlite": bool(database.file)})


def release_directory(database: Database, database_id: str, study_directory: Path) -> list[str]:
    """Remove the reference of `database`, and return the other databases that use the directory."""
    (study_directory / "databases" / f"{database_id}.npz").unlink(missing_ok=True)
    references = [read_archive(path)[1] for path in study_directory.glob("databases/*.npz")]
    users = {entry["database"] for entry in references if not entry["is_sqlite"]}
    files = {Path(entry["database"]) for entry in references if entry["is_sqlite"]}
    for directory in {database.home, database.home.parent, (database.file or database.home).parent}:
        files.update(directory.iterdir() if os.access(directory, os.R_OK) else ())
    for file in filter(_is_sqlite_file, files):
        if file.resolve() != database.file and study_directory.name in _list_directory_names(file):
            users.add(str(file))
    return sorted(users)


def _is_sqlite_file(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC
    return False


def _list_directory_names(file: Path) -> list[str]:
    """Return the names of the study directories in the SQLite database `file`."""
    database = Database(sql.URL.create("sqlite", database=str(file)).render_as_string())
    # The file may be another program's database, which is locked or corrupt.
    with suppress(DatabaseError), database.connect() as connection:
        return [Path(document["folder"]).name for document in tables.select_metadata(connection)]
    return []
