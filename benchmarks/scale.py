"""The driver's load with 2,000 trials on 64 simulated GPUs.

Usage: `python -m benchmarks.scale [DATABASE_URL]`. The searcher, scheduler, planner, noise
estimate, result files and database are real. Training and Ray Tune's loop are simulated, on a
clock to which the driver's measured time is added.
"""

import heapq
import itertools
import pickle
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from benchmarks.commands import format_median_seconds
from tuner.cluster.tune_executor import PackSearcher
from tuner.cluster.worker import WorkerMessage
from tuner.data.dataset import Dataset
from tuner.driver.controller import StudyController
from tuner.driver.scheduler import PackScheduler
from tuner.driver.validation import resolve_study
from tuner.fileio import write_archive
from tuner.spec.loader import load_study
from tuner.store.database import Database
from tuner.store.writer import StudyWriter
from tuner.trial import PackRequest, ProgressUpdate, TrainingTask, TrialResult

GPU_COUNT, EPOCH_COUNT, TRIALS_PER_ROW = 64, 60, 400
# A single trial takes a minute, and each further pack member adds half of that, ±20%.
EPOCH_SECONDS, MEMBER_COST, JITTER = 1.0, 0.5, 0.2
# Ray Tune's costs: a new worker, a reused one, and the driver's time for each message.
START_SECONDS, REUSE_SECONDS, TUNE_SECONDS = 10.0, 0.04, 0.004
STUDY = {
    "name": "scale",
    "data": {"source": "digits"},
    "noise": {"rate": 0.4},
    "training": {"epochs": EPOCH_COUNT},
    "search": {"strategy": "grid", "tune": []},
    "losses": [
        {"name": "alpha", "grid": {"alpha": np.linspace(1, 20, 381).tolist()}},
        {
            "name": "nce_rce",
            "grid": {"k": list(range(1, 41)), "c": np.linspace(0.2, 0.98, 40).tolist()},
        },
        "moments",
    ],
}


def write_result(
    request: PackRequest, task: TrainingTask, dataset: Dataset, seconds: float
) -> TrialResult:
    """Write a result file whose accuracy is a smooth function of the arguments, plus noise."""
    rng = np.random.default_rng(int(task.key, 16))
    settings = np.hstack([*task.args.values(), 0])
    learned_fraction = (
        0.3 + 0.3 * np.exp(-np.mean(np.arcsinh(settings - 2) ** 2)) + rng.normal(0, 0.003)
    )
    given_labels, true_labels = dataset.validation.labels, dataset.validation.source_labels
    learning_order = np.argsort(given_labels != true_labels, kind="stable")
    predictions = np.where(
        np.argsort(learning_order) < learned_fraction * len(true_labels),
        true_labels,
        (true_labels + 1) % 10,
    )
    accuracy = 100 * float(np.mean(predictions == given_labels))
    trial_result = TrialResult(
        "complete", EPOCH_COUNT, None, EPOCH_COUNT, accuracy, accuracy, accuracy, seconds=seconds
    )
    arrays = {
        "curve": np.linspace(10, accuracy, EPOCH_COUNT),
        "epoch_predictions": np.tile(predictions.astype(np.int32), (EPOCH_COUNT, 1)),
        "validation_top_class": (predictions[:, None] + np.arange(10)) % 10,
        "validation_top_probability": np.tile([0.91] + [0.01] * 9, (len(true_labels), 1)),
        "test_top_class": dataset.test.labels[:, None],
    }
    write_archive(request.directory.get_result_path(task.key), arrays, asdict(trial_result))
    return trial_result


def simulate_pack(request: PackRequest, dataset: Dataset) -> Iterator[tuple[float, WorkerMessage]]:
    """Yield a worker's messages, each with the seconds that it takes to produce."""
    keys = [task.key for task in request.tasks]
    epoch_seconds = EPOCH_SECONDS * (1 + MEMBER_COST * (len(keys) - 1))
    epoch_seconds *= 1 + random.Random(keys[0]).uniform(-JITTER, JITTER)
    yield 0, WorkerMessage(is_training=True)
    checkpoint_epoch = 0
    for epoch in range(1, EPOCH_COUNT):
        update = ProgressUpdate(epochs=dict.fromkeys(keys, epoch))
        if (epoch - checkpoint_epoch) * epoch_seconds >= request.study.resources.checkpoint_seconds:
            update.curves, checkpoint_epoch = {key: [50.0] * epoch for key in keys}, epoch
        yield epoch_seconds, WorkerMessage(update)
    per_trial = epoch_seconds * EPOCH_COUNT / len(keys)
    yield (
        epoch_seconds,
        WorkerMessage(
            ProgressUpdate(
                results={
                    task.key: write_result(request, task, dataset, per_trial)
                    for task in request.tasks
                }
            )
        ),
    )
    yield 0, WorkerMessage(is_done=True)
    for count in itertools.count():
        yield min(0.01 * 1.25 ** min(count + 1, 30), 0.5), WorkerMessage(is_done=True)


class Simulation:
    def __init__(self, controller: StudyController, dataset: Dataset) -> None:
        self._dataset = dataset
        self.controller, self.now, self.cpu_seconds = controller, 0.0, 0.0
        self.busy_seconds = self.usable_seconds = 0.0
        self.scheduler = PackScheduler([controller], lambda *_: None)
        capacity = SimpleNamespace(
            use_gpu=True, count_workers=lambda: GPU_COUNT, count_slots=lambda: GPU_COUNT
        )
        self.searcher = PackSearcher(self.scheduler, capacity)
        self._events: list[tuple[float, str, WorkerMessage]] = []
        self._workers: dict[str, Iterator[tuple[float, WorkerMessage]]] = {}
        self._ids, self._has_spare_actor = map(str, itertools.count()), False
        self.finished_count = 0

    def step(self) -> None:
        """Request packs, then handle one message, as Tune does. Tune keeps one idle actor."""
        while isinstance(
            config := self._call_driver(self.searcher.suggest, trial_id := next(self._ids)), dict
        ):
            self._workers[trial_id] = simulate_pack(
                pickle.loads(config["request"]).pack, self._dataset
            )
            self._schedule_message(
                trial_id, REUSE_SECONDS if self._has_spare_actor else START_SECONDS
            )
            self._has_spare_actor = False
        due_time, trial_id, message = heapq.heappop(self._events)
        self._advance_clock(max(due_time - self.now, 0) + TUNE_SECONDS)
        self.finished_count += len(message.update.results)
        if self._call_driver(self.searcher.handle_message, trial_id, message):
            self.searcher.on_trial_complete(trial_id)
            del self._workers[trial_id]
            self._has_spare_actor = True
        else:
            self._schedule_message(trial_id, 0)

    def _schedule_message(self, trial_id: str, delay: float) -> None:
        """Queue the next message. A GPU is busy while it computes, not while it waits."""
        seconds, message = next(self._workers[trial_id])
        heapq.heappush(self._events, (self.now + delay + seconds, trial_id, message))
        self.busy_seconds += 0 if message.is_done else seconds

    def _call_driver(self, call, *arguments):
        wall, cpu = time.perf_counter(), time.process_time()
        value = call(*arguments)
        self.cpu_seconds += time.process_time() - cpu
        self._advance_clock(time.perf_counter() - wall)
        return value

    def _advance_clock(self, seconds: float) -> None:
        self.now += seconds
        self.usable_seconds += seconds * min(GPU_COUNT, len(self.controller.table.pending))


def get_resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def print_driver_load(simulation: Simulation) -> None:
    """Run `simulation` to its end, with one table row for each TRIALS_PER_ROW trials."""
    print("| Trials | Driver CPU time per trial, ms | Memory, MB |\n|---|---|---|")
    scheduler = simulation.scheduler
    while not scheduler.is_finished:
        first_index, start_seconds = simulation.finished_count, simulation.cpu_seconds
        while (
            not scheduler.is_finished and simulation.finished_count < first_index + TRIALS_PER_ROW
        ):
            simulation.step()
        last_index = simulation.finished_count
        milliseconds = 1000 * (simulation.cpu_seconds - start_seconds) / (last_index - first_index)
        megabytes = get_resident_megabytes()
        print(f"| {first_index + 1}–{last_index} | {milliseconds:.1f} | {megabytes:.0f} |")


def main(url: str | None) -> None:
    with tempfile.TemporaryDirectory() as home:
        study, database = load_study(STUDY), Database(url, home)
        with closing(StudyWriter(database, study.name)) as writer:
            resolved = resolve_study(study, database)
            controller, dataset = StudyController(resolved, writer), resolved.dataset
            controller.start_study()
            simulation, start_time = Simulation(controller, dataset), time.monotonic()
            with mock.patch("time.monotonic", lambda: start_time + simulation.now):
                print_driver_load(simulation)
            controller.finalize_study()
        busy_seconds = simulation.busy_seconds
        print(f"\nUtilization of GPUs with a trial: {busy_seconds / simulation.usable_seconds:.1%}")
        print(f"Utilization from start to end: {busy_seconds / (GPU_COUNT * simulation.now):.1%}")
        environment = {"TUNER_HOME": home, "TUNER_DB": url or ""}
        for subcommand in ("status", "export"):
            command = [sys.executable, "-m", "tuner", subcommand, study.name]
            run_command = partial(
                subprocess.run, command, env=environment, check=True, capture_output=True
            )
            print(f"tuner {subcommand}: {format_median_seconds(run_command)} s")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else None)
