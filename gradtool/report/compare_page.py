"""A comparison as one self-contained page. Only the charts need its script; the words are plain HTML."""

from __future__ import annotations

from collections.abc import Sequence

import jinja2

from gradtool.errors import FileError
from gradtool.messages import printable
from gradtool.report.chart_data import MOST_POINTS, line_data
from gradtool.report.compare import tables_of
from gradtool.report.comparison import Comparison
from gradtool.report.html import asset, page_parts

_FEWEST_POINTS = 400  # of a line, however many runs there are


def render_comparison(comparison: Comparison, notices: Sequence[str], errors: Sequence[FileError]) -> str:
    names, points = (
        comparison.names,
        max(MOST_POINTS // len(comparison.runs), _FEWEST_POINTS),
    )
    charts = {
        "unit": comparison._unit,
        "parting": comparison.parting and {"step": comparison.parting.step},
        "runs": [
            {
                "name": printable(name),
                "isDead": run.is_alive is False,
                "isBest": run.path == comparison.best,
                "lines": {
                    key: line_data(one, points, is_log=key == "grad_norm") for key, one in curves.items()
                },
            }
            for name, run, curves in zip(names, comparison.runs, comparison._curves, strict=True)
        ],
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["printable"] = printable
    is_agreed = len(names) == 2 and not comparison.parting
    return environment.from_string(asset("compare.html")).render(
        page_parts("compare.js", charts),
        title=" and ".join(names) if len(names) == 2 else f"{len(names):,} runs",
        comparison=comparison,
        tone="fault" if comparison.parting else "healthy" if is_agreed and not errors else "inconclusive",
        tables={title: table for title, table in tables_of(comparison, None).items() if table},
        errors=list(map(str, errors)),
        notices=notices,
    )
