import threading
from contextlib import closing
from dataclasses import replace

import optuna
import pytest
import sqlalchemy as sql

from search_spaces import Axis, Choice
from tests.store.samples import AXES, FORK, make_metadata, make_trial
from tests.studies import TINY, run_in_process
from tuner.errors import StudyError
from tuner.store import lock, reader
from tuner.store.database import Database, DatabaseError
from tuner.store.writer import StudyWriter, open_read_only_storage
from tuner.trial import TrialResult

RESULT = TrialResult("complete", 2, validation=61.123456789012)


@pytest.fixture
def writer(database):
    with closing(StudyWriter(database, "shop")) as writer:
        writer.save_metadata(make_metadata(database))
        yield writer


def test_reader_returns_written_metadata_and_trials(database, writer):
    rows = [
        writer.finish_trial(writer.create_trial("shop", make_trial(), AXES), RESULT),
        writer.create_trial("shop", make_trial(1.0), AXES),
    ]
    record = reader.get_study(database, "shop")
    assert (record.metadata, record.trials) == (make_metadata(database), rows)
    assert [trial.state for trial in record.trials] == ["complete", "running"]


def test_optuna_reads_written_family(database, writer):
    first, second = (writer.create_trial("shop", make_trial(q), AXES) for q in (0.5, 1.0))
    writer.save_curves({first.id: [1.0, 2.0, 3.0]})
    writer.save_curves({first.id: [40.0, 61.0]})
    writer.finish_trial(first, RESULT)
    writer.finish_trial(second, TrialResult("diverged", reason="not finite"))
    storage = optuna.storages.RDBStorage(database.url.render_as_string(hide_password=False))
    study = optuna.load_study(study_name="shop/gce", storage=storage)
    best, other = study.best_trial, study.trials[1]
    storage.engine.dispose()
    assert (best.number, best.params, best.value) == (0, {"q": 0.5}, RESULT.validation)
    assert best.intermediate_values == {1: 40, 2: 61}
    assert 0 <= best.duration.total_seconds() < 600
    assert (other.state.name, other.user_attrs["reason"]) == ("FAIL", "diverged: not finite")


def test_finish_trial_keeps_first_result(database, writer):
    trial = writer.create_trial("shop", make_trial(), AXES)
    writer.finish_trial(trial, RESULT)
    writer.finish_trial(trial, TrialResult("failed", reason="late"))
    assert reader.get_study(database, "shop").trials[0].result == RESULT


def test_retried_transactions_are_idempotent(database, writer, monkeypatch):
    run = writer._run
    monkeypatch.setattr(writer, "_run", lambda *args: (run(*args), run(*args))[1])
    for q in (0.5, 1.0):
        trial = writer.create_trial("shop", make_trial(q), AXES)
        writer.save_curves({trial.id: [1.0]})
        writer.finish_trial(trial, RESULT)
    assert [trial.params["q"] for trial in reader.read_trials(database, "shop", "gce")] == [
        0.5,
        1.0,
    ]


def test_open_reader_does_not_block_write(database, writer):
    writer.create_trial("shop", make_trial(), AXES)
    with database.connect() as connection:
        connection.exec_driver_sql("BEGIN")
        assert connection.scalar(sql.text("SELECT count(*) FROM trials")) == 1
        writer.create_trial("shop", make_trial(1.0), AXES)
    assert len(reader.get_study(database, "shop").trials) == 2


def test_later_format_is_refused(database, writer):
    writer.save_metadata(make_metadata(database).model_copy(update={"format": 99}))
    with pytest.raises(StudyError, match="upgrade tuner"):
        reader.get_study(database, "shop")


def test_concurrent_studies_share_new_database(database, url):
    run_in_process(TINY, database.home / "imports")
    barrier = FORK.Barrier(3)

    def run_driver(name):
        barrier.wait()
        run_in_process(TINY | {"name": name}, database.home, url)

    drivers = [FORK.Process(target=run_driver, args=[name]) for name in "abc"]
    for driver in drivers:
        driver.start()
    for driver in drivers:
        driver.join()
    assert [reader.get_study(database, name).metadata.state for name in "abc"] == ["finished"] * 3


@pytest.fixture
def postgres_writer(postgres_url, tmp_path):
    database = Database(postgres_url, tmp_path)
    with closing(StudyWriter(database, "shop")) as writer:
        writer.save_metadata(make_metadata(database))
        yield writer


def test_writer_reconnects_after_server_restart(postgres, postgres_writer, caplog):
    writer = postgres_writer
    postgres.stop()
    (restart_timer := threading.Timer(0.5, postgres.start)).start()
    trial = writer.create_trial("shop", make_trial(), AXES)
    restart_timer.join()
    assert reader.get_study(writer.database, "shop").trials == [trial]
    assert lock.find_lease_holder(writer.database, "shop") == lock.get_driver_id()
    assert "Waiting for the database" in caplog.text and postgres.password not in caplog.text


def test_writer_stops_retrying_after_timeout(postgres, postgres_writer, monkeypatch):
    monkeypatch.setattr(lock, "RECONNECT_TIMEOUT_SECONDS", 0.2)
    postgres.stop()
    try:
        with pytest.raises(DatabaseError, match="Connection refused"):
            postgres_writer.create_trial("shop", make_trial(), AXES)
    finally:
        postgres.start()


def test_parameters_outside_the_search_space_are_stored(database, writer):
    axes = [Axis("decay", (0.1,), (0.01, 1), "log"), Choice("method", ("elr", "relabel")), *AXES]
    params = {"decay": 0.0, "method": "standard"}
    writer.create_trial("shop", replace(make_trial(), params=params), axes)
    storage = open_read_only_storage(database)
    assert optuna.load_study(study_name="shop/gce", storage=storage).trials[0].params == params
    storage.engine.dispose()
    assert reader.get_study(database, "shop").trials[0].params == params


def test_untested_schema_revision_is_refused(database, writer):
    writer.close()
    with database.connect() as connection, connection.begin():
        connection.execute(sql.text("UPDATE alembic_version SET version_num = 'v9.0.0.a'"))
    for open_study in (StudyWriter, reader.get_study):
        with pytest.raises(StudyError, match=r"revision v9\.0\.0\.a; expected v3\.2\.0\.a"):
            open_study(database, "shop")
