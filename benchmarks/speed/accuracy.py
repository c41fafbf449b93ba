"""python -m benchmarks.speed.accuracy WORKLOAD [KEY=VALUE]...: tuner against eager float32.

Cross-entropy and α-loss on five seeds, each trained by tuner and by the usual script.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.runs import format_difference, time_rival, time_tuner
from benchmarks.speed.trial import Setup
from benchmarks.speed.workloads import WORKLOADS
from tuner.spec.loader import load_study

TRIALS = ["losses=[{name: alpha, fixed: {alpha: 2}}]", "search={confirm_seeds: 5, extra_seeds: 0}"]


def main(workload, *overrides):
    study = load_study(
        WORKLOADS[workload], [*TRIALS, "search.score=noisy", "search.tune=[]", *overrides]
    )
    epochs = study.training.epochs
    with tempfile.TemporaryDirectory() as directory:
        actual, request = time_tuner(study, epochs, Path(directory), "cold")
        # Sharing the GPU changes no arithmetic.
        reference = time_rival(
            "usual", request, epochs, Setup(1, trials_per_gpu=10), Path(directory), 10
        )
    for measurement in (actual, reference):
        tests = [measurement.metrics[key]["test"] for key in reference.metrics]
        print(
            f"{measurement.name}: mean {statistics.mean(tests):.2f} of",
            *(f"{t:.1f}" for t in tests),
        )
    print(f"Test accuracy, tuner minus usual: {format_difference(actual, reference, 'test')}")


if __name__ == "__main__":
    main(*sys.argv[1:])
