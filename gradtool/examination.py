"""Diagnoses a Run: finds the verdict, reads the checkpoints and dumps that it makes relevant, and adds findings."""

from __future__ import annotations

import bisect
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from gradtool.checkpoints.choice import Assessment, FaultOnset, assess_checkpoints, resume_point
from gradtool.checkpoints.intervals import interval_between
from gradtool.diagnosis.events import Blamed, Cause, Diverged, Event, NeverLearned, SkipReason
from gradtool.diagnosis.facts import NonfiniteCheckpoint, Readings, RunFacts
from gradtool.diagnosis.ranking import (
    doubts_the_weights,
    is_finding,
    run_rules,
    verdict_among,
    with_miswiring,
)
from gradtool.diagnosis.rules import FINDING_RULES, VERDICT_RULES, row_spike
from gradtool.diagnosis.rules.incidents import with_incident
from gradtool.diagnosis.thresholds import Thresholds
from gradtool.runs.run import Run
from gradtool.signals import Floats
from gradtool.storage import stores

AnyEvent = TypeVar("AnyEvent", bound=Event)
_MOST_ABANDONED = 20  # only this many of the latest attempts are diagnosed, to bound the time


@dataclass(frozen=True)
class Outcome:
    """A diagnosis as data, before it is put into words."""

    verdict: Event  # a Cause, a Doubt, Miswired or Healthy
    findings: list[Event]
    skipped: dict[str, SkipReason]
    checkpoints: Sequence[Assessment]
    onset: FaultOnset | None


# The rules use NaN for missing values, and rely on comparisons with it being false.
@np.errstate(all="ignore")
def examine(run: Run, limits: Thresholds | None = None) -> Outcome:
    facts = RunFacts(run, limits or Thresholds())
    events, skipped = run_rules(VERDICT_RULES, facts)
    if checkpoint := _nonfinite_checkpoint(facts, verdict_among(events)):
        facts = facts.with_readings(Readings(nonfinite_checkpoint=checkpoint))
        events = run_rules(VERDICT_RULES, facts).events
    verdict = verdict_among(events)
    onset = _fault_onset_of(
        verdict if isinstance(verdict, Cause) else next(filter(doubts_the_weights, events), None)
    )
    facts = facts.with_readings(_readings(facts, verdict, onset))
    if facts.readings.over_onset:
        events = run_rules(VERDICT_RULES, facts).events
    later = run_rules(FINDING_RULES, facts)
    findings = sorted(filter(is_finding, later.events), key=lambda finding: finding.step or 0)
    verdict, findings = with_miswiring(verdict_among([*events, *later.events]), findings, facts.limits.window)
    return Outcome(
        with_batch(run, with_incident(facts, verdict)),
        [with_batch(run, with_incident(facts, finding)) for finding in findings],
        skipped | later.skipped,
        facts.readings.checkpoints,
        onset,
    )


def with_batch(run: Run, event: AnyEvent) -> AnyEvent:
    """Replaces the name of a blamed batch by its full path, or by None if the file has been deleted."""
    if not (isinstance(event, Blamed) and event.batch):
        return event
    path = os.path.join(os.path.dirname(run.stability.source), event.batch)
    return replace(event, batch=path if stores.is_file(path) else None)


def _checkpoint_steps_match(run: Run) -> bool:
    """Whether the checkpoints' step numbers are in the same unit as the log's."""
    return run.logging.unit != "row" and (not run.logging.counts_batches or run.gradients is not None)


def _fault_onset_of(event: Event | None) -> FaultOnset | None:
    """Returns the step at which a failure or suspected failure began, and the last step whose checkpoint is safe."""
    if event is None or event.step is None:
        return None
    # The first high loss comes from weights that the previous step's update had already damaged.
    last_sound = event.step - (2 if isinstance(event, Diverged) else 1)
    if isinstance(event, Cause) and event.step_before is not None:
        last_sound = min(last_sound, event.step_before)
    return FaultOnset(event.step, last_sound, isinstance(event, Cause))


def _nonfinite_checkpoint(facts: RunFacts, verdict: Event) -> NonfiniteCheckpoint | None:
    """Finds the first checkpoint with nonfinite weights. Reads none if an earlier failure would outrank it."""
    run = facts.run
    if len(run.axis) and not _checkpoint_steps_match(run):
        return None
    reached = max((int(signal.steps[-1]) for signal in (facts.loss, facts.norm) if signal), default=None)
    checkpoints = [checkpoint for checkpoint in run.checkpoints if not checkpoint.is_abandoned]
    numbered = [checkpoint for checkpoint in checkpoints if checkpoint.step is not None]
    # A checkpoint that training continued from cannot be what ended the run.
    suspects = (
        (numbered[-1:] or checkpoints)
        if reached is None
        else [saved for saved in numbered if (saved.step or 0) >= reached]
    )
    if not suspects:
        return None
    suspect, step_before = suspects[0], None
    is_fatal = (
        isinstance(verdict, Cause) and verdict.recovered_at is None and not isinstance(verdict, NeverLearned)
    )
    if (
        is_fatal and (suspect.step is None or (verdict.step or 0) <= suspect.step)
    ) or not suspect.figures.weights:
        return None
    if suspect in numbered:
        # Nonfinite weights stay nonfinite, so a binary search finds the first with few reads.
        at = bisect.bisect_left(
            numbered, True, hi=numbered.index(suspect), key=lambda saved: bool(saved.figures.weights)
        )
        suspect, step_before = numbered[at], numbered[at - 1].step if at else None
    return NonfiniteCheckpoint(suspect.path, suspect.step or 0, step_before, suspect.figures.weights)


def _readings(facts: RunFacts, verdict: Event, onset: FaultOnset | None) -> Readings:
    """Reads the checkpoints, dumps and earlier attempts that the finding rules need, given the verdict."""
    run = facts.run
    # Never learning has no onset, so no finding is its symptom.
    until = verdict.step if isinstance(verdict, Cause) and not isinstance(verdict, NeverLearned) else math.inf
    checkpoints = assess_checkpoints(
        run.checkpoints,
        onset,
        are_steps_comparable=_checkpoint_steps_match(run),
        read_all=run.reads_all_checkpoints,
    )
    verdicts = {
        position: verdict_among(run_rules(VERDICT_RULES, RunFacts(build(), facts.limits)).events)
        for position, build in run.abandoned[-_MOST_ABANDONED:]
    }
    readings = facts.readings._replace(
        failed_at=until,
        died_at=until if isinstance(verdict, Cause) and verdict.recovered_at is None else math.inf,
        checkpoints=checkpoints,
        row_norms=_row_norms(facts, until),
        abandoned={position: event for position, event in verdicts.items() if isinstance(event, Cause)},
    )
    if run.gradients or not (sound := resume_point(checkpoints)):
        return readings
    stateless = len(sound.figures.stateless)
    if sound.figures.moments:
        earlier = sound.earlier if sound.earlier and sound.earlier.figures.moments else None
        interval = interval_between(earlier, sound, with_updates=stateless > 0)
        readings = readings._replace(last_sound=interval, stateless=stateless)
    after = (saved for saved in run.checkpoints if (saved.step or 0) >= until and not saved.is_abandoned)
    if isinstance(verdict, Diverged) and (first_after := next(after, None)):
        readings = readings._replace(over_onset=interval_between(sound, first_after))
    return readings


def _row_norms(facts: RunFacts, until: float) -> dict[tuple[int, int], Floats]:
    """Reads from the dumps the row norms that the row spike rule needs, on the same scale as the tensors' norms."""
    run, found = facts.run, {}
    for row, column in row_spike.cells_to_read(facts, until):
        snapshot = facts.gradients().rows[row].witness
        name = facts.gradients().tensors.name_in(snapshot, column)
        if name is not None and (stored := run.row_norms(snapshot, name)) is not None:
            found[row, column] = stored / (snapshot.divisor * run.precision.drift[row])
    return found
