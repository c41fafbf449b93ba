"""A paired comparison of the winners of several studies or revisions."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tuner.analysis.results import (
    FamilyResult,
    Gain,
    MeanStd,
    build_family_result,
    select_best_trials,
    select_winning_family,
)
from tuner.analysis.warnings import read_result_array
from tuner.data.dataset import Dataset
from tuner.data.revisions import match_samples
from tuner.errors import InputError, StudyError
from tuner.metrics import compute_accuracy, compute_sample_weights
from tuner.search.statistics import compute_paired_gain
from tuner.store.records import StudySnapshot, split_revision_name
from tuner.trial import TrialRecord


@dataclass(frozen=True)
class ComparedStudy:
    """One study's winner, scored on the shared test samples."""

    study: str
    """NAME@REVISION."""
    best: FamilyResult
    """The winner, with the figures of the study's own splits."""
    train_size: int
    test: MeanStd
    gain: Gain | None
    """The gain over the first study. None for the first study."""


@dataclass(frozen=True)
class Comparison:
    """The result of `tuner compare`."""

    studies: list[ComparedStudy]
    sample_count: int
    """The number of test samples on which every study is scored."""
    excluded_count: int
    """The number of test samples of `labels_from` that a study used to train or validate."""
    labels_from: str
    """The study whose test labels and metric are used for all."""
    labels: str
    """Whether those labels are "clean" or "noisy"."""
    metric: str

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison as plain data."""
        return asdict(self)


def compare_studies(snapshots: Sequence[StudySnapshot]) -> Comparison:
    """Score each study's winner on the test samples that all the studies share.

    The labels are those of one study: one with clean test labels if there is one, then the highest
    revision, then the last in `snapshots`. Classes are matched by name.

    Raises:
        InputError: If there are fewer than two studies, one tunes a trainable, or no test sample
            is shared.
        StudyError: If a study has no confirmed winner.
    """
    if len(snapshots) < 2:
        raise InputError("compare needs two or more studies, such as NAME@1 NAME@2")
    names = [_format_name(snapshot) for snapshot in snapshots]
    winners = [_get_winner_trials(snapshot) for snapshot in snapshots]
    datasets = [Dataset.load(snapshot.directory.dataset) for snapshot in snapshots]
    reference_index = max(
        range(len(snapshots)),
        key=lambda i: (datasets[i].test_labels == "clean", snapshots[i].metadata.revision, i),
    )
    reference, metric = datasets[reference_index], snapshots[reference_index].study.search.metric
    located = [_locate_test_samples(reference, dataset) for dataset in datasets]
    is_excluded = np.any([is_fitted for _, is_fitted in located], axis=0)
    is_shared = np.all([positions >= 0 for positions, _ in located], axis=0) & ~is_excluded
    if not is_shared.any():
        raise InputError(
            f"{' and '.join(names)} share no test sample that none of them trained on; "
            "give the studies the same data.test, or compare revisions of one study"
        )

    labels = reference.test.labels[is_shared]
    weights = compute_sample_weights(labels, metric)
    index_by_class = {name: index for index, name in enumerate(reference.classes)}
    studies: list[ComparedStudy] = []
    correct = []
    for name, snapshot, trials, dataset, (positions, _) in zip(
        names, snapshots, winners, datasets, located, strict=True
    ):
        translation = np.array([index_by_class.get(label, -1) for label in dataset.classes])
        top_classes = [read_result_array(snapshot, t, "test_top_class")[:, 0] for t in trials]
        shared_positions = positions[is_shared]
        shared_classes = np.array(top_classes)[:, shared_positions]
        predictions = translation[shared_classes]
        accuracies = [compute_accuracy(row, labels, metric) for row in predictions]
        std = statistics.stdev(accuracies) if len(accuracies) > 1 else 0.0
        correct.append(predictions == labels)
        paired_gain = compute_paired_gain(correct[-1], correct[0], weights)
        gain = Gain(**asdict(paired_gain), labels=reference.test_labels) if studies else None
        best = build_family_result(snapshot, trials[0].family, trials)
        test = MeanStd(statistics.fmean(accuracies), std, len(accuracies))
        studies.append(ComparedStudy(name, best, len(dataset.train.labels), test, gain))
    return Comparison(
        studies,
        sample_count=len(labels),
        excluded_count=int(is_excluded.sum()),
        labels_from=names[reference_index],
        labels=reference.test_labels,
        metric=metric,
    )


def _format_name(snapshot: StudySnapshot) -> str:
    name = snapshot.metadata.name
    is_sweep_rate = "/" in name
    return name if is_sweep_rate else f"{split_revision_name(name)[0]}@{snapshot.metadata.revision}"


def _get_winner_trials(snapshot: StudySnapshot) -> list[TrialRecord]:
    name = snapshot.metadata.name
    if snapshot.study.trainable:
        raise InputError(f"{name} tunes a trainable, so it has no test samples to compare on")
    winner = select_winning_family(snapshot)
    trials = select_best_trials(snapshot, winner) if winner else []
    if not trials or trials[0].stage != "confirm":
        raise StudyError(f"{name} has no confirmed winner yet; finish its run first")
    return trials


def _locate_test_samples(reference: Dataset, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Find the test samples of `reference` in `dataset`.

    Returns:
        For each sample, its position in `dataset.test` or -1, and whether it or a duplicate of it
        is in the training or validation split of `dataset`.
    """
    indices = match_samples(dataset, reference)[reference.test.indices]
    # The extra element is what an index of -1 selects.
    positions = np.full(len(dataset.names) + 1, -1)
    is_fitted = np.zeros(len(dataset.names) + 1, bool)
    positions[dataset.test.indices] = np.arange(len(dataset.test.indices))
    fitted = np.concatenate([dataset.train.indices, dataset.validation.indices])
    is_fitted[fitted] = True
    if dataset.hashes is not None or dataset.images_file.exists():
        is_fitted[:-1] = np.isin(dataset.sample_ids, dataset.sample_ids[fitted])
    return positions[indices], is_fitted[indices]
