"""Run real studies on the replay tasks, with the default search and that of 0.1.0."""

import argparse
import logging
import tempfile

import numpy as np
from scipy import stats

import tuner
from benchmarks.replay.tasks import TASKS, Task, create_study
from tuner.training.device import configure_device

SEARCHES = {
    "0.1.0's search": {
        "strategy": "grid",
        "tune": [],
        "score": "corrected",
        "cross_validate": False,
    },
    "The default": {},
}


def run_study(task: Task, search: dict) -> tuple[int, float, float]:
    """Return the number of trials, and the test accuracies of the baseline and the winner."""
    study = create_study(task, search=search, resources={"executor": "in_process", "gpus": 0})
    with tempfile.TemporaryDirectory() as directory:
        result = tuner.run(study, home=directory)
    return sum(result.trials.values()), result.baseline.test.mean, result.best.test.mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", choices=list(TASKS))
    tasks = TASKS[parser.parse_args().tasks]
    logging.disable(logging.WARNING)
    configure_device(use_gpu=False, thread_count=1)
    print("Each cell is the trials, then the test accuracy of cross-entropy and of the winner.")
    print(f"| Task | {' | '.join(SEARCHES)} |\n" + "|---" * (1 + len(SEARCHES)) + "|")
    results = []
    for task in tasks:
        results.append([run_study(task, search) for search in SEARCHES.values()])
        cells = ["{}: {:.1f}, {:.1f}".format(*result) for result in results[-1]]
        print(f"| {task.name} | {' | '.join(cells)} |", flush=True)
    cells = ["{:.1f}: {:.1f}, {:.1f}".format(*means) for means in np.mean(results, axis=0)]
    print(f"| Mean | {' | '.join(cells)} |\n")
    accuracies = np.array(results)[..., 2].T
    for name, column in zip(SEARCHES, accuracies[:-1], strict=False):
        differences = accuracies[-1] - column
        margin = stats.t.ppf(0.975, len(tasks) - 1) * stats.sem(differences)
        print(f"The default minus {name}: {differences.mean():+.2f} ± {margin:.2f}")


if __name__ == "__main__":
    main()
