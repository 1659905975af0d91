"""The rows of `gradtool timeline`, one for each step and rank, and their JSON and CSV forms."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from operator import is_
from typing import Any, NamedTuple, TextIO

from gradtool.diagnosis.motion import Motion, Move
from gradtool.report.dumps import Orders
from gradtool.report.formats import Record, csv_cell
from gradtool.runs.run import Run
from gradtool.runs.snapshot import Snapshot
from gradtool.runs.stability import SIGNALS

_NO_MOVE = (None,) * len(Move._fields)
_NO_STABILITY = (None,) * len(SIGNALS)
_BLOCK_ROWS = 1024
_NAME_COLUMNS = ("moved_most_tensor", "path")
_SPECIAL_CELLS = {
    repr(value): str(csv_cell(value) or "") for value in (None, True, False, math.nan, math.inf, -math.inf)
}


class StepRow(NamedTuple):
    """One step of one rank. A step that only a log has lacks the counts, and every norm but L2."""

    step: int
    numel: int | None
    nan: int | None
    posinf: int | None
    neginf: int | None
    norms: Sequence[float | None]  # one for each order
    finite_norms: Sequence[float | None]
    rank: int | None
    moved_most: tuple[Any, ...]  # a Move, or None for each of its fields
    loss: float | None
    lr: float | None
    loss_scale: float | None
    path: str | None
    partial: bool
    stability: tuple[float | None, ...]  # one for each of SIGNALS
    snapshot: Snapshot | None

    @property
    def has_nonfinite(self) -> bool:
        return bool(self.nan or self.posinf or self.neginf)

    def record(self, orders: Orders) -> Record:
        return {
            "step": self.step,
            "rank": self.rank,
            "total": {
                "numel": self.numel,
                "nan": self.nan,
                "posinf": self.posinf,
                "neginf": self.neginf,
                "norms": dict(zip(orders.by_key, self.norms, strict=True)),
                "finite_norms": dict(zip(orders.by_key, self.finite_norms, strict=True)),
            },
            "moved_most": dict(zip(Move._fields, self.moved_most, strict=True)),
            "loss": self.loss,
            "lr": self.lr,
            "loss_scale": self.loss_scale,
            "path": self.path,
            "partial": self.partial,
            **dict(zip(SIGNALS, self.stability, strict=True)),
        }


class StepLister:
    """Turns a run into StepRows. Called again on a live run, it yields only the new rows."""

    def __init__(self, orders: Orders, *, lists_logged: bool, is_live: bool) -> None:
        self._orders, self._lists_logged, self._is_live = list(orders.by_key.values()), lists_logged, is_live
        self._motions: dict[int | None, Motion] = {}  # by rank
        # The attempt in which each (step, rank) was listed.
        self._listed: dict[tuple[int, int | None], int] = {}

    def new_rows(self, run: Run, moves_at: Container[int] | None = None) -> Iterator[StepRow]:
        """Yields the rows not listed yet. The most changed tensor is found at every step, or only at `moves_at`."""
        gradients, motions = run.gradients, self._motions
        if gradients:
            for motion in motions.values():
                motion.carry_over(gradients.tensors)
        snapshots = iter(gradients.snapshots if gradients else ())
        snapshot = next(snapshots, None)
        path = next((signal.source for signal in run.signals.values() if signal), None)
        lists_logged, is_live = self._lists_logged or not gradients, self._is_live
        for step, loss, norm, lr, scale, *stability in _signal_rows(run):
            is_measured = snapshot is not None and snapshot.step == step
            if not is_measured and lists_logged and (not is_live or self._is_new(run, step, None)):
                yield self._log_row(step, loss, norm, lr, scale, path)
            while gradients is not None and snapshot is not None and snapshot.step == step:
                if not is_live or self._is_new(run, step, snapshot.rank):
                    if snapshot.rank not in motions:
                        motions[snapshot.rank] = Motion(gradients.tensors)
                    move = None
                    if moves_at is None or step in moves_at:
                        move = motions[snapshot.rank].moved_most(snapshot)
                    else:
                        motions[snapshot.rank].pass_over(snapshot)
                    yield self._gradient_row(snapshot, move, loss, lr, tuple(stability))
                snapshot = next(snapshots, None)
        if is_live:  # load the norms now, since the journal may be replaced before the next read
            for motion in motions.values():
                motion.last_norms()

    def _is_new(self, run: Run, step: int, rank: int | None) -> bool:
        attempt = len(run.attempts)
        listed = self._listed.get((step, rank))
        if listed is not None and (listed == attempt or step < run.attempts[-1].first_step):
            return False
        self._listed[step, rank] = attempt
        return True

    def _gradient_row(
        self,
        snapshot: Snapshot,
        move: Move | None,
        loss: float | None,
        lr: float | None,
        stability: tuple[float | None, ...],
    ) -> StepRow:
        total, divisor = snapshot.total, snapshot.divisor
        norms = finite_norms = tuple([total.finite_norm(p, divisor) for p in self._orders])
        if total.nonfinite:
            norms = tuple(map(total.unscaled(divisor).norm, self._orders))
        return StepRow(
            snapshot.step,
            total.numel,
            total.nan,
            total.posinf,
            total.neginf,
            norms,
            finite_norms,
            snapshot.rank,
            move or _NO_MOVE,
            loss if snapshot.loss is None else snapshot.loss,
            lr if snapshot.lr is None else snapshot.lr,
            snapshot.loss_scale,
            snapshot.path,
            snapshot.partial,
            stability,
            snapshot,
        )

    def _log_row(
        self,
        step: int,
        loss: float | None,
        norm: float | None,
        lr: float | None,
        scale: float | None,
        path: str | None,
    ) -> StepRow:
        norms = [norm if p == 2 else None for p in self._orders]
        finite = norms if math.isfinite(norm or 0) else [None] * len(norms)
        counts = (None, None, None, None)
        return StepRow(
            step, *counts, norms, finite, None, _NO_MOVE, loss, lr, scale, path, False, _NO_STABILITY, None
        )


def _signal_rows(run: Run) -> Iterator[tuple[Any, ...]]:
    """Yields each step with its signals' values, a block at a time to save memory."""
    for start in range(0, len(run.axis), _BLOCK_ROWS):
        yield from zip(
            *run.signals_at(run.axis[start : start + _BLOCK_ROWS], **run.stability.signals).values(),
            strict=True,
        )


def write_delimited(
    readings: Iterable[Iterator[StepRow]], orders: Orders, delimiter: str, stream: TextIO
) -> None:
    """Writes the same CSV or TSV as `formats.py` would, but formats a column at a time, which is much faster.

    `readings` has the new rows of each read of a live run. They are written before the next read is awaited.
    """

    @cache
    def quoted(name: str | None) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter=delimiter, lineterminator="\n").writerow([csv_cell(name)])
        return line.getvalue()[:-1] if name else ""

    def cells(key: str, values: Sequence[Any]) -> list[str]:
        first = values[0]
        is_float_zero = isinstance(first, float) and not first  # -0.0 equals 0.0, but prints differently
        if len(values) > 1 and not is_float_zero and values.count(first) == len(values):
            return cells(key, [first]) * len(values)
        if key in _NAME_COLUMNS:
            return list(map(quoted, values))
        return [_SPECIAL_CELLS.get(text, text) for text in map(repr, values)]

    blocks = (block for rows in readings for block in _blocks(rows))
    for at, block in enumerate(blocks):
        columns = _columns(block, orders)
        if at == 0:
            stream.write(delimiter.join(columns) + "\n")
        texts: list[list[str]] = []
        previous: Sequence[Any] = ()
        for key, values in columns.items():
            # The finite norms nearly always repeat the norms, and formatting floats is slow.
            is_repeat = previous and all(map(is_, values, previous))
            texts.append(texts[-1] if is_repeat else cells(key, values))
            previous = values
        stream.write("\n".join(map(delimiter.join, zip(*texts, strict=True))) + "\n")


def _blocks(rows: Iterator[StepRow]) -> Iterator[list[StepRow]]:
    while block := list(islice(rows, _BLOCK_ROWS)):
        yield block


def _columns(rows: Sequence[StepRow], orders: Orders) -> dict[str, Sequence[Any]]:
    parts = {
        "norms": [f"norm_{key}" for key in orders.by_key],
        "finite_norms": [f"finite_norm_{key}" for key in orders.by_key],
        "moved_most": [f"moved_most_{key}" for key in Move._fields],
        "stability": list(SIGNALS),
    }
    columns: dict[str, Sequence[Any]] = {}
    for key, values in zip(StepRow._fields, zip(*rows, strict=True), strict=True):
        columns |= zip(parts[key], zip(*values, strict=True), strict=True) if key in parts else {key: values}
    del columns["snapshot"]
    return columns
