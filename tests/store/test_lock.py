"""Two drivers never both write, on SQLite, on PostgreSQL and behind PgBouncer."""

import json
import os
import signal
import time
from contextlib import closing

import optuna
import pytest

import tuner
from tests.cluster.machines import wait_until
from tests.store.samples import AXES, FORK, make_metadata, make_trial
from tests.studies import TINY, run_in_process
from tuner.errors import StudyError
from tuner.store import lock, reader
from tuner.store.database import Database
from tuner.store.snapshot import write_snapshot
from tuner.store.writer import StudyWriter, delete_study, open_read_only_storage


@pytest.fixture(params=["sqlite", "postgres_url", "pgbouncer_url"])
def url(request):
    return None if request.param == "sqlite" else request.getfixturevalue(request.param)


@pytest.fixture
def start_driver(database):
    """Return a function that runs `action(writer)` in a new driver of the study `tiny`."""
    processes = []

    def start_process(action=lambda _: time.sleep(600), is_remote=False):
        is_holding = FORK.Event()

        def run_driver():
            if is_remote:
                lock._get_kernel_id = lambda: "another machine"
            writer = StudyWriter(database, "tiny")
            writer.save_metadata(make_metadata(database, "tiny"))
            is_holding.set()
            action(writer)

        processes.append(process := FORK.Process(target=run_driver))
        process.start()
        assert is_holding.wait(60)
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.join()


def get_state(database):
    return lock.get_study_state(database, reader.get_study(database, "tiny"))


@pytest.mark.parametrize("is_remote", [False, True])
def test_live_driver_refuses_run_delete_and_stop(database, url, start_driver, is_remote):
    holder = f"process {start_driver(is_remote=is_remote).pid} on "
    with pytest.raises(StudyError, match=f"tiny is being run by {holder}"):
        run_in_process(TINY, database.home, url)
    with pytest.raises(StudyError, match=holder):
        tuner.delete("tiny", db=url, home=database.home)
    with pytest.raises(tuner.InputError, match=f"{holder}.*SIGTERM"):
        tuner.stop("tiny", db=url, home=database.home)
    assert tuner.status("tiny", db=url, home=database.home)["state"] == "running"
    StudyWriter(database, "another").close()


def test_killed_local_driver_is_replaced_at_once(database, start_driver):
    driver = start_driver()
    driver.kill()
    driver.join()
    assert get_state(database) == "interrupted"
    with closing(StudyWriter(database, "tiny")):
        # The new holder has not started this revision.
        assert get_state(database) == "interrupted"
    assert [path.name for path in database.locks_directory.iterdir()] in ([], ["schema"])


def test_idle_driver_renews_its_lease(database, start_driver, monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.05)
    start_driver(is_remote=True)

    def get_expiry():
        with database.connect() as connection:
            return lock._select_lease(connection, "tiny").expires_at

    first_expiry = get_expiry()
    wait_until(lambda: get_expiry() > first_expiry, 30)


@pytest.mark.parametrize("is_successor_running", [True, False])
def test_paused_driver_cannot_write_after_takeover(
    database, start_driver, monkeypatch, is_successor_running
):
    errors = FORK.Queue()

    def pause_then_write(writer):
        os.kill(os.getpid(), signal.SIGSTOP)
        try:
            writer.create_trial("tiny", make_trial(), AXES)
        except StudyError as error:
            errors.put(str(error))

    monkeypatch.setattr(lock, "LEASE_SECONDS", 1)
    driver = start_driver(pause_then_write, is_remote=True)
    os.waitid(os.P_PID, driver.pid, os.WSTOPPED)
    wait_until(lambda: get_state(database) == "interrupted", 30)
    monkeypatch.undo()
    with closing(StudyWriter(database, "tiny")) as successor:
        trial = successor.create_trial("tiny", make_trial(1.0), AXES)
        if not is_successor_running:
            successor.close()
        os.kill(driver.pid, signal.SIGCONT)
        assert "while this driver was paused or disconnected" in errors.get(timeout=60)
    assert reader.get_study(database, "tiny").trials == [trial]


@pytest.mark.parametrize("url", ["postgres_url", "pgbouncer_url"], indirect=True)
def test_driver_paused_inside_a_transaction_is_rolled_back(database, start_driver, monkeypatch):
    def write_then_pause(connection):
        connection.exec_driver_sql("DELETE FROM study_user_attributes")
        os.kill(os.getpid(), signal.SIGSTOP)

    monkeypatch.setattr(lock, "LEASE_SECONDS", 1)
    driver = start_driver(lambda writer: writer._run(write_then_pause), is_remote=True)
    os.waitid(os.P_PID, driver.pid, os.WSTOPPED)
    wait_until(lambda: get_state(database) == "interrupted", 30)
    with closing(StudyWriter(database, "tiny")) as successor:
        successor.create_trial("tiny", make_trial(), AXES)
    assert len(reader.get_study(database, "tiny").trials) == 1


def test_one_of_several_simultaneous_drivers_gets_the_lease(database):
    barrier, outcomes = FORK.Barrier(4), FORK.Queue()

    def contend_for_lease():
        barrier.wait()
        try:
            _writer = StudyWriter(database, "tiny")
            outcomes.put("acquired")
        except Exception as error:
            outcomes.put(type(error).__name__)
        barrier.wait()

    processes = [FORK.Process(target=contend_for_lease, daemon=True) for _ in range(4)]
    for process in processes:
        process.start()
    assert sorted(outcomes.get(timeout=90) for _ in processes) == [
        *["StudyLockedError"] * 3,
        "acquired",
    ]
    for process in processes:
        process.join()


def test_read_only_storage_refuses_writes_and_leaves_writers_alone(database):
    with closing(StudyWriter(database, "tiny")) as writer:
        writer.save_metadata(make_metadata(database, "tiny"))
        storage = open_read_only_storage(database)
        with pytest.raises(optuna.exceptions.StorageInternalError):
            storage.delete_study(storage.get_study_id_from_name("tiny/ce"))
        for q in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7):
            writer.create_trial("tiny", make_trial(q), AXES)
        assert len(storage.get_all_trials(storage.get_study_id_from_name("tiny/gce"))) == 7
        storage.engine.dispose()
    delete_study(database, "tiny")
    assert reader.list_stored_names(database) == []


def test_slurm_lease_file_applies_without_flock(tmp_path):
    live, shared = Database(home=tmp_path / "node"), Database(home=tmp_path / "shared")
    with closing(StudyWriter(live, "tiny")) as writer:
        writer.save_metadata(make_metadata(live, "tiny"))
        write_snapshot(live.file, shared.file)
    assert get_state(shared) == "interrupted"
    (lease_directory := shared.home / "studies.db.lease/token").mkdir(parents=True)
    lease = {"holder": "SLURM job 7", "host": "node1", "expires_at": time.time() + 300}
    (lease_directory / "lease.json").write_text(json.dumps(lease))
    assert get_state(shared) == "running"
    for write in (StudyWriter, delete_study):
        with pytest.raises(StudyError, match="in use by SLURM job 7 on node1"):
            write(shared, "tiny")

    (lease_directory / "lease.json").write_text(json.dumps(lease | {"expires_at": 0}))
    assert get_state(shared) == "interrupted"
    StudyWriter(shared, "tiny").close()
    assert not lease_directory.exists()
