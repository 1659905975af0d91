"""Finds spikes of the gradient norm, the loss and the update norm. High steps a few rows apart form one episode.

A long run has thousands of chances of a hard batch, so a spike must also stand out among the run's other rises. In
a recorded run a smaller rise counts too, if it is an outlier among the last 128 steps and has a cause: any cause
for the loss, and the data for the norm alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradtool.diagnosis.blame import EventFields, blame_of, rise_at
from gradtool.diagnosis.curve import logged_median
from gradtool.diagnosis.facts import RunFacts
from gradtool.runs.spikes import baselines_at, spikes_in
from gradtool.series import median, windows_before
from gradtool.signals import Signal, Steps

_MOST_ROWS = 20_000  # bounds the time on a long run
_TAIL = (0.5, 0.85)  # quantiles that the spikes themselves do not reach


class HighStep(NamedTuple):
    step: int
    signal: str
    factor: float  # over its baseline


class Episode(NamedTuple):
    """One spike: consecutive high steps of any signal, and their cause."""

    steps: list[HighStep]  # in order
    peak: HighStep  # the highest step of the first signal in `signals_of` that spiked
    factor: float  # the largest of any signal
    onset: int | None  # its first step with a high norm or loss; None if only the update was high
    blame: EventFields


def signals_of(facts: RunFacts) -> dict[str, Signal]:
    """Returns the signals to search for spikes, in order of preference, up to the run's failure."""
    updates = facts.run.stability.update_norm
    signals = {"grad_norm": facts.norm, "loss": facts.loss, "update_norm": updates.where(updates.values > 0)}
    if not facts.loss_shows_progress:
        del signals["loss"]
    return {name: signal.before(facts.readings.failed_at) for name, signal in signals.items()}


def episodes_of(facts: RunFacts) -> Iterator[Episode]:
    signals, axis, limits = signals_of(facts), facts.run.axis, facts.limits
    high_steps = sorted(step for name, signal in signals.items() for step in _high_steps(facts, name, signal))
    rows = np.searchsorted(axis, [high.step for high in high_steps])
    starts = np.flatnonzero(np.diff(rows, prepend=-np.inf) > limits.lasting_steps).tolist()
    order = list(signals)
    for start, end in zip(starts, [*starts[1:], len(high_steps)], strict=False):
        steps = high_steps[start:end]
        peak = min(steps, key=lambda high: (order.index(high.signal), -high.factor))
        # An update's spike comes before the gradient that shows its effect.
        onset = next((high.step for high in steps if high.signal != "update_norm"), None)
        blame = (
            blame_of(facts, steps[0].step + 1, by_batch=False) if onset is None else blame_of(facts, onset)
        )
        largest, cause = max(high.factor for high in steps), blame.get("blame")
        has_loss_risen = any(high.signal == "loss" for high in steps)
        if (
            largest > limits.spike_factor
            or (cause and has_loss_risen)
            or (cause == "data" and largest > limits.data_factor)
        ):
            yield Episode(steps, peak, largest, onset, blame)


def _high_steps(facts: RunFacts, name: str, signal: Signal) -> Iterator[HighStep]:
    limits, values = facts.limits, signal.values
    rows = _spiking_rows(facts, _at_peak_rate(facts, signal) if name == "update_norm" else signal)
    if name != "update_norm":
        outliers = [
            signal.row_at(step)
            for step, record in list(facts.run.stability.spikes.items())[-_MOST_ROWS:]
            if (rise := rise_at(signal, step))
            and rise.is_outlier(record.sample_rise if name == "loss" else None)
        ]
        rows = np.union1d(rows, np.array(outliers, np.int64))
    factors = values[rows] / baselines_at(values, rows, limits.window).level
    return (
        HighStep(step, name, factor)
        for step, factor in zip(signal.steps[rows].tolist(), factors.tolist(), strict=True)
    )


def _at_peak_rate(facts: RunFacts, updates: Signal) -> Signal:
    """Rescales the update norms to the highest learning rate so far, so that a warm restart is no spike."""
    if not (lr := facts.run.lr) or not (lr.values > 0).any():
        return updates
    lr = lr.where(lr.values > 0)
    scales = np.interp(updates.steps, lr.steps, np.maximum.accumulate(lr.values) / lr.values)
    return replace(updates, values=updates.values * scales)


def _spiking_rows(facts: RunFacts, signal: Signal) -> Steps:
    limits, values = facts.limits, signal.values
    if len(values) <= limits.min_history or not (values > 0).all():
        return np.zeros(0, np.int64)
    rows, _ = spikes_in(values, limits.spike_factor, limits.window)
    rows = rows[rows >= limits.min_history][-_MOST_ROWS:]
    levels, spreads = baselines_at(values, rows, limits.window)
    rises = np.log(values[rows] / levels)
    # A curve that is rising steadily, or has fallen far, passes its baseline harmlessly.
    early = logged_median(values[: math.ceil(len(values) * limits.level_share)])
    is_notable = (rises > limits.noise_sigmas * spreads) & (
        values[rows] > np.maximum(values[rows - 2], early)
    )
    if is_notable.any():  # the tail fit is slow
        is_notable &= rises > _largest_chance_rise(facts, signal)
    return rows[is_notable]


def _largest_chance_rise(facts: RunFacts, signal: Signal) -> float:
    """Returns the log of the rise that noise alone reaches with `spike_chance`, from an exponential tail fit."""
    limits = facts.limits
    rows = np.arange(limits.min_history, len(signal), len(signal) // _MOST_ROWS + 1)
    logs = np.log(signal.values)
    middle, high = np.quantile(logs[rows] - median(windows_before(logs, rows, limits.window)), _TAIL)
    scale = (high - middle) / math.log((1 - _TAIL[0]) / (1 - _TAIL[1]))
    return min(
        float(middle + scale * math.log(len(signal) / limits.spike_chance)), math.log(limits.runaway_factor)
    )
