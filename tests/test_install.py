import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_quickstart_runs_from_a_wheel_and_beats_cross_entropy(tmp_path):
    """The wheel's files come first on the path; its dependencies are this environment's."""
    source, site = tmp_path / "source", tmp_path / "site"
    for package in ("tuner", "search_spaces"):
        shutil.copytree(
            ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    shipped = {p.relative_to(source) for p in source.glob("*/**/*") if p.is_file()}
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source]
    subprocess.run([sys.executable, *install], check=True)
    assert [file for file in shipped if not (site / file).exists()] == []

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert str(site) in run(sys.executable, "-c", "import tuner; print(tuner.__file__)")
    assert "Train with" in run(site / "bin/tuner", "run", "quickstart")
    export = json.loads(run(site / "bin/tuner", "export", "quickstart"))
    assert export["best"]["test"]["mean"] > max(93, export["baseline"]["test"]["mean"] + 2)
    trials = run(site / "bin/tuner", "export", "quickstart", "--format", "csv").splitlines()
    assert {line.split(",")[1] for line in trials[1:]} == {"broad", "narrow", "confirm"}
