"""A study that uses `controlled_loss.py`, the controls of that loss, and snapshots of results."""

import json
import math
import shutil
from pathlib import Path

import sqlalchemy as sql

import tuner
from tests.cluster.machines import wait_until
from tests.studies import DIGITS
from tuner.analysis import results
from tuner.fileio import atomic_write
from tuner.report import export
from tuner.store import reader, tables
from tuner.store.database import Database

STUDY_NAME = "tricky"


def write_study(directory, name=STUDY_NAME, epochs=4, **resources):
    """Write study.yaml and loss.py in `directory`, and return the path of the first."""
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("controlled_loss.py"), directory / "loss.py")
    study = DIGITS | {
        "name": name,
        "training": {"epochs": epochs, "batch_size": 256},
        "losses": [{"name": "loss.py:family", "label": "custom"}],
        "search": {"strategy": "grid", "tune": [], "confirm_seeds": 2, "extra_seeds": 0},
        "resources": {"checkpoint_seconds": 0, "retries": 1} | resources,
    }
    (directory / "study.yaml").write_text(json.dumps(study))
    return directory / "study.yaml"


def run_without_faults(study_path, home):
    """Run the study in this process, and return its snapshot."""
    name = tuner.run(study_path, ["resources.executor=in_process"], home=home).study
    return get_study_snapshot(Database(home=home), name)


def get_study_snapshot(database, name=STUDY_NAME):
    """Return the trials, their curves, the winner, and the states of Optuna's rows."""
    record = reader.get_study(database, name)
    family = results.select_winning_family(record)
    trials, curves = tables.trials, tables.curves
    state_query = (
        sql.select(trials.c.trial_id, trials.c.state)
        .join(tables.studies, tables.studies.c.study_id == trials.c.study_id)
        .where(tables.studies.c.study_name.startswith(f"{name}/"))
    )
    with database.connect() as connection:
        states = sorted(row.state for row in connection.execute(state_query))
        points = connection.execute(sql.select(curves).order_by(curves.c.step)).all()
    return {
        "state": record.metadata.state,
        "trials": export.format_trials_csv(record).splitlines(),
        "curves": {
            (trial.family, trial.key): [
                point.intermediate_value for point in points if point.trial_id == trial.id
            ]
            for trial in record.trials
        },
        "winner": (family, results.select_best_trials(record, family)[0].params),
        "rows": states,
    }


class LossController:
    """Pauses and counts the training steps of `controlled_loss.py` through files in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir(exist_ok=True)
        self.reset()

    def reset(self, delay_seconds=0.0, step_limit=math.inf):
        """Clear the step log. Each step sleeps for `delay_seconds`, and blocks at `step_limit`."""
        (self.directory / "steps").write_text("")
        self._write_setting("delay_seconds", delay_seconds)
        self.set_step_limit(step_limit)

    def set_step_limit(self, step_limit=math.inf):
        self._write_setting("step_limit", step_limit)

    @property
    def steps(self):
        """One character per step: the first letter of the host that ran it."""
        return (self.directory / "steps").read_text()

    def wait_for_steps(self, step_count):
        wait_until(lambda: len(self.steps) >= step_count)

    def _write_setting(self, name, value):
        with atomic_write(self.directory / name) as temporary_path:
            temporary_path.write_text(str(value))
