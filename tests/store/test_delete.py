from contextlib import closing
from pathlib import Path

import optuna
import pytest
import sqlalchemy as sql

import tuner
from tests.store.samples import AXES, make_metadata, make_trial
from tuner.store import reader
from tuner.store.database import Database
from tuner.store.snapshot import write_snapshot
from tuner.store.writer import StudyWriter, delete_study
from tuner.trial import TrialResult


def store_study(database, name, **changes):
    stored = make_metadata(database, name).model_copy(update=changes)
    Path(stored.directory).mkdir(parents=True, exist_ok=True)
    with closing(StudyWriter(database, name.partition("/")[0])) as writer:
        writer.save_metadata(stored)
        trial = writer.create_trial(name, make_trial(), AXES)
        writer.save_curves({trial.id: [1.0]})
        writer.finish_trial(trial, TrialResult("complete", validation=1.0))
    Path(stored.directory, name.replace("/", "-")).touch()
    return Path(stored.directory)


def count_rows(database):
    with database.connect() as connection:
        names = [name for name in sql.inspect(connection).get_table_names() if "tuner" not in name]
        return {name: connection.scalar(sql.text(f"SELECT count(*) FROM {name}")) for name in names}


def test_delete_removes_sweeps_and_files_and_keeps_similar_names(database):
    kept = [store_study(database, name) for name in ("A_b", "a_b2", "axb")]
    before = count_rows(database)
    deleted = [store_study(database, name) for name in ("a_b", "a_b/sweep/0.2", "a_b/retune/0.4")]
    database.get_uploads_directory("a_b").mkdir(parents=True)
    delete_study(database, "a_b")
    assert reader.list_stored_names(database) == ["A_b", "a_b2", "axb"]
    assert count_rows(database) == before
    assert all(map(Path.exists, kept))
    assert not any(map(Path.exists, [*deleted, database.get_uploads_directory("a_b")]))


@pytest.mark.parametrize("relative_path", ["photos", "other/studies/shop-00000004", "home/studies"])
def test_delete_keeps_directory_outside_home(database, tmp_path, relative_path):
    directory = store_study(database, "shop", directory=str(tmp_path / relative_path))
    assert list(delete_study(database, "shop")) == [directory]
    assert (directory / "shop").exists()


def test_delete_does_not_follow_symlinks(database, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.png").touch()
    (store_study(database, "shop") / "link").symlink_to(tmp_path / "photos")
    delete_study(database, "shop")
    assert (tmp_path / "photos/cat.png").exists()


def test_delete_keeps_foreign_optuna_study(database):
    store_study(database, "shop")
    storage = optuna.storages.RDBStorage(database.url.render_as_string(hide_password=False))
    optuna.create_study(storage=storage, study_name="shop/prices").optimize(lambda _: 1.0, 1)
    delete_study(database, "shop")
    assert optuna.get_all_study_names(storage) == ["shop/prices"]
    storage.engine.dispose()


@pytest.mark.parametrize("name", ["shp", "..", "", "%", "shop/ce"])
def test_delete_rejects_unknown_name(database, name):
    directory = store_study(database, "shop")
    with pytest.raises(tuner.InputError, match="has no study"):
        delete_study(database, name)
    assert directory.exists() and reader.list_study_names(database) == ["shop"]


@pytest.mark.parametrize("copy_path", ["home/backup.db", "copy.sqlite"])
@pytest.mark.parametrize("order", [1, -1])
def test_delete_keeps_files_until_the_last_copy_is_deleted(tmp_path, copy_path, order):
    original = Database(home=tmp_path / "home")
    directory = store_study(original, "shop")
    original.get_uploads_directory("shop").mkdir(parents=True)
    write_snapshot(original.file, tmp_path / copy_path)
    first, last = [original, Database(f"sqlite:///{tmp_path / copy_path}", original.home)][::order]
    assert str(last) in delete_study(first, "shop")[directory]
    assert (directory / "shop").exists() and original.get_uploads_directory("shop").exists()
    assert (reader.list_study_names(first), reader.list_study_names(last)) == ([], ["shop"])
    assert delete_study(last, "shop") == {}
    assert not directory.exists() and not original.get_uploads_directory("shop").exists()


def test_delete_keeps_files_of_another_database(url, tmp_path):
    other = Database(url or f"sqlite:///{tmp_path}/a/b/other.db", tmp_path / "home")
    default = Database(home=tmp_path / "home")
    directory = store_study(other, "shop")
    store_study(default, "shop")
    assert list(delete_study(default, "shop")) == [directory]
    assert delete_study(other, "shop") == {} and not directory.exists()


def test_delete_keeps_uploads_of_same_name_in_another_database(tmp_path):
    default = Database(home=tmp_path)
    other = Database(f"sqlite:///{tmp_path}/other.db", tmp_path)
    own_directory = store_study(default, "shop")
    other_directory = store_study(other, "shop", directory=str(tmp_path / "studies/shop-0000000f"))
    default.get_uploads_directory("shop").mkdir(parents=True)
    delete_study(default, "shop")
    assert not own_directory.exists()
    assert other_directory.exists() and default.get_uploads_directory("shop").exists()
