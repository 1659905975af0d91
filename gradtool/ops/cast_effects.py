"""Predicts the underflow and overflow of a cast to fp16, bf16 or fp8, and the loss scales that would avoid them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gradtool.engines.distribution import NARROW_FORMATS, Distribution

_NEARLY_ALL = 0.99


class CastEffect(NamedTuple):
    """The effect of a cast to one narrow format.

    `underflow` and `overflow` are fractions of the finite nonzero values. The loss scales are powers of two, or None
    if there are no such values.
    """

    underflow: float
    overflow: float
    min_loss_scale: float | None  # the smallest with which no value falls below the smallest subnormal
    min_loss_scale_99: float | None  # the smallest with which at most 1% do
    max_loss_scale: float | None  # the largest with which no value overflows


def cast_effects(distribution: Distribution) -> dict[str, CastEffect]:
    """The effect of a cast to each of NARROW_FORMATS."""
    first, counts = distribution.exponents
    nonzero, largest = float(counts.sum()), max(-distribution.least, distribution.greatest)
    if not nonzero or math.isinf(largest):
        return dict.fromkeys(NARROW_FORMATS, CastEffect(0.0, 0.0, None, None, None))
    bulk_exponent = first + int(
        np.searchsorted(counts.cumsum(), nonzero - math.ceil(_NEARLY_ALL * nonzero), side="right")
    )
    by_format = {}
    for (label, encoding), under, over in zip(
        NARROW_FORMATS.items(), distribution.underflow, distribution.overflow, strict=True
    ):
        lowest_exponent = encoding.min_exponent - encoding.mantissa_bits
        mantissa, exponent = math.frexp(largest)
        top = math.frexp(encoding.largest)[1]
        top -= encoding.overflows(math.ldexp(mantissa, top))
        scales = (
            _power_of_two(shift)
            for shift in (lowest_exponent - first, lowest_exponent - bulk_exponent, top - exponent)
        )
        by_format[label] = CastEffect(under / nonzero, over / nonzero, *scales)
    return by_format


def _power_of_two(exponent: int) -> float:
    return math.ldexp(1, min(exponent, 1023))
