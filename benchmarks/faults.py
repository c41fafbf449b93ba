"""Compare studies that have seeded faults on a two-node cluster with a fault-free run.

Usage: `python -m benchmarks.faults [SEED...]`. Each seed is one study with one fault of each type.
It needs root and PostgreSQL.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from tests.cluster.fault_injector import FAULTS, FaultInjector
from tests.cluster.fault_study import (
    LossController,
    get_study_snapshot,
    run_without_faults,
    write_study,
)
from tests.cluster.machines import Cluster

OUTPUT_DIRECTORY = Path(__file__).parent / "out"
EPOCH_COUNT, STEP_COUNT = 12, 360


def print_fault(fault: str, step: int) -> None:
    print(f"  {fault} at step {step}", flush=True)


def main(seeds: list[int]) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        study_path = write_study(Path(directory), epochs=EPOCH_COUNT)
        controller = LossController(Path(directory, "controls"))
        expected = run_without_faults(study_path, Path(directory, "fault_free"))
        print(f"No faults: {len(expected['rows'])} trials, winner {expected['winner']}", flush=True)
        matches = []
        for seed in seeds:
            log_path, start_time = OUTPUT_DIRECTORY / f"faults-{seed}.log", time.monotonic()
            log_path.write_text("")
            with Cluster(LOSS_CONTROL_DIRECTORY=controller.directory) as cluster:
                injector = FaultInjector(cluster, controller, study_path, seed, log_path)
                injector.run_with_faults(FAULTS, STEP_COUNT, print_fault)
                matches.append(get_study_snapshot(injector.database) == expected)
            verdict = "equal results" if matches[-1] else "DIFFERENT RESULTS"
            seconds = time.monotonic() - start_time
            print(f"Seed {seed}: {len(FAULTS)} faults, {verdict}, {seconds:.0f} s", flush=True)
    sys.exit(not all(matches))


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [1, 2, 3, 4])
