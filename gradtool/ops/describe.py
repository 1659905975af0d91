"""Measures each tensor's distribution, and finds the rows that hold most of its norm, for `gradtool stats`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradtool.dtypes import DType
from gradtool.dumps.dump import Tensor
from gradtool.engines.base import Engine, Request, Side
from gradtool.engines.distribution import Distribution, SpanToDescribe, merge_distributions
from gradtool.engines.rows import MAX_AXIS_LENGTH, AxisValues, RowLayout, merge_axis
from gradtool.execution.chunks import Chunk
from gradtool.execution.stored import load
from gradtool.formats.header import Slice
from gradtool.summary import Summary, merge


class Described(NamedTuple):
    """The statistics of one tensor or group, with the loss scale divided out."""

    summary: Summary
    distribution: Distribution
    top_rows: tuple[tuple[int, float], ...] = ()  # an index of axis 0, and its share of the squared norm


def merge_described(parts: Sequence[Described], orders: tuple[float, ...]) -> Described:
    if len(parts) == 1:
        return parts[0]
    distribution = merge_distributions([part.distribution for part in parts])
    return Described(merge([part.summary for part in parts], orders), distribution)


class _Part(NamedTuple):
    described: Described
    rows: AxisValues


class Describe(NamedTuple):
    """The `Measure` that gives a `Described` for each tensor."""

    request: Request
    loss_scale: float
    most_rows: int = 5

    def chunk_elements(self, engine: Engine, dtype: DType) -> int:
        return engine.pass_elements(dtype)

    def spans(self, engine: Engine, chunk: Chunk[Slice]) -> list[_Part]:
        data = load(engine, chunk)
        stored = engine.summarize(data, chunk.dtype, chunk.spans, self.request)
        spans = [
            SpanToDescribe(
                summary, start, RowLayout.of(piece.shape, piece.offsets) if self._has_rows(piece) else None
            )
            for summary, start, piece in zip(stored, chunk.starts, chunk.owners, strict=True)
        ]
        found = engine.describe(Side(data, chunk.dtype, self.loss_scale), spans)
        return [
            _Part(Described(summary.unscaled(self.loss_scale), distribution), rows)
            for summary, (distribution, rows) in zip(stored, found, strict=True)
        ]

    def _has_rows(self, piece: Slice) -> bool:
        return self.most_rows > 0 and len(piece.shape) > 1 and piece.shape[0] <= MAX_AXIS_LENGTH

    def merge(self, parts: Sequence[_Part]) -> _Part:
        described = merge_described([part.described for part in parts], self.request.orders)
        return _Part(described, merge_axis([part.rows for part in parts], np.hypot))

    def finish(self, tensor: Tensor, whole: _Part) -> Described:
        norms, norm = whole.rows.values, whole.described.summary.finite_norm(2)
        if not all(map(self._has_rows, tensor.slices)):
            return whole.described
        top = [int(row) for row in np.argsort(-norms, kind="stable")[: self.most_rows] if norms[row] > 0]
        return whole.described._replace(
            top_rows=tuple((row, min(float(norms[row]) / norm, 1.0) ** 2) for row in top)
        )
