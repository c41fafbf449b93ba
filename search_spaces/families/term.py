"""Tilted empirical risk. Only a negative tilt suppresses outliers."""

from search_spaces.space import Axis, Space, Task


def space(task: Task) -> Space:
    axis = Axis("t", (-4, -2, -1, -0.5, -0.2, -0.1), (-50, 0), "asinh")
    return Space((axis,), {"t": -0.5})
