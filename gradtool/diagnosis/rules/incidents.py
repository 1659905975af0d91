"""Reports what the recorder saw and the gradients do not show: a nonfinite update, or a run that ended mid-step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradtool.diagnosis.events import (
    Cause,
    Diverged,
    EndedAtNanGradients,
    EndedAtNanLoss,
    Event,
    NanBackward,
    NanEverywhere,
    RecordedNanUpdate,
)
from gradtool.diagnosis.facts import RunFacts
from gradtool.runs.incidents import BAD_GRADIENTS, BAD_LOSS, BAD_STATE, BAD_UPDATE, Incident

# The kinds of incident that can explain each kind of event.
_INCIDENT_KINDS = {
    "nan_update": (BAD_UPDATE,),
    **dict.fromkeys(
        ("nan_forward", "nan_backward", "nan_everywhere", "nonfinite"), (BAD_LOSS, BAD_GRADIENTS)
    ),
    "nan_loss": (BAD_LOSS,),
}


def detect(facts: RunFacts) -> Iterator[Event]:
    axis = facts.run.axis
    for incident in facts.run.incidents:
        step, origin = incident.step, incident.origin
        if incident.kind == BAD_UPDATE:
            has_recovered = incident.action in ("skip", "undone") and len(axis) and axis[-1] > step
            later = int(axis[axis > step][0]) if has_recovered else None
            yield RecordedNanUpdate(
                step=step, tensor=origin.name if origin else None, recovered_at=later, incident=incident
            )
        elif incident.action in ("exit", "stop") and incident.kind in (BAD_LOSS, BAD_GRADIENTS):
            kind = EndedAtNanLoss if incident.kind == BAD_LOSS else EndedAtNanGradients
            yield kind(step=step, step_before=facts.step_before(step), rank=incident.rank, incident=incident)


def with_incident(facts: RunFacts, event: Event) -> Event:
    """Attaches the origin of a NaN to its event, or to the divergence that led to it."""
    found: Incident | None = event.incident
    if found is None and isinstance(event, Diverged):
        later = (nan for nan in facts.run.incidents if nan.step >= event.step and nan.kind != BAD_STATE)
        return replace(event, incident=next((nan for nan in later if nan.origin), None))
    if found is None and event.step is not None:
        found = facts.incident_at(event.step, *_INCIDENT_KINDS.get(event.kind, ()))
    if found is None and isinstance(event, NanBackward | NanEverywhere) and event.recovered_at is None:
        # Under a loss scaler, the first steps of a lasting NaN pass for overflows.
        found = next((nan for nan in facts.run.incidents if nan.step > event.step and nan.is_located), None)
    if found is None or found.origin is None:
        return event
    tensor = (
        found.origin.name if found.origin.phase == "weights" and isinstance(event, Cause) else event.tensor
    )
    return replace(
        event, incident=found, tensor=tensor, rank=event.rank if found.rank is None else found.rank
    )
