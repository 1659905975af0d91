"""What a run's joint norms say about the choice of a clipping limit."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradtool.names import counted
from gradtool.report.formats import Record
from gradtool.report.text import number, percent
from gradtool.runs.run import Run
from gradtool.series import median
from gradtool.signals import Floats, Signal

_PERCENTILES = (50, 90, 99)
_ENOUGH_STEPS = 100  # with fewer, the 99th percentile is little but the largest
_SAME_NORM = 1e-3  # clipping in half precision misses its limit by about this much


def clipping_record(run: Run, max_norm: float | None) -> Record | None:
    """Of the finite joint L2 norms. None if the run has none."""
    if not run.norm or not len(norms := run.norm.values[np.isfinite(run.norm.values)]):
        return None
    return {
        "percentiles": dict(
            zip(map(str, _PERCENTILES), np.percentile(norms, _PERCENTILES).tolist(), strict=True)
        ),
        "max_norm": max_norm,
        "clipped_share": None if max_norm is None else float(np.mean(norms > max_norm)),
        "steps": len(norms),
        "nonfinite_steps": len(run.norm) - len(norms),
        "caveats": list(_caveats(run, run.norm, norms)),
    }


def _caveats(run: Run, signal: Signal, norms: Floats) -> Iterator[str]:
    unit, source = run.logging.unit, next((one.role for one in run.inputs if one.path == signal.source), "")
    gap = float(median(np.diff(signal.steps).astype(float)))
    if signal.averaged:
        yield "Each logged norm is a mean, so single steps vary more than this."
    elif source == "gradients" and gap > 1:
        yield "Only the steps that have dumps are seen."
    elif gap > 1:
        yield f"Only one {unit} in {gap:,.0f} is on record."
    if signal.is_disputed:
        used, other = ("log", "gradients") if source == "log" else ("gradients", "log")
        yield f"These are from the {used}, and differ from those of the {other}."
    if len(norms) < _ENOUGH_STEPS:
        yield "There are too few to trust the 99th percentile."
    at_top = int(np.sum(norms >= norms.max() * (1 - _SAME_NORM)))
    if norms.max() and at_top >= max(5, len(norms) / 50):
        yield f"{at_top:,} of them stop at {number(norms.max(), 3)}, so they may have been measured after clipping."
    if source != "log" and run.gradients:
        if run.precision.inferred:
            yield "They seem to hold a loss scale that nothing gave; --loss-scale or a log takes it out."
        if any(
            row.peers and row.witness.rank is not None
            for row in run.gradients.rows
            if not row.witness.total.nonfinite
        ):
            yield "They are the median rank's own, and the norm after the all-reduce is often lower."


def clipping_sentences(record: Record, unit: str) -> Iterator[str]:
    middle, high, top = (number(value, 4) for value in record["percentiles"].values())
    left_out = f", leaving out {record['nonfinite_steps']:,} with NaN or Inf" * bool(
        record["nonfinite_steps"]
    )
    yield (
        f"Joint L2 norm over {counted(record['steps'], unit)}{left_out}: "
        f"median {middle}, 90th percentile {high}, 99th {top}."
    )
    if record["max_norm"] is not None:
        clipped = round(record["clipped_share"] * record["steps"])
        yield f"A limit of {record['max_norm']:g} would clip {clipped:,} of them ({percent(record['clipped_share'])})."
    if record["caveats"]:
        yield " ".join(record["caveats"])
