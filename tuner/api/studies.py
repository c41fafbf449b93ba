"""Writing, planning and running studies."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tuner.analysis.results import Result, summarize_study
from tuner.analysis.sweep import SweepResult
from tuner.api import HomeDirectory, log_to_stderr
from tuner.errors import InputError
from tuner.spec.loader import StudyInput, load_study
from tuner.store.database import Database
from tuner.store.reader import get_study


@log_to_stderr()
def run(
    study: StudyInput,
    overrides: Sequence[str] = (),
    *,
    address: str | None = None,
    db: str | None = None,
    home: HomeDirectory = None,
) -> Result:
    """Run a study to its end, or resume it.

    Args:
        study: A YAML file, a preset's name, a dict or a `tuner.Study`. In a dict, `data.source`,
            `data.validation` and `data.test` may be `(x, y)` arrays, or a torch Dataset.
        overrides: `KEY=VALUE` strings, such as `noise.rate=0.2`.
        address: A Ray cluster's `HOST:PORT`. The default is a private Ray on this machine.

    Returns:
        The winner, its gain over cross-entropy, and each family's best setting.

    Raises:
        InputError: If the study or its data is invalid, or conflicts with the stored study.
        StudyError: If another driver runs the study, or it fails.
    """
    database = Database(db, home)
    loaded_study = load_study(_store_in_memory_data(study, database), overrides)
    from tuner.driver.runner import run_studies

    run_studies({loaded_study.name: loaded_study}, database, address)
    return summarize_study(get_study(database, loaded_study.name))


@log_to_stderr()
def dry_run(
    study: StudyInput,
    overrides: Sequence[str] = (),
    *,
    db: str | None = None,
    home: HomeDirectory = None,
) -> str:
    """Validate a study as `run` does, and estimate its time. Only the image cache is written.

    Returns:
        A description of the data, the first round of trials and the time on this machine.

    Raises:
        InputError: If `run` would refuse the study.
    """
    database = Database(db, home)
    loaded_study = load_study(_store_in_memory_data(study, database), overrides)
    from tuner.driver.dry_run import describe_plan

    return describe_plan(loaded_study, database)


def starter(data: str | Path, folder: str | Path = ".", overrides: Sequence[str] = ()) -> str:
    """Return the text of a commented study file for a data set, as `tuner init` writes it.

    Args:
        data: Anything that `data.source` accepts.
        folder: The directory that will hold the file. Its paths are relative to this.
        overrides: `KEY=VALUE` strings for `name` or `data`, such as `data.label_column=species`.

    Raises:
        InputError: If the data cannot be read, or an override has another key.
    """
    for override in overrides:
        if override.partition("=")[0].partition(".")[0] not in ("name", "data"):
            raise InputError(
                f"--set {override}: tuner init sets only name and data.*; "
                "edit the study file that it writes, or pass this option to tuner run"
            )
    from tuner.data.prepare import summarize_source
    from tuner.driver.validation import count_usable_gpus
    from tuner.report.study_template import generate_study_file

    study = load_study({"data": {"source": str(data)}}, overrides)
    has_gpu = study.resources.gpus != 0 and count_usable_gpus() > 0
    return generate_study_file(study, summarize_source(study.data), Path(folder), has_gpu)


@log_to_stderr()
def sweep(
    name: str,
    rates: Sequence[float] | None = None,
    seeds: int | None = None,
    retune: bool = False,
    overrides: Sequence[str] = (),
    *,
    address: str | None = None,
    db: str | None = None,
    home: HomeDirectory = None,
) -> list[SweepResult]:
    """Train each family's winner at several noise rates.

    Args:
        name: A stored study or a preset. If its search is unfinished, that runs first.
        rates: The noise rates. The default is the study's `sweep.rates`.
        seeds: The number of seeds for each rate. The default is `search.confirm_seeds`.
        retune: Whether to search again at each rate.

    Returns:
        One result for each rate and family.

    Raises:
        InputError: If the study is unknown, or its noise has no rate.
        StudyError: If the study fails at one of the rates.
    """
    from tuner.driver.sweep import run_sweep

    return run_sweep(name, rates, seeds, retune, overrides, Database(db, home), address)


def _store_in_memory_data(study: StudyInput, database: Database) -> StudyInput:
    """Return `study` with a path in place of each data source that is held in memory."""
    if not (isinstance(study, Mapping) and isinstance(study.get("data"), Mapping)):
        return study
    data = dict(study["data"])
    for key in ("source", "validation", "test"):
        if not isinstance(data.get(key), str | Path | int | float | None):
            from tuner.data.sources.in_memory import save_in_memory_source

            data[key] = save_in_memory_source(data[key], database.cache)
    return {**study, "data": data}
