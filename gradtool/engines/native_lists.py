"""Measures, scales or clamps many live CPU tensors of one dtype, in one call into C."""

from __future__ import annotations

import numpy as np

from gradtool.engines import _kernels
from gradtool.engines.base import Request, Steps
from gradtool.engines.native import NativeEngine, packed_format
from gradtool.engines.span_table import SpanTable
from gradtool.engines.summary_table import SummaryTable

_MIN_BYTES_PER_THREAD = 2 << 20


class NativeList:
    """Tensors given by their addresses. The caller must keep them alive."""

    def __init__(self, engine: NativeEngine, table: SpanTable) -> None:
        self._table, self.dtype = table, table.dtype
        self._kernel = engine.instructions, packed_format(table.dtype)  # every kernel's first two arguments
        nbytes = table.dtype.nbytes(int(table.spans[:, 1].sum()))
        self._threads = min(engine.threads, nbytes // _MIN_BYTES_PER_THREAD)

    def summarize(self, request: Request) -> SummaryTable:
        """One summary per tensor."""
        _, spans, lengths = self._table
        table, orders = SummaryTable.empty(len(spans), request.orders), np.array(request.orders, float)
        _kernels.summarize_memory(*self._kernel, spans, self._threads, orders, request.portable, table.rows)
        return table.merged(lengths)

    def rescale(self, steps: Steps) -> None:
        """Scales finite values in place, rounding toward zero. Memory that tensors share is scaled once."""
        _kernels.rescale_memory(*self._kernel, self._table.disjoint(), self._threads, steps)

    def clamp(self, low: float, high: float) -> None:
        """Clamps in place. The dtype must be able to represent both bounds."""
        _kernels.clamp_memory(*self._kernel, self._table.spans, self._threads, (low, high))
