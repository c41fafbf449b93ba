"""Figures as plain data in Plotly's schema, with the shared theme and trace builders."""

import html
from dataclasses import dataclass
from typing import Any, Literal

Trace = dict[str, Any]
Section = Literal["answer", "surfaces", "families", "losses", "robustness", "labels"]

TEXT_COLOR, GRAY, GRID_COLOR = "#1c2330", "#5b6472", "#e6e9ee"
# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, VERMILION, GREEN, ORANGE = "#0072b2", "#d55e00", "#009e73", "#e69f00"
PALETTE = (BLUE, VERMILION, GREEN, "#cc79a7", ORANGE, "#56b4e9")

_AXIS = {
    "automargin": True,
    "gridcolor": GRID_COLOR,
    "linecolor": GRAY,
    "showline": True,
    "ticks": "outside",
    "tickcolor": GRAY,
    "zeroline": False,
    "title": {"standoff": 10, "font": {"size": 13}},
}
_TEMPLATE = {
    "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": TEXT_COLOR},
    "paper_bgcolor": "white",
    "plot_bgcolor": "white",
    "hovermode": "closest",
    "hoverlabel": {"align": "left"},
    "xaxis": _AXIS,
    "yaxis": _AXIS,
    "legend": {"orientation": "h", "x": 0, "xref": "container", "y": 0, "yref": "container"}
    | {"yanchor": "bottom", "font": {"size": 12}, "traceorder": "normal"},
}


@dataclass(frozen=True)
class Plot:
    """A figure. `title` and `caption` are plain text; escape other text with `escape_label`."""

    id: str
    section: Section
    title: str
    caption: str
    traces: list[Trace]
    layout: dict[str, Any]
    family: str | None = None
    """The family, if the figure shows only one."""

    def to_spec(self, with_title: bool = True) -> dict[str, Any]:
        """Return the `data` and `layout` that Plotly draws."""
        layout = {
            "template": {"layout": _TEMPLATE},
            "margin": {"l": 12, "r": 16, "t": 48 if with_title else 12, "b": 12},
            "meta": {"caption": self.caption},
            # Keeps a reader's zoom when the dashboard redraws.
            "uirevision": self.id,
        }
        if with_title:
            layout["title"] = {"text": escape_label(self.title), "x": 0.02, "font": {"size": 16}}
        return {"data": self.traces, "layout": layout | self.layout}


def escape_label(text: str) -> str:
    """Escape `text`, since Plotly interprets HTML tags in labels."""
    return html.escape(text, quote=False)


def make_axis(title: str, **options: Any) -> dict[str, Any]:
    return {"title": {"text": escape_label(title)}, **options}


def make_scatter(name: str, x: Any, y: Any, mode: str = "markers", **options: Any) -> Trace:
    trace = {"type": "scatter", "name": escape_label(name), "mode": mode}
    return trace | {"x": list(x), "y": list(y)} | options


def make_hover(lines: Any) -> Trace:
    """Return the trace options that show one of `lines` as the tooltip of each point."""
    texts = [escape_label(line).replace("\n", "<br>") for line in lines]
    return {"hoverinfo": "text", "hovertext": texts}


def make_error_bars(sizes: Any, color: str, **options: Any) -> dict[str, Any]:
    """Return the value of `error_x` or `error_y`."""
    return {"array": list(sizes), "color": color, "thickness": 1.5, "width": 4, **options}


def make_reference_line(
    axis: Literal["x", "y"], position: float, color: str = GRAY, dash: str = "dash"
) -> Trace:
    """Return a line across the whole plot where `axis` equals `position`."""
    other_axis = "y" if axis == "x" else "x"
    ends = {f"{axis}0": position, f"{axis}1": position, f"{other_axis}0": 0, f"{other_axis}1": 1}
    line = {"color": color, "width": 1.5, "dash": dash}
    return {"type": "line", f"{other_axis}ref": "paper", "line": line, **ends}


def make_translucent(color: str) -> str:
    return "rgba({}, {}, {}, 0.14)".format(*bytes.fromhex(color[1:]))


def make_band(x: list[float], low: Any, high: Any, color: str, **options: Any) -> Trace:
    """Return a trace that fills the area between `low` and `high`."""
    options |= {"fillcolor": make_translucent(color), "hoverinfo": "skip", "showlegend": False}
    return make_scatter(
        "spread", [*x, *x[::-1]], [*high, *low[::-1]], "none", fill="toself", **options
    )
