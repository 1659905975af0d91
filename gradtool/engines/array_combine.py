"""`Engine.combine` in numpy or torch, for any dtype. c/combine.h does the usual cases faster."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gradtool.dtypes import DType
from gradtool.engines.base import Bytes, Engine, Term, finite_entries
from gradtool.engines.matrices import span_sums


@np.errstate(all="ignore")
def combine(
    engine: Engine, terms: Sequence[Term], divisor: float, out: Bytes, dtype: DType, spans: list[int]
) -> list[tuple[int, int]]:
    xp = engine.xp
    for at, term in enumerate(terms):
        values = engine.decode(term.load(1), term.dtype)
        finite_here = finite_entries(xp, values, dtype)
        values *= term.weight
        if at == 0:
            total, finite = values, finite_here
        else:
            total += values
            finite &= finite_here
    total /= engine.from_host(divisor)
    if dtype.name == "F64":  # which keeps a NaN's bits, and those depend on the device
        total = xp.where(total == total, total, math.nan)
    engine.encode(total, dtype, out, nearest=True)
    rounded = engine.decode(out, dtype)
    too_large = ~finite_entries(xp, rounded, dtype)
    too_large &= finite
    if dtype.float_format.nan_code is None:  # F4 can only saturate, and so hides NaN and Inf too
        too_large = dtype.float_format.overflows(abs(total[:, None])) | ~finite
    overflows = span_sums(engine, too_large[:, 0], spans)
    underflows = span_sums(engine, (rounded == 0) & (total != 0), [count * dtype.parts for count in spans])
    return list(zip(map(int, overflows), map(int, underflows), strict=True))
