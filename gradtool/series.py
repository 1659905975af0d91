"""Robust statistics of per-step values. Here NaN stands for a missing value."""

from __future__ import annotations

import numpy as np

from gradtool.signals import Flags, Floats, Steps

# The median of |a - b| for two independent normal values, in standard deviations.
MEDIAN_DIFFERENCE = 0.954


def joint_norm(norms: Floats) -> float:
    """The L2 norm of several norms, without overflow."""
    largest = float(np.fmax.reduce(norms, initial=0))
    return (
        largest * float(np.sqrt(np.nansum(np.square(norms / largest)))) if 0 < largest < np.inf else largest
    )


def median(values: Floats) -> Floats:
    """The median along the last axis, ignoring NaN. np.nanmedian is slower, and warns if all are NaN."""
    if not values.shape[-1]:
        return np.full(values.shape[:-1], np.nan)
    ordered = np.sort(values, axis=-1)
    count = np.sum(~np.isnan(ordered), axis=-1, keepdims=True)
    low, high = (np.take_along_axis(ordered, at, -1)[..., 0] for at in ((count - 1) // 2, count // 2))
    return np.asarray(low / 2 + high / 2)


def windows_before(values: Floats, rows: Steps, window: int) -> Floats:
    """For each of `rows`, the `window` values before it, padded with NaN."""
    positions = rows[:, None] + np.arange(-min(window, len(values)), 0)
    return np.where(positions >= 0, values[np.maximum(positions, 0)], np.nan)


def noise(windows: Floats) -> Floats:
    """Each row's standard deviation, estimated from successive differences so that a trend adds little."""
    return np.nan_to_num(median(np.abs(np.diff(windows))) / MEDIAN_DIFFERENCE, posinf=0)


def stretches(flags: Flags) -> list[range]:
    """The unbroken runs of True."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return [range(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]


def first_lasting(flags: Flags, length: int) -> int | None:
    """The first index at which `length` consecutive flags have been True."""
    return next((span.start + length - 1 for span in stretches(flags) if len(span) >= length), None)


def final_stretch(flags: Flags) -> int | None:
    """The index from which the flags stay True to the end, or None. An occasional False is tolerated."""
    if not flags[-3:].any():
        return None
    lead = np.cumsum(np.where(flags, 1, -3)[::-1])
    length = int(lead.argmax()) + 1
    is_lasting = lead.max() >= (1 if flags[-1] else 10)
    return len(flags) - length if is_lasting else None
