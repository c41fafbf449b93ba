"""The results of a noise-rate sweep as a Markdown, CSV or LaTeX table."""

import json
import re
from collections.abc import Sequence
from typing import Literal

from tuner.analysis.sweep import SweepResult
from tuner.report.text import format_csv, format_params

Format = Literal["markdown", "csv", "latex"]


def render_sweep(results: Sequence[SweepResult], format: Format) -> str:
    """Return `results` with a row per family and a column per rate; in CSV, a row each."""
    if format == "csv":
        return _format_csv(results)
    rates = sorted({result.rate for result in results})
    headings = ["loss", "parameters", *(f"{rate:g}" for rate in rates)]
    rows = []
    for family in dict.fromkeys(result.family for result in results):
        by_rate = {result.rate: result for result in results if result.family == family}
        settings = [format_params(result.params) for result in by_rate.values()]
        params = settings[0] if len(set(settings)) == 1 else " / ".join(settings)
        cells = [_format_cell(by_rate[rate]) if rate in by_rate else "" for rate in rates]
        rows.append([family, params, *cells])
    caption = f"Test {results[0].metric} (%) by noise rate: mean ± standard deviation over seeds."
    if any(result.published for result in results):
        caption += " In brackets, the published figure."
    if format == "latex":
        return _format_latex(caption, headings, rows)
    lines = [headings, ["---"] * len(headings), *rows]
    return f"{caption}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _format_cell(result: SweepResult) -> str:
    suffix = f" ({result.published.mean:g} ± {result.published.std:g})" if result.published else ""
    return f"{result.ours or 'no result'}{suffix}"


def _format_csv(results: Sequence[SweepResult]) -> str:
    rows = (
        [
            *(result.family, result.rate, json.dumps(result.params), result.metric),
            *(getattr(result.ours, field, None) for field in ("mean", "std", "n")),
            *(getattr(result.published, field, None) for field in ("mean", "std")),
            result.published and json.dumps(result.published.params),
        ]
        for result in results
    )
    columns = "loss rate params metric mean std n published_mean published_std published_params"
    return format_csv(columns.split(), rows)


def _format_latex(caption: str, headings: list[str], rows: list[list[str]]) -> str:
    def escape_latex(text: str) -> str:
        return re.sub(r"[_%&#$]", r"\\\g<0>", text).replace("±", r"$\pm$")

    head, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in [headings, *rows])
    columns = "ll" + "c" * (len(headings) - 2)
    table = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline"]
    preamble = [r"\begin{table}", rf"\caption{{{escape_latex(caption)}}}"]
    return "\n".join([*preamble, *table, r"\end{tabular}", r"\end{table}", ""])
