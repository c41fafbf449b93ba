"""The grid strategy: a family's grid, then a pattern search around each of its peaks."""

import itertools
import math
import statistics
from collections.abc import Generator, Sequence

from search_spaces import Axis, Choice, Space
from tuner.search.surface import (
    Rounds,
    Surface,
    build_lattice,
    find_peaks,
    get_default_point,
    get_score,
    get_searched_axes,
    is_flat,
    rank_points,
)
from tuner.trial import Point

FINALIST_COUNT = 2
_MAX_ROUNDS = 6
_MAX_HALVINGS = 3
_MAX_SWEEPS = 3


def estimate_size(space: Space) -> int:
    """Return the approximate number of trials, for dividing `max_trials` between families."""
    loss_lengths, recipe_lengths = ([len(axis.grid) for axis in g] for g in _split_axes(space))
    return (sum if space.ascending else math.prod)(loss_lengths) + sum(recipe_lengths)


def generate_rounds(space: Space, surface: Surface, score_std: float) -> Rounds:
    """Yield the rounds of the loss's parameters at the starting recipe, then those of the recipe.

    The recipe's settings are searched one at a time, at the best parameters of the loss.
    """
    loss_axes, recipe_axes = _split_axes(space)
    best = get_default_point(space)
    if loss_axes:
        search = _search_coordinate_wise if space.ascending else _search_axes
        best = (yield from search(loss_axes, best, surface, score_std)) or best
    if recipe_axes:
        yield from _search_coordinate_wise(recipe_axes, best, surface, score_std)


def _split_axes(space: Space) -> tuple[list[Axis | Choice], list[Axis | Choice]]:
    """Return the searched axes of the loss, and those of the recipe."""
    axes = get_searched_axes(space)
    recipe_axes = [axis for axis in axes if axis.name in space.recipe]
    return [axis for axis in axes if axis not in recipe_axes], recipe_axes


def _search_coordinate_wise(
    axes: list[Axis | Choice], best: Point, surface: Surface, score_std: float
) -> Generator[list[Point], None, Point | None]:
    """Search one axis at a time, until no axis improves the score by more than `score_std`."""
    converged_count = 0
    for iteration, axis in enumerate(axes * _MAX_SWEEPS):
        candidate = yield from _search_axes([axis], best, surface, score_std)
        converged_count += 1
        if candidate and (
            iteration == 0
            or best not in surface
            or get_score(surface, candidate) > get_score(surface, best) + score_std
        ):
            best, converged_count = candidate, 1
        if converged_count == len(axes):
            break
    return best


def _search_axes(
    axes: list[Axis | Choice], base_point: Point, surface: Surface, score_std: float
) -> Generator[list[Point], None, Point | None]:
    """Search `axes`, with the others as in `base_point`, and return the best point."""
    evaluated = build_lattice(base_point, {axis.name: axis.grid for axis in axes})
    yield list(evaluated)
    broad = {point: surface[point] for point in evaluated}
    numeric_axes = [axis for axis in axes if isinstance(axis, Axis)]
    if numeric_axes and not is_flat(broad, score_std):
        refinements = [
            _refine_peak(numeric_axes, peak, surface, score_std)
            for peak in find_peaks(broad, score_std)
        ]
        for batches in itertools.zip_longest(*refinements, fillvalue=()):
            yield (points := list(itertools.chain(*batches)))
            evaluated += points
    return next(iter(rank_points({point: surface[point] for point in evaluated})), None)


def _refine_peak(axes: list[Axis], peak: Point, surface: Surface, score_std: float) -> Rounds:
    """Yield the neighbors of the best point so far, until they score within noise of it.

    A step doubles when the best point leaves the explored range. Otherwise all steps halve.
    """
    steps = {axis: _get_initial_steps(axis, dict(peak)[axis.name]) for axis in axes}
    explored = {axis: (axis.grid[0], axis.grid[-1]) for axis in axes}
    halving_count = 0
    for _ in range(_MAX_ROUNDS):
        neighbors = _get_neighbor_points(peak, steps)
        yield neighbors
        peak = max([peak, *neighbors], key=lambda point: get_score(surface, point))
        values = {axis: dict(peak)[axis.name] for axis in axes}
        extended_axes = [
            axis for axis in axes if not explored[axis][0] <= values[axis] <= explored[axis][1]
        ]
        for axis in extended_axes:
            down, up = steps[axis]
            is_above = values[axis] > explored[axis][1]
            steps[axis] = (up / 2, 2 * up) if is_above else (2 * down, down / 2)
            explored[axis] = (
                min(explored[axis][0], values[axis]),
                max(explored[axis][1], values[axis]),
            )
        if extended_axes:
            continue
        halving_count += 1
        median = statistics.median_low(get_score(surface, point) for point in neighbors or [peak])
        if halving_count == _MAX_HALVINGS or get_score(surface, peak) - median <= score_std:
            return
        steps = {axis: (down / 2, up / 2) for axis, (down, up) in steps.items()}


def _get_initial_steps(axis: Axis, value: float) -> tuple[float, float]:
    """Return the steps (down, up): half a grid interval, or a whole one beyond the grid's edge."""
    gaps = [high - low for low, high in itertools.pairwise(map(axis.position, axis.grid))]
    steps = [gaps[0], *(gap / 2 for gap in gaps), gaps[-1]]
    index = axis.grid.index(value)
    return steps[index], steps[index + 1]


def _get_neighbor_points(center: Point, steps: dict[Axis, tuple[float, float]]) -> list[Point]:
    """Return the points that are one step from `center`."""
    values: dict[str, Sequence[float]] = {}
    for axis, (down, up) in steps.items():
        value = dict(center)[axis.name]
        position = axis.position(value)
        values[axis.name] = sorted({axis.value(position - down), value, axis.value(position + up)})
    # Diagonals follow a ridge, but their number triples with each axis.
    groups = [values] if len(values) <= 2 else [{name: values[name]} for name in values]
    return [point for group in groups for point in build_lattice(center, group) if point != center]
