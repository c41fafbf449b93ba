"""python -m benchmarks.speed.steady STUDY [KEY=VALUE]...: a long study's use of time and memory."""

import shutil
import sys

import numpy as np

from benchmarks.speed.runs import OUTPUT_DIRECTORY, count_slots, time_tuner
from tuner.spec.loader import load_study


def main(source, *overrides):
    study = load_study(source, overrides)
    shutil.rmtree(directory := OUTPUT_DIRECTORY / "steady", ignore_errors=True)
    directory.mkdir(parents=True)
    measurement, _ = time_tuner(study, study.training.epochs, directory, "cold")
    busy = (
        sum(result["seconds"] for result in measurement.metrics.values())
        / count_slots()
        / measurement.timed
    )
    print((directory / "cold.log").read_text())
    print(
        f"{len(measurement.metrics)} trials in {measurement.timed:.0f} s; "
        f"{busy:.1%} was training or evaluation."
    )
    for name, trace in (("Host", measurement.host_gb), ("GPU", measurement.gpu_gb)):
        peaks = (f"{part.max():.2f}" for part in np.array_split(trace, 5))
        print(f"{name} memory, peak GB in each fifth of the run:", *peaks)


if __name__ == "__main__":
    main(*sys.argv[1:])
