"""Finds what caused a spike or a divergence: the batch, the optimizer or attention.

`spike`: `figures.blame` is `optimizer` after a learning rate jump or a stale Adam second moment, `attention` after
`attention_growth`, `data` if a few samples dominate the gradient or the loss jumped for one step, and otherwise
null. A divergence is blamed likewise.

Even when the weights are at fault, one sample often dominates the gradient. So evidence from earlier steps outranks
the step's own samples, unless the loss jumped for that step only: bad weights would have raised the next loss too.
`_candidate_causes` has the full order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradtool.diagnosis.facts import RunFacts
from gradtool.diagnosis.lr_jumps import lr_jumps
from gradtool.runs.spikes import HISTORY, Rise, rise_of
from gradtool.runs.stability import SampleShare, SpikeRecord
from gradtool.series import first_lasting, median
from gradtool.signals import Signal

EventFields = dict[str, Any]


class _Precursors(NamedTuple):
    """Evidence from the steps before a spike, as fields of a Blamed. A dict is empty if there is none."""

    rate_jump: EventFields
    stale_moment: EventFields
    attention: EventFields


def blame_of(facts: RunFacts, onset: int, *, by_batch: bool = True) -> EventFields:
    """Finds whether the data, the optimizer or attention caused a rise at `onset`. Returns a Blamed's fields."""
    stability = facts.run.stability
    record = stability.spikes.get(onset) if by_batch else None
    before = _Precursors(_rate_jump(facts, onset), _stale_moment(facts, onset), _attention(facts, onset))
    figures = next(filter(None, _candidate_causes(facts, onset, record, before)), {})
    is_usual = {
        "optimizer": len(stability.update_norm.before(onset)) > 0
        and not (before.rate_jump or before.stale_moment),
        "attention": len(stability.attention_logit.before(onset)) > 0 and not before.attention,
    }
    usual = tuple(name for name, is_so in is_usual.items() if is_so and name != figures.get("blame"))
    batch = {"batch": record.batch, "batch_size": record.samples or None} if record else {}
    return {**figures, **batch, "usual": usual}


def blame_of_divergence(facts: RunFacts, onset: int) -> EventFields:
    """Finds a divergence's cause. Blames the batch only if the loss jumped or the norm rose by `spike_factor` squared.

    A learning rate jump just after the onset counts too, since a noisy loss can date the onset early.
    """
    norm, loss = rise_at(facts.norm, onset), rise_at(facts.loss, onset)
    is_large = bool((loss and loss.is_outlier()) or (norm and norm.factor > facts.limits.spike_factor**2))
    figures = blame_of(facts, onset, by_batch=is_large)
    jump = {} if figures.get("blame") else _rate_jump(facts, onset + facts.limits.lasting_steps)
    return figures | jump | {"usual": ()} if jump else figures


def _candidate_causes(
    facts: RunFacts, onset: int, record: SpikeRecord | None, before: _Precursors
) -> Iterator[EventFields]:
    """Yields the possible causes, the strongest evidence first. An empty dict means no evidence."""
    limits, loss = facts.limits, rise_at(facts.loss, onset)
    yield before.rate_jump
    update_rise, has_loss_jumped = _update_rise(facts, onset), bool(loss and loss.is_outlier())
    if update_rise > limits.spike_factor:
        yield before.stale_moment
    if record and has_loss_jumped and _lasts_one_step(facts.loss, onset):
        yield _samples(facts, record, onset) or _whole_batch(record)
    yield before.attention
    yield before.stale_moment
    peak, is_gradual = _later_peak(facts, onset)
    if record and not is_gradual:
        yield _samples(facts, record, onset)
    if peak > onset:
        yield _rate_jump(facts, peak) or _stale_moment(facts, peak, since=onset)
    # An ordinary update cannot cause so sudden a change, which leaves the batch.
    if record and not is_gradual and update_rise <= limits.update_factor:
        has_no_shares = record.samples < 2
        if has_loss_jumped or (has_no_shares and _lasts_one_step(facts.norm, onset)):
            yield _whole_batch(record)


def _later_peak(facts: RunFacts, onset: int) -> tuple[int, bool]:
    """Returns the step where the norm peaked after `onset`, and whether it rose gradually.

    If the norm did not grow by a further `spike_factor`, the peak is the onset.
    """
    limits, row = facts.limits, facts.norm.row_at(onset)
    norms = facts.norm.values[row : row + HISTORY]
    if not (row and len(norms)):
        return onset, False
    norms = norms[: first_lasting(norms < norms[0], limits.lasting_steps)]
    if norms.max() <= limits.spike_factor * norms[0]:
        return onset, False
    return int(facts.norm.steps[row + norms.argmax()]), bool(
        norms[0] < limits.spike_factor * facts.norm.values[row - 1]
    )


def rise_at(signal: Signal, step: int) -> Rise | None:
    row = signal.row_at(step)
    return rise_of(signal.at(step), signal.values[max(row - HISTORY, 0) : row].tolist())


def _lasts_one_step(signal: Signal, step: int) -> bool:
    """Whether a spike lasted one step: the next value is at least two thirds of the way back to the earlier level."""
    row, rise = signal.row_at(step), rise_at(signal, step)
    following = signal.values[row + 1 : row + 2]
    return bool(rise and len(following) and following[0] < (2 * rise.level + signal.values[row]) / 3)


def level_before(facts: RunFacts, signal: Signal, step: int) -> float:
    row = signal.row_at(step)
    return float(median(signal.values[max(row - facts.limits.window, 0) : row]))


def _rate_jump(facts: RunFacts, step: int) -> EventFields:
    """Blames the optimizer if the learning rate jumped within the `blame_steps` before `step`."""
    if not (lr := facts.run.lr):
        return {}
    limits, end = facts.limits, lr.row_at(step)
    if 0 < end < len(lr) and lr.steps[end - 1] < step - 1:  # a log's row stands for the steps before it too
        end = lr.row_at(step + 1)
    for jump in lr_jumps(lr, range(lr.row_at(step - limits.blame_steps), end), limits):
        return {"blame": "optimizer", "jump_from": jump.before, "jump_to": jump.after, "jump_step": jump.step}
    return {}


def _update_rise(facts: RunFacts, step: int, since: int | None = None) -> float:
    """Returns the largest update just before `step` over its baseline, for the whole model or for one matrix."""
    stability, start = facts.run.stability, step - facts.limits.blame_steps if since is None else since
    rises = (
        signal.values[signal.row_at(start) : signal.row_at(step)].max(initial=0)
        / np.float64(level_before(facts, signal, start))
        for signal in (stability.update_norm, stability.update_ratio)
    )
    return float(np.fmax(*rises))


def _stale_moment(facts: RunFacts, step: int, since: int | None = None) -> EventFields:
    """Blames the optimizer if Adam's second moment lagged behind the squared gradient just before `step`.

    The updates must have grown too, since the moment of a tensor with almost no gradient often lags harmlessly.
    """
    stability, limits = facts.run.stability, facts.limits
    ratios = stability.moment_ratio
    first, end = ratios.row_at(step - limits.blame_steps if since is None else since), ratios.row_at(step)
    if first == end:
        return {}
    row = first + int(ratios.values[first:end].argmax())
    ratio, at = ratios.values.item(row), int(ratios.steps[row])
    if not (ratio >= limits.moment_ratio and _update_rise(facts, step, since) > limits.update_factor):
        return {}
    tensors = stability.moments[at].moment_ratio_in
    return {"blame": "optimizer", "moment_ratio": ratio, "moment_step": at, "tensors": tensors}


def _attention(facts: RunFacts, step: int) -> EventFields:
    """Blames attention if some layer's logits had grown by `step`, and were still over their threshold."""
    logits = facts.run.stability.attention_logits
    grown = [
        (logit, growth)
        for growth in facts.attention_growth
        if growth.step <= step
        and (logit := logits[growth.layer].before(step + 1).values.item(-1)) > growth.threshold
    ]
    if not grown:
        return {}
    logit, growth = max(grown)
    return {"blame": "attention", "layer": growth.layer, "first_logit": growth.first, "logit": logit}


def _samples(facts: RunFacts, record: SpikeRecord, step: int) -> EventFields:
    """Blames the samples with outlying gradients, if they give most of the step's gradient or all of its excess."""
    limits = facts.limits
    top = record.largest[0].share if record.largest else 0
    threshold = max(limits.sample_factor * record.median_share, top / limits.sample_spread)
    blamed = [sample for sample in record.largest if sample.share > threshold]
    share, rise = sum(sample.share for sample in blamed), rise_at(facts.norm, step)
    is_rest_high = rise and rise.factor * math.sqrt(max(1 - share, 0)) > limits.spike_factor
    return _data(record, blamed) if blamed and (share > limits.sample_share or not is_rest_high) else {}


def _whole_batch(record: SpikeRecord) -> EventFields:
    """Blames the batch as a whole, when no sample is an outlier."""
    return _data(record, record.largest[:1]) | {"stands_out": False} if record.largest else {"blame": "data"}


def _data(record: SpikeRecord, blamed: Sequence[SampleShare]) -> EventFields:
    on_rank = [share for share in blamed if share.rank == blamed[0].rank]
    return {
        "blame": "data",
        "rank": blamed[0].rank,
        "samples": tuple(share.sample for share in on_rank),
        "stands_out": True,
        "share": sum(sample.share for sample in on_rank),
        "positions": record.span and (record.span.first, record.span.last),
        "positions_share": record.span and record.span.share,
    }
