"""The active negative loss on cross-entropy, around the authors' weights."""

from search_spaces.space import Axis, Space, Task


def space(task: Task) -> Space:
    alpha = Axis("alpha", (1, 5, 10, 30), (0.01, 1000), "log")
    beta = Axis("beta", (1, 5, 25, 100), (0.01, 5000), "log")
    default = {"alpha": 10.0, "beta": 1.0} if task.many_classes else {"alpha": 5.0, "beta": 5.0}
    return Space((alpha, beta), default)
