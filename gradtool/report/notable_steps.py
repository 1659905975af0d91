"""Chooses which steps `gradtool timeline` shows in a terminal when a run has too many."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np

from gradtool.diagnosis.events import Event
from gradtool.diagnosis.thresholds import Thresholds
from gradtool.examination import examine
from gradtool.runs.run import Run
from gradtool.runs.spikes import spikes_in
from gradtool.series import stretches
from gradtool.signals import Flags, Signal, Steps

_MIN_SAMPLED_STEPS = 10  # evenly spaced steps


def steps_to_show(run: Run, steps: Steps, most: int, limits: Thresholds) -> dict[int, bool]:
    """Picks at most `most` steps, and maps each to whether something happened there.

    The verdict, findings, resumes, spikes and ends of nonfinite stretches come first. An even sample fills the rest.
    """
    shown: dict[int, bool] = {}

    def add(row: int, is_notable: bool) -> None:
        step = int(steps[min(max(row, 0), len(steps) - 1)])
        shown[step] = is_notable or shown.get(step, False)

    # Checkpoints and dumps can be huge, so this diagnosis does not read them.
    outcome = examine(replace(run, checkpoints=(), dumped_steps=(), abandoned=()), limits)
    if outcome.verdict.step is not None:
        row = int(np.searchsorted(steps, outcome.verdict.step))
        for near in range(row - 2, row + 3):
            add(near, near == row)
    kinds = [_steps_of(outcome.findings), run.resumed_at[::-1], (incident.step for incident in run.incidents)]
    for signal in filter(None, (run.norm, run.loss)):
        kinds += [_edges(signal.steps, ~np.isfinite(signal.values)), _peaks(signal, limits)]
    if run.gradients:
        kinds.append(_edges(run.gradients.steps, run.gradients.finite & ~run.gradients.whole))
    if run.norm:
        kinds.append(_edges(run.norm.steps, run.norm.values == 0))
    # Take from each kind in turn, so that a hundred scaler overflows do not crowd out the one spike.
    for step in chain.from_iterable(zip_longest(*kinds)):
        if len(shown) >= most - _MIN_SAMPLED_STEPS:
            break
        if step is not None:
            add(int(np.searchsorted(steps, step)), True)
    for row in np.linspace(0, len(steps) - 1, most - len(shown)).round().astype(int).tolist():
        add(row, False)
    return shown


def _steps_of(findings: Iterable[Event]) -> Iterator[int]:
    for finding in findings:
        yield from (step for step in (finding.step, finding.figures.get("peak_step")) if step is not None)


def _edges(steps: Steps, flags: Flags) -> Iterator[int]:
    """Yields the first and last step of each flagged stretch, the longest stretch first."""
    for stretch in sorted(stretches(flags), key=len, reverse=True):
        yield from dict.fromkeys(steps[[stretch[0], stretch[-1]]].tolist())


def _peaks(signal: Signal, limits: Thresholds) -> Iterator[int]:
    """Yields the step of the highest value, and then each spike's peak, the sharpest first."""
    signal = signal.where(np.isfinite(signal.values) & (signal.values > 0))
    if not signal:
        return
    yield int(signal.steps[signal.values.argmax()])
    rows, factors = spikes_in(signal.values, limits.spike_factor, limits.window)
    taken: set[int] = set()
    for row in rows[np.argsort(-factors)].tolist():
        if row not in taken:
            yield int(signal.steps[row])
        taken.update(range(row - limits.lasting_steps, row + limits.lasting_steps + 1))
