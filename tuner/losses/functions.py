"""The shipped loss functions, and the registry of their names and valid arguments.

Every loss takes logits (n, K), a target and its arguments as tensors, and returns a scalar. The
target holds class indices (n,) or class probabilities (n, K). In the formulas, p is the softmax of
the logits, u is the probability of the label, ℓ = −ln u, and μ is the mean of ℓ over the batch.

No loss branches on a tensor's value, so all of them work in CUDA graphs and under `torch.vmap`.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuner.errors import InputError, suggest_name

LossFunction = Callable[..., Tensor]


@dataclass(frozen=True)
class Constraint:
    """The valid values of a loss argument, with their description for error messages."""

    description: str
    is_valid: Callable[[Any], bool]


MAX_TAYLOR_ORDER = 64
# The value used for −ln 0 in reverse cross-entropy. Its authors clamp the one-hot label at 1e-4.
RCE_SCALE = -math.log(1e-4)
_ANL_MIN_LOG_PROBABILITY = math.log(1e-7)

POSITIVE = Constraint("a number above 0", lambda value: 0 < value < math.inf)
NON_NEGATIVE = Constraint("a number of 0 or more", lambda value: 0 <= value < math.inf)
_TAYLOR_ORDER = Constraint(
    f"a whole number from 1 to {MAX_TAYLOR_ORDER}", range(1, MAX_TAYLOR_ORDER + 1).__contains__
)
_LAMBDAS = Constraint(
    "a list of numbers, such as [1, -0.5]",
    lambda lambdas: len(lambdas) > 0 and all(map(math.isfinite, lambdas)),
)
_CONVEX_LAMBDAS = Constraint(
    "two numbers, a positive and a negative, such as [1, -0.5]",
    lambda lambdas: len(lambdas) == 2 and math.inf > lambdas[0] > 0 > lambdas[1] > -math.inf,
)

LOSSES: dict[str, LossFunction] = {}
_CONSTRAINTS: dict[str, dict[str, Constraint]] = {}


def register_loss[F: LossFunction](**constraints: Constraint) -> Callable[[F], F]:
    """Return a decorator that registers a loss by its name, with one constraint per argument."""

    def register(function: F) -> F:
        LOSSES[function.__name__], _CONSTRAINTS[function.__name__] = function, constraints
        return function

    return register


def validate_loss_args(name: str, args: Mapping[str, Any]) -> None:
    """Raise InputError if the loss is unknown, or an argument is unknown, invalid or missing."""
    if name not in LOSSES:
        raise InputError(f"there is no loss {name}; {suggest_name(name, LOSSES)}")
    constraints = _CONSTRAINTS[name]
    for key, value in args.items():
        if key not in constraints:
            fix = suggest_name(key, constraints) if constraints else "it takes none"
            raise InputError(f"{name} has no argument {key}; {fix}")
        try:
            is_valid = constraints[key].is_valid(value)
        except TypeError:
            is_valid = False
        if not is_valid:
            raise InputError(f"{name}: {key} is {value!r}; give {constraints[key].description}")
    parameters = inspect.signature(LOSSES[name]).parameters
    for key, constraint in constraints.items():
        if key not in args and parameters[key].default is inspect.Parameter.empty:
            raise InputError(f"{name} needs {key}; give {constraint.description}")


def select_label(values: Tensor, target: Tensor) -> Tensor:
    """Select each label's entry of `values` (n, K): (n, 1), or all (n, K) for probabilities."""
    return values if target.is_floating_point() else values.gather(-1, target[..., None])


def average_terms(terms: Tensor, target: Tensor) -> Tensor:
    """Return the batch mean of `terms`, which have the shape that `select_label` returns.

    With probabilities, each sample contributes the expectation of its terms over the labels.
    """
    return ((terms * target).sum(-1) if target.is_floating_point() else terms).mean()


def _compute_sample_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Return ℓ (n,). Under `torch.vmap`, torch's `cross_entropy` takes seconds on first use."""
    log_u = select_label(logits.log_softmax(-1), target)
    return -(log_u * target if target.is_floating_point() else log_u).sum(-1)


@register_loss()
def ce(logits: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy: ℓ."""
    return _compute_sample_cross_entropy(logits, target).mean()


@register_loss(scale=POSITIVE)
def mae(logits: Tensor, target: Tensor, scale: Tensor | float = 2.0) -> Tensor:
    """Mean absolute error: scale (1 − u). A scale of 2 is the L1 distance to the one-hot label."""
    return -scale * average_terms(select_label(logits.log_softmax(-1), target).expm1(), target)


@register_loss(q=Constraint("a number of 1 or less, such as 0.7", lambda q: -math.inf < q <= 1))
def gce(logits: Tensor, target: Tensor, q: Tensor) -> Tensor:
    """Generalized cross-entropy (Zhang and Sabuncu): (1 − u^q) / q for q ≤ 1, and ℓ at q = 0."""
    ell = -select_label(logits.log_softmax(-1), target)
    if target.is_floating_point():
        # For q < 0, u^q can overflow at a class with probability 0, and 0 × inf is NaN.
        ell = ell.masked_fill((target == 0) & (q < 0), 0)
    safe_q = torch.where(q == 0, 1, q)
    return average_terms(torch.where(q == 0, ell, -torch.expm1(-safe_q * ell) / safe_q), target)


@register_loss(alpha=Constraint("a number above 0, or inf", lambda alpha: alpha > 0))
def alpha(logits: Tensor, target: Tensor, alpha: Tensor) -> Tensor:
    """α-loss (Sypherd et al.): GCE with q = 1 − 1/α, for α > 0. It can diverge for α < 1."""
    return gce(logits, target, 1 - 1 / alpha)


@register_loss(t=_TAYLOR_ORDER)
def taylor(logits: Tensor, target: Tensor, t: Tensor) -> Tensor:
    """Taylor cross-entropy (Feng et al.): Σ (1 − u)^j / j for j = 1..t."""
    complement = -select_label(logits.log_softmax(-1), target).expm1()
    j = torch.arange(1, MAX_TAYLOR_ORDER + 1, dtype=logits.dtype, device=logits.device)
    return average_terms((complement[..., None] ** j * ((j <= t) / j)).sum(-1), target)


@register_loss(t=Constraint("a finite number, such as -0.5", math.isfinite))
def term(logits: Tensor, target: Tensor, t: Tensor) -> Tensor:
    """Tilted empirical risk (Li et al.): ln mean exp(tℓ) / t over the batch, and μ at t = 0."""
    ell = _compute_sample_cross_entropy(logits, target)
    safe_t = torch.where(t == 0, 1, t)
    tilted = (torch.logsumexp(safe_t * ell, -1) - math.log(ell.shape[-1])) / safe_t
    return torch.where(t == 0, ell.mean(), tilted)


def _average_label_fraction(values: Tensor, target: Tensor) -> Tensor:
    """Return the batch mean of values[label] / Σ_k values[k]."""
    return average_terms(select_label(values, target) / values.sum(-1, keepdim=True), target)


@register_loss()
def nce(logits: Tensor, target: Tensor) -> Tensor:
    """Normalized cross-entropy (Ma et al.): ln u / Σ_k ln p_k."""
    return _average_label_fraction(logits.log_softmax(-1), target)


@register_loss(A=POSITIVE)
def rce(logits: Tensor, target: Tensor, A: Tensor | float = RCE_SCALE) -> Tensor:
    """Reverse cross-entropy (Wang et al.): A (1 − u)."""
    return mae(logits, target, A)


@register_loss(alpha=NON_NEGATIVE, beta=NON_NEGATIVE, A=POSITIVE)
def nce_rce(
    logits: Tensor, target: Tensor, alpha: Tensor, beta: Tensor, A: Tensor | float = RCE_SCALE
) -> Tensor:
    """NCE+RCE (Ma et al.): α NCE + β RCE. It is searched as α = kc and β = k(1 − c)."""
    return alpha * nce(logits, target) + beta * rce(logits, target, A)


@register_loss(alpha=NON_NEGATIVE, beta=NON_NEGATIVE, A=POSITIVE)
def sce(
    logits: Tensor, target: Tensor, alpha: Tensor, beta: Tensor, A: Tensor | float = RCE_SCALE
) -> Tensor:
    """Symmetric cross-entropy (Wang et al.): α CE + β RCE."""
    return alpha * ce(logits, target) + beta * rce(logits, target, A)


@register_loss(alpha=NON_NEGATIVE, beta=NON_NEGATIVE, a=POSITIVE, q=POSITIVE)
def nce_agce(
    logits: Tensor, target: Tensor, alpha: Tensor, beta: Tensor, a: Tensor, q: Tensor
) -> Tensor:
    """NCE+AGCE (Zhou et al.): α NCE + β ((a + 1)^q − (a + u)^q) / q, for a, q > 0."""
    terms = ((a + 1) ** q - (a + select_label(logits.softmax(-1), target)) ** q) / q
    return alpha * nce(logits, target) + beta * average_terms(terms, target)


@register_loss(alpha=NON_NEGATIVE, beta=NON_NEGATIVE)
def anl(logits: Tensor, target: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    """Active negative loss (Ye et al.): α NCE + β (1 − v_y / Σ_k v_k), v = max(ln(p / 1e-7), 0)."""
    v = (logits.log_softmax(-1) - _ANL_MIN_LOG_PROBABILITY).clamp(min=0)
    return alpha * nce(logits, target) + beta * (1 - _average_label_fraction(v, target))


@register_loss(alpha=NON_NEGATIVE, beta=NON_NEGATIVE, a=POSITIVE)
def jal(logits: Tensor, target: Tensor, alpha: Tensor, beta: Tensor, a: Tensor) -> Tensor:
    """Joint asymmetric loss (Wang et al.): α NCE + β mean_k (a onehot_k − p_k)², for a > 0."""
    p = logits.softmax(-1)
    if target.is_floating_point():
        # The expectation over the labels is the squared bias plus the variance of a × onehot.
        errors = (a * target - p).square() + a**2 * target * (1 - target)
    else:
        errors = (a * (target[..., None] == torch.arange(p.shape[-1], device=p.device)) - p) ** 2
    return alpha * nce(logits, target) + beta * errors.mean()


@register_loss(lambdas=_LAMBDAS)
def moments(logits: Tensor, target: Tensor, lambdas: Tensor, reduce: bool = True) -> Tensor:
    """Moment penalization: wℓ, with detached weights w = max(Σ λ_i (ℓ − μ)^(i−1), 0).

    If `reduce` is false, the result is the per-sample losses (n,).
    """
    ell = _compute_sample_cross_entropy(logits, target)
    deviation = (ell - ell.mean()).detach()
    weights = torch.zeros_like(deviation)
    for coefficient in reversed(lambdas.unbind(-1)):
        weights = weights * deviation + coefficient
    losses = weights.clamp(min=0) * ell
    return losses.mean() if reduce else losses


@register_loss(lambdas=_CONVEX_LAMBDAS)
def moments_convex(logits: Tensor, target: Tensor, lambdas: Tensor, reduce: bool = True) -> Tensor:
    """Convex moments: wℓ, with detached weights w = λ₁ + λ₂ (ℓ − μ), for λ₁ > 0 > λ₂.

    Beyond the inflection point of wℓ as a function of u, its tangent replaces it. If `reduce` is
    false, the result is the per-sample losses (n,).
    """
    lambda_1, lambda_2 = lambdas.unbind(-1)
    ell = _compute_sample_cross_entropy(logits, target)
    detached, mean = ell.detach(), ell.detach().mean()
    inflection = mean / 2 - 1 - lambda_1 / (2 * lambda_2)
    tangent = inflection * (lambda_1 + lambda_2 * (inflection - mean))
    tangent = tangent + 2 * lambda_2 * torch.expm1(inflection - detached)
    # For λ₂ < −λ₁/2 the tangent can apply at ℓ = 0.
    tail = tangent / detached.clamp(min=1e-12)
    weights = torch.where(detached <= inflection, lambda_1 + lambda_2 * (detached - mean), tail)
    return (weights * ell).mean() if reduce else weights * ell


def compute_jensen_shannon(logits: Tensor) -> Tensor:
    """Return AugMix's consistency loss (Hendrycks et al.) for `logits` (views, n, K).

    It is the mean of KL(p_v ‖ M) over the views v, where M is the mean of the p_v.
    """
    log_p = logits.log_softmax(-1)
    log_mean = log_p.logsumexp(0) - math.log(len(logits))
    return (log_p.exp() * (log_p - log_mean)).sum(-1).mean()
