"""The plan of a study that has not run, and an estimate of its time."""

import os
from collections.abc import Iterable

import torch

from search_spaces import Axis, Choice
from tuner.data.dataset import Dataset
from tuner.driver.families import resolve_families
from tuner.driver.validation import (
    describe_dataset,
    get_class_count,
    resolve_study,
    validate_config,
)
from tuner.report.console import format_table
from tuner.report.text import format_duration
from tuner.search.planner import estimate_trial_count, plan_trials
from tuner.search.statistics import estimate_detectable_gain
from tuner.search.surface import estimate_score_std
from tuner.spec.schema import Study
from tuner.store.database import Database, validate_storage_location
from tuner.training.device import get_device_name, limit_threads
from tuner.training.profiling import measure_trial_seconds
from tuner.trial import BASELINE_FAMILY


def describe_plan(study: Study, database: Database) -> str:
    """Validate `study`, time a few training steps, and return the text of `--dry-run`."""
    validate_config(study, is_local=True)
    validate_storage_location(database)
    study, dataset, *_ = resolve_study(study, database)
    families = resolve_families(study, get_class_count(dataset))
    spaces = {name: family.space for name, family in families.items()}
    labels = dataset.get_scored_labels(study.search.cross_validate) if dataset else ()
    score_std = estimate_score_std(len(labels)) if dataset else None
    plan = plan_trials(spaces, study.search, {}, score_std)
    rows = [
        [
            name,
            str(list(plan.families[name].trials.values()).count("broad")),
            _format_grids(axis for axis in space.axes if axis.name not in space.recipe),
        ]
        for name, space in spaces.items()
    ]
    lines = [f"\n{format_table(['loss', 'broad trials', 'grid'], rows)}\n"]
    if recipe_grids := _format_grids(spaces[BASELINE_FAMILY].axes):
        lines.append(f"Tuned with every loss: {recipe_grids}.")
    lines.append(
        f"Then narrow rounds, then the finalists on {study.search.confirm_seeds} fresh seeds."
    )
    trial_count = estimate_trial_count(spaces, study.search, score_std)
    if dataset is None:
        return "\n".join(
            [f"{study.name}: {study.trainable}", *lines, f"About {trial_count} trials."]
        )
    test_size = len(dataset.test.labels)
    return "\n".join(
        [
            f"{study.name}: {study.model}, {study.training.epochs} epochs; "
            + describe_dataset(dataset),
            *dataset.notices,
            *lines,
            _describe_duration(study, dataset, trial_count),
            f"{test_size:,} test samples can detect a gain of about "
            f"{estimate_detectable_gain(test_size):.1f} points or more.",
        ]
    )


def _format_grids(axes: Iterable[Axis | Choice]) -> str:
    return "; ".join(
        f"{axis.name} {', '.join(f'{v:g}' if isinstance(v, float) else str(v) for v in axis.grid)}"
        for axis in axes
    )


def _describe_duration(study: Study, dataset: Dataset, trial_count: int) -> str:
    resources = study.resources
    gpu_count = torch.cuda.device_count() if resources.gpus is None else resources.gpus
    cpu_count = resources.cpus or os.process_cpu_count() or 1
    worker_count = gpu_count or max(cpu_count // resources.threads, 1)
    device = torch.device("cuda", 0) if gpu_count else torch.device("cpu")
    with limit_threads(resources.threads):
        trial_seconds, feature_seconds = measure_trial_seconds(study, dataset, device)
    total_seconds = (trial_seconds * trial_count + feature_seconds) / worker_count
    return (
        f"About {trial_count} trials of {format_duration(trial_seconds)} each, timed from a few "
        f"real steps: about {format_duration(total_seconds)} on {worker_count} × "
        f"{get_device_name(device)}."
    )
