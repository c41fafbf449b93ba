"""Time tuner and three rival stacks on the same trainings: `python -m benchmarks.speed`.

tuner runs first, and the rivals then train a sample of the trials that it chose. With --epochs,
only that many epochs are trained, and the rest are extrapolated from the last. Without it, the
fastest configuration of the stock stack runs in full.
"""

import argparse
import math
import os
import shutil
import statistics
import time
from contextlib import suppress

from benchmarks.speed import meter
from benchmarks.speed.runs import (
    OUTPUT_DIRECTORY,
    count_slots,
    format_difference,
    time_rival,
    time_tuner,
)
from benchmarks.speed.trial import DEVICE, Setup
from benchmarks.speed.workloads import SMALL_IMAGES, WORKLOADS
from tuner.data.dataset import Dataset
from tuner.report.console import format_table
from tuner.spec.loader import load_study
from tuner.training.device import get_device_name, has_bf16
from tuner.training.inputs import InputPipeline

FIGURES_PATH = OUTPUT_DIRECTORY / "figures.txt"
RIVALS = ("usual", "stock", "compiled")
HEADINGS = (
    "stack|timed, s|ms a step|total, s|÷ cold|trials/h|GB, host + GPU|GFLOP/s|validation|"
    "tuner minus stack, validation|tuner minus stack, test"
)


def write_figures(text):
    """Print `text` and append it to FIGURES_PATH, so that an interrupted run keeps its figures."""
    print(text, flush=True)
    with FIGURES_PATH.open("a") as file:
        print(text, file=file)


def list_stock_setups(model, concurrency_levels):
    bf16 = has_bf16(DEVICE)
    if DEVICE.type == "cuda":
        return [
            Setup(max(os.process_cpu_count() // trials_per_gpu - 1, 1), True, bf16, trials_per_gpu)
            for trials_per_gpu in concurrency_levels
        ]
    # Every core runs a trial. In a perceptron, bf16 can cost more in casts than it saves.
    precisions = {bf16, bf16 and model != "mlp"}
    return [Setup(workers, True, half) for half in sorted(precisions) for workers in (0, 1)]


def iter_rival_measurements(request, epochs, directory, options):
    """Yield each rival's name and measurement, the strongest rivals first."""

    def measure_rival(name, setup, trial_count):
        return name, time_rival(
            name, request, epochs, setup, directory, trial_count, options.deadline
        )

    if "compiled" in options.rivals:
        trial_count = 2 if options.epochs else len(request.tasks)
        yield measure_rival("compiled", Setup(0, expert=True, compiled=True), trial_count)
    if "stock" in options.rivals:
        seconds = {}
        for setup in list_stock_setups(request.study.model, options.trials_per_gpu):
            name, measurement = measure_rival("stock", setup, count_slots(setup.trials_per_gpu))
            seconds[setup] = measurement.seconds
            yield name, measurement
        if not options.epochs:
            yield measure_rival("stock", min(seconds, key=seconds.get), len(request.tasks))
    if "usual" in options.rivals:
        yield measure_rival("usual", Setup(), options.sample)


def compare_stacks(workload, options):
    """Write the table of `workload`, and return each rival's time divided by tuner's."""
    shutil.rmtree(directory := OUTPUT_DIRECTORY / workload, ignore_errors=True)
    directory.mkdir(parents=True)
    # The rivals implement only the plain training recipe.
    overrides = [*options.set, "search.tune=[]"]
    study = load_study(WORKLOADS[workload], overrides)
    epochs = study.training.epochs
    if options.epochs:
        study = load_study(WORKLOADS[workload], [*overrides, f"training.epochs={options.epochs}"])
    cold, request = time_tuner(study, epochs, directory, "cold", options.deadline)
    write_figures(f"\n{workload}: {cold.name}: {cold.seconds:.1f} s ({cold.timed:.1f} s timed)")
    measurements, ratios = [cold], {}
    for rival, measurement in iter_rival_measurements(request, epochs, directory, options):
        measurements.append(measurement)
        ratio = measurement.seconds / cold.seconds
        # A complete run replaces the extrapolations that selected its configuration.
        is_complete = not options.epochs and len(measurement.metrics) == len(request.tasks)
        ratios[rival] = ratio if is_complete else min(ratio, ratios.get(rival, math.inf))
        write_figures(f"{workload}: {measurement.name}: {measurement.seconds:.1f} s, {ratio:.2f}x")
    if not options.cold_only:
        measurements.append(time_tuner(study, epochs, directory, "warm", options.deadline)[0])

    pipeline = InputPipeline(study, Dataset.load(request.directory.dataset), request.cache)
    trial_count, step_count = len(request.tasks), meter.count_steps(pipeline)
    flops = meter.count_epoch_flops(pipeline) * epochs * trial_count
    rows = [
        [
            measurement.name,
            f"{measurement.timed:.1f}",
            f"{1000 * measurement.epoch_seconds / step_count:.2f}",
            f"{measurement.seconds:.1f}",
            f"{measurement.seconds / cold.seconds:.2f}",
            f"{3600 * trial_count / measurement.seconds:.0f}",
            f"{max(measurement.host_gb):.1f} + {max(measurement.gpu_gb):.1f}",
            f"{flops / measurement.seconds / 1e9:,.0f}",
            f"{statistics.mean(v['validation'] for v in measurement.metrics.values()):.1f}",
            *(format_difference(cold, measurement, metric) for metric in ("validation", "test")),
        ]
        for measurement in measurements
    ]
    write_figures(f"\n{workload}: {trial_count} trials of {epochs} epochs of {step_count} steps")
    write_figures(format_table(HEADINGS.split("|"), rows))
    return ratios


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS)
    parser.add_argument("--set", action="append", default=[], help="KEY=VALUE for every workload")
    parser.add_argument("--epochs", type=int, help="epochs to time before extrapolating; 2 or more")
    parser.add_argument("--sample", type=int, default=8, help="the usual script's trials to time")
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=RIVALS)
    parser.add_argument("--trials-per-gpu", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--cold-only", action="store_true", help="do not time warm caches")
    parser.add_argument("--timeout", type=float, default=math.inf, help="seconds for the whole run")
    options = parser.parse_args()
    if options.epochs is not None and options.epochs < 2:
        parser.error(
            f"--epochs is {options.epochs}; the first includes start-up, so give 2 or more"
        )
    options.deadline = time.monotonic() + options.timeout
    return options


def main():
    options = parse_options()
    default_workloads = list(WORKLOADS)[1:] if DEVICE.type == "cuda" else ["quickstart"]
    workloads, ratios = options.workloads or default_workloads, {}
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    peak = meter.measure_peak_flops(DEVICE) / 1e9
    write_figures(f"\n{time.ctime()}, {get_device_name(DEVICE)}: ceiling {peak:,.0f} GFLOP/s")
    with suppress(TimeoutError):
        for name in workloads:
            ratios[name] = compare_stacks(name, options)
    if unfinished := [name for name in workloads if name not in ratios]:
        write_figures(f"\nNot finished within --timeout: {' '.join(unfinished)}")
    if len(small := [ratios[name] for name in SMALL_IMAGES if name in ratios]) > 1:
        ratios[f"geometric mean of {len(small)} small-image workloads"] = {
            rival: statistics.geometric_mean(each[rival] for each in small) for rival in small[0]
        }
    for name, by_rival in ratios.items():
        summary = ", ".join(f"{ratio:.1f}x {rival}" for rival, ratio in by_rival.items())
        write_figures(f"{name}, speedup with cold caches: {summary}")


if __name__ == "__main__":
    main()
