"""Writing and deleting studies, and opening Optuna's storage."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy as sql
import tenacity
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
)
from optuna.storages import RDBStorage
from sqlalchemy import orm

from search_spaces import Axis, Choice
from tuner.errors import InputError
from tuner.store import reader, records, references, tables
from tuner.store.cache import remove_path
from tuner.store.database import Database, check_writable
from tuner.store.lock import StudyLease, StudyLockedError, acquire_study_lock
from tuner.trial import TrialRecord, TrialResult

_OPTUNA_STATES = {"complete": "COMPLETE", "pruned": "PRUNED", "diverged": "FAIL", "failed": "FAIL"}


class StudyWriter:
    """Writes one study with its revisions and sweeps, and holds its lease until `close`.

    Raises:
        StudyLockedError: If another driver holds the lease of `study_name`.
    """

    def __init__(self, database: Database, study_name: str) -> None:
        self.database = database
        create_schema(database)
        with ExitStack() as stack:
            self._lease = stack.enter_context(acquire_study_lock(database, study_name))
            self._run = self._lease.run_transaction
            self._database_id = self._run(partial(references.get_database_id, database))
            stack.pop_all()

    def save_metadata(self, metadata: records.StudyMetadata) -> None:
        """Create or replace the metadata of the study `metadata.name`."""
        references.add_reference(self.database, self._database_id, Path(metadata.directory))
        self._run(tables.replace_metadata, metadata.name, metadata.model_dump(mode="json"))

    def create_trial(
        self, name: str, record: TrialRecord, axes: Sequence[Axis | Choice]
    ) -> TrialRecord:
        """Add a running trial to the study `name`, and return `record` with its trial ID."""
        parameters = [
            (axis.name, *_encode_parameter(axis, record.params[axis.name]))
            for axis in axes
            if axis.name in record.params
        ]
        optuna_name, attributes = f"{name}/{record.family}", records.serialize_trial(record)
        # The number is chosen first, so that a retried insert finds a trial that was committed.
        number = self._run(tables.count_trials, optuna_name)
        trial_id = self._run(tables.insert_trial, optuna_name, number, parameters, attributes)
        return replace(record, id=trial_id)

    def save_curves(self, curves: Mapping[int, Sequence[float]]) -> None:
        """Replace trials' validation scores by epoch, in one transaction. Keys are trial IDs."""
        if curves:
            self._run(tables.replace_curves, curves)

    def finish_trial(self, record: TrialRecord, result: TrialResult) -> TrialRecord:
        """Store `result`, unless the trial is already finished, and return `record` with it."""
        state, attributes = _OPTUNA_STATES[result.state], records.serialize_result(result)
        self._run(tables.finish_trial, record.id, state, result.validation, attributes)
        return replace(record, result=result)

    def disable_retries(self) -> None:
        """Make later writes fail at once if the database is unreachable, as shutdown requires."""
        self._lease.retry_enabled = False

    def close(self) -> None:
        self._lease.close()


def _encode_parameter(axis: Axis | Choice, value: Any) -> tuple[float, str]:
    """Return Optuna's internal form of `value`, and the distribution of `axis` as JSON.

    The untuned baseline may lie outside the search space, so the distribution is widened to it.
    """
    distribution: BaseDistribution
    if isinstance(axis, Choice):
        distribution = CategoricalDistribution(list(dict.fromkeys([*axis.values, value])))
    elif isinstance(value, str):
        distribution = CategoricalDistribution([value])
    else:
        low, high = min(axis.bounds[0], value), max(axis.bounds[1], value)
        if axis.integer:
            is_log = axis.scale == "log" and low > 0
            distribution = IntDistribution(int(low), int(high), log=is_log)
        else:
            is_log = axis.scale in ("log", "inverse") and low > 0
            distribution = FloatDistribution(low, high, log=is_log)
    return distribution.to_internal_repr(value), distribution_to_json(distribution)


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(StudyLockedError), wait=tenacity.wait_fixed(0.2)
)
def create_schema(database: Database) -> None:
    """Create Optuna's tables if they are missing. Raise StudyError for an untested revision."""
    if not database.exists():
        # Optuna fails when two processes create the tables at once.
        with acquire_study_lock(database, "/schema"):
            # Optuna nests connections here. Within transactions, that can exhaust a pooler's pool.
            _open_storage(database, isolation_level="AUTOCOMMIT").engine.dispose()
        database.exists()  # The installed Optuna may have created an untested revision.


def open_read_only_storage(database: Database) -> RDBStorage:
    """Return an Optuna storage whose connections the database refuses to write through."""
    if not database.exists():
        raise InputError(f"{database} holds no studies; run one, or check TUNER_HOME or TUNER_DB")
    if not database.file:
        # This applies to each transaction. A pooler would pass a session setting on to writers.
        return _open_storage(database, execution_options={"postgresql_readonly": True})

    def set_query_only(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA query_only=ON")

    # A pooled connection would keep reading the old file after a snapshot has replaced it.
    events = [(set_query_only, "connect")]
    return _open_storage(database, poolclass=sql.NullPool, pool_events=events)


def _open_storage(database: Database, **engine_options: Any) -> RDBStorage:
    url = database.url.render_as_string(hide_password=False)
    engine_options |= database.get_engine_options()
    with database.translate_errors():
        try:
            return RDBStorage(
                url,
                engine_options,
                skip_compatibility_check=True,
                skip_table_creation=database.exists(),
            )
        except optuna.exceptions.StorageInternalError as error:
            raise (error.__cause__ or error) from None


def delete_study(database: Database, name: str) -> dict[Path, str]:
    """Delete a study with its sweeps and files: all revisions of NAME, or the one NAME@REVISION.

    Returns:
        The directories that were kept, each with the reason.
    """
    base_name, revision = records.split_revision_name(name)
    if not _list_matching_names(database, base_name, revision):
        raise reader.make_study_not_found_error(database, name)
    check_writable(database)
    pattern = re.compile(rf"{re.escape(base_name)}(@\d+)?-[0-9a-f]{{8}}")
    studies_directory = database.home / "studies"
    kept_directories = {}
    with acquire_study_lock(database, base_name) as lease:
        database_id = lease.run_transaction(partial(references.get_database_id, database))
        names = _list_matching_names(database, base_name, revision)
        # Files are deleted before rows, so that an interrupted deletion can be repeated.
        for stored_name in names:
            directory = reader.get_study(database, stored_name, exact=True).directory.root
            if not directory.exists():
                continue
            # The path comes from the database, so only one that tuner would create is trusted.
            if directory.parent != studies_directory or not pattern.fullmatch(directory.name):
                kept_directories[directory] = "it is not in TUNER_HOME"
            elif others := references.release_directory(database, database_id, directory):
                kept_directories[directory] = f"the study is also in {', '.join(others)}"
            else:
                remove_path(directory)
        # Studies with one name share their uploads, whichever database holds them.
        if not any(pattern.fullmatch(path.name) for path in studies_directory.glob("*")):
            remove_path(database.get_uploads_directory(base_name))
        _delete_optuna_studies(lease, tuple(f"{stored_name}/" for stored_name in names))
    return kept_directories


def _list_matching_names(database: Database, base_name: str, revision: int | None) -> list[str]:
    """Return the stored names of one revision (of all, if None) of a study and of its sweeps."""
    names = []
    for name in reader.list_stored_names(database):
        stored_base, stored_revision = records.split_revision_name(name.partition("/")[0])
        if stored_base == base_name and revision in (None, stored_revision or 1):
            names.append(name)
    return names


def _delete_optuna_studies(lease: StudyLease, prefixes: tuple[str, ...]) -> None:
    storage = _open_storage(lease.database, poolclass=sql.NullPool)

    def list_names(connection: sql.Connection) -> list[str]:
        # On the lease's connection, Optuna's calls are part of the fenced transaction.
        storage.scoped_session = orm.scoped_session(orm.sessionmaker(connection))
        return [name for name in optuna.get_all_study_names(storage) if name.startswith(prefixes)]

    def delete_if_ours(connection: sql.Connection, name: str) -> None:
        keys = [records.TRIAL_ATTRIBUTE]
        trial_count = len(tables.select_trial_attributes(connection, name, keys))
        # Another program's Optuna study may have a name with the same prefix.
        if trial_count == tables.count_trials(connection, name):
            with suppress(KeyError):  # A retried transaction may find it deleted.
                storage.delete_study(storage.get_study_id_from_name(name))

    # Metadata is deleted last, so that an interrupted deletion can be repeated.
    names = lease.run_transaction(list_names)
    for name in sorted(names, key=lambda name: name.endswith(tables.METADATA_SUFFIX)):
        lease.run_transaction(delete_if_ours, name)
