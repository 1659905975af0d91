"""Applies a clipping decision (a scale or a clamp) to stored values, in place, with one rounding."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from gradtool.dtypes import DType
from gradtool.engines.base import Array, Bytes, Engine, apply_steps, finite_entries
from gradtool.strategies import Clamp, Scale, rounding_margin

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from gradtool.engines.rows import RowLayout


class RowScales(NamedTuple):
    """The factor limit / norm for each row of a tensor, for AGC. Rows within their limits keep their bytes."""

    limits: NDArray[Any]
    norms: NDArray[Any]
    layout: RowLayout  # of the tensor or shard that is edited


class Edit(NamedTuple):
    """How to change one tensor."""

    change: Scale | Clamp | RowScales | None
    nearest: bool = False  # round to nearest instead of toward zero
    nonfinite: str | None = None  # what to do with NaN and Inf: "zero" or "keep"; None if there are none


def apply_edit(engine: Engine, data: Bytes, dtype: DType, edit: Edit, start: int = 0) -> Array | None:
    """Edits `data`, which holds a tensor's elements from `start` on.

    For a clamp, returns whether any value changed, as a flag that is still on the device. Otherwise returns None.
    """
    change = edit.change
    if isinstance(change, Scale) and edit.nonfinite is None:
        engine.rescale(data, dtype, change.steps(dtype), nearest=edit.nearest)
        return None
    xp, changed = engine.xp, None
    values = engine.decode(data, dtype)
    if edit.nonfinite:
        finite = finite_entries(xp, values, dtype)
        filler = 0.0 if edit.nonfinite == "zero" else math.nan
        values = xp.where(finite, values.reshape(-1, dtype.parts), filler).reshape(-1)
    if isinstance(change, Scale):
        apply_steps(values, engine.from_host(change.steps(dtype)))
    elif isinstance(change, RowScales):
        _scale_rows(engine, values, dtype, start, change)
    elif isinstance(change, Clamp):
        low, high = change.within(dtype)
        below, above = values < low, values > high
        changed = (below | above).any()
        # Not `clip`, which numpy and torch apply differently to -0.
        values = xp.where(below, low, xp.where(above, high, values))
    engine.encode(values, dtype, data, nearest=edit.nearest, keep=edit.nonfinite == "keep")
    return changed


def _scale_rows(engine: Engine, values: Array, dtype: DType, start: int, scales: RowScales) -> None:
    import numpy as np  # imported late, so that a clip by norm runs without it

    from gradtool.engines.row_norms import DecodedRows

    for row, matrix in DecodedRows(values, dtype, start, scales.layout).blocks():
        limits, norms = scales.limits[row : row + len(matrix)], scales.norms[row : row + len(matrix)]
        # Scale.steps, for many rows at once.
        (multipliers, limit_exponents), (divisors, norm_exponents) = np.frexp(limits), np.frexp(norms)
        shifts = np.minimum(limit_exponents - norm_exponents + 1, 1)
        halves = np.ldexp(1.0, [shifts // 2, shifts - shifts // 2])
        steps = np.where(norms > limits, [multipliers * rounding_margin(dtype), 2 * divisors, *halves], 1.0)
        apply_steps(matrix, engine.from_host(steps[:, :, None]))
