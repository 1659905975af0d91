"""Checks the checkpoints, and the recorder's incidents, for damaged state from before the verdict's step.

`bad_state`: A checkpoint, buffer or optimizer moment holds NaN or Inf, or Adam's second moment underflowed to 0.

`bad_checkpoint`: The newest checkpoint holds NaN, Inf or implausible values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradtool.diagnosis.events import BadState, Doubt, Event, RecordedBadState
from gradtool.diagnosis.facts import RunFacts
from gradtool.runs.incidents import BAD_STATE


def detect(facts: RunFacts) -> Iterator[Event]:
    until, seen = facts.readings.failed_at, set()
    for incident in facts.run.incidents:
        # Every rank reports the same tensor, and the first report is enough.
        if (
            incident.kind == BAD_STATE
            and incident.origin
            and incident.step < until
            and incident.origin.name not in seen
        ):
            seen.add(incident.origin.name)
            yield RecordedBadState(
                step=incident.step, tensor=incident.origin.name, rank=incident.rank, incident=incident
            )
    read = [
        assessed
        for assessed in facts.readings.checkpoints
        if assessed.figures and not assessed.checkpoint.is_abandoned
    ]
    if read and read[-1].state in ("spoiled", "implausible"):
        yield Doubt(doubt="bad_checkpoint")
    oldest_first = (
        BadState(
            step=assessed.checkpoint.step,
            tensor=names[0],
            checkpoint=assessed.checkpoint.path,
            part=part,
            spoiled_tensors=len(names),
        )
        for assessed in read
        if (until == math.inf if assessed.checkpoint.step is None else assessed.checkpoint.step < until)
        for part in ("weights", "buffers", "optimizer", "underflowed")
        if (names := getattr(assessed.figures, part))
    )
    if oldest := next(oldest_first, None):
        yield oldest
