"""Measure how loading scales with the sample count: `python -m benchmarks.loading [KIND...]`.

Each load runs in a new process, so that peak memory is measured separately.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from tuner.data.dataset import Dataset
from tuner.data.prepare import prepare_dataset
from tuner.spec.schema import Study

OUTPUT_DIRECTORY = Path(__file__).parent / "out"
SAMPLE_COUNTS = {"images": (10_000, 100_000), "features": (100_000, 1_000_000)}
CLASS_COUNT = 10
FEATURE_COUNT = 128
ADDED_FRACTION = 0.01


def write_images(directory: Path, start: int, stop: int) -> dict:
    """Add distinct, smooth JPEGs of 96×72 pixels, and return the study's `data` section."""
    rng = np.random.default_rng(start)
    for index in range(start, stop):
        path = directory / f"images/{index % CLASS_COUNT}/{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((96, 72)).save(path)
    return {"source": directory / "images", "image_size": 64}


def write_features(directory: Path, start: int, stop: int) -> dict:
    """Write the first `stop` of a fixed sequence of vectors, and return the `data` section."""
    features = np.random.default_rng(0).random((stop, FEATURE_COUNT), np.float32)
    np.savez(directory / "features.npz", x_train=features, y_train=np.arange(stop) % CLASS_COUNT)
    return {"source": directory / "features.npz"}


def time_loading(data: dict, directory: Path, is_revision: bool) -> tuple[float, ...]:
    """Return wall seconds, CPU seconds, peak resident megabytes and the cache's megabytes."""
    study = Study.model_validate({"data": data, "noise": {"rate": 0.4}})
    wall, cpu = time.perf_counter(), time.process_time()
    previous = Dataset.load(directory / "dataset.npz") if is_revision else None
    dataset = prepare_dataset(study, directory / "cache", previous)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    dataset.save(directory / "dataset.npz")
    return wall, cpu, peak, dataset.images_file.stat().st_size / 1e6


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", choices=SAMPLE_COUNTS)
    kinds = parser.parse_args().kinds or SAMPLE_COUNTS
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    print(
        "| Samples | Load | Wall, s | CPU, s | Peak memory, MB | Cache, MB |\n" + "|---" * 6 + "|"
    )
    for kind in kinds:
        write_source = write_images if kind == "images" else write_features
        for count in SAMPLE_COUNTS[kind]:
            with tempfile.TemporaryDirectory(dir=OUTPUT_DIRECTORY) as temporary_directory:
                directory = Path(temporary_directory)
                data = run_in_subprocess(write_source, directory, 0, count)
                for load in ("first", "cached", "revision"):
                    if is_revision := load == "revision":
                        stop = round(count * (1 + ADDED_FRACTION))
                        run_in_subprocess(write_source, directory, count, stop)
                    figures = run_in_subprocess(time_loading, data, directory, is_revision)
                    row = "| {:,} {} | {} | {:.2f} | {:.2f} | {:,.0f} | {:,.0f} |"
                    print(row.format(count, kind, load, *figures), flush=True)


if __name__ == "__main__":
    main()
