"""`gradtool timeline --group-by`: each group's norms at each step, and a table that summarises them."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator

import numpy as np

from gradtool.layers.grouping import Grouping, grouped
from gradtool.report.dumps import Orders
from gradtool.report.formats import Record
from gradtool.report.plots import history_line
from gradtool.report.screen import ALARM, Screen
from gradtool.report.table import Row, draw_table
from gradtool.report.text import number, percent
from gradtool.runs.gradients import Gradients
from gradtool.runs.snapshot import COLUMNS, Snapshot, total_of
from gradtool.runs.tensors import TensorIndex
from gradtool.series import median

_HISTORY_WIDTH = 16


class GroupRecords:
    """Computes each group's record at a step. It groups by the run's names, so a `module.` prefix splits no group."""

    def __init__(self, tensors: TensorIndex, by: Grouping, orders: Orders) -> None:
        self._tensors, self._orders, self._groups = tensors, orders, grouped(tensors.names, by)
        self._indices: dict[int, list[tuple[str, list[int], int]]] = {}  # by id(layout)

    def records(self, snapshot: Snapshot) -> Iterator[Record]:
        figures = np.asarray(snapshot.figures).reshape(len(COLUMNS), -1)
        for name, indices, numel in self._groups_in(snapshot):
            summary = total_of(array("d", figures[:, indices].tobytes()), numel)
            yield {
                "name": name,
                "tensors": len(indices),
                **self._orders.record(summary.unscaled(snapshot.divisor)),
                "share": summary.share_of(snapshot.total, self._orders.first),
            }

    def _groups_in(self, snapshot: Snapshot) -> list[tuple[str, list[int], int]]:
        """Returns each group's name, its tensors' indices in the snapshot, and its number of entries."""
        layout = snapshot.layout
        if id(layout) not in self._indices:
            place = {column: at for at, column in enumerate(self._tensors.columns(snapshot))}
            self._indices[id(layout)] = [
                (name, indices, sum(math.prod(layout.shapes[at]) for at in indices))
                for name, columns in self._groups.items()
                if (indices := [place[column] for column in columns if column in place])
            ]
        return self._indices[id(layout)]


@np.errstate(all="ignore")
def draw_groups(screen: Screen, gradients: Gradients, by: Grouping) -> None:
    groups, table = grouped(gradients.tensors.names, by), gradients.table
    norms = np.array(
        [np.hypot.reduce(np.nan_to_num(10 ** table.norms[:, at].astype(float)), 1) for at in groups.values()]
    )
    shares = np.square(norms / np.hypot.reduce(norms))[:, gradients.whole & norms.any(axis=0)]
    rows = []
    for at, (name, columns) in enumerate(groups.items()):
        is_nonfinite = table.spoiled[:, columns].any(axis=1)
        history = np.where(is_nonfinite, np.nan, norms[at])
        figures = ["-"] * 3
        if not is_nonfinite.all():
            peak = int(np.nanargmax(history))
            figures = [
                number(float(median(history)), 3),
                number(history[peak], 3),
                str(gradients.steps[peak]),
            ]
        share = percent(float(shares[at].mean()) if shares.size else None)
        line = history_line(screen, history.tolist(), _HISTORY_WIDTH)
        rows.append(Row([name, share, *figures, f"|{line}|"], ALARM if is_nonfinite.all() else ""))
    screen.paragraph(
        "Each group's L2 norm. The share is its mean part of the squared joint norm, over the finite steps. "
        "Each history has its own log scale, and ! marks steps that are mostly NaN or Inf."
    )
    draw_table(screen, ["group", "share", "median", "largest", "at step", "history"], rows, left=(0, 5))
