from types import SimpleNamespace

import numpy as np
import pytest

from tuner.search.surrogate import predict_surface

AXES = [SimpleNamespace(name="k", scale="log"), SimpleNamespace(name="method", scale="choice")]


@pytest.mark.parametrize(("score_std", "unit"), [(0.3, 1), (None, 1e-3)])
def test_predict_surface_interpolates_and_is_uncertain_far_from_data(score_std, unit):
    observations = [
        ({"k": k, "method": method}, unit * (80 - np.log10(k) ** 2 - 3 * (method == "a")))
        for k in (0.01, 0.1, 1, 10, 100)
        for method in "ab"
    ]
    points = [{"k": k, "method": method} for k, method in [(3, "a"), (3, "b"), (1e6, "b")]]
    mean, std = predict_surface(AXES, observations, points, score_std)
    assert mean[:2] / unit == pytest.approx([76.8, 79.8], abs=0.7)
    assert std[2] > 2 * std[1] > 0


def test_predict_surface_with_one_observation():
    params = {"k": 1, "method": "a"}
    mean, std = predict_surface(AXES, [(params, 70)], [params], 1.0)
    assert mean == pytest.approx([70], abs=0.1)
    assert 0 < std[0] < 2


def test_predict_surface_does_not_peak_at_a_slightly_luckier_trial():
    axes = [SimpleNamespace(name="x", scale="linear")]
    observations = [({"x": x}, 60.01 if x == 1 else 60.0) for x in range(5)]
    means, _ = predict_surface(axes, observations, [params for params, _ in observations], 2.0)
    assert max(means) - min(means) < 0.02
