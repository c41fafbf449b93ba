"""Replay the strategies and their rivals on the recordings of `benchmarks.replay.record`."""

import argparse
import itertools
from collections.abc import Iterator

import numpy as np
from optuna import samplers
from scipy import stats

from benchmarks.replay import methods
from benchmarks.replay.recording import CONFIRM_SEED_COUNT, Recording
from benchmarks.replay.tasks import TASKS, Task
from tuner.search.surface import estimate_score_std
from tuner.spec.schema import Search

REPLAY_COUNT = 5
# GPSampler is slow, so it runs in the first replays only, and is compared on those.
GP_REPLAY_COUNT = 1
UNTUNED_SETTINGS = {
    # Of all recorded settings, this had the least regret on the development tasks.
    "Untuned `moments`, λ₂ = −0.5, λ₃ = 0.1": ("moments", {"lambda_2": -0.5, "lambda_3": 0.1}),
    "Untuned `moments`, as published": ("moments", {"lambda_2": -0.5, "lambda_3": 0}),
    "Untuned `alpha`, as published": ("alpha", {"alpha": 3}),
    "Untuned `ce`": ("ce", {}),
}
SEARCHES = {
    "`adaptive`": ("adaptive", "posterior"),
    "`adaptive`, `score: corrected`": ("adaptive", "corrected"),
    "`grid`, `score: corrected`": ("grid", "corrected"),
}
REFERENCE = "`adaptive`"


def replay_methods(recording: Recording, replay: int) -> Iterator[tuple[str, float, float]]:
    """Yield each method's name, regret and cost in one replay."""
    lattice, score_std = recording.lattice, estimate_score_std(recording.sample_count)
    tables, choices = {}, {}
    for name, (strategy, score) in SEARCHES.items():
        # The last recorded seed measures the regret, so none is left to be an extra seed.
        search = Search(strategy=strategy, confirm_seeds=CONFIRM_SEED_COUNT, extra_seeds=0)
        broad = methods.list_broad_settings(lattice, search)
        tables[name] = recording.create_table(replay, broad, score)
        choices[name] = methods.replay_planner(lattice, tables[name].scores, search, score_std)

    # Rivals get the noise matrix of the full grid at no cost.
    table, budget = tables["`grid`, `score: corrected`"], choices[REFERENCE][1]
    rival_samplers = {"Random search": samplers.RandomSampler, "TPE": samplers.TPESampler}
    if replay < GP_REPLAY_COUNT:
        rival_samplers["GPSampler"] = samplers.GPSampler
    proposals = {"The sources' grids": methods.list_source_settings(lattice)}
    for name, sampler in rival_samplers.items():
        settings = methods.sample_settings(lattice, table.scores[:, 0], sampler(seed=replay))
        proposals[name] = list(itertools.islice(settings, 2 * budget - 4 * CONFIRM_SEED_COUNT))
    for name, settings in proposals.items():
        choices[name] = methods.select_rival_setting(settings, table.scores, budget, 1)
        choices[f"{name}, 2×"] = methods.select_rival_setting(settings, table.scores, 2 * budget, 3)
    for name, (family, params) in UNTUNED_SETTINGS.items():
        choices[name] = lattice.find_nearest(family, tuple(params.items())), 1
    choices["Oracle"] = table.accuracies[:, : 1 + CONFIRM_SEED_COUNT].mean(axis=1).argmax(), 0
    for name, (index, cost) in choices.items():
        accuracy = tables.get(name, table).unseen_accuracies[index]
        yield name, table.unseen_accuracies.max() - accuracy, cost


def print_results(tasks: list[Task], results: dict[str, np.ndarray]) -> None:
    """Print a table of `results`: by method, an array (tasks, replays, 2) of regret and cost."""
    groups = np.array([task.group for task in tasks])
    group_names = ["symmetric", "asymmetric", "human", "300 labels"]
    header = ["Method", "Trainings", "Regret", *group_names, f"Minus {REFERENCE}"]
    rows = [header, ["---"] * len(header)]
    for name, values in results.items():
        regrets = values[..., 0]
        # Replays of one task share its training set, so the tasks are the independent units.
        differences = (regrets - results[REFERENCE][:, : regrets.shape[1], 0]).mean(axis=1)
        margin = stats.t.ppf(0.975, len(tasks) - 1) * stats.sem(differences)
        means = [regrets.mean(), *(regrets[groups == group].mean() for group in group_names)]
        cells = [f"{values[..., 1].mean():.1f}", *(f"{mean:.2f}" for mean in means)]
        rows.append([name, *cells, f"{differences.mean():+.2f} ± {margin:.2f}"])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", choices=list(TASKS))
    tasks = TASKS[parser.parse_args().tasks]
    results: dict[str, list[list[tuple[float, float]]]] = {}
    for task_index, task in enumerate(tasks):
        recording = Recording(task)
        for replay in range(REPLAY_COUNT):
            for name, regret, cost in replay_methods(recording, replay):
                results.setdefault(name, [[] for _ in tasks])[task_index].append((regret, cost))
    print_results(tasks, {name: np.array(values) for name, values in results.items()})


if __name__ == "__main__":
    main()
