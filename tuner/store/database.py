"""The location of the study store, and connections to its database."""

import logging
import os
import re
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from tuner.errors import InputError, StudyError
from tuner.store import tables

logger = logging.getLogger(__name__)

_URL_HINT = "give a URL such as sqlite:///studies.db or postgresql://user@host/tuner"
# These detect an unreachable server within a minute. The TCP defaults take hours.
_POSTGRESQL_OPTIONS = {
    "connect_timeout": 5,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
MOUNTS = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEM = re.compile(
    r"nfs4?|cifs|smb\w*|afs|beegfs|ceph|gpfs|lustre|panfs|wekafs"
    r"|fuse\.(sshfs|glusterfs|ceph.*|s3fs|gcsfuse|rclone|juicefs)"
)
_MIN_FREE_BYTES, _LOW_FREE_BYTES = 16 * 2**20, 2**30


class DatabaseError(StudyError):
    """A database failure. The message is one line, without the password or the SQL statement."""

    def __init__(self, message: str, is_transient: bool = False) -> None:
        super().__init__(message)
        self.is_transient = is_transient


class Database:
    """A database and the directory that holds the files of its studies.

    Args:
        url: A SQLite or PostgreSQL URL. Defaults to `TUNER_DB`, then to `studies.db` in `home`.
        home: Defaults to `TUNER_HOME`, then to `tuner-runs` in the working directory.
    """

    def __init__(self, url: str | None = None, home: str | Path | None = None) -> None:
        self.home = Path(home or os.getenv("TUNER_HOME") or "tuner-runs").expanduser().resolve()
        default_url = sql.URL.create("sqlite", database=str(self.home / "studies.db"))
        self.url = _parse_url(url) if (url := url or os.getenv("TUNER_DB")) else default_url
        self.cache = self.home / "cache"

    def get_uploads_directory(self, name: str) -> Path:
        """Return the directory of the code and data that were submitted with a study."""
        return self.home / "uploads" / name

    @property
    def file(self) -> Path | None:
        """The path of a SQLite database, or None for PostgreSQL."""
        return Path(str(self.url.database)) if self.url.get_backend_name() == "sqlite" else None

    @property
    def locks_directory(self) -> Path:
        """The directory of the files by which lease holders show that they are alive."""
        return Path(f"{self.file}-locks") if self.file else self.home / "locks"

    @cached_property
    def engine(self) -> sql.Engine:
        # Without a pool, no connection stays open after its use or becomes stale.
        options = self.get_engine_options() | {"poolclass": sql.NullPool}
        if self.file:
            # With a write-ahead log this cannot corrupt the file, and saves an fsync per commit.
            options["pool_events"] = [
                (lambda connection, _: connection.execute("PRAGMA synchronous=NORMAL"), "connect")
            ]
        return sql.create_engine(self.url, **options)

    def get_engine_options(self) -> dict[str, Any]:
        if (file := self.file) and file.exists() and not _is_writable(file):
            return {"creator": partial(_connect_read_only, file), "poolclass": sql.NullPool}
        if self.file:
            return {"connect_args": {"timeout": 30}}
        options = {
            key: value for key, value in _POSTGRESQL_OPTIONS.items() if key not in self.url.query
        }
        # A connection pooler may not preserve prepared statements.
        return {"connect_args": options | {"prepare_threshold": None}, "pool_pre_ping": True}

    @contextmanager
    def connect(self) -> Iterator[sql.Connection]:
        with self.translate_errors(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert the database driver's exceptions to `DatabaseError`."""
        try:
            yield
        except sql.exc.DBAPIError as error:
            reason = str(error.orig).strip().partition("\n")[0]
            if self.file:
                fix, is_transient = "check that its disk has free space", "locked" in reason
            else:
                fix = "check the server"
                is_transient = isinstance(error, sql.exc.OperationalError | sql.exc.InterfaceError)
                is_transient |= error.connection_invalidated
            message = f"the database {self} failed: {reason}; {fix}, and --db or TUNER_DB"
            raise DatabaseError(message, is_transient) from None

    def exists(self) -> bool:
        """Return whether the schema exists. Raise StudyError if its revision is untested."""
        if self.file and not self.file.exists():
            return False
        with self.connect() as connection:
            return tables.has_schema(connection, str(self))

    def __str__(self) -> str:
        public_url = self.url.set(drivername="postgresql", query={})
        return str(self.file or public_url.render_as_string(hide_password=True))


def _is_writable(file: Path) -> bool:
    return os.access(file, os.W_OK) and os.access(file.parent, os.W_OK)


def _connect_read_only(file: Path) -> sqlite3.Connection:
    # SQLite cannot create a write-ahead log here. If there is none, `file` holds every commit.
    option = "mode=ro" if Path(f"{file}-wal").exists() else "immutable=1"
    return sqlite3.connect(f"{file.as_uri()}?{option}", timeout=30, uri=True)


def _parse_url(text: str) -> sql.URL:
    """Parse a SQLite or PostgreSQL URL. No error repeats `text`, which may hold a password."""
    try:
        url = sql.make_url(text)
    except sql.exc.ArgumentError, ValueError:
        raise InputError(f"--db or TUNER_DB is not a database URL; {_URL_HINT}") from None
    if (backend := url.get_backend_name()) == "sqlite":
        if url.database is None or url.database in ("", ":memory:"):
            raise InputError(f"--db or TUNER_DB is an in-memory database; {_URL_HINT}")
        return sql.URL.create("sqlite", database=str(Path(url.database).expanduser().resolve()))
    if backend not in ("postgres", "postgresql"):
        raise InputError(f"--db or TUNER_DB is a {backend} URL; {_URL_HINT}")
    if "@" in f"{url.host}{url.database}{''.join(url.query)}":
        raise InputError("--db or TUNER_DB has more than one @; in a password, write @ as %40")
    return url.set(drivername="postgresql+psycopg")


def validate_storage_location(database: Database) -> None:
    """Check that a study can be written and will not be lost. Log a warning if space is low.

    Raises:
        InputError: If a location is read-only or temporary, or SQLite is on a network file system.
        StudyError: If the disk is full.
    """
    check_writable(database)
    directories = {"TUNER_HOME": database.home}
    if database.file:
        directories["the SQLite database"] = database.file.parent
    for label, directory in directories.items():
        if "working_dir_files" in directory.parts:
            raise InputError(
                f"{label} is in {directory}, a Ray job's temporary directory, and would be lost; "
                "set TUNER_HOME to the absolute path of a shared directory, and TUNER_DB to a "
                "PostgreSQL URL or a file on the head node (sqlite:////var/tuner/studies.db)"
            )
        free_bytes = shutil.disk_usage(_find_existing_ancestor(directory)).free
        message = f"{directory} has {free_bytes // 2**20} MB free"
        if free_bytes < _MIN_FREE_BYTES:
            raise StudyError(f"{message}; free some space, or move {label}")
        if free_bytes < _LOW_FREE_BYTES:
            logger.warning("%s. If it fills, the study stops and can be resumed.", message)
    if database.file and _NETWORK_FILE_SYSTEM.fullmatch(kind := _get_file_system(database.file)):
        raise InputError(
            f"{database.file} is on a network file system ({kind}), which can corrupt SQLite; "
            "set TUNER_DB to a PostgreSQL URL or a local file (sqlite:////var/tmp/studies.db), "
            "or on SLURM use docker/tuner.sbatch"
        )


def check_writable(database: Database) -> None:
    """Raise InputError if TUNER_HOME or the SQLite database is read-only."""
    required_paths = [("TUNER_HOME", database.home), ("TUNER_HOME", database.home / "studies")]
    if database.file:
        required_paths += [("TUNER_DB", database.file), ("TUNER_DB", database.file.parent)]
    for variable, path in required_paths:
        if not os.access(existing_path := _find_existing_ancestor(path), os.W_OK):
            raise InputError(
                f"{existing_path} is read-only, and this command writes to it; "
                f"make it writable, or set {variable} to a writable location"
            )


def _find_existing_ancestor(path: Path) -> Path:
    return next(filter(Path.exists, (path, *path.parents)))


def _get_file_system(path: Path) -> str:
    """Return the type of the file system that holds `path`, or "" if it is unknown."""
    kinds = {}
    for line in MOUNTS.read_text(errors="replace").splitlines() if MOUNTS.exists() else []:
        _, mount_point, kind, *_ = line.split()
        kinds[Path(mount_point.replace(r"\040", " "))] = kind
    return next((kinds[parent] for parent in path.parents if parent in kinds), "")
