"""`Engine.describe` in numpy or torch, for any range. c/describe.h is the fast path."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradtool.dtypes import DType
from gradtool.engines.base import Array, Engine, Side, real_values
from gradtool.engines.distribution import (
    BIAS,
    NARROW_FORMATS,
    NO_ROWS,
    Distribution,
    SpanToDescribe,
    unscaled_smallest_normal,
)
from gradtool.engines.matrices import batched, span_matrices
from gradtool.engines.power_sums import power_of_two_below
from gradtool.engines.row_norms import DecodedRows, row_norms
from gradtool.engines.rows import AxisValues
from gradtool.summary import Summary

_FIELDS = 2048  # values of float64's exponent field


@np.errstate(all="ignore")
def describe(
    engine: Engine, side: Side, spans: Sequence[SpanToDescribe]
) -> list[tuple[Distribution, AxisValues]]:
    data, dtype, loss_scale = side
    summaries = [span.summary.unscaled(loss_scale) for span in spans]
    values = engine.decode(data, dtype)
    if loss_scale != 1:
        values /= engine.from_host(loss_scale)
    cuts = [0, *accumulate(summary.numel * dtype.parts for summary in summaries)]
    pieces = [
        DecodedRows(values[cuts[at] : cuts[at + 1]], dtype, span.start, span.layout)
        for at, span in enumerate(spans)
        if span.layout
    ]
    needs_no_scaling = all(not summary.nonfinite and summary.squares_fit_float64 for summary in summaries)
    norms = iter(row_norms(engine, pieces, quick=needs_no_scaling))
    rows = [next(norms) if span.layout else NO_ROWS for span in spans]
    distributions = _distributions(
        engine, real_values(engine.xp, values, dtype), dtype, summaries, loss_scale
    )
    return list(zip(distributions, rows, strict=True))


def _distributions(
    engine: Engine, values: Array, dtype: DType, summaries: Sequence[Summary], loss_scale: float
) -> list[Distribution]:
    """The Distribution of each span (tensor slice). The values must be real, and divided by the loss scale."""
    xp, spans = engine.xp, [summary.numel for summary in summaries]
    smallest_normal = unscaled_smallest_normal(dtype, loss_scale)
    order, tables = [], []
    for rows, matrix in batched(xp, span_matrices(values, spans), len(values)):
        order += [rows]
        tables += _reduce(engine, matrix, [summaries[row] for row in rows], smallest_normal)
    on_host = engine.to_host(tables)
    by_span = {}
    for rows, statistics, bins in zip(order, on_host[0::2], on_host[1::2], strict=True):
        for row, row_statistics, row_bins in zip(rows, statistics.T.tolist(), bins, strict=True):
            by_span[row] = _distribution(summaries[row], row_statistics, row_bins)
    return [by_span[row] for row in range(len(spans))]


def _reduce(engine: Engine, matrix: Array, summaries: list[Summary], smallest_normal: float) -> list[Array]:
    """Reduces each row of the matrix. Returns the statistics that `_distribution` unpacks, and the histograms."""
    xp, largest = engine.xp, max(summary.max_abs for summary in summaries)
    finite = xp.isfinite(matrix) if any(summary.nonfinite for summary in summaries) else None

    def masked(array: Array, filler: float) -> Array:
        return array if finite is None else xp.where(finite, array, filler)

    least, greatest = xp.amin(masked(matrix, math.inf), 1), xp.amax(masked(matrix, -math.inf), 1)
    matrix = masked(matrix, 0.0)
    magnitudes = abs(matrix)
    scale = power_of_two_below(xp, engine.from_host([summary.max_abs for summary in summaries]))
    centred = matrix / scale[:, None]
    mean = centred.sum(1) / engine.from_host([max(s.numel - s.nonfinite, 1) for s in summaries])
    centred -= mean[:, None]
    centred = masked(centred, 0.0)
    centred *= centred
    statistics = [scale, mean, centred.sum(1), least, greatest]
    masks = [matrix < 0, magnitudes < smallest_normal]
    masks += [
        narrow.overflows(magnitudes) if largest > narrow.largest else None
        for narrow in NARROW_FORMATS.values()
    ]
    statistics += [
        scale * 0 if mask is None else xp.asarray(mask.sum(1, dtype=xp.int32), dtype=xp.float64)
        for mask in masks
    ]
    # Two bins per exponent. The first holds exact powers of two, since one of them is the tie in underflow.
    bits = magnitudes.view(xp.int64)
    keys = bits >> 52
    bits += (1 << 52) - 1
    bits >>= 52
    keys += bits
    keys += xp.asarray(engine.from_host(np.arange(len(matrix)) * 2 * _FIELDS), dtype=xp.int64)[:, None]
    bins = xp.bincount(keys.reshape(-1), minlength=len(matrix) * 2 * _FIELDS)
    return [xp.stack(statistics), bins.reshape(len(matrix), 2 * _FIELDS)]


def _distribution(summary: Summary, statistics: list[float], bins: NDArray[Any]) -> Distribution:
    scale, mean, squares, least, greatest, negative, small, *overflow = statistics
    zeros = int(bins[0])  # includes the nonfinite entries, which were masked to 0
    bins[0] = 0
    by_exponent = bins[0::2] + bins[1::2]
    used = np.flatnonzero(by_exponent)
    first, last = (int(used[0]), int(used[-1])) if len(used) else (0, -1)
    # Half the smallest subnormal is a tie, and rounds to zero.
    ties = [narrow.min_exponent - narrow.mantissa_bits - 1 + BIAS for narrow in NARROW_FORMATS.values()]
    return Distribution(
        summary.numel - summary.nonfinite,
        mean * scale,
        math.sqrt(squares) * scale,
        least,
        greatest,
        int(negative),
        max(int(small) - zeros, 0),
        tuple(int(bins[2 * first : 2 * tie + 1].sum()) for tie in ties),
        tuple(map(int, overflow)),
        AxisValues(first - BIAS, by_exponent[first : last + 1].copy()),
    )
