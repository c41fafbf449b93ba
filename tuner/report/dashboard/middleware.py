"""The dashboard's WSGI application: optuna-dashboard, an overview page, and edits to responses."""

import json
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import optuna_dashboard
from optuna.storages import InMemoryStorage, RDBStorage

from tuner.errors import InputError, StudyError
from tuner.report.console import format_headline
from tuner.report.dashboard.studies import StudyCache, escape_markdown, format_note
from tuner.report.figures.context import FigureContext
from tuner.report.html import read_asset, render_template
from tuner.store.database import Database
from tuner.store.reader import list_stored_names
from tuner.store.writer import open_read_only_storage
from tuner.trial import BASELINE_FAMILY, TrialRecord

type Response = tuple[str, list[tuple[str, str]], bytes]
"""The status line, headers and body."""

_STUDY_PATH = re.compile(r"/api/studies/\d{1,9}")
_IMPORTANCES_PATH = re.compile(r"/api/studies/(\d{1,9})/param_importances")
_STATUS_PATH = re.compile(r"/tuner/status/(\d{1,9})")
_SCRIPT_TAG = b'<script defer src="/tuner/dashboard.js"></script>'
_OVERVIEW_POLICY = "default-src 'self'; img-src data:; style-src 'unsafe-inline'"
# The attributes that hold tuner's records as JSON, which the trial table would show as columns.
_RECORD_ATTRIBUTES = ("trial", "outcome")
_RESULT_COLUMNS = {"test": "test accuracy", "kept_epoch": "kept epoch"}


class DashboardApplication:
    """Serves the overview at `/`, and optuna-dashboard with tuner's additions at other paths.

    Args:
        database: The database, which need not exist yet.
        load_context: Returns the study of a stored name, or None if tuner did not create it.
    """

    def __init__(
        self, database: Database, load_context: Callable[[str], FigureContext | None]
    ) -> None:
        self._database, self._studies = database, StudyCache(load_context)
        self._storage: RDBStorage | None = None
        self._optuna_app: WSGIApplication = optuna_dashboard.wsgi(InMemoryStorage())
        self._lock = threading.Lock()
        self._open_storage()

    def close(self) -> None:
        """Close the database connections."""
        if self._storage:
            self._storage.engine.dispose()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        try:
            self._open_storage()
            status, headers, body = self._route_request(environ)
        except (InputError, StudyError) as error:
            _, headers, body = _make_response("text/plain", str(error))
            status = "503 Service Unavailable"
        headers = [header for header in headers if header[0].lower() != "content-length"]
        start_response(status, [*headers, ("Content-Length", str(len(body)))])
        return [body]

    def _open_storage(self) -> None:
        """Replace the empty in-memory storage by the database, once that exists."""
        with self._lock:
            if self._storage is None and self._database.exists():
                self._storage = open_read_only_storage(self._database)
                self._optuna_app = optuna_dashboard.wsgi(self._storage)

    def _route_request(self, environ: WSGIEnvironment) -> Response:
        path = environ["PATH_INFO"].rstrip("/")
        if not path:
            return self._render_overview()
        if path == "/tuner/dashboard.js":
            return _make_response("text/javascript", read_asset("dashboard.js"))
        if match := _STATUS_PATH.fullmatch(path):
            return _make_response("text/plain", self._format_status(int(match[1])))
        if (match := _IMPORTANCES_PATH.fullmatch(path)) and self._has_no_params(int(match[1])):
            # optuna-dashboard divides by zero on a study without parameters.
            return _make_response("application/json", '{"param_importances": [[]]}')
        if path.startswith("/dashboard"):
            # The page is edited below, so the browser's cached copy of the original is not valid.
            environ = {k: v for k, v in environ.items() if not k.startswith("HTTP_IF_")}
        status, headers, body = self._call_optuna_app(environ)
        if not status.startswith("200"):
            return status, headers, body
        if path.startswith("/dashboard"):
            body = body.replace(b"</head>", _SCRIPT_TAG + b"</head>")
        elif path == "/api/studies":
            # Without attributes here, the study page shows those of its own, live response.
            summaries = [s | {"user_attrs": None} for s in json.loads(body)["study_summaries"]]
            body = json.dumps({"study_summaries": summaries}).encode()
        elif _STUDY_PATH.fullmatch(path):
            body = json.dumps(self._extend_study_detail(json.loads(body))).encode()
        return status, headers, body

    def _call_optuna_app(self, environ: WSGIEnvironment) -> Response:
        starts: list[tuple[str, list[tuple[str, str]]]] = []

        def capture_start(status: str, headers: list[tuple[str, str]], *_: Any) -> Any:
            starts.append((status, headers))

        chunks = self._optuna_app(environ, capture_start)
        try:
            body = b"".join(chunks)
        finally:
            getattr(chunks, "close", lambda: None)()
            if self._storage:
                self._storage.remove_session()
        return *starts[-1], body

    def _has_no_params(self, study_id: int) -> bool:
        with suppress(KeyError):
            if self._storage:
                return not any(t.params for t in self._storage.get_all_trials(study_id, False))
        return False

    def _render_overview(self) -> Response:
        optuna_studies = self._storage.get_all_studies() if self._storage else []
        study_ids = {study.study_name: study._study_id for study in optuna_studies}
        names = list_stored_names(self._database)
        studies = list(filter(None, map(self._studies.build_overview, names)))
        for study in studies:
            for family in study["families"]:
                family["study_id"] = study_ids.get(f"{study['name']}/{family['name']}")
        # Running studies first, then the most recently created.
        studies.sort(key=lambda study: -study_ids.get(f"{study['name']}/{BASELINE_FAMILY}", 0))
        studies.sort(key=lambda study: study["state"] != "running")
        page = render_template("overview.html", studies=studies, database=str(self._database))
        status, headers, body = _make_response("text/html", page)
        return status, [*headers, ("Content-Security-Policy", _OVERVIEW_POLICY)], body

    def _format_status(self, study_id: int) -> str:
        with suppress(KeyError):
            name = self._storage.get_study_name_from_id(study_id) if self._storage else ""
            if overview := self._studies.build_overview(name.rpartition("/")[0]):
                return "{name}: {state}. {progress} {headline}".format(**overview)
        return ""

    def _extend_study_detail(self, detail: dict[str, Any]) -> dict[str, Any]:
        name, _, family = detail["name"].rpartition("/")
        if (context := self._studies.load_context(name)) is None:
            return detail
        _replace_trial_attributes(detail, context)
        detail["objective_names"] = [context.format_metric_title("validation")]
        try:
            result = self._studies.get_result(name)
        except StudyError as error:
            headline = f"No result or figures: {error}."
            note = escape_markdown(headline)
        else:
            plots, omissions = self._studies.get_figures(name)
            plots = [plot for plot in plots if plot.family in (None, family)]
            headline = " ".join(format_headline(result))
            note = format_note(result, plots, omissions)
            detail["plotly_graph_objects"][:0] = [
                {"id": plot.id, "graph_object": json.dumps(plot.to_spec())} for plot in plots
            ]
        detail["note"]["body"] = "\n\n---\n\n".join(filter(None, [note, detail["note"]["body"]]))
        detail["user_attrs"] = [
            {"key": "answer", "value": headline},
            {"key": "state", "value": context.state},
            *(attribute for attribute in detail["user_attrs"] if attribute["key"] != "tuner"),
        ]
        return detail


def _replace_trial_attributes(detail: dict[str, Any], context: FigureContext) -> None:
    """Replace the JSON attributes in `detail` by plain columns, and mark stopped trials."""
    records: dict[int, TrialRecord] = {trial.id: trial for trial in context.snapshot.trials}
    for trial in [*detail["trials"], *detail["best_trials"]]:
        result = record.result if (record := records.get(trial["trial_id"])) else None
        trial["user_attrs"] = [
            *(item for item in trial["user_attrs"] if item["key"] not in _RECORD_ATTRIBUTES),
            *(
                {"key": column, "value": f"{round(value, 2):g}"}
                for field, column in _RESULT_COLUMNS.items()
                if (value := getattr(result, field, None)) is not None
            ),
        ]
        if trial["state"] == "Running" and context.state != "running":
            trial["state"] = "Waiting"
    keys = ["stage", "seed", *_RESULT_COLUMNS.values()]
    keys += [column["key"] for column in detail["union_user_attrs"]]
    keys = [key for key in dict.fromkeys(keys) if key not in _RECORD_ATTRIBUTES]
    detail["union_user_attrs"] = [{"key": key, "sortable": True} for key in keys]


def _make_response(content_type: str, text: str) -> Response:
    headers = [("Content-Type", f"{content_type}; charset=utf-8"), ("Cache-Control", "no-store")]
    return "200 OK", headers, text.encode()
