"""Groups of tensors through a run: exact figures for each step, and a table that sums them up."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator

import numpy as np

from gradtool.layers.grouping import Grouping, grouped
from gradtool.report.dumps import ALARM, Orders
from gradtool.report.formats import Record
from gradtool.report.plots import history_line
from gradtool.report.screen import Screen
from gradtool.report.table import Row, draw_table
from gradtool.report.text import number, percent
from gradtool.runs.gradients import Gradients
from gradtool.runs.snapshot import COLUMNS, Snapshot, total_of
from gradtool.runs.tensors import TensorIndex
from gradtool.series import median

_HISTORY_WIDTH = 16


class GroupFigures:
    """Groups are named as the run names its tensors, so a wrapper that comes or goes does not split one."""

    def __init__(self, tensors: TensorIndex, by: Grouping, orders: Orders) -> None:
        self._tensors, self._orders, self._groups = tensors, orders, grouped(tensors.names, by)
        self._members: dict[int, list[tuple[str, list[int], int]]] = {}  # by the identity of a layout

    def records(self, snapshot: Snapshot) -> Iterator[Record]:
        figures = np.asarray(snapshot.figures).reshape(len(COLUMNS), -1)
        for name, members, numel in self._members_in(snapshot):
            summary = total_of(array("d", figures[:, members].tobytes()), numel)
            yield {
                "name": name,
                "tensors": len(members),
                **self._orders.record(summary.unscaled(snapshot.divisor)),
                "share": summary.share_of(snapshot.total, self._orders.first),
            }

    def _members_in(self, snapshot: Snapshot) -> list[tuple[str, list[int], int]]:
        layout = snapshot.layout
        if id(layout) not in self._members:
            place = {column: at for at, column in enumerate(self._tensors.columns(snapshot))}
            self._members[id(layout)] = [
                (name, members, sum(math.prod(layout.shapes[at]) for at in members))
                for name, columns in self._groups.items()
                if (members := [place[column] for column in columns if column in place])
            ]
        return self._members[id(layout)]


@np.errstate(all="ignore")
def draw_groups(screen: Screen, gradients: Gradients, by: Grouping) -> None:
    groups, table = grouped(gradients.tensors.names, by), gradients.table
    norms = np.array(
        [np.hypot.reduce(np.nan_to_num(10 ** table.norms[:, at].astype(float)), 1) for at in groups.values()]
    )
    shares = np.square(norms / np.hypot.reduce(norms))[:, gradients.whole & norms.any(axis=0)]
    rows = []
    for at, (name, columns) in enumerate(groups.items()):
        spoiled = table.spoiled[:, columns].any(axis=1)
        history = np.where(spoiled, np.nan, norms[at])
        figures = ["-"] * 3
        if not spoiled.all():
            peak = int(np.nanargmax(history))
            figures = [
                number(float(median(history)), 3),
                number(history[peak], 3),
                str(gradients.steps[peak]),
            ]
        share = percent(float(shares[at].mean()) if shares.size else None)
        line = history_line(screen, history.tolist(), _HISTORY_WIDTH)
        rows.append(Row([name, share, *figures, f"|{line}|"], ALARM if spoiled.all() else ""))
    screen.paragraph(
        "Each group's L2 norm. Its share is of the squared joint norm, as a mean over the finite steps. "
        "Each history has a log scale of its own, and ! is mostly NaN or Inf."
    )
    draw_table(screen, ["group", "share", "median", "largest", "at step", "history"], rows, left=(0, 5))
