"""Runs the detectors, and picks the first cause."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gradtool.checkpoints.choice import Assessment, Trouble, assess_checkpoints
from gradtool.diagnosis.between_checkpoints import idle_findings, with_layers
from gradtool.diagnosis.case import Case
from gradtool.diagnosis.checkpoints import are_placed, state_findings, trouble_of
from gradtool.diagnosis.detectors import (
    bad_ranks,
    coverage,
    crash,
    idle_tensors,
    incidents,
    lost_progress,
    no_learning,
    nonfinite_gradients,
    nonfinite_signals,
    rate_jump,
    row_spikes,
    runaway_norm,
    spikes,
    spoiled_weights,
    stalled,
    survived_nonfinite,
)
from gradtool.diagnosis.events import (
    Abandoned,
    CannotRun,
    Cause,
    Diverged,
    Doubt,
    Event,
    Healthy,
    Lack,
    repeats,
)
from gradtool.diagnosis.progress import first_level, has_fallen, last_level
from gradtool.diagnosis.thresholds import Thresholds
from gradtool.runs.run import Run

# A cause that the run did not outlive comes before one that it did, and then the earlier before the later.
# Among those of one step, this order decides.
PRECEDENCE = (
    "diverged",
    "nan_update",
    "nan_backward",
    "nan_forward",
    "nan_everywhere",
    "nonfinite",
    "stalled",
)

_CAUSES: Mapping[str, Callable[[Case], Iterable[Event]]] = {
    "crash": crash.detect,
    "lost_progress": lost_progress.detect,
    "runaway_norm": runaway_norm.detect,
    "rate_jump": rate_jump.detect,
    "nonfinite_gradients": nonfinite_gradients.detect,
    "nonfinite_signals": nonfinite_signals.detect,
    "incidents": incidents.detect,
    "stalled": stalled.detect,
    "coverage": coverage.detect,
    "no_learning": no_learning.detect,
}
# What follows the cause is its symptom, so these are given the step at which to stop.
_FINDINGS: Mapping[str, Callable[[Case, float], Iterable[Event]]] = {
    "spikes": spikes.detect,
    "row_spikes": row_spikes.detect,
    "survived_nonfinite": survived_nonfinite.detect,
    "idle_tensors": idle_tensors.detect,
    "bad_ranks": bad_ranks.detect,
    "spoiled_state": incidents.state_findings,
}
# If such a doubt is right, what was saved after its step is no good.
_OF_THE_WEIGHTS = (
    "late_rise",
    "mild_rise",
    "noisy_rise",
    "bad_start",
    "late_nonfinite",
    "zero_loss",
    "loss_ends",
)
_MOST_ABANDONED = 20  # the latest attempts that are examined


@dataclass(frozen=True)
class Outcome:
    verdict: Event  # a Cause, a Doubt, or Healthy
    findings: list[Event]
    skipped: dict[str, Lack]
    checkpoints: list[Assessment]
    trouble: Trouble | None


# NaN marks what is missing throughout, and every comparison with it is meant to be false.
@np.errstate(all="ignore")
def examine(run: Run, limits: Thresholds | None = None) -> Outcome:
    case, skipped = Case(run, limits or Thresholds()), dict[str, Lack]()
    events = _events(_CAUSES, case, skipped)
    # It reads a checkpoint, so it is spared where an earlier cause would outrank it.
    cause = _first_cause([*events, *spoiled_weights.detect(case, _first_cause(events))])
    until = math.inf if cause is None else cause.step
    findings = _events(
        {name: partial(_up_to, detect, until) for name, detect in _FINDINGS.items()}, case, skipped
    )
    doubts = [event for event in (*events, *findings) if isinstance(event, Doubt)]
    troubles = (doubt for doubt in doubts if doubt.doubt in _OF_THE_WEIGHTS)
    trouble = trouble_of(cause or next(troubles, None))
    checkpoints = assess_checkpoints(
        run.checkpoints, trouble, are_placed=are_placed(case), read_all=run.reads_all_checkpoints
    )
    newest = next(
        (one for one in reversed(checkpoints) if one.figures and not one.checkpoint.is_abandoned), None
    )
    if newest and newest.state == "spoiled":
        doubts.append(Doubt(doubt="bad_checkpoint", step=newest.checkpoint.step))
    findings = [event for event in findings if not isinstance(event, Doubt)]
    if run.gradients is None:
        if isinstance(cause, Diverged):
            cause = with_layers(case, cause, checkpoints)
        if (idle := idle_findings(case, checkpoints)) is not None:
            findings += idle
            del skipped["idle_tensors"]
    abandoned = list(_abandoned(case))
    findings += [*state_findings(checkpoints, cause), *abandoned]
    if abandoned and (run.axis >= run.attempts[-1].first_step).sum() < case.limits.lasting_steps:
        doubts.append(Doubt(doubt="young_attempt", step=run.attempts[-1].first_step))
    findings = [
        incidents.with_incident(case, event) for event in sorted(findings, key=lambda one: one.step or 0)
    ]
    verdict = incidents.with_incident(case, cause) if cause else next(iter(doubts), None) or _healthy(case)
    return Outcome(verdict, findings, skipped, checkpoints, trouble)


def _up_to(detect: Callable[[Case, float], Iterable[Event]], until: float, case: Case) -> Iterable[Event]:
    return detect(case, until)


def _events(
    detectors: Mapping[str, Callable[[Case], Iterable[Event]]], case: Case, skipped: dict[str, Lack]
) -> list[Event]:
    events: list[Event] = []
    for name, detect in detectors.items():
        try:
            events += detect(case)
        except CannotRun as refusal:
            skipped[name] = refusal.lack
    return events


def _first_cause(events: Iterable[Event]) -> Cause | None:
    return min(
        (event for event in events if isinstance(event, Cause)),
        key=lambda cause: (cause.recovered_at is not None, cause.step, PRECEDENCE.index(cause.kind)),
        default=None,
    )


def _healthy(case: Case) -> Healthy:
    losses, norm = case.loss.values, case.run.norm
    return Healthy(
        first_loss=first_level(losses) if len(losses) else None,
        final_loss=last_level(losses) if len(losses) else None,
        has_fallen=has_fallen(losses, case.limits),
        skipped_steps=int((~np.isfinite(norm.values)).sum()) if norm else 0,
    )


def _abandoned(case: Case) -> Iterator[Event]:
    """Earlier attempts that died after the step from which the next one went on."""
    attempts, deaths = case.run.attempts, []
    for position, build in case.run.abandoned[-_MOST_ABANDONED:]:
        cause = _first_cause(_events(_CAUSES, Case(build(), case.limits), {}))
        resumed_at = attempts[position + 1].first_step
        if cause and cause.step >= resumed_at:
            deaths.append(
                Abandoned(
                    step=cause.step,
                    tensor=cause.tensor,
                    attempt=position + 1,
                    verdict=cause.kind,
                    last_step=attempts[position].last_step,
                    resumed_at=resumed_at,
                )
            )
    if deaths:
        yield replace(deaths[-1], **repeats([death.step for death in deaths]))
