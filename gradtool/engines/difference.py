"""`Difference`: mergeable statistics of how two sequences of values differ."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradtool.engines.indices import Index, index_of
from gradtool.summary import Summary, merge

MAX_INDICES = 5


class Tolerance(NamedTuple):
    """Entries agree if |a - b| <= atol + rtol * |b|, as in torch.isclose."""

    rtol: float = 0.0
    atol: float = 0.0


class Difference(NamedTuple):
    """The comparison of values a and b. The summaries and the dot product cover positions where both are finite."""

    a: Summary
    b: Summary
    gap: Summary  # of a - b
    scaled_dot: float  # the dot product, divided by the `dot_scale` of both sides
    beyond_tolerance: int  # the number of entries that do not agree
    nonfinite_mismatches: int  # positions where one side is NaN or Inf, and the other differs from it
    indices: tuple[Index, ...] = ()  # the first few nonfinite mismatches

    @property
    def dot(self) -> float:
        low, high = sorted((dot_scale(self.a), dot_scale(self.b)))
        return self.scaled_dot * low * high if low >= 1 or high <= 1 else self.scaled_dot * (low * high)

    @property
    def cosine(self) -> float | None:
        """The cosine similarity, or None if either side is all zero."""
        a, b = (side.unscaled(dot_scale(side)).norm(2) for side in (self.a, self.b))
        if not (a and b):
            return None
        return (
            max(-1.0, min(self.scaled_dot / (a * b), 1.0)) if self.gap.max_abs or self.gap.nonfinite else 1.0
        )

    @property
    def relative(self) -> float:
        """The L2 norm of a - b divided by the larger norm: 0 if they are equal, 2 if they are opposite."""
        gap = self.gap.norm(2)
        return gap / max(self.a.norm(2), self.b.norm(2)) if gap else 0.0

    def placed(self, start: int, shape: Sequence[int]) -> Difference:
        """Converts flat indices within a slice to indices in the tensor. The slice begins at element `start`."""
        return self._replace(indices=tuple(index_of(start + at, shape) for (at,) in self.indices))


def dot_scale(summary: Summary) -> float:
    """The power of two to divide values by so that their dot product fits a float64; 1 for moderate values."""
    return 1.0 if summary.squares_fit_float64 else math.ldexp(1, math.frexp(summary.max_abs)[1] - 1)


def merge_differences(parts: Sequence[Difference]) -> Difference:
    if len(parts) == 1:
        return parts[0]
    a, b, gap = (merge([part[side] for part in parts], (2.0,)) for side in (0, 1, 2))  # type: ignore[misc]
    dots = (
        part.scaled_dot * (dot_scale(part.a) / dot_scale(a)) * (dot_scale(part.b) / dot_scale(b))
        for part in parts
        if part.scaled_dot
    )
    return Difference(
        a,
        b,
        gap,
        math.fsum(dots),
        sum(part.beyond_tolerance for part in parts),
        sum(part.nonfinite_mismatches for part in parts),
        tuple(index for part in parts for index in part.indices)[:MAX_INDICES],
    )
