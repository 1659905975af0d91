"""Describes live tensors to the C and Triton kernels, as a table of spans: slices of at most SPAN elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradtool.dtypes import DType
from gradtool.summary import SPAN


class SpanTable(NamedTuple):
    dtype: DType
    spans: NDArray[np.int64]  # one row per span: its address and its number of elements
    lengths: NDArray[np.int64]  # the number of spans in each tensor

    @classmethod
    def of(cls, dtype: DType, addresses: Sequence[int], sizes: Sequence[int]) -> SpanTable:
        """Cuts contiguous, non-empty tensors into slices of at most SPAN elements. `sizes` are in elements."""
        tensors = np.empty((len(sizes), 2), np.int64)
        tensors[:, 0], tensors[:, 1] = addresses, sizes
        lengths = -(-tensors[:, 1] // SPAN)
        spans = tensors.repeat(lengths, axis=0)
        within = np.arange(len(spans)) - (lengths.cumsum() - lengths).repeat(lengths)
        spans[:, 0] += within * dtype.nbytes(SPAN)
        spans[:, 1] = np.minimum(spans[:, 1] - within * SPAN, SPAN)
        return cls(dtype, spans, lengths)

    def disjoint(self) -> NDArray[np.int64]:
        """The table's (address, length) rows, recut if tensors overlap so that each value is covered exactly once."""
        width = self.dtype.nbytes(1)
        starts, sizes = self.spans[self.spans[:, 0].argsort()].T
        ends = np.maximum.accumulate(starts + sizes * width)
        if (starts[1:] >= ends[:-1]).all():
            return self.spans
        starts[1:] = np.maximum(starts[1:], ends[:-1])
        return np.column_stack([starts, (ends - starts) // width]).compress(ends > starts, axis=0)
