import numpy as np
import pytest

from tuner import metrics


def test_format1_confusion_matrices_score_like_their_predictions():
    rng = np.random.default_rng(0)
    labels, weights = rng.integers(7, size=200), rng.random((7, 7))
    confusion = np.zeros((3, 7, 7), np.int32)
    np.add.at(confusion, (np.arange(3)[:, None], labels, rng.integers(7, size=(3, 200))), 1)
    predictions = metrics.read_predictions({"confusion": confusion}, labels)
    expected = (confusion * weights).sum((1, 2)) / 2
    actual = metrics.score_epochs(predictions, labels, "accuracy", {"weights": weights})
    assert actual == pytest.approx(expected)
    recalls = confusion.diagonal(0, 1, 2) / confusion.sum(2)
    actual = metrics.score_epochs(predictions, labels, "balanced_accuracy")
    assert actual == pytest.approx(100 * recalls.mean(1))


@pytest.mark.parametrize(
    ("keep", "score_name", "expected"),
    [("best", "posterior", 8), ("best", "corrected", 9), ("last", "posterior", 2)],
)
def test_compute_trial_score(keep, score_name, expected):
    assert metrics.compute_trial_score(np.array([1, 9, 3, 7, 2]), keep, score_name) == expected
