"""Cross-validation: predicting each training sample with networks that did not train on it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tuner.fileio import Arrays
from tuner.training.evaluation import summarize_predictions
from tuner.training.inputs import InputPipeline
from tuner.training.pack import Pack
from tuner.trial import TrainingTask


class FoldPredictions:
    """The predictions of tasks on the folds that rotate through the training split.

    They are not checkpointed: a resumed task computes them again, with the same result.
    """

    def __init__(self) -> None:
        self._parts: dict[tuple[str, bool, int], list[Arrays]] = defaultdict(list)

    def iter_training(
        self, pipeline: InputPipeline, tasks: Sequence[TrainingTask]
    ) -> Iterator[None]:
        """Train `tasks` on each of the pipeline's rotations, and yield after every epoch."""
        for rotation in pipeline.rotations:
            remaining_tasks = tasks
            while remaining_tasks:
                pack = Pack(rotation, remaining_tasks)
                remaining_tasks = remaining_tasks[len(pack.members) :]
                for members in pack.iter_epochs():
                    pairs = [(member, network) for member in members for network in member.networks]
                    keys = [(m.task.key, n is not m.network, m.epoch) for m, n in pairs]
                    logits = pack.predict("validation", [network for _, network in pairs])
                    # A diverged network predicts no better than chance.
                    summaries = summarize_predictions(
                        "fold", logits.nan_to_num(0, 0, 0), rotation.dataset.validation.labels
                    )
                    for index, key in enumerate(keys):
                        self._parts[key].append({name: a[index] for name, a in summaries.items()})
                    pack.members = [m for m in pack.members if m.epoch < m.task.training.epochs]
                    yield

    def get_arrays(self, task_key: str, is_averaged: bool, epoch: int) -> Arrays:
        """Return one network's summarized predictions, in order of fold, or {} without folds."""
        parts = self._parts.get((task_key, is_averaged, epoch), [{}])
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
