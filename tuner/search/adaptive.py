"""The adaptive strategy: defaults first, rounds proposed by a Gaussian process, then a race."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from search_spaces import Axis, Choice, Space
from tuner.search.surface import (
    get_default_point,
    get_searched_axes,
    replace_params,
    resolve_score_std,
)
from tuner.search.surrogate import VALIDATION_ERROR_FRACTION, Setting, Surrogate
from tuner.spec.schema import Search
from tuner.trial import BASELINE_FAMILY, Point, Stage, TrialKey

Round = tuple[Stage, list[TrialKey]]

_MAX_DESIGN_CANDIDATES = 200
_ROUND_SIZE = 3
# The distances of the narrow stage's candidates from a family's best point, in grid ranges.
_STEPS = (-0.5, -0.25, -0.12, 0.12, 0.25, 0.5)
# The number of posterior standard deviations in the upper confidence bound.
_EXPLORATION = 1.0
# The expected improvement, in points, for which a finalist stays in the race or gets extra seeds.
_MIN_RACE_IMPROVEMENT = 0.05
_MIN_EXTRA_IMPROVEMENT = 0.2


class AdaptiveSearch:
    """Generates the rounds of a study. Each round spans all families.

    The caller adds each round's results to `scores` before it asks for the next round.

    Args:
        spaces: The search space of each family.
        search: The study's search settings.
        score_std: As for `plan_trials`.
        initial_points: The best points of an earlier revision, by family.
    """

    def __init__(
        self,
        spaces: Mapping[str, Space],
        search: Search,
        score_std: float | None,
        initial_points: Mapping[str, Sequence[Point]],
    ) -> None:
        self.scores: dict[TrialKey, float | None] = {}
        self._search, self._initial_points = search, initial_points
        self._broad_points = {
            name: list(initial_points.get(name) or _list_broad_points(space))
            for name, space in spaces.items()
        }
        # The surrogate's prior is highest at each family's first point.
        self._spaces = {
            name: replace(space, default=dict(self._broad_points[name][0]))
            for name, space in spaces.items()
        }
        self._given_score_std, self._unit = score_std, 1.0
        self.score_std = score_std or 1.0

    def generate_search_rounds(self) -> Iterator[Round]:
        """Yield the broad round and the narrow rounds, within `search.max_trials`."""
        yield "broad", self._limit_trials(self._design_broad_round())
        self._resolve_score_std()
        # A family that starts from an earlier revision's best points is not searched again.
        axis_counts = {
            name: len(axes)
            for name, space in self._spaces.items()
            if name not in self._initial_points and (axes := get_searched_axes(space))
        }
        for index in range(max(2, max(axis_counts.values()) // 2) if axis_counts else 0):
            yield "narrow", self._limit_trials(self._propose_round(list(axis_counts), index == 0))

    def generate_confirm_rounds(self, allow_extra_seeds: bool) -> Iterator[Round]:
        """Yield the race: one seed for the plausible winners, and the rest for those that remain.

        The best cross-entropy setting, the untuned one and the best other setting always finish.
        """
        self._resolve_score_std()
        seed_count = self._search.confirm_seeds
        ranked = self._rank_settings()
        baselines = [setting for setting in ranked if setting[0] == BASELINE_FAMILY][:1]
        untuned = [
            (name, tuple(space.untuned.items()))
            for name, space in self._spaces.items()
            if space.untuned is not None
        ]
        others = [setting for setting in ranked if setting[0] != BASELINE_FAMILY]
        is_revision = self._initial_points.keys() >= {name for name, _ in others}
        finalists = self._select_contenders(others, 1 if is_revision else 3, seed_count)
        if len(finalists) > 1 and seed_count > 1:
            yield self._create_confirm_round([*baselines, *untuned, *finalists], 1)
            finalists = self._select_contenders(finalists, 2, seed_count - 1)
        yield self._create_confirm_round([*baselines, *untuned, *finalists], seed_count)
        # A finalist that diverges is replaced by the next best setting.
        while not self._rank_settings(finalists) and (finalists := self._rank_settings(others)[:1]):
            yield self._create_confirm_round(finalists, seed_count)
        max_seed_count = seed_count + self._search.extra_seeds * allow_extra_seeds
        finalists += baselines
        while added_count := min(self._search.confirm_seeds, max_seed_count - seed_count):
            finalists = self._select_contenders(finalists, 2, added_count, _MIN_EXTRA_IMPROVEMENT)
            if len(finalists) < 2:
                return
            seed_count += added_count
            yield self._create_confirm_round([*baselines, *finalists], seed_count)

    def select_settings(self) -> list[Setting]:
        """Return the best setting of each family, the winner first. Confirmed settings go first."""
        seed_counts = Counter((t.family, t.point) for t in self.scores if t.seed)
        ranked = self._rank_settings()
        ranked.sort(key=lambda setting: seed_counts[setting] < self._search.confirm_seeds)
        best: dict[str, Point] = {}
        for family, point in ranked:
            best.setdefault(family, point)
        return list(best.items())

    def _resolve_score_std(self) -> None:
        scores = [score for score in self.scores.values() if score is not None]
        self.score_std, self._unit = resolve_score_std(self._given_score_std, scores)

    def _fit_surrogate(self) -> Surrogate:
        scores = {trial: score and score / self._unit for trial, score in self.scores.items()}
        return Surrogate(self._spaces, scores, self.score_std / self._unit)

    def _limit_trials(self, settings: Sequence[Setting]) -> list[TrialKey]:
        trials = [TrialKey(*setting, 0) for setting in dict.fromkeys(settings)]
        max_trials = self._search.max_trials
        return trials if max_trials is None else trials[: max_trials - len(self.scores)]

    def _design_broad_round(self) -> list[Setting]:
        """Return each family's broad points, in order of priority.

        Each recipe setting is also varied alone, on cross-entropy and on the first other loss.
        """
        anchor = next((name for name in self._spaces if name != BASELINE_FAMILY), None)
        designs = []
        for name, space in self._spaces.items():
            points = self._broad_points[name]
            if name in (BASELINE_FAMILY, anchor) and name not in self._initial_points:
                points = points + _vary_recipe(space, points[0])
            designs.append([(name, point) for point in points])
        # If max_trials is small, a family with a single setting is the first to go without.
        designs.sort(key=lambda design: len(design) == 1)
        return [setting for row in itertools.zip_longest(*designs) for setting in row if setting]

    def _propose_round(self, families: Sequence[str], is_first: bool) -> list[Setting]:
        """Select a round by upper confidence bound, conditioning on each selected setting."""
        ranked = self._rank_settings()
        evaluated = {(trial.family, trial.point) for trial in self.scores}
        candidates = [
            (name, point)
            for name in families
            for point in _list_candidates(self._spaces[name], name, ranked)
            if (name, point) not in evaluated
        ]
        if not candidates:
            return []
        mean, covariance = self._fit_surrogate().predict(candidates)
        selected: list[Setting] = []

        def select_from(names: Sequence[str]) -> None:
            nonlocal covariance
            bounds = mean + _EXPLORATION * np.sqrt(np.maximum(covariance.diagonal(), 0))
            indices = [i for i, s in enumerate(candidates) if s[0] in names and s not in selected]
            if indices:
                index = max(indices, key=lambda i: round(bounds[i], 5))
                selected.append(candidates[index])
                noise_variance = (self.score_std / self._unit) ** 2 / 2
                covariance = _condition_covariance(covariance, index, noise_variance)

        others = [name for name in families if name != BASELINE_FAMILY]
        for name in others if is_first else ():
            select_from([name])
        for _ in range(max(_ROUND_SIZE - len(selected), 1)):
            select_from(others or families)
        if others and BASELINE_FAMILY in families:
            # Cross-entropy tries at least as many new recipes as any other family.
            names = self._spaces[BASELINE_FAMILY].recipe
            recipes = [
                {(f, tuple(item for item in point if item[0] in names)) for f, point in settings}
                for settings in (selected, evaluated)
            ]
            known = {recipe for family, recipe in recipes[1] if family == BASELINE_FAMILY}
            counts = Counter(family for family, recipe in recipes[0] if recipe not in known)
            for _ in range(max(counts.values(), default=1)):
                select_from([BASELINE_FAMILY])
        return selected

    def _rank_settings(self, settings: Sequence[Setting] | None = None) -> list[Setting]:
        """Sort `settings` by posterior mean, without those that diverged on any seed.

        The default is every trained setting, and the default point of a family that has none.
        """
        if settings is None:
            settings = [(trial.family, trial.point) for trial in self.scores]
            trained = {trial.family for trial, score in self.scores.items() if score is not None}
            settings += [
                (name, get_default_point(space))
                for name, space in self._spaces.items()
                if name not in trained
            ]
        diverged = {(t.family, t.point) for t, score in self.scores.items() if score is None}
        eligible = [setting for setting in dict.fromkeys(settings) if setting not in diverged]
        mean, _ = self._fit_surrogate().predict(eligible)
        return [eligible[index] for index in np.argsort(-mean, kind="stable")]

    def _select_contenders(
        self,
        settings: Sequence[Setting],
        max_count: int,
        seed_count: int,
        min_improvement: float = _MIN_RACE_IMPROVEMENT,
    ) -> list[Setting]:
        """Return the best of `settings`, and those that `seed_count` more seeds could put ahead."""
        ranked = self._rank_settings(settings)
        mean, covariance = self._fit_surrogate().predict(ranked)
        fraction = VALIDATION_ERROR_FRACTION + (1 - VALIDATION_ERROR_FRACTION) / seed_count
        noise_variance = fraction * (self.score_std / self._unit) ** 2
        improvements = {}
        for index, setting in enumerate(ranked[1:], start=1):
            variance = covariance[0, 0] + covariance[index, index] - 2 * covariance[0, index]
            # The standard deviation of the change that the seeds would make to the mean difference.
            std = max(variance, 1e-6) / math.sqrt(variance + noise_variance)
            z = (mean[index] - mean[0]) / std
            improvement = round(std * (z * NormalDist().cdf(z) + NormalDist().pdf(z)), 6)
            if improvement > min_improvement:
                improvements[setting] = improvement
        return [*ranked[:1], *sorted(improvements, key=lambda s: -improvements[s])][:max_count]

    def _create_confirm_round(self, settings: Sequence[Setting], seed_count: int) -> Round:
        trials = [TrialKey(*s, seed) for seed in range(1, seed_count + 1) for s in settings]
        return "confirm", list(dict.fromkeys(trials))


def _condition_covariance(covariance: np.ndarray, index: int, noise_variance: float) -> np.ndarray:
    """Return the covariance after a noisy observation of element `index`."""
    column = covariance[index]
    return np.asarray(covariance - np.outer(column, column) / (column[index] + noise_variance))


def _list_broad_points(space: Space) -> list[Point]:
    """Return the starts or, without any, the default and the grid points that tell the most."""
    default, rng = get_default_point(space), random.Random(0)
    if space.starts:
        return [replace_params(default, start) for start in space.starts]
    axes = [axis for axis in get_searched_axes(space) if axis.name not in space.recipe]
    # The grid is sampled, because with many axes it is too large to list.
    samples = [
        replace_params(default, {axis.name: rng.choice(axis.grid) for axis in axes})
        for _ in range(_MAX_DESIGN_CANDIDATES)
    ]
    points = [default, *sorted(set(samples) - {default})]
    surrogate = Surrogate({"": space}, {TrialKey("", default, 0): 0.0}, score_std=0.5)
    _, covariance = surrogate.predict([("", point) for point in points])
    indices = [0]
    for _ in range(min(max(2, len(axes)), len(points) - 1)):
        reductions = (covariance**2).sum(axis=0) / (covariance.diagonal() + 0.1)
        reductions[indices] = -1
        indices.append(int(reductions.round(5).argmax()))
        covariance = _condition_covariance(covariance, indices[-1], 0.1)
    return [points[index] for index in indices]


def _vary_recipe(space: Space, point: Point) -> list[Point]:
    """Return `point` with one recipe setting at a time set to each other value of its grid."""
    return [
        replace_params(point, {axis.name: value})
        for axis in space.axes
        if axis.name in space.recipe
        for value in axis.grid
        if value != dict(point)[axis.name]
    ]


def _list_candidates(space: Space, family: str, ranked: Sequence[Setting]) -> list[Point]:
    """Return points near the family's best, at its recipe and at the best recipe of any family."""
    best = next((point for name, point in ranked if name == family), get_default_point(space))
    leading_recipe = {key: v for _, point in ranked[:1] for key, v in point if key in space.recipe}
    candidates = []
    for center in dict.fromkeys([best, replace_params(best, leading_recipe)]):
        moves: list[list[dict[str, float]]] = []
        for axis in get_searched_axes(space):
            values = list(axis.grid)
            if not isinstance(axis, Choice):
                values += _list_nearby_values(axis, dict(center)[axis.name])
            moves.append([{axis.name: value} for value in values])
        changes = [{}, *itertools.chain(*moves)]
        loss_moves = [move for move in moves if not move[0].keys() & space.recipe.keys()]
        if len(loss_moves) == 2:
            # Diagonal moves follow a ridge.
            changes += [first | second for first, second in itertools.product(*loss_moves)]
        candidates += [replace_params(center, change) for change in changes]
    return list(dict.fromkeys(candidates))


def _list_nearby_values(axis: Axis, value: float) -> list[float]:
    return [axis.value(axis.position(value) + step * axis.span) for step in _STEPS]
