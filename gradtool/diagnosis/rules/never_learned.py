"""Detects a loss that never fell, or that sits at chance level.

`stalled`: Or the loss never fell: it repeats exactly, or stays flat or at chance level for the first `flat_steps`
steps or more.

`guessing`: The loss settled at chance level for 2, 10, 100 or 1,000 classes.

A model can collapse before its first logged row. Its loss then falls, but only to chance level: 44, 2.4, 2.3,
2.3...
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradtool.diagnosis.curve import Curve
from gradtool.diagnosis.events import Doubt, Event, NeverLearned
from gradtool.diagnosis.facts import RunFacts, begins_at_the_start
from gradtool.diagnosis.thresholds import CLASSES, Thresholds


def detect(facts: RunFacts) -> Iterator[Event]:
    curve, limits = facts.curve, facts.limits
    if curve is None or curve.name != "loss" or facts.run.logging.has_moving_target:
        return
    steps, first, last = curve.signal.steps, float(curve.signal.values[0]), curve.logged(curve.end)
    classes = _classes_guessed_among(curve, limits)
    never_left = classes is not None and _never_left_guessing(curve, classes, limits)
    if _is_frozen(curve, limits) or (_is_long(facts, curve) and (never_left or _is_flat(curve, limits))):
        yield NeverLearned(
            step=int(steps[0]),
            last_step=int(steps[-1]),
            first_loss=first,
            final_loss=last,
            classes=classes if never_left else None,
        )
    elif classes and len(curve) >= limits.min_history and (never_left or _settled_on(curve, classes, limits)):
        yield Doubt(doubt="guessing", step=int(steps[0]), before=classes, after=last)


def _later_half(curve: Curve) -> float:
    return curve.logged(curve.last(len(curve) // 2 + 1))


def _classes_guessed_among(curve: Curve, limits: Thresholds) -> int | None:
    excesses = {count: _later_half(curve) / math.log(count) - 1 for count in CLASSES}
    return next(
        (count for count in CLASSES if -limits.guessing_margin < excesses[count] < limits.least_fall), None
    )


def _never_left_guessing(curve: Curve, classes: int, limits: Thresholds) -> bool:
    began_there = abs(curve.signal.values[0] / math.log(classes) - 1) < limits.guessing_margin
    return bool(began_there) and not curve.has_fallen(len(curve) // 3, at_all=True)


def _settled_on(curve: Curve, classes: int, limits: Thresholds) -> bool:
    """Whether the loss settled right at chance level. A healthy loss may settle near it, but seldom on it."""
    lowest = min(_later_half(curve), curve.logged(curve.last(curve.span)))
    return curve.has_settled() and lowest / math.log(classes) > 1 - limits.least_fall / 2


def _is_frozen(curve: Curve, limits: Thresholds) -> bool:
    """Whether the loss has not fallen and repeats to the last digit, so that the weights cannot be changing."""
    last = curve.values[-max(limits.stalled_steps, len(curve) // 2) :]
    is_repeated = len(last) >= limits.stalled_steps and (last == last[0]).all() and curve.signal.values[-1]
    return bool(is_repeated and curve.values[0] - last[0] < limits.least_fall)


def _is_long(facts: RunFacts, curve: Curve) -> bool:
    limits, steps = facts.limits, curve.signal.steps
    needed = limits.flat_epochs if facts.run.logging.unit == "epoch" else limits.flat_steps
    length = steps[-1] - steps[0] + 1
    return bool(begins_at_the_start(steps) and length >= needed and len(curve) >= 2 * limits.min_history)


def _is_flat(curve: Curve, limits: Thresholds) -> bool:
    """Whether the loss has hardly fallen, though its noise is low enough to show a fall of `flat_share`."""
    if curve.has_fallen() or 2 * curve.error(curve.span) >= limits.flat_share:
        return False
    fall = curve.level(0, curve.span).value - curve.last(curve.span).value
    return fall < limits.least_fall / 2 or not curve.has_fallen(at_all=True)
