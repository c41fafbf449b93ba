import numpy as np
import pytest
from scipy.special import expit, softmax

from tuner.search.label_errors import combine_predictions, fit_label_error_model


def simulate_models(class_count, separation, sample_count=3000):
    """Return true classes and the logits of a classifier whose accuracy grows with `separation`."""
    random = np.random.default_rng(0)
    truth = random.integers(class_count, size=sample_count)
    logits = random.normal(size=(sample_count, class_count))
    return truth, logits + separation * np.eye(class_count)[truth]


def combine_logits(*model_logits):
    tops = [np.argsort(-logits, axis=1)[:, :10] for logits in model_logits]
    predictions = [
        (top, np.take_along_axis(softmax(logits, axis=1), top, 1))
        for top, logits in zip(tops, model_logits, strict=True)
    ]
    return combine_predictions(predictions, model_logits[0].shape[1])


def flip_labels(truth, rates, class_count):
    random = np.random.default_rng(1)
    others = (truth + random.integers(1, class_count, len(truth))) % class_count
    return np.where(random.random(len(truth)) < rates, others, truth)


@pytest.mark.parametrize(("class_count", "separation"), [(2, 2), (10, 2), (10, 4), (100, 3.5)])
@pytest.mark.parametrize("rate", [0, 0.3])
def test_estimate_rate_excludes_the_errors_of_the_model(class_count, separation, rate):
    truth, logits = simulate_models(class_count, separation)
    labels, predictions = flip_labels(truth, rate, class_count), combine_logits(logits)
    model = fit_label_error_model(predictions, labels)
    assert model.estimate_rate(predictions, labels) == pytest.approx(rate, abs=0.03)


def test_estimate_rate_includes_noise_that_grows_with_hardness():
    truth, logits = simulate_models(10, 4)
    top_two = np.sort(logits, axis=1)[:, -2:]
    hardness = np.argsort(np.argsort(top_two[:, 0] - top_two[:, 1])) / len(truth)
    similar = (truth + 1) % 10
    is_wrong = np.random.default_rng(1).random(len(truth)) < 0.22 + 0.36 * hardness
    labels, predictions = np.where(is_wrong, similar, truth), combine_logits(logits)
    model = fit_label_error_model(predictions, labels)
    assert model.estimate_rate(predictions, labels) == pytest.approx(is_wrong.mean(), abs=0.03)


def test_compute_log_odds_is_calibrated():
    truth, logits = simulate_models(10, 2, 10_000)
    labels, predictions = flip_labels(truth, 0.2, 10), combine_logits(logits)
    scores = expit(fit_label_error_model(predictions, labels).compute_log_odds(predictions, labels))
    for low in (0, 0.25, 0.5, 0.75):
        rows = (low <= scores) & (scores <= low + 0.25)
        assert (labels != truth)[rows].mean() == pytest.approx(scores[rows].mean(), abs=0.07)


def test_combine_predictions_ignores_each_models_temperature():
    _, logits = simulate_models(5, 2, 50)
    other = logits[::-1]
    expected, actual = combine_logits(logits, other), combine_logits(logits / 10, other * 3)
    np.testing.assert_array_equal(actual.classes, expected.classes)
    np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-4)


@pytest.mark.parametrize("scale", [0, 1e4])
@pytest.mark.parametrize(("class_count", "sample_count"), [(2, 1), (3, 40), (11, 40)])
def test_compute_log_odds_is_finite_for_constant_or_saturated_models(
    scale, class_count, sample_count
):
    truth, logits = simulate_models(class_count, 2, sample_count)
    predictions = combine_logits(scale * logits)
    log_odds = fit_label_error_model(predictions, truth).compute_log_odds(predictions, truth)
    assert np.isfinite(log_odds).all()
