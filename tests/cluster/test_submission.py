import os
import zipfile
from unittest import mock

import pytest
from PIL import Image

from tuner.cluster import submission
from tuner.spec.loader import load_study


@pytest.fixture
def project(tmp_path, monkeypatch):
    directory = tmp_path / "project"
    for name in ("photos/cat/1.png", "photos/dog/2.png", "photos/dog/3.png", "../shared/a/4.png"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(directory / name)
    for name in ("net.py", "layers.py", ".env", "photos/.secret", "notes.txt"):
        (directory / name).touch()
    (directory / "labels.csv").write_text(
        "file,label\nphotos/cat/1.png,cat\nphotos/dog/2.png,dog\n"
    )
    monkeypatch.chdir(directory)
    return directory


def write_bundle(directory, **keys):
    settings = submission.write_bundle(load_study(keys), directory, directory.parent / "bundle.zip")
    with zipfile.ZipFile(directory.parent / "bundle.zip") as archive:
        return settings, archive.namelist()[1:]


def test_write_bundle_includes_only_referenced_files_in_the_base_directory(project):
    settings, names = write_bundle(
        project, data={"source": "photos", "test": "../shared"}, model="net.py:build"
    )
    assert names == [
        "layers.py",
        "net.py",
        "photos/cat/1.png",
        "photos/dog/2.png",
        "photos/dog/3.png",
    ]
    assert (settings["model"], settings["data"]["source"]) == ("./net.py:build", "./photos")
    assert settings["data"]["test"] == str(project.parent / "shared")


def test_write_bundle_includes_the_images_of_a_table(project):
    names = write_bundle(project, data={"source": "labels.csv"})[1]
    assert names == ["labels.csv", "photos/cat/1.png", "photos/dog/2.png"]


def test_write_bundle_keeps_the_path_of_oversized_data(project, monkeypatch):
    monkeypatch.setattr(submission, "MAX_BUNDLE_BYTES", 100)
    monkeypatch.setattr(submission, "logger", logger := mock.Mock())
    settings, names = write_bundle(project, data={"source": "photos"})
    assert (settings["data"]["source"], names) == (str(project / "photos"), [])
    assert "is not uploaded" in logger.warning.call_args[0][0]


def test_write_bundle_is_deterministic(project):
    write_bundle(project, data={"source": "photos"})
    expected = (project.parent / "bundle.zip").read_bytes()
    os.utime(project / "photos/cat/1.png", (1e9, 1e9))
    write_bundle(project, data={"source": "photos"}, seed=1)
    assert (project.parent / "bundle.zip").read_bytes() == expected
