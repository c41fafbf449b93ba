"""NCE+AGCE: its two weights, with the authors' shape (a, q) held fixed."""

from search_spaces.space import Axis, Space, Task


def space(task: Task) -> Space:
    many = task.many_classes
    a, q = (1.8, 3.0) if many else (6.0, 1.5)
    axes = (
        Axis("alpha", (3, 10, 30) if many else (0.3, 1, 3), (0.01, 1000), "log"),
        Axis("beta", (0.03, 0.1, 0.3, 1) if many else (0.4, 1.3, 4, 12), (0.001, 100), "log"),
        Axis("a", (a,), (0.01, 20), "log"),
        Axis("q", (q,), (0.1, 5), "log"),
    )
    alpha, beta = (10.0, 0.1) if many else (1.0, 4.0)
    return Space(axes, {"alpha": alpha, "beta": beta, "a": a, "q": q})
