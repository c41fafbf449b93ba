import pytest

from tests.postgres import pgbouncer_url, postgres, postgres_url  # noqa: F401
from tuner.store.database import Database


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request):
    """Run the test on SQLite and on PostgreSQL."""
    return request.getfixturevalue("postgres_url") if request.param == "postgresql" else None


@pytest.fixture
def database(url, tmp_path):
    return Database(url, tmp_path / "home")
