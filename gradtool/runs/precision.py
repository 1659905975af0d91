"""Works out whether a run has a loss scaler, and which scale its gradients carry.

A scale that was recorded or logged is always preferred to one that is inferred.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradtool.runs.gradients import Gradients
from gradtool.runs.snapshot import Snapshot
from gradtool.series import median
from gradtool.signals import Flags, Floats, Signal, Steps

FP16_MAX = 65504.0
# Unscaled gradients seldom have entries this large from the start, and scaled ones nearly always do.
_SCALED_PEAK = 16.0
_USUAL_NORM = 0.1
_SMALL_SCALE = 100
_EARLY_STEPS = 10  # only these show the usual size, since later steps may have diverged
_SHORTEST_GROWTH_INTERVAL = 4
_MOST_UNSEEN_CHANGES = 3
_MOST_DOUBLINGS = 200  # keeps the divisor within float64


@dataclass(frozen=True)
class Precision:
    """What is known about a run's loss scaling. The arrays have a value for each row of the gradients."""

    has_scaler: bool | None  # None if unknown
    ceiling: Floats  # the stored value at which fp16 overflows; NaN if that is unknown
    drift: Floats  # an inferred loss scale, relative to its first value; else 1
    inferred: bool = False  # no scale was recorded, but the gradients look scaled and overflowed
    overruled: bool = False  # a log gave a scale, but the gradients look unscaled already


def precision_of(gradients: Gradients | None, scale: Signal | None) -> Precision:
    """`scale` is the scaler's logged or recorded scale, whether or not the gradients still carry it."""
    declared = None if scale is None else bool((scale.values != 1).any())
    if gradients is None:
        return Precision(declared, np.zeros(0), np.zeros(0))
    representatives, ones = [row.witness for row in gradients.rows], np.ones(len(gradients))
    recorded = {snapshot.has_scaler for snapshot in representatives}
    dtypes = representatives[0].layout.dtypes
    if declared or True in recorded:
        scales = None if scale is None else _scale_at(scale, gradients.steps)
        ceiling = FP16_MAX * gradients.divisors / (math.nan if scales is None else scales)
        is_carried = any(snapshot.loss_scale for snapshot in representatives)
        return Precision(True, ceiling, ones, overruled=not is_carried)
    if recorded == {False} or "BF16" in dtypes:
        return Precision(False, ones * math.nan, ones)
    if declared is False:  # a scale of 1 is no scaler, unless it was written after unscaling
        return Precision(None, FP16_MAX * ones, ones)
    finite = gradients.finite
    looks_scaled = _early_peak(gradients.stored_peaks, finite) >= _SCALED_PEAK
    # Size alone proves nothing. Only a scaler lets a run go on after an overflow.
    if looks_scaled and (~finite[:-1] & finite[1:]).any():
        drift = _inferred_scale(gradients.steps.tolist(), gradients.stored_norms, finite)
        return Precision(True, FP16_MAX * ones, drift, inferred=True)
    return Precision(None, ones * (FP16_MAX if looks_scaled or "F16" in dtypes else math.nan), ones)


def _early_peak(peaks: Floats, usable: Flags) -> float:
    return float(median(peaks[usable if usable.any() else peaks > 0][:_EARLY_STEPS]))


def _scale_at(scale: Signal, steps: Steps) -> Floats | None:
    """The latest valid scale at each step, or the first for a step before it. None if no scale is valid."""
    scale = scale.where(np.isfinite(scale.values) & (scale.values > 0))
    return (
        scale.values[np.maximum(np.searchsorted(scale.steps, steps, "right") - 1, 0)] if len(scale) else None
    )


def with_logged_scale(snapshots: Sequence[Snapshot], logged: Signal | None) -> Sequence[Snapshot]:
    """Gives the log's loss scale to the snapshots that have none, unless they look unscaled already."""
    unknown = [snapshot for snapshot in snapshots if snapshot.loss_scale is None]
    steps = np.array([snapshot.step for snapshot in unknown], np.int64)
    scale = _scale_at(logged, steps) if logged and unknown else None
    if scale is None:
        return snapshots
    totals = [snapshot.total for snapshot in unknown]
    norms, peaks, bad = np.array(
        [(total.finite_norm(2), total.max_abs, total.nonfinite) for total in totals]
    ).T
    usable = (np.diff(steps, prepend=steps[0] - 1) != 0) & (bad == 0) & (norms > 0)
    may_be_unscaled = "F16" not in unknown[0].layout.dtypes and _early_peak(peaks, usable) < _SCALED_PEAK
    if may_be_unscaled and not _carries_scale(norms[usable], scale[usable]):
        return snapshots
    scales = iter(scale.tolist())
    return [
        replace(snapshot, loss_scale=next(scales)) if snapshot.loss_scale is None else snapshot
        for snapshot in snapshots
    ]


def _carries_scale(norms: Floats, scale: Floats) -> bool:
    """Whether the stored norms include the scale: they double when it does, or, if it seldom grows, they are large."""
    # Three steps apart, since a log may give the scale one step early.
    rise, growth = np.log2(norms[3:] / norms[:-3]), np.log2(scale[3:] / scale[:-3])
    if np.sum(np.diff(scale) > 0) >= 3 and (growth > 0).any():
        return bool(median(rise[growth > 0] / growth[growth > 0]) > 0.5)
    return not (
        median(norms[:_EARLY_STEPS] / np.sqrt(scale[:_EARLY_STEPS])) < _USUAL_NORM
        and median(scale[:_EARLY_STEPS]) > _SMALL_SCALE
    )


def _inferred_scale(steps: Sequence[int], norms: Floats, finite: Flags) -> Floats:
    """Infers a dynamic loss scale, relative to its first value. It halves at each overflow, and doubles unseen.

    A jump of the norm by about a factor of two is attributed to the scaler whenever that is possible.
    """
    exponents = np.zeros(len(steps))
    levels: deque[float] = deque(maxlen=5)
    exponent, doubled = 0, -math.inf
    for row, step in enumerate(steps):
        if finite[row] and 0 < norms[row] < math.inf:
            level = math.log2(norms[row])
            move = round(level - exponent - statistics.median(levels)) if levels else 0
            gap = step - steps[row - 1] if row else 1
            may_double = step - doubled >= _SHORTEST_GROWTH_INTERVAL
            if gap > 1 and abs(move) <= min(1 + gap // _SHORTEST_GROWTH_INTERVAL, _MOST_UNSEEN_CHANGES):
                exponent += move
            elif move == 1 and may_double:
                exponent, doubled = exponent + 1, step
            elif move == -1 and not may_double:  # that doubling was only noise
                exponent, doubled = exponent - 1, -math.inf
            levels.append(level - exponent)
        exponents[row] = exponent
        exponent -= not finite[row]
    exponents -= exponents[finite.argmax()]
    return np.exp2(np.clip(exponents, -_MOST_DOUBLINGS, _MOST_DOUBLINGS))
