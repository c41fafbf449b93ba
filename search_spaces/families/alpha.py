"""α-loss: the slides' grid, and their choice under symmetric noise."""

from search_spaces.space import Axis, Space, Task


def space(task: Task) -> Space:
    axis = Axis("alpha", (0.8, 0.9, 1, 1.2, 1.5, 2, 3, 4, 6), (0.5, 1000), "inverse")
    standard, augmix = (2.0, 1.3) if task.many_classes else (3.0, 2.0)
    starts = ({"alpha": 2.0}, {"alpha": standard}) if task.is_standard else ()
    return Space((axis,), {"alpha": augmix if task.augmix else standard}, starts=starts)
