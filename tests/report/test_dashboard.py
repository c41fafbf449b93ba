import contextlib
import http.client
import json
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from unittest import mock
from urllib.parse import urlsplit
from wsgiref.simple_server import make_server

import optuna
import optuna_dashboard
import pytest
from typer.testing import CliRunner

import tuner
from tests.browser import count_plot_marks, open_page
from tests.report.studies import AXIS, FIGURES, run_with_callback
from tests.studies import TINY, run_in_process
from tuner.cli.commands import app
from tuner.report import console
from tuner.report.dashboard import server, studies
from tuner.store.database import Database
from tuner.store.writer import open_read_only_storage

TUNER_PLOTS = '[id^="user-defined-plot"]'


@pytest.fixture(autouse=True)
def wait_for_figures(monkeypatch):
    """Make responses independent of the speed of drawing."""
    monkeypatch.setattr(studies, "FIGURE_TIMEOUT_SECONDS", 120)


@contextlib.contextmanager
def serve_in_thread(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def send_request(url, path, method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


def get_study_ids(url):
    listed = json.loads(send_request(url, "/api/studies")[1])["study_summaries"]
    return {study["study_name"]: study["study_id"] for study in listed}


def get_study_detail(url, name):
    return json.loads(send_request(url, f"/api/studies/{get_study_ids(url)[name]}")[1])


def dump_database(home):
    with contextlib.closing(sqlite3.connect(home / "studies.db")) as connection:
        return list(connection.iterdump())


def check_study(browser, url, name, count, headline):
    """Check that the study page draws `count` figures without errors, and return its note."""
    with open_page(browser, f"{url}dashboard/studies/{get_study_ids(url)[name]}") as opened:
        page = opened.page
        page.locator(f"{TUNER_PLOTS} .cartesianlayer").nth(count - 1).wait_for(state="attached")
        page.wait_for_load_state("networkidle")
        marks = count_plot_marks(page, TUNER_PLOTS)
        assert len(marks) == count and all(marks)
        assert page.locator(f"{TUNER_PLOTS} .main-svg a").count() == 0
        assert headline in page.inner_text("main")
        page.goto(f"{page.url}/note")
        page.get_by_role("heading", name="Confirmed winner").wait_for()
        assert page.locator("main :is(a, img, i, u)").count() == 0
        assert opened.problems == []
        return page.inner_text("main")


def test_study_page_shows_figures_and_winner_with_escaped_names(browser, home):
    result = tuner.result("rich", home=home)
    headline = console.format_headline(result)[0]
    shared = sum(not key.startswith("surface") for key in FIGURES)
    with serve_in_thread(tuner.dashboard(0, home=home)) as url:
        text = check_study(browser, url, "rich/mine", shared + 1, headline)
        check_study(browser, url, "rich/ce", shared, headline)
    assert headline in text and console.format_code(result) in text
    assert f"mine: accuracy along {AXIS}." in text


def test_dashboard_on_postgresql_is_read_only(browser, postgres_url, tmp_path):
    result = run_in_process(TINY, tmp_path, postgres_url)
    with serve_in_thread(tuner.dashboard(0, home=tmp_path, db=postgres_url)) as url:
        check_study(browser, url, "tiny/alpha", 10, console.format_headline(result)[0])
    database = Database(postgres_url)
    with pytest.raises(optuna.exceptions.StorageInternalError):
        open_read_only_storage(database).set_study_user_attr(1, "a", 1)
    study = optuna.load_study(study_name="tiny/alpha", storage=database.url.render_as_string(False))
    assert len(study.trials) == result.trials["complete"] - 3


def test_dashboard_figures_equal_api_figures(home):
    figures, served = tuner.figures("rich", home=home), {}
    with serve_in_thread(tuner.dashboard(0, home=home)) as url:
        for family in ("alpha", "nce_rce", "moments", "mine"):
            graphs = get_study_detail(url, f"rich/{family}")["plotly_graph_objects"]
            served |= {graph["id"]: json.loads(graph["graph_object"]) for graph in graphs}
    assert {key: spec["data"] for key, spec in served.items()} == {
        key: json.loads(figure.to_json())["data"] for key, figure in figures.items()
    }


def test_requests_leave_the_database_unchanged(writable_home):
    before = dump_database(writable_home)
    with serve_in_thread(tuner.dashboard(0, home=writable_home)) as url:
        for name, number in get_study_ids(url).items():
            assert "Confirmed winner" in get_study_detail(url, name)["note"]["body"]
            assert send_request(url, f"/api/studies/{number}/param_importances")[0] == 200
        assert send_request(url, "/api/studies/999")[0] == 404
        for method, path in (
            ("DELETE", "/api/studies/1"),
            ("POST", "/api/studies"),
            ("POST", "/api/studies/1/rename"),
            ("PUT", "/api/studies/1/note"),
        ):
            assert send_request(url, path, method)[0] == 405
    with pytest.raises(optuna.exceptions.StorageInternalError):
        open_read_only_storage(Database(home=writable_home)).set_study_user_attr(1, "a", 1)
    assert dump_database(writable_home) == before


def test_unknown_host_header_is_rejected(home):
    with serve_in_thread(tuner.dashboard(0, home=home)) as url:
        assert send_request(url, "/api/studies", Host="localhost:9000")[0] == 200
        for host in ("other.example", "127.0.0.1.other.example", "a@localhost", "192.0.2.1", ""):
            status, body = send_request(url, "/api/studies", Host=host)
            assert status == 403 and b"rich" not in body


def test_is_allowed_host_on_all_interfaces():
    for host in ("192.0.2.1:8080", "[2001:db8::1]:8080", socket.gethostname(), "[::1]"):
        assert server.is_allowed_host(host, "0.0.0.0")
    assert server.is_allowed_host("Box.Example:80", "box.example")
    assert not server.is_allowed_host("other.example", "0.0.0.0")


def test_running_study_shows_current_figures_and_note(tmp_path):
    run_in_process(TINY | {"name": "earlier"}, tmp_path)
    with serve_in_thread(tuner.dashboard(0, home=tmp_path)) as url:
        opened = []
        run_with_callback(TINY, tmp_path, lambda: opened.append(get_study_detail(url, "tiny/ce")))
        opened.append(get_study_detail(url, "tiny/ce"))
    counts = [len(item["plotly_graph_objects"]) for item in opened]
    assert counts[0] == 0 < counts[1] < counts[-1]
    assert "No confirmed winner yet" in opened[-2]["note"]["body"]
    assert "The study is running" in opened[-2]["note"]["body"]
    assert "## Confirmed winner" in opened[-1]["note"]["body"]


def test_foreign_studies_and_saved_notes_are_kept(writable_home):
    storage = f"sqlite:///{writable_home}/studies.db"
    optuna_dashboard.save_note(optuna.create_study(storage=storage, study_name="a/b"), "theirs")
    optuna_dashboard.save_note(optuna.load_study(storage=storage, study_name="rich/ce"), "mine")
    with serve_in_thread(tuner.dashboard(0, home=writable_home)) as url:
        assert get_study_detail(url, "a/b")["note"]["body"] == "theirs"
        assert get_study_detail(url, "rich/ce")["note"]["body"].endswith("---\n\nmine")


def test_missing_study_directory_is_named_in_note(tmp_path):
    run_in_process(TINY, tmp_path)
    shutil.rmtree(tmp_path / "studies")
    with serve_in_thread(tuner.dashboard(0, home=tmp_path)) as url:
        response = get_study_detail(url, "tiny/alpha")
    assert (
        response["trials"]
        and studies.escape_markdown("dataset.npz is missing") in response["note"]["body"]
    )


def test_stock_dashboard_opens_the_database(writable_home):
    stock = optuna_dashboard.wsgi(f"sqlite:///{writable_home}/studies.db")
    with serve_in_thread(make_server("127.0.0.1", 0, stock)) as url:
        trials = get_study_detail(url, "rich/mine")["trials"]
    assert {trial["state"] for trial in trials} == {"Complete", "Fail"}


def test_dashboard_rejects_bad_input(home):
    with pytest.raises(tuner.InputError, match="--allow-host is"):
        tuner.dashboard(0, allowed_hosts=["https://a.example"], home=home)
    with pytest.raises(tuner.InputError, match="--host is empty"):
        tuner.dashboard(0, "", home=home)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(tuner.InputError, match="--port"),
    ):
        tuner.dashboard(taken.getsockname()[1], home=home)


def test_dashboard_command_listens_on_loopback_until_interrupted(home, monkeypatch):
    monkeypatch.setenv("TUNER_HOME", str(home))
    command = [sys.executable, "-m", "tuner", "dashboard", "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            url = run.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:") and "rich/ce" in get_study_ids(url)
        finally:
            run.send_signal(signal.SIGINT)
        assert "no login" not in run.stderr.read()
    assert run.returncode == 130


def test_dashboard_command_warns_for_non_loopback_host():
    with mock.patch("tuner.dashboard") as dashboard:
        result = CliRunner().invoke(app, ["dashboard", "--host", "0.0.0.0"])
    assert dashboard.call_args.args == (8080, "0.0.0.0")
    assert "There is no login" in result.stderr


def test_allowed_host_is_accepted_and_others_are_not(home):
    with serve_in_thread(tuner.dashboard(0, allowed_hosts=["Tuner.Example"], home=home)) as url:
        assert send_request(url, "/", Host="tuner.example:443")[0] == 200
        assert send_request(url, "/", Host="other.example")[0] == 403


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
def test_overview_follows_a_study_from_before_its_first_trial(browser, request, tmp_path, backend):
    db = request.getfixturevalue("postgres_url") if backend == "postgresql" else None
    home, overviews = tmp_path / "home", []
    with (
        serve_in_thread(tuner.dashboard(0, home=home, db=db)) as url,
        open_page(browser, url) as opened,
    ):
        page = opened.page
        assert page.inner_text("h1") == "No study yet"
        assert get_study_ids(url) == {} and not home.exists()

        def record_overview():
            if not overviews:
                page.wait_for_selector(".state.running")
            overviews.append(send_request(url, "/")[1].decode())

        result = run_with_callback(TINY, home, record_overview, db)
        assert "0 of " in overviews[0] and "broad stage" in overviews[0]
        assert "confirm stage" in overviews[-1] and "Best so far" in overviews[-1]
        page.wait_for_selector(".state.finished")
        assert console.format_headline(result)[0] in page.inner_text(".study")
        link = page.get_by_role("link", name="alpha").get_attribute("href")
        assert link == f"/dashboard/studies/{get_study_ids(url)['tiny/alpha']}"
        assert opened.problems == []


def test_study_opened_from_the_list_shows_winner_and_read_only_message(browser, snapshot, tmp_path):
    headline = console.format_headline(tuner.result("tiny", home=tmp_path / "home"))[0]
    with (
        serve_in_thread(tuner.dashboard(0, home=tmp_path / "home")) as url,
        open_page(browser, f"{url}dashboard") as opened,
    ):
        page = opened.page
        page.get_by_text("tiny/alpha").click()
        page.locator("main").get_by_text(headline).wait_for()
        page.locator("#tuner-status").get_by_text(headline).wait_for()
        assert opened.problems == []
        page.go_back()
        page.get_by_label("delete study").first.click()
        page.get_by_role("button", name="Yes").click()
        page.locator("#tuner-status").get_by_text("read-only").wait_for()


def test_trial_table_has_plain_sortable_columns(snapshot, tmp_path):
    with serve_in_thread(tuner.dashboard(0, home=tmp_path / "home")) as url:
        detail = get_study_detail(url, "tiny/alpha")
    columns = {column["key"]: column["sortable"] for column in detail["union_user_attrs"]}
    assert columns == dict.fromkeys(["stage", "seed", "test accuracy", "kept epoch"], True)
    records = {trial.id: trial for trial in snapshot.trials}
    for trial in detail["trials"]:
        values = {item["key"]: item["value"] for item in trial["user_attrs"]}
        expected = records[trial["trial_id"]].result.test
        assert values.keys() <= columns.keys()
        assert float(values.get("test accuracy", 0)) == pytest.approx(expected or 0, abs=0.01)


def test_stopped_study_has_no_running_trial(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_with_callback(TINY, tmp_path, mock.Mock(side_effect=KeyboardInterrupt))
    with serve_in_thread(tuner.dashboard(0, home=tmp_path)) as url:
        assert {t["state"] for t in get_study_detail(url, "tiny/alpha")["trials"]} == {"Waiting"}
        overview = send_request(url, "/")[1].decode().partition("<main")[2]
    assert "interrupted" in overview and "Run it again" in overview and " left" not in overview


def test_request_does_not_wait_for_slow_figures(snapshot, tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(studies, "FIGURE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(studies, "draw_figures", lambda *_, **__: release.wait() and ([], []))
    with serve_in_thread(tuner.dashboard(0, home=tmp_path / "home")) as url:
        note = get_study_detail(url, "tiny/alpha")["note"]["body"]
        release.set()
    assert "Confirmed winner" in note and "being drawn" in note
