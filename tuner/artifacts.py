"""The paths of a study's files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tuner.fileio import Arrays, read_archive


@dataclass(frozen=True)
class StudyDirectory:
    """`TUNER_HOME/studies/NAME-ID`. A `key` is that of a training task."""

    root: Path

    @property
    def dataset(self) -> Path:
        return self.root / "dataset.npz"

    @property
    def noise(self) -> Path:
        return self.root / "noise.npz"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def scratch(self) -> Path:
        """For the executor's temporary files."""
        return self.root / "scratch"

    def get_checkpoint_path(self, key: str) -> Path:
        return self.checkpoints / f"{key}.npz"

    def get_result_path(self, key: str) -> Path:
        return self.root / "results" / f"{key}.npz"

    def get_weights_path(self, key: str) -> Path:
        return self.root / "weights" / f"{key}.npz"

    def read_score_weights(self) -> Arrays:
        """Return the arrays of the noise estimate that `metrics.score_epochs` reads."""
        arrays = read_archive(self.noise)[0]
        return {name: array for name, array in arrays.items() if name not in ("matrix", "counts")}

    def read_top_classes(self, key: str, split_names: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return a task's top classes and their probabilities, concatenated over the splits."""
        names = [
            f"{split}_top_{part}" for part in ("class", "probability") for split in split_names
        ]
        arrays = read_archive(self.get_result_path(key), names)[0]
        parts = [arrays[name] for name in names]
        return np.concatenate(parts[: len(split_names)]), np.concatenate(parts[len(split_names) :])
