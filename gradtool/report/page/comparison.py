"""The HTML page of a comparison of runs."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence

import numpy as np

from gradtool.messages import printable
from gradtool.report.comparison import Comparison
from gradtool.report.comparison_output import tables_of
from gradtool.report.page.line_charts import MOST_POINTS, Data, Scale, band, chart, line
from gradtool.report.page.render import render

_FEWEST_POINTS = 400  # of a line, however many runs there are
_ROOM_ABOVE = 3  # times the highest value of a healthy run
_COLORS = 8  # `series-0` to `series-7` in page.css
_CHARTS: dict[str, tuple[str, Scale]] = {
    "loss": ("loss", "auto"),
    "reward": ("reward", "auto"),
    "grad_norm": ("gradient norm (L2)", "log"),
    "lr": ("learning rate", "zero"),
}


def render_comparison(comparison: Comparison, notices: Sequence[str], errors: int = 0) -> str:
    """Renders the HTML page of a comparison, with the notices and errors that the terminal showed."""
    names, parting = comparison.names, comparison.parting
    styles, key = _styles(comparison)
    # Failures are listed only for two runs, since a sweep's headline counts them.
    pair = zip(names, comparison.runs, strict=True) if len(names) == 2 else ()
    failures = [(name, run.verdict) for name, run in pair if run.is_healthy is False]
    return render(
        "comparison.html",
        title=" and ".join(names) if len(names) == 2 else f"{len(names):,} runs",
        subtitle="gradtool compare",
        notices=notices,
        errors=errors,
        charts={
            "unit": comparison._unit,
            "focus": parting and parting.step,
            "marks": [{"step": parting.step, "text": "first difference"}] if parting else [],
            "lineCharts": list(_charts(comparison, styles)),
            "heat": None,
        },
        key=[{"style": style, "name": printable(name)} for style, name in key.items() if style in styles],
        comparison=comparison,
        failures=failures,
        # Never green: two runs that agree need not be healthy.
        tone="bad" if parting or failures else "unsure" if notices else "plain",
        tables={title: table for title, table in tables_of(comparison, None).items() if table},
    )


def _styles(comparison: Comparison) -> tuple[list[str], dict[str, str]]:
    """Each run's style, and what the styles mean. More runs than colours are coloured by how they ended."""
    runs, names = comparison.runs, comparison.names
    if len(runs) <= _COLORS:
        # The second of two runs is dashed, so that the first shows where they agree.
        styles = (
            ["series-0", "series-1 dashed"] if len(runs) == 2 else [f"series-{at}" for at in range(len(runs))]
        )
        return styles, dict(zip(styles, names, strict=True))
    styles = [
        "best" if run.path == comparison.best else "dead" if run.is_healthy is False else "other"
        for run in runs
    ]
    best = dict(zip(styles, names, strict=True)).get("best")
    return styles, {"best": f"{best}, the best", "other": "the others", "dead": "failed"}


def _charts(comparison: Comparison, styles: list[str]) -> Iterator[Data]:
    runs = comparison.runs
    most = max(MOST_POINTS // len(styles), _FEWEST_POINTS)
    marked = [comparison.parting.step] if comparison.parting else []
    for signal, (title, scale) in _CHARTS.items():
        lines = [
            line(name, curves.get(signal), style, [*marked, *filter(None, [run.verdict.step])], most)
            for name, run, curves, style in zip(
                comparison.names, runs, comparison._curves, styles, strict=True
            )
        ]
        bands = [
            band(f"{style} bar", f"{name}: NaN or Inf", curve.steps, ~np.isfinite(curve.values))
            for name, curves, style in zip(comparison.names, comparison._curves, styles, strict=True)
            if (curve := curves.get(signal))
        ]
        # A failed run may leave the chart, so that it does not flatten the lines of the others.
        highest = max(
            (y for data, run in zip(lines, runs, strict=True) if run.is_healthy for y in data["y"]), default=0
        )
        ceiling = (
            min(_ROOM_ABOVE * highest, sys.float_info.max)
            if highest > 0 and signal in ("loss", "grad_norm")
            else None
        )
        lines.sort(key=lambda data: data["style"] == "best")  # drawn last, so on top
        yield from (
            data | {"ceiling": ceiling}
            for data in chart(title, lines, scale, is_tall=signal != "lr", bands=bands)
        )
