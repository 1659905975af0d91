"""`Summary`: mergeable statistics of a sequence of values, from which every norm is computed.

Tensors are cut into spans of at most SPAN elements, and each span gives one Summary. Summaries merge in a fixed
order, so chunks, threads, shards, ranks and cluster jobs all use one mechanism and give the same bits.
"""

from __future__ import annotations

import math
import struct
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

from gradtool.errors import UsageError

# Elements per span. Spans are always cut from the start of a tensor or slice, so the cuts never move.
SPAN = 1 << 18


def summed_orders(orders: Iterable[float]) -> tuple[float, ...]:
    """The distinct norm orders that need a power sum. p = 0 and inf come from the counts and the maximum."""
    unique = dict.fromkeys(map(float, orders))
    if any(map(math.isnan, unique)):
        raise UsageError("the norm order p cannot be NaN")
    return tuple(p for p in unique if p not in (0, math.inf))


class Summary(NamedTuple):
    """Counts of a tensor's entries by kind, and power sums of its finite nonzero magnitudes.

    For each p in `orders`, `sums` holds a scale and then the total of `(|x| / scale) ** p`. The scale keeps the
    total within float64 for any p. For p = -inf, the scale is the smallest magnitude, and the total is positive if
    one exists. It is a tuple and not a dataclass, because a dump can need a million of them.
    """

    numel: int
    nan: int
    posinf: int
    neginf: int
    zeros: int
    max_abs: float
    orders: tuple[float, ...]
    sums: tuple[float, ...]

    @property
    def nonfinite(self) -> int:
        return self.nan + self.posinf + self.neginf

    @property
    def squares_fit_float64(self) -> bool:
        """Whether the finite values can be squared and summed in float64 without overflow or underflow."""
        return 1e-100 < self.max_abs < 1e100 or not self.max_abs

    def norm(self, p: float) -> float:
        """The p-norm, with NaN and Inf propagated as in IEEE arithmetic. p is 0, inf or one of `orders`."""
        if p == 0:
            return float(self.numel - self.zeros)
        if self.nan:
            return math.nan
        infinite = self.posinf + self.neginf
        if infinite and (p > 0 or infinite == self.numel):
            return math.inf
        return self.finite_norm(p)

    def finite_norm(self, p: float, loss_scale: float = 1.0) -> float:
        """The p-norm of the finite entries, with a loss scale divided out."""
        if p == 0:
            return float(self.numel - self.zeros - self.nonfinite)
        if p == math.inf:
            return self.max_abs / loss_scale
        at = 2 * self.orders.index(p)
        scale, total = self.sums[at], self.sums[at + 1]
        if total == 0 or (p < 0 and self.zeros):
            return 0.0
        return _root(scale / loss_scale, total, p)

    def share_of(self, whole: Summary, p: float) -> float | None:
        """The fraction of the sum of |x|^p over `whole` that comes from these values; finite entries only.

        For p = ±inf it is the ratio of the two norms. None if the norm of `whole` is 0 or infinite.
        """
        part_norm, whole_norm = self.finite_norm(p), whole.finite_norm(p)
        if not 0 < whole_norm < math.inf:
            return None
        if part_norm == 0:
            return 0.0
        if p == -math.inf:
            return whole_norm / part_norm
        if p in (0, math.inf):
            return part_norm / whole_norm
        return _ratio_power(part_norm, whole_norm, p)

    def unscaled(self, loss_scale: float) -> Summary:
        """The summary of the same values divided by a loss scale."""
        if loss_scale == 1:
            return self
        sums = list(self.sums)
        sums[::2] = [scale / loss_scale for scale in sums[::2]]
        return self._replace(max_abs=self.max_abs / loss_scale, sums=tuple(sums))


class PackedSummaries(Sequence[Summary]):
    """A fixed-length list of summaries, packed into a quarter of the memory, without importing numpy."""

    def __init__(self, length: int, orders: tuple[float, ...]) -> None:
        self._orders, self._row = orders, struct.Struct(f"5q{1 + 2 * len(orders)}d")
        self._bytes = bytearray(length * self._row.size)

    def __len__(self) -> int:
        return len(self._bytes) // self._row.size

    def __setitem__(self, at: int, summary: Summary) -> None:
        self._row.pack_into(self._bytes, at * self._row.size, *summary[:6], *summary.sums)

    def __getitem__(self, at: Any) -> Any:
        chosen = range(len(self))[at]
        if isinstance(chosen, range):
            return [self[index] for index in chosen]
        fields = self._row.unpack_from(self._bytes, chosen * self._row.size)
        return Summary._make((*fields[:6], self._orders, fields[6:]))

    def __iter__(self) -> Iterator[Summary]:
        for fields in self._row.iter_unpack(self._bytes):
            yield Summary._make((*fields[:6], self._orders, fields[6:]))

    def merged(self, orders: tuple[float, ...]) -> Summary:
        """Merges all the summaries into one, as `merge` does, but column by column with no object per summary."""
        width = self._row.size // 8
        integers, floats = memoryview(self._bytes).cast("q"), memoryview(self._bytes).cast("d")
        sums: list[float] = []
        for at, p in zip(range(6, width, 2), orders, strict=False):
            sums += merged_sum(array("d", floats[at::width]), array("d", floats[at + 1 :: width]), p)
        counts = (sum(integers[at::width]) for at in range(5))
        return Summary._make((*counts, max(floats[5::width], default=0.0), orders, tuple(sums)))


def merge(parts: Sequence[Summary], orders: tuple[float, ...]) -> Summary:
    """Merges summaries into the summary of all their values. Sums are rounded once, so order does not matter."""
    if isinstance(parts, PackedSummaries):
        return parts.merged(orders)
    if len(parts) == 1:
        return parts[0]
    sums: list[float] = []
    for at, p in enumerate(orders):
        sums += merged_sum(
            [part.sums[2 * at] for part in parts], [part.sums[2 * at + 1] for part in parts], p
        )
    return Summary(
        sum(part.numel for part in parts),
        sum(part.nan for part in parts),
        sum(part.posinf for part in parts),
        sum(part.neginf for part in parts),
        sum(part.zeros for part in parts),
        max((part.max_abs for part in parts), default=0.0),
        orders,
        tuple(sums),
    )


def merged_sum(scales: Sequence[float], totals: Sequence[float], p: float) -> tuple[float, float]:
    """Merges several (scale, total) power sums of order p into one."""
    if scales.count(1.0) == len(scales):
        return 1.0, math.fsum(totals)
    joint = (max if p > 0 else min)(compress(scales, totals), default=1.0)
    return joint, math.fsum(
        total if scale == joint else total * _ratio_power(scale, joint, p)
        for scale, total in zip(scales, totals, strict=True)
        if total
    )


def _ratio_power(a: float, b: float, p: float) -> float:
    """(a / b) ** p for a result of at most 1, even if a / b itself is outside the range of float64."""
    ratio = a / b
    if sys.float_info.min < ratio < math.inf:
        return min(ratio, 1.0) ** p if p > 0 else max(ratio, 1.0) ** p  # type: ignore[no-any-return]
    return math.pow(2, p * (math.log2(a) - math.log2(b))) if a and b else 0.0


def _root(scale: float, total: float, p: float) -> float:
    """scale * total ** (1 / p), even if the root alone is outside the range of float64."""
    if p == 2:
        return scale * math.sqrt(total)
    if p == 1:
        return scale * total
    exponent = math.log2(total) / p
    if abs(exponent) < 1000:
        return scale * math.pow(total, 1 / p)
    third = math.pow(2, max(-1000.0, min(exponent / 3, 1000.0)))
    return scale * third * third * third
