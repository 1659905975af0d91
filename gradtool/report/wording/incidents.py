"""Messages for what the recorder found during training: audit faults, and the origin of a NaN."""

from __future__ import annotations

import numpy as np

from gradtool.diagnosis import events
from gradtool.names import counted
from gradtool.report import origin as origins
from gradtool.report.wording.phrases import Phrases, Words, joined
from gradtool.runs.incidents import Incident
from gradtool.runs.run import Run

_ENDINGS = {
    "exit": "The script ended before that step's update.",
    "stop": "The recorder stopped the run there, and left the weights as they were before that step.",
    "spoiled": "The recorder stopped the run there.",
    "dropped": "The script skipped that batch.",
}


def unexplained(phrases: Phrases, event: events.Event) -> Words:
    what = {"nan_update": "weights", "nan_backward": "gradients"}.get(event.kind, "loss")
    return Words(f"At {phrases.step(event.step)} the {what} turned NaN or Inf.")


def audited(phrases: Phrases, event: events.Audited) -> Words:
    return Words(joined([f"{event.fault.summary}.", event.fault.detail]), event.fault.advice)


def _skips(run: Run, first: int) -> str:
    signals = filter(None, (run.loss, run.norm))
    bad = np.concatenate([[first], *(signal.steps[~np.isfinite(signal.values)] for signal in signals)])
    is_skipped = np.isin(run.axis[run.axis > first], bad)
    if not is_skipped.any():
        return "The recorder skipped that update."
    sentence = f"The recorder skipped that update, and {counted(int(is_skipped.sum()), 'later one')}."
    return sentence + " No update was made after it." * bool(is_skipped.all())


def with_origin(phrases: Phrases, event: events.Event, incident: Incident, words: Words) -> Words:
    """Adds the recorder's replay to a message. A located origin replaces what was inferred from the gradients."""
    origin, ending = incident.origin, _ENDINGS.get(incident.action)
    if incident.action == "skip":
        ending = _skips(phrases.run, incident.step)
    if origin is None:
        return words._replace(evidence=joined([words.evidence, ending]))
    batch = incident.batch and f"The batch is saved as {incident.batch} in the run's folder."
    details = [*(f"{sentence.rstrip('.')}." for sentence in origins.evidence(origin)), batch, ending]
    if not origin.is_located:
        advice = origins.advice(origin) if origin.reproduced is False else None
        unrepeated = "The NaN or Inf did not reproduce when the step was replayed." * (
            origin.reproduced is False
        )
        return Words(joined([words.evidence, unrepeated, *details]), advice or words.advice)
    located = joined([f"At step {incident.step}: {origins.headline(origin)}.", *details])
    if isinstance(event, events.Diverged):
        fix = None if origins.may_be_caused_by_growth(origin) else origins.advice(origin)
        return Words(
            joined([words.evidence, located]), joined([words.advice, fix and f"For the NaN or Inf: {fix}"])
        )
    if isinstance(event, events.Repeated):
        located = joined([located, "Training continued.", phrases.other_occurrences(event)])
    elif isinstance(event, events.Cause) and event.recovered_at is not None:
        located = joined([located, f"Step {event.recovered_at} is finite again."])
    return Words(located, origins.advice(origin))
