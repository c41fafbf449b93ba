"""What `-o` may replace, and commands in a restricted environment."""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
import yaml
from typer.testing import CliRunner

from tests.cluster.machines import need_namespaces
from tests.studies import TINY, patch_executor, run_in_process
from tuner.cli import commands
from tuner.errors import InputError
from tuner.store import reader
from tuner.store.database import Database
from tuner.store.writer import StudyWriter


@pytest.fixture(scope="module")
def finished_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    run_in_process(TINY | {"losses": [{"name": "gce", "fixed": {"q": 0.7}}]}, home)
    return home


@pytest.fixture(autouse=True)
def project(finished_home, tmp_path, monkeypatch):
    shutil.copytree(finished_home, tmp_path / "home")
    monkeypatch.setenv("TUNER_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    Path("study.yaml").write_text(yaml.safe_dump(TINY))
    Path("labels.csv").write_text("file,label\na.png,cat\n")
    Path("a.png").write_bytes(b"\x89PNG")
    Path("symlink").symlink_to("labels.csv")
    Path("store_link").symlink_to("home/studies")
    Path("hard_link").hardlink_to("study.yaml")


def invoke_command(command):
    return CliRunner().invoke(commands.app, command.split(), catch_exceptions=False)


@pytest.mark.parametrize("command", ["export", "labels", "report", "sweep"])
def test_output_never_replaces_an_input_or_the_store(command):
    existing_paths = ["study.yaml", "labels.csv", "a.png", "symlink", "hard_link"]
    existing_paths += ["home/../labels.csv", "home/studies.db"]
    contents = [Path(path).read_bytes() for path in existing_paths]
    for path in [*existing_paths, "home/studies.db-wal", "home/cache/new", "store_link/new"]:
        with (
            mock.patch("tuner.driver.runner.run_studies") as drive,
            pytest.raises(InputError, match="-o"),
        ):
            invoke_command(f"{command} tiny -o {path}")
        drive.assert_not_called()
    assert [Path(path).read_bytes() for path in existing_paths] == contents


@pytest.mark.parametrize(
    "command",
    [
        *(f"export tiny --format {name}" for name in ("json", "yaml", "csv")),
        *(f"sweep tiny --rates 0 --seeds 1 --format {x}" for x in ("markdown", "csv", "latex")),
        "labels tiny",
        "report tiny",
    ],
)
def test_command_replaces_its_own_earlier_output(command):
    with patch_executor():
        invoke_command(f"{command} -o output")
        first_inode = Path("output").stat().st_ino
        invoke_command(f"{command} -o output")
    assert Path("output").stat().st_ino != first_inode


def test_earlier_output_is_kept_once_another_study_reads_it():
    invoke_command("labels tiny -o suspects.csv")
    header = reader.get_study(Database(), "tiny").metadata
    spec = header.spec | {"data": {"source": str(Path("suspects.csv").resolve())}}
    with closing(StudyWriter(Database(), "tiny")) as writer:
        writer.save_metadata(header.model_copy(update={"name": "second", "spec": spec}))
    with pytest.raises(InputError, match=r"input of the study second \(data.source\)"):
        invoke_command("labels tiny -o suspects.csv")


@pytest.mark.parametrize("encoding", ["latin-1", "ascii"])
def test_output_in_a_legacy_locale(encoding):
    environment = os.environ | {"PYTHONIOENCODING": encoding, "LC_ALL": "C", "PYTHONUTF8": "0"}

    def read_stdout(*arguments):
        command = [sys.executable, "-m", "tuner", *arguments]
        return subprocess.check_output(command, env=environment)

    assert b"slides-standard" in read_stdout("presets")
    assert "tiny · tuner" in read_stdout("report", "tiny").decode("utf-8")


def test_read_only_home_allows_reading_and_refuses_writing():
    need_namespaces()
    header = reader.get_study(Database(), "tiny").metadata
    with closing(StudyWriter(Database(), "tiny")) as writer:
        writer.save_metadata(header.model_copy(update={"state": "running"}))
    script = """
        mount --bind -o ro home home || exit
        for command in "status tiny" "delete tiny" "run study.yaml"; do
            "$0" -m tuner $command 2>&1; echo "exit code $?"
        done
    """
    output = subprocess.check_output(
        ["unshare", "-rm", "sh", "-c", script, sys.executable]
    ).decode()
    assert "tiny: interrupted" in output, output
    assert output.count("is read-only") == output.count("exit code 2") == 2, output
