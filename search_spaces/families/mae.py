"""Mean absolute error: nothing to tune, since its scale only rescales the learning rate."""

from search_spaces.space import Space, Task


def space(task: Task) -> Space:
    return Space(default={})
