"""The data and per-family styles that all of a study's figures share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tuner.analysis.results import (
    FamilyResult,
    MeanStd,
    Result,
    select_best_trials,
    summarize_study,
)
from tuner.analysis.sweep import SweepResult
from tuner.analysis.warnings import read_result_array
from tuner.data.dataset import Dataset
from tuner.report.console import get_recommendation
from tuner.report.figures.style import GRAY, PALETTE, Trace
from tuner.store.records import StudySnapshot
from tuner.trial import BASELINE_FAMILY, TrialRecord

_DASHES = ("solid", "dashdot", "dot", "16px,3px")
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "pentagon", "hexagon")
_MAX_VISIBLE_LINES = 4


@dataclass(frozen=True)
class FigureContext:
    """A study and its sweep, with derived results computed on first use."""

    snapshot: StudySnapshot
    state: str
    sweep_results: list[SweepResult]
    """The results of the study's sweep over noise rates; empty if it has none."""

    @cached_property
    def result(self) -> Result:
        return summarize_study(self.snapshot, self.state)

    @cached_property
    def family_results(self) -> dict[str, FamilyResult]:
        """The results of the families with a complete trial, cross-entropy first."""
        results = [self.result.baseline, *self.result.families]
        return {result.family: result for result in results if result.validation}

    @cached_property
    def best_trials(self) -> dict[str, list[TrialRecord]]:
        return {family: select_best_trials(self.snapshot, family) for family in self.family_results}

    @cached_property
    def ranked_families(self) -> list[str]:
        """The families except cross-entropy: the winner, then by validation accuracy."""

        def get_sort_key(family: str) -> tuple[bool, float]:
            result = self.family_results[family]
            return result == self.result.best, result.validation.mean if result.validation else 0

        families = [name for name in self.family_results if name != BASELINE_FAMILY]
        return sorted(families, key=get_sort_key, reverse=True)

    @cached_property
    def dataset(self) -> Dataset:
        return Dataset.load(self.snapshot.directory.dataset)

    @property
    def is_trainable(self) -> bool:
        return bool(self.snapshot.metadata.spec.get("trainable"))

    @property
    def score_name(self) -> str:
        return "score" if self.is_trainable else "accuracy"

    def format_score(self, score: MeanStd | float) -> str:
        """Return `score` with its unit, for tooltips and captions."""
        if isinstance(score, MeanStd):
            return str(score) + "%" * (not self.is_trainable)
        return f"{score:.4g}" if self.is_trainable else f"{score:.2f}%"

    def read_array(self, trial: TrialRecord, name: str) -> np.ndarray:
        return read_result_array(self.snapshot, trial, name)

    def format_metric_title(self, split: str) -> str:
        """Return an axis title such as "Validation accuracy, noisy labels (%)"."""
        if self.is_trainable:
            return "Score of the training function"
        metadata = self.snapshot.metadata
        metric = metadata.spec["search"]["metric"].replace("_", " ")
        labels = getattr(metadata.data, f"{split}_labels")
        return f"{split.capitalize()} {metric}, {labels} labels (%)"

    def describe_best_setting(self, family: str) -> str:
        """Return the legend entry for the best setting of `family`."""
        result = self.family_results[family]
        if not result.confirmed and self.state != "finished":
            return "best so far"
        is_winner = self.state == "finished" and result == get_recommendation(self.result)
        return "winner" if is_winner else "family's best"

    def get_color(self, family: str) -> str:
        return self._choose_style(family, PALETTE, GRAY)

    def make_marker(self, family: str, **options: Any) -> dict[str, Any]:
        symbol = self._choose_style(family, _SYMBOLS, "cross")
        return {"color": self.get_color(family), "symbol": symbol, "size": 9, **options}

    def make_hollow_marker(self, family: str) -> dict[str, Any]:
        outline = {"color": self.get_color(family), "width": 1.5}
        return self.make_marker(family, color="white", line=outline)

    def make_visibility(self, family: str) -> Trace:
        """Return trace options that initially hide all but the leading families."""
        visible = "legendonly" if family in self.ranked_families[_MAX_VISIBLE_LINES:] else True
        return {"legendgroup": family, "visible": visible}

    def make_line_style(self, family: str, **options: Any) -> Trace:
        """Return trace options for a line. Families differ in dash as well as color."""
        dash = self._choose_style(family, _DASHES, "dash")
        line = {"color": self.get_color(family), "dash": dash, "width": 2, **options}
        return {"line": line, "showlegend": True} | self.make_visibility(family)

    def _choose_style(self, family: str, styles: tuple[str, ...], baseline_style: str) -> str:
        """Choose by the rank of `family`, so that families shown together differ in style."""
        if family == BASELINE_FAMILY:
            return baseline_style
        families = self.snapshot.metadata.families
        unranked = [name for name in families if name not in self.family_results]
        rank = [*self.ranked_families, *unranked, family].index(family)
        return styles[rank % len(styles)]
