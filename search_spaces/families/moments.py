"""Moments: λ₂ to λ_m in ascending order. λ₁ is 1, since it only rescales the step."""

import math

from search_spaces.moment_theory import cutoff_slope, largest_convex_lambda
from search_spaces.space import Axis, Space, Task

TERMS = 3
# How far above the batch's mean loss the weights reach zero. The paper's λ₂ = −0.5 is 2.
_CUTOFFS = (0.5, 1, 2, 4, 10)


def space(task: Task) -> Space:
    # Training starts at a mean loss of ln K, where the convex range of λ₂ is narrowest.
    highest = math.floor(100 * largest_convex_lambda(math.log(task.classes), 0.0)) / 100
    grid = (*(cutoff_slope(1.0, distance) for distance in _CUTOFFS), 0.0)
    axes = [Axis("lambda_2", grid, (-10, highest), "asinh")]
    for order in range(3, (task.terms or TERMS) + 1):
        # The paper's Table 2 has λ₃ of −0.5 and −0.1, and λ₄ of −0.1 and −0.05.
        shrink = 5 ** (order - 3)
        grid = tuple(value / shrink for value in (-0.5, -0.1, 0, 0.1))
        axes.append(Axis(f"lambda_{order}", grid, (-5, 5), "asinh"))
    default = {axis.name: 0.0 for axis in axes} | {"lambda_2": -0.5}
    starts = (default, default | {"lambda_2": -0.25}, {"lambda_2": -0.7, "lambda_3": 0.1})
    has_starts = task.is_standard and len(axes) == 2
    return Space(tuple(axes), default, ascending=True, starts=starts if has_starts else ())
