"""The planner: a pure function from the scores so far to the trials of every stage."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from search_spaces import Axis, Space
from tuner.search import grid
from tuner.search.adaptive import AdaptiveSearch
from tuner.search.statistics import rank_finalists
from tuner.search.surface import (
    Surface,
    find_peaks,
    get_default_point,
    get_score,
    get_searched_axes,
    project_params,
    rank_points,
    resolve_score_std,
    select_farthest_points,
)
from tuner.spec.schema import Search
from tuner.trial import BASELINE_FAMILY, Params, Point, Scores, Stage, TrialKey


@dataclass(frozen=True)
class FamilyPlan:
    """The trials that are planned for one family."""

    stage: Stage
    """The stage of the family's latest round."""
    trials: Mapping[TrialKey, Stage]
    """Every trial planned so far, finished or not, in the order of planning."""
    peaks: tuple[Point, ...]
    finalists: tuple[Point, ...]
    """The points that have confirm trials."""
    selected: Point | None = None
    """The family's best point, once an adaptive search has finished."""


@dataclass(frozen=True)
class Plan:
    """The plans of all families. The study is finished when every trial has a score."""

    families: Mapping[str, FamilyPlan]
    winner: str | None = None
    """The winning family, once an adaptive search has finished."""

    def get_pending_trials(self, scores: Scores) -> list[TrialKey]:
        """Return the planned trials that have no entry in `scores`."""
        return [key for plan in self.families.values() for key in plan.trials if key not in scores]


_MAX_CONTENDERS = 3

Finalist = tuple[str, Point]


def select_finalists(
    space: Space, surface: Surface, score_std: float, count: int
) -> tuple[Point, ...]:
    """Return the peaks within noise of the best, padded to `count` points, and the default."""
    ranked = rank_points(surface)
    peaks = find_peaks(surface, score_std)
    threshold = get_score(surface, ranked[0]) - 3 * score_std if ranked else 0
    finalists = [peak for peak in peaks if get_score(surface, peak) >= threshold]
    finalists += [point for point in ranked if point not in finalists][
        : max(count - len(finalists), 0)
    ]
    if space.default is not None or not get_searched_axes(space) or not finalists:
        finalists.append(get_default_point(space))
    if space.untuned is not None:
        finalists.append(tuple(space.untuned.items()))
    return tuple(dict.fromkeys(finalists))


def plan_extra_seeds(
    candidates: list[Finalist], search: Search, scores: Scores, score_std: float
) -> Iterator[list[TrialKey]]:
    """Yield rounds of extra seeds for the finalists that score within noise of the best one.

    The baseline runs the same seeds, so that the winner's gain is paired on every seed.
    """
    baseline = [candidate for candidate in candidates if candidate[0] == BASELINE_FAMILY]
    seed_count, max_seed_count = search.confirm_seeds, search.confirm_seeds + search.extra_seeds
    while seed_count < max_seed_count:
        seeds = range(1, seed_count + 1)
        means = rank_finalists(
            {key: {seed: scores[TrialKey(*key, seed)] for seed in seeds} for key in candidates}
        )
        threshold = max(means.values(), default=0) - 2 * score_std / seed_count**0.5
        candidates = [key for key, mean in means.items() if mean >= threshold][:_MAX_CONTENDERS]
        if len(candidates) < 2:
            return
        seeds = range(seed_count + 1, min(seed_count + search.confirm_seeds, max_seed_count) + 1)
        trials = [
            TrialKey(*key, seed) for seed in seeds for key in sorted({*candidates, *baseline})
        ]
        yield trials
        if not all(trial in scores for trial in trials):
            return
        seed_count = seeds[-1]


def plan_trials(
    spaces: Mapping[str, Space],
    search: Search,
    scores: Scores,
    score_std: float | None,
    time_limit_reached: bool = False,
    initial_points: Mapping[str, Sequence[Params]] | None = None,
) -> Plan:
    """Return every trial that follows from `scores`, regardless of their order of completion.

    Args:
        spaces: The search space of each family.
        search: The study's search settings.
        scores: The validation scores of the finished trials. Higher is better.
        score_std: The standard deviation of the difference between two equally good scores, in
            percentage points. None estimates it from the trials, for scores in any unit.
        time_limit_reached: Whether to stop searching and confirm the best points that have a score.
        initial_points: An earlier revision's best parameters by family, best first. They replace
            the family's broad stage, and it has no narrow stage.
    """
    points = {
        name: [project_params(spaces[name], spaces[name].recipe | params) for params in settings]
        for name, settings in (initial_points or {}).items()
        if name in spaces and settings
    }
    plan = _plan_adaptive if search.strategy == "adaptive" else _plan_grid
    return plan(spaces, search, scores, score_std, time_limit_reached, points)


def _plan_adaptive(
    spaces: Mapping[str, Space],
    search: Search,
    scores: Scores,
    score_std: float | None,
    time_limit_reached: bool,
    initial_points: Mapping[str, Sequence[Point]],
) -> Plan:
    """Replay the adaptive rounds, which span all families, up to the first incomplete one."""
    strategy = AdaptiveSearch(spaces, search, score_std, initial_points)
    trials: dict[TrialKey, Stage] = {}
    stage: Stage = "broad"
    is_complete = True
    confirm_rounds = strategy.generate_confirm_rounds(allow_extra_seeds=not time_limit_reached)
    for rounds in (strategy.generate_search_rounds(), confirm_rounds):
        for stage, batch in rounds if is_complete else ():
            scored = {trial: scores[trial] for trial in batch if trial in scores}
            is_cut = time_limit_reached and stage != "confirm"
            trials |= dict.fromkeys(scored if is_cut else batch, stage)
            strategy.scores |= scored
            if len(scored) < len(batch):
                is_complete = is_cut
                break
    selected = dict(strategy.select_settings()) if is_complete else {}
    families = {}
    for name in spaces:
        stages = {trial: trials[trial] for trial in trials if trial.family == name}
        surface = {t.point: scores[t] for t in stages if stages[t] != "confirm" and t in scores}
        finalists = dict.fromkeys(trial.point for trial in stages if stages[trial] == "confirm")
        peaks = find_peaks(surface, strategy.score_std)
        families[name] = FamilyPlan(stage, stages, (*peaks,), (*finalists,), selected.get(name))
    return Plan(families, next(iter(selected), None))


def _plan_grid(
    spaces: Mapping[str, Space],
    search: Search,
    scores: Scores,
    score_std: float | None,
    time_limit_reached: bool,
    initial_points: Mapping[str, Sequence[Point]],
) -> Plan:
    """Plan each family from its own complete rounds. Only the extra seeds wait for all families."""
    if score_std is None:
        broad_plan = _plan_grid(spaces, search, {}, 1.0, False, initial_points)
        broad_trials = [trial for trial in broad_plan.get_pending_trials({}) if not trial.seed]
        if not time_limit_reached and not all(trial in scores for trial in broad_trials):
            return broad_plan
        broad_scores = [score for t in broad_trials if (score := scores.get(t)) is not None]
        score_std, _ = resolve_score_std(None, broad_scores)
    budgets = _allocate_trials(spaces, search)
    families = {}
    for name, space in spaces.items():
        points, budget = initial_points.get(name, ()), budgets.get(name)
        families[name] = _plan_family(
            name, space, search, scores, score_std, points, budget, time_limit_reached
        )
    if time_limit_reached or Plan(families).get_pending_trials(scores):
        return Plan(families)
    candidates = [(name, point) for name, plan in families.items() for point in plan.finalists]
    for trials in plan_extra_seeds(candidates, search, scores, score_std):
        for trial in trials:
            family = families[trial.family]
            families[trial.family] = replace(family, trials={**family.trials, trial: "confirm"})
    return Plan(families)


def _allocate_trials(spaces: Mapping[str, Space], search: Search) -> dict[str, int]:
    """Divide `max_trials` between the families, in proportion to the sizes of their searches.

    Unused trials are not reallocated, because the result would depend on timing.
    """
    if search.max_trials is None:
        return {}
    sizes = {name: grid.estimate_size(s) for name, s in spaces.items() if get_searched_axes(s)}
    unallocated = search.max_trials - len(spaces if search.score != "noisy" else sizes)
    total = sum(sizes.values())
    budgets = {name: 1 + unallocated * size // total for name, size in sizes.items()}
    remainder = unallocated + len(sizes) - sum(budgets.values())
    for name in heapq.nlargest(
        remainder, sorted(sizes), key=lambda name: unallocated * sizes[name] % total
    ):
        budgets[name] += 1
    return budgets


def _plan_family(
    name: str,
    space: Space,
    search: Search,
    scores: Scores,
    score_std: float,
    initial_points: Sequence[Point],
    budget: int | None,
    time_limit_reached: bool,
) -> FamilyPlan:
    """Replay the strategy's rounds up to the first incomplete one, or to the confirm stage."""
    surface: dict[Point, float | None] = {}
    trials: dict[TrialKey, Stage] = {}
    rounds: Iterable[Sequence[Point]]
    if initial_points:
        rounds = [initial_points]
    elif get_searched_axes(space):
        rounds = grid.generate_rounds(space, surface, score_std)
    else:
        # A single setting runs on seed 0 only to help estimate the noise matrix.
        rounds = [[get_default_point(space)]] if search.score != "noisy" else []

    for proposed in rounds:
        stage: Stage = "narrow" if trials else "broad"
        new_points = [point for point in dict.fromkeys(proposed) if point not in surface]
        points = (
            new_points
            if budget is None
            else select_farthest_points(new_points, budget - len(trials))
        )
        batch = [TrialKey(name, point, 0) for point in points]
        scored = [trial for trial in batch if trial in scores]
        if len(scored) < len(batch) and not time_limit_reached:
            trials |= dict.fromkeys(batch, stage)
            return FamilyPlan(stage, trials, tuple(find_peaks(surface, score_std)), ())
        trials |= dict.fromkeys(scored, stage)
        surface |= {trial.point: scores[trial] for trial in scored}
        if len(scored) < len(new_points):
            break

    finalists = select_finalists(space, surface, score_std, grid.FINALIST_COUNT)
    for confirm_seed in range(1, search.confirm_seeds + 1):
        trials |= {TrialKey(name, point, confirm_seed): "confirm" for point in finalists}
    return FamilyPlan("confirm", trials, tuple(find_peaks(surface, score_std)), finalists)


def estimate_trial_count(
    spaces: Mapping[str, Space], search: Search, score_std: float | None
) -> int:
    """Return the number of trials if each family has one clear peak in the middle of its grid."""

    def simulate_score(trial: TrialKey) -> float:
        drop = 0.0
        # The untuned baseline may lie outside the space.
        point = project_params(spaces[trial.family], dict(trial.point))
        for axis, (_, value) in zip(spaces[trial.family].axes, point, strict=True):
            if isinstance(axis, Axis) and axis.span:
                offset = axis.position(value) - axis.position(axis.grid[0])
                drop += (offset / axis.span - 0.5) ** 2
        return 80 - 40 * drop

    scores: dict[TrialKey, float | None] = {}
    while pending := plan_trials(spaces, search, scores, score_std).get_pending_trials(scores):
        scores |= {trial: simulate_score(trial) for trial in pending}
    return len(scores)
