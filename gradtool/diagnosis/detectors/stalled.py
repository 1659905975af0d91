"""Weights that are not being trained, to the end: a rate of 0, no gradient, or a scaler that skips every step.

A loss that goes on falling overrules these: logs round small rates to 0, and some give 0 for a norm that they
never computed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradtool.diagnosis.case import Case
from gradtool.diagnosis.events import CannotRun, Doubt, Event, Lack, Stalled
from gradtool.diagnosis.progress import has_converged, has_fallen
from gradtool.series import final_stretch
from gradtool.signals import Signal

_FADED = 1e-6
_HIGH_SCALE = 1024
_SCHEDULE_TAIL = 0.1  # of a run, which a schedule may well spend at a rate of 0


def detect(case: Case) -> Iterator[Event]:
    run = case.run
    if not (run.lr or run.norm or run.loss_scale):
        raise CannotRun(Lack.RATE)
    starts = {"lr": _zero_rate_from(case), "grad_norm": _zero_norm_from(case), "scaler": _skipping_from(case)}
    starts["matrices"] = _zero_matrices_from(case) if _zero_from(run.norm) is None else None
    # It takes less to overrule a figure than to show progress.
    lenient = replace(case.limits, noise_sigmas=case.limits.noise_sigmas / 2)
    for reason, step in starts.items():
        if step is None:
            continue
        if reason != "matrices" and has_fallen(case.loss.values[case.loss.row_at(step) :], lenient):
            continue
        # A run that begins with a warm-up, or with a scale far too high, takes some steps to get going.
        needed = (
            case.limits.window if reason == "scaler" and step == run.axis[0] else case.limits.lasting_steps
        )
        signal = {"lr": run.lr, "scaler": run.norm or run.loss_scale}.get(reason, run.norm)
        if (
            signal
            and len(signal) - signal.row_at(step) >= min(needed, case.limits.lasting_steps)
            and (run.axis[-1] - step + 1 >= needed)
        ):
            yield Stalled(
                step=step,
                step_before=case.step_before(step),
                reason=reason,
                last_step=int(signal.steps[-1]),
                final_scale=float(run.loss_scale.values[-1])
                if reason == "scaler" and run.loss_scale
                else None,
            )
        elif reason == "scaler" and not case.longest_survived(signal):
            yield Doubt(doubt="late_nonfinite", step=step)
    if (
        (scale := run.loss_scale)
        and not run.norm
        and scale.values[-1] <= 1 < _HIGH_SCALE <= scale.values.max()
    ):
        yield Doubt(doubt="lowest_scale", before=float(scale.values.max()), after=float(scale.values[-1]))


def _zero_from(signal: Signal | None) -> int | None:
    row = final_stretch(signal.values == 0) if signal else None
    return None if signal is None or row is None else int(signal.steps[row])


def _zero_rate_from(case: Case) -> int | None:
    lr, step = case.run.lr, _zero_from(case.run.lr)
    if lr is None or step is None:
        return None
    before = lr.before(step).values
    if not len(before):
        return step
    # A rate that is printed with few digits falls to 0 by a staircase, whose last stair is as high as the others.
    stairs = np.unique(before[before > 0])[:2]
    is_rounded = (
        len(stairs) == 2 and np.isclose(stairs[1], 2 * stairs[0]) and (before[-2:] == stairs[0]).all()
    )
    has_decayed = before[-1] < before.max() / 2
    is_last_digit = np.isclose(np.log10(before[-1]) % 1, (0, 1)).any() and (before[-2:] == before[-1]).all()
    is_rounded |= has_decayed and is_last_digit  # a step decay from 0.0001 to 0.0000
    is_tail = has_decayed and lr.steps[-1] - step < _SCHEDULE_TAIL * (lr.steps[-1] - lr.steps[0])
    return None if is_rounded or is_tail else step


def _zero_norm_from(case: Case) -> int | None:
    step = _zero_from(case.run.norm)
    if step is None or has_converged(case.loss.before(step).values):
        return None
    # With no loss to ask, a norm that faded away is that of a model which has nothing left to learn.
    norms = case.norm.before(step).values
    return None if not case.run.loss and len(norms) and norms[-1] < _FADED * norms.max() else step


def _zero_matrices_from(case: Case) -> int | None:
    """Once a network's units have all died, only the bias of its output still gets a gradient."""
    gradients = case.run.gradients
    if gradients is None or gradients.tensors.is_weight.sum() < 2:
        return None
    row = final_stretch(
        gradients.table.norms.max(axis=1, initial=-np.inf, where=gradients.tensors.is_weight) == -np.inf
    )
    if row is None or not gradients.finite[row:].all():
        return None
    step = int(gradients.steps[row])
    return None if has_converged(case.loss.before(step).values) else step


def _skipping_from(case: Case) -> int | None:
    if case.is_skipping:
        return case.nonfinite_norm_from
    scale = case.run.loss_scale
    if case.run.norm or not scale or len(scale) < 2:
        return None
    row = final_stretch(np.append(False, (np.diff(scale.values) < 0) | (scale.values[1:] == 0)))
    return None if row is None or len(scale) - row < case.limits.window else int(scale.steps[row])
