"""The joint asymmetric loss on cross-entropy, around the authors' settings."""

from search_spaces.space import Axis, Space, Task


def space(task: Task) -> Space:
    axes = (
        Axis("alpha", (1, 5, 20), (0.01, 1000), "log"),
        Axis("beta", (1,), (0.001, 100), "log"),
        Axis("a", (3, 10, 20, 30, 60), (1, 1000), "log"),
    )
    alpha, a = (5.0, 20.0) if task.many_classes else (1.0, 30.0)
    return Space(axes, {"alpha": alpha, "beta": 1.0, "a": a})
