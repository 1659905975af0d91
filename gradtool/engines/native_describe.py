"""`Engine.describe` through the C kernel in c/describe.h."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtool.dtypes import FloatFormat
from gradtool.engines import _kernels
from gradtool.engines.base import Side
from gradtool.engines.distribution import (
    BIAS,
    NARROW_FORMATS,
    NO_ROWS,
    Distribution,
    SpanToDescribe,
    unscaled_smallest_normal,
)
from gradtool.engines.rows import AxisValues
from gradtool.summary import Summary


def _overflow_limit(narrow: FloatFormat) -> float:
    """The largest float64 that still rounds to a finite value of the format."""
    tie = narrow.largest + narrow.spacing(narrow.largest) / 2
    return math.nextafter(tie, 0) if narrow.overflows(tie) else tie


# Half the smallest subnormal is a tie, and rounds to zero.
_UNDERFLOW_LIMITS = [narrow.smallest / 2 for narrow in NARROW_FORMATS.values()]
_OVERFLOW_LIMITS = [_overflow_limit(narrow) for narrow in NARROW_FORMATS.values()]


def describe(
    instructions: str, packed_format: bytes, side: Side, spans: Sequence[SpanToDescribe]
) -> list[tuple[Distribution, AxisValues]]:
    """Each tensor slice's distribution and row norms. Valid only if its squares fit float64, as stored and unscaled."""
    data, dtype, loss_scale = side
    kernel_spans, rows = [], []
    for summary, start, layout in spans:
        row, column = divmod(start, layout.width) if layout else (0, 0)
        kernel_spans.append((summary.numel, not summary.nonfinite, column, layout.width if layout else 0))
        rows.append((layout.first + row, -((column + summary.numel) // -layout.width)) if layout else (0, 0))
    norms = np.zeros(sum(count for _, count in rows))
    last_subnormal = math.nextafter(unscaled_smallest_normal(dtype, loss_scale), 0)
    limits = (0.0, last_subnormal, *_UNDERFLOW_LIMITS, *_OVERFLOW_LIMITS)
    results = _kernels.describe(instructions, packed_format, data, loss_scale, limits, kernel_spans, norms)
    described, at = [], 0
    for span, fields, (first, count) in zip(spans, results, rows, strict=True):
        row_norms = AxisValues(first, norms[at : at + count]) if count else NO_ROWS
        described.append((_distribution(span.summary, fields), row_norms))
        at += count
    return described


def _distribution(summary: Summary, fields: tuple[Any, ...]) -> Distribution:
    mean, squares, least, greatest, negative, (nonzero, normal, *above), first, counts = fields
    return Distribution(
        summary.numel - summary.nonfinite,
        mean,
        math.sqrt(squares),
        least,
        greatest,
        negative,
        nonzero - normal,
        tuple([nonzero - kept for kept in above[: len(NARROW_FORMATS)]]),
        tuple(above[len(NARROW_FORMATS) :]),
        AxisValues(first - BIAS, np.frombuffer(counts)),
    )
