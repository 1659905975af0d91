"""Which of a run's logs tells most."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gradtool.logs.columns import LOSS
from gradtool.logs.folders.candidates import Candidate
from gradtool.logs.folders.comparing import (
    continues,
    lead,
    on_steps_of,
    reach,
    shift_between,
    shifted,
    standing,
    stride,
)
from gradtool.logs.folders.sources import Writer
from gradtool.logs.log import Log
from gradtool.logs.steps import NUMBERED


def with_real_steps(candidate: Candidate, found: list[Candidate]) -> Candidate:
    """Printed output goes by the steps of the run's other logs, so that the two can be compared."""
    if candidate.source.writer is not Writer.PRINTED:
        return candidate
    for other in found:
        is_guide = other.source.writer is not Writer.PRINTED and standing(other.log) == (True, True)
        if is_guide and (log := _by_steps_of(candidate.log, other.log)):
            notices = [text for text in candidate.notices if NUMBERED not in text]
            return replace(candidate, log=log, notices=notices)
    return candidate


def _by_steps_of(printed: Log, data: Log) -> Log | None:
    if printed.numbered:
        return on_steps_of(printed, data) if printed.is_trainer and data.is_trainer else None
    if (shift := shift_between(printed, data)) is not None:
        return shifted(printed, shift)
    # Other losses, at a whole multiple of the steps: it counts the micro-batches of an accumulation.
    multiple = (reach(printed) + 1) / max(reach(data) + 1, 1)
    if round(multiple) > 1 and abs(multiple / round(multiple) - 1) < 0.05 and not continues(printed, data):
        return replace(printed, counts_batches=True)
    return None


def merit(candidate: Candidate, found: list[Candidate]) -> tuple[object, ...]:
    """Above all, that it shows how the run ended."""
    log = candidate.log
    peers = [other.log for other in found if standing(other.log) == standing(log)]
    # Counting from 0 and not from 1 is no lack.
    goes_on = reach(log) + max(stride(log), 2) > max(map(reach, peers))
    last = lead(log.attempts[-1])
    latest = max(
        int(lead(peer.attempts[-1]).steps[-1]) for peer in peers if len(peer.attempts) == len(log.attempts)
    )
    return (
        standing(log),
        log.counts_batches,  # finer than epochs, and truer than row numbers
        goes_on,
        len(log.attempts),
        last.steps[-1] + max(stride(log), 2) > latest,
        not all(np.isfinite(signal.values[-1]) for signal in log.attempts[-1].values()),
        any(LOSS in attempt for attempt in log.attempts),
        candidate.source.writer is not Writer.PRINTED,
        len(log.attempts[-1]),
        -stride(log),
        candidate.source.writer,
        -len(log.paths[0]),
    )
