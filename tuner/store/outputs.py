"""Checks that a command's output replaces neither an input nor a part of the store."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from tuner.errors import InputError
from tuner.spec.loader import get_referenced_path, iter_path_fields
from tuner.store import tables
from tuner.store.database import Database

# By command: a pattern that matches the first _SIGNATURE_BYTES of each format that it writes.
_SIGNATURES = {
    "export": (
        rb'\{\s+"format": \d+,\s+"study": |format: \d+\s+study: |loss,stage,seed,params,state,'
    ),
    "labels": rb"file,given,suggested,score(,split)?\r?\n",
    "predict": rb"file,prediction,probability[,\r\n]",
    "report": rb"(?is)\s*<!doctype html>.*<title>[^<]* \xc2\xb7 tuner</title>",
    "sweep": (
        rb"loss,rate,params,metric,|(\\begin\{table\}\s\\caption\{)?Test [\w\\ ]+ \(\\?%\) by noise"
    ),
}
_SIGNATURE_BYTES = 4096


def check_output_path(path: Path, database: Database) -> None:
    """Raise InputError if `path` is part of the store, or is an input of a stored study."""
    resolved_path = Path(os.path.realpath(path))
    for store_path in _list_store_paths(database):
        if any(_is_same_file(part, store_path) for part in (resolved_path, *resolved_path.parents)):
            raise InputError(
                f"-o {path} cannot be written: {store_path} is part of the study store; "
                "give another path"
            )
    if not path.exists():
        return
    for study_name, key, input_path in _list_inputs(database):
        if _is_same_file(resolved_path, input_path):
            raise InputError(
                f"-o {path} is an input of the study {study_name} ({key}); give another path"
            )


def check_output_file(path: Path, database: Database, command: str) -> None:
    """Raise InputError unless `tuner COMMAND` can write `path` without losing data.

    Study files and single images are not recorded in the store, so a file that has content is
    replaced only if it starts like an earlier output of `command`.
    """
    check_output_path(path, database)
    if path.is_dir():
        raise InputError(f"-o {path} is a directory; give a file name")
    if not path.is_file():
        return
    with path.open("rb") as file:
        prefix = file.read(_SIGNATURE_BYTES)
    if prefix and not re.match(_SIGNATURES[command], prefix):
        raise InputError(
            f"-o {path} exists and is not an earlier output of tuner {command}; "
            "give another path, or remove the file"
        )


def _list_store_paths(database: Database) -> Iterator[Path]:
    # Not all of TUNER_HOME, which may be the user's working directory.
    yield from (database.home / name for name in ("studies", "cache", "uploads", "locks"))
    for file in filter(None, (database.file, database.home / "studies.db")):
        for suffix in ("", "-wal", "-shm", "-journal", "-locks", ".loan", ".lease"):
            yield Path(f"{file}{suffix}")


def _list_inputs(database: Database) -> Iterator[tuple[str, str, Path]]:
    """Yield (study name, dotted key, path) for each path in each stored study's settings."""
    if not database.exists():
        return
    with database.connect() as connection:
        documents = tables.select_metadata(connection)
    for document in documents:
        for dotted_key, container, key in iter_path_fields(document["spec"]):
            yield document["name"], dotted_key, get_referenced_path(container[key])


def _is_same_file(resolved_path: Path, other_path: Path) -> bool:
    try:
        return resolved_path.samefile(other_path)
    except OSError:
        return str(resolved_path) == os.path.realpath(other_path)
