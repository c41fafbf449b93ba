"""Symmetric cross-entropy, around the paper's two settings."""

from search_spaces.space import Axis, Space, Task


def space(task: Task) -> Space:
    alpha = Axis("alpha", (0.01, 0.1, 1, 6), (0.001, 100), "log")
    beta = Axis("beta", (0.03, 0.1, 0.3, 1), (0.001, 100), "log")
    default = {"alpha": 6.0, "beta": 0.1} if task.many_classes else {"alpha": 0.1, "beta": 1.0}
    return Space((alpha, beta), default)
