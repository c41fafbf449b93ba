"""The scores that the planner sees, and the noise estimate that corrects them."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tuner.artifacts import StudyDirectory
from tuner.data.dataset import Dataset
from tuner.fileio import Arrays, CorruptFileError, read_archive, write_archive
from tuner.metrics import compute_trial_score, read_predictions, score_epochs
from tuner.search.noise import create_score_weights, estimate_noise
from tuner.search.surface import estimate_score_std
from tuner.spec.schema import Study
from tuner.store.records import NoiseRecord
from tuner.trial import TrialRecord

# More trials would add only memory to the noise estimate.
_MAX_VOTER_COUNT = 64


class TrialScorer:
    """Scores trials. The noise estimate is stored, so extending a study changes no earlier score.

    Attributes:
        weights: What `score_epochs` corrects the scores with, once the noise is estimated.
    """

    def __init__(self, study: Study, dataset: Dataset | None, directory: StudyDirectory) -> None:
        self._study, self._directory = study, directory
        cross_validate = study.search.cross_validate
        self._labels = dataset.get_scored_labels(cross_validate) if dataset else np.empty(0)
        self._split_names = ["validation", "fold"] if cross_validate else ["validation"]
        self._class_count = len(dataset.classes) if dataset else 0
        has_noisy_labels = dataset is not None and dataset.validation_labels == "noisy"
        self.use_noise_correction = study.search.score != "noisy" and has_noisy_labels
        self.is_noise_estimated = not has_noisy_labels
        # A training function's score has no known unit, so the planner estimates its deviation.
        self.score_std = estimate_score_std(len(self._labels)) if dataset else None
        self.noise_record: NoiseRecord | None = None
        self.weights: Arrays | None = None
        self._corrected_scores: dict[str, float] = {}
        with suppress(CorruptFileError):
            self._load_estimate()

    def estimate_noise(self, broad_trials: Sequence[TrialRecord]) -> None:
        """Estimate and store the noise matrix, from the finished trials of the broad stage."""
        self.is_noise_estimated = True
        accuracies = {
            trial.key: trial.result.validation
            for trial in broad_trials
            if trial.result and trial.result.validation is not None
        }
        # Ties keep their planned order. Keys must not break them, since they hash the test labels.
        if not (keys := sorted(accuracies, key=lambda key: -accuracies[key])[:_MAX_VOTER_COUNT]):
            return
        voters = [self._directory.read_top_classes(key, self._split_names) for key in keys]
        top_classes, top_probabilities = map(np.stack, zip(*voters, strict=True))
        labels, class_count = self._labels, self._class_count
        estimate = estimate_noise(labels, top_classes, top_probabilities, class_count)
        weights = create_score_weights(estimate, labels, self._study.search)
        write_archive(
            self._directory.noise,
            {"matrix": estimate.matrix, "counts": estimate.counts} | weights,
            {"rate": estimate.rate, "low": estimate.low, "high": estimate.high},
        )
        self._load_estimate()

    def get_score(self, trial: TrialRecord) -> float | None:
        """Return a finished trial's score, or None if it diverged or failed."""
        if trial.stage == "confirm" or self.weights is None or trial.state != "complete":
            return trial.result.score if trial.result else None
        # A search trial may have run before the estimate, so its epochs are scored here.
        if trial.key not in self._corrected_scores:
            labels = self._labels
            arrays, _ = read_archive(self._directory.get_result_path(trial.key))
            scores = score_epochs(
                read_predictions(arrays, labels), labels, self._study.search.metric, self.weights
            )
            is_tuned = "keep" in self._study.search.tuned_names
            keep = trial.params["keep"] if is_tuned else self._study.training.keep
            score = compute_trial_score(scores, keep, self._study.search.score)
            self._corrected_scores[trial.key] = score
        return self._corrected_scores[trial.key]

    def _load_estimate(self) -> None:
        weights = self._directory.read_score_weights()
        _, rates = read_archive(self._directory.noise, ())
        self.is_noise_estimated = True
        self.noise_record = NoiseRecord(**rates, corrects=self.use_noise_correction)
        self.weights = weights if self.use_noise_correction else None
