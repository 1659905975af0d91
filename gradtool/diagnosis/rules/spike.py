"""The largest spike of the gradient norm, and of the loss if the norm did not show that one.

A spike is `spike_factor` times the median of the `window` before it. A long run has a thousand chances of a hard batch,
so it is reported only if it also stands out among the run's other rises.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.curve import logged_median
from gradtool.diagnosis.events import CannotRun, Event, SkipReason, Spike, repeats
from gradtool.diagnosis.facts import RunFacts
from gradtool.runs.spikes import baselines_at, spikes_in
from gradtool.series import median, windows_before
from gradtool.signals import Signal, Steps

_MOST_ROWS = 20_000  # that are looked at, which bounds the time
_TAIL = (0.5, 0.85)  # quantiles that the spikes themselves do not reach


def detect(facts: RunFacts) -> Iterator[Event]:
    if not (facts.run.norm or facts.run.loss):
        raise CannotRun(SkipReason.NORM)
    norm, loss = (signal.before(facts.readings.until) for signal in (facts.norm, facts.loss))
    norm_rows = _spiking_rows(facts, norm)
    if len(norm_rows):
        yield _largest(facts, norm, norm_rows, "grad_norm")
    if facts.loss_shows_progress and len(rows := _spiking_rows(facts, loss)):
        spike = _largest(facts, loss, rows, "loss")
        near = np.abs(norm_rows - norm.row_at(spike.step or 0)) <= facts.limits.lasting_steps
        if not near.any():
            yield spike


def _spiking_rows(facts: RunFacts, signal: Signal) -> Steps:
    limits, values = facts.limits, signal.values
    if len(values) <= limits.min_history or not (values > 0).all():
        return np.zeros(0, np.int64)
    rows, _ = spikes_in(values, limits.spike_factor, limits.window)
    rows = rows[rows >= limits.min_history][-_MOST_ROWS:]
    levels, spreads = baselines_at(values, rows, limits.window)
    rises = np.log(values[rows] / levels)
    # A curve that is on its way up, or has fallen far, passes its baseline with no upset.
    early = logged_median(values[: math.ceil(len(values) * limits.level_share)])
    is_notable = (rises > limits.noise_sigmas * spreads) & (
        values[rows] > np.maximum(values[rows - 2], early)
    )
    if is_notable.any():  # the reach takes long to work out
        is_notable &= rises > _usual_reach(facts, signal)
    return rows[is_notable]


def _usual_reach(facts: RunFacts, signal: Signal) -> float:
    """The log of the factor that the run's ordinary variation reaches with `spike_chance`, by an exponential tail."""
    limits = facts.limits
    rows = np.arange(limits.min_history, len(signal), len(signal) // _MOST_ROWS + 1)
    logs = np.log(signal.values)
    middle, high = np.quantile(logs[rows] - median(windows_before(logs, rows, limits.window)), _TAIL)
    scale = (high - middle) / math.log((1 - _TAIL[0]) / (1 - _TAIL[1]))
    return min(
        float(middle + scale * math.log(len(signal) / limits.spike_chance)), math.log(limits.runaway_factor)
    )


def _largest(facts: RunFacts, signal: Signal, rows: Steps, name: str) -> Spike:
    limits, values = facts.limits, signal.values
    peak = int(rows[(values[rows] / baselines_at(values, rows, limits.window).level).argmax()])
    baseline = logged_median(values[:peak][-limits.window :])
    calm = np.flatnonzero(values <= limits.spike_factor * baseline)
    first, last = (
        int(calm[calm < peak].max(initial=-1)) + 1,
        int(calm[calm > peak].min(initial=len(values))) - 1,
    )
    outcome = (
        "passed"
        if len(signal) - last > 2
        else "stayed"
        if last - first + 1 >= limits.lasting_steps
        else "open"
    )
    # Rows that are close together are one spike, and the largest is counted from where it is said to begin.
    starts = rows[np.diff(rows, prepend=-limits.window) > limits.lasting_steps]
    starts = np.union1d(np.delete(starts, np.searchsorted(starts, peak, "right") - 1), [first])
    step, last_step, peak_step = signal.steps[[first, last, peak]].tolist()
    return Spike(
        step=step,
        last_step=last_step,
        peak_step=peak_step,
        tensor=_gained_most(facts, step, peak_step) if name == "grad_norm" else None,
        signal=name,
        baseline=baseline,
        peak=float(values[peak]),
        outcome=outcome,
        **repeats(signal.steps[starts]),
    )


def _gained_most(facts: RunFacts, step: int, peak_step: int) -> str | None:
    gradients = facts.run.gradients
    if gradients is None or peak_step not in gradients.steps:
        return None
    gains = facts.tensor_norms(gradients.row_at(peak_step)) - facts.usual_tensor_norms(gradients.row_at(step))
    return gradients.tensors.names[int(np.nanargmax(gains))] if not np.isnan(gains).all() else None
