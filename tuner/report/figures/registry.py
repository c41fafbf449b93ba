"""The list of figures, in the order of the report."""

from collections.abc import Iterator
from itertools import combinations, pairwise

from tuner.errors import InputError
from tuner.fileio import CorruptFileError
from tuner.report.figures import comparison, diagnostics
from tuner.report.figures.context import FigureContext
from tuner.report.figures.style import Plot
from tuner.report.figures.surface_data import FamilyPlotData
from tuner.report.figures.surfaces import draw_curve, draw_plane

# With more axes than this, only adjacent pairs of axes are drawn as planes.
_MAX_FULLY_PAIRED_AXES = 5


def draw_surfaces(context: FigureContext) -> Iterator[Plot]:
    """Yield each family's curve or planes, then the curves along each axis of the others."""
    projections = []
    for family in dict.fromkeys([*context.ranked_families, *context.snapshot.metadata.families]):
        data = FamilyPlotData.from_context(context, family)
        if len(scales := data.scales) == 1:
            yield draw_curve(data, scales[0])
            continue
        projections += [draw_curve(data, scale) for scale in scales]
        if not data.shows_recipe:
            has_few_axes = len(scales) <= _MAX_FULLY_PAIRED_AXES
            pairs = combinations(scales, 2) if has_few_axes else pairwise(scales)
            yield from (draw_plane(data, x, y) for x, y in pairs)
    yield from projections


_DRAW_FUNCTIONS = {
    "the surfaces": draw_surfaces,
    "the gains": comparison.draw_gains,
    "the accuracies": comparison.draw_accuracies,
    "the learning curves": comparison.draw_learning_curves,
    "the search's progress": comparison.draw_best_so_far,
    "the losses' shapes": diagnostics.draw_loss_shapes,
    "the noise rates": comparison.draw_noise_rates,
    "the corruptions": comparison.draw_corruptions,
    "the histograms": diagnostics.draw_histograms,
    "the noise matrix": diagnostics.draw_noise_matrix,
}


def draw_figures(context: FigureContext, loss_shapes: bool = True) -> tuple[list[Plot], list[str]]:
    """Return the figures, and a sentence for each kind that cannot be drawn.

    Args:
        context: The study.
        loss_shapes: Whether to include the figures that import torch.
    """
    plots, omissions = [], []
    context.result  # noqa: B018 (raises if a file that the result needs is unreadable)
    skipped = [] if loss_shapes else [diagnostics.draw_loss_shapes]
    if context.is_trainable:
        skipped = [diagnostics.draw_loss_shapes, diagnostics.draw_histograms]
    for description, draw in _DRAW_FUNCTIONS.items():
        if draw in skipped:
            continue
        try:
            plots += list(draw(context))
        except (CorruptFileError, InputError) as error:
            omissions.append(f"Left out {description}: {error}.")
    return plots, omissions
