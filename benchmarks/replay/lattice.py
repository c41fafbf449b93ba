"""The recorded settings: the sources' grids, with values between and beyond them."""

import itertools

from search_spaces import Task, space_of
from tuner.trial import Point

_VALUES: dict[str, dict[str, tuple[float, ...]]] = {
    "ce": {},
    "alpha": {"alpha": (0.8, 0.9, 1, 1.2, 1.5, 2, 2.4, 3, 4, 6, 12, 1000)},
    "nce_rce": {"k": (0.5, 1, 2, 5, 10, 20, 60), "c": (0.2, 0.55, 0.8, 0.9, 0.99, 0.999)},
    "moments": {
        "lambda_2": (-4, -2, -1, -0.7, -0.5, -0.25, -0.1, 0),
        "lambda_3": (-0.5, -0.1, 0, 0.1),
    },
}
_MANY_CLASS_VALUES = {
    "nce_rce": {"k": (10, 20, 40, 60, 80, 120, 300), "c": (0.55, 0.8, 0.9, 0.99, 0.999, 0.9999)}
}


class Lattice:
    """The default families' search spaces and recorded settings, for `class_count` classes."""

    def __init__(self, class_count: int) -> None:
        task = Task(class_count)
        self.values = _VALUES | (_MANY_CLASS_VALUES if task.many_classes else {})
        self.spaces = {name: space_of(name, task) for name in self.values}
        self.settings: list[tuple[str, Point]] = [
            (family, tuple(zip(axes, values, strict=True)))
            for family, axes in self.values.items()
            for values in itertools.product(*axes.values())
        ]

    def find_nearest(self, family: str, point: Point) -> int:
        """Return the index of the nearest recorded setting, on each axis's scale."""
        nearest = []
        for axis, (name, value) in zip(self.spaces[family].axes, point, strict=True):
            recorded = self.values[family][name]
            distances = {abs(axis.position(v) - axis.position(value)): v for v in recorded}
            nearest.append((name, distances[min(distances)]))
        return self.settings.index((family, tuple(nearest)))
