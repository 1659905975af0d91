"""Many runs of live memory of one dtype, in one call into C. The caller keeps that memory alive."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradtool.engines.base import Request, Steps
from gradtool.engines.span_table import SpanTable
from gradtool.engines.summary_table import SummaryTable

if TYPE_CHECKING:
    from gradtool.engines.native import NativeEngine

_THREAD_BYTES = 2 << 20  # the least that is worth starting a thread for


class Memory:
    def __init__(self, engine: NativeEngine, table: SpanTable) -> None:
        self._engine, self._table, self.dtype = engine, table, table.dtype
        self._threads = min(engine.threads, self.dtype.nbytes(int(table.spans[:, 1].sum())) // _THREAD_BYTES)

    def summarize(self, request: Request) -> SummaryTable:
        """A row for each run."""
        _, spans, lengths = self._table
        table = SummaryTable.of_nothing(len(spans), request.orders)
        self._engine.summarize_memory(spans, self.dtype, self._threads, request, table.rows)
        return table.merged(lengths)

    def rescale(self, steps: Steps) -> None:
        """Toward zero, and each value once, however the runs overlap. The values must be finite."""
        self._engine.rescale_memory(self._table.disjoint(), self.dtype, self._threads, steps)

    def clamp(self, low: float, high: float) -> None:
        """To values of the dtype."""
        self._engine.clamp_memory(self._table.spans, self.dtype, self._threads, (low, high))
