"""What the dashboard shows about tuner's studies: overviews, notes and cached figures."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tuner.analysis.results import Result
from tuner.errors import StudyError
from tuner.report import console
from tuner.report.figures.context import FigureContext
from tuner.report.figures.registry import draw_figures
from tuner.report.figures.style import Plot
from tuner.report.text import format_duration

FIGURE_TIMEOUT_SECONDS = 0.5
_BEST_TRIAL_NOTE = (
    "The dashboard's own Best Trial is the highest single seed of one family. "
    "The winner is selected on new seeds, among all families."
)
_DRAWING_NOTE = "Figures are being drawn, and appear at the next live update."


@dataclass
class _CacheEntry:
    context: FigureContext
    plots: list[Plot] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)
    drawn_context: FigureContext | None = None
    """The context of `plots`, which can be older than `context`."""
    thread: threading.Thread | None = None


class StudyCache:
    """Reuses each study's result and figures until its trials or state change.

    Figures are drawn in a background thread, so a request never waits for them for longer than
    FIGURE_TIMEOUT_SECONDS, however loaded the machine is.
    """

    def __init__(self, load_context: Callable[[str], FigureContext | None]) -> None:
        self._load_context = load_context
        self._entries: dict[str, _CacheEntry] = {}
        self._lock = threading.Lock()

    def load_context(self, name: str) -> FigureContext | None:
        """Read the study `name` from the database. Return None if tuner did not create it."""
        if (context := self._load_context(name)) is not None:
            with self._lock:
                entry = self._entries.setdefault(name, _CacheEntry(context))
                if _get_cache_key(entry.context) != _get_cache_key(context):
                    entry.context = context
        return context

    def get_result(self, name: str) -> Result:
        """Return the result as of the last `load_context(name)`, or raise StudyError."""
        return self._entries[name].context.result

    def get_figures(self, name: str) -> tuple[list[Plot], list[str]]:
        """Return the newest finished figures and their omissions, and start any due redraw."""
        entry = self._entries[name]
        with self._lock:
            is_idle = entry.thread is None or not entry.thread.is_alive()
            if is_idle and (entry.drawn_context is not entry.context or entry.omissions):
                entry.thread = threading.Thread(target=_draw_entry, args=[entry], daemon=True)
                entry.thread.start()
            thread = entry.thread
        assert thread is not None
        thread.join(FIGURE_TIMEOUT_SECONDS)
        return entry.plots, [*entry.omissions, *[_DRAWING_NOTE] * thread.is_alive()]

    def build_overview(self, name: str) -> dict[str, Any] | None:
        """Return the state, progress, headline and families of `name`, if it is tuner's study."""
        try:
            if (context := self.load_context(name)) is None:
                return None
        except StudyError as error:
            unreadable = {"state": "unreadable", "progress": "", "headline": f"{error}."}
            return {"name": name, "families": []} | unreadable
        try:
            result = self.get_result(name)
            headline, leader = console.format_headline(result), console.get_recommendation(result)
        except StudyError as error:
            headline, leader = [f"No result or figures: {error}."], None
        families = [
            {
                "name": family_name,
                "stage": "done" if context.state == "finished" else family.stage,
                "finished": family.finished,
                "planned": family.planned,
                "is_leader": leader is not None and leader.family == family_name,
            }
            for family_name, family in context.snapshot.metadata.families.items()
        ]
        return {
            "name": name,
            "state": context.state,
            "progress": _format_progress(context),
            "headline": " ".join(headline),
            "families": families,
        }


def _get_cache_key(context: FigureContext) -> tuple[object, ...]:
    metadata = context.snapshot.metadata.model_dump(exclude={"seconds", "seconds_left"})
    return context.state, metadata, context.snapshot.trials, context.sweep_results


def _draw_entry(entry: _CacheEntry) -> None:
    context = entry.context
    try:
        entry.plots, entry.omissions = draw_figures(context, loss_shapes=False)
        # The loss shapes import torch and run autograd, which would take a core from the study.
        if context.state != "running":
            entry.plots, entry.omissions = draw_figures(context)
    except StudyError as error:
        entry.omissions = [f"No figures: {error}."]
    entry.drawn_context = context


def _format_progress(context: FigureContext) -> str:
    metadata = context.snapshot.metadata
    families = metadata.families.values()
    stages = [family.stage for family in families]
    stage = next((stage for stage in ("broad", "narrow") if stage in stages), "confirm")
    counts = sum(family.finished for family in families), sum(family.planned for family in families)
    text = "{:,} of {:,} trials done".format(*counts) + f" in {format_duration(metadata.seconds)}"
    if context.state == "finished":
        return f"{text}."
    if context.state != "running":
        reason = metadata.error or "no driver is running it"
        return f"{text}. Stopped in the {stage} stage: {reason}. Run it again to continue."
    seconds_left = metadata.seconds_left
    time_left = f"at least {format_duration(seconds_left)} left" if seconds_left else None
    return f"{text}; {stage} stage; {time_left or 'time left not known yet'}."


def format_note(result: Result, plots: list[Plot], omissions: list[str]) -> str:
    """Return the Markdown note: the recommendation, result table, remarks and figure captions."""
    code = console.format_code(result)
    title = "No confirmed winner yet"
    if result.state == "finished" and result.best:
        title = "Confirmed winner" if code else "No recommendation"
    parts = [f"## {title}", *map(escape_markdown, console.format_headline(result))]
    if code:
        parts.append(_format_code_block(code))
    if result.best:
        tables = [console.build_steps_table(result), console.build_result_table(result)]
        parts += [_format_code_block(console.format_table(*table)) for table in tables if table]
    parts.append(_format_list([_BEST_TRIAL_NOTE, *console.format_remarks(result), *omissions]))
    if plots:
        captions = [f"{plot.title}. {plot.caption}" for plot in plots]
        parts += ["## The figures under History", _format_list(captions)]
    return "\n\n".join(parts)


def escape_markdown(text: str) -> str:
    """Return Markdown that displays `text` literally, on one line."""
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", " ".join(text.split()))


def _format_list(lines: list[str]) -> str:
    return "\n".join(f"- {escape_markdown(line)}" for line in lines)


def _format_code_block(text: str) -> str:
    """Return `text` in a fence that is longer than any run of backticks in it."""
    fence = "`" * (3 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"
