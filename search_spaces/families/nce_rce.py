"""NCE+RCE in (k, c): the slides' four grids, and their choice under symmetric noise."""

from search_spaces.space import Axis, Space, Task


def space(task: Task) -> Space:
    k: tuple[float, ...]
    c: tuple[float, ...]
    if task.many_classes:
        k = (20, 40, 60, 80, 100, 120)
        c = (0.8, 0.9, 0.99, 0.999, 0.9999, *((0.5, 0.7) if task.augmix else ()))
        default = {"k": 50.0 if task.augmix else 80.0, "c": 0.99}
    else:
        k = (0.5, 1, 2, 5, 10)
        c = (0.8, 0.9, 0.99, 0.999, *((0.6, 0.7) if task.augmix else ()))
        default = {"k": 1.0, "c": 0.8} if task.augmix else {"k": 0.6, "c": 0.99}
    axes = (Axis("k", k, (0.05, 1000), "log"), Axis("c", c, (0.01, 0.99999), "logit"))
    # The published default suits one network and learning rate, and underfits most others.
    starts = ({"k": 10.0, "c": 0.9}, {"k": 60.0, "c": 0.99}, {"k": 2.0, "c": 0.9}, default)
    return Space(axes, default, starts=starts if task.is_standard else ())
