"""Buffers or the optimizer's state hold NaN or Inf, in a checkpoint or as the recorder saw, before any other fault."""

from __future__ import annotations

from collections.abc import Iterator

from gradtool.diagnosis.events import BadState, Doubt, Event, SpoiledState
from gradtool.diagnosis.facts import RunFacts
from gradtool.runs.incidents import BAD_STATE


def detect(facts: RunFacts) -> Iterator[Event]:
    until, seen = facts.readings.until, set()
    for incident in facts.run.incidents:
        # Each rank reports its own; the first of each tensor is enough.
        if (
            incident.kind == BAD_STATE
            and incident.origin
            and incident.step < until
            and incident.origin.name not in seen
        ):
            seen.add(incident.origin.name)
            yield SpoiledState(
                step=incident.step, tensor=incident.origin.name, rank=incident.rank, incident=incident
            )
    read = [one for one in facts.readings.checkpoints if one.figures and not one.checkpoint.is_abandoned]
    if read and read[-1].state in ("spoiled", "implausible"):
        yield Doubt(doubt="bad_checkpoint")
    oldest_first = (
        BadState(
            step=one.checkpoint.step,
            tensor=names[0],
            checkpoint=one.checkpoint.path,
            part=part,
            spoiled_tensors=len(names),
        )
        for one in read
        if (until == float("inf") if one.checkpoint.step is None else one.checkpoint.step < until)
        for part in ("weights", "buffers", "optimizer", "underflowed")
        if (names := getattr(one.figures, part))
    )
    if oldest := next(oldest_first, None):
        yield oldest
