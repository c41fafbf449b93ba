import numpy as np
import pytest
from scipy.special import softmax

from tuner.metrics import score_epochs
from tuner.search.noise import compute_balanced_weights, create_score_weights, estimate_noise
from tuner.spec.schema import Search

PAIRS = {9: 1, 2: 0, 3: 5, 5: 3, 4: 7}


def build_symmetric_matrix(rate, classes=10):
    return np.eye(classes) * (1 - rate) + (1 - np.eye(classes)) * rate / (classes - 1)


def build_asymmetric_matrix(rate):
    return (1 - rate) * np.eye(10) + rate * np.eye(10)[[PAIRS.get(c, c) for c in range(10)]]


def simulate_predictions(matrix, sample_count=5000, trials=5, priors=None, hard_rate=0.0):
    """Labels, true classes, and the top predictions of models that err on the hard images."""
    random, classes = np.random.default_rng(0), len(matrix)
    truth = random.choice(classes, sample_count, p=priors)
    labels = (matrix.cumsum(1)[truth] > random.random((sample_count, 1))).argmax(1)
    margins = random.uniform(0, 9, sample_count)
    labels = np.where(margins < 9 * hard_rate, (truth + 1) % classes, labels)
    evidence = (
        random.normal(size=(sample_count, classes)) + margins[:, None] * np.eye(classes)[truth]
    )
    probabilities = softmax(
        evidence + random.normal(0, 0.5, (trials, sample_count, classes)), axis=2
    )
    top = np.argsort(-probabilities, axis=2)[..., :10]
    return labels, truth, (top, np.take_along_axis(probabilities, top, 2), classes)


def compute_score(weights, labels, predictions):
    return 100 * weights[labels, predictions].mean()


@pytest.mark.parametrize("kind", [build_symmetric_matrix, build_asymmetric_matrix])
@pytest.mark.parametrize("rate", [0, 0.2, 0.4])
def test_estimate_noise_recovers_rate_and_matrix(kind, rate):
    labels, truth, outputs = simulate_predictions(kind(rate))
    estimate, true = estimate_noise(labels, *outputs), (labels != truth).mean()
    assert estimate.rate == pytest.approx(true, abs=0.03)
    assert estimate.low <= true <= estimate.high
    assert np.abs(estimate.matrix - kind(rate)).max() < 0.12


def test_estimate_noise_range_covers_instance_dependent_noise():
    labels, truth, outputs = simulate_predictions(np.eye(10), hard_rate=0.35)
    estimate = estimate_noise(labels, *outputs)
    assert estimate.low <= (labels != truth).mean() <= estimate.high


@pytest.mark.parametrize(
    ("classes", "sample_count", "rate"),
    [(10, 5000, 0), (10, 5000, 0.4), (10, 100, 0.4), (300, 900, 0.4)],
)
def test_score_weights_are_identity_for_symmetric_noise(classes, sample_count, rate):
    labels, _, outputs = simulate_predictions(build_symmetric_matrix(rate, classes), sample_count)
    weights = estimate_noise(labels, *outputs).weights
    np.testing.assert_allclose(weights, np.eye(classes), atol=1e-9)


def test_score_weights_correct_asymmetric_noise():
    labels, truth, outputs = simulate_predictions(build_asymmetric_matrix(0.4), 20000)
    confused = np.where(truth == 9, 1, truth)
    degraded = np.where(np.arange(len(truth)) % 20 == 0, (truth + 5) % 10, truth)
    assert (confused == truth).mean() < (degraded == truth).mean()
    corrected = estimate_noise(labels, *outputs).weights
    assert compute_score(np.eye(10), labels, confused) > compute_score(np.eye(10), labels, degraded)
    assert compute_score(corrected, labels, confused) < compute_score(corrected, labels, degraded)


def test_score_weights_match_variance_of_accuracy():
    labels, truth, outputs = simulate_predictions(build_asymmetric_matrix(0.4))
    weights, other = (
        estimate_noise(labels, *outputs).weights,
        np.random.default_rng(1).permutation(truth),
    )
    corrected, plain = (w[labels, truth] - w[labels, other] for w in (weights, np.eye(10)))
    assert (corrected**2).mean() == pytest.approx((plain**2).mean(), rel=0.15)


def test_estimate_noise_excludes_collapsed_trials():
    labels, _, (top, probabilities, classes) = simulate_predictions(
        build_symmetric_matrix(0.2), trials=6
    )
    top[3:], probabilities[3:] = np.arange(10), np.eye(10)[0]
    assert estimate_noise(labels, top, probabilities, classes).rate == pytest.approx(0.2, abs=0.03)


def test_posterior_score_credits_true_classes_over_wrong_labels():
    labels, truth, outputs = simulate_predictions(build_symmetric_matrix(0.4))
    estimate = estimate_noise(labels, *outputs)
    np.testing.assert_allclose(estimate.posterior_probability.sum(axis=1), 1)
    # Both models get the same samples wrong, but one happens to repeat their labels.
    is_mistake = (np.arange(len(labels)) % 10 == 0) & (labels != truth)
    lucky, unlucky = (np.where(is_mistake, wrong, truth) for wrong in (labels, (truth + 1) % 10))
    gaps = {}
    for score in ("corrected", "posterior"):
        weights = create_score_weights(estimate, labels, Search(score=score))
        scores = score_epochs(np.stack([truth, lucky, unlucky]), labels, "accuracy", weights)
        gaps[score] = scores[1:] - scores[0]
    assert gaps["corrected"][0] > 3
    assert (gaps["posterior"] < gaps["corrected"] - 1).all()


def test_balanced_score_weights_treat_classes_equally():
    labels, truth, outputs = simulate_predictions(
        build_symmetric_matrix(0.2, 3), 20000, priors=[0.8, 0.15, 0.05]
    )
    weights = compute_balanced_weights(estimate_noise(labels, *outputs).matrix, labels)
    perfect = compute_score(weights, labels, truth)
    common, rare = (
        perfect - compute_score(weights, labels, np.where(truth == lost, 1, truth))
        for lost in (0, 2)
    )
    assert rare == pytest.approx(common, rel=0.3)


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize(
    ("matrix", "sample_count", "priors"),
    [
        (build_symmetric_matrix(0.4), 1, None),
        (build_symmetric_matrix(0.4), 12, None),
        (build_symmetric_matrix(0.5, 2), 500, None),
        (build_symmetric_matrix(0.9), 500, None),
        (build_asymmetric_matrix(0.5), 5000, None),
        (build_asymmetric_matrix(1), 5000, None),
        (np.eye(4), 200, [0.5, 0.5, 0, 0]),
    ],
)
def test_score_weights_are_bounded_for_degenerate_inputs(matrix, sample_count, priors, balanced):
    labels, _, outputs = simulate_predictions(matrix, sample_count, trials=1, priors=priors)
    estimate = estimate_noise(labels, *outputs)
    weights = compute_balanced_weights(estimate.matrix, labels) if balanced else estimate.weights
    assert np.isfinite(estimate.posterior_probability).all()
    assert 0 <= estimate.low <= estimate.rate <= estimate.high <= 1
    np.testing.assert_allclose(estimate.matrix.sum(axis=1), 1)
    assert np.abs(weights).max() < 4
    assert (weights.diagonal()[labels] > 0).all()
