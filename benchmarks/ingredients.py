"""Measure what each training method adds: python -m benchmarks.ingredients STUDY [KEY=VALUE]...

Each recipe is trained with cross-entropy and with GCE. The epoch is selected on the study's
validation labels, and the table gives the mean test accuracy over the seeds.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

from tuner.artifacts import StudyDirectory
from tuner.data.prepare import prepare_dataset
from tuner.spec.loader import load_study
from tuner.training.backend import run_pack
from tuner.training.device import configure_device
from tuner.training.inputs import InputPipeline
from tuner.trial import PackRequest, TrainingTask

LOSSES = {"ce": {}, "gce": {"q": 0.8}}
RECIPES = {
    "plain": {},
    "average": {"ema_decay": 0.998},
    "average+dropout": {"ema_decay": 0.998, "input_dropout": 0.2},
    "average+mixup": {"ema_decay": 0.998, "mixup_alpha": 1.0},
    "average+elr": {"ema_decay": 0.998, "method": "elr"},
    "relabel": {"method": "relabel"},
    "relabel+mixup": {"method": "relabel", "mixup_alpha": 1.0},
}


def measure_recipes(pipeline, recipes, loss_names, seed_count):
    """Return the mean test accuracy by (recipe name, loss name). A diverged trial counts as 0."""
    study = pipeline.study
    tasks = [
        TrainingTask(
            f"{name}-{loss}-{seed}",
            loss,
            LOSSES[loss],
            seed,
            study.training.model_copy(update=settings),
            is_confirmation=True,
        )
        for name, settings in recipes.items()
        for loss in loss_names
        for seed in range(seed_count)
    ]
    accuracies = {}
    with tempfile.TemporaryDirectory() as path:
        directory = StudyDirectory(Path(path))
        while pending := tuple(task for task in tasks if task.key not in accuracies):
            request = PackRequest(study, directory, pipeline.cache, pending, keep_weights=False)
            for update in run_pack(pipeline, request):
                accuracies |= {key: result.test or 0 for key, result in update.results.items()}
    return {
        (name, loss): statistics.mean(accuracies[f"{name}-{loss}-{i}"] for i in range(seed_count))
        for name in recipes
        for loss in loss_names
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=list(LOSSES))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--cache", type=Path, default=Path("benchmarks/out/cache"))
    options = parser.parse_args()
    study, cache = load_study(options.study, options.overrides), options.cache.absolute()
    device = configure_device(torch.cuda.is_available(), 1)
    pipeline = InputPipeline(study, prepare_dataset(study, cache), cache, device)
    recipes, start_time = {name: RECIPES[name] for name in options.recipes}, time.process_time()
    accuracies = measure_recipes(pipeline, recipes, options.losses, options.seeds)
    for name in recipes:
        print(f"{name:15}", *(f"{loss} {accuracies[name, loss]:5.1f} " for loss in options.losses))
    print(f"{time.process_time() - start_time:.0f} s of CPU")


if __name__ == "__main__":
    main()
