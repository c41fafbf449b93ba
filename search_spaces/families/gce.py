"""Generalized cross-entropy: α-loss with q = 1 − 1/α, and the paper's q."""

from search_spaces.space import Axis, Space, Task


def space(task: Task) -> Space:
    return Space((Axis("q", (0.1, 0.3, 0.5, 0.7, 0.9), (0, 1)),), {"q": 0.7})
