"""How long `tuner report` takes on 2,000 trials: `python -m benchmarks.report`.

A small study is trained, and then padded with synthetic search trials, stored as the driver stores
them. Each report is a fresh process, so its imports count.
"""

import contextlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import search_spaces
import tuner
from tests.studies import run_in_process
from tuner.store.database import Database
from tuner.store.reader import get_study
from tuner.store.writer import StudyWriter
from tuner.trial import TrialRecord, TrialResult

OUTPUT_DIRECTORY = Path(__file__).parent / "out"
TRIALS, EPOCHS, REPEATS = 2000, 10, 3
FAMILIES = ("alpha", "nce_rce", "moments")


def add_synthetic_trials(database: Database) -> None:
    rng = np.random.default_rng(0)
    trials = get_study(database, "quickstart").trials
    with contextlib.closing(StudyWriter(database, "quickstart")) as writer:
        for index in range(TRIALS - len(trials)):
            family = FAMILIES[index % len(FAMILIES)]
            axes = search_spaces.space_of(family, search_spaces.Task()).axes
            params = {axis.name: rng.uniform(axis.grid[0], axis.grid[-1]) for axis in axes}
            trial = writer.create_trial(
                "quickstart", TrialRecord(family, "narrow", 0, params, f"{index}", None), axes
            )
            curve = rng.uniform(40, 55, EPOCHS).tolist()
            writer.save_curves({trial.id: curve})
            writer.finish_trial(
                trial, TrialResult("complete", EPOCHS, validation=max(curve), score=max(curve))
            )


def measure_report_seconds(home: Path) -> float:
    def get_child_cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    page, durations, before = OUTPUT_DIRECTORY / "report.html", [], get_child_cpu_seconds()
    command = [sys.executable, "-m", "tuner", "report", "quickstart", "-o", str(page)]
    for _ in range(REPEATS):
        started = time.perf_counter()
        subprocess.run(command, check=True, env=os.environ | {"TUNER_HOME": str(home)})
        durations.append(time.perf_counter() - started)
    wall, trials = (
        statistics.median(durations),
        sum(tuner.status("quickstart", home=home)["trials"].values()),
    )
    print(
        f"{trials:5,} trials: {wall:.1f} s (median of {REPEATS}), "
        f"{(get_child_cpu_seconds() - before) / REPEATS:.1f} s of CPU, "
        f"{page.stat().st_size / 1e6:.1f} MB"
    )
    return wall


def main() -> None:
    os.environ.pop("TUNER_DB", None)
    with tempfile.TemporaryDirectory() as directory:
        home = Path(directory)
        run_in_process(
            "quickstart", home, overrides=[f"training.epochs={EPOCHS}", "search.tune=[]"]
        )
        small = measure_report_seconds(home)
        add_synthetic_trials(Database(home=home))
        print(f"Ratio: {measure_report_seconds(home) / small:.2f}")


if __name__ == "__main__":
    main()
