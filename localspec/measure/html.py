"""A report as one HTML file, with no script and nothing to fetch."""

import base64
import importlib.util
import io
from html import escape
from typing import Any

from localspec.measure.intervals import Estimate
from localspec.measure.report import Plot, Report, Table

_MAX_MARKERS = 20
_STYLE = """\
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; font: 16px/1.5 system-ui, sans-serif }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #dcdee2; text-align: left }
div { overflow-x: auto }
img { max-width: 100% }"""


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def as_html(report: Report, subject: str) -> str:
    plots = [_image(plot) for plot in report.plots if can_plot() and any(series.drawn() for series in plot.series)]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{escape(report.title)}</title><style>{_STYLE}</style><h1>{escape(report.title)}</h1>",
        f"<p>{escape(subject)}</p><p><strong>{escape(report.verdict)}</strong></p>",
    ]
    return "\n".join([*parts, *plots, *map(_table, report.tables), "</html>\n"])


def _table(table: Table) -> str:
    def row(cells: Any, tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = "\n".join([row(table.headings, "th"), *(row(cells, "td") for cells in table.rows)])
    return f"<h2>{escape(table.title)}</h2><div><table>{rows}</table></div><p>{escape(table.note)}</p>"


def _image(plot: Plot) -> str:
    return f'<img alt="{escape(plot.title)}" src="data:image/svg+xml;base64,{base64.b64encode(as_svg(plot)).decode()}">'


def as_svg(plot: Plot) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False}):
        figure = Figure(figsize=(6.6, 4.2), layout="constrained")
        axes = figure.subplots()
        _draw(axes, plot)
        axes.set(title=plot.title, xlabel=plot.x_label, ylabel=plot.y_label, axisbelow=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
        if len(plot.series) > 1:
            figure.legend(loc="outside lower center", ncols=min(len(plot.series), 3), frameon=False, fontsize=8)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def _draw(axes: Any, plot: Plot) -> None:
    kinds = list(dict.fromkeys(x for series in plot.series for x, _ in series.points if isinstance(x, str)))
    colour = -1
    for index, series in enumerate(plot.series):
        colour += not series.is_dashed
        if not (points := series.drawn()):
            continue
        xs = [x for x, _, _ in points]
        ys = [y["value"] for _, y, _ in points]
        errors = list(zip(*(_reaches(y) for _, y, _ in points), strict=True))
        style = {"yerr": errors, "color": f"C{colour}", "label": series.name}
        if kinds:
            width = 0.8 / len(plot.series)
            axes.bar([kinds.index(x) - 0.4 + (index + 0.5) * width for x in xs], ys, width, **style)
            axes.set_xticks(range(len(kinds)), kinds)
        else:
            line = "--" if series.is_dashed else "o-" if len(xs) <= _MAX_MARKERS else "-"
            axes.errorbar(xs, ys, fmt=line, markersize=4, elinewidth=0.6, **style)
        for x, y, (*_, label) in zip(xs, ys, points, strict=True):
            if label:
                axes.annotate(label, (x, y), xytext=(4, 4), textcoords="offset points", fontsize=8)


def _reaches(estimate: Estimate) -> tuple[float, float]:
    value = estimate["value"]
    low = estimate["low"]
    high = estimate["high"]
    return (0, 0) if value is None or low is None or high is None else (abs(value - low), abs(high - value))
