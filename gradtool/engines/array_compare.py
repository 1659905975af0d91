"""`Engine.compare` in numpy or torch, for any dtype and range. c/compare.h is the fast path."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradtool.dtypes import F64
from gradtool.engines.base import L2, Array, Engine, Side, finite_entries, real_values
from gradtool.engines.difference import MAX_INDICES, Difference, Tolerance, dot_scale
from gradtool.engines.indices import Index
from gradtool.engines.matrices import span_sums
from gradtool.engines.places import first_indices
from gradtool.summary import Summary


@np.errstate(all="ignore")
def compare(
    engine: Engine, sides: Sequence[Side], spans: list[int], tolerance: Tolerance
) -> list[Difference]:
    xp, dtype = engine.xp, sides[0].dtype
    values, summaries = [], []
    for side in sides:
        stored = engine.summarize(side.data, side.dtype, spans, L2)
        summaries.append([summary.unscaled(side.loss_scale) for summary in stored])
        values.append(engine.decode(side.data, side.dtype))
        if side.loss_scale != 1:
            values[-1] /= engine.from_host(side.loss_scale)
    mismatches: list[tuple[int, tuple[Index, ...]]] = [(0, ())] * len(spans)
    if any(summary.nonfinite for side in summaries for summary in side):
        a, b = (side.reshape(-1, dtype.parts) for side in values)
        finite = finite_entries(xp, a, dtype) & finite_entries(xp, b, dtype)
        mismatches = _mismatches(engine, ~finite[:, 0] & ~((a == b) | ((a != a) & (b != b))).all(1), spans)
        values = [xp.where(finite, side, 0.0).reshape(-1) for side in (a, b)]
        summaries = [_summarize(engine, real_values(xp, side, dtype), spans) for side in values]
    gap = real_values(xp, values[0] - values[1], dtype)
    gaps = _summarize(engine, gap, spans)
    beyond = [summary.norm(0) for summary in gaps]
    if tolerance != Tolerance():
        allowed = abs(real_values(xp, values[1], dtype)) * tolerance.rtol + tolerance.atol
        beyond = span_sums(engine, abs(gap) > allowed, spans)
    elif dtype.name in ("I64", "U64") and len({(side.dtype, side.loss_scale) for side in sides}) == 1:
        # Past 2^53, unequal integers can be equal as float64.
        a, b = (xp.asarray(side.data).view(xp.int64) for side in sides)
        beyond = span_sums(engine, a != b, spans)
    products = _scaled_for_dot(engine, values[0], summaries[0], dtype.parts)
    products *= _scaled_for_dot(engine, values[1], summaries[1], dtype.parts)
    dots = span_sums(engine, products, [count * dtype.parts for count in spans])
    per_span = zip(summaries[0], summaries[1], gaps, dots, beyond, mismatches, strict=True)
    return [Difference(a, b, gap, dot, int(count), *mismatch) for a, b, gap, dot, count, mismatch in per_span]


def _summarize(engine: Engine, values: Array, spans: list[int]) -> list[Summary]:
    return engine.summarize(engine.bytes_of(values), F64, spans, L2)


def _scaled_for_dot(engine: Engine, values: Array, summaries: list[Summary], parts: int) -> Array:
    """Divides each span (tensor slice) in place by a power of two, so that its dot product fits a float64."""
    at = 0
    for summary in summaries:
        if dot_scale(summary) != 1:
            values[at : at + summary.numel * parts] /= engine.from_host(dot_scale(summary))
        at += summary.numel * parts
    return values


def _mismatches(engine: Engine, differing: Array, spans: list[int]) -> list[tuple[int, tuple[Index, ...]]]:
    """For each span (tensor slice), the number of differing entries and the first few of their indices."""
    masks = np.split(engine.to_host([differing])[0] != 0, np.cumsum(spans[:-1], dtype=int))
    return [(int(mask.sum()), tuple(first_indices(mask, 0, mask.shape, MAX_INDICES))) for mask in masks]
