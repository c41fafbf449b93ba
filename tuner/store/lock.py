"""The lease that admits one writer to a study.

A lease is a row of the table `tuner_leases` with a random fencing token. Every write transaction
first renews that row by its token, so a driver that has lost its lease cannot write. Nothing
depends on session state, which a connection pooler does not preserve.

A lease can be taken over once its holder is dead. The holder keeps `flock` on a file that is named
after its token, which shows at once whether it is alive, but only to processes under the same
kernel: `flock` may be local to a node. Any other process waits until the lease expires.
"""

import fcntl
import json
import logging
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sql
import tenacity
from filelock import FileLock

from tuner.errors import StudyError
from tuner.fileio import hash_json
from tuner.store.database import Database, DatabaseError
from tuner.store.records import StudySnapshot

logger = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
RENEWAL_SECONDS = 5.0
RECONNECT_TIMEOUT_SECONDS = 6 * 3600.0
_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")
_ADVISORY_LOCK_KEY = int(hash_json("tuner_leases")[:15], 16)

leases = sql.Table(
    "tuner_leases",
    sql.MetaData(),
    sql.Column("name", sql.Text, primary_key=True),
    sql.Column("token", sql.Text, nullable=False),
    sql.Column("holder", sql.Text, nullable=False),
    sql.Column("kernel_id", sql.Text, nullable=False),
    sql.Column("expires_at", sql.Double, nullable=False),
)
# These run in every transaction, and text is cheaper than a built expression.
_RENEW_SQLITE = sql.text(
    "UPDATE tuner_leases SET expires_at = :now + :duration WHERE name = :name AND token = :token"
)
# The timeout ends the transaction of a paused driver, which would otherwise block a takeover.
_RENEW_POSTGRESQL = sql.text("""
    UPDATE tuner_leases SET expires_at = extract(epoch FROM clock_timestamp()) + :duration
    WHERE name = :name AND token = :token
    RETURNING set_config('idle_in_transaction_session_timeout', :timeout, true)
""")


class StudyLockedError(StudyError):
    """Another process holds the study's lease."""


class StudyLease:
    """The right to write the study `name`, with its revisions and sweeps, until `close`.

    Raises:
        StudyLockedError: If a live process holds the lease.
        StudyError: If a SLURM job is using the database.
    """

    def __init__(self, database: Database, name: str) -> None:
        self.database, self.name = database, name
        self.retry_enabled = True
        self._token = uuid.uuid4().hex
        with ExitStack() as stack:
            stack.enter_context(_exclude_slurm_jobs(database))
            self._connection = stack.enter_context(database.connect())
            _create_lease_table(database, self._connection)
            stack.enter_context(_hold_token_file(database.locks_directory / self._token))
            self._acquire_lease()
            stack.callback(self._release)
            is_closed = threading.Event()
            stack.callback(is_closed.set)
            threading.Thread(target=self._renew_periodically, args=[is_closed], daemon=True).start()
            self._stack = stack.pop_all()

    def run_transaction[T](self, operation: Callable[..., T], *args: Any) -> T:
        """Run `operation(connection, *args)` in a transaction, and retry after transient errors.

        `operation` must be idempotent: the connection can fail after the server has committed.

        Raises:
            StudyError: If the lease was lost. Nothing is written.
            DatabaseError: If the database is unreachable for RECONNECT_TIMEOUT_SECONDS.
        """
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda error: self.retry_enabled and getattr(error, "is_transient", False)
            ),
            wait=tenacity.wait_exponential(0.2, max=5),
            stop=tenacity.stop_after_delay(RECONNECT_TIMEOUT_SECONDS),
            before_sleep=lambda _: logger.warning("Waiting for the database %s.", self.database),
            reraise=True,
        )
        return retrying(self._attempt_transaction, operation, *args)

    def close(self) -> None:
        with suppress(DatabaseError):
            self._stack.close()

    def _attempt_transaction[T](self, operation: Callable[..., T], *args: Any) -> T:
        _check_slurm_lease(self.database)
        with self.database.translate_errors(), self._connection.begin():
            # The renewal locks the row, so no takeover can commit before this transaction ends.
            if not self._renew(self._connection):
                row = _select_lease(self._connection, self.name)
                change = f"run by {row.holder}" if row else "run or deleted by another process"
                raise StudyError(
                    f"{self.name} was {change} while this driver was paused or disconnected, "
                    "so this driver has stopped"
                )
            return operation(self._connection, *args)

    def _acquire_lease(self) -> None:
        connection = self._connection
        while True:
            # A plain read refuses at once, even if the holder is paused inside a transaction.
            with connection.begin():
                previous = _select_lease(connection, self.name)
            if previous and (holder := _describe_live_holder(self.database, previous)):
                raise StudyLockedError(f"{self.name} is being run by {holder}")
            with suppress(sql.exc.IntegrityError), connection.begin():
                if previous:
                    # If the holder has renewed since the read, this deletes nothing.
                    match = {"token": previous.token, "expires_at": previous.expires_at}
                    connection.execute(sql.delete(leases).filter_by(**match))
                values = {"name": self.name, "token": self._token, "holder": get_driver_id()}
                values["kernel_id"] = _get_kernel_id()
                connection.execute(sql.insert(leases).values(**values, expires_at=0))
                self._renew(connection)
                break
        if previous:
            with suppress(OSError):
                _get_token_path(self.database, previous).unlink()

    def _renew(self, connection: sql.Connection) -> bool:
        """Extend the lease within the current transaction. Return False if it was lost."""
        values = {"name": self.name, "token": self._token, "duration": LEASE_SECONDS}
        if self.database.file:
            return bool(connection.execute(_RENEW_SQLITE, values | {"now": time.time()}).rowcount)
        timeout = f"{1000 * LEASE_SECONDS:.0f}"
        return bool(connection.execute(_RENEW_POSTGRESQL, values | {"timeout": timeout}).all())

    def _renew_periodically(self, is_closed: threading.Event) -> None:
        while not is_closed.wait(RENEWAL_SECONDS):
            with suppress(DatabaseError), self.database.connect() as connection, connection.begin():
                self._renew(connection)

    def _release(self) -> None:
        # An open transaction remains if a signal interrupted its commit or rollback.
        self._connection.rollback()
        with self._connection.begin():
            self._connection.execute(sql.delete(leases).filter_by(token=self._token))


def acquire_study_lock(database: Database, name: str) -> closing[StudyLease]:
    """Acquire the lease of the study `name`, and return a context manager that releases it."""
    return closing(StudyLease(database, name))


def get_driver_id() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def get_study_state(database: Database, snapshot: StudySnapshot) -> str:
    """Return the stored state, or "interrupted" if it is "running" but its driver is dead."""
    metadata = snapshot.metadata
    if metadata.state != "running":
        return metadata.state
    # The lease's holder may be running another revision or a sweep of the study.
    is_alive = find_lease_holder(database, metadata.spec["name"]) == metadata.driver
    return "running" if is_alive else "interrupted"


def find_lease_holder(database: Database, name: str) -> str | None:
    """Return the driver ID of the live process that holds the lease of the study `name`."""
    with database.connect() as connection:
        has_table = sql.inspect(connection).has_table(leases.name)
        row = _select_lease(connection, name) if has_table else None
    if row is None:
        return None
    if (is_alive := _probe_holder(database, row)) is None:
        # The leases in a SLURM job's snapshot are expired, and last as long as the job's own.
        is_alive = row.seconds_left > 0 or _find_slurm_holder(database) is not None
    return row.holder if is_alive else None


def _get_current_time(connection: sql.Connection) -> Any:
    """Return Unix time, from the server's clock on PostgreSQL, since nodes' clocks may differ."""
    if connection.dialect.name == "sqlite":
        return time.time()
    return sql.cast(sql.extract("epoch", sql.func.clock_timestamp()), sql.Double)


def _select_lease(connection: sql.Connection, name: str) -> sql.Row | None:
    seconds_left = (leases.c.expires_at - _get_current_time(connection)).label("seconds_left")
    return connection.execute(sql.select(leases, seconds_left).filter_by(name=name)).first()


def _create_lease_table(database: Database, connection: sql.Connection) -> None:
    """Create the table if it is missing. Concurrent callers take turns."""
    with ExitStack() as stack:
        if database.file:
            stack.enter_context(FileLock(database.locks_directory / "schema"))
        with connection.begin():
            if database.file:
                # Without a write-ahead log, an open reader makes a write fail.
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            elif not sql.inspect(connection).has_table(leases.name):
                connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_ADVISORY_LOCK_KEY)))
            if not sql.inspect(connection).has_table(leases.name):
                connection.execute(sql.schema.CreateTable(leases, if_not_exists=True))


def _describe_live_holder(database: Database, row: sql.Row) -> str | None:
    """Return the holder of a lease and what to do about it, or None if it can be taken over."""
    is_alive = _probe_holder(database, row)
    if is_alive is None and row.seconds_left > 0:
        return (
            f"{row.holder}; wait for it, or stop it. If it has died, its lease expires in "
            f"{row.seconds_left + 0.5:.0f} seconds"
        )
    return f"{row.holder}; wait for it, or stop it" if is_alive else None


def _probe_holder(database: Database, row: sql.Row) -> bool | None:
    """Return whether a lease's holder is alive, or None if this process cannot tell."""
    if row.kernel_id != _get_kernel_id():
        return None
    try:
        with _get_token_path(database, row).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def _get_token_path(database: Database, row: sql.Row) -> Path:
    # The token comes from the database, so it must not be able to name another directory.
    return database.locks_directory / Path(row.token).name


def _get_kernel_id() -> str:
    """Return an ID that the containers of one machine share."""
    return _BOOT_ID_PATH.read_text().strip() if _BOOT_ID_PATH.exists() else socket.gethostname()


@contextmanager
def _hold_token_file(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            path.unlink()  # The file system has no flock, so only the expiry applies.
        is_released = True
        try:
            yield
        except sql.exc.DBAPIError:
            is_released = False  # The row may remain, and the unlocked file shows that it is dead.
            raise
        finally:
            if is_released:
                path.unlink(missing_ok=True)


@contextmanager
def _exclude_slurm_jobs(database: Database) -> Iterator[None]:
    """Refuse a SQLite file that a SLURM job will overwrite with its copy, and refuse new jobs."""
    if not database.file:
        yield
        return
    database.file.parent.mkdir(parents=True, exist_ok=True)
    _check_slurm_lease(database)
    with Path(f"{database.file}.loan").open("a+") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = Path(lock_file.name).read_text().strip()
            raise StudyError(f"{database} is in use by {holder}; wait for it, or stop it") from None
        yield


def _check_slurm_lease(database: Database) -> None:
    """Raise StudyError if a SLURM job holds the database. Revoke any lease that has expired."""
    paths = _list_slurm_leases(database)
    if paths and (holder := _find_slurm_holder(database)):
        raise StudyError(f"{database} is in use by {holder}; wait for it, or stop it")
    # A paused job publishes snapshots from its lease's directory, and cannot once that is gone.
    for path in paths:
        shutil.rmtree(path.parent, ignore_errors=True)


def _find_slurm_holder(database: Database) -> str | None:
    """Return the job that holds an unexpired lease file, as docker/tuner.sbatch writes it."""
    for path in _list_slurm_leases(database):
        with suppress(FileNotFoundError, ValueError):
            lease = json.loads(path.read_text())
            if lease["expires_at"] >= time.time():
                end_time = time.strftime("%H:%M:%S", time.localtime(lease["expires_at"]))
                return f"{lease['holder']} on {lease['host']} (lease valid until {end_time})"
    return None


def _list_slurm_leases(database: Database) -> list[Path]:
    root = Path(f"{database.file}.lease")
    return list(root.glob("*/lease.json")) if database.file and root.is_dir() else []
