"""Finds the first nonfinite gradients that are not an fp16 overflow, and tells in which pass the NaN began.

`nan_backward`: A NaN or Inf began in the backward pass, at or just after the layer of `tensor`: later layers'
gradients, or the loss, are finite. Only a replay by the recorder names the operation.

`nan_forward`: The loss turned nonfinite after finite gradients. Without a loss: every tensor's gradient is
nonfinite, but not every entry.

`nan_everywhere`: Every gradient entry is nonfinite, so the origin is lost. Clipping spread the NaN, or the weights
already held it.

A NaN in the backward pass reaches only earlier layers: if blocks 0 to 3 of 12 hold NaN, it began in block 3. A NaN
in the forward pass reaches the loss, and so every tensor. Without a loss, a fault in the last layer's backward pass
looks the same. What the recorder's replay found overrides these inferences.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradtool.diagnosis.events import Event, NanBackward, NanEverywhere, NanForward
from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.nan_origin import origin_layer
from gradtool.diagnosis.overflow import is_wiped
from gradtool.layers.parts import is_norm, layer_of
from gradtool.runs.gradients import Gradients
from gradtool.runs.incidents import BAD_GRADIENTS, BAD_LOSS
from gradtool.runs.tensors import TensorIndex, TensorStats
from gradtool.series import median, stretches
from gradtool.signals import Flags


def detect(facts: RunFacts) -> Iterator[Event]:
    """Yields the first fault, and also the fault that ended the run if that is a different one."""
    gradients = facts.gradients()
    spans = [
        span for span in stretches(~gradients.finite & ~facts.overflowed) if not _was_a_bad_batch(facts, span)
    ]
    for span in spans[:1] + [span for span in spans[1:][-1:] if span.stop == len(gradients)]:
        yield _fault_at(facts, span.start)


def _was_a_bad_batch(facts: RunFacts, span: range) -> bool:
    """Whether a streak of nonfinite steps began with a nonfinite loss, and training then went on normally."""
    incident = facts.incident_at(int(facts.gradients().steps[span.start]), BAD_LOSS)
    enough = 1 if incident and incident.action == "skip" else facts.limits.window
    survived = facts.gradients().finite[span.stop :].sum() >= enough
    return bool(survived) and not math.isfinite(facts.exact_loss(span.start) or 0)


def _fault_at(facts: RunFacts, row: int) -> Event:
    gradients = facts.gradients()
    figures, loss, step = gradients.figures(row), facts.exact_loss(row), int(gradients.steps[row])
    later = gradients.steps[row:][gradients.finite[row:]]
    place: dict[str, Any] = {
        "step": step,
        "step_before": int(gradients.steps[row - 1]) if row else None,
        "recovered_at": int(later[0])
        if len(later) and (facts.nonfinite_from is None or step < facts.nonfinite_from)
        else None,
        "rank": gradients.rows[row].witness.rank if gradients.rows[row].nonfinite_ranks else None,
    }
    if (rank := facts.bad_loss_rank(step)) is not None:
        place["rank"] = rank
    is_loss_bad = not math.isfinite(loss or 0)
    used = _used(gradients, row, figures, facts.limits.unused_share)
    is_everywhere = ((figures.nan + figures.inf)[used] == figures.numel[used]).all() and used.sum() > 1
    if (traced := facts.incident_at(step, BAD_LOSS, BAD_GRADIENTS)) and traced.is_located:
        if traced.kind == BAD_LOSS:
            return NanForward(**place, loss=loss)
        is_everywhere, loss = False, 0.0
    # Nonfinite weights would have made every rank's loss nonfinite.
    if is_everywhere and rank is None and not (is_loss_bad and place["step_before"] == step - 1):
        return NanEverywhere(**place, loss=loss)
    if is_loss_bad or (loss is None and _starts_at_loss(gradients.tensors, figures, used)):
        return NanForward(**place, loss=loss)
    column = origin_layer(gradients.tensors, figures)[0]
    is_unsettled = facts.run.precision.has_scaler is None and row == len(gradients) - 1
    return NanBackward(
        **place,
        tensor=gradients.tensors.names[column],
        nan=int(figures.nan[column]),
        inf=int(figures.inf[column]),
        spoiled_tensors=int(figures.bad.sum()),
        tensors=int(np.sum(figures.numel > 0)),
        wiped=is_wiped(figures),
        may_be_overflow=bool(
            is_unsettled and figures.inf[column] and np.isnan(facts.run.precision.ceiling[row])
        ),
    )


def _used(gradients: Gradients, row: int, figures: TensorStats, most_unused: float) -> Flags:
    """Flags the tensors that get a gradient. A NaN cannot reach the others, so their being finite proves nothing."""
    zero = figures.zeros == figures.numel
    if row:
        zero &= ~(gradients.table.norms[row - 1] > -np.inf)
    elif zero.sum() > figures.bad.sum() * most_unused:
        zero[:] = False  # more likely wiped by clipping than unused
    return np.asarray((figures.numel > 0) & ~zero)


def _starts_at_loss(tensors: TensorIndex, figures: TensorStats, used: Flags) -> bool:
    """Whether the gradients look like those of a nonfinite loss, which reaches every used tensor."""
    columns = np.flatnonzero(used).tolist()
    if not figures.bad[used].all() or len({layer_of(tensors.names[column]) for column in columns}) < 2:
        return False
    # With a tied head, a NaN from the last norm layer reaches them all too, but leaves some embedding rows finite.
    first, last = columns[0], columns[-1]
    is_tied = tensors.is_table[first] and is_norm(tensors.names[last])
    has_spread = median(((figures.nan + figures.inf) / figures.numel)[used]) > 0.5
    return not (is_tied and has_spread and figures.l2[first] > 0 and not figures.zeros[first])
