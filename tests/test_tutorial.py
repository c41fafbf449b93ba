import csv
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_tutorial_runs_as_written(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "TUNER": str(ROOT)}
    outputs = []
    page = (ROOT / "docs/tutorial.md").read_text()
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.S):
        command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        process = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        outputs.append(process.stdout)

    *_, results_output, accuracy_output, extended_output = outputs
    assert f"test accuracy {accuracy_output.strip()}" in results_output
    assert float(accuracy_output.strip("%\n")) > 85
    assert "bootstrap" in extended_output
    with (tmp_path / "suspects.csv").open() as file:
        listed = list(csv.DictReader(file))
    # The sample's file names start with the true class.
    assert len(listed) > 150
    assert all(Path(row["file"]).name[0] == row["suggested"] for row in listed[:50])
