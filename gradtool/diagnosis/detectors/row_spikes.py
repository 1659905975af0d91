"""Steps at which a few rows of one tensor jumped. In an embedding, rows are token ids.

A batch in which one token fills whole sequences shows as that token's row. It takes the step's dump.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gradtool.diagnosis.case import Case
from gradtool.diagnosis.events import CannotRun, Event, Lack, RowSpike, repeats
from gradtool.series import joint_norm, median
from gradtool.signals import Floats, Steps

_HISTORY_READS = 10
_MOST_ROWS = 16
_FEWEST_ROWS = 8  # in a tensor with fewer, one row always holds much of the norm


def detect(case: Case, until: float) -> Iterator[Event]:
    """It reads a bounded number of tensors, however long the run is."""
    gradients, run = case.gradients(), case.run
    if not run.dumped_steps:
        raise CannotRun(Lack.DUMPS)
    rows = np.flatnonzero(gradients.whole & (gradients.steps <= until))

    @lru_cache(maxsize=2 * _HISTORY_READS)
    def row_norms(row: int, column: int) -> Floats | None:
        snapshot = gradients.rows[row].witness
        name = gradients.tensors.name_in(snapshot, column)
        stored = None if name is None else run.row_norms(snapshot, name)
        return None if stored is None else stored / (snapshot.divisor * run.precision.drift[row])

    found: dict[int, RowSpike] = {}
    for at, column in _candidates(case, rows):
        row = int(rows[at])
        if row in found or (now := row_norms(row, column)) is None:
            continue
        before = rows[max(at - case.limits.window, 0) : at]
        past = [row_norms(other, column) for other in before[-_HISTORY_READS:].tolist()]
        alike = [norms for norms in past if norms is not None and norms.shape == now.shape]
        if spike := _judge(case, row, column, now, alike, case.tensor_norms(before)[:, column]):
            found[row] = spike
    if found:
        yield replace(next(iter(found.values())), **repeats(gradients.steps[sorted(found)]))


def _candidates(case: Case, rows: Steps) -> list[tuple[int, int]]:
    """Positions in `rows`, and columns, where a tensor's norm jumped: the most telling first."""
    tensors, limits = case.gradients().tensors, case.limits
    columns = np.flatnonzero([len(shape) > 1 and shape[0] >= _FEWEST_ROWS for shape in tensors.shapes])
    if not len(columns) or len(rows) <= limits.min_history:
        return []
    tables = tensors.is_table[columns]
    table, drift = case.gradients().table, np.log10(case.run.precision.drift)

    def rises(levels: NDArray[np.floating], at: int) -> Floats:
        # The maximum of three recent steps is enough to choose by, and cheap.
        near = rows[max(at - 3, 0) : at + 1]
        recent = levels[near][:, columns] - drift[near, None]
        return np.asarray(10 ** (recent[-1] - recent[:-1].max(axis=0)))

    scored = []
    for at in range(limits.min_history, len(rows)):
        if case.gradients().steps[rows[at]] not in case.run.dumped_steps:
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
    return [(at, int(columns[best])) for _, at, best in sorted(chosen, key=lambda one: not tables[one[2]])]


def _judge(
    case: Case,
    row: int,
    column: int,
    now: Floats,
    past: list[Floats],
    totals: Floats,
) -> RowSpike | None:
    gradients, limits = case.gradients(), case.limits
    usual, highest = float(median(totals)), float(np.fmax.reduce(totals))
    # With no earlier dump, the tensor's own norm still bounds each of its rows.
    bound = np.max(past, axis=0) if past else highest
    risen = now > limits.row_factor * bound
    if not usual > 0 or not risen.any():
        return None
    risen &= now >= now[risen].max() / 4
    together = joint_norm(now[risen])
    # If the other rows rose as well, that much of the rise is a plain spike.
    usual_rest = max(joint_norm(norms[~risen]) for norms in past) if past else usual
    common_rise = max(joint_norm(now[~risen]) / usual_rest, 1) if usual_rest else 1
    is_few = risen.sum() <= min(_MOST_ROWS, max(len(now) // _FEWEST_ROWS, 1))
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
