"""Figures that compare the loss families."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tuner.report.figures.context import FigureContext
from tuner.report.figures.style import (
    Plot,
    escape_label,
    make_axis,
    make_band,
    make_error_bars,
    make_hover,
    make_reference_line,
    make_scatter,
)
from tuner.report.figures.surface_data import get_validation_accuracy
from tuner.report.text import format_params
from tuner.trial import BASELINE_FAMILY


def draw_gains(context: FigureContext) -> Iterator[Plot]:
    """Yield each family's gain over cross-entropy, with its confidence interval."""
    results = context.family_results
    gains = {family: gain for family in context.ranked_families if (gain := results[family].gain)}
    if not gains:
        return
    traces = []
    for index, (family, gain) in enumerate(gains.items()):
        bars = {}
        if gain.low is not None and gain.high is not None:
            above, below = gain.high - gain.mean, gain.mean - gain.low
            bars = make_error_bars([above], context.get_color(family), arrayminus=[below])
        marker, hover = context.make_marker(family, size=12), make_hover([f"{family}: {gain}"])
        traces.append(
            make_scatter(family, [gain.mean], [index], marker=marker, error_x=bars, **hover)
        )
    uncertainty = "on one seed, which gives no interval"
    if any(gain.verdict for gain in gains.values()):
        uncertainty = "with a 95% interval over seeds"
        uncertainty += " only" if context.is_trainable else " and test samples"
    title = "Gain in " + context.format_metric_title("test").lower().replace("(%)", "(points)")
    caption = f"Each family's best setting, {uncertainty}. "
    if not context.is_trainable:
        caption += "Validation chose the settings and their order."
    layout = _make_category_layout(list(gains), make_axis(title, rangemode="tozero"))
    layout["shapes"] = [make_reference_line("x", 0)]
    yield Plot("gain", "answer", "Gain over cross-entropy", caption, traces, layout)


def draw_accuracies(context: FigureContext) -> Iterator[Plot]:
    """Yield the accuracy of each family's best setting, by seed."""
    if not context.family_results:
        return
    # Search trials never see the test set. Until the study ends, some families have only those.
    results = context.family_results
    families = context.ranked_families + [BASELINE_FAMILY] * (BASELINE_FAMILY in results)
    tested = [family for family in families if results[family].test]
    split = "validation"
    if tested == families or (tested and context.state == "finished"):
        split, families = "test", tested
    spec = context.snapshot.metadata.spec
    keeps_best_epoch = split == "test" and spec["training"]["keep"] == "best"
    traces = []
    for index, family in enumerate(families):
        result, trials = results[family], context.best_trials[family]
        color = context.get_color(family)
        mean_std, seeds = getattr(result, split), [getattr(trial.result, split) for trial in trials]
        seed_marker = {"color": color, "size": 5, "opacity": 0.6}
        hover = make_hover(
            f"seed {trial.seed}: {context.format_score(v)}"
            for trial, v in zip(trials, seeds, strict=True)
        )
        positions = [index - 0.2] * len(trials)
        traces.append(
            make_scatter(f"{family} seeds", seeds, positions, marker=seed_marker, **hover)
        )
        means = [(family, mean_std, float(index), context.make_marker(family, size=11))]
        if keeps_best_epoch and result.test_last_epoch:
            hollow = context.make_hollow_marker(family)
            means.append((f"{family}, last epoch", result.test_last_epoch, index + 0.2, hollow))
        for name, value, position, marker in means:
            bars = make_error_bars([value.std], color)
            hover = make_hover([f"{name}: {context.format_score(value)}"])
            traces.append(
                make_scatter(name, [value.mean], [position], marker=marker, error_x=bars, **hover)
            )
    caption = "Each family's best setting: its seeds, with their mean and standard deviation."
    if keeps_best_epoch:
        caption += " Filled marks keep the best validation epoch; hollow ones, the last."
    layout = _make_category_layout(families, make_axis(context.format_metric_title(split)))
    title = f"{split.capitalize()} {context.score_name} by family"
    yield Plot("accuracy", "families", title, caption, traces, layout)


def _make_category_layout(names: list[str], x_axis: dict[str, Any]) -> dict[str, Any]:
    """Return a layout with one row for each of `names`, from the top."""
    y_axis = {
        "tickvals": list(range(len(names))),
        "ticktext": list(map(escape_label, names)),
        "range": [len(names) - 0.5, -0.5],
        "showline": False,
        "showgrid": False,
        "ticks": "",
        "fixedrange": True,
    }
    return {"xaxis": x_axis, "yaxis": y_axis, "showlegend": False}


def draw_learning_curves(context: FigureContext) -> Iterator[Plot]:
    """Yield the validation accuracy by epoch of each family's best setting."""
    bands, lines = [], []
    for family, trials in context.best_trials.items():
        curves = [context.read_array(trial, "curve") for trial in trials]
        # Seeds of a training function can report different numbers of epochs, or none.
        if not (epoch_count := min(map(len, curves))):
            continue
        seeds = np.array([curve[:epoch_count] for curve in curves])
        epochs: list[float] = list(range(1, seeds.shape[1] + 1))
        low, high = seeds.min(0).tolist(), seeds.max(0).tolist()
        color, style = context.get_color(family), context.make_line_style(family)
        bands.append(make_band(epochs, low, high, color, **context.make_visibility(family)))
        mode = "lines" if len(epochs) > 1 else "lines+markers"
        lines.append(make_scatter(family, epochs, seeds.mean(0).tolist(), mode, **style))
    if lines:
        caption = (
            "Each family's best setting: the mean over its seeds, and their range. "
            "A curve that falls is a network learning the wrong labels."
        )
        y_axis = make_axis(context.format_metric_title("validation"))
        layout = {"xaxis": make_axis("Epoch"), "yaxis": y_axis}
        yield Plot("learning-curves", "families", "Learning curves", caption, bands + lines, layout)


def draw_best_so_far(context: FigureContext) -> Iterator[Plot]:
    """Yield each family's best validation accuracy against the epochs that its search used."""
    traces, max_epoch_count = [], 0
    # Cross-entropy has the fewest trials. It comes last, so that its line can span the others'.
    for family in reversed(context.family_results):
        epoch_count, best_by_epoch = 0, dict[int, float]()
        best = -np.inf
        for trial in sorted(context.snapshot.trials, key=lambda trial: trial.id):
            if trial.family == family and trial.stage != "confirm" and trial.result:
                epoch_count += max(trial.result.epochs, 1)
                if trial.state == "complete" and get_validation_accuracy(trial) > best:
                    best_by_epoch[epoch_count] = best = get_validation_accuracy(trial)
        if best_by_epoch:
            max_epoch_count = max(max_epoch_count, epoch_count)
            best_by_epoch[max_epoch_count if family == BASELINE_FAMILY else epoch_count] = best
            style = context.make_line_style(family, shape="hv")
            style["marker"] = context.make_marker(family, size=7)
            epochs, scores = best_by_epoch.keys(), best_by_epoch.values()
            traces.append(make_scatter(family, epochs, scores, "lines+markers", **style))
    if traces:
        yield Plot(
            "best-so-far",
            "families",
            "Best so far against training spent",
            "Each family's best search trial, in the order that they started. "
            "The best of many single seeds is optimistic, which the confirm stage corrects.",
            traces[::-1],
            {
                "xaxis": make_axis("Epochs trained in the family's search", rangemode="tozero"),
                "yaxis": make_axis(context.format_metric_title("validation")),
            },
        )


def draw_noise_rates(context: FigureContext) -> Iterator[Plot]:
    """Yield the test metric against the noise rate, if the study has a sweep."""
    if not any(sweep_result.ours for sweep_result in context.sweep_results):
        return
    traces = []
    for family in dict.fromkeys(sweep_result.family for sweep_result in context.sweep_results):
        results = [result for result in context.sweep_results if result.family == family]
        color = context.get_color(family)
        rates = [result.rate for result in results]
        means = [result.ours and result.ours.mean for result in results]
        stds = [result.ours and result.ours.std for result in results]
        style = context.make_line_style(family)
        style |= {"marker": context.make_marker(family), "error_y": make_error_bars(stds, color)}
        hover = make_hover(f"{family} {format_params(r.params)}\n{r.ours}%" for r in results)
        traces.append(make_scatter(family, rates, means, "lines+markers", **style, **hover))
        if published := {result.rate: result.published for result in results if result.published}:
            means = [figure.mean for figure in published.values()]
            style = context.make_visibility(family) | {"marker": context.make_hollow_marker(family)}
            style["error_y"] = make_error_bars([figure.std for figure in published.values()], color)
            traces.append(make_scatter(f"{family}, published", published, means, **style))
    metric = context.sweep_results[0].metric
    caption = "The mean and standard deviation over seeds, at each rate of injected noise."
    if any(sweep_result.published for sweep_result in context.sweep_results):
        caption += " Hollow marks are the published figures."
    if "regenerated" in metric:
        caption += " The corruptions are regenerated, not the published CIFAR-C files."
    axis_title = (
        context.format_metric_title("test") if metric == "accuracy" else f"Test {metric} (%)"
    )
    rates = sorted({sweep_result.rate for sweep_result in context.sweep_results})
    layout = {"xaxis": make_axis("Noise rate", tickvals=rates), "yaxis": make_axis(axis_title)}
    title = f"Test {metric} against noise rate"
    yield Plot("noise-rate", "robustness", title, caption, traces, layout)


def draw_corruptions(context: FigureContext) -> Iterator[Plot]:
    """Yield the test error under each corruption, if the study measured it."""
    families = [family for family, result in context.family_results.items() if result.mce]
    if not families:
        return
    from tuner.data.corruptions.functions import CORRUPTIONS

    names, traces = [name.replace("_", " ") for name in CORRUPTIONS], []
    for family in families:
        trials = context.best_trials[family]
        errors = np.array([context.read_array(t, "corruption_error").mean(1) for t in trials])
        std = errors.std(0, ddof=int(len(errors) > 1)).tolist()
        style = context.make_visibility(family)
        style["marker"] = context.make_marker(family, size=8)
        style |= {"showlegend": True, "orientation": "h", "offsetgroup": family}
        style["error_x"] = make_error_bars(std, context.get_color(family), width=0)
        traces.append(make_scatter(family, errors.mean(0).tolist(), names, **style))
    regenerated = context.snapshot.metadata.spec["corruptions"] == "generate"
    kind = "regenerated" if regenerated else "CIFAR-C"
    caption = "The mean over five severities, with the standard deviation over seeds."
    if regenerated:
        caption += " The corruptions are regenerated, not the published CIFAR-C files."
    layout = {
        "xaxis": make_axis(f"Test error under corruption, {kind} (%)"),
        "yaxis": {"autorange": "reversed", "dtick": 1, "tickson": "boundaries", "ticks": ""},
        "scattermode": "group",
        "scattergap": 0.3,
    }
    title = f"Error by corruption ({kind})"
    yield Plot("corruptions", "robustness", title, caption, traces, layout)
