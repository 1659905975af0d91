"""Detects a divergence from the gradient norm, for the steps that have no loss.

`diverged`: Without a loss, the gradient norm must stay high and either jump by `runaway_factor`, grow by
`creep_factor`, end in NaN, or leave dead units.

`norm_rise`: Without a loss, the norm rose moderately and stayed.

The conditions are strict because the norm is weak evidence. It rises when a healthy model leaves a plateau, and
falls in a ruined one as units die.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradtool.diagnosis.curve import logged_median
from gradtool.diagnosis.events import CannotRun, Doubt, Event, SkipReason
from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.onset import diverged_at
from gradtool.runs.spikes import spikes_in
from gradtool.series import median
from gradtool.signals import Flags, Signal


def detect(facts: RunFacts) -> Iterator[Event]:
    limits, end = facts.limits, facts.nonfinite_from
    if not facts.run.norm:
        raise CannotRun(SkipReason.NORM)
    norm = facts.norm if end is None else facts.norm.before(end)
    if not facts.loss_shows_progress or (first := _first_without_loss(facts, norm)) >= len(norm):
        return
    rows, factors = spikes_in(norm.values, limits.spike_factor, limits.window)
    largest = np.sort(np.argsort(-factors * (rows >= first))[: 2 * limits.window])
    doubt = None
    for row, factor in zip(rows[largest].tolist(), factors[largest].tolist(), strict=True):
        since, baseline = norm.values[row:], norm.values[row] / factor
        dying = _has_dead_units(facts, norm, row)
        disturbed = (since > limits.spike_factor * baseline) | dying
        # A jump may take two rows, unless the second is a separate jump.
        jump = since[:2][since[:2] < limits.runaway_factor * since[0]].max(initial=since[0])
        is_huge = jump >= limits.runaway_factor * baseline
        needed = 1 if end is not None else limits.stalled_steps if is_huge else limits.lasting_steps
        if (
            row < first
            or disturbed.sum() < needed
            or disturbed.mean() <= 0.5
            or not disturbed[-needed:].any()
        ):
            continue
        step = _start_of_rise(facts, norm, row, baseline)
        # A run's first norms are erratic, and a single high norm before a NaN may be a hard batch.
        is_trusted = row >= limits.min_history and len(since) > 1
        if (is_huge and (end is not None or row >= limits.min_history)) or (
            is_trusted and (end is not None or dying.mean() > 0.5)
        ):
            yield diverged_at(facts, step, "grad_norm")
            return
        if is_trusted and not doubt:
            doubt = Doubt(
                doubt="norm_rise",
                step=step,
                before=logged_median(norm.values[:row][-limits.window :]),
                after=logged_median(since),
            )
    # A rise so slow that the moving baseline kept up with it.
    usual = median(norm.values[first:][: limits.window])
    if (
        median(norm.values[-limits.stalled_steps :])
        > limits.creep_factor ** (1 if end is None else 0.5) * usual
    ):
        low_rows = np.flatnonzero(norm.values <= limits.spike_factor * usual)
        yield diverged_at(facts, int(norm.steps[min(low_rows[-1] + 1, len(norm) - 1)]), "grad_norm")
    elif doubt:
        yield doubt


def _first_without_loss(facts: RunFacts, norm: Signal) -> int:
    """Returns the first row of the gradient norm after the logged loss ends. 0 if the loss has very few rows."""
    loss = facts.loss
    if len(loss) < min(2 * facts.limits.min_history, len(norm) - 1) or not len(loss):
        return 0
    return norm.row_at(loss.steps[-1] + np.diff(loss.steps).max(initial=0) + 1)


def _has_dead_units(facts: RunFacts, norm: Signal, row: int) -> Flags:
    """Flags the rows from `row` on whose share of zero gradients is `zeros_rise` above its earlier median."""
    gradients = facts.run.gradients
    if not (gradients and gradients.tensors.names and np.isin(norm.steps, gradients.steps).all()):
        return np.zeros(len(norm) - row, bool)
    zeros = gradients.table.zero_share[np.searchsorted(gradients.steps, norm.steps)]
    return np.asarray(zeros[row:] > median(zeros[:row][-facts.limits.window :]) + facts.limits.zeros_rise)


def _start_of_rise(facts: RunFacts, norm: Signal, row: int, baseline: float) -> int:
    """Returns the step where the rise began, going back over rising norms and over overflowed steps."""
    earliest = max(row - facts.limits.lasting_steps, 1)
    is_sudden = norm.values[row] > facts.limits.runaway_factor * norm.values[row - 1]
    while (
        not is_sudden
        and row > earliest
        and norm.values[row] > norm.values[row - 1] > facts.limits.loss_factor * baseline
    ):
        row -= 1
    every = facts.run.norm or norm
    first = every.row_at(norm.steps[row])
    while first > 1 and not np.isfinite(every.values[first - 1]):
        first -= 1
    return int(every.steps[first])
