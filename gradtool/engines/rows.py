"""Per-row statistics of a tensor, and how they merge across spans and shards. A row is one index of axis 0."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# An axis longer than this gets no per-index statistics, so that memory stays bounded.
MAX_AXIS_LENGTH = 1 << 20


class AxisValues(NamedTuple):
    """One number for each consecutive index from `first` on, such as row norms or histogram bins."""

    first: int
    values: NDArray[Any]


def merge_axis(parts: Sequence[AxisValues], combine: np.ufunc) -> AxisValues:
    """Merges parts whose indices may overlap. `combine` is np.add for counts, and np.hypot for L2 norms."""
    if len(parts) == 1:
        return parts[0]
    first = min((part.first for part in parts), default=0)
    merged = np.zeros(max((part.first + len(part.values) for part in parts), default=0) - first)
    for part in parts:
        window = merged[part.first - first : part.first - first + len(part.values)]
        combine(window, part.values, out=window)
    return AxisValues(first, merged)


class RowLayout(NamedTuple):
    """Maps the flat elements of a tensor, or of one shard of it, to the rows of the whole tensor."""

    first: int  # the shard's first row in the whole tensor
    width: int  # elements per row in the shard

    @classmethod
    def of(cls, shape: Sequence[int], offsets: Sequence[int] | None = None) -> RowLayout:
        """The layout of a shard of this shape at `offsets`. A 0-D or 1-D tensor is a single row."""
        if len(shape) < 2:
            return cls(0, math.prod(shape))
        return cls(offsets[0] if offsets else 0, math.prod(shape[1:]))
