"""Plain decimal numbers from text, a whole array at a time, to the same bits as `float` gives.

`float`, which numpy's own cast calls too, would take most of the time that a long log is read in.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradtool.logs.table import Cells
from gradtool.signals import Flags, Floats

_WIDEST = 32
_LARGEST_EXPONENT = 140
_EXACT_EXPONENT, _EXACT_DIGITS = 22, 2**53  # within these, one operation on two exact doubles rounds rightly
_Grid = NDArray[np.uint8]  # a row for each position in the cells, so that every operation runs along cells


def parse_decimals(cells: Cells) -> tuple[Floats, Flags]:
    """The values, and which cells were like `-1.5e-07`. The other values mean nothing."""
    text = np.ascontiguousarray(cells).view(np.uint8).reshape(len(cells), -1)
    grid = np.zeros((min(-(-text.shape[1] // 8) * 8, _WIDEST), len(cells)), np.uint8)
    grid[: text.shape[1]] = text[:, :_WIDEST].T
    positions = np.arange(len(grid), dtype=np.uint8)[:, None]
    digits = grid - np.uint8(ord("0"))
    is_digit, is_point, is_e = digits < 10, grid == ord("."), (grid | 32) == ord("e")
    length, points, es = _count(grid != 0), _count(is_point), _count(is_e)
    point_at = _count(is_point * positions)
    e_at = np.where(es, _count(is_e * positions), length)
    is_mantissa = is_digit & (positions < e_at)
    mantissa_digits = _count(is_mantissa)
    has_sign = (grid[0] == ord("-")) | (grid[0] == ord("+"))
    is_plain = (
        (mantissa_digits > 0) & (points <= 1) & (es <= 1) & (has_sign + points + mantissa_digits == e_at)
    )
    is_plain &= (point_at < e_at) & (length < _WIDEST)

    exponent = np.where(points, point_at.astype(np.int64) + 1 - e_at, 0)
    if len(with_e := np.flatnonzero(is_plain & (es == 1))):
        written, is_exponent = _exponents(text, with_e, e_at[with_e], length[with_e])
        exponent[with_e] += written
        is_plain[with_e] = is_exponent
    mantissa, fits = _integers(digits, is_mantissa)
    is_plain &= fits
    values, is_sure = _scaled(mantissa * is_plain, exponent * is_plain)
    return np.negative(values, out=values, where=grid[0] == ord("-")), is_plain & is_sure


def _count(flags: NDArray[Any]) -> _Grid:
    counts: _Grid = flags.view(np.uint8).sum(axis=0, dtype=np.uint8)
    return counts


def _exponents(
    text: _Grid, cells: NDArray[np.intp], e_at: _Grid, length: _Grid
) -> tuple[NDArray[np.int64], Flags]:
    """Only as printf and Python write them: a sign and two digits."""
    ends = cells * text.shape[1] + length
    sign, tens, ones = (text.ravel().take(ends - back, mode="clip") for back in (3, 2, 1))
    tens, ones = tens - np.uint8(ord("0")), ones - np.uint8(ord("0"))
    is_exponent = (length - e_at == 4) & ((sign == ord("-")) | (sign == ord("+"))) & (tens < 10) & (ones < 10)
    size = (10 * tens + ones).astype(np.int64)
    return np.where(sign == ord("-"), -size, size), is_exponent


def _integers(digits: _Grid, is_digit: Flags) -> tuple[NDArray[np.uint64], Flags]:
    """Each cell's digits as one number, and whether that fits. Neighbours are joined in the narrowest type."""
    values: NDArray[Any] = digits * is_digit
    scales: NDArray[Any] = is_digit * np.uint8(9) + np.uint8(1)
    for kind in (np.uint8, np.uint16, np.uint32):
        values, scales = values.astype(kind, copy=False), scales.astype(kind, copy=False)
        values, scales = values[::2] * scales[1::2] + values[1::2], scales[::2] * scales[1::2]
    exact, rough = values[0].astype(np.uint64), values[0].astype(np.float64)
    for value, scale in zip(values[1:], scales[1:], strict=True):
        exact, rough = exact * scale + value, rough * scale + value
    return exact, rough < 9e18


def _scaled(mantissa: NDArray[np.uint64], exponent: NDArray[np.int64]) -> tuple[Floats, Flags]:
    """mantissa * 10 ** exponent, and whether it is sure to be the nearest double."""
    whole = mantissa.view(np.int64)
    high = whole.astype(np.float64)
    powers, remainders = _powers_of_ten()
    if whole.max() <= _EXACT_DIGITS and exponent.min() >= -_EXACT_EXPONENT and exponent.max() <= 0:
        return high / powers[_LARGEST_EXPONENT - exponent], np.ones(len(high), bool)
    # Each factor is the sum of two doubles, and the product's rounding error is found exactly (Dekker).
    low = whole - high.astype(np.int64)
    power, remainder = powers[_LARGEST_EXPONENT + exponent], remainders[_LARGEST_EXPONENT + exponent]
    product = high * power
    (a, b), (c, d) = _halves(high), _halves(power)
    correction = (((a * c - product) + a * d + b * c) + b * d) + (high * remainder + low * power)
    doubt = product * 2.0**-96  # far more than was neglected, so only a near tie is left to `float`
    values = product + (correction + doubt)
    return values, values == product + (correction - doubt)


def _halves(values: Floats) -> tuple[Floats, Floats]:
    spread = values * (2.0**27 + 1)
    upper = spread - (spread - values)
    return upper, values - upper


@cache
def _powers_of_ten() -> tuple[Floats, Floats]:
    """The nearest doubles, and what each lacks."""
    powers, remainders = [], []
    for exponent in range(-_LARGEST_EXPONENT, _LARGEST_EXPONENT + 1):
        top, bottom = 10 ** max(exponent, 0), 10 ** max(-exponent, 0)
        near_top, near_bottom = (top / bottom).as_integer_ratio()
        powers.append(top / bottom)
        remainders.append((top * near_bottom - near_top * bottom) / (bottom * near_bottom))
    return np.array(powers), np.array(remainders)
