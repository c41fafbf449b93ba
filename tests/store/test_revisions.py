from contextlib import closing
from pathlib import Path

import pytest

import tuner
from tests.store.samples import AXES, make_metadata, make_trial
from tuner.store import reader
from tuner.store.writer import StudyWriter, delete_study

STORED_NAMES = ["shop", "shop/sweep/0.2", "shop@10", "shop@2", "shop@2/sweep/0.4", "shop_2"]


@pytest.fixture(autouse=True)
def directories(database):
    paths = {}
    with closing(StudyWriter(database, "shop")) as writer:
        for name in STORED_NAMES:
            metadata = make_metadata(database, name)
            writer.save_metadata(metadata)
            writer.create_trial(name, make_trial(), AXES)
            paths[name] = Path(metadata.directory)
            paths[name].mkdir(parents=True)
    database.get_uploads_directory("shop").mkdir(parents=True)
    return paths


def test_name_resolves_to_the_latest_revision(database):
    for name, expected in {"shop": "shop@10", "shop@1": "shop", "shop@2": "shop@2"}.items():
        assert reader.get_study(database, name).metadata.name == expected
    assert reader.get_study(database, "shop", exact=True).metadata.name == "shop"
    assert reader.list_study_names(database) == ["shop", "shop_2"]
    assert reader.list_study_names(database, "shop@2/sweep/") == ["shop@2/sweep/0.4"]
    with pytest.raises(tuner.InputError, match="shop@3; choose from shop@1, shop@2, shop@10"):
        reader.get_study(database, "shop@3")


def test_delete_removes_one_revision_or_all(database, directories):
    for name, expected in (("shop@1", STORED_NAMES[2:]), ("shop", ["shop_2"])):
        assert database.get_uploads_directory("shop").exists()
        assert delete_study(database, name) == {}
        assert reader.list_stored_names(database) == expected
        assert [name for name, path in directories.items() if path.exists()] == expected
    assert not database.get_uploads_directory("shop").exists()
