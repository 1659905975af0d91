"""How two runs of values differ. Mergeable, like a Summary, and about the positions where both are finite."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradtool.engines.indices import Index, index_of
from gradtool.summary import Summary, merge

MOST_INDICES = 5


class Tolerance(NamedTuple):
    """Entries agree if |a - b| <= atol + rtol * |b|, as in torch.isclose."""

    rtol: float = 0.0
    atol: float = 0.0


class Difference(NamedTuple):
    a: Summary
    b: Summary
    gap: Summary  # of a - b
    scaled_dot: float  # over both sides' `unit_of`, so that it fits a float64
    beyond_tolerance: int
    nonfinite_mismatches: int  # positions where a side is not finite, and the other is not the same
    indices: tuple[Index, ...] = ()  # the first few of those

    @property
    def dot(self) -> float:
        low, high = sorted((unit_of(self.a), unit_of(self.b)))
        return self.scaled_dot * low * high if low >= 1 or high <= 1 else self.scaled_dot * (low * high)

    @property
    def cosine(self) -> float | None:
        a, b = (side.unscaled(unit_of(side)).norm(2) for side in (self.a, self.b))
        if not (a and b):
            return None
        return (
            max(-1.0, min(self.scaled_dot / (a * b), 1.0)) if self.gap.max_abs or self.gap.nonfinite else 1.0
        )

    @property
    def relative(self) -> float:
        """The norm of the difference over the larger norm: 0 if equal, 2 if opposite."""
        gap = self.gap.norm(2)
        return gap / max(self.a.norm(2), self.b.norm(2)) if gap else 0.0

    def placed(self, start: int, shape: Sequence[int]) -> Difference:
        """For a span, whose indices are flat, that begins at element `start` of a tensor of this shape."""
        return self._replace(indices=tuple(index_of(start + at, shape) for (at,) in self.indices))


def unit_of(summary: Summary) -> float:
    """The power of two below the largest magnitude. Far from float64's limits, dividing by 1 is as good, and free."""
    return 1.0 if summary.is_moderate else math.ldexp(1, math.frexp(summary.max_abs)[1] - 1)


def merge_differences(parts: Sequence[Difference]) -> Difference:
    if len(parts) == 1:
        return parts[0]
    a, b, gap = (merge([part[side] for part in parts], (2.0,)) for side in (0, 1, 2))  # type: ignore[misc]
    dots = (
        part.scaled_dot * (unit_of(part.a) / unit_of(a)) * (unit_of(part.b) / unit_of(b))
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
        tuple(index for part in parts for index in part.indices)[:MOST_INDICES],
    )
