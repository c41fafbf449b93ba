import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import tuner
from tests.browser import LAPTOP, PHONE, count_plot_marks, open_page
from tests.report.studies import (
    AXIS,
    CLASSES,
    FIGURES,
    FILE,
    LOSS_FILE,
    run_with_callback,
)
from tests.studies import TINY, run_in_process
from tuner.analysis import results
from tuner.report import console
from tuner.store import reader
from tuner.store.database import Database

USER_LOSS = """
import torch, tuner
def loss(logits, labels, a):
    return a * torch.nn.functional.cross_entropy(logits, labels)
mine = tuner.Family(loss, (tuner.Axis("a", (1, 2), (1, 2)),))
"""


def save_page(directory, html):
    (directory / "report.html").write_text(html, encoding="utf-8")
    return (directory / "report.html").as_uri()


def strip_scripts(html):
    """Return the page up to its scripts."""
    return html.partition("</main>")[0]


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_report_shows_headline_and_every_figure(browser, home, tmp_path, viewport):
    result = tuner.result("rich", home=home)
    with open_page(
        browser, save_page(tmp_path, tuner.report_page("rich", home=home)), viewport
    ) as opened:
        page = opened.page
        page.wait_for_selector("body.drawn")
        assert (
            set(page.locator(".plot").evaluate_all("all => all.map(p => p.dataset.id)")) == FIGURES
        )
        assert all(count_plot_marks(page, ".plot"))
        assert page.inner_text("h1") == console.format_headline(result)[0]
        assert page.inner_text(".code code") == console.format_code(result)
        box = page.locator(".stats").bounding_box()
        assert box["y"] + box["height"] <= viewport["height"]
        assert page.evaluate("document.documentElement.scrollWidth") == viewport["width"]
        assert opened.problems == []


def test_report_escapes_names_and_downloads_svg(browser, home, tmp_path):
    with open_page(browser, save_page(tmp_path, tuner.report_page("rich", home=home))) as opened:
        page = opened.page
        page.wait_for_selector("body.drawn")
        assert set(page.locator(".card .given").all_inner_texts()) == set(CLASSES)
        assert FILE in page.inner_text(".card small")
        assert LOSS_FILE in page.text_content("pre") and AXIS in page.inner_text("#answer")
        assert page.locator("main a, main i, main u, img:not([src^='data:'])").count() == 0
        matrix = page.locator("[data-id=noise-matrix]")
        assert {tick[:15] for tick in matrix.locator("g.ytick").all_text_contents()} == {
            name[:15] for name in CLASSES
        }
        matrix.hover()
        tip = matrix.locator(".hovertext").text_content()
        assert any(name[:15] in tip for name in CLASSES)
        assert matrix.locator("a").count() == 0

        for key in ("surface-nce_rce-k-c", "noise-matrix"):
            with page.expect_download() as download:
                page.locator(f"figure:has([data-id={key}]) button").click()
            assert download.value.suggested_filename == f"rich-{key}.svg"
            svg = ElementTree.parse(download.value.path()).getroot()
            assert (svg.get("width"), svg.get("height")) == ("560", "420")
            if key.startswith("surface"):
                assert "k (log scale)" in svg.itertext() and svg.find(".//{*}image") is None
        assert opened.problems == []


def test_report_from_postgresql_draws_figures(browser, postgres_url, tmp_path):
    run_in_process(TINY, tmp_path, postgres_url)
    html = tuner.report_page("tiny", home=tmp_path, db=postgres_url)
    assert postgres_url.split(":")[2].split("@")[0] not in html
    with open_page(browser, save_page(tmp_path, html)) as opened:
        opened.page.wait_for_selector("body.drawn")
        marks = count_plot_marks(opened.page, ".plot")
        assert len(marks) == 10 and all(marks)
        assert opened.problems == []


def test_report_of_running_study_renders_at_every_step(tmp_path):
    pages = []
    run_with_callback(
        TINY,
        tmp_path,
        lambda: pages.append(strip_scripts(tuner.report_page("tiny", home=tmp_path))),
    )
    assert "No trial has ended." in pages[0] and 'class="plot"' not in pages[0]
    assert "Best so far" in pages[-1] and "surface-alpha-alpha" in pages[-1]
    assert all("snapshot" in page and "Train with" not in page for page in pages)


def test_report_with_only_diverged_trials_says_so(browser, tmp_path):
    losses = [*TINY["losses"], {"name": "nce_rce", "grid": {"k": [1, 2], "c": [0.8, 0.9]}}]
    with pytest.raises(tuner.StudyError):
        run_in_process(TINY | {"losses": losses, "training": {"epochs": 2, "lr": 1e30}}, tmp_path)
    with open_page(
        browser, save_page(tmp_path, tuner.report_page("tiny", home=tmp_path))
    ) as opened:
        opened.page.wait_for_selector("body.drawn")
        assert "all diverged or failed" in opened.page.inner_text("h1")
        assert opened.page.locator(".code").count() == 0
        assert set(opened.page.locator(".legendtext").all_text_contents()) == {"diverged"}
        assert opened.problems == []


def test_report_does_not_run_edited_or_missing_loss_file(tmp_path):
    file = tmp_path / "loss.py"
    file.write_text(USER_LOSS)
    run_in_process(TINY | {"losses": [f"{file}:mine"]}, tmp_path)
    assert "is left out" not in strip_scripts(tuner.report_page("tiny", home=tmp_path))
    file.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{USER_LOSS}")
    assert "was edited after the study ran" in strip_scripts(
        tuner.report_page("tiny", home=tmp_path)
    )
    assert not (tmp_path / "ran").exists()
    file.unlink()
    page = strip_scripts(tuner.report_page("tiny", home=tmp_path))
    assert "cannot be read" in page and "surface-mine-a" in page


def test_report_without_cache_or_noise_file_omits_dependent_parts(writable_home):
    shutil.rmtree(writable_home / "cache")
    reader.get_study(Database(home=writable_home), "rich").directory.noise.write_bytes(b"cut short")
    page = strip_scripts(tuner.report_page("rich", home=writable_home))
    assert "Left out the images of the label review" in page and "Left out the noise matrix" in page
    assert page.count('class="plot"') == len(FIGURES) - 1


def test_report_without_confirm_result_names_the_file(writable_home):
    snapshot = reader.get_study(Database(home=writable_home), "rich")
    (
        file := snapshot.directory.get_result_path(
            results.select_best_trials(snapshot, "ce")[0].key
        )
    ).unlink()
    with pytest.raises(tuner.StudyError, match=file.name):
        tuner.report_page("rich", home=writable_home)


def test_report_command_writes_page_and_rejects_unknown_study(home, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_HOME", str(home))

    def run_report_command(name):
        command = [sys.executable, "-m", "tuner", "report", name, "-o", tmp_path / "out.html"]
        return subprocess.run(command, capture_output=True, text=True)

    assert run_report_command("rich").returncode == 0
    refused = run_report_command("rick")
    assert refused.returncode == 2 and "rich" in refused.stderr
    assert (tmp_path / "out.html").read_text(encoding="utf-8") == tuner.report_page("rich")
