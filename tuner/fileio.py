"""Atomic file writes, and archives of named arrays with checksums and a format version.

An archive is a plain `.npz`. The zip format keeps a CRC-32 of every array, which reading checks.
"""

import hashlib
import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tuner.errors import StudyError

FORMAT_VERSION = 2
Arrays = dict[str, np.ndarray]


class CorruptFileError(StudyError):
    """An archive is missing, truncated or fails its checksum."""


def hash_json(value: Any) -> str:
    """Return a stable 20-digit hexadecimal hash of a JSON-serializable value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which is synced and renamed to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_archive(
    path: Path,
    arrays: Mapping[str, np.ndarray],
    metadata: Mapping[str, Any],
    compress: bool = False,
) -> None:
    """Atomically write `arrays`, and the JSON-serializable `metadata`, to `path`."""
    header = json.dumps({"format": FORMAT_VERSION, "notes": dict(metadata)}).encode()
    members: dict[str, Any] = {**arrays, "__stamp__": np.frombuffer(header, np.uint8)}
    with atomic_write(path) as partial_path, partial_path.open("wb") as file:
        (np.savez_compressed if compress else np.savez)(file, **members)


def read_archive(path: Path, only: Collection[str] | None = None) -> tuple[Arrays, dict[str, Any]]:
    """Return an archive's arrays (all, or those named in `only`) and its metadata.

    Raises:
        CorruptFileError: If the file is missing, truncated or fails its checksum.
    """
    try:
        with path.open("rb") as stream, np.load(stream) as file:
            header = json.loads(file["__stamp__"].tobytes())
            names = [name for name in file.files if name != "__stamp__"] if only is None else only
            arrays = {name: file[name] for name in names}
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise CorruptFileError(f"{path} is missing or damaged ({error})") from error
    check_format_version(header["format"], str(path))
    return arrays, header["notes"]


def check_format_version(version: int, label: str) -> None:
    """Raise StudyError, naming `label`, if `version` is later than FORMAT_VERSION."""
    if version > FORMAT_VERSION:
        raise StudyError(f"{label} has format {version}, from a later release; upgrade tuner")
