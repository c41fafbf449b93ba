"""Results of "The Weighted Mean Trick", for weights w = Σ λ_i (ℓ − E[ℓ])^(i−1)."""

import math
from collections.abc import Sequence


def largest_convex_lambda(mean_loss: float, min_loss: float) -> float:
    """Lemma 2: E[ℓ] + λ V[ℓ] is convex for λ from 0 to 1 / (E[ℓ] − min ℓ)."""
    return 1 / (mean_loss - min_loss) if mean_loss > min_loss else math.inf


def cutoff(lambda_1: float, lambda_2: float, mean_loss: float) -> float:
    """Lemma 6: with λ₁ > 0 > λ₂, a loss of E[ℓ] − λ₁/λ₂ or more has no weight."""
    if not lambda_1 > 0 > lambda_2:
        raise ValueError(f"λ is ({lambda_1:g}, {lambda_2:g}); a cut-off needs λ₁ > 0 > λ₂")
    return mean_loss - lambda_1 / lambda_2


def cutoff_slope(lambda_1: float, distance: float) -> float:
    """Lemma 6, inverted: the λ₂ that puts the cut-off `distance` above the mean loss."""
    return -lambda_1 / distance


def moment_penalties(lambdas: Sequence[float], mean_loss: float) -> list[float]:
    """Theorem 3: the factors of the mean and of the central moments 2 to m in E[wℓ].

    They are λ₁, then λ̃_i = λ_i + λ_(i+1) E[ℓ], provided that no weight is clipped.
    """
    first, *higher = lambdas
    following = [*higher[1:], 0.0]
    return [
        first,
        *(
            current + successor * mean_loss
            for current, successor in zip(higher, following, strict=False)
        ),
    ]
