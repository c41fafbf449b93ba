import json
import math
import statistics
from dataclasses import replace

import numpy as np
import optuna
import pytest

import tuner
from tests.report.studies import AXIS, CLASSES, FIGURES
from tuner import fileio
from tuner.analysis import results, sweep
from tuner.data.dataset import Dataset
from tuner.report.figures import diagnostics, registry
from tuner.report.figures.context import FigureContext
from tuner.store import reader
from tuner.store.database import Database
from tuner.store.records import AxisRecord
from tuner.trial import TrialResult

POSITIONS = {
    "alpha": lambda v: -1 / v,
    "k": math.log,
    "c": lambda v: math.log(v / (1 - v)),
    "lambda_2": lambda v: math.asinh(10 * v),
    "lambda_3": lambda v: math.asinh(10 * v),
    AXIS: float,
}


@pytest.fixture
def figures(home):
    return tuner.figures("rich", home=home)


@pytest.fixture
def snapshot(home):
    return reader.get_study(Database(home=home), "rich")


def load_trials(home, family, *stages):
    """Return the trials as stock Optuna reads them."""
    study = optuna.load_study(study_name=f"rich/{family}", storage=f"sqlite:///{home}/studies.db")
    return [t for t in study.trials if t.user_attrs["stage"] in stages and t.value is not None]


def load_winner_trials(home, family_result):
    return [
        t
        for t in load_trials(home, family_result.family, "confirm")
        if t.params == family_result.params
    ]


def get_trace(figure, name):
    (trace,) = [trace for trace in figure.data if trace.name == name]
    return trace


def get_points(figure, *names, with_color=False):
    return sorted(
        point
        for trace in figure.data
        if trace.name in names
        for point in zip(
            trace.x, trace.y, *([trace.marker.color] if with_color else []), strict=True
        )
    )


def test_figures_of_full_study_are_complete(figures):
    assert set(figures) == FIGURES
    assert all(f.layout.title.text and f.layout.meta["caption"] for f in figures.values())


@pytest.mark.parametrize(
    ("family", "axis"),
    [
        ("alpha", "alpha"),
        ("nce_rce", "k"),
        ("nce_rce", "c"),
        ("moments", "lambda_3"),
        ("mine", AXIS),
    ],
)
def test_draw_curve_matches_the_database(home, figures, family, axis):
    figure, position = figures[f"surface-{family}-{axis}"], POSITIONS[axis]
    for stage in ("broad", "narrow", "confirm"):
        stored = sorted(
            (position(t.params[axis]), t.value) for t in load_trials(home, family, stage)
        )
        np.testing.assert_allclose(get_points(figure, stage), stored, atol=1e-12)
    assert get_points(figure, "broad") and get_points(figure, "confirm")
    ticks = [float(text.replace("−", "-")) for text in figure.layout.xaxis.ticktext]
    assert figure.layout.xaxis.tickvals == pytest.approx([position(tick) for tick in ticks])


@pytest.mark.parametrize(
    ("family", "x", "y"), [("nce_rce", "k", "c"), ("moments", "lambda_2", "lambda_3")]
)
def test_draw_plane_matches_the_database(home, figures, family, x, y):
    stored = sorted(
        (POSITIONS[x](t.params[x]), POSITIONS[y](t.params[y]), t.value)
        for t in load_trials(home, family, "broad", "narrow")
    )
    plotted = get_points(figures[f"surface-{family}-{x}-{y}"], "broad", "narrow", with_color=True)
    assert len(stored) >= 3
    np.testing.assert_allclose(plotted, stored, atol=1e-12)


def test_tiles_match_broad_trials(figures):
    figure = figures["surface-nce_rce-k-c"]
    tiles, broad = get_trace(figure, "tiles"), get_points(figure, "broad", with_color=True)
    assert len(tiles.x) == len(broad) == 4
    for x, width, base, height, value in zip(
        tiles.x, tiles.width, tiles.base, tiles.y, tiles.marker.color, strict=True
    ):
        under = [v for a, b, v in broad if abs(a - x) < width / 2 and base < b < base + height]
        assert under == [value]
    assert "tiles" not in [t.name for t in figures["surface-moments-lambda_2-lambda_3"].data]


def test_draw_curve_marks_best_default_and_baseline(home, figures):
    result, figure = tuner.result("rich", home=home), figures["surface-alpha-alpha"]
    family_result = next(item for item in result.families if item.family == "alpha")
    values = [trial.value for trial in load_winner_trials(home, family_result)]
    star = get_trace(figure, "winner" if family_result == result.best else "family's best")
    assert star.x == (-1 / family_result.params["alpha"],)
    assert star.y[0] == pytest.approx(statistics.fmean(values))
    assert star.error_y.array[0] == pytest.approx(statistics.stdev(values))
    assert get_trace(figure, "published default").x == (-1 / 3,)
    baseline = statistics.fmean(trial.value for trial in load_trials(home, "ce", "confirm"))
    assert get_trace(figure, "cross-entropy").y == pytest.approx([baseline] * 2)


def test_draw_curve_puts_diverged_trial_on_separate_axis(figures):
    figure = figures[f"surface-mine-{AXIS}"]
    assert (get_trace(figure, "diverged").x, get_trace(figure, "diverged").yaxis) == ((0.9,), "y2")
    assert dict(get_points(figure, "search"))[0.9] is None


def test_comparison_figures_match_the_result(home, figures):
    for family_result in tuner.result("rich", home=home).families:
        gain = get_trace(figures["gain"], family_result.family)
        ends = gain.x[0] - gain.error_x.arrayminus[0], gain.x[0] + gain.error_x.array[0]
        assert (gain.x[0], *ends) == pytest.approx(
            (family_result.gain.mean, family_result.gain.low, family_result.gain.high)
        )
        assert figures["gain"].layout.yaxis.ticktext[gain.y[0]] == family_result.family
        stored = [
            trial.user_attrs["outcome"]["test"] for trial in load_winner_trials(home, family_result)
        ]
        assert sorted(get_trace(figures["accuracy"], f"{family_result.family} seeds").x) == sorted(
            stored
        )
        errors = get_trace(figures["corruptions"], family_result.family).x
        assert (len(errors), np.mean(errors)) == (15, pytest.approx(family_result.mce.mean))


def test_learning_figures_match_the_database(home, figures):
    for family_result in tuner.result("rich", home=home).families:
        curves = [
            [t.intermediate_values[e] for e in (1, 2, 3, 4)]
            for t in load_winner_trials(home, family_result)
        ]
        assert get_trace(figures["learning-curves"], family_result.family).y == pytest.approx(
            np.mean(curves, 0)
        )
    searched, line = (
        load_trials(home, "nce_rce", "broad", "narrow"),
        get_trace(figures["best-so-far"], "nce_rce"),
    )
    assert line.x[-1] == 4 * len(searched)
    assert list(line.y) == [max(t.value for t in searched[: spent // 4]) for spent in line.x]


def test_draw_noise_rates_shows_published_figures(home, snapshot):
    sweep_results = sweep.load_sweep_results(Database(home=home), "rich")
    sweep_results[0] = replace(sweep_results[0], published=sweep.PublishedResult(12.5, 0.5, {}))
    (plots,) = [
        p
        for p in registry.draw_figures(FigureContext(snapshot, "finished", sweep_results))[0]
        if p.id == "noise-rate"
    ]
    traces = {trace["name"]: trace for trace in plots.traces}
    assert traces["alpha"]["x"] == [0, 0.5]
    assert traces["alpha"]["y"] == [
        result.ours.mean for result in sweep_results if result.family == "alpha"
    ]
    assert traces["ce, published"]["y"] == [12.5]


def test_regenerated_corruptions_are_named_in_axis_titles(figures):
    assert "regenerated" in figures["corruptions"].layout.xaxis.title.text
    assert "regenerated" in figures["noise-rate"].layout.yaxis.title.text


def test_draw_histograms_uses_the_given_label(snapshot, figures):
    labels = Dataset.load(snapshot.directory.dataset).train.labels
    arrays, _ = fileio.read_archive(
        snapshot.directory.get_result_path(results.select_best_trials(snapshot, "alpha")[0].key)
    )
    full = np.zeros((len(labels), len(CLASSES)), np.float32)
    np.put_along_axis(
        full, arrays["train_top_class"].astype(int), arrays["train_top_probability"], 1
    )
    is_given = np.eye(len(CLASSES), dtype=bool)[labels]
    for key, values in (("label", full[is_given]), ("other", np.where(is_given, 0, full).max(1))):
        expected = 100 * np.histogram(values, np.linspace(0, 1, 21))[0] / len(labels)
        assert get_trace(figures[f"{key}-probability"], "alpha").y[:-1] == pytest.approx(expected)


def test_noise_matrix_rows_are_true_classes(writable_home):
    directory = reader.get_study(Database(home=writable_home), "rich").directory
    matrix = np.array([[0.9, 0.1, 0], [0, 0.6, 0.4], [0, 0, 1]])
    fileio.write_archive(directory.noise, {"matrix": matrix}, {})
    figure = tuner.figures("rich", home=writable_home)["noise-matrix"]
    np.testing.assert_allclose(figure.data[0].z, 100 * matrix)
    assert figure.layout.yaxis.title.text.startswith("True")


def test_large_noise_matrix_shows_noisiest_classes(writable_home, monkeypatch):
    monkeypatch.setattr(diagnostics, "MAX_MATRIX_CLASSES", 2)
    directory = reader.get_study(Database(home=writable_home), "rich").directory
    fileio.write_archive(directory.noise, {"matrix": np.diag([0.7, 0.9, 0.5])}, {})
    figure = tuner.figures("rich", home=writable_home)["noise-matrix"]
    assert np.diag(figure.data[0].z).tolist() == [70, 50]
    assert "2 noisiest of 3" in figure.layout.meta["caption"]


def test_loss_weights_and_shapes_match_formulas(home, figures):
    family_results = {
        family_result.family: family_result
        for family_result in tuner.result("rich", home=home).families
    }
    q, p = family_results["mine"].params[AXIS], np.exp(-diagnostics.CROSS_ENTROPY_GRID)
    assert diagnostics.compute_loss_weights(
        family_results["mine"], np.ones(9), 10
    ) == pytest.approx(p**q, abs=1e-4)
    curve = get_trace(figures["loss-shapes"], "mine")
    assert curve.y == pytest.approx((1 - np.array(curve.x) ** q) / q, rel=0.01)
    moments = replace(family_results["moments"], loss_args={"lambdas": [1, -0.5]})
    expected = np.maximum(1 - 0.5 * (diagnostics.CROSS_ENTROPY_GRID - 1), 0)
    assert diagnostics.compute_loss_weights(moments, np.ones(255), 10) == pytest.approx(
        expected, abs=0.01
    )


def test_moments_cutoff_is_where_weight_reaches_zero(snapshot):
    context = FigureContext(snapshot, "finished", [])
    context.family_results["moments"] = replace(
        context.family_results["moments"], loss_args={"lambdas": [1, -0.5, 0]}
    )
    context.ranked_families.sort(key=lambda family: family != "moments")
    _, plots = diagnostics.draw_loss_shapes(context)
    (trace,) = [trace for trace in plots.traces if trace["name"].startswith("moments")]
    cutoff = plots.layout["shapes"][0]["x0"]
    assert trace["x"][trace["y"].index(0)] == pytest.approx(cutoff, abs=0.2)
    assert "λ̃ = (1, -0.5, 0)" in plots.caption and f"cut-off ℓ = {cutoff:.2f}" in plots.caption


def test_three_axes_give_a_plane_per_pair_with_best_trials(snapshot):
    axes = [AxisRecord(name=name, scale="linear", searched=True) for name in "abc"]
    family_record = snapshot.metadata.families["alpha"].model_copy(
        update={"axes": axes, "finalists": [], "peaks": []}
    )
    metadata = snapshot.metadata.model_copy(
        update={"families": snapshot.metadata.families | {"alpha": family_record}}
    )
    trials = [trial for trial in snapshot.trials if trial.family != "alpha"]
    for a, b, c, value in ((0, 0, 0, 50.0), (0, 0, 1, 70.0), (1, 1, 0, 60.0)):
        keys = {"family": "alpha", "params": {"a": a, "b": b, "c": c}}
        trials.append(replace(trials[0], **keys, result=TrialResult("complete", validation=value)))
    plots = {
        p.id: p
        for p in registry.draw_surfaces(
            FigureContext(replace(snapshot, metadata=metadata, trials=trials), "running", [])
        )
    }
    assert {f"surface-alpha-{pair}" for pair in ("a-b", "a-c", "b-c")} <= plots.keys()
    broad = plots["surface-alpha-a-b"].traces[0]
    assert dict(zip(broad["x"], broad["marker"]["color"], strict=True)) == {0: 70, 1: 60}


def test_names_are_escaped_in_figures(figures):
    for figure in figures.values():
        spec = json.loads(figure.to_json())
        del spec["layout"]["meta"], spec["layout"]["uirevision"]
        assert not any(
            tag in json.dumps(spec) for tag in ("<a ", "<img", "<i>", "<b>&", "</script")
        )


def test_visible_lines_differ_in_dash_and_color(figures):
    lines = [trace.line for trace in figures["learning-curves"].data if trace.mode == "lines"]
    assert len({line.dash for line in lines}) == len({line.color for line in lines}) == 5
