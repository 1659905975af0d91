"""The table of `gradtool timeline`, with a row for each step and rank."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import groupby
from operator import attrgetter

from gradtool.report.dumps import COUNT_HEADINGS, Orders
from gradtool.report.screen import ALARM, Screen
from gradtool.report.step_rows import StepRow
from gradtool.report.table import Row, Table
from gradtool.report.text import norm_text, number
from gradtool.runs.run import Run

_OPTIONAL = {"rank": "rank", "loss": "loss", "lr": "lr", "loss_scale": "loss scale"}


class StepTable:
    """Draws the timeline's rows. The first rows decide which columns there are."""

    def __init__(self, screen: Screen, run: Run, steps: list[StepRow], orders: Orders) -> None:
        self._screen, self._has_tensors, self._unit = screen, run.gradients is not None, run.logging.unit
        self._optional = [key for key in _OPTIONAL if set(map(attrgetter(key), steps)) != {None}]
        self._norms = list(orders.by_key) if run.norm or run.gradients else []
        self._headings = [run.logging.unit, *map(_OPTIONAL.__getitem__, self._optional)]
        self._headings += [f"p={key}" for key in self._norms]
        self._has_updates = bool(run.stability.update_norm)
        self._headings += ["update"] * self._has_updates
        self._headings += [*COUNT_HEADINGS, "moved most"] if self._has_tensors else []
        names = [len(self._headings) - 1] * self._has_tensors
        known = run.gradients.tensors.names if run.gradients else ()
        self._table = Table(screen, self._headings, names or [0], names, known_names=known)

    def draw(self, rows: list[StepRow], shown: Mapping[int, bool] | None, *, is_last: bool) -> None:
        """Draws the rows. `shown`, if given, maps the only steps to list to whether each is notable."""
        if shown is None:
            self._table.draw(map(self._row, rows), is_last=is_last)
            return
        steps = groupby(rows, attrgetter("step"))
        chosen = [
            row for step, ranks in steps if step in shown for row in _ranks_to_show(list(ranks), shown[step])
        ]
        drawn = []
        for row in chosen:
            cells, style = self._row(row)
            drawn.append(Row(cells, f"bold {style}" if shown[row.step] else style))
        note = (
            f"Showing {len(chosen)} of {len(rows):,} rows: the notable {self._unit}s, in bold, and a sample of "
            "the rest. Pass --all-steps, or pipe the output, to see all."
        )
        self._screen.paragraph(note, style="dim")
        self._table.draw(drawn, is_last=is_last)

    def _row(self, row: StepRow) -> Row:
        cells = [f"{row.step} (PARTIAL)" if row.partial else str(row.step)]
        for key in self._optional:
            cells.append(number(getattr(row, key), 6 if key == "loss_scale" else 4))
        for key, norm in zip(self._norms, row.norms, strict=False):
            cells.append("-" if norm is None else norm_text(norm, key))
        cells += [number(row.stability[0], 3)] * self._has_updates
        if row.numel is None:
            is_bad = not all(math.isfinite(value or 0) for value in (row.loss, *row.norms))
            return Row([*cells, *["-", "-", "-", ""] * self._has_tensors], ALARM if is_bad else "")
        tensor, before, after, nonfinite = row.moved_most
        moved = tensor or ""
        if nonfinite:
            moved += f" ({nonfinite:,} nonfinite)"
        elif before:
            moved += f" (x{number(after / before, 3)})"
        if row.has_nonfinite:
            return Row([*cells, f"{row.nan:,}", f"{row.posinf:,}", f"{row.neginf:,}", moved], ALARM)
        return Row([*cells, "0", "0", "0", moved])


def _ranks_to_show(ranks: list[StepRow], is_notable: bool) -> list[StepRow]:
    """Picks one rank's row for a step, and for a notable step also the worst rank's."""
    first = min(ranks, key=lambda row: row.rank is not None)
    others = [row for row in ranks if row is not first]
    if not (others and is_notable):
        return [first]
    return [first, max(others, key=lambda row: (row.has_nonfinite, row.finite_norms[0]))]
