"""The records that describe a trial, from its planning to its row in the database.

A trial is one point of one family's search space, at one seed. A task is the training that answers
it. Several trials share a task when they describe the same training, such as α = 1 and
cross-entropy.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tuner.artifacts import StudyDirectory
from tuner.spec.schema import Study, Training

BASELINE_FAMILY = "ce"

Stage = Literal["broad", "narrow", "confirm"]
Params = dict[str, Any]
"""A trial's parameters. A value is an int, a float, a str or a bool."""
Point = tuple[tuple[str, Any], ...]
"""(axis name, value) pairs in the order of the axes. Points also order trials with equal scores."""


@dataclass(frozen=True, order=True)
class TrialKey:
    """What the planner asks for."""

    family: str
    point: Point
    seed: int
    """0 in the broad and narrow stages; 1, 2, ... in the confirm stage."""


Scores = Mapping[TrialKey, float | None]
"""The validation scores of finished trials, from 0 to 100. None: diverged or failed."""


@dataclass(frozen=True)
class TrainingTask:
    """One training run."""

    key: str
    """A hash of everything that affects the result. It names the task's files."""
    loss: str
    args: dict[str, Any]
    seed: int
    """The random seed, derived from the study's seed and the trial's."""
    training: Training
    """The study's training settings, with the trial's values for those that are searched."""
    is_confirmation: bool = False
    """Whether to evaluate the test split, and to store the weights and training predictions."""
    model: str = ""
    """The study's model, or the trial's if it is searched."""
    params: Params = field(default_factory=dict)
    """The searched settings. For a trainable, all of the trial's parameters."""

    @property
    def pipeline_key(self) -> Hashable:
        """Tasks can share a pack only if this is equal."""
        return _get_pipeline_key(self.model, self.training)


@dataclass(frozen=True)
class PackRequest:
    """Tasks of one study for a worker to train together."""

    study: Study
    directory: StudyDirectory
    cache: Path
    tasks: tuple[TrainingTask, ...]
    expected_trials: int = 1
    """About how many tasks the worker will train in all, which decides whether to compile."""
    keep_weights: bool = True
    corrected: bool = False
    """Whether confirmation tasks select their epoch by the noise-corrected score."""

    @property
    def pipeline_key(self) -> Hashable:
        """A worker can reuse its input pipeline while this is equal."""
        return self.directory, _get_pipeline_key(self.study.model, self.study.training)


def _get_pipeline_key(model: str, training: Training) -> Hashable:
    return model, training.normalize, training.pretrained, training.frozen, training.precision


@dataclass(frozen=True)
class TrialResult:
    """How a task ended. Accuracies are in percent, and epochs count from 1."""

    state: Literal["complete", "diverged", "failed", "pruned"]
    epochs: int = 0
    reason: str | None = None
    kept_epoch: int | None = None
    validation: float | None = None
    score: float | None = None
    """What ranks a confirm trial. After noise correction it is not an accuracy."""
    test: float | None = None
    test_last: float | None = None
    """The test accuracy at the last epoch, whichever epoch was kept."""
    mce: float | None = None
    seconds: float = 0.0
    """The task's fraction of the pack's training and evaluation time."""
    device: str = ""
    epoch_seconds: float = 0.0
    """The task's fraction of the pack's last epoch, which includes no set-up."""
    is_averaged: bool = False
    """Whether the kept weights are the moving average, rather than the raw weights."""


@dataclass
class ProgressUpdate:
    """What happened in a pack since its last update. The dictionaries are by task key."""

    epochs: dict[str, int] = field(default_factory=dict)
    """The number of finished epochs."""
    curves: dict[str, list[float]] = field(default_factory=dict)
    """Validation accuracy by epoch, for the tasks that have just saved a checkpoint."""
    results: dict[str, TrialResult] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    capacity: int | None = None
    """The number of tasks that fit in memory, if not all do. The others are left untrained."""
    embedded: tuple[int, int] | None = None
    """While a frozen backbone extracts features: the number of images done, and their total."""


@dataclass(frozen=True)
class TrialRecord:
    """A trial as the database stores it."""

    family: str
    stage: Stage
    seed: int
    params: Params
    key: str
    """The key of the trial's task."""
    source: str | None
    """The digest of the source code, for a user's loss."""
    result: TrialResult | None = None
    id: int = -1

    @property
    def state(self) -> str:
        return self.result.state if self.result else "running"
