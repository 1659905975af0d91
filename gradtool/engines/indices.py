"""Multi-dimensional indices into a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence

Index = tuple[int, ...]


def index_of(element: int, shape: Sequence[int]) -> Index:
    """Converts a flat row-major position to an index, like `np.unravel_index` but without importing numpy."""
    return tuple(element // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
