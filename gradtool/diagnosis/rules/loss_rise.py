"""Reports a lasting rise of the loss that is not a divergence.

`loss_rise`: The loss's rolling median rose by `loss_factor` for `lasting_steps` rows, and then recovered or stayed
far below its start.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradtool.diagnosis.curve import Curve
from gradtool.diagnosis.events import Event, LossRise
from gradtool.diagnosis.facts import RunFacts


def detect(facts: RunFacts) -> Iterator[Event]:
    limits, whole = facts.limits, facts.curve
    if whole is None or len(signal := whole.signal.before(facts.readings.failed_at)) < limits.window:
        return
    curve = whole if len(signal) == len(whole) else Curve(signal, whole.name, limits)
    # A running average that starts low rises too, so a mild rise counts only after some progress.
    if not (rise := curve.highest_rise) or (
        curve.values[0] - rise.best.value < limits.large_rise and rise.height < math.log(limits.spike_factor)
    ):
        return
    first, middle = curve.onset_of(rise), rise.best.value + rise.height / 2
    stays = curve.last(curve.span).value >= middle
    # A shorter rise is a spike.
    if (stays or curve.is_setback(rise)) and (curve.values[first:] > middle).sum() >= limits.lasting_steps:
        yield LossRise(
            step=int(signal.steps[first]),
            witness=curve.name,
            before=curve.logged(rise.best),
            peak=curve.logged(rise.later),
            final=curve.logged(curve.last(curve.span)),
        )
