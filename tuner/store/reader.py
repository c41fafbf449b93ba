"""Reading studies from the database, without importing Optuna."""

from pathlib import Path

import sqlalchemy as sql

from tuner.artifacts import StudyDirectory
from tuner.errors import InputError, suggest_name
from tuner.fileio import check_format_version
from tuner.store import tables
from tuner.store.database import Database
from tuner.store.records import (
    RESULT_ATTRIBUTE,
    TRIAL_ATTRIBUTE,
    StudyMetadata,
    StudySnapshot,
    deserialize_trial,
    make_revision_name,
    split_revision_name,
)
from tuner.trial import TrialRecord


def list_study_names(database: Database, prefix: str = "") -> list[str]:
    """Return the names of the studies, without revisions.

    Args:
        prefix: Selects the stored studies directly below it instead, such as `NAME@2/sweep/`.
    """
    names = (name for name in list_stored_names(database) if name.startswith(prefix))
    child_names = (name for name in names if "/" not in name.removeprefix(prefix))
    return sorted({split_revision_name(name)[0] for name in child_names})


def list_revisions(database: Database, name: str) -> list[int]:
    """Return the stored revisions of the study `name`, in ascending order."""
    pairs = map(split_revision_name, list_stored_names(database))
    return sorted(revision or 1 for base_name, revision in pairs if base_name == name)


def resolve_stored_name(database: Database, name: str) -> str:
    """Return the stored name for a name that a user gave: NAME means the latest revision."""
    if "/" in name:
        return name
    base_name, revision = split_revision_name(name)
    return make_revision_name(base_name, revision or max(list_revisions(database, name), default=1))


def list_stored_names(database: Database) -> list[str]:
    """Return the sorted names of all stored studies, including revisions and sweeps."""
    if not database.exists():
        return []
    with database.connect() as connection:
        return tables.select_names(connection)


def find_study(database: Database, name: str, exact: bool = False) -> StudySnapshot | None:
    """Return the study `name`, or None if there is none.

    Args:
        exact: Whether `name` is a stored name, in which NAME means revision 1, not the latest.
    """
    if not database.exists():
        return None
    name = name if exact else resolve_stored_name(database, name)
    with database.connect() as connection:
        if (metadata := read_metadata(connection, name)) is None:
            return None
        trials = []
        for label, family in metadata.families.items():
            trials += select_current_trials(_read_trials(connection, name, label), family.source)
    # TUNER_HOME may have moved since the study was stored.
    local_path = database.home / "studies" / Path(metadata.directory).name
    root = local_path if local_path.exists() else Path(metadata.directory)
    return StudySnapshot(metadata, StudyDirectory(root), trials)


def get_study(database: Database, name: str, exact: bool = False) -> StudySnapshot:
    """Like `find_study`, but raise InputError if there is no such study."""
    if (snapshot := find_study(database, name, exact)) is None:
        raise make_study_not_found_error(database, name)
    return snapshot


def read_metadata(connection: sql.Connection, name: str) -> StudyMetadata | None:
    """Return the metadata of the study `name`. Raise StudyError if it has a later format."""
    for document in tables.select_metadata(connection, name):
        check_format_version(document["format"], f"the study {name}")
        return StudyMetadata.model_validate(document)
    return None


def make_study_not_found_error(database: Database, name: str) -> InputError:
    base_name = split_revision_name(name)[0]
    if revisions := list_revisions(database, base_name):
        choices = ", ".join(f"{base_name}@{revision}" for revision in revisions)
        return InputError(f"{database} has no study {name}; choose from {choices}")
    names = list_study_names(database)
    fix = suggest_name(name, names) if names else "it holds none; check TUNER_HOME or TUNER_DB"
    return InputError(f"{database} has no study {name}; {fix}")


def read_trials(database: Database, name: str, family: str) -> list[TrialRecord]:
    """Return all trials of `family`, oldest first, including those of earlier loss sources."""
    with database.connect() as connection:
        return _read_trials(connection, name, family)


def select_current_trials(trials: list[TrialRecord], source: str | None) -> list[TrialRecord]:
    """Return the newest record of each (params, seed) among those with the digest `source`."""
    matching = (trial for trial in trials if trial.source == source)
    newest = {(frozenset(trial.params.items()), trial.seed): trial for trial in matching}
    return list(newest.values())


def _read_trials(connection: sql.Connection, name: str, family: str) -> list[TrialRecord]:
    keys = (TRIAL_ATTRIBUTE, RESULT_ATTRIBUTE)
    rows = tables.select_trial_attributes(connection, f"{name}/{family}", keys)
    return [deserialize_trial(family, *row) for row in rows.items()]
