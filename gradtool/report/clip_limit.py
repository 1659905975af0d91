"""Percentiles of a run's joint gradient norm, to help choose a clipping limit."""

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
_ENOUGH_STEPS = 100  # with fewer, the 99th percentile is about the maximum
_SAME_NORM = 1e-3  # clipping in half precision misses its limit by about this much


def clipping_record(run: Run, max_norm: float | None) -> Record | None:
    """Returns the percentiles of the finite joint L2 norms, and the share above `max_norm`. None if there are none."""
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
    """Yields a sentence for each reason why the percentiles may mislead."""
    unit, source = (
        run.logging.unit,
        next((given.role for given in run.inputs if given.path == signal.source), ""),
    )
    gap = float(median(np.diff(signal.steps).astype(float)))
    if signal.averaged:
        yield "Each logged norm is a mean, so single steps vary more than this."
    elif source == "gradients" and gap > 1:
        yield "Only the steps that have dumps are counted."
    elif gap > 1:
        yield f"Only one {unit} in {gap:,.0f} was recorded."
    if signal.is_disputed:
        used, other = ("log", "gradients") if source == "log" else ("gradients", "log")
        yield f"These norms are from the {used}, and differ from those of the {other}."
    if len(norms) < _ENOUGH_STEPS:
        yield "There are too few norms to trust the 99th percentile."
    at_top = int(np.sum(norms >= norms.max() * (1 - _SAME_NORM)))
    if norms.max() and at_top >= max(5, len(norms) / 50):
        yield f"{at_top:,} norms equal the maximum, {number(norms.max(), 3)}, so they may be measured after clipping."
    if source != "log" and run.gradients:
        if run.precision.inferred:
            yield "The norms seem to include an unrecorded loss scale; pass --loss-scale, or a log that has it."
        if any(
            row.peers and row.witness.rank is not None
            for row in run.gradients.rows
            if not row.witness.total.nonfinite
        ):
            yield "These are the median rank's norms before the all-reduce. The norm after it is often lower."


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
