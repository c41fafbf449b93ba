import numpy as np

from tests.browser import open_page
from tuner import fileio
from tuner.report import html
from tuner.report.figures import diagnostics
from tuner.report.figures.context import FigureContext


def test_draw_noise_matrix_shows_measured_counts(snapshot):
    counts = np.diag([8.0] * 9 + [0])
    counts[0, 1] = 2
    fileio.write_archive(
        snapshot.directory.noise, {"matrix": np.full((10, 10), 0.1), "counts": counts}, {}
    )
    (plot,) = diagnostics.draw_noise_matrix(FigureContext(snapshot, "finished", []))
    assert plot.traces[0]["z"][0] == [80, 20] + [0] * 8
    assert plot.traces[0]["z"][9] == [None] * 10


def test_draw_noise_matrix_without_counts_is_titled_smoothed(snapshot):
    fileio.write_archive(snapshot.directory.noise, {"matrix": np.full((10, 10), 0.1)}, {})
    (plot,) = diagnostics.draw_noise_matrix(FigureContext(snapshot, "finished", []))
    assert plot.title == "Smoothed noise model" and "texttemplate" not in plot.traces[0]


def test_noise_matrix_ticks_match_numeric_class_names(browser, snapshot, tmp_path):
    class_names = snapshot.metadata.data.classes = [str(number) for number in range(1, 11)]
    (tmp_path / "report.html").write_text(
        html.render_report(FigureContext(snapshot, "finished", [])), "utf-8"
    )
    with open_page(browser, (tmp_path / "report.html").as_uri()) as opened:
        opened.page.wait_for_selector("body.drawn")
        ticks = opened.page.locator("[data-id=noise-matrix] .xtick text").all()
        ticks.sort(key=lambda tick: tick.bounding_box()["x"])
        assert [tick.text_content() for tick in ticks] == class_names
        assert len({tick.bounding_box()["x"] for tick in ticks}) == len(class_names)
