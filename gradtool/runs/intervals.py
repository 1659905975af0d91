"""The intervals between a run's checkpoints, as steps of gradients."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

from gradtool.checkpoints.intervals import Interval
from gradtool.runs.gradients import Gradients
from gradtool.runs.snapshot import COLUMNS, Layout, Snapshot, total_of


def as_gradients(intervals: Sequence[Interval]) -> Gradients | None:
    """Each interval as one step of mean gradients, for the heat map."""
    snapshots = []
    for interval in intervals:
        known = {name: one for name, one in interval.tensors.items() if one.rms_gradient is not None}
        # Spoiled weights leave the optimizer's state unread.
        known = known or {
            name: one._replace(rms_gradient=math.nan)
            for name, one in interval.tensors.items()
            if math.isnan(one.relative_update or 0)
        }
        layout = Layout(tuple(known), ("F32",) * len(known), tuple(one.shape for one in known.values()))
        rows = [_figures(math.prod(one.shape), one.rms_gradient or 0.0) for one in known.values()]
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
