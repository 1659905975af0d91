"""Reports the failures of earlier attempts of a restarted run.

`abandoned`: An earlier attempt failed, and the next one restarted from before that failure.

`young_attempt`: The attempt after a failed one has under `lasting_steps` rows.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradtool.diagnosis.events import Abandoned, Doubt, Event, repeats
from gradtool.diagnosis.facts import RunFacts


def detect(facts: RunFacts) -> Iterator[Event]:
    attempts = facts.run.attempts
    deaths = {
        at: cause
        for at, cause in facts.readings.abandoned.items()
        if cause.step >= attempts[at + 1].first_step
    }
    if not deaths:
        return
    at, cause = max(deaths.items())
    yield Abandoned(
        step=cause.step,
        tensor=cause.tensor,
        attempt=at + 1,
        verdict=cause.kind,
        last_step=attempts[at].last_step,
        resumed_at=attempts[at + 1].first_step,
        **repeats([death.step for death in deaths.values()]),
    )
    if (facts.run.axis >= attempts[-1].first_step).sum() < facts.limits.lasting_steps:
        yield Doubt(doubt="young_attempt", step=attempts[-1].first_step)
