"""Studies for the report's tests. `rich` has every figure, and markup in every name."""

import csv
import functools
from dataclasses import replace
from unittest import mock

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from tests.studies import TINY, run_in_process, sweep_in_process
from tuner import fileio
from tuner.data.dataset import Dataset
from tuner.driver.scheduler import PackScheduler
from tuner.store import reader
from tuner.store.database import Database

CLASSES = ['<a href="/x">y</a>', "</script><img src=x onerror=alert(1)>", "<b>&amp;%{z}</b>"]
FILE = "<img src=x onerror=alert(2)>"
AXIS = "<i>[q](/z)"
LOSS_FILE = "<u>```![x](y).py"
_LOSS = f"""
import torch
import tuner

def loss(logits, labels, **params):
    q = params[{AXIS!r}]
    value = torch.nn.functional.cross_entropy(logits, labels, reduction="none").mul(-q).exp()
    return ((1 - value) / q).mean() * torch.where(q > 0.85, torch.nan, 1.0)

mine = tuner.Family(loss, (tuner.Axis({AXIS!r}, (0.3, 0.6, 0.9), (0.3, 0.9)),), {{{AXIS!r}: 0.6}})
"""
FIGURES = {
    *("gain", "accuracy", "learning-curves", "best-so-far", "loss-shapes", "loss-weights"),
    *("noise-rate", "corruptions", "label-probability", "other-probability", "noise-matrix"),
    *("surface-alpha-alpha", f"surface-mine-{AXIS}"),
    *("surface-nce_rce-k-c", "surface-nce_rce-k", "surface-nce_rce-c"),
    *("surface-moments-lambda_2-lambda_3", "surface-moments-lambda_2", "surface-moments-lambda_3"),
}


def write_study(directory):
    digits = load_digits(n_class=len(CLASSES))
    rows = [("file", "label")]
    for index, (pixels, label) in enumerate(zip(digits.images[:300], digits.target, strict=False)):
        image = Image.fromarray(np.uint8(pixels * 15)).resize((32, 32))
        image.save(directory / f"{FILE}{index}.png")
        rows.append((f"{FILE}{index}.png", CLASSES[label]))
    with (directory / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    (directory / LOSS_FILE).write_text(_LOSS)

    def make_family(name, **grid):
        bounds = {axis: [values[0], values[-1]] for axis, values in grid.items()}
        return {"name": name, "grid": grid, "bounds": bounds}

    return TINY | {
        "name": "rich",
        "data": {"source": str(directory / "labels.csv")},
        "noise": {"kind": "symmetric", "rate": 0.3},
        "model": "mlp",
        "training": {"epochs": 4, "batch_size": 64, "lr": 0.05, "augment": "none"},
        "corruptions": "generate",
        "losses": [
            make_family("alpha", alpha=[1, 2, 4]),
            make_family("nce_rce", k=[0.5, 5], c=[0.8, 0.999]),
            make_family("moments", lambda_2=[-1, -0.5], lambda_3=[-0.1, 0]),
            f"{directory / LOSS_FILE}:mine",
        ],
    }


@functools.cache
def build_rich_home(base):
    home, data = base / "rich-home", base / "rich-data"
    data.mkdir()
    run_in_process(write_study(data), home)
    sweep_in_process("rich", home, [0, 0.5], 1)
    return home


def run_with_callback(study, home, callback, db=None):
    """Run `study`, and call `callback` each time that a worker is given a pack."""
    get_next_request = PackScheduler.get_next_request

    def get_request_and_call(*arguments):
        request = get_next_request(*arguments)
        if request:
            callback()
        return request

    with mock.patch.object(PackScheduler, "get_next_request", get_request_and_call):
        return run_in_process(study, home, db)


def load_snapshot(home, name="tiny"):
    return reader.get_study(Database(home=home), name)


def set_results(snapshot, winning_alpha, alpha_accuracy, baseline_accuracy):
    """A record in which `winning_alpha` leads on validation, with the given test accuracies."""
    dataset = Dataset.load(snapshot.directory.dataset)
    template = next(trial for trial in snapshot.trials if trial.stage == "confirm")
    arrays, notes = fileio.read_archive(snapshot.directory.get_result_path(template.key))
    trials = [trial for trial in snapshot.trials if trial.stage != "confirm"]
    settings = [("alpha", {"alpha": winning_alpha}, alpha_accuracy), ("ce", {}, baseline_accuracy)]
    for family, params, accuracies in settings:
        for seed, accuracy in enumerate(accuracies, start=1):
            correct = np.arange(len(dataset.test.labels)) < accuracy * len(dataset.test.labels)
            arrays["test_top_class"][:, 0] = (dataset.test.labels + ~correct) % 10
            key = f"{family}{seed}"
            fileio.write_archive(snapshot.directory.get_result_path(key), arrays, notes)
            result = replace(template.result, score=50 + len(params), test=100 * correct.mean())
            trials.append(
                replace(template, family=family, params=params, seed=seed, key=key, result=result)
            )
        snapshot.metadata.families[family].finalists = [(params, [*range(1, len(accuracies) + 1)])]
    snapshot.metadata.families["alpha"].as_good = [{"alpha": (0.9, 4)}]
    return replace(snapshot, trials=trials)


def list_codes(result):
    return [warning["code"] for warning in result.warnings]


@functools.cache
def build_tiny_home(base):
    home = base / "tiny-home"
    run_in_process(TINY | {"search": TINY["search"] | {"confirm_seeds": 3}}, home)
    return home
