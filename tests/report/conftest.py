import shutil

import pytest

from tests.browser import browser  # noqa: F401
from tests.postgres import postgres, postgres_url  # noqa: F401
from tests.report.studies import build_rich_home, build_tiny_home, load_snapshot


@pytest.fixture
def home(tmp_path_factory):
    """A TUNER_HOME with the study `rich`. Tests share it, and must not modify it."""
    return build_rich_home(tmp_path_factory.getbasetemp())


@pytest.fixture
def writable_home(home, tmp_path):
    return shutil.copytree(home, tmp_path / "copy")


@pytest.fixture
def snapshot(tmp_path_factory, tmp_path):
    """A private copy of the finished study `tiny`."""
    home = build_tiny_home(tmp_path_factory.getbasetemp())
    return load_snapshot(shutil.copytree(home, tmp_path / "home"))
