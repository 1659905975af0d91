"""Reads the error that ends a job's printed output.

`nonfinite`: Or the job stopped with an error that names a NaN.

`crashed`: The output ends in an error.

A message such as `Loss is nan, stopping training` replaces that step's row, and is the only trace of the NaN.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.events import Crash, Event, ReportedNan
from gradtool.diagnosis.facts import RunFacts


def detect(facts: RunFacts) -> Iterator[Event]:
    ending, axis = facts.run.logging.ending, facts.run.axis
    if ending is None or not len(axis):
        return
    last = int(axis[-1])
    if ending.kind == "nonfinite" and facts.nonfinite_from is None:
        stride = int(np.median(np.diff(axis[-facts.limits.window :]))) if len(axis) > 1 else 1
        yield ReportedNan(step=last + stride, step_before=last, message=ending.text, place=ending.place)
    elif ending.kind == "error":
        yield Crash(doubt="crashed", step=last, message=ending.text, place=ending.place)
