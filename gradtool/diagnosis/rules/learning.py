"""Whether the run is learning: a loss that has fallen, or a reward that has risen, by more than its noise.

One that has not is `stalled` if the run is long enough, and calm enough, to show that. Otherwise it is inconclusive.
A run can also be ruined before its first logged row, and then its loss falls to no purpose: 44, 2.4, 2.3, 2.3, ...
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.curve import Curve, logged_median
from gradtool.diagnosis.events import Doubt, Event, Healthy, NeverLearned
from gradtool.diagnosis.facts import RunFacts, begins_at_the_start
from gradtool.diagnosis.thresholds import CLASSES


def detect(facts: RunFacts) -> Iterator[Event]:
    if curve := facts.curve:
        yield _judged(facts, curve)


def _judged(facts: RunFacts, curve: Curve) -> Event:
    limits, values, steps = facts.limits, curve.signal.values, curve.signal.steps
    end = curve.last(max(curve.span, len(curve) // limits.window))
    first, last = float(values[0]), curve.logged(end)
    classes = _classes_guessed_among(facts, curve)
    never_left_guessing = classes is not None and abs(first / math.log(classes) - 1) < limits.guessing_margin
    never_left_guessing = never_left_guessing and not curve.has_fallen(len(curve) // 3, at_all=True)
    if _is_frozen(facts, curve) or (
        _is_long(facts, curve) and (never_left_guessing or _is_flat(facts, curve))
    ):
        return NeverLearned(
            step=int(steps[0]),
            last_step=int(steps[-1]),
            first_loss=first,
            final_loss=last,
            classes=classes if never_left_guessing else None,
        )
    has_settled = (
        curve.name == "loss" and len(curve) >= limits.window and not curve.has_fallen(len(curve) // 4)
    )
    if len(curve) < limits.min_history:
        return Doubt(doubt="too_short", before=first, after=last)
    if classes and (never_left_guessing or (has_settled and _is_exactly_guessing(facts, curve, classes))):
        return Doubt(doubt="guessing", step=int(steps[0]), before=classes, after=last)
    # A fall that rests on the first row alone may be that of a model which was ruined at once.
    is_one_leap = len(curve) > limits.window and first > limits.spike_factor * values[1] > 0
    if not curve.has_fallen() or (is_one_leap and not curve.has_fallen(1, at_all=True)):
        return Doubt(doubt="flat", before=first, after=last)
    if (
        curve.name == "loss"
        and last < -limits.unbounded_factor * max(abs(first), 1)
        and curve.has_fallen(len(curve) // 2)
    ):
        return Doubt(doubt="unbounded", before=first, after=last)
    norms = facts.norm.values
    if (
        has_settled
        and len(norms)
        and last > limits.large_rise
        and limits.collapse_factor * (final := logged_median(norms[-curve.span :])) < norms[0]
    ):
        return Doubt(doubt="collapsed_norm", step=int(steps[0]), before=float(norms[0]), after=final)
    norm = facts.run.norm
    return Healthy(
        witness=curve.name,
        first_loss=first,
        final_loss=last,
        final_rows=end.stop - end.start,
        skipped_steps=int((~np.isfinite(norm.values)).sum()) if norm else 0,
    )


def _classes_guessed_among(facts: RunFacts, curve: Curve) -> int | None:
    """If the later half of the loss is near that of guessing."""
    end = curve.logged(curve.last(len(curve) // 2 + 1))
    limits = facts.limits
    near = (
        count for count in CLASSES if -limits.guessing_margin < end / math.log(count) - 1 < limits.least_fall
    )
    return next(near, None) if curve.name == "loss" else None


def _is_exactly_guessing(facts: RunFacts, curve: Curve, classes: int) -> bool:
    """A sound loss can settle near that level by accident, but seldom on it."""
    lowest = min(curve.logged(curve.last(rows)) for rows in (len(curve) // 2 + 1, curve.span))
    return lowest / math.log(classes) > 1 - facts.limits.least_fall / 2


def _is_frozen(facts: RunFacts, curve: Curve) -> bool:
    """A loss that has not fallen, and repeats to the last digit, comes from weights that do not change."""
    last = curve.values[-max(facts.limits.stalled_steps, len(curve) // 2) :]
    is_repeated = (
        len(last) >= facts.limits.stalled_steps and (last == last[0]).all() and curve.signal.values[-1]
    )
    return bool(curve.name == "loss" and is_repeated and curve.values[0] - last[0] < facts.limits.least_fall)


def _is_long(facts: RunFacts, curve: Curve) -> bool:
    limits, steps = facts.limits, curve.signal.steps
    needed = limits.flat_epochs if facts.run.logging.unit == "epoch" else limits.flat_steps
    length = steps[-1] - steps[0] + 1
    return bool(begins_at_the_start(steps) and length >= needed and len(curve) >= 2 * limits.min_history)


def _is_flat(facts: RunFacts, curve: Curve) -> bool:
    """Whether it has fallen by next to nothing, though even its first rows are calm enough to have shown a fall."""
    limits = facts.limits
    if curve.name != "loss" or curve.has_fallen() or 2 * curve.error(curve.span) >= limits.flat_share:
        return False
    fall = curve.level(0, curve.span).value - curve.last(curve.span).value
    return fall < limits.least_fall / 2 or not curve.has_fallen(at_all=True)
