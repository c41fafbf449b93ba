"""Time each checkout's default study on the same data: `python -m benchmarks.speed.checkouts`.

Each checkout searches with its own defaults, so the trials differ and the test accuracy is shown.
Start-up is the time of a study of two one-epoch trainings, once the caches are filled.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tuner.data.dataset import SPLITS
from tuner.data.prepare import prepare_dataset
from tuner.spec.schema import Study

WORKLOADS = ("quickstart", "frozen", "fashion-cnn")
MINIMAL_STUDY = [
    "training.epochs=1",
    "losses=[{name: gce, fixed: {q: 0.7}}]",
    "search={strategy: grid, tune: [], confirm_seeds: 1, extra_seeds: 0}",
]


def write_study(workload, directory, fashion_root):
    """Write the study of `workload` in keys that every checkout accepts, and return its name."""
    if workload == "quickstart":
        return workload
    data = {"source": "fashion-mnist", "root": fashion_root, "limit": 2560, "test_limit": 500}
    study = {"data": data, "model": "fashion-cnn", "training": {"epochs": 5}}
    if workload == "frozen":
        # A subset is saved, since older checkouts extract features for every image of a source.
        subset = Study(data=data | {"limit": 4000, "test_limit": 1000})
        dataset, arrays = prepare_dataset(subset, directory / "cache"), {}
        for name, split in zip(SPLITS, map(dataset.get_split, SPLITS), strict=True):
            suffix = name.replace("validation", "val")
            arrays[f"x_{suffix}"] = dataset.load_images()[split.indices]
            arrays[f"y_{suffix}"] = split.labels
        np.savez(directory / "images.npz", **arrays)
        study = {
            "data": {"source": str(directory / "images.npz"), "image_size": 64},
            "model": "timm/resnet18.a1_in1k",
            "training": {"frozen": True},
        }
    (path := directory / "study.yaml").write_text(json.dumps(study | {"noise": {"rate": 0.4}}))
    return str(path)


def measure_checkout(checkout, study, home, overrides):
    """Return the study's seconds, its start-up seconds, its trial count and its test accuracy."""
    environment = {key: value for key, value in os.environ.items() if key != "TUNER_DB"}
    environment |= {"TUNER_HOME": str(home), "PYTHONPATH": str(checkout)}

    def run_tuner(*arguments):
        command = [sys.executable, "-m", "tuner", *arguments]
        process = subprocess.run(
            command, cwd=checkout, env=environment, capture_output=True, text=True
        )
        if process.returncode:
            raise SystemExit(f"{' '.join(command)} failed in {checkout}:\n{process.stderr}")
        return process.stdout

    def time_study(name, settings):
        start_time = time.perf_counter()
        run_tuner(
            "run", study, *(f"--set={each}" for each in (f"name={name}", *overrides, *settings))
        )
        return time.perf_counter() - start_time

    time_study("fill-caches", MINIMAL_STUDY)
    startup_seconds, seconds = time_study("startup", MINIMAL_STUDY), time_study("timed", [])
    run_tuner("export", "timed", "-o", str(home / "trials.csv"))
    run_tuner("export", "timed", "-o", str(home / "result.json"))
    trial_count = len((home / "trials.csv").read_text().splitlines()) - 1
    accuracy = json.loads((home / "result.json").read_text())["best"]["test"]["mean"]
    return seconds, startup_seconds, trial_count, accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the root of the checkout to compare against")
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS)
    parser.add_argument("--fashion-root", type=os.path.abspath, help="data.root of Fashion-MNIST")
    parser.add_argument("--set", action="append", default=[], help="KEY=VALUE for both checkouts")
    options = parser.parse_args()
    checkouts = {"other": options.checkout.absolute(), "this": Path(__file__).parents[2]}
    print(
        "| Workload | Checkout | Seconds | Start-up, s | Trials | Test accuracy |\n"
        + "|---" * 6
        + "|"
    )
    for workload in options.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory, times = Path(temporary_directory), []
            study = write_study(workload, directory, options.fashion_root)
            for name, checkout in checkouts.items():
                figures = measure_checkout(checkout, study, directory / name, options.set)
                times.append(np.array([figures[0], figures[0] - figures[1]]))
                row = "| {} | {} | {:.1f} | {:.1f} | {} | {:.2f} |".format(workload, name, *figures)
                print(row, flush=True)
        total, without_startup = times[0] / times[1]
        print(f"| {workload} | speedup | {total:.2f}x; {without_startup:.2f}x without start-up |")


if __name__ == "__main__":
    main()
