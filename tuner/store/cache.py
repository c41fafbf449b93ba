"""Listing and freeing the entries of `TUNER_HOME/cache`."""

import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tuner.artifacts import StudyDirectory
from tuner.fileio import CorruptFileError, read_archive
from tuner.spec.loader import iter_path_fields
from tuner.spec.schema import Study
from tuner.store import reader
from tuner.store.database import Database, check_writable
from tuner.store.lock import get_study_state

# Each pattern matches one entry. Lock files and partial writes of other processes match none.
_KINDS = {
    "images-*.npy": "inputs",
    "features/[!.]*": "features",
    "corruptions-v*": "corruptions",
    "corrupted-validation/[!.]*.npy": "corruptions",
    "sources/[!.]*": "source",
}
# The names of these entries depend on a network's weights or on the corruptions' version, so an
# entry counts as used by every study that uses its kind.
_DERIVED_KINDS = {"features", "corruptions"}


@dataclass(frozen=True)
class CacheEntry:
    """A file or directory of the cache.

    Attributes:
        kind: "inputs" (decoded images or feature arrays), "features" (a frozen backbone's outputs),
            "corruptions", or "source" (data that was passed to `tuner.run` from memory).
        studies: The studies that use it. One in another database is given by its directory's name.
        is_protected: Whether it is kept in any case: a study that is or may be running uses it,
            or it is a study's source, which cannot be rebuilt.
    """

    path: Path
    kind: str
    size_bytes: int
    studies: tuple[str, ...]
    is_protected: bool


def list_cache_entries(database: Database) -> list[CacheEntry]:
    """Return the entries of the cache, largest first."""
    # By entry name or kind: the studies that use it, and whether each may be running.
    users: dict[str, dict[str, bool]] = defaultdict(dict)
    other_directories = set(filter(Path.is_dir, database.home.glob("studies/*")))
    for name in reader.list_stored_names(database):
        if snapshot := reader.find_study(database, name, exact=True):
            other_directories.discard(snapshot.directory.root)
            is_running = get_study_state(database, snapshot) == "running"
            for key in _list_used_keys(snapshot.study) | _list_input_files(snapshot.directory):
                users[key][name] = is_running
    for directory in other_directories:
        # Its settings and state are in another database, so it may use any derived entry or source.
        for key in {"source", *_DERIVED_KINDS} | _list_input_files(StudyDirectory(directory)):
            users[key][directory.name] = True
    entries = []
    for pattern, kind in _KINDS.items():
        for path in database.cache.glob(pattern):
            studies = users[kind] | users[path.name]
            is_protected = any(studies.values()) or (kind == "source" and bool(studies))
            names = tuple(sorted(studies))
            entries.append(CacheEntry(path, kind, _measure_size(path), names, is_protected))
    return sorted(entries, key=lambda entry: (-entry.size_bytes, entry.path))


def clear_cache(database: Database, include_used: bool = False) -> list[CacheEntry]:
    """Delete the entries that no study uses, and return them.

    Args:
        include_used: Whether to delete all entries that are not protected. `tuner run` rebuilds
            them from the study's data.
    """
    check_writable(database)
    entries = [
        entry
        for entry in list_cache_entries(database)
        if not entry.is_protected and (include_used or not entry.studies)
    ]
    for entry in entries:
        remove_path(entry.path)
    # An index describes one file of inputs, and is useless without it.
    for path in database.cache.glob("index-*.npz"):
        with suppress(CorruptFileError):
            if not (database.cache / read_archive(path, only=())[1]["file"]).exists():
                path.unlink(missing_ok=True)
    return entries


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, if it exists, without following symbolic links."""
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _list_used_keys(study: Study) -> set[str]:
    """Return the derived kinds that `study` uses, and the names of the sources that it reads."""
    keys: set[str] = set()
    for _, container, key in iter_path_fields(study.model_dump()):
        keys.update(part for part in Path(container[key]).parts if part.startswith("memory-"))
    training, tuned_names = study.training, set(study.search.tuned_names)
    if training.frozen or training.head_init == "fitted" or tuned_names & {"frozen", "head_init"}:
        keys.add("features")
    if study.corruptions or study.search.images == "corrupted":
        keys.add("corruptions")
    return keys


def _list_input_files(directory: StudyDirectory) -> set[str]:
    with suppress(CorruptFileError):
        return {Path(read_archive(directory.dataset, only=())[1]["images_file"]).name}
    return set()


def _measure_size(path: Path) -> int:
    size_bytes = 0
    for file in (path, *path.rglob("*")):
        # A running study may rename a partial file meanwhile.
        with suppress(FileNotFoundError):
            size_bytes += file.stat().st_size if file.is_file() else 0
    return size_bytes
