"""`Engine.combine` in numpy or torch, for any dtype. c/combine.h is the fast path for the common ones."""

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
        term_is_finite = finite_entries(xp, values, dtype)
        values *= term.weight
        if at == 0:
            total, finite = values, term_is_finite
        else:
            total += values
            finite &= term_is_finite
    total /= engine.from_host(divisor)
    if dtype.name == "F64":  # F64 would keep the NaN's payload, which depends on the device
        total = xp.where(total == total, total, math.nan)
    engine.encode(total, dtype, out, nearest=True)
    rounded = engine.decode(out, dtype)
    overflowed = ~finite_entries(xp, rounded, dtype)
    overflowed &= finite
    if dtype.float_format.nan_code is None:  # F4 saturates, so a NaN or Inf counts as an overflow too
        overflowed = dtype.float_format.overflows(abs(total[:, None])) | ~finite
    overflows = span_sums(engine, overflowed[:, 0], spans)
    underflows = span_sums(engine, (rounded == 0) & (total != 0), [count * dtype.parts for count in spans])
    return list(zip(map(int, overflows), map(int, underflows), strict=True))
