"""Runs the rules, and picks the verdict among their events.

The verdict is about the last attempt of a restarted run. Among several failures, one that the run did not recover
from comes first, and then the earliest. Where the recorder replayed a step, what it found overrides the rules.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from gradtool.diagnosis.events import (
    Audited,
    CannotRun,
    Cause,
    Doubt,
    Event,
    Miswired,
    NeverLearned,
    SkipReason,
)
from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.rules import Rules

# An earlier line outranks a later one. Within a line, a failure with no recovery comes first, then the earlier step,
# then the order in the line. Events of any other kind are findings.
RANKING = (
    ("diverged", "nan_update", "nan_backward", "nan_forward", "nan_everywhere", "nonfinite", "stalled"),
    ("late_nonfinite", "zero_loss", "loss_ends", "late_rise", "mild_rise", "new_cycle", "norm_rise"),
    ("never_learned",),
    ("guessing", "collapsed_norm"),
    ("crashed",),
    ("bad_checkpoint", "young_attempt", "unbounded", "unjoined"),
    ("nothing", "no_loss", "rewards", "rivals", "too_short", "flat"),
    ("healthy",),
)
_PLACES = {name: (row, at) for row, names in enumerate(RANKING) for at, name in enumerate(names)}
_DOUBTS_ABOUT_WEIGHTS = (
    "late_nonfinite",
    "zero_loss",
    "loss_ends",
    "late_rise",
    "mild_rise",
    "guessing",
    "collapsed_norm",
)


class RuleResults(NamedTuple):
    events: list[Event]
    skipped: dict[str, SkipReason]


def run_rules(rules: Rules, facts: RunFacts) -> RuleResults:
    results = RuleResults([], {})
    for name, detect in rules.items():
        try:
            results.events.extend(detect(facts))
        except CannotRun as refusal:
            results.skipped[name] = refusal.reason
    return results


def _name(event: Event) -> str:
    if isinstance(event, Doubt):
        return event.doubt
    return "never_learned" if isinstance(event, NeverLearned) else event.kind


def is_finding(event: Event) -> bool:
    return _name(event) not in _PLACES


def verdict_among(events: Iterable[Event]) -> Event:
    """Returns the highest-ranking event. The coverage rule or the learning rule always yields a candidate."""

    def rank(event: Event) -> tuple[int, bool, int, int]:
        row, place = _PLACES[_name(event)]
        return row, isinstance(event, Cause) and event.recovered_at is not None, event.step or 0, place

    return min((event for event in events if not is_finding(event)), key=rank)


def with_miswiring(verdict: Event, findings: list[Event], window: int) -> tuple[Event, list[Event]]:
    """Makes the first certain audit fault the verdict. The failure that it outranks becomes a finding."""
    faults = [event for event in findings if isinstance(event, Audited) and event.fault.is_certain]
    is_nan = verdict.kind.startswith(("nan", "nonfinite"))
    if not faults or (isinstance(verdict, Cause) and is_nan and verdict.recovered_at is None):
        return verdict, findings
    first = faults[0]
    if verdict.kind == "diverged" and (verdict.step or 0) + window < first.fault.step:
        return verdict, findings
    others = [verdict] * isinstance(verdict, Cause) + [event for event in findings if event is not first]
    return Miswired(step=first.step, tensor=first.tensor, fault=first.fault), others


def doubts_the_weights(event: Event) -> bool:
    """Whether an inconclusive event makes the checkpoints after its step unsafe to resume from."""
    return _name(event) in _DOUBTS_ABOUT_WEIGHTS
