"""Builds a Diverged event: what the loss, the norm, the learning rate and the layers did around the onset."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from gradtool.diagnosis.blame import blame_of_divergence
from gradtool.diagnosis.curve import logged_median
from gradtool.diagnosis.events import Diverged
from gradtool.diagnosis.facts import RunFacts, begins_at_the_start
from gradtool.diagnosis.lr_jumps import steep_lr_jump
from gradtool.layers.parts import layer_of
from gradtool.series import median
from gradtool.signals import Floats, Signal

_LISTED_LAYERS = 3


def diverged_at(
    facts: RunFacts,
    step: int,
    witness: str,
    *,
    levels: tuple[float, float] | None = None,
    never_learned: bool = False,
) -> Diverged:
    """Builds the event for a divergence at `step`. `witness` is the signal that showed it, such as "loss"."""
    figures = blame_of_divergence(facts, step)
    figures |= _learning_rate(facts, step, figures.get("jump_step", step))
    figures |= _from_gradients(facts, step) or _from_checkpoints(facts)
    if losses := _before_and_after(facts, facts.loss, step):
        figures |= {"first_loss": float(facts.loss.values[0]), "loss_before": losses.before}
        figures |= {"peak_loss": losses.peak, "final_loss": losses.final}
    if norms := _before_and_after(facts, facts.norm, step):
        figures |= {"norm_before": norms.before, "peak_norm": norms.peak, "final_norm": norms.final}
        figures["peak_step"] = norms.peak_step
    for name in ("reward", "kl", "entropy"):
        if course := _before_and_after(facts, getattr(facts.run, name), step):
            figures |= {f"{name}_before": course.before, f"final_{name}": course.final}
    if levels:
        figures |= {f"{witness}_before": levels[0], f"final_{witness}": levels[1]}
    return Diverged(
        step=step,
        step_before=facts.step_before(step),
        witness=witness,
        never_learned=never_learned,
        nonfinite_step=facts.nonfinite_from,
        **figures,
    )


class _BeforeAndAfter(NamedTuple):
    before: float  # the median of the window before the onset
    peak: float
    peak_step: int
    final: float  # the median of the last rows


def _before_and_after(facts: RunFacts, signal: Signal | None, step: int) -> _BeforeAndAfter | None:
    if signal is None:
        return None
    signal = signal.where(np.isfinite(signal.values))
    if not 0 < (row := signal.row_at(step)) < len(signal):
        return None
    earlier, since = signal.values[:row][-facts.limits.window :], signal.values[row:]
    last = since[-min(len(since) // 2 + 1, facts.limits.window) :]
    peak_step = int(signal.steps[row + since.argmax()])
    return _BeforeAndAfter(logged_median(earlier), float(since.max()), peak_step, logged_median(last))


def _learning_rate(facts: RunFacts, step: int, blamed_step: int) -> dict[str, Any]:
    """Describes the learning rate at the onset, or at a steep jump that is blamed and came just after it."""
    lr = facts.run.lr
    if not lr or not (rates := lr.before(step + 1).values).size:
        return {}
    if jump := steep_lr_jump(facts, max(step, blamed_step)):
        return {
            "lr": jump.after if jump.step > step else float(rates[-1]),
            "lr_course": "jumped",
            "lr_before": jump.before,
            "lr_jump_step": jump.step,
        }
    course = "steady"
    if len(rates) > 1 and rates[-1] > rates[-2]:
        course = "warming"
    elif len(rates) <= facts.limits.window and begins_at_the_start(lr.steps) and rates[0] == lr.values.max():
        course = "cold"
    return {"lr": float(rates[-1]), "lr_course": course}


def _layers(names: list[str]) -> dict[str, Any]:
    return (
        {"tensor": names[0], "layers": tuple(dict.fromkeys(map(layer_of, names)))[:_LISTED_LAYERS]}
        if names
        else {}
    )


def _rises(facts: RunFacts, usual: Floats, now: Floats) -> Floats:
    """Returns each tensor's norm over its usual norm. The latter has a floor, so that tiny gradients do not win."""
    floor = median(usual[usual > 0]) / facts.limits.runaway_factor
    return np.nan_to_num(np.where(usual > 0, now / np.maximum(usual, floor), 0))


def _from_gradients(facts: RunFacts, step: int) -> dict[str, Any]:
    """Finds the layers whose gradient norms rose first, and whether the share of zero gradients grew."""
    gradients, limits = facts.run.gradients, facts.limits
    if gradients is None or not gradients.tensors.names:
        return {}
    row = gradients.row_at(step)
    before, after = np.flatnonzero(gradients.whole[:row]), row + np.flatnonzero(gradients.whole[row:])
    if not len(before) or not len(after):
        return {}
    figures: dict[str, Any] = {}
    for rises in _rises(facts, facts.usual_tensor_norms(row), facts.tensor_norms(after[: limits.window])):
        if rises.max() > limits.spike_factor:
            order = np.argsort(-rises)
            figures = _layers(
                [gradients.tensors.names[at] for at in order if rises[at] > limits.spike_factor]
            )
            break
    zeros = gradients.table.zero_share
    zeros_before, final_zeros = (
        float(median(zeros[rows[-limits.lasting_steps :]])) for rows in (before, after)
    )
    if final_zeros > zeros_before + limits.zeros_rise:
        figures |= {"zeros_before": zeros_before, "final_zeros": final_zeros}
    return figures


def _from_checkpoints(facts: RunFacts) -> dict[str, Any]:
    """Finds the layers whose mean gradient rose most between two checkpoints, or else whose weights moved most."""
    usual, across = facts.readings.last_sound, facts.readings.over_onset
    if across is None:
        return {}
    names = [name for name in across.tensors if usual and name in usual.tensors]
    before, now = (
        np.array([interval.tensors[name].rms_gradient or 0 for name in names if interval])
        for interval in (usual, across)
    )
    rises = {
        name: rise
        for name, rise in zip(names, _rises(facts, before, now), strict=True)
        if rise > facts.limits.loss_factor
    }
    witness = "gradients" if rises else "weights"
    # Vectors are left out: a bias that starts near 0 always has large relative updates.
    rises = rises or {
        name: change.relative_update
        for name, change in across.tensors.items()
        if len(change.shape) > 1 and change.relative_update and math.isfinite(change.relative_update)
    }
    where = {"layers_interval": (across.first_step, across.last_step), "layers_witness": witness}
    return _layers(sorted(rises, key=rises.__getitem__, reverse=True)) | where if rises else {}
