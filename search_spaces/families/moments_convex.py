"""Convex moments, with λ₁ = 1. The tangent exists only for λ₂ < 0."""

from search_spaces.space import Axis, Space, Task


def space(task: Task) -> Space:
    axis = Axis("lambda_2", (-2, -1, -0.5, -0.35, -0.2, -0.1), (-10, -0.01), "asinh")
    return Space((axis,), {"lambda_2": -0.5})
