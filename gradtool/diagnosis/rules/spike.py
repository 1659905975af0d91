"""Reports spikes, grouped by cause: what they have in common, whether they were clipped, and the effect on the loss.

`spike`: The gradient norm, loss or update norm passed `spike_factor` times its recent median, and stands out among
the run's rises. In a recorded run, smaller outliers with a known cause count too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gradtool.diagnosis.blame import EventFields, level_before
from gradtool.diagnosis.curve import logged_median
from gradtool.diagnosis.events import CannotRun, Event, SkipReason, Spike
from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.spikes import Episode, episodes_of, signals_of
from gradtool.series import median, noise, windows_before

_PERIODIC = 3  # the fewest spikes that show a period
_MOST_ROWS = 100_000  # how far the loss is followed after a spike


def detect(facts: RunFacts) -> Iterator[Event]:
    if not (facts.run.norm or facts.run.loss):
        raise CannotRun(SkipReason.NORM)
    alike: dict[str, list[Episode]] = {}
    for episode in episodes_of(facts):
        alike.setdefault(episode.blame.get("blame") or episode.peak.signal, []).append(episode)
    for episodes in alike.values():
        largest = max(episodes, key=lambda episode: episode.peak.factor)
        spike = spike_of(facts, largest)
        steps = tuple(spike.step or 0 if episode is largest else _first_step(episode) for episode in episodes)
        yield replace(spike, count=len(steps), steps=steps, **_shared(facts, episodes, steps))


def _first_step(episode: Episode) -> int:
    """Returns the step at which a spike's gradient norm or loss rose. A large update can come a step earlier."""
    return episode.steps[0].step if episode.onset is None else episode.onset


def spike_of(facts: RunFacts, episode: Episode) -> Spike:
    """Describes one spike: its extent, size, cause and effect."""
    limits, name = facts.limits, episode.peak.signal
    signal = signals_of(facts)[name]
    values, peak = signal.values, signal.row_at(episode.peak.step)
    baseline = logged_median(values[:peak][-limits.window :])
    is_large = values[peak] > limits.spike_factor * baseline
    low_rows = np.flatnonzero(
        values <= (limits.spike_factor * baseline if is_large else (baseline + values[peak]) / 2)
    )
    first, last = (
        int(low_rows[low_rows < peak].max(initial=-1)) + 1,
        int(low_rows[low_rows > peak].min(initial=len(values))) - 1,
    )
    outcome = (
        "passed"
        if len(signal) - last > 2
        else "stayed"
        if last - first + 1 >= limits.lasting_steps
        else "open"
    )
    step, last_step, peak_step = signal.steps[[first, last, peak]].tolist()
    if episode.blame.get("blame") and episode.onset is not None:  # the cause was measured at the onset
        step = episode.onset
    return Spike(
        step=step,
        last_step=last_step,
        peak_step=peak_step,
        tensor=_gained_most(facts, step, peak_step) if name == "grad_norm" else None,
        signal=name,
        baseline=baseline,
        peak=float(values[peak]),
        outcome=outcome,
        **episode.blame,
        **_clipping(facts, step, last_step),
        **_recovery(facts, step, last_step),
    )


def _clipping(facts: RunFacts, step: int, last_step: int) -> EventFields:
    stability = facts.run.stability
    if not (record := stability.spikes.get(step)):
        return {}
    norms, updates = (
        signal.values[signal.row_at(step) : signal.row_at(last_step + 1)]
        for signal in (facts.norm, stability.update_norm)
    )
    usual = level_before(facts, stability.update_norm, step)
    return {
        "clip": record.clip,
        "grad_norm": float(norms.max()) if len(norms) else None,
        "update_factor": float(updates.max() / usual) if len(updates) and usual > 0 else None,
    }


def _recovery(facts: RunFacts, step: int, last_step: int) -> EventFields:
    """Says whether the loss suffered and recovered, by rolling medians, since harm can come some steps later."""
    loss, limits, row = facts.loss, facts.limits, facts.loss.row_at(step)
    if not facts.loss_shows_progress or row < limits.min_history:
        return {}
    earlier, start, length = (
        loss.values[max(row - limits.window, 0) : row],
        loss.row_at(last_step + 1),
        limits.lasting_steps,
    )
    level = float(median(earlier))
    spread = max(float(noise(earlier)), limits.least_fall * abs(level))
    levels = median(
        windows_before(loss.values, np.arange(start + length, len(loss) + 1)[:_MOST_ROWS], length)
    )
    if not len(levels):
        return {"loss_outcome": "open"}
    worst = int(levels[: limits.window].argmax())
    is_harmed = levels[worst] > level + 2 * spread
    if not is_harmed and step == last_step:
        return {"loss_outcome": "unharmed"}
    back = np.flatnonzero(levels[worst:] <= level + spread) + worst if is_harmed else [0]
    if not len(back):
        return {"loss_outcome": "stayed" if len(levels) >= limits.window else "open"}
    return {
        "loss_outcome": "recovered",
        "loss_recovered_at": int(loss.steps[start + back[0] + is_harmed * (length // 2)]),
    }


def _shared(facts: RunFacts, episodes: Sequence[Episode], steps: Sequence[int]) -> EventFields:
    """Returns the spikes' period, and whether all share one position in the epoch, one rank or one sample."""
    gaps = np.diff(steps).tolist()
    # A periodic spike may skip a turn.
    is_periodic = len(steps) >= _PERIODIC and math.gcd(*gaps) == min(gaps) >= max(gaps) / 2
    records = [record for step in steps if (record := facts.run.stability.spikes.get(step))]
    of_samples = all(episode.blame.get("samples") for episode in episodes)
    traits: dict[str, set[object]] = {
        "epoch": {record.epoch and record.epoch[1] for record in records},
        "rank": {episode.blame.get("rank") for episode in episodes},
        "sample": {record.first_led_at if of_samples else None for record in records},
    }
    shared = [name for name, values in traits.items() if len(values) == 1 and None not in values]
    return {
        "period": min(gaps) if is_periodic else None,
        "shared": tuple(shared) if len(records) == len(steps) > 1 else (),
    }


def _gained_most(facts: RunFacts, step: int, peak_step: int) -> str | None:
    """Returns the tensor whose gradient norm gained most during the spike."""
    gradients = facts.run.gradients
    if gradients is None or peak_step not in gradients.steps:
        return None
    gains = facts.tensor_norms(gradients.row_at(peak_step)) - facts.usual_tensor_norms(gradients.row_at(step))
    return gradients.tensors.names[int(np.nanargmax(gains))] if not np.isnan(gains).all() else None
