"""Presents the intervals between checkpoints as steps of gradients, for the heat map."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradtool.checkpoints.intervals import Interval
from gradtool.runs.gradients import Gradients
from gradtool.runs.snapshot import SNAPSHOT_ORDERS, Layout, snapshot_of
from gradtool.summary import Summary


def as_gradients(intervals: Sequence[Interval]) -> Gradients | None:
    """Makes one step for each interval between checkpoints, with every entry of a tensor set to its RMS gradient."""
    snapshots = []
    for interval in intervals:
        known = {name: change for name, change in interval.tensors.items() if change.rms_gradient is not None}
        # If the weights hold NaN, the optimizer's state was not read.
        known = known or {
            name: change._replace(rms_gradient=math.nan)
            for name, change in interval.tensors.items()
            if math.isnan(change.relative_update or 0)
        }
        layout = Layout(tuple(known), ("F32",) * len(known), tuple(change.shape for change in known.values()))
        summaries = [
            _uniform(math.prod(change.shape), change.rms_gradient or 0.0) for change in known.values()
        ]
        if known:
            snapshots.append(snapshot_of(interval.last_step, interval.path, layout, summaries))
    return Gradients(snapshots) if snapshots else None


def _uniform(numel: int, value: float) -> Summary:
    nan, zeros = numel * (not math.isfinite(value)), numel * (value == 0)
    size, count = (0.0, 0) if nan or zeros else (value, numel)
    return Summary(numel, nan, 0, 0, zeros, size, SNAPSHOT_ORDERS, (size or 1.0, count) * 2)
