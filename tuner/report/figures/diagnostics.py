"""Figures of loss shapes, label probabilities and the noise matrix."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from search_spaces import moment_theory
from tuner.analysis.results import FamilyResult
from tuner.errors import InputError
from tuner.fileio import read_archive
from tuner.report.figures.context import FigureContext
from tuner.report.figures.style import (
    BLUE,
    Plot,
    escape_label,
    make_axis,
    make_reference_line,
    make_scatter,
    make_translucent,
)
from tuner.trial import BASELINE_FAMILY, TrialRecord
from tuner.user_code import matches_digest

CROSS_ENTROPY_GRID = np.linspace(0.1, 12**0.5, 100) ** 2
"""Values of ℓ = −ln p, closer together where p changes fastest."""
_BATCH_SAMPLE_COUNT = 255


@dataclass(frozen=True)
class _LossShape:
    family: str
    weights: np.ndarray
    """The sample weight at each value of CROSS_ENTROPY_GRID."""
    mean_loss: float

    @property
    def scale(self) -> float:
        return float(np.abs(self.weights).max()) or 1.0


def draw_loss_shapes(context: FigureContext) -> Iterator[Plot]:
    """Yield the shape and sample weights of each tuned loss, measured by autograd."""
    shapes, remarks = [], ""
    class_count = len(context.snapshot.metadata.data.classes)
    for family, result in context.family_results.items():
        split = "train" if result.confirmed else "validation"
        trial = context.best_trials[family][0]
        probabilities = context.read_array(trial, f"{split}_label_probability")
        losses = -np.log(probabilities.astype(float).clip(1e-30, 1 - 1e-7))
        # The means of equal slices of the losses keep both their spread and their mean.
        slices = np.array_split(np.sort(losses), min(_BATCH_SAMPLE_COUNT, len(losses)))
        batch = np.array([part.mean() for part in slices])
        try:
            weights = compute_loss_weights(result, batch, class_count)
        except InputError as error:
            remarks += f" {family} is left out: {error}."
        else:
            shapes.append(_LossShape(family, weights, float(np.mean(batch))))
    if remarks and not shapes:
        raise InputError(remarks.strip(" ."))
    if shapes:
        yield _draw_shapes(context, shapes, remarks)
        yield _draw_weights(context, shapes, remarks)


def compute_loss_weights(result: FamilyResult, batch: np.ndarray, class_count: int) -> np.ndarray:
    """Return n × ∂(batch loss)/∂ℓ of one sample, for each ℓ in CROSS_ENTROPY_GRID.

    `batch` holds the cross-entropy ℓ of the other samples. The classes other than the label have
    equal probabilities. Under cross-entropy every weight is 1.

    Raises:
        InputError: If a user's loss was edited, raises, or has a non-finite gradient.
    """
    import torch

    from tuner.losses.criterion import make_loss

    if result.source and not matches_digest(result.source, result.source_digest or ""):
        raise InputError(f"{result.source} was edited after the study ran")
    loss, weights = make_loss(result.source or result.loss, **result.loss_args), []
    for cross_entropy in CROSS_ENTROPY_GRID:
        losses = torch.tensor(np.append(cross_entropy, batch)).float().requires_grad_()
        with torch.enable_grad():
            other_logit = torch.log(-torch.expm1(-losses) / (class_count - 1))
            other_logits = other_logit[:, None].expand(-1, class_count - 1)
            logits = torch.cat([-losses[:, None], other_logits], 1)
            labels = torch.zeros(len(losses), dtype=torch.long)
            try:
                (gradient,) = torch.autograd.grad(loss(logits, labels), losses)
            except Exception as error:  # A user's loss may need a GPU, or its study's batch size.
                raise InputError(f"it raised {type(error).__name__} on a trial batch") from error
        weights.append(float(gradient[0]) * len(losses))
    if not np.isfinite(weights).all():
        raise InputError("its gradient is not finite over this range")
    return np.array(weights)


def _draw_shapes(context: FigureContext, shapes: list[_LossShape], remarks: str) -> Plot:
    # Below p = 0.005 cross-entropy is so large that it would flatten the other curves.
    traces, is_visible = [], CROSS_ENTROPY_GRID < 5.3
    for shape in shapes:
        slopes = shape.weights / shape.scale
        mean_slopes = (slopes + np.append(slopes[0], slopes[:-1])) / 2
        steps = np.diff(CROSS_ENTROPY_GRID, prepend=0) * mean_slopes
        x, y = np.exp(-CROSS_ENTROPY_GRID[is_visible]).tolist(), steps.cumsum()[is_visible].tolist()
        style = context.make_line_style(shape.family)
        traces.append(make_scatter(shape.family, x, y, "lines", **style))
    return Plot(
        "loss-shapes",
        "losses",
        "Shape of each tuned loss",
        "The loss that the gradient follows: the integral of the scaled weights, from p = 1. "
        "One that stays low as p nears 0 limits what a wrong label can cost." + remarks,
        traces,
        {
            "xaxis": make_axis("Probability p of the given label", range=[-0.01, 1]),
            "yaxis": make_axis("Loss (scaled)", rangemode="tozero"),
        },
    )


def _draw_weights(context: FigureContext, shapes: list[_LossShape], remarks: str) -> Plot:
    caption = (
        "An image's gradient weight relative to cross-entropy, in a batch like those the network "
        "saw. Each curve is divided by its largest value, given in the legend."
    )
    traces, cutoff_lines = [], []
    for shape in shapes:
        name, y = f"{shape.family} (÷{shape.scale:.3g})", (shape.weights / shape.scale).tolist()
        style = context.make_line_style(shape.family)
        traces.append(make_scatter(name, CROSS_ENTROPY_GRID.tolist(), y, "lines", **style))
        if (result := context.family_results[shape.family]).loss == "moments" and not result.source:
            text, cutoff = _describe_moments(result.loss_args["lambdas"], shape.mean_loss)
            caption += f" For {shape.family}, {text}"
            if cutoff is not None and style["visible"] is True:
                color = context.get_color(shape.family)
                cutoff_lines.append(make_reference_line("x", cutoff, color, "dot"))
    x_range = [0, float(CROSS_ENTROPY_GRID[-1])]
    layout = {
        "xaxis": make_axis("Image's cross-entropy ℓ = −ln p", range=x_range),
        "yaxis": make_axis("Weight (scaled)", rangemode="tozero"),
        "shapes": cutoff_lines,
    }
    return Plot("loss-weights", "losses", "Weight of an image", caption + remarks, traces, layout)


def _describe_moments(lambdas: list[float], mean_loss: float) -> tuple[str, float | None]:
    factors = ", ".join(f"{v:.3g}" for v in moment_theory.moment_penalties(lambdas, mean_loss))
    text = (
        f"at its mean loss of {mean_loss:.2f}, the mean and the central moments have the factors "
        f"λ̃ = ({factors}), before any weight is clipped"
    )
    if len(lambdas) < 2 or any(lambdas[2:]) or not lambdas[0] > 0 > lambdas[1]:
        return f"{text}.", None
    cutoff = moment_theory.cutoff(lambdas[0], lambdas[1], mean_loss)
    return f"{text}; the weight is zero from the cut-off ℓ = {cutoff:.2f}.", cutoff


_BIN_EDGES = np.linspace(0, 1, 21)
MAX_MATRIX_CLASSES = 100
_MAX_TICK_LENGTH = 16


def draw_histograms(context: FigureContext) -> Iterator[Plot]:
    """Yield the two probability histograms of Otstot's α-loss slides."""
    results = context.family_results
    trials = {name: context.best_trials[name][0] for name in results if results[name].confirmed}
    if not trials:
        return
    # More than two histograms overlap too much, so the others start hidden.
    leader = next((name for name in context.ranked_families if name in trials), None)
    given = {
        name: context.read_array(trial, "train_label_probability") for name, trial in trials.items()
    }
    other = {name: _get_max_other_probability(context, trial) for name, trial in trials.items()}
    for key, title, probabilities, noisy_mode in (
        ("label-probability", "Probability of the given label", given, 0),
        ("other-probability", "Largest probability of another class", other, 1),
    ):
        traces = []
        for family, values in probabilities.items():
            counts, _ = np.histogram(values.clip(0, 1), _BIN_EDGES)
            percentages = (100 * np.append(counts, counts[-1]) / len(values)).tolist()
            style = context.make_line_style(family, shape="hv") | {"fill": "tozeroy"}
            style["fillcolor"] = make_translucent(context.get_color(family))
            style["visible"] = family in (BASELINE_FAMILY, leader) or "legendonly"
            traces.append(make_scatter(family, _BIN_EDGES.tolist(), percentages, "lines", **style))
        yield Plot(
            key,
            "labels",
            title,
            "Over the training images, on each family's first confirm seed. A network that resists "
            f"the noise leaves wrongly labelled images near {noisy_mode}, "
            f"and the rest near {1 - noisy_mode}.",
            traces,
            {
                "xaxis": make_axis(title, range=[0, 1]),
                "yaxis": make_axis("Training images (%)", rangemode="tozero"),
            },
        )


def _get_max_other_probability(context: FigureContext, trial: TrialRecord) -> np.ndarray:
    top = context.read_array(trial, "train_top_probability")
    top_class = context.read_array(trial, "train_top_class")[:, 0]
    return np.where(top_class == context.dataset.train.labels, top[:, 1], top[:, 0])


def draw_noise_matrix(context: FigureContext) -> Iterator[Plot]:
    """Yield the estimated noise transition matrix, if the study reports a noise rate."""
    if context.result.noise["estimate"] is None:
        return
    arrays = read_archive(context.snapshot.directory.noise)[0]
    measured = "counts" in arrays
    if measured:
        totals = arrays["counts"].sum(axis=1, keepdims=True)
        matrix = arrays["counts"] / np.where(totals > 0, totals, np.nan)
        title = "Estimated noise matrix"
        caption = (
            "Each row is a class as voted by the first trials, and shows the labels that its "
            f"images were given. Counted over the {totals.sum():,.0f} validation images with the "
            "most confident votes, with no clean label. A row with no such image is blank."
        )
    else:
        matrix, title = arrays["matrix"], "Smoothed noise model"
        caption = (
            "Each row is a true class. This study stored only the smoothed model that ranks its "
            "trials, so the cells are not measurements: all rare confusions share one value."
        )
    class_indices = np.sort(np.argsort(matrix.diagonal(), kind="stable")[:MAX_MATRIX_CLASSES])
    names = [context.snapshot.metadata.data.classes[index] for index in class_indices]
    percentages = (100 * matrix[np.ix_(class_indices, class_indices)]).round(2)
    if len(class_indices) < len(matrix):
        caption += f" These are the {len(class_indices)} noisiest of {len(matrix)} classes."
    trace = {
        "type": "heatmap",
        "x": list(map(escape_label, names)),
        "y": list(map(escape_label, names)),
        "z": [[None if np.isnan(v) else v for v in trial] for trial in percentages.tolist()],
        "hoverongaps": False,
        "zmin": 0,
        "zmax": 100,
        "colorscale": [[0, "#ffffff"], [0.15, "#bcdcf0"], [0.6, BLUE], [1, "#04304d"]],
        "colorbar": {"thickness": 12, "outlinewidth": 0, "ticksuffix": "%"},
        "hovertemplate": "true: %{y}<br>given: %{x}<br>%{z:.1f}%<extra></extra>",
    }
    if measured and len(class_indices) <= 12:
        trace |= {"texttemplate": "%{z:.0f}", "xgap": 1, "ygap": 1}
    tick_indices = range(0, len(names), -(-len(names) // 20))
    # Plotly resolves a tick value as a category name first, so index 1 would select class "1".
    ticks: dict[str, object] = {
        "tickvals": [escape_label(names[i]) for i in tick_indices],
        "ticktext": [escape_label(_truncate(names[i])) for i in tick_indices],
    }
    ticks |= {"type": "category", "showgrid": False, "showline": False}
    layout = {
        "xaxis": make_axis("Given label", **ticks),
        "yaxis": make_axis("True class (estimated)", autorange="reversed", **ticks),
    }
    yield Plot("noise-matrix", "labels", title, caption, [trace], layout)


def _truncate(name: str) -> str:
    return name if len(name) <= _MAX_TICK_LENGTH else name[: _MAX_TICK_LENGTH - 1] + "…"
