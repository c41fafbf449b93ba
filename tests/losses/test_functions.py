import itertools
import math
import subprocess
import sys

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

import search_spaces
import tuner
from search_spaces import moment_theory
from tuner.losses.parameters import (
    canonicalize_loss,
    convert_to_loss_args,
    convert_to_search_params,
)

seeded = settings(derandomize=True, database=None, deadline=None)
seeds = st.integers(0, 2**31)


def create_batch(seed, logit_std=1.0):
    generator = torch.Generator().manual_seed(seed)
    logits = logit_std * torch.randn(32, 10, generator=generator, dtype=torch.float64)
    return logits.requires_grad_(), torch.randint(10, (32,), generator=generator)


@seeded
@given(seeds, st.floats(0, 1))
def test_moments_penalizes_variance_as_in_theorem_1(seed, fraction):
    logits, labels = create_batch(seed)
    ell = cross_entropy(logits, labels, reduction="none").detach()
    slope = fraction * moment_theory.largest_convex_lambda(ell.mean().item(), ell.min().item())
    value = tuner.make_loss("moments", lambdas=[1, slope])(logits, labels)
    assert value.item() == pytest.approx((ell.mean() + slope * ell.var(correction=0)).item())


@seeded
@given(seeds)
def test_moments_clips_weight_beyond_lemma_2_bound(seed):
    logits, labels = create_batch(seed)
    ell = cross_entropy(logits, labels, reduction="none").detach()
    largest = moment_theory.largest_convex_lambda(ell.mean().item(), ell.min().item())
    for factor, clipped in ((0.99, False), (1.01, True)):
        value = tuner.make_loss("moments", lambdas=[1, factor * largest])(logits, labels)
        assert (torch.autograd.grad(value, logits)[0][ell.argmin()] == 0).all() == clipped


@seeded
@given(seeds, st.lists(st.floats(-0.02, 0.02), min_size=1, max_size=5))
def test_moments_penalizes_each_moment_as_in_theorem_3(seed, higher):
    logits, labels = create_batch(seed, logit_std=0.5)
    ell, lambdas = cross_entropy(logits, labels, reduction="none").detach(), [1.0, *higher]
    deviation = ell - ell.mean()
    assume((sum(factor * deviation**i for i, factor in enumerate(lambdas)) > 0).all())
    first, *penalties = moment_theory.moment_penalties(lambdas, ell.mean().item())
    expected = first * ell.mean() + sum(
        p * (deviation**i).mean() for i, p in enumerate(penalties, 2)
    )
    value = tuner.make_loss("moments", lambdas=lambdas)(logits, labels)
    assert value.item() == pytest.approx(expected.item(), rel=1e-10)


@seeded
@given(seeds, st.floats(0.5, 2), st.floats(-3, -0.2))
def test_moments_has_zero_gradient_beyond_lemma_6_cutoff(seed, first, second):
    logits, labels = create_batch(seed, logit_std=3)
    ell = cross_entropy(logits, labels, reduction="none").detach()
    tuner.make_loss("moments", lambdas=[first, second])(logits, labels).backward()
    cutoff = moment_theory.cutoff(first, second, ell.mean().item())
    assert torch.equal((logits.grad == 0).all(1), ell >= cutoff)


@pytest.mark.parametrize("name", search_spaces.names())
@pytest.mark.parametrize("classes", [10, 100])
def test_losses_are_finite_for_extreme_logits(name, classes):
    space = search_spaces.space_of(name, search_spaces.Task(classes))
    logits = torch.tensor([[80.0, -80, -80], [-80, 80, 80], [80, 80, 80]], requires_grad=True)
    names = [axis.name for axis in space.axes]
    grid = [
        dict(zip(names, v, strict=True)) for v in itertools.product(*(a.grid for a in space.axes))
    ]
    for params in [space.default, *grid]:
        value = tuner.make_loss(name, **params)(logits, torch.zeros(3, dtype=torch.long))
        assert value.isfinite() and torch.autograd.grad(value, logits)[0].isfinite().all(), params


def test_nce_agce_anl_and_jal_match_formulas():
    p, label = [0.5, 0.3, 0.2], torch.tensor([1])
    logits = torch.tensor([p], dtype=torch.float64).log()
    nce = math.log(0.3) / sum(map(math.log, p))
    v = [math.log(probability / 1e-7) for probability in p]
    for name, args, second in [
        ("nce_agce", {"a": 6, "q": 1.5}, (7**1.5 - 6.3**1.5) / 1.5),
        ("anl", {}, 1 - v[1] / sum(v)),
        ("jal", {"a": 30}, (0.5**2 + 29.7**2 + 0.2**2) / 3),
    ]:
        value = tuner.make_loss(name, alpha=2, beta=3, **args)(logits, label)
        assert value.item() == pytest.approx(2 * nce + 3 * second)


def test_nce_rce_converts_k_and_c():
    assert tuner.make_loss("nce_rce", k=10, c=0.8).args == {"alpha": 8, "beta": 2}
    paper = {"alpha": 10, "beta": 0.1}
    assert convert_to_loss_args("nce_rce", convert_to_search_params("nce_rce", paper)) == paper


def test_canonicalize_loss_merges_equal_functions():
    assert canonicalize_loss("alpha", {"alpha": 10 / 3}) == canonicalize_loss("gce", {"q": 0.7})
    assert canonicalize_loss("alpha", {"alpha": 1}) == canonicalize_loss(
        "moments", {"lambdas": [1, 0, 0]}
    )
    assert canonicalize_loss("alpha", {"alpha": 1}) == ("ce", {})


def test_loss_promotes_half_precision():
    logits, labels = create_batch(0)
    assert tuner.make_loss("alpha", alpha=2)(logits.bfloat16(), labels).dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("alhpa", {}, "did you mean alpha"),
        ("alpha", {}, "needs alpha"),
        ("alpha", {"alpha": -1}, "alpha is -1; give a number above 0"),
        ("alpha", {"alpha": "2"}, "alpha is '2'"),
        ("nce_rce", {"k": 1, "beta": 2}, "give k and c, or alpha and beta"),
        ("nce_rce", {"k": 1, "c": 80}, "c from 0 to 1"),
        ("taylor", {"t": 2.5}, "whole number"),
        ("moments_convex", {"lambdas": [1, 0]}, "a positive and a negative"),
        ("ce", {"q": 1}, "takes none"),
        ("nce_rce", {"k": "10", "c": 0.8}, "k is '10'; give numbers"),
    ],
)
def test_make_loss_rejects_invalid_arguments(name, params, message):
    with pytest.raises(tuner.InputError, match=message):
        tuner.make_loss(name, **params)


def test_make_loss_imports_neither_ray_nor_optuna():
    code = "import sys, tuner; tuner.make_loss('ce'); tuner.load_loss; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in loaded
    assert not {"ray", "optuna"} & set(loaded)
