"""Measures the L2 norm of each row of stored tensors, across all of a tensor's slices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradtool.dtypes import DType
from gradtool.dumps.dump import Tensor
from gradtool.engines.base import Array, Engine
from gradtool.engines.row_norms import DecodedRows, row_norms
from gradtool.engines.rows import AxisValues, RowLayout, merge_axis
from gradtool.execution.chunks import Chunk
from gradtool.execution.stored import load
from gradtool.formats.header import Slice
from gradtool.strategies import AGC


def span_row_norms(engine: Engine, chunk: Chunk[Slice], values: Array) -> list[AxisValues]:
    """The row norms within each span (tensor slice) of a chunk, from its decoded values."""
    parts = chunk.dtype.parts
    decoded = [
        DecodedRows(
            values[at.start * parts : at.stop * parts],
            chunk.dtype,
            start,
            RowLayout.of(piece.shape, piece.offsets),
        )
        for piece, start, at in chunk.places()
    ]
    return row_norms(engine, decoded)


class RowNorms:
    """The `Measure` that gives an array of row norms for each tensor. A 0-D or 1-D tensor is one row."""

    def chunk_elements(self, engine: Engine, dtype: DType) -> int:
        return engine.chunk_elements(dtype, small=True)

    def spans(self, engine: Engine, chunk: Chunk[Slice]) -> list[AxisValues]:
        return span_row_norms(engine, chunk, engine.decode(load(engine, chunk), chunk.dtype))

    def merge(self, parts: Sequence[AxisValues]) -> AxisValues:
        return merge_axis(parts, np.hypot)

    def finish(self, tensor: Tensor, whole: AxisValues) -> NDArray[Any]:
        return whole.values if tensor.numel else np.zeros(min(AGC.units(tensor.shape), 1))
