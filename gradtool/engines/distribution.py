"""`Distribution`: mergeable statistics of the finite values of a tensor, for `gradtool stats`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradtool.dtypes import DTYPES, DType
from gradtool.engines.rows import AxisValues, RowLayout, merge_axis
from gradtool.summary import Summary

NARROW_FORMATS = {
    label: DTYPES[name].float_format
    for label, name in {"fp16": "F16", "bf16": "BF16", "fp8_e4m3": "F8_E4M3", "fp8_e5m2": "F8_E5M2"}.items()
}
BIAS = 1023  # of float64's exponent field
NO_ROWS = AxisValues(0, np.zeros(0))


class SpanToDescribe(NamedTuple):
    """One span (tensor slice) for `Engine.describe`: its summary, and where it lies."""

    summary: Summary  # of the stored values, with the loss scale still in
    start: int  # its first element's position in the stored tensor or shard
    layout: RowLayout | None  # of that tensor or shard; None if row norms are not needed


class Distribution(NamedTuple):
    count: int  # type: ignore[assignment]
    mean: float
    spread: float  # the L2 norm of x - mean; its square could overflow float64
    least: float
    greatest: float
    negative: int
    subnormal: int  # in the stored dtype
    underflow: tuple[int, ...]  # for each of NARROW_FORMATS, how many nonzero values would round to zero
    overflow: tuple[int, ...]
    exponents: AxisValues  # a histogram: how many magnitudes lie in [2^e, 2^(e+1))


def unscaled_smallest_normal(dtype: DType, loss_scale: float) -> float:
    """The magnitude below which an unscaled value was subnormal as stored; 0 for an integer dtype."""
    return math.ldexp(1, dtype.encoding.min_exponent) / loss_scale if dtype.encoding else 0.0


def merge_distributions(parts: Sequence[Distribution]) -> Distribution:
    if len(parts) == 1:
        return parts[0]
    count = sum(part.count for part in parts)
    mean = math.fsum(part.mean * (part.count / count) for part in parts if part.count)
    between = [(part.mean - mean) * math.sqrt(part.count) for part in parts]
    return Distribution(
        count,
        mean,
        math.hypot(*(part.spread for part in parts), *between),
        min((part.least for part in parts), default=math.inf),
        max((part.greatest for part in parts), default=-math.inf),
        sum(part.negative for part in parts),
        sum(part.subnormal for part in parts),
        tuple(sum(part.underflow[at] for part in parts) for at in range(len(NARROW_FORMATS))),
        tuple(sum(part.overflow[at] for part in parts) for at in range(len(NARROW_FORMATS))),
        merge_axis([part.exponents for part in parts if len(part.exponents.values)], np.add),
    )
