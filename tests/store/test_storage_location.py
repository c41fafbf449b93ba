import shutil

import pytest

import tuner
from tests.studies import TINY, run_in_process
from tuner.store import database
from tuner.store.database import Database


@pytest.fixture
def nfs(tmp_path, monkeypatch):
    """A directory that the mount table lists as NFS, with a local disk mounted inside it."""
    point = rf"{tmp_path}/my\040home"
    (tmp_path / "mounts").write_text(f"a / ext4 rw\nb {point} nfs4 rw\nc {point}/disk xfs rw\n")
    monkeypatch.setattr(database, "MOUNTS", tmp_path / "mounts")
    return tmp_path / "my home"


def test_sqlite_on_network_file_system_is_refused(nfs):
    with pytest.raises(tuner.InputError, match=r"network file system \(nfs4\).*TUNER_DB"):
        run_in_process(TINY, nfs)
    assert not nfs.exists()


def test_network_home_with_local_database_is_accepted(nfs):
    assert run_in_process(TINY, nfs, f"sqlite:///{nfs}/disk/studies.db").state == "finished"


def test_home_in_ray_job_directory_is_refused(tmp_path):
    home = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1/tuner-runs"
    with pytest.raises(tuner.InputError, match="would be lost"):
        database.validate_storage_location(Database(home=home))


def test_low_disk_space_warns_and_full_disk_is_refused(tmp_path, monkeypatch, caplog):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**27))
    database.validate_storage_location(Database(home=tmp_path))
    assert "128 MB free" in caplog.text
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**20))
    with pytest.raises(tuner.StudyError, match="1 MB free; free some space"):
        database.validate_storage_location(Database(home=tmp_path))
