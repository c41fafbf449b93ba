"""A family's trials and parameter axes, prepared for the surface figures."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from search_spaces import space
from tuner.analysis.results import MeanStd, build_family_result, get_finalist_trials
from tuner.report.figures.context import FigureContext
from tuner.report.figures.style import (
    TEXT_COLOR,
    VERMILION,
    Trace,
    escape_label,
    make_axis,
    make_hover,
    make_scatter,
)
from tuner.report.text import format_params, format_value
from tuner.search.surface import estimate_score_std
from tuner.search.surrogate import predict_surface
from tuner.store.records import AxisRecord
from tuner.trial import BASELINE_FAMILY, Params, TrialRecord

# A fit needs a few trials, and costs time cubic in their number.
_FIT_TRIAL_COUNTS = range(3, 301)
_GREEK = {"alpha": "α", "beta": "β", "lambda": "λ"}
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


@dataclass(frozen=True)
class AxisScale:
    """Maps a parameter's values to plot positions, on the scale that the search uses."""

    name: str
    values: tuple[Any, ...]
    """The values that were tried, in ascending order."""
    axis: space.Axis | None
    """None for a categorical parameter, whose position is its index in `values`."""

    @classmethod
    def from_record(cls, stored: AxisRecord, tried: Collection[Any]) -> AxisScale:
        is_numeric = not any(isinstance(value, str) for value in tried)
        values = tuple(sorted(tried, key=None if is_numeric else str))
        if stored.scale == "choice":
            return cls(stored.name, values, None)
        axis = space.Axis(
            stored.name, values, (values[0], values[-1]), cast(space.Scale, stored.scale)
        )
        return cls(stored.name, values, axis)

    @property
    def symbol(self) -> str:
        greek = re.fullmatch(r"(alpha|beta|lambda)(?:_(\d+))?", self.name)
        return _GREEK[greek[1]] + (greek[2] or "").translate(_SUBSCRIPTS) if greek else self.name

    def get_position(self, params: Params) -> float:
        return self._locate_value(params[self.name])

    def _locate_value(self, value: Any) -> float:
        return self.axis.position(value) if self.axis else self.values.index(value)

    def get_range(self) -> list[float]:
        """Return the axis range: the outermost settings plus a margin."""
        low, high = self._locate_value(self.values[0]), self._locate_value(self.values[-1])
        margin = (0.07 * (high - low) or 1) if self.axis else 0.5
        return [low - margin, high + margin]

    def sample_values(self, count: int) -> list[float]:
        """Return up to `count` evenly spaced values over the tried range of a numeric axis."""
        if self.axis is None:
            return []
        low, high = map(self.axis.position, self.axis.bounds)
        positions = np.linspace(low, high, count)
        return sorted({self.axis.value(position) for position in positions.tolist()})

    def make_layout(self, preferred: list[Params]) -> dict[str, Any]:
        """Return an axis with ticks at tried values: first `preferred`, then any that fit."""
        low, high = self.get_range()
        preferred_values = sorted(
            {params[self.name] for params in preferred}, key=self._locate_value
        )
        other_values = (self.values[0], self.values[-1], *self.values)
        ticks: dict[float, str] = {}
        for values, max_tick_count in ((preferred_values, 13), (other_values, 7)):
            min_distance = (high - low) / max_tick_count if self.axis else 0
            for value in values:
                position = self._locate_value(value)
                if all(abs(position - other) > min_distance for other in ticks):
                    ticks[position] = re.sub("^-", "−", escape_label(format_value(value)))
        scale = self.axis.scale if self.axis else "linear"
        suffixes = {"linear": "", "inverse": f" (spaced by 1/{self.symbol})"}
        title = self.symbol + suffixes.get(scale, f" ({scale} scale)")
        order = sorted(ticks)
        return make_axis(
            title, tickvals=order, ticktext=[ticks[t] for t in order], range=[low, high]
        )


STAGE_SYMBOLS = {"broad": "circle", "narrow": "diamond"}
BEST_MARKER = {
    "symbol": "star",
    "size": 17,
    "color": VERMILION,
    "line": {"color": "white", "width": 1},
}
_INCOMPLETE_SYMBOLS = {
    "diverged": "x-thin-open",
    "failed": "cross-thin-open",
    "pruned": "y-down-open",
}


@dataclass(frozen=True)
class FamilyPlotData:
    """The trials of one family, and the traces that its curves and planes share."""

    context: FigureContext
    family: str
    trials: list[TrialRecord]
    """The trials at `recipe` that have ended."""
    other_trials: list[TrialRecord]
    """The complete search trials at other recipes."""
    recipe: Params
    """The tuned training settings at which the surface is drawn."""
    shows_recipe: bool
    """Whether the axes are training settings, because the loss has no parameter to search."""
    scales: list[AxisScale]
    """One scale for each parameter that varies."""

    @classmethod
    def from_context(cls, context: FigureContext, family: str) -> FamilyPlotData:
        axes = context.snapshot.metadata.families[family].axes
        names = {axis.name for axis in axes}
        trials = [t for t in context.snapshot.trials if t.family == family and t.result]
        trials = [trial for trial in trials if _is_on_axes(trial, axes)]
        values = {name: {trial.params[name] for trial in trials} for name in names}
        varied = [axis for axis in axes if len(values[axis.name]) > (0 if axis.searched else 1)]
        tuned_names = context.snapshot.study.search.tuned_names
        loss_axes = [axis for axis in varied if axis.name not in tuned_names]
        recipe = _choose_recipe(context, family, trials) if loss_axes else {}
        is_at_recipe = [recipe.items() <= trial.params.items() for trial in trials]
        other_trials = [
            trial
            for trial, is_shown in zip(trials, is_at_recipe, strict=True)
            if not is_shown and trial.state == "complete" and trial.stage in STAGE_SYMBOLS
        ]
        scales = [AxisScale.from_record(axis, values[axis.name]) for axis in loss_axes or varied]
        trials = list(itertools.compress(trials, is_at_recipe))
        return cls(context, family, trials, other_trials, recipe, not loss_axes, scales)

    def predict_scores(self, points: list[Params]) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the mean and standard deviation of a fit to the search trials, at `points`.

        Parameters that `points` omit take their best values. A grid search has no fit.
        """
        snapshot, best = self.context.snapshot, self.get_best_setting()
        trials = self.get_complete_trials() + self.other_trials
        is_adaptive = snapshot.study.search.strategy == "adaptive"
        if not (is_adaptive and best and len(points) > 1 and len(trials) in _FIT_TRIAL_COUNTS):
            return None
        return predict_surface(
            snapshot.metadata.families[self.family].axes,
            [(trial.params, get_validation_accuracy(trial)) for trial in trials],
            [trials[0].params | best[0] | point for point in points],
            estimate_score_std(snapshot.scored_count) if snapshot.scored_count else None,
        )

    def describe_trial(self, trial: TrialRecord) -> str:
        status = trial.state
        if trial.state == "complete":
            status = self.context.format_score(get_validation_accuracy(trial))
        return f"{format_params(trial.params)}\n{status} ({trial.stage}, seed {trial.seed})"

    def get_complete_trials(self, stage: str | None = None) -> list[TrialRecord]:
        """Return the complete trials of `stage`, or by default of both search stages."""
        stages = [stage] if stage else list(STAGE_SYMBOLS)
        return [
            trial for trial in self.trials if trial.state == "complete" and trial.stage in stages
        ]

    def get_broad_settings(self) -> list[Params]:
        return [trial.params for trial in self.trials if trial.stage == "broad"]

    def get_confirmed_settings(self) -> list[tuple[Params, MeanStd]]:
        """Return the finalists whose finished trials all completed, with their accuracy."""
        record = self.context.snapshot
        return [
            (params, mean_std)
            for params, trials in get_finalist_trials(record, self.family)
            if any(trial.params == params for trial in self.trials)
            and all(trial.state == "complete" for trial in trials)
            and (mean_std := build_family_result(record, self.family, trials).validation)
        ]

    def get_best_setting(self) -> tuple[Params, MeanStd] | None:
        result = self.context.family_results.get(self.family)
        if result and result.validation:
            params = result.params | result.training
            if all(params.get(scale.name) in scale.values for scale in self.scales):
                return params, result.validation
        return None

    def draw_landmarks(
        self, get_coordinates: Callable[[Params, float], tuple[float, float]]
    ) -> Iterator[Trace]:
        """Mark the peaks and the published default at `get_coordinates(params, accuracy)`."""
        family_record = self.context.snapshot.metadata.families[self.family]
        # A default that is off the grid has no search trial, and stands at its confirmed mean.
        accuracies = [
            (trial.params, get_validation_accuracy(trial)) for trial in self.get_complete_trials()
        ]
        accuracies += [
            (params, mean_std.mean) for params, mean_std in self.get_confirmed_settings()
        ]
        default = [family_record.published] if family_record.published else []
        default_name = "untuned" if self.family == BASELINE_FAMILY else "published default"
        marks = {"peak": (family_record.peaks, "circle"), default_name: (default, "square")}
        for name, (settings, symbol) in marks.items():
            points = {
                index: get_coordinates(params, value)
                for index, setting in enumerate(settings)
                for params, value in accuracies[::-1]
                if setting.items() <= params.items()
            }
            if points:
                x, y = zip(*points.values(), strict=True)
                yield from _draw_outlined_markers(
                    name, x, y, f"{symbol}-open", 21, hoverinfo="skip"
                )

    def draw_incomplete_trials(
        self, get_coordinates: Callable[[TrialRecord], tuple[float, float]]
    ) -> Iterator[Trace]:
        """Mark the diverged, failed and pruned trials at `get_coordinates(trial)`."""
        for state, symbol in _INCOMPLETE_SYMBOLS.items():
            if trials := [trial for trial in self.trials if trial.state == state]:
                x, y = zip(*map(get_coordinates, trials), strict=True)
                yield from _draw_outlined_markers(
                    state, x, y, symbol, 10, **make_hover(map(self.describe_trial, trials))
                )

    def format_notes(self) -> str:
        """Return the sentences that end the caption of each of the family's figures."""
        text = f" Drawn at the recipe {format_params(self.recipe)}." if self.recipe else ""
        noise = self.context.snapshot.metadata.noise
        if (noise and noise.corrects) or self.context.snapshot.study.search.strategy == "adaptive":
            text += (
                " Settings rank by a corrected or fitted score, so the star need not be highest."
            )
        return text


def _draw_outlined_markers(
    name: str, x: Any, y: Any, symbol: str, size: int, **options: Any
) -> Iterator[Trace]:
    """Yield dark markers over a white outline, which are visible on any background."""
    halo = {"symbol": symbol, "size": size, "color": "white", "line": {"width": 3.5}}
    yield make_scatter(
        "halo", x, y, marker=halo, hoverinfo="skip", showlegend=False, legendgroup=name
    )
    marker = halo | {"color": TEXT_COLOR, "line": {"width": 1.5}}
    yield make_scatter(name, x, y, marker=marker, legendgroup=name, **options)


def get_validation_accuracy(trial: TrialRecord) -> float:
    """Return the validation accuracy of a complete trial, which is its value in Optuna."""
    assert trial.result and trial.result.validation is not None
    return trial.result.validation


def _is_on_axes(trial: TrialRecord, axes: list[AxisRecord]) -> bool:
    """Return whether `trial` can be plotted. The untuned baseline can lie outside the axes."""
    if trial.params.keys() != {axis.name for axis in axes}:
        return False
    return trial.stage != "confirm" or all(
        axis.bounds[0] <= float(trial.params[axis.name]) <= axis.bounds[1]
        for axis in axes
        if axis.bounds
    )


def _choose_recipe(context: FigureContext, family: str, trials: list[TrialRecord]) -> Params:
    """Return the recipe of the best setting or, in a grid search, the one with most trials."""
    search = context.snapshot.study.search
    if search.strategy == "adaptive" and family in context.family_results:
        return context.family_results[family].training
    recipes = Counter(
        tuple(item for item in trial.params.items() if item[0] in search.tuned_names)
        for trial in trials
        if trial.stage in STAGE_SYMBOLS
    )
    return dict(recipes.most_common(1)[0][0]) if recipes else {}
