from contextlib import closing

import pytest

from tests.format1 import copy_fixture, edit_headers
from tests.studies import run_in_process
from tuner.store import reader
from tuner.store.cache import clear_cache, list_cache_entries
from tuner.store.database import Database
from tuner.store.lock import get_driver_id
from tuner.store.writer import StudyWriter, delete_study

STUDIES = ("finished", "interrupted")
EXTRA_FILES = ["images-old.npy", "features/a/0.npy", "sources/memory-1.npz", "sources/memory-2.npz"]


@pytest.fixture
def database(tmp_path):
    database = Database(home=copy_fixture(tmp_path))
    for name in EXTRA_FILES:
        (database.cache / name).parent.mkdir(parents=True, exist_ok=True)
        (database.cache / name).write_bytes(b"0" * 10)
    return database


def list_names(entries):
    return sorted(entry.path.name for entry in entries)


def test_clear_cache_deletes_only_unused_entries(database):
    edit_headers(database.home, {"spec.data.test": f"{database.cache}/sources/memory-1.npz"})
    inputs = list_cache_entries(database)[0]
    assert (inputs.kind, inputs.studies) == ("inputs", STUDIES)
    assert inputs.size_bytes == inputs.path.stat().st_size
    assert list_names(clear_cache(database)) == ["a", "images-old.npy", "memory-2.npz"]
    assert clear_cache(database, include_used=True) == [inputs]
    assert list_names(list_cache_entries(database)) == ["memory-1.npz"]
    assert not list(database.cache.glob("index-*"))


def test_frozen_study_uses_the_features(database):
    edit_headers(database.home, {"spec.training.frozen": True, "spec.training.augment": "none"})
    (entry,) = (entry for entry in list_cache_entries(database) if entry.kind == "features")
    assert (entry.studies, entry.size_bytes) == (STUDIES, 10)


def test_study_resumes_after_its_entries_are_deleted(database, tmp_path):
    clear_cache(database, include_used=True)
    assert run_in_process(tmp_path / "finished.yaml", database.home).state == "finished"
    assert "finished" in list_cache_entries(database)[0].studies
    for name in STUDIES:
        delete_study(database, name)
    assert len(clear_cache(database)) == 1


def test_clear_cache_keeps_entries_of_running_and_unknown_studies(database):
    inputs = list_cache_entries(database)[0].path
    metadata = reader.get_study(database, "finished").metadata
    metadata.state, metadata.driver = "running", get_driver_id()
    other_database = Database(f"sqlite:///{database.home}/other.db", database.home)
    assert list_names(clear_cache(other_database, include_used=True)) == ["images-old.npy"]
    with closing(StudyWriter(database, "finished")) as writer:
        writer.save_metadata(metadata)
        clear_cache(database, include_used=True)
    assert inputs.exists()
