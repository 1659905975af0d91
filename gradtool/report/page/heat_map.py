"""The data of the heat map: a run's gradient norms by tensor and step, reduced to the size of a screen."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradtool.layers.grouping import group_of
from gradtool.messages import printable
from gradtool.report.diagnosis import Finding
from gradtool.report.long_names import SharedEnds, elided, shared_ends
from gradtool.runs import spikes
from gradtool.runs.gradients import Gradients, Levels

MOST_SINGLE_ROWS = 60
MOST_ROWS = 128
MOST_COLUMNS = 280  # besides those near a finding
NEAR_STEPS = 20  # on each side of a finding, each step has a column
MOST_CLOSE_UPS = 8  # findings whose steps have columns of their own
FEWEST_STEPS_TO_COMPARE = 4
SPIKE = math.log10(spikes.FACTOR)
FALL = -1.0
_USUAL_SAMPLE = 256
_LABEL_WIDTH = 64  # characters
# A cell's style in page.css, and its entry in the legend. The first is for the lowest ratios to the median.
_RATIO_SHADES = {
    "fall-3": "below 0.01x",
    "fall-2": "below 0.1x",
    "fall-1": "below 0.4x",
    "usual": "near the median",
    "rise-1": "above 2.5x",
    "rise-2": "above 10x",
    "rise-3": "above 100x",
}
_RATIO_BOUNDS = np.log10([0.01, 0.1, 0.4, 2.5, 10, 100])
_NORM_STYLES = ("usual", "fall-1", "fall-2", "fall-3")
_STATES = {"missing": "not saved", "zero": "all zero", "nonfinite": "NaN or Inf"}


def _log_norms(gradients: Gradients, cells: Any) -> Levels:
    """log10 of the norms in `cells`: -inf if all zero, +inf if nonfinite, NaN if not saved."""
    return np.where(gradients.table.spoiled[cells], np.float32(np.inf), gradients.table.norms[cells])


def median_log_norms(
    gradients: Gradients, bad_step: int | None, fewest: int = FEWEST_STEPS_TO_COMPARE
) -> Levels | None:
    """Each tensor's median log10 norm before `bad_step`; None if there are too few steps."""
    if len(gradients) < fewest:
        return None
    # Steps after a fault are used only for a tensor that has no others.
    usual = _finite_median(gradients, len(gradients) if bad_step is None else gradients.row_at(bad_step))
    return np.where(np.isnan(usual), _finite_median(gradients, len(gradients)), usual)


def _finite_median(gradients: Gradients, rows: int) -> Levels:
    if not rows:
        return np.full(len(gradients.tensors.names), np.nan, np.float32)
    sample = _log_norms(gradients, slice(0, rows, math.ceil(rows / _USUAL_SAMPLE)))
    finite = np.isfinite(sample)
    ranked = np.sort(np.where(finite, sample, np.nan), axis=0)  # NaN sorts last
    middle = np.maximum(finite.sum(axis=0) - 1, 0) // 2
    return np.asarray(ranked[middle, np.arange(sample.shape[1])], np.float32)


def severity(levels: NDArray[np.floating], usual: Levels | None) -> NDArray[np.floating]:
    """Scores log10 norms for display. Nonfinite ranks highest, then spikes, drops, ordinary norms and missing ones."""
    if usual is None:
        score = np.maximum(levels, -1000)
    else:
        change = levels - usual
        score = np.where(change <= FALL, np.minimum(-change, 9), change)
        score = np.where(change >= SPIKE, 10 + change, score)
        score = np.where(np.isnan(usual), np.where(levels == np.inf, np.inf, -2), score)
    return np.where(np.isnan(levels), -np.inf, score)


def heat_map(gradients: Gradients, usual: Levels | None, findings: Sequence[Finding]) -> dict[str, Any]:
    """Builds the heat map's rows, columns and cells. `usual` is each tensor's median; the verdict leads `findings`."""
    names, steps = list(gradients.tensors.names), gradients.steps
    placed = [
        (gradients.row_at(finding.step), finding.tensor)
        for finding in findings
        if finding.step is not None and finding.step <= steps[-1]
    ]
    starts = _column_starts(len(steps), [row for row, _ in placed[:MOST_CLOSE_UPS]])
    row_ends, row_starts = _rows(names)
    step_index, tensor_index = _most_severe(gradients, usual, starts, row_starts)
    # A cell shows the tensor that a finding names there, so that the map and the text agree.
    for at, tensor in reversed(placed):
        if tensor in names:
            index = names.index(tensor)
            cell = np.searchsorted(row_starts, index, "right") - 1, np.searchsorted(starts, at, "right") - 1
            shown, named = _log_norms(gradients, ([step_index[cell], at], [tensor_index[cell], index]))
            if shown < np.inf or named == np.inf:  # a nonfinite cell is never hidden
                step_index[cell], tensor_index[cell] = at, index
    levels, shown_tensors = _log_norms(gradients, (step_index, tensor_index)), np.unique(tensor_index)
    key, shades = _shades(levels, None if usual is None else usual[tensor_index])
    return {
        **_row_labels(row_ends),
        "key": key,
        "shades": shades,
        "columnSteps": steps[starts].tolist(),
        "columnEnds": steps[[*(start - 1 for start in starts[1:]), -1]].tolist(),
        "levels": list(map(_finite_or_none, levels)),
        "stepOffsets": (steps[step_index] - steps[starts]).tolist(),
        "tensors": np.searchsorted(shown_tensors, tensor_index).tolist(),
        "names": [printable(names[at]) for at in shown_tensors],
        "usual": None if usual is None else _finite_or_none(usual[shown_tensors]),
    }


def _most_severe(
    gradients: Gradients, usual: Levels | None, starts: list[int], row_starts: list[int]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The step and the tensor that each cell shows, as indices. A mean would hide a single spike."""
    shape = (len(starts), len(gradients.tensors.names))
    scores, worst_steps = np.empty(shape, np.float32), np.empty(shape, np.intp)
    for column, (start, stop) in enumerate(itertools.pairwise([*starts, len(gradients)])):
        block = severity(_log_norms(gradients, slice(start, stop)), usual)
        scores[column], worst_steps[column] = block.max(axis=0), start + block.argmax(axis=0)
    # Of equal scores the last tensor wins, since the backward pass reaches it first.
    bounds = itertools.pairwise([*row_starts, shape[1]])
    tensor_index = np.array(
        [stop - 1 - scores[:, start:stop][:, ::-1].argmax(axis=1) for start, stop in bounds]
    )
    return worst_steps[np.arange(len(starts)), tensor_index], tensor_index


def _shades(levels: Levels, usual: Levels | None) -> tuple[list[dict[str, str]], list[list[int]]]:
    """The legend's entries that are in use, and each cell's index into them."""
    if usual is None:
        finite = levels[np.isfinite(levels)].astype(np.float64)
        bounds = (
            np.linspace(finite.min(), finite.max(), len(_NORM_STYLES) + 1)[1:] if finite.size else np.empty(0)
        )
        entries = [
            (style, f"norm up to {10**bound:.3g}") for style, bound in zip(_NORM_STYLES, bounds, strict=False)
        ]
        values, bounds = levels, bounds[:-1]
    else:
        entries = list(_RATIO_SHADES.items())
        values, bounds = np.nan_to_num(levels - usual), _RATIO_BOUNDS
    states = [np.isnan(levels), levels == -np.inf, levels == np.inf]
    shades = np.select(
        states, list(range(len(entries), len(entries) + len(states))), np.searchsorted(bounds, values)
    )
    entries += _STATES.items()
    used = np.unique(shades)
    key = [{"style": entries[at][0], "name": entries[at][1]} for at in used]
    return key, np.searchsorted(used, shades).tolist()


def _finite_or_none(levels: Levels) -> list[float | None]:
    return [round(level, 3) if math.isfinite(level) else None for level in levels.tolist()]


def _column_starts(count: int, close_ups: Sequence[int]) -> list[int]:
    near = (
        at for row in close_ups for at in range(max(row - NEAR_STEPS, 0), min(row + NEAR_STEPS + 2, count))
    )
    return sorted({*range(0, count, math.ceil(count / MOST_COLUMNS)), *near})


def _rows(names: list[str]) -> tuple[list[tuple[str, str]], list[int]]:
    """Each row's first and last name, and its first tensor. A row is a tensor, a block or several blocks."""
    if len(names) <= MOST_SINGLE_ROWS:
        return [(name, name) for name in names], list(range(len(names)))
    layers = [group_of(name.replace("/", "."), "block") for name in names]
    starts = [at for at, layer in enumerate(layers) if at == 0 or layer != layers[at - 1]]
    if len(starts) < MOST_SINGLE_ROWS // 10:  # the names tell too little about layers
        layers, starts = names, list(range(len(names)))
    starts = starts[:: math.ceil(len(starts) / MOST_ROWS)]
    ends = [(layers[start], layers[stop - 1]) for start, stop in itertools.pairwise([*starts, len(names)])]
    return ends, starts


def _row_labels(row_ends: list[tuple[str, str]]) -> dict[str, Any]:
    """The labels, and a legend for the start and end that they leave out."""
    rows = [list(dict.fromkeys(map(printable, ends))) for ends in row_ends]
    shared = shared_ends([name for row in rows for name in row])
    if not shared.is_long and all(len(" to ".join(row)) <= _LABEL_WIDTH for row in rows):
        shared = SharedEnds()
    labels = [
        " to ".join(elided(shared.short(name), _LABEL_WIDTH // len(row)) for name in row) for row in rows
    ]
    return {"rows": labels, "legend": shared.legend}
