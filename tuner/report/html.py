"""The self-contained HTML report, and the result table that a notebook displays."""

import base64
import hashlib
from importlib import resources
from typing import Any

import jinja2
import yaml

from tuner.analysis.results import Result
from tuner.report import console
from tuner.report.figures.context import FigureContext
from tuner.report.figures.registry import draw_figures
from tuner.report.review import build_review
from tuner.report.text import format_duration
from tuner.trial import BASELINE_FAMILY

SECTIONS = {
    "surfaces": "Tuning surfaces",
    "families": "Families",
    "losses": "Loss shapes",
    "robustness": "Robustness",
    "labels": "Labels",
}
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("tuner.report", "assets"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def read_asset(name: str) -> str:
    """Return the text of the file `name` in `assets`."""
    return (resources.files("tuner.report") / "assets" / name).read_text(encoding="utf-8")


def render_template(name: str, /, **values: Any) -> str:
    """Render the template `name` in `assets`, with HTML escaping of `values`."""
    return _ENVIRONMENT.get_template(name).render(**values)


def render_result_html(result: Result) -> str:
    """Return `result` as an HTML fragment without styles or scripts, for a notebook."""
    return render_template("notebook.html", **_build_result_values(result))


def render_report(context: FigureContext) -> str:
    """Return the report as one HTML page that makes no network request."""
    plots, figure_omissions = draw_figures(context)
    review, review_omissions = build_review(context)
    result = context.result
    scripts = [read_asset("page.js"), read_asset("review.js")]
    if plots:
        plotly = resources.files("plotly") / "package_data" / "plotly.min.js"
        scripts.insert(0, plotly.read_text(encoding="utf-8"))
    sections = {
        key: [plot for plot in plots if plot.section == key] for key in ("answer", *SECTIONS)
    }
    values = _build_result_values(result)
    values["remarks"] += figure_omissions + review_omissions
    return render_template(
        "page.html",
        **values,
        metadata=context.snapshot.metadata,
        trainable=result.spec.get("trainable"),
        stats=_build_stats(context),
        duration=format_duration(context.snapshot.metadata.seconds),
        sections=sections,
        titles={key: title for key, title in SECTIONS.items() if sections[key]},
        specs={plot.id: plot.to_spec(with_title=False) for plot in plots},
        review=review,
        study_file=yaml.safe_dump(result.spec, sort_keys=False, allow_unicode=True),
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts],
    )


def _build_result_values(result: Result) -> dict[str, Any]:
    return {
        "result": result,
        "headline": console.format_headline(result),
        "code": console.format_code(result),
        "remarks": console.format_remarks(result),
        "steps": console.build_steps_table(result),
        "families": console.build_result_table(result),
        "legend": console.format_result_legend(result),
    }


def _build_stats(context: FigureContext) -> list[tuple[str, str, str, str]]:
    """Return the name, value, detail and CSS class of each large figure under the headline."""
    result, metadata = context.result, context.snapshot.metadata
    if result.state != "finished" or not (result.best and result.best.test):
        return []
    metric = "test " + result.spec["search"]["metric"].replace("_", " ")
    metric += ", noisy labels" if metadata.data.test_labels == "noisy" else ""
    stats: list[tuple[str, str, str, str]] = []
    if (gain := result.gain) and result.best.family != BASELINE_FAMILY and not result.at_chance:
        verdict = (gain.verdict or "one seed, no verdict").replace("_", " ")
        stats.append(("Gain", f"{gain.mean:+.1f}", f"points: {verdict}", gain.verdict or ""))
        stats.append((result.best.family, f"{result.best.test.mean:.1f}%", metric, ""))
    if result.baseline.test:
        stats.append(("Cross-entropy", f"{result.baseline.test.mean:.1f}%", metric, ""))
    return stats
