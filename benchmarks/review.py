"""The label review in Chromium: `python -m benchmarks.review {loop,size} [--root DIR]`.

Both use Fashion-MNIST with 40% of the training labels flipped.

loop: runs a study, reviews every suspect by keyboard, downloads the corrections, runs the study
    again and compares the revisions. The reviewer is a script that knows the original labels.
size: measures a report with 5,000 suspects. Its thumbnails are replaced by random 224-pixel crops
    of scikit-learn's two photographs, which compress far less than Fashion-MNIST.
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from sklearn.datasets import load_sample_images

import tuner
from tests.browser import launch_chromium, open_page
from tests.data.samples import get_splits_by_name
from tests.studies import run_in_process
from tuner.analysis.label_issues import find_label_issues
from tuner.data.dataset import Dataset
from tuner.data.prepare import prepare_dataset
from tuner.report.console import render_comparison
from tuner.spec.loader import load_study
from tuner.store.database import Database
from tuner.store.reader import get_study

SUSPECT_COUNT = 5000


def write_flipped_data(directory, root, sample_count):
    """Write `data.npz`, and return a study of it and the original label of each training row."""
    data = {"source": "fashion-mnist", "root": root, "limit": sample_count, "test_limit": 2000}
    source = prepare_dataset(load_study({"data": data}), directory / "cache")
    images, rng = source.load_images(), np.random.default_rng(0)
    indices = np.concatenate([source.train.indices, source.validation.indices])
    labels = np.concatenate([source.train.labels, source.validation.labels])
    offsets = rng.integers(1, 10, len(labels)) * (rng.random(len(labels)) < 0.4)
    arrays = {"x_train": images[indices], "y_train": (labels + offsets) % 10}
    arrays |= {"x_test": images[source.test.indices], "y_test": source.test.labels}
    np.savez(directory / "data.npz", **arrays)
    data = {"source": str(directory / "data.npz"), "test_labels": "clean"}
    return {"name": "review", "data": data, "model": "mlp", "training": {"epochs": 10}}, labels


def save_report(directory):
    path = directory / "report.html"
    path.write_text(tuner.report_page("review", home=directory), encoding="utf-8")
    return path


def run_timed(study, home):
    """Run `study` in this process, and return its dataset."""
    start_time = time.process_time()
    result = run_in_process(study, home)
    seconds, trial_count = time.process_time() - start_time, sum(result.trials.values())
    print(f"Revision {result.revision}: {trial_count} trials, {seconds:.1f} s of CPU")
    return Dataset.load(get_study(Database(home=home), "review").directory.dataset)


def measure_loop(directory, root, browser):
    study, original_labels = write_flipped_data(directory, root, 1500)
    # Importing torch and its optimizers would otherwise count against the first revision.
    run_in_process(study | {"name": "warm-up", "losses": ["ce"], "search": {"tune": []}}, directory)
    first = run_timed(study, directory)
    with open_page(browser, save_report(directory).as_uri()) as opened:
        page = opened.page
        page.locator(".card").first.focus()
        for issue in tuner.labels("review", home=directory):
            label = str(original_labels[int(issue.file.rpartition("[")[2].strip("]"))])
            keys = {issue.suggested: "a", issue.given: "r"}
            page.keyboard.type(keys.get(label, f"l{label}\n"))
        print(page.inner_text("#review-progress"))
        with page.expect_download() as download:
            page.click("#download-corrections")
        download.value.save_as(directory / "corrections.csv")
    study["data"]["corrections"] = str(directory / "corrections.csv")
    before, after = get_splits_by_name(first), get_splits_by_name(run_timed(study, directory))
    print(f"Samples that changed split: {sum(before[name] != after[name] for name in after)}")
    print(render_comparison(tuner.compare(["review@1", "review@2"], home=directory)))


def measure_size(directory, root, browser):
    study, _ = write_flipped_data(directory, root, 6000)
    search = {"tune": [], "confirm_seeds": 2, "extra_seeds": 0}
    run_in_process(study | {"losses": ["ce"], "search": search}, directory)
    issues = find_label_issues(get_study(Database(home=directory), "review"), True)[:SUSPECT_COUNT]
    photographs, rng = load_sample_images().images, np.random.default_rng(0)
    corners = zip(rng.integers(0, 200, 8000), rng.integers(0, 400, 8000), strict=True)
    crops = [photographs[i % 2][y : y + 224, x : x + 224] for i, (y, x) in enumerate(corners)]
    start_time = time.process_time()
    with (
        mock.patch("tuner.report.review.find_label_issues", return_value=issues),
        mock.patch.object(Dataset, "load_images", return_value=crops),
    ):
        path = save_report(directory)
    seconds = time.process_time() - start_time
    print(f"{len(issues):,} suspects: {path.stat().st_size / 1e6:.1f} MB, {seconds:.1f} s of CPU")
    start_time = time.perf_counter()
    with open_page(browser, path.as_uri()) as opened:
        page = opened.page
        page.wait_for_selector("body.drawn")
        print(f"Opened, with all figures, in {time.perf_counter() - start_time:.1f} s")
        width = page.locator(".card img").first.evaluate("image => image.naturalWidth")
        count = page.evaluate("JSON.parse(window['review-data'].textContent).thumbnails.length")
        page.locator(".card").first.focus()
        start_time = time.perf_counter()
        page.keyboard.type("a" * 100)
        milliseconds = 10 * (time.perf_counter() - start_time)
        print(f"{count:,} thumbnails of {width} pixels; {milliseconds:.0f} ms per decision")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("mode", choices=["loop", "size"])
    parser.add_argument("--root")
    arguments = parser.parse_args()
    measure = measure_loop if arguments.mode == "loop" else measure_size
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        measure(Path(directory), arguments.root, browser)


if __name__ == "__main__":
    main()
