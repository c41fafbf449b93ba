"""Cross-entropy, the baseline: nothing to tune."""

from search_spaces.space import Space, Task


def space(task: Task) -> Space:
    return Space(default={})
