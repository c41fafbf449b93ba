"""A task's recorded trainings, and the scores that one replay of a search sees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.replay.lattice import Lattice
from benchmarks.replay.tasks import OUTPUT_DIRECTORY, Task
from tuner.metrics import compute_trial_score, score_epochs, select_epoch_index
from tuner.search.noise import create_score_weights, estimate_noise
from tuner.spec.schema import Search

SEED_COUNT = 5
CONFIRM_SEED_COUNT = 3


@dataclass(frozen=True)
class ScoreTable:
    """Arrays of shape (settings, seeds). Seed 0 is the search's, and the next three confirm."""

    scores: np.ndarray
    """The validation score at the selected epoch. NaN means that the trial diverged."""
    accuracies: np.ndarray
    """The clean test accuracy at the selected epoch."""

    @property
    def unseen_accuracies(self) -> np.ndarray:
        """Each setting's mean test accuracy on the seeds that no search uses."""
        return self.accuracies[:, 1 + CONFIRM_SEED_COUNT :].mean(axis=1)


class Recording:
    """The arrays that `benchmarks.replay.record` wrote, each of shape (settings, seeds, ...)."""

    def __init__(self, task: Task) -> None:
        self.task, self.lattice = task, Lattice(task.class_count)
        directory = OUTPUT_DIRECTORY / task.name
        runs = [np.load(directory / f"{seed}.npz") for seed in range(SEED_COUNT)]
        self.labels = runs[0]["labels"]
        self.sample_count = len(self.labels) if task.is_small else task.validation_size
        names = set(runs[0].files) - {"labels"}
        self.arrays = {name: np.stack([run[name] for run in runs], axis=1) for name in names}

    def create_table(self, replay: int, broad: Sequence[int], score: str) -> ScoreTable:
        """Score every training on the validation samples and the seed order of one replay.

        Args:
            replay: The index of the replay.
            broad: The settings whose search trials estimate the label noise.
            score: The value of `search.score`.
        """
        pool_size, class_count = len(self.labels), self.task.class_count
        samples = np.random.default_rng(replay).permutation(pool_size)[: self.sample_count]
        seeds, labels = np.roll(np.arange(SEED_COUNT), -replay), self.labels[samples]
        voters = [index for index in broad if not self.arrays["diverged"][index, seeds[0]]]
        top_class = self.arrays["top_class"][voters, seeds[0]][:, samples]
        top_probability = self.arrays["top_probability"][voters, seeds[0]][:, samples].astype(float)
        estimate = estimate_noise(labels, top_class, top_probability, class_count)
        weights = create_score_weights(estimate, labels, Search(score=score))
        predictions = self.arrays["predictions"]
        curves = np.array(
            [score_epochs(p[..., samples], labels, "accuracy", weights) for p in predictions]
        )
        epochs = np.apply_along_axis(select_epoch_index, 2, curves, "best")
        accuracies = np.take_along_axis(self.arrays["accuracies"], epochs[..., None], 2)[..., 0]
        scores = np.apply_along_axis(compute_trial_score, 2, curves, "best", score)
        scores[self.arrays["diverged"]] = np.nan
        return ScoreTable(scores[:, seeds], accuracies[:, seeds])
