import sqlite3
from contextlib import closing

import pytest

from tests.store.samples import AXES, make_metadata, make_trial
from tuner.store import reader
from tuner.store.database import Database
from tuner.store.snapshot import write_snapshot
from tuner.store.writer import StudyWriter, open_read_only_storage


def test_snapshot_of_open_database_is_one_complete_file(tmp_path):
    live, copy = Database(home=tmp_path / "live"), Database(home=tmp_path / "copy")
    with closing(StudyWriter(live, "shop")) as writer:
        writer.save_metadata(make_metadata(live))
        trial = writer.create_trial("shop", make_trial(), AXES)
        write_snapshot(live.file, copy.file)
    assert reader.get_study(copy, "shop").trials == [trial]
    with copy.connect() as connection:
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "delete"
    assert list(copy.home.iterdir()) == [copy.file]


def test_failed_snapshot_keeps_previous_file(tmp_path):
    (tmp_path / "last").write_text("sound")
    (tmp_path / "damaged").write_text("not a database" * 100)
    for source in ("damaged", "missing"):
        with pytest.raises(sqlite3.Error):
            write_snapshot(tmp_path / source, tmp_path / "last")
    assert (tmp_path / "last").read_text() == "sound"


def test_read_only_storage_sees_a_replaced_snapshot(tmp_path):
    live, copy = Database(home=tmp_path / "live"), Database(home=tmp_path / "copy")
    with closing(StudyWriter(live, "shop")) as writer:
        writer.create_trial("shop", make_trial(), AXES)
        write_snapshot(live.file, copy.file)
        storage = open_read_only_storage(copy)
        study_id = storage.get_study_id_from_name("shop/gce")
        writer.create_trial("shop", make_trial(1.0), AXES)
        assert len(storage.get_all_trials(study_id)) == 1
        write_snapshot(live.file, copy.file)
        assert len(storage.get_all_trials(study_id)) == 2
        # The driver's lease does not apply to the copy.
        StudyWriter(copy, "shop").close()
