"""Finds steps at which a few rows of one tensor's gradient jumped, as when one token fills whole sequences.

`row_spike`: A few `rows` of one tensor rose to `row_factor` times their recent maximum, and dominate its gradient.
In an embedding, rows are token ids or positions. This needs dumps.

The rows must together exceed the whole tensor's recent maximum by `row_tensor_factor`, or hold 80% of its squared
norm. A rise that the other rows share is discounted.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gradtool.diagnosis.events import CannotRun, Event, RowSpike, SkipReason, repeats
from gradtool.diagnosis.facts import RunFacts
from gradtool.series import joint_norm, median
from gradtool.signals import Floats, Steps


def cells_to_read(facts: RunFacts, until: float) -> set[tuple[int, int]]:
    """Returns the steps and tensors, as (row, column) indices, for which `detect` needs row norms from the dumps."""
    return {
        (other, column)
        for row, column, before in _candidates(facts, until)
        for other in (*before[-facts.limits.row_history :].tolist(), row)
    }


def detect(facts: RunFacts) -> Iterator[Event]:
    gradients, read = facts.gradients(), facts.readings.row_norms
    if not facts.run.dumped_steps:
        raise CannotRun(SkipReason.DUMPS)
    found: dict[int, RowSpike] = {}
    for row, column, before in _candidates(facts, facts.readings.failed_at):
        if row in found or (now := read.get((row, column))) is None:
            continue
        past = [read.get((other, column)) for other in before[-facts.limits.row_history :].tolist()]
        alike = [norms for norms in past if norms is not None and norms.shape == now.shape]
        if spike := _judge(facts, row, column, now, alike, facts.tensor_norms(before)[:, column]):
            found[row] = spike
    # Spikes of the same rows are one finding.
    repeated: dict[object, list[int]] = {}
    for row, spike in found.items():
        repeated.setdefault((spike.tensor, frozenset(spike.rows or ())), []).append(row)
    for rows in repeated.values():
        yield replace(found[rows[0]], **repeats(gradients.steps[sorted(rows)]))


def _candidates(facts: RunFacts, until: float) -> list[tuple[int, int, Steps]]:
    """Returns the (row, column) cells at which a tensor's norm jumped, each with the earlier rows for its baseline.

    Embeddings come first, and then the larger jumps.
    """
    gradients, limits = facts.run.gradients, facts.limits
    if not (gradients and facts.run.dumped_steps):
        return []
    tensors, rows = gradients.tensors, np.flatnonzero(gradients.whole & (gradients.steps <= until))
    # In a tensor of few rows, one always holds much of the norm.
    columns = np.flatnonzero(
        [len(shape) > 1 and shape[0] * limits.row_share >= 1 for shape in tensors.shapes]
    )
    if not len(columns) or len(rows) <= limits.min_history:
        return []
    tables = tensors.is_table[columns]
    table, drift = gradients.table, np.log10(facts.run.precision.drift)

    def rises(levels: NDArray[np.floating], at: int) -> Floats:
        # The maximum of a few recent steps is enough to choose by, and cheap.
        near = rows[max(at - limits.stalled_steps, 0) : at + 1]
        recent = levels[near][:, columns] - drift[near, None]
        return np.asarray(10 ** (recent[-1] - recent[:-1].max(axis=0)))

    scored = []
    for at in range(limits.min_history, len(rows)):
        if gradients.steps[rows[at]] not in facts.run.dumped_steps:
            continue
        ratios = rises(table.norms, at)
        # When one id fills a batch, a table's norm may stay as it was while its few nonzero entries grow.
        ratios[tables] = np.maximum(ratios, rises(table.magnitudes, at))[tables]
        ratios[~np.isfinite(ratios)] = 0
        if ratios.max() <= limits.row_tensor_factor:
            continue
        # A batch that raises every tensor alike is a plain spike, so a tensor scores by how it stands out.
        scores = ratios / max(float(median(ratios)), 1)
        scores = np.where(tables, ratios, np.where(scores > limits.row_factor, scores / limits.row_factor, 0))
        for kind in (tables, ~tables):
            best = int(np.argmax(scores * kind))
            if kind[best] and scores[best] > limits.row_tensor_factor:
                scored.append((float(scores[best]), at, best))
    chosen = sorted(scored, reverse=True)[: limits.row_checks]
    tables_first = sorted(chosen, key=lambda candidate: not tables[candidate[2]])
    return [(int(rows[at]), int(columns[best]), rows[:at][-limits.window :]) for _, at, best in tables_first]


def _judge(
    facts: RunFacts,
    row: int,
    column: int,
    now: Floats,
    past: list[Floats],
    totals: Floats,
) -> RowSpike | None:
    """Returns a RowSpike if a few rows of one tensor's gradient far exceed their earlier norms, or else None."""
    gradients, limits = facts.gradients(), facts.limits
    usual, highest = float(median(totals)), float(np.fmax.reduce(totals))
    # With no earlier dump, the tensor's own norm still bounds each of its rows.
    bound = np.max(past, axis=0) if past else highest
    risen = now > limits.row_factor * bound
    if not usual > 0 or not risen.any():
        return None
    risen &= now >= now[risen].max() / limits.row_factor**2
    together = joint_norm(now[risen])
    # If the other rows rose as well, that much of the rise is a plain spike.
    usual_rest = max(joint_norm(norms[~risen]) for norms in past) if past else usual
    common_rise = max(joint_norm(now[~risen]) / usual_rest, 1) if usual_rest else 1
    is_few = risen.sum() <= min(limits.most_rows, len(now) * limits.row_share)
    outgrew_tensor = together >= limits.row_tensor_factor * highest * common_rise
    took_over = (
        len(past) >= limits.min_history
        and together >= 2 * joint_norm(now[~risen])
        and together >= limits.row_factor**2 * common_rise * joint_norm(np.max(past, axis=0)[risen])
    )
    if not is_few or not (outgrew_tensor or took_over):
        return None
    return RowSpike(
        step=int(gradients.steps[row]),
        tensor=gradients.tensors.names[column],
        rows=tuple(sorted(np.flatnonzero(risen).tolist(), key=lambda at: -now[at])),
        share=(together / joint_norm(now)) ** 2,
        factor=together / usual,
        is_table=bool(gradients.tensors.is_table[column]),
    )
