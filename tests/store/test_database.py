import subprocess
import sys

import pytest

import tuner
from tests.studies import TINY, run_in_process
from tuner.store.database import Database, DatabaseError


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("user:hunter2@host", "not a database URL"),
        ("postgresql://user:hunter2/tuner", "not a database URL"),
        ("postgresql://user:p@hunter2@host/tuner", "%40"),
        ("postgresql://user:p@a/hunter2@host/tuner", "%40"),
        ("oracle://user:hunter2@host/tuner", "postgresql://"),
        ("sqlite://", "in-memory database"),
    ],
)
def test_invalid_url_error_omits_password(text, fix):
    with pytest.raises(tuner.InputError, match=fix) as caught:
        Database(text)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "text", ["postgres://u:hunter2@h/d", "postgresql://u@h/d?password=hunter2"]
)
def test_database_name_omits_password(text):
    assert "hunter2" not in str(Database(text)) and str(Database(text)).endswith("@h/d")


@pytest.mark.parametrize("arguments", [["status"], ["run", "quickstart"]])
def test_authentication_error_is_one_line_without_password(postgres, postgres_url, arguments):
    url = postgres_url.replace(postgres.password, "hunter2")
    command = [sys.executable, "-m", "tuner", *arguments, "--db", url]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1 and len(process.stderr.splitlines()) == 1
    assert "authentication failed" in process.stderr and "hunter2" not in process.stderr


def test_exports_and_files_omit_password(postgres, postgres_url, tmp_path, capsys):
    run_in_process(TINY, tmp_path, postgres_url)
    texts = [tuner.export("tiny", f, db=postgres_url, home=tmp_path) for f in ("json", "csv")]
    texts += [file.read_text("latin-1") for file in tmp_path.rglob("*") if file.is_file()]
    assert postgres.password not in "".join([*texts, *capsys.readouterr()])


def test_non_database_file_is_reported_and_unchanged(tmp_path):
    (tmp_path / "studies.db").write_text("my notes, " * 100)
    with pytest.raises(DatabaseError, match=r"studies\.db failed: file is not a database"):
        run_in_process(TINY, tmp_path)
    assert (tmp_path / "studies.db").read_text() == "my notes, " * 100
