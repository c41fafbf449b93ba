"""Operations on the points of a search space and their scores: ranking, neighbors and peaks."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from search_spaces import Axis, Choice, Space
from tuner.trial import Point

Surface = Mapping[Point, float | None]
"""A family's scores in the broad and narrow stages. None means that the trial diverged."""

MAX_PEAKS = 3
# The fraction of samples on which exactly one of two equally good models is correct.
_DISAGREEMENT_RATE = 0.1
# The standard deviation between training runs, in percentage points.
_TRAINING_STD = 0.2
_MAX_NEIGHBORS = 32


def estimate_score_std(validation_size: int) -> float:
    """Return the standard deviation of the difference between two equally good accuracies.

    The result is in percentage points, for `validation_size` samples.
    """
    return math.hypot(100 * math.sqrt(_DISAGREEMENT_RATE / validation_size), _TRAINING_STD)


def resolve_score_std(score_std: float | None, scores: Sequence[float]) -> tuple[float, float]:
    """Return `score_std`, and the size of one percentage point in the unit of the scores.

    If `score_std` is None, the unit is unknown. It is then a fifth of the distance from the best
    score to the median, and counts as half a point.
    """
    if score_std is not None:
        return score_std, 1.0
    gaps = max(scores, default=0) - np.array([*scores] or [0])
    estimate = float(np.median(gaps) or gaps.max() or 1) / 5
    return estimate, 2 * estimate


def get_score(surface: Surface, point: Point) -> float:
    """Return the score of `point`, or −inf if it diverged."""
    score = surface[point]
    return -math.inf if score is None else score


def rank_points(surface: Surface) -> list[Point]:
    """Return the points that did not diverge, best first. Ties are ordered by parameter values."""
    finite = [point for point, score in surface.items() if score is not None]
    return sorted(finite, key=lambda point: (-get_score(surface, point), point))


def is_flat(surface: Surface, score_std: float) -> bool:
    """Return whether noise explains both the range of the scores and their spatial pattern."""
    finite = {point: score for point, score in sorted(surface.items()) if score is not None}
    if len(finite) < 2:
        return not finite
    score_range = max(finite.values()) - min(finite.values())
    if score_range > 2 * score_std * math.sqrt(math.log(len(finite))):
        return False
    return score_range <= score_std or not _is_smooth(finite)


def _is_smooth(scores: Mapping[Point, float]) -> bool:
    """Return whether neighbors have significantly similar scores, by Geary's ratio."""
    graph = build_neighbor_graph(tuple(scores))
    differences = [scores[a] - scores[b] for a in scores for b in sorted(graph[a]) if a < b]
    ratio = np.mean(np.square(differences)) / (2 * np.var(list(scores.values()), ddof=1))
    # Pure noise passes this about once in 200 grids.
    return bool(ratio < math.exp(-3.5 / math.sqrt(len(differences))))


def compute_rank_coordinates(points: Iterable[Point]) -> np.ndarray:
    """Return an array (points, axes) of each value's rank among the values of its axis."""
    rows = [[value for _, value in point] for point in points]
    ranks = [np.unique(column, return_inverse=True)[1] for column in zip(*rows, strict=True)]
    return np.array(ranks, dtype=float).reshape(-1, len(rows)).T if rows else np.zeros((0, 0))


@lru_cache(maxsize=256)
def build_neighbor_graph(points: tuple[Point, ...]) -> dict[Point, set[Point]]:
    """Return the Gabriel graph, which joins pairs of points with no point between them.

    On a regular grid it includes the diagonals.
    """
    coordinates = compute_rank_coordinates(points)
    graph: dict[Point, set[Point]] = {point: set() for point in points}
    for point, origin in zip(points, coordinates, strict=True):
        offsets = coordinates - origin
        lengths = (offsets**2).sum(axis=1)
        nearest = np.argsort(lengths, kind="stable")[1 : _MAX_NEIGHBORS + 1]
        # c lies inside the circle on the diameter from the origin to b if c·c < c·b.
        blocked = (lengths[nearest, None] < offsets[nearest] @ offsets[nearest].T).any(axis=0)
        for other in nearest[~blocked]:
            graph[point].add(points[other])
            graph[points[other]].add(point)
    return graph


def find_peaks(surface: Surface, score_std: float) -> list[Point]:
    """Return the best point, then the local maxima with a prominence above 2 × `score_std`."""
    ranked = rank_points(surface)
    if not ranked:
        return []
    graph = build_neighbor_graph(tuple(sorted(surface)))
    ranks = {point: index for index, point in enumerate(ranked)}
    parents: dict[Point, Point] = {}
    insignificant_peaks = set()

    def find_root(point: Point) -> Point:
        while parents[point] != point:
            point = parents[point]
        return point

    # Compute prominence with union-find, visiting points in descending order of score. A point
    # that joins two components is the saddle of the lower one's peak.
    for point in ranked:
        roots = {find_root(other) for other in graph[point] if other in parents} | {point}
        highest = min(roots, key=ranks.__getitem__)
        for root in roots:
            parents[root] = highest
            prominence = get_score(surface, root) - get_score(surface, point)
            if root != highest and prominence <= 2 * score_std:
                insignificant_peaks.add(root)
    return [point for point in ranked if point not in insignificant_peaks][:MAX_PEAKS]


Rounds = Iterator[list[Point]]
"""A strategy's rounds. The caller adds each round's scores to the surface before the next one."""


def get_searched_axes(space: Space) -> list[Axis | Choice]:
    """Return the axes that have more than one grid value."""
    return [axis for axis in space.axes if len(axis.grid) > 1]


def get_default_point(space: Space) -> Point:
    """Return the published default at the starting recipe, or else the middle of the grid."""
    return project_params(space, space.recipe | (space.default or {}))


def project_params(space: Space, params: Mapping[str, Any]) -> Point:
    """Return the point of `space` that is nearest to `params`. Missing values take the middle."""

    def get_value(axis: Axis | Choice) -> Any:
        value = params.get(axis.name)
        if isinstance(axis, Choice):
            return value if value in axis.grid else axis.grid[0]
        if len(axis.grid) == 1 or value is None:
            return axis.grid[len(axis.grid) // 2]
        low, high = axis.bounds
        return type(low)(min(max(value, low), high))

    return tuple((axis.name, get_value(axis)) for axis in space.axes)


def replace_params(point: Point, values: Mapping[str, Any]) -> Point:
    """Return `point` with the parameters in `values` replaced."""
    return tuple((name, values.get(name, value)) for name, value in point)


def build_lattice(base_point: Point, values: dict[str, Sequence[float]]) -> list[Point]:
    """Return every combination of `values`, with the other axes as in `base_point`."""
    combinations = itertools.product(*values.values())
    return [replace_params(base_point, dict(zip(values, row, strict=True))) for row in combinations]


def select_farthest_points(points: Sequence[Point], count: int) -> list[Point]:
    """Select `count` of `points` by farthest-point sampling, starting from the most central."""
    if count >= len(points):
        return list(points)
    coordinates = compute_rank_coordinates(points)
    coordinates /= np.maximum(coordinates.max(axis=0), 1)
    selected = [int(((coordinates - coordinates.mean(axis=0)) ** 2).sum(axis=1).round(9).argmin())]
    distances = np.full(len(points), np.inf)
    while len(selected) < count:
        distances = np.minimum(
            distances, ((coordinates - coordinates[selected[-1]]) ** 2).sum(axis=1).round(9)
        )
        selected.append(int(distances.argmax()))
    return [points[index] for index in sorted(selected[:count])]
