"""Presents the intervals between checkpoints as steps of gradients, for the heat map."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

from gradtool.checkpoints.intervals import Interval
from gradtool.runs.gradients import Gradients
from gradtool.runs.snapshot import COLUMNS, Layout, Snapshot, total_of


def as_gradients(intervals: Sequence[Interval]) -> Gradients | None:
    """One step for each interval, in which every entry of a tensor has its RMS gradient."""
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
        rows = [_figures(math.prod(change.shape), change.rms_gradient or 0.0) for change in known.values()]
        figures = array("d", [row[column] for column in COLUMNS for row in rows])
        if known:
            snapshots.append(
                Snapshot(interval.last_step, interval.path, layout, figures, total_of(figures, layout.numel))
            )
    return Gradients(snapshots) if snapshots else None


def _figures(numel: int, rms: float) -> dict[str, float]:
    figures = dict.fromkeys(COLUMNS, 0.0)
    if not math.isfinite(rms):
        return figures | {"nan": numel}
    return figures | {
        "zeros": numel * (rms == 0),
        "l2": rms * math.sqrt(numel),
        "l1": rms * numel,
        "max_abs": rms,
    }
