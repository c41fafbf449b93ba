"""Studies on synthetic score surfaces, with no training."""

import random

from search_spaces import Axis, Space, Task, space_of
from tuner.search.planner import plan_trials
from tuner.search.surface import estimate_score_std
from tuner.spec.schema import Search

CE = Space(default={})
LINE = Space((Axis("x", tuple(range(11)), (-100, 100)),))
PLANE = Space((Axis("x", tuple(range(7)), (-50, 50)), Axis("y", tuple(range(7)), (-50, 50))))
QUICKSTART = {name: space_of(name, Task()) for name in ("ce", "alpha", "nce_rce", "moments")}


def sample_noise(trial, noise_std, noise_seed=0):
    return random.Random(f"{trial}{noise_seed}").gauss(0, noise_std)


def compute_peaked_score(trial):
    """Return a noisy unimodal score for any of the quickstart's families."""
    axes = QUICKSTART[trial.family].axes
    values = dict(trial.point)
    distance = sum(abs(axis.position(values[axis.name]) + 0.4) for axis in axes)
    return 55 - 3 * distance + sample_noise(trial, 1)


def get_pending_trials(planned, scores):
    return [t for family in planned.families.values() for t in family.trials if t not in scores]


def run_study(spaces, train, validation_size=5000, order=None, initial_points=None, **search):
    """Return the final plan and scores. With `order`, random trials finish between plans."""
    scores, search = {}, Search(**{"strategy": "grid"} | search)
    score_std = validation_size and estimate_score_std(validation_size)
    while True:
        plan = plan_trials(spaces, search, scores, score_std, initial_points=initial_points)
        if not (pending := plan.get_pending_trials(scores)):
            return plan, scores
        if order:
            pending = order.sample(pending, order.randint(1, min(len(pending), 9)))
        scores |= {trial: train(trial) for trial in pending}


def run_family(space, surface, noise_std=0.0, noise_seed=0, **options):
    """The final plan of one family whose score is `surface(**point)`."""

    def score(trial):
        value = 0 if trial.family == "ce" else surface(**dict(trial.point))
        return None if value is None else value + sample_noise(trial, noise_std, noise_seed)

    return run_study({"ce": CE, "loss": space}, score, **options)[0].families["loss"]


def get_stage_trials(family, stage):
    return [trial for trial, trial_stage in family.trials.items() if trial_stage == stage]
