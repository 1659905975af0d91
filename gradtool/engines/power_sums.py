"""Sums of (|x| / scale)^p along the rows of a float64 matrix, in numpy or torch.

Powers come from a fixed polynomial, and each term is split on a fixed grid on which addition is exact in any order.
c/powers.h and triton_kernels.py do the same exactly rounded operations in the same order, so every engine and device
gets the same bits. Change the three together; c/powers.h explains the steps.
"""

from __future__ import annotations

import math
import sys
from typing import Any

from gradtool.engines.base import Array

ROUNDER = 1.5 * 2.0**52  # adding and then subtracting it rounds a float64 to an integer
LN2 = 0.6931471805599453
SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
ONE_BITS = 0x3FF0000000000000
_TINY = sys.float_info.min


def finite_magnitudes(xp: Any, values: Array) -> Array:
    """|x| for each finite entry, and 0 for NaN and Inf."""
    return xp.where(xp.isfinite(values), abs(values), 0.0)


def power_sum(xp: Any, magnitudes: Array, largest: Array, p: float) -> tuple[Array, Array]:
    """The scale and total of each row, as in a Summary. Rows must be finite and at most SPAN long."""
    if p in (1, 2):
        scale = power_of_two_below(xp, largest)
        terms = magnitudes / scale[:, None]
        if p == 2:
            terms *= terms
        return scale, _grid_sum(terms)
    extreme = largest if p > 0 else xp.amin(xp.where(magnitudes > 0, magnitudes, math.inf), 1)
    scale = xp.where(largest > 0, extreme, 1.0)
    if p == -math.inf:
        return scale, xp.sign(largest)
    base_exponent, base_fraction = _log2(xp, scale[:, None])
    exponents, fractions = _log2(xp, magnitudes)
    exponents -= base_exponent
    fractions -= base_fraction
    exponents += fractions
    exponents *= p
    return scale, _grid_sum(_exp2(xp, xp.where(magnitudes > 0, exponents, -100.0)))


def power_of_two_below(xp: Any, magnitudes: Array) -> Array:
    """The largest power of two that is not above each magnitude, and 1 for 0."""
    nonzero = xp.where(magnitudes > 0, magnitudes, 1.0)
    subnormal = nonzero < _TINY
    lifted = xp.where(subnormal, nonzero * 2.0**64, nonzero)
    power = (lifted.view(xp.int64) & (0x7FF << 52)).view(xp.float64)
    return xp.where(subnormal, power * 2.0**-64, power)


def _log2(xp: Any, x: Array) -> tuple[Array, Array]:
    """log2(x) as an integer part and a fraction, so that subtracting two logarithms loses no precision."""
    subnormal = x < _TINY
    bits = xp.where(subnormal, x * 2.0**64, x).view(xp.int64)
    exponent = ((bits + (ONE_BITS - SQRT_HALF_BITS)) >> 52) - 1023
    bits -= exponent << 52
    mantissa = bits.view(xp.float64)
    s = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(s * s, [1 / odd for odd in range(17, 0, -2)])
    series *= s
    series *= 2 / LN2
    return xp.asarray(xp.where(subnormal, exponent - 64, exponent), dtype=xp.float64), series


def _exp2(xp: Any, t: Array) -> Array:
    """2^t, with t clamped to [-100, 0]."""
    t = xp.clip(t, -100.0, 0.0)
    rounded = t + ROUNDER
    t -= rounded - ROUNDER
    t *= LN2
    series = _polynomial(t, [1 / math.factorial(k) for k in range(11, -1, -1)])
    series *= (((rounded.view(xp.int64) + 1023) & 0x7FF) << 52).view(xp.float64)
    return series


def _polynomial(z: Array, coefficients: list[float]) -> Array:
    series = z * coefficients[0]
    series += coefficients[1]
    for coefficient in coefficients[2:]:
        series *= z
        series += coefficient
    return series


def _grid_sum(terms: Array) -> Array:
    """Sums each row exactly, after rounding the terms to multiples of 2^-66. Overwrites `terms`."""
    coarse = terms + ROUNDER * 2.0**-32
    coarse -= ROUNDER * 2.0**-32
    terms -= coarse
    terms += ROUNDER * 2.0**-66
    terms -= ROUNDER * 2.0**-66
    return coarse.sum(1) + terms.sum(1)
