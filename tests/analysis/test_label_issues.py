import numpy as np
import pytest

from tests.search.test_label_errors import combine_logits, flip_labels, simulate_models
from tuner.analysis.label_issues import find_label_issues, score_labels
from tuner.data.dataset import Dataset

IS_TRAIN = np.arange(3000) < 2400


def test_score_labels_lists_equal_fractions_of_memorized_and_held_out_samples():
    truth, logits = simulate_models(10, 3)
    labels = flip_labels(truth, 0.3, 10)
    logits[IS_TRAIN] += 2 * np.eye(10)[labels[IS_TRAIN]]
    corrected, uncorrected = score_labels(combine_logits(logits), labels, IS_TRAIN)
    held_out_fraction = (corrected[~IS_TRAIN] > 0).mean()
    assert (uncorrected[IS_TRAIN] > 0).mean() < held_out_fraction - 0.1
    assert (corrected[IS_TRAIN] > 0).mean() == pytest.approx(held_out_fraction, abs=0.01)
    assert (labels != truth)[corrected > 0].mean() > 0.85


def test_score_labels_lists_few_clean_labels_of_a_weak_model():
    truth, logits = simulate_models(10, 2)
    assert (logits.argmax(1) != truth).mean() > 0.25
    assert (score_labels(combine_logits(logits), truth, IS_TRAIN)[0] > 0).mean() < 0.03


@pytest.mark.parametrize("is_train", [IS_TRAIN, np.ones(3000, bool)])
def test_score_labels_finds_an_error_that_only_the_training_split_has(is_train):
    truth, logits = simulate_models(10, 4)
    logits[0, truth[0]] += 4
    labels = truth.copy()
    labels[0] = logits[0].argmin()
    corrected, _ = score_labels(combine_logits(logits), labels, is_train)
    assert corrected.argmax() == 0 and corrected[0] > 0


def test_find_label_issues_returns_the_noisy_splits_in_order_of_score(snapshot):
    dataset = Dataset.load(snapshot.directory.dataset)
    everything, listed = find_label_issues(snapshot, True), find_label_issues(snapshot)
    noisy_rows = [*dataset.train.indices, *dataset.validation.indices]
    assert sorted(issue.row for issue in everything) == sorted(noisy_rows)
    scores = [issue.score for issue in everything]
    assert scores == sorted(scores, reverse=True)
    assert listed and listed == [issue for issue in everything if issue.score > 0.5]
    assert all(issue.given != issue.suggested for issue in everything)
