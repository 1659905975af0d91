"""The largest spike of the gradient norm, or of the loss where there is no norm.

A long run has a thousand chances of a hard batch, so a spike is reported only if it also stands out among the
run's other rises.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.case import Case
from gradtool.diagnosis.events import CannotRun, Doubt, Event, Lack, Spike, repeats
from gradtool.runs.spikes import baselines_at, spikes_in
from gradtool.series import median
from gradtool.signals import Floats, Signal, Steps

_MOST_CANDIDATES = 20_000
_SAMPLE = 2000  # rows that show how the norm usually varies
_ALWAYS_NOTABLE = 30


def detect(case: Case, until: float) -> Iterator[Event]:
    limits, name = case.limits, "grad_norm" if case.run.norm else "loss"
    if not (case.run.norm or case.run.loss):
        raise CannotRun(Lack.NORM)
    signal = (case.norm if case.run.norm else case.loss).before(until)
    if not (signal.values > 0).all():
        return
    rows, _ = spikes_in(signal.values, limits.spike_factor, limits.window)
    rows = rows[rows >= limits.min_history][-_MOST_CANDIDATES:]
    if not len(rows):
        return
    levels, spreads = baselines_at(signal.values, rows, limits.window)
    factors = signal.values[rows] / levels
    is_notable = (np.log(factors) > limits.noise_sigmas * spreads) & (factors > _usual_reach(case, signal))
    # A curve that is on its way up, or has fallen far, passes its baseline with no upset.
    is_notable &= signal.values[rows] > np.maximum(signal.values[rows - 2], _early_level(signal))
    rows, levels, factors = rows[is_notable], levels[is_notable], factors[is_notable]
    if not len(rows):
        return
    starts = rows[np.diff(rows, prepend=-limits.window) > limits.lasting_steps]
    peak, baseline = int(rows[factors.argmax()]), float(levels[factors.argmax()])
    first, last = _extent(signal.values, peak, limits.spike_factor * baseline)
    if len(signal) - 1 - last >= 2:
        outcome = "passed"
    else:
        outcome = "stayed" if last - first + 1 >= limits.lasting_steps else "open"
    step, last_step, peak_step = signal.steps[[first, last, peak]].tolist()
    yield Spike(
        step=step,
        last_step=last_step,
        peak_step=peak_step,
        tensor=_gained_most(case, step, peak_step) if name == "grad_norm" else None,
        signal=name,
        baseline=baseline,
        peak=float(signal.values[peak]),
        outcome=outcome,
        **repeats(signal.steps[_with_start(starts, first, peak)]),
    )
    final = float(median(signal.values[last - 1 :]))
    if outcome != "passed" and final >= limits.runaway_factor * baseline:
        yield Doubt(
            doubt="late_norm" if name == "grad_norm" else "late_rise", step=step, before=baseline, after=final
        )


def _usual_reach(case: Case, signal: Signal) -> float:
    """The factor over its baseline that this run's ordinary variation could reach once in so many rows."""
    rows = np.unique(np.linspace(case.limits.min_history, len(signal) - 1, _SAMPLE).astype(np.int64))
    rises = np.log(signal.values[rows] / baselines_at(signal.values, rows, case.limits.window).level)
    # An exponential tail, fitted to two quantiles that the spikes themselves do not reach.
    middle, high = np.quantile(rises, [0.5, 0.85])
    return min(
        float(np.exp(middle + (high - middle) / np.log(0.5 / 0.15) * np.log(20 * len(signal)))),
        _ALWAYS_NOTABLE,
    )


def _early_level(signal: Signal) -> float:
    return float(median(signal.values[: max(len(signal) // 10, 1)]))


def _extent(values: Floats, peak: int, bar: float) -> tuple[int, int]:
    calm = np.flatnonzero(values <= bar)
    return int(calm[calm < peak].max(initial=-1)) + 1, int(calm[calm > peak].min(initial=len(values))) - 1


def _with_start(starts: Steps, first: int, peak: int) -> Steps:
    """The largest spike is counted from where it is said to begin."""
    return np.union1d(np.delete(starts, np.searchsorted(starts, peak, "right") - 1), [first])


def _gained_most(case: Case, step: int, peak_step: int) -> str | None:
    gradients = case.run.gradients
    if gradients is None or peak_step not in gradients.steps:
        return None
    gains = case.tensor_norms(gradients.row_at(peak_step)) - case.usual_tensor_norms(gradients.row_at(step))
    return gradients.tensors.names[int(np.nanargmax(gains))] if not np.isnan(gains).all() else None
