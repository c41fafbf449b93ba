"""Taylor cross-entropy, with the paper's order."""

from search_spaces.space import Axis, Space, Task


def space(task: Task) -> Space:
    axis = Axis("t", (1, 2, 3, 4, 6, 10), (1, 64), "log", integer=True)
    return Space((axis,), {"t": 6 if task.many_classes else 2})
