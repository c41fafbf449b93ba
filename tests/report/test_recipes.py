"""Reports of studies that tune training settings, or call a training function."""

from dataclasses import replace

import numpy as np
import pytest

import tuner
from tests.browser import count_plot_marks, open_page
from tests.report.studies import load_snapshot
from tests.studies import TINY, run_in_process
from tuner.report import console
from tuner.report.text import format_params

TUNED_SETTINGS = {
    "optimizer": ["sgd", "adamw"],
    "weight_decay": {"bounds": [1e-4, 1e-2], "scale": "log"},
}
TRAINING_FUNCTION = """
def train(trial):
    score = -0.001 * (1 + (trial.params.get("alpha", 1) - 2) ** 2) - 1e-5 * (trial.seed % 7)
    for epoch in range(trial.seed % 3):
        trial.report_score(epoch + 1, score)
    return score
"""


@pytest.fixture(scope="module", params=["adaptive", "grid"])
def tuned_home(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("tuned")
    search = TINY["search"] | {"strategy": request.param, "tune": TUNED_SETTINGS}
    nce_rce = {"name": "nce_rce", "grid": {"k": [1, 10], "c": [0.8, 0.99]}}
    study = TINY | {"search": search, "losses": [*TINY["losses"], nce_rce]}
    run_in_process(study | {"model": "mlp", "data": {"source": "digits", "limit": 600}}, home)
    return home


def test_steps_add_up_and_code_holds_the_whole_recipe(tuned_home):
    result = tuner.result("tiny", home=tuned_home)
    headings, rows = console.build_steps_table(result)
    assert [row[0] for row in rows[:2]] == ["plain cross-entropy", "tuned recipe"]
    expected = [result.untuned_baseline.test, result.baseline.test, result.best.test]
    assert [row[headings.index("test")] for row in rows] == list(map(str, expected))[: len(rows)]
    exec(console.format_code(replace(result, gain=None)), namespace := {})
    assert namespace["recipe"] == result.best.recipe
    assert result.best.training.items() <= namespace["recipe"].items()


def test_surface_is_drawn_at_one_stated_recipe(tuned_home):
    snapshot, figures = load_snapshot(tuned_home), tuner.figures("tiny", home=tuned_home)
    figure = figures["surface-alpha-alpha"]
    recipe = figure.layout.meta["caption"].partition("Drawn at the recipe ")[2].partition(". ")[0]
    expected = [
        trial.result.validation
        for trial in snapshot.trials
        if trial.family == "alpha" and trial.stage != "confirm"
        if recipe == format_params({k: v for k, v in trial.params.items() if k != "alpha"})
    ]
    plotted = [y for trace in figure.data if trace.name in ("broad", "narrow") for y in trace.y]
    assert recipe and sorted(plotted) == sorted(expected)
    assert figures["surface-ce-optimizer"].layout.xaxis.ticktext == ("adamw", "sgd")


def test_only_adaptive_search_has_a_fit_and_it_is_marked(tuned_home):
    is_adaptive = load_snapshot(tuned_home).study.search.strategy == "adaptive"
    figures = tuner.figures("tiny", home=tuned_home)
    for key in ("surface-alpha-alpha", "surface-nce_rce-k-c"):
        assert ("fit" in [trace.name for trace in figures[key].data]) == is_adaptive
        assert ("not a measurement" in figures[key].layout.meta["caption"]) == is_adaptive


def test_trainable_report_keeps_the_score_unit(browser, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING_FUNCTION)
    study = {"name": "tiny", "trainable": f"{tmp_path}/train.py:train", "losses": ["alpha"]}
    result = run_in_process(study, tmp_path)
    output = console.render_result(result)
    assert "over seeds only" in output and "points" not in output and "(%)" not in output
    assert np.isclose(result.baseline.validation.mean, -0.002, atol=1e-4) and "-0.0020" in output
    (tmp_path / "report.html").write_text(tuner.report_page("tiny", home=tmp_path), "utf-8")
    with open_page(browser, (tmp_path / "report.html").as_uri()) as opened:
        opened.page.wait_for_selector("body.drawn")
        assert all(count_plot_marks(opened.page, ".plot")) and opened.problems == []
        assert "accuracy" not in opened.page.inner_text("main").lower()


def test_fitted_surfaces_draw_in_the_browser(browser, tuned_home, tmp_path):
    (tmp_path / "report.html").write_text(tuner.report_page("tiny", home=tuned_home), "utf-8")
    with open_page(browser, (tmp_path / "report.html").as_uri()) as opened:
        opened.page.wait_for_selector("body.drawn")
        assert all(count_plot_marks(opened.page, ".plot")) and opened.problems == []
