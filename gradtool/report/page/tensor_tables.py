"""The page's tables of the tensors at one step, the most severe first."""

from __future__ import annotations

import math

import numpy as np

from gradtool.report.diagnosis import Finding
from gradtool.report.long_names import SharedEnds
from gradtool.report.page.heat_map import severity
from gradtool.report.table import Row
from gradtool.report.text import percent
from gradtool.runs.gradients import Gradients, Levels
from gradtool.runs.snapshot import Snapshot
from gradtool.runs.tensors import TensorIndex, TensorStats

MOST_TENSOR_ROWS = 2000
MOST_TENSOR_TABLES = 4


def tensor_tables(
    gradients: Gradients, usual: Levels | None, verdict: Finding, shared: SharedEnds
) -> dict[str, object]:
    """A table for each rank's gradients at the verdict's step, or else at the last step."""
    is_last = verdict.step is None or verdict.step > gradients.steps[-1]
    step = int(gradients.steps[-1 if is_last else gradients.row_at(verdict.step or 0)])
    snapshots = sorted(
        (snapshot for snapshot in gradients.snapshots if snapshot.step == step),
        key=lambda snapshot: (
            snapshot.rank != verdict.rank,
            snapshot.rank is not None,
            -snapshot.total.nonfinite,
            -snapshot.total.finite_norm(2),
        ),
    )
    tables = [
        (snapshot, _rows(snapshot, gradients.tensors, usual, verdict.tensor, shared))
        for snapshot in snapshots[:MOST_TENSOR_TABLES]
    ]
    return {"step": step, "is_last": is_last, "tables": tables, "more_ranks": len(snapshots) - len(tables)}


@np.errstate(all="ignore")
def _rows(
    snapshot: Snapshot, tensors: TensorIndex, usual: Levels | None, blamed: str | None, shared: SharedEnds
) -> list[Row]:
    layout, scale, columns = snapshot.layout, snapshot.divisor, np.array(tensors.columns(snapshot), np.intp)
    figures = TensorStats(*np.nan_to_num(np.array(tensors.figures(snapshot))[:, columns]))
    levels = np.where(figures.bad, np.inf, np.log10(figures.l2) - math.log10(scale))
    usual = None if usual is None else usual[columns]
    is_blamed = np.array([tensors.names[column] == blamed for column in columns], bool)
    # Of equal scores the last tensor comes first, since the backward pass reaches it first.
    ranking = np.lexsort((-columns, -severity(levels, usual), ~is_blamed))
    rows = []
    for at in ranking[:MOST_TENSOR_ROWS].tolist():
        numel = math.prod(layout.shapes[at]) or 1
        change = math.nan if usual is None else float(levels[at] - usual[at])
        cells = [
            shared.short(layout.names[at]),
            f"{layout.dtypes[at]} {list(layout.shapes[at])}",
            f"{figures.l2[at] / scale:.4g}",
            f"{10 ** min(change, 308):.3g}x" if change < math.inf else "",
            f"{figures.max_abs[at] / scale:.4g}",
            *(
                f"{count:,.0f} ({percent(count / numel)})" if count else "0"
                for count in (figures.nan[at], figures.inf[at])
            ),
            percent(figures.zeros[at] / numel),
        ]
        rows.append(Row(cells, "bold " * bool(is_blamed[at]) + "red" * bool(figures.bad[at])))
    return rows
