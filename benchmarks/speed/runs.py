"""Running a study with each stack, and scaling the part that was timed to the whole."""

import math
import os
import pickle
import shutil
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import yaml

from benchmarks.speed import meter
from tuner.driver.fingerprint import create_task
from tuner.store.database import Database
from tuner.store.reader import get_study
from tuner.trial import PackRequest

OUTPUT_DIRECTORY = Path("benchmarks/out/speed").absolute()


@dataclass
class Measurement:
    name: str
    timed: float
    """The measured wall time, in seconds."""
    host_gb: list
    gpu_gb: list
    metrics: dict
    """By trial key: its validation and test accuracy."""
    epoch_seconds: float
    """What one more epoch of one trial adds to the study."""
    seconds: float
    """The wall time, extrapolated to every trial and epoch."""


def count_slots(trials_per_gpu=1):
    """Trials or packs at a time."""
    return trials_per_gpu * torch.cuda.device_count() or os.process_cpu_count()


def time_tuner(study, epochs, directory, name, deadline=math.inf):
    """A run finds the decoded images and compiled kernels of earlier ones, but no results."""
    (directory / "study.yaml").write_text(yaml.safe_dump(study.model_dump(mode="json")))
    home = directory / "home"
    shutil.rmtree(home / "studies", ignore_errors=True)
    database = Database(f"sqlite:///{home}/{name}.db", home)
    environment = os.environ | {
        "TUNER_HOME": str(home),
        "TUNER_DB": str(database.url),
        "TORCHINDUCTOR_CACHE_DIR": str(directory / "kernels"),
    }
    command = [sys.executable, "-m", "tuner", "run", directory / "study.yaml"]
    timed, *memory = meter.run_and_measure(
        command, directory / f"{name}.log", environment, deadline
    )
    record = get_study(database, study.name)
    complete_trials = [row for row in record.trials if row.state == "complete"]
    metrics = {row.key: vars(row.result) for row in complete_trials}
    epoch = _compute_epoch_seconds(metrics, count_slots())
    seconds = timed + epoch * len(complete_trials) * (epochs - study.training.epochs)
    tasks = [
        replace(
            create_task(study, record.metadata.families[r.family].loss, r.params, r.seed), key=r.key
        )
        for r in complete_trials
    ]
    request = PackRequest(study, record.directory, database.cache, tuple(tasks))
    return Measurement(f"tuner, {name}", timed, *memory, metrics, epoch, seconds), request


def time_rival(name, request, epochs, setup, directory, count, deadline=math.inf):
    """Time `count` evenly spaced trials of `request`, and extrapolate to the whole study."""
    trials, trained = len(request.tasks), request.study.training.epochs
    count = min(count, trials)
    tasks = tuple(request.tasks[(i + 1) * trials // count - 1] for i in range(count))
    file, concurrency = directory / "request.pickle", count_slots(setup.trials_per_gpu)
    sample = replace(request, tasks=tasks)
    file.write_bytes(
        pickle.dumps((sample, pickle.dumps(setup), setup.trials_per_gpu, setup.expert, concurrency))
    )
    command = [
        sys.executable,
        "-m",
        f"benchmarks.speed.{'compiled' if setup.compiled else 'stock'}",
        file,
    ]
    # Like tuner's cold run, a rival starts with no compiled kernels.
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(directory / f"kernels-{name}")}
    timed, *memory = meter.run_and_measure(
        command, directory / f"{name}.log", environment, deadline
    )
    metrics, in_trials = pickle.loads(file.with_suffix(".out").read_bytes())
    epoch = _compute_epoch_seconds(metrics, 1 if setup.compiled else min(concurrency, count))
    # A reused actor's later trials are charged their epochs alone, and no set-up.
    others = (trials - count) * (epoch * trained if setup.expert else in_trials / count)
    seconds = timed + others + epoch * trials * (epochs - trained)
    return Measurement(f"{name} ({setup}; {count} timed)", timed, *memory, metrics, epoch, seconds)


def format_difference(actual, reference, metric):
    """The mean difference over the trials that both ran, with its standard error."""
    pairs = [
        (actual.metrics[key][metric], result[metric]) for key, result in reference.metrics.items()
    ]
    differences = [a - b for a, b in pairs if b is not None]
    if actual is reference or len(differences) < 2:
        return ""
    standard_error = statistics.stdev(differences) / len(differences) ** 0.5
    return f"{statistics.mean(differences):+.2f} ± {standard_error:.2f}"


def _compute_epoch_seconds(metrics, concurrency):
    return statistics.mean(result["epoch_seconds"] for result in metrics.values()) / concurrency
