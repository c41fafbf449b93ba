"""Figures of validation accuracy over one parameter (curves) or two (planes)."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from tuner.report.figures.style import (
    BLUE,
    GRAY,
    GREEN,
    TEXT_COLOR,
    VERMILION,
    Plot,
    Trace,
    escape_label,
    make_axis,
    make_band,
    make_error_bars,
    make_hover,
    make_scatter,
)
from tuner.report.figures.surface_data import (
    BEST_MARKER,
    STAGE_SYMBOLS,
    AxisScale,
    FamilyPlotData,
    get_validation_accuracy,
)
from tuner.report.text import format_params
from tuner.trial import Params, TrialRecord

_CAPTION = (
    "Search trials run on one seed. Confirmed settings show each fresh seed, with the mean and "
    "standard deviation; the gray band is cross-entropy's."
)
_CURVE_FIT_NOTE = (
    " The blue line is a Gaussian-process fit, not a measurement, with ±2 standard deviations; it "
    "holds any other parameter at its best value."
)
_PLANE_FIT_NOTE = (
    "Markers are measured trials. The background is a Gaussian-process fit, not a measurement, and "
    "dotted lines give its standard deviation."
)


def draw_curve(data: FamilyPlotData, scale: AxisScale) -> Plot:
    """Return the validation accuracy along the parameter of `scale`."""

    def get_coordinates(trial: TrialRecord) -> tuple[float, float]:
        return scale.get_position(trial.params), get_validation_accuracy(trial)

    fit = list(_draw_fitted_curve(data, scale))
    traces = [*_draw_baseline(data, scale), *(fit or [_draw_search_line(data, scale)])]
    marker: Trace = {"symbol": "circle-open", "color": GRAY, "size": 6}
    traces += _draw_trials(data, "other recipes", data.other_trials, get_coordinates, marker)
    for (stage, symbol), color in zip(STAGE_SYMBOLS.items(), (BLUE, GREEN), strict=True):
        marker = {"symbol": symbol, "color": color, "size": 8}
        traces += _draw_trials(
            data, stage, data.get_complete_trials(stage), get_coordinates, marker
        )
    traces += data.draw_landmarks(lambda params, value: (scale.get_position(params), value))
    marker = {"color": TEXT_COLOR, "size": 4, "opacity": 0.55}
    traces += _draw_trials(
        data, "confirm", data.get_complete_trials("confirm"), get_coordinates, marker
    )
    traces += _draw_finalists(data, scale)
    x_axis = scale.make_layout(data.get_broad_settings())
    y_axis = make_axis(data.context.format_metric_title("validation"))
    layout = {"xaxis": x_axis, "yaxis": y_axis, "showlegend": True}
    caption = _CAPTION + _CURVE_FIT_NOTE * bool(fit)
    if incomplete := list(
        data.draw_incomplete_trials(lambda trial: (scale.get_position(trial.params), 0))
    ):
        # Use a separate axis: any height on the main axis would be read as an accuracy.
        traces += [trace | {"yaxis": "y2"} for trace in incomplete]
        x_axis["anchor"], y_axis["domain"] = "y2", [0.1, 1]
        layout["yaxis2"] = {"domain": [0, 0.08], "visible": False, "fixedrange": True}
        caption += " Trials without a result are marked along the bottom."
    if len(data.scales) > 1:
        caption = "The other parameters vary too. " + caption
    caption += data.format_notes()
    plot_id = f"surface-{data.family}-{scale.name}"
    title = f"{data.family}: {data.context.score_name} along {scale.symbol}"
    return Plot(plot_id, "surfaces", title, caption, traces, layout, data.family)


def _draw_trials(
    data: FamilyPlotData,
    name: str,
    trials: list[TrialRecord],
    get_coordinates: Callable[[TrialRecord], tuple[float, float]],
    marker: Trace,
) -> Iterator[Trace]:
    if trials:
        x, y = zip(*map(get_coordinates, trials), strict=True)
        hover = make_hover(map(data.describe_trial, trials))
        yield make_scatter(name, x, y, marker=marker, **hover)


def _draw_fitted_curve(data: FamilyPlotData, scale: AxisScale) -> Iterator[Trace]:
    points: list[Params] = [{scale.name: value} for value in scale.sample_values(40)]
    if fit := data.predict_scores(points):
        x, (mean, std) = list(map(scale.get_position, points)), fit
        low, high = (mean - 2 * std).tolist(), (mean + 2 * std).tolist()
        yield make_band(x, low, high, BLUE, legendgroup="fit")
        line = {"color": BLUE, "width": 1.5, "shape": "spline"}
        yield make_scatter(
            "fit", x, mean.tolist(), "lines", line=line, legendgroup="fit", hoverinfo="skip"
        )


def _draw_fitted_plane(data: FamilyPlotData, x: AxisScale, y: AxisScale) -> Iterator[Trace]:
    """Yield filled contours of the fit's mean, and contour lines of its standard deviation."""
    x_values, y_values = x.sample_values(20), y.sample_values(20)
    points: list[Params] = [{x.name: a, y.name: b} for b in y_values for a in x_values]
    if min(len(x_values), len(y_values)) < 2 or not (fit := data.predict_scores(points)):
        return
    mean, std = (values.reshape(len(y_values), -1).tolist() for values in fit)
    grid = {
        "type": "contour",
        "x": [x.get_position({x.name: value}) for value in x_values],
        "y": [y.get_position({y.name: value}) for value in y_values],
        "legendgroup": "fit",
    }
    yield grid | {
        "name": "fit",
        "z": mean,
        "customdata": std,
        "showscale": False,
        "line": {"width": 0},
        "opacity": 0.75,
        "showlegend": True,
        "hovertemplate": "fit: %{z:.4g} ± %{customdata:.2g}<extra></extra>",
    }
    yield grid | {
        "name": "standard deviation of the fit",
        "z": std,
        "ncontours": 4,
        "showscale": False,
        "contours": {"coloring": "none", "showlabels": True, "labelfont": {"color": "white"}},
        "line": {"color": "white", "dash": "dot", "width": 1},
        "showlegend": False,
        "hoverinfo": "skip",
    }


def _draw_search_line(data: FamilyPlotData, scale: AxisScale) -> Trace:
    """Return a line through adjacent settings, with gaps at trials without a result.

    It is empty for a family with several parameters, whose adjacent settings lie on no one slice.
    """
    trials = [
        trial for trial in data.trials if trial.stage in STAGE_SYMBOLS and len(data.scales) == 1
    ]
    trials.sort(key=lambda trial: scale.get_position(trial.params))
    x = [scale.get_position(trial.params) for trial in trials]
    y = [get_validation_accuracy(trial) if trial.state == "complete" else None for trial in trials]
    line = {"color": BLUE, "width": 1}
    return make_scatter("search", x, y, "lines", line=line, hoverinfo="skip", showlegend=False)


def _draw_baseline(data: FamilyPlotData, scale: AxisScale) -> Iterator[Trace]:
    if mean_std := data.context.result.baseline.validation:
        ends, mean = scale.get_range(), mean_std.mean
        yield make_band(ends, [mean - mean_std.std] * 2, [mean + mean_std.std] * 2, GRAY)
        line = {"color": GRAY, "dash": "dash", "width": 1.5}
        yield make_scatter("cross-entropy", ends, [mean] * 2, "lines", line=line, hoverinfo="skip")


def _draw_finalists(data: FamilyPlotData, scale: AxisScale) -> Iterator[Trace]:
    best = data.get_best_setting()
    others = [
        finalist for finalist in data.get_confirmed_settings() if not best or finalist[0] != best[0]
    ]
    dash = {"symbol": "line-ew-open", "size": 12, "color": TEXT_COLOR, "line": {"width": 2}}
    groups = [("finalist", others, dash, TEXT_COLOR)]
    if best:
        name = data.context.describe_best_setting(data.family)
        groups.append((name, [best], BEST_MARKER, VERMILION))
    for name, settings, marker, color in groups:
        if settings:
            yield make_scatter(
                name,
                [scale.get_position(params) for params, _ in settings],
                [mean_std.mean for _, mean_std in settings],
                marker=marker,
                error_y=make_error_bars([mean_std.std for _, mean_std in settings], color),
                **make_hover(
                    f"{format_params(params)}\n{data.context.format_score(mean_std)}"
                    for params, mean_std in settings
                ),
            )


# Accuracies more than this many points below the best can have one color, to keep the contrast.
_MIN_COLOR_RANGE = 5
_MAX_LARGE_MARKERS = 200


def draw_plane(data: FamilyPlotData, x: AxisScale, y: AxisScale) -> Plot:
    """Return the validation accuracy, as color, over the parameters of `x` and `y`."""

    def locate_setting(params: Params) -> tuple[float, float]:
        return x.get_position(params), y.get_position(params)

    def get_coordinates(trial: TrialRecord) -> tuple[float, float]:
        return locate_setting(trial.params)

    ranked_trials = sorted(data.get_complete_trials(), key=get_validation_accuracy)
    best_by_point = {get_coordinates(trial): trial for trial in ranked_trials}
    fit = list(_draw_fitted_plane(data, x, y))
    tiles = [] if fit else list(_draw_tiles(data, best_by_point, x, y))
    traces = [*fit, *tiles]
    marker: Trace = {"symbol": "circle-open", "color": TEXT_COLOR, "size": 6}
    traces += _draw_trials(data, "other recipes", data.other_trials, get_coordinates, marker)
    for stage, symbol in STAGE_SYMBOLS.items():
        if trials := [trial for trial in best_by_point.values() if trial.stage == stage]:
            small = len(best_by_point) > _MAX_LARGE_MARKERS or (tiles and stage == "broad")
            marker = {
                "symbol": symbol,
                "size": 7 if small else 13,
                "color": list(map(get_validation_accuracy, trials)),
                "coloraxis": "coloraxis",
                "line": {"color": "white" if small else TEXT_COLOR, "width": 1},
            }
            traces += _draw_trials(data, stage, trials, get_coordinates, marker)
    traces += data.draw_incomplete_trials(get_coordinates)
    traces += data.draw_landmarks(lambda params, _: locate_setting(params))
    caption = _PLANE_FIT_NOTE if fit else "Each color is one trial; blank areas were not tried."
    if best := data.get_best_setting():
        params, mean_std = best
        name = data.context.describe_best_setting(data.family)
        setting, score = format_params(params), data.context.format_score(mean_std)
        best_x, best_y = locate_setting(params)
        hover = make_hover([f"{setting}\n{score}"])
        traces.append(make_scatter(name, [best_x], [best_y], marker=BEST_MARKER, **hover))
        caption += f" The star, at {setting}, scores {score}"
        caption += f" over {mean_std.n} fresh seeds." if mean_std.n > 1 else "."
    if len(data.scales) > 2:
        caption += " Where trials differ only in other parameters, the best is shown."
    grid = data.get_broad_settings()
    layout = {"xaxis": x.make_layout(grid), "yaxis": y.make_layout(grid), "showlegend": True}
    if scores := [get_validation_accuracy(trial) for trial in best_by_point.values()]:
        fitted_scores = [score for trace in fit[:1] for row in trace["z"] for score in row]
        layout["coloraxis"] = color_axis = _make_color_axis(data, scores + fitted_scores)
        if fit:
            # A contour trace on the markers' color axis would replace the color bar by its levels.
            low, high = color_axis["cmin"], color_axis["cmax"]
            levels = {"start": low, "end": high, "size": (high - low) / 20}
            fit[0] |= {"colorscale": "Viridis", "zmin": low, "zmax": high, "contours": levels}
    caption += data.format_notes()
    plot_id = f"surface-{data.family}-{x.name}-{y.name}"
    title = f"{data.family}: {data.context.score_name} over {x.symbol} and {y.symbol}"
    return Plot(plot_id, "surfaces", title, caption, traces, layout, data.family)


def _draw_tiles(
    data: FamilyPlotData,
    best_by_point: dict[tuple[float, float], TrialRecord],
    x: AxisScale,
    y: AxisScale,
) -> Iterator[Trace]:
    """Yield a tile under each broad trial if they fill a grid. Bars export as vector graphics."""
    grid = data.get_broad_settings()
    tried = {(x.get_position(params), y.get_position(params)) for params in grid}
    xs = _compute_tile_spans({a for a, _ in tried}, x)
    ys = _compute_tile_spans({b for _, b in tried}, y)
    if min(len(xs), len(ys)) < 2 or len(tried) < len(xs) * len(ys):
        return
    points = [point for point in best_by_point if point in tried]
    yield {
        "type": "bar",
        "name": "tiles",
        "x": [sum(xs[a]) / 2 for a, _ in points],
        "width": [xs[a][1] - xs[a][0] for a, _ in points],
        "base": [ys[b][0] for _, b in points],
        "y": [ys[b][1] - ys[b][0] for _, b in points],
        "marker": {
            "color": [get_validation_accuracy(best_by_point[point]) for point in points],
            "coloraxis": "coloraxis",
            "line": {"color": "white", "width": 1},
        },
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _compute_tile_spans(
    positions: set[float], scale: AxisScale
) -> dict[float, tuple[float, float]]:
    """Return the interval of each position: up to the midpoints to its neighbors."""
    if not (order := sorted(positions)):
        return {}
    low, high = scale.get_range()
    margin = 0.04 * (high - low)
    midpoints = [(a + b) / 2 for a, b in pairwise(order)]
    edges = [order[0] - margin, *midpoints, order[-1] + margin]
    return {position: (edges[i], edges[i + 1]) for i, position in enumerate(order)}


def _make_color_axis(data: FamilyPlotData, values: list[float]) -> dict[str, Any]:
    baseline = data.context.result.baseline.validation
    top, is_percent = max(values), not data.context.is_trainable
    values = values + ([baseline.mean] if baseline else [])
    low, high = min(values), max(values)
    if is_percent and baseline:
        low = max(low, top - max(_MIN_COLOR_RANGE, 1.5 * (top - baseline.mean)))
    low = min(low, high - (0.4 if is_percent else 1e-3 * abs(high) or 1))
    spec = ".1f" if is_percent else ".4g"
    ticks = {value: f"{value:{spec}}" for value in (low + (high - low) * i / 4 for i in range(5))}
    if min(values) < low:
        ticks[low] = f"≤ {low:{spec}}"
    if baseline:
        ticks = {v: t for v, t in ticks.items() if abs(v - baseline.mean) > (high - low) / 12}
        ticks[baseline.mean] = f"<b>ce</b> {baseline.mean:{spec}}"
    title = escape_label(data.context.format_metric_title("validation"))
    bar = {
        "title": {"text": title, "side": "right", "font": {"size": 13}},
        "tickvals": sorted(ticks),
        "ticktext": [ticks[value] for value in sorted(ticks)],
        "ticks": "outside",
        "thickness": 12,
        "outlinewidth": 0,
        "xpad": 4,
    }
    return {"colorscale": "Viridis", "cmin": low, "cmax": high, "colorbar": bar}
