"""Reading what stored studies found.

Each function raises InputError if the database has no study of the given name.
"""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tuner.analysis.label_issues import LabelIssue, find_label_issues
from tuner.analysis.results import Result, build_status, summarize_study
from tuner.analysis.sweep import load_sweep_results
from tuner.api import HomeDirectory, log_to_stderr
from tuner.errors import InputError
from tuner.report.export import format_json, format_trials_csv, format_yaml
from tuner.store.database import Database
from tuner.store.lock import get_study_state
from tuner.store.reader import find_study, get_study, list_study_names
from tuner.store.records import StudySnapshot

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from tuner.analysis.comparison import Comparison
    from tuner.models.classifier import ModelMetadata
    from tuner.models.prediction import Prediction
    from tuner.report.dashboard.server import DashboardServer
    from tuner.report.figures.context import FigureContext

logger = logging.getLogger(__name__)


def names(*, db: str | None = None, home: HomeDirectory = None) -> list[str]:
    """Return the names of the stored studies, in alphabetical order."""
    return list_study_names(Database(db, home))


def status(name: str, *, db: str | None = None, home: HomeDirectory = None) -> dict[str, Any]:
    """Return a study's state, stages, trial counts and best setting so far, as plain data."""
    snapshot = get_study(database := Database(db, home), name)
    return build_status(snapshot, get_study_state(database, snapshot))


def result(name: str, *, db: str | None = None, home: HomeDirectory = None) -> Result:
    """Return what `run` returned for a study, or its best settings so far if it is unfinished."""
    snapshot = get_study(database := Database(db, home), name)
    return summarize_study(snapshot, get_study_state(database, snapshot))


def compare(
    names: Sequence[str], *, db: str | None = None, home: HomeDirectory = None
) -> "Comparison":
    """Score the winners of studies or revisions on the test samples that they share.

    Returns:
        Each winner's accuracy against the same labels, and its paired gain over the first.

    Raises:
        InputError: If there are fewer than two names, or the studies share no test sample.
        StudyError: If a study has no confirmed winner.
    """
    from tuner.analysis.comparison import compare_studies

    database = Database(db, home)
    return compare_studies([get_study(database, name) for name in names])


def export(
    name: str,
    format: Literal["json", "yaml", "csv"] = "json",
    *,
    db: str | None = None,
    home: HomeDirectory = None,
) -> str:
    """Return a study's result as JSON or YAML text, or its trials as CSV text."""
    if format == "csv":
        return format_trials_csv(get_study(Database(db, home), name))
    if format not in ("json", "yaml"):
        raise InputError(f"format is {format}; give json, yaml or csv")
    return (format_json if format == "json" else format_yaml)(result(name, db=db, home=home))


def labels(
    name: str, everything: bool = False, *, db: str | None = None, home: HomeDirectory = None
) -> list[LabelIssue]:
    """Return the labels that are probably wrong, the most suspect first.

    Args:
        everything: Whether to include the other noisy labels too.

    Raises:
        InputError: If the data changed after the study ran.
        StudyError: If the study has no confirm trial yet.
    """
    from tuner.driver.validation import load_unchanged_dataset

    snapshot = get_study(database := Database(db, home), name)
    # An earlier revision is asked for by number, so its data is expected to have changed.
    study, stored_name = snapshot.study, snapshot.metadata.name
    if not study.trainable and stored_name == get_study(database, study.name).metadata.name:
        load_unchanged_dataset(snapshot, database)
    return find_label_issues(snapshot, everything)


@log_to_stderr()
def save_model(
    name: str,
    folder: str | Path,
    retrain: bool = False,
    *,
    family: str | None = None,
    onnx: bool = False,
    db: str | None = None,
    home: HomeDirectory = None,
) -> "ModelMetadata":
    """Write the winner's model for `load_model`, and verify it against its trial's predictions.

    Args:
        folder: The output directory. It may hold an earlier model of the same study.
        retrain: Whether to train again on all the data, in place of taking the best seed.
        family: The loss family whose best setting is written. The default is the winner.
        onnx: Whether to write `model.onnx` too.

    Returns:
        The content of `model.json`.

    Raises:
        InputError: If `folder` holds another model, if the study's code or (with `retrain`) data
            changed, or if the written model does not reproduce the test predictions.
        StudyError: If the study is unfinished, or the directory cannot be written.
    """
    snapshot = get_study(database := Database(db, home), name)
    from tuner.driver.model_export import export_model

    return export_model(snapshot, database, Path(folder), retrain, family, onnx)


@log_to_stderr()
def predict(
    model_directory: str | Path, paths: Iterable[str | Path] | str | Path
) -> list["Prediction"]:
    """Classify files with a model that `save_model` wrote.

    Args:
        paths: Image files, directories to search for images, and `.npy` arrays of samples.

    Returns:
        A row for each sample. An unreadable file is logged, and its row has no prediction.

    Raises:
        InputError: If the directory holds no model, or no input is readable.
    """
    import torch

    from tuner.models.classifier import load_model
    from tuner.models.prediction import predict_paths
    from tuner.training.device import use_evaluation_backend

    model = load_model(model_directory).to("cuda" if torch.cuda.is_available() else "cpu")
    with use_evaluation_backend():
        return predict_paths(model, [paths] if isinstance(paths, str | Path) else paths)


def figures(name: str, *, db: str | None = None, home: HomeDirectory = None) -> dict[str, "Figure"]:
    """Return the study's Plotly figures by key. Each has a caption in `layout.meta`."""
    from plotly.graph_objects import Figure

    from tuner.report.figures.registry import draw_figures

    snapshot = get_study(database := Database(db, home), name)
    plots, omissions = draw_figures(_build_figure_context(database, snapshot))
    for message in omissions:
        logger.warning("%s", message)
    return {plot.id: Figure(plot.to_spec()) for plot in plots}


def report_page(name: str, *, db: str | None = None, home: HomeDirectory = None) -> str:
    """Return the study's report, as one HTML page that needs no network."""
    from tuner.report.html import render_report

    snapshot = get_study(database := Database(db, home), name)
    return render_report(_build_figure_context(database, snapshot))


def dashboard(
    port: int = 8080,
    host: str = "127.0.0.1",
    *,
    allowed_hosts: Sequence[str] = (),
    db: str | None = None,
    home: HomeDirectory = None,
) -> "DashboardServer":
    """Start listening with a read-only optuna-dashboard.

    Args:
        port: 0 takes a free port.
        host: Any address but a loopback one opens the dashboard to the network, with no login.
        allowed_hosts: Further names to accept in the Host header, such as that of an ingress.

    Returns:
        A server with a `url`. Call its `serve_forever` to answer requests.

    Raises:
        InputError: If the address cannot be bound.
    """
    if not host.strip():
        # To a socket, no address means every address.
        raise InputError("--host is empty; give an address, or leave it out for this machine only")
    from tuner.report.dashboard.server import DashboardServer

    database = Database(db, home)
    load_context = partial(_find_figure_context, database)
    return DashboardServer(database, load_context, host, port, allowed_hosts)


def _find_figure_context(database: Database, name: str) -> "FigureContext | None":
    snapshot = find_study(database, name, exact=True)
    return _build_figure_context(database, snapshot) if snapshot else None


def _build_figure_context(database: Database, snapshot: StudySnapshot) -> "FigureContext":
    from tuner.report.figures.context import FigureContext

    sweep_results = load_sweep_results(database, snapshot.metadata.name)
    return FigureContext(snapshot, get_study_state(database, snapshot), sweep_results)
