"""The planner and its rivals, replayed on recorded scores. Costs are counted in trainings."""

import random
from collections.abc import Iterator, Sequence

import numpy as np
import optuna

from benchmarks.replay.lattice import Lattice
from benchmarks.replay.recording import CONFIRM_SEED_COUNT
from search_spaces import Axis
from tuner.search.planner import plan_trials
from tuner.search.statistics import select_best
from tuner.search.surface import build_lattice, get_default_point, get_searched_axes
from tuner.spec.schema import Search
from tuner.trial import BASELINE_FAMILY, TrialKey


def list_broad_settings(lattice: Lattice, search: Search) -> list[int]:
    trials = plan_trials(lattice.spaces, search, {}, 1.0).get_pending_trials({})
    return [lattice.find_nearest(trial.family, trial.point) for trial in trials]


def replay_planner(
    lattice: Lattice, table: np.ndarray, search: Search, score_std: float
) -> tuple[int, int]:
    """Return the winning setting and the number of trials, for scores (settings, seeds)."""
    scores: dict[TrialKey, float | None] = {}
    while True:
        plan = plan_trials(lattice.spaces, search, scores, score_std)
        if not (pending := plan.get_pending_trials(scores)):
            break
        for trial in pending:
            score = float(table[lattice.find_nearest(trial.family, trial.point), trial.seed])
            scores[trial] = None if np.isnan(score) else score
    if plan.winner:
        return lattice.find_nearest(plan.winner, plan.families[plan.winner].selected), len(scores)
    finalists: dict[tuple, dict[int, float | None]] = {}
    for trial, score in scores.items():
        if trial.seed:
            finalists.setdefault((trial.family, trial.point), {})[trial.seed] = score
    return lattice.find_nearest(*select_best(finalists)), len(scores)


def list_source_settings(lattice: Lattice) -> list[int]:
    """Return the sources' grids of α, (k, c) and λ₂, interleaved and in a fixed random order."""
    settings = []
    for family in _list_families(lattice):
        space = lattice.spaces[family]
        axes = get_searched_axes(space)[: 1 if space.ascending else None]
        points = build_lattice(get_default_point(space), {axis.name: axis.grid for axis in axes})
        settings += [lattice.find_nearest(family, point) for point in points]
    return random.Random(0).sample(settings, len(settings))


def sample_settings(
    lattice: Lattice, scores: np.ndarray, sampler: optuna.samplers.BaseSampler
) -> Iterator[int]:
    """Yield the settings that `sampler` proposes in one study over all families."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    families = _list_families(lattice)

    def suggest_value(trial: optuna.Trial, family: str, axis: Axis) -> float:
        positions = [axis.position(value) for value in lattice.values[family][axis.name]]
        return axis.value(trial.suggest_float(axis.name, min(positions), max(positions)))

    while True:
        trial = study.ask()
        family = trial.suggest_categorical("family", families)
        # GPSampler models only the parameters that every trial has.
        suggested = families if isinstance(sampler, optuna.samplers.GPSampler) else [family]
        points = {
            name: tuple((a.name, suggest_value(trial, name, a)) for a in lattice.spaces[name].axes)
            for name in suggested
        }
        index = lattice.find_nearest(family, points[family])
        study.tell(trial, float(np.nan_to_num(scores[index], nan=np.nanmin(scores))))
        yield index


def select_rival_setting(
    settings: Sequence[int], table: np.ndarray, budget: int, finalist_count: int
) -> tuple[int, int]:
    """Return a rival's choice and its cost, within `budget` trainings.

    As in a study, the finalists and cross-entropy are trained on the confirm seeds.
    """
    confirm_cost = (finalist_count + 1) * CONFIRM_SEED_COUNT
    searched, scores = settings[: budget - confirm_cost], np.nan_to_num(table, nan=-np.inf)
    finalists = sorted(dict.fromkeys(searched), key=lambda i: -scores[i, 0])[:finalist_count]
    best = max(finalists, key=lambda index: scores[index, : 1 + CONFIRM_SEED_COUNT].mean())
    return best, len(searched) + confirm_cost


def _list_families(lattice: Lattice) -> list[str]:
    return [name for name in lattice.spaces if name != BASELINE_FAMILY]
