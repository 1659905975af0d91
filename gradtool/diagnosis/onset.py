"""Describes a divergence, whichever signal showed it: what the loss, the norm, the rate and the layers did."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradtool.diagnosis.case import Case
from gradtool.diagnosis.events import Diverged
from gradtool.diagnosis.progress import first_level, last_level
from gradtool.layers.parts import layer_of
from gradtool.series import median

_MOST_LAYERS = 3


def diverged_at(case: Case, step: int, witness: str, loss_before: float | None = None) -> Diverged:
    return Diverged(
        step=step,
        step_before=case.step_before(step),
        witness=witness,
        nonfinite_step=case.death,
        **_losses(case, step, loss_before),
        **_norms(case, step),
        **_rates(case, step),
        **_tensors(case, step),
    )


def _losses(case: Case, step: int, before: float | None) -> dict[str, Any]:
    losses, row = case.loss.values, case.loss.row_at(step)
    if not 0 < row < len(losses):
        return {}
    return {
        "first_loss": first_level(losses[:row]),
        "loss_before": last_level(losses[:row]) if before is None else before,
        "peak_loss": float(losses[row:].max()),
        "final_loss": last_level(losses[row:]),
    }


def _norms(case: Case, step: int) -> dict[str, Any]:
    norms, row = case.norm.values, case.norm.row_at(step)
    if not 0 < row < len(norms):
        return {}
    peak = row + int(norms[row:].argmax())
    return {
        "norm_before": float(median(norms[:row][-case.limits.window :])),
        "peak_norm": float(norms[peak]),
        "peak_step": int(case.norm.steps[peak]),
        "final_norm": last_level(norms[row:]),
    }


def rate_jump_row(case: Case, step: int) -> int | None:
    """Of the few rows of the rate up to that step, the one at which it jumped to far above any before."""
    lr = case.run.lr
    if lr is None:
        return None
    last = lr.row_at(step + 1) - 1
    # The first rows of a warm-up grow by large factors too.
    rows = range(last, max(last - case.limits.lasting_steps, 1), -1)
    return next(
        (row for row in rows if lr.values[row] >= case.limits.lr_factor * lr.values[:row].max() > 0), None
    )


def _rates(case: Case, step: int) -> dict[str, Any]:
    lr = case.run.lr
    if not lr or not (rates := lr.before(step + 1).values).size:
        return {}
    if (row := rate_jump_row(case, step)) is not None:
        jump = {"lr_before": float(rates[row - 1]), "lr_jump_step": int(lr.steps[row])}
        return {"lr": float(rates[-1]), "lr_course": "jumped", **jump}
    course = "steady"
    if len(rates) > 1 and rates[-1] > rates[-2]:
        course = "warming"
    elif len(rates) <= case.limits.window and lr.steps[0] <= 1 and rates[0] == lr.values.max():
        course = "cold"
    return {"lr": float(rates[-1]), "lr_course": course}


def _tensors(case: Case, step: int) -> dict[str, Any]:
    """The layers whose norms first rose far above their usual ones, and the units that died."""
    gradients, limits = case.run.gradients, case.limits
    if gradients is None or not gradients.tensors.names:
        return {}
    row = gradients.row_at(step)
    before, after = (np.flatnonzero(gradients.whole[:row]), row + np.flatnonzero(gradients.whole[row:]))
    if not len(before) or not len(after):
        return {}
    figures: dict[str, Any] = {}
    usual = case.usual_tensor_norms(row)
    # A tensor with next to no gradient moves by large factors for nothing.
    usual = np.maximum(usual, median(usual[usual > 0]) / limits.runaway_factor) * np.where(
        usual > 0, 1, np.nan
    )
    for rises in np.nan_to_num(case.tensor_norms(after[: limits.window]) / usual):
        if rises.max() > limits.spike_factor:
            risen = [
                gradients.tensors.names[at] for at in np.argsort(-rises) if rises[at] > limits.spike_factor
            ]
            figures = {
                "tensor": risen[0],
                "layers": tuple(dict.fromkeys(map(layer_of, risen)))[:_MOST_LAYERS],
            }
            break
    zeros_before, final_zeros = (last_level(gradients.table.zero_share[rows]) for rows in (before, after))
    if final_zeros > zeros_before + limits.zeros_rise:
        figures |= {"zeros_before": zeros_before, "final_zeros": final_zeros}
    return figures
