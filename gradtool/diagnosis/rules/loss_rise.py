"""The loss rose by `loss_factor` for a stretch, giving back much of its progress, and then came down again."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.curve import Curve, Level
from gradtool.diagnosis.events import Event, LossRise
from gradtool.diagnosis.facts import RunFacts


def detect(facts: RunFacts) -> Iterator[Event]:
    limits, whole = facts.limits, facts.curve
    if whole is None or len(signal := whole.signal.before(facts.readings.until)) < limits.window:
        return
    curve = whole if len(signal) == len(whole) else Curve(signal, whole.name, limits)
    levels, starts, stops = curve.rolling
    at = int((levels - np.minimum.accumulate(levels)).argmax())
    rise = curve.rise_to(Level(float(levels[at]), int(starts[at]), int(stops[at])))
    if not (rise and rise.height >= limits.large_rise and curve.is_setback(rise)):
        return
    # A running mean that starts low rises too, with no progress to give back.
    if curve.progress_to(rise.best) < limits.large_rise and rise.height < math.log(limits.spike_factor):
        return
    first, middle = curve.onset_of(rise), rise.best.value + rise.height / 2
    high_rows = int((curve.values[first:] > middle).sum())
    # A shorter one is a spike, and one that has not come down is the divergence rule's.
    if high_rows >= limits.lasting_steps and levels[-1] < middle:
        yield LossRise(
            step=int(signal.steps[first]),
            witness=curve.name,
            before=curve.logged(rise.best),
            peak=curve.logged(rise.later),
            final=curve.logged(curve.last(curve.span)),
        )
