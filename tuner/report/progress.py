"""Progress output on standard error: a live table on a terminal, and plain lines otherwise."""

import sys
import time
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from tuner.report.text import format_duration
from tuner.store.records import StudyMetadata

_LINE_INTERVAL_SECONDS = 30.0


class ProgressDisplay:
    """A context manager that shows the finished and planned trials of running studies.

    While the live table is shown, text written to `sys.stderr`, such as log records, is printed
    above it.
    """

    def __init__(self) -> None:
        self._console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False)
        self._live = Live(console=self._console, transient=True, redirect_stdout=False)
        self._last_stages: list[str] = []
        self._last_print_time = 0.0

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def update(
        self,
        studies: Sequence[StudyMetadata],
        mean_epoch: float | None,
        embedded: tuple[int, int] | None = None,
    ) -> None:
        """Redraw the table or, without a terminal, print a line at each new stage and every 30 s.

        Args:
            studies: One study, or the studies of a sweep.
            mean_epoch: The mean number of finished epochs of the running trials, if known.
            embedded: The finished and total number of images, while features are extracted.
        """
        rows, notes = _build_rows(studies), []
        if is_embedding := embedded is not None and embedded[0] < embedded[1]:
            notes.append("extracting features: {:,} of {:,} images".format(*embedded or ()))
        elif mean_epoch:
            # A study of a training function has no training section.
            total = studies[0].spec.get("training", {}).get("epochs")
            notes.append(f"epoch {mean_epoch:.0f}" + (f" of {total}" if total else ""))
        if seconds_left := sum(study.seconds_left or 0 for study in studies):
            notes.append(f"at least {format_duration(seconds_left)} left")
        stages = [stage for _, stage, _, _ in rows] + ["features"] * is_embedding
        is_line_due = time.monotonic() - self._last_print_time > _LINE_INTERVAL_SECONDS
        if self._console.is_terminal:
            headings = "loss" if len(studies) == 1 else "noise", "stage", "", "trials done"
            table = Table(*headings, box=None, caption="; ".join(notes), caption_justify="left")
            for name, stage, done, planned in rows:
                bar = ProgressBar(planned, done, width=30)
                table.add_row(name, stage, bar, f"{done}/{planned}")
            self._live.update(table)
        elif stages != self._last_stages or is_line_due:
            self._last_stages, self._last_print_time = stages, time.monotonic()
            counts = ", ".join("{} {} {}/{}".format(*row) for row in rows)
            self._console.print("; ".join([f"Trials done: {counts}", *notes]), soft_wrap=True)


def _build_rows(studies: Sequence[StudyMetadata]) -> list[tuple[str, str, int, int]]:
    """Return (name, stage, finished, planned) for each family or, in a sweep, for each rate."""
    if len(studies) == 1:
        return [(name, f.stage, f.finished, f.planned) for name, f in studies[0].families.items()]
    rows = []
    for study in studies:
        families = study.families.values()
        stage = "confirm" if all(family.stage == "confirm" for family in families) else "search"
        counts = sum(f.finished for f in families), sum(f.planned for f in families)
        rows.append((f"rate {study.name.rpartition('/')[2]}", stage, *counts))
    return rows
