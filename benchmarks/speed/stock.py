"""Ray Tune with OptunaSearch over a given list of trials: `python -m ... REQUEST_FILE`."""

import os
import pickle
import sys
import tempfile
import time
from pathlib import Path

import optuna
import ray
from ray import tune
from ray.tune.search.optuna import OptunaSearch

from tuner.cluster.runtime import start_local_ray


def objective(config, request, setup, home, barrier_directory):
    os.environ["HOME"] = home
    from benchmarks.speed.trial import train
    from tuner.data.dataset import Dataset
    from tuner.training.inputs import InputPipeline

    pipeline = InputPipeline(request.study, Dataset.load(request.directory.dataset), request.cache)
    epoch_times = []

    def report(metrics):
        if not epoch_times and barrier_directory:
            wait_at_barrier(barrier_directory / str(config["trial"]), len(request.tasks))
        if len(epoch_times) < request.study.training.epochs:
            epoch_times.append(time.perf_counter())
        epoch_seconds = (epoch_times[-1] - epoch_times[0]) / max(len(epoch_times) - 1, 1)
        tune.report(metrics | {"epoch_seconds": epoch_seconds})

    train(pipeline, request.tasks[config["trial"]], pickle.loads(setup), report)


def wait_at_barrier(marker_path, count):
    """Wait for the other trials' first epochs, so that the later ones are timed side by side."""
    marker_path.touch()
    deadline = time.monotonic() + 600
    while len(list(marker_path.parent.iterdir())) < count:
        if time.monotonic() > deadline:
            raise TimeoutError("the trials did not run together")
        time.sleep(0.005)


def main(file):
    request, setup, trials_per_gpu, expert, slot_count = pickle.loads(file.read_bytes())
    if expert:
        # Otherwise Tune starts its actors one at a time.
        os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(slot_count)
    indices, home = range(len(request.tasks)), os.environ["HOME"]
    # Ray's own defaults contact outside addresses. These settings cost it no time.
    with start_local_ray(), tempfile.TemporaryDirectory() as storage:
        started = time.perf_counter()
        gpu = 1 / trials_per_gpu if ray.cluster_resources().get("GPU") else 0
        barrier_directory = (
            Path(tempfile.mkdtemp(dir=storage)) if len(indices) <= slot_count else None
        )
        trainable = tune.with_parameters(
            objective, request=request, setup=setup, home=home, barrier_directory=barrier_directory
        )
        search = OptunaSearch(
            {"trial": optuna.distributions.CategoricalDistribution(indices)},
            "validation",
            "max",
            points_to_evaluate=[{"trial": index} for index in indices],
        )
        results = tune.Tuner(
            tune.with_resources(trainable, {"cpu": 1, "gpu": gpu}),
            tune_config=tune.TuneConfig(
                search_alg=search, num_samples=len(indices), reuse_actors=expert
            ),
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
        if results.errors:
            raise results.errors[0]
        metrics = {
            request.tasks[result.config["trial"]].key: {
                k: result.metrics.get(k) for k in ("validation", "test", "epoch_seconds")
            }
            for result in results
        }
        file.with_suffix(".out").write_bytes(pickle.dumps((metrics, time.perf_counter() - started)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
