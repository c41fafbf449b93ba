"""SQL on Optuna's tables. No other module depends on Optuna's schema.

Optuna's storage API creates the schema, deletes studies and serves the dashboard. Reads and trial
writes use SQL, for three reasons:

- A write must be one idempotent transaction that checks the study's fencing token. Optuna finishes
  a trial in several transactions, on connections of its own.
- Optuna stores a learning curve one epoch at a time, so a trial of 60 epochs takes
  about 200 ms of CPU time on SQLite, against about 6 ms here.
- Importing Optuna would take longer than the rest of `tuner status`.

`has_schema` refuses any schema revision that these statements were not tested with.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sql

from tuner.errors import StudyError

TESTED_REVISIONS = ("v3.2.0.a",)
"""Alembic revisions of Optuna's schema."""
# A study's metadata is the user attribute _METADATA_KEY of the Optuna study NAME/ce.
_METADATA_KEY, METADATA_SUFFIX = "tuner", "/ce"


def _declare_table(name: str, columns: str, *typed_columns: sql.ColumnClause) -> sql.TableClause:
    return sql.table(name, *map(sql.column, columns.split()), *typed_columns)


studies = _declare_table("studies", "study_id study_name")
directions = _declare_table("study_directions", "study_id objective direction")
study_attributes = _declare_table("study_user_attributes", "study_id key value_json")
_timestamps = [sql.column(name, sql.DateTime) for name in ("datetime_start", "datetime_complete")]
trials = _declare_table("trials", "trial_id study_id number state", *_timestamps)
trial_attributes = _declare_table("trial_user_attributes", "trial_id key value_json")
params = _declare_table("trial_params", "trial_id param_name param_value distribution_json")
values = _declare_table("trial_values", "trial_id objective value value_type")
curves = _declare_table(
    "trial_intermediate_values", "trial_id step intermediate_value intermediate_value_type"
)


def has_schema(connection: sql.Connection, database_name: str) -> bool:
    """Return whether Optuna has finished creating its tables.

    Raises:
        StudyError: If their schema revision is not in TESTED_REVISIONS.
    """
    if not sql.inspect(connection).has_table("alembic_version"):
        return False
    revision = connection.scalar(sql.text("SELECT version_num FROM alembic_version"))
    if revision not in (None, *TESTED_REVISIONS):
        raise StudyError(
            f"the database {database_name} has Optuna's schema revision {revision}; expected "
            f"{' or '.join(TESTED_REVISIONS)}. Upgrade tuner if the database is newer, or run "
            "`optuna storage upgrade` if it is older"
        )
    return revision is not None


def select_metadata(connection: sql.Connection, name: str | None = None) -> list[dict[str, Any]]:
    """Return the serialized metadata of the study `name`, or of every study."""
    if not sql.inspect(connection).has_table(study_attributes.name):
        return []
    query = sql.select(study_attributes.c.value_json).filter_by(key=_METADATA_KEY)
    if name is not None:
        query = query.filter_by(study_id=_select_study_id(name + METADATA_SUFFIX).scalar_subquery())
    return [json.loads(text) for text in connection.scalars(query)]


def select_names(connection: sql.Connection) -> list[str]:
    """Return the name of every study that has metadata."""
    study_ids = sql.select(study_attributes.c.study_id).filter_by(key=_METADATA_KEY)
    query = sql.select(studies.c.study_name).where(studies.c.study_id.in_(study_ids))
    return sorted(name.removesuffix(METADATA_SUFFIX) for name in connection.scalars(query))


def select_trial_attributes(
    connection: sql.Connection, optuna_name: str, keys: Sequence[str]
) -> dict[int, dict[str, Any]]:
    """Return the user attributes `keys` of an Optuna study's trials, by ascending trial ID."""
    query = (
        sql.select(trial_attributes)
        .join(trials, trials.c.trial_id == trial_attributes.c.trial_id)
        .where(trials.c.study_id == _select_study_id(optuna_name).scalar_subquery())
        .where(trial_attributes.c.key.in_(keys))
        .order_by(trials.c.trial_id)
    )
    attributes: dict[int, dict[str, Any]] = defaultdict(dict)
    for trial_id, key, text in connection.execute(query):
        attributes[trial_id][key] = json.loads(text)
    return attributes


def replace_metadata(connection: sql.Connection, name: str, metadata: Mapping[str, Any]) -> None:
    row = {"study_id": _ensure_study(connection, name + METADATA_SUFFIX), "key": _METADATA_KEY}
    connection.execute(sql.delete(study_attributes).filter_by(**row))
    connection.execute(sql.insert(study_attributes), row | {"value_json": json.dumps(metadata)})


def count_trials(connection: sql.Connection, optuna_name: str) -> int:
    study_id = _select_study_id(optuna_name).scalar_subquery()
    return connection.scalar(sql.select(sql.func.count()).where(trials.c.study_id == study_id)) or 0


def insert_trial(
    connection: sql.Connection,
    optuna_name: str,
    number: int,
    parameters: Sequence[tuple[str, float, str]],
    attributes: Mapping[str, Any],
) -> int:
    """Insert the running trial `number`, unless it exists, and return its trial ID.

    Args:
        parameters: Each parameter's name, internal value and distribution as JSON.
    """
    row: dict[str, Any] = {"study_id": _ensure_study(connection, optuna_name), "number": number}
    if trial_id := connection.scalar(sql.select(trials.c.trial_id).filter_by(**row)):
        return trial_id
    row |= {"state": "RUNNING", "datetime_start": _get_timestamp()}
    trial_id = connection.scalar(sql.insert(trials).returning(trials.c.trial_id), row)
    _insert_rows(connection, params, [(trial_id, *parameter) for parameter in parameters])
    _insert_attributes(connection, trial_id, attributes)
    return trial_id


def replace_curves(connection: sql.Connection, by_trial_id: Mapping[int, Sequence[float]]) -> None:
    connection.execute(sql.delete(curves).where(curves.c.trial_id.in_(by_trial_id)))
    rows = [
        (trial_id, epoch, value, "FINITE")
        for trial_id, curve in by_trial_id.items()
        for epoch, value in enumerate(curve, 1)
    ]
    _insert_rows(connection, curves, rows)


def finish_trial(
    connection: sql.Connection,
    trial_id: int,
    state: str,
    value: float | None,
    attributes: Mapping[str, Any],
) -> None:
    """Give a running trial its final Optuna `state`. A finished trial is left unchanged."""
    update = sql.update(trials).filter_by(trial_id=trial_id).where(sql.text("state = 'RUNNING'"))
    if connection.execute(update, {"state": state, "datetime_complete": _get_timestamp()}).rowcount:
        _insert_attributes(connection, trial_id, attributes)
        _insert_rows(connection, values, [] if value is None else [(trial_id, 0, value, "FINITE")])


def _select_study_id(optuna_name: str) -> sql.Select:
    return sql.select(studies.c.study_id).filter_by(study_name=optuna_name)


def _ensure_study(connection: sql.Connection, optuna_name: str) -> int:
    """Return the ID of an Optuna study, creating the study if necessary."""
    if (study_id := connection.scalar(_select_study_id(optuna_name))) is None:
        insert = sql.insert(studies).returning(studies.c.study_id)
        study_id = connection.scalar(insert, {"study_name": optuna_name})
        _insert_rows(connection, directions, [(study_id, 0, "MAXIMIZE")])
    return study_id


def _insert_rows(connection: sql.Connection, table: sql.TableClause, rows: Sequence[tuple]) -> None:
    if rows:
        mappings = [dict(zip(table.c.keys(), row, strict=True)) for row in rows]
        connection.execute(sql.insert(table), mappings)


def _insert_attributes(
    connection: sql.Connection, trial_id: int, attributes: Mapping[str, Any]
) -> None:
    rows = [(trial_id, key, json.dumps(value)) for key, value in attributes.items()]
    _insert_rows(connection, trial_attributes, rows)


def _get_timestamp() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)
