"""Aligns two recorded runs, step by step and tensor by tensor."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gradtool.formats.header import Shape
from gradtool.names import unwrapped
from gradtool.runs.fingerprints import Batch, Fingerprints, Output, picked
from gradtool.runs.gradients import Gradients
from gradtool.runs.snapshot import COLUMNS, Layout, Snapshot
from gradtool.signals import Flags, Floats, Steps

_L2 = COLUMNS.index("l2")
_MATCHING_BATCHES = 3  # consecutive batches that must match, since two shuffles can share a single batch


class StepValues(NamedTuple):
    """What one run recorded at one step. NaN marks a value that was not recorded."""

    step: int
    loss: float | None
    lr: float | None
    layout: Layout
    # A column for each tensor, and a row for each array of StepPair. Gradient norms have the loss scale divided
    # out, and are inf if the gradient holds NaN or Inf.
    tensors: Floats
    start: Mapping[str, tuple[float, float]]  # each weight's norm and fingerprint, at a start or resume
    batch: Batch | None
    outputs: Mapping[str, Output]
    is_smooth: bool  # the loss's graph has no ReLU, max or clamp


def _step_values(gradients: Gradients, row: int) -> StepValues:
    step = gradients.rows[row]
    # Ranks that all-reduce their gradients by hand each have a journal. The lowest rank stands for all.
    is_reduced = step.witness.rank is None or not step.peers
    parts = step.parts if is_reduced else [min(step.peers, key=lambda peer: peer.rank or 0)]
    tables, start, fingerprints = (
        [],
        dict[str, tuple[float, float]](),
        [part.fingerprints() for part in parts],
    )
    for part, prints in zip(parts, fingerprints, strict=True):
        stored = np.frombuffer(part.figures).reshape(len(COLUMNS), -1)
        norms = np.where(stored[:3].any(axis=0), np.inf, stored[_L2])
        edited = norms if prints.edited is None else np.where(np.isinf(norms), norms, prints.edited)
        weights = np.full((3, len(norms)), np.nan) if prints.weights is None else prints.weights
        tables.append(np.vstack([norms / part.divisor, edited / part.divisor, weights]))
        if prints.start:
            start |= zip(map(unwrapped, prints.start[0]), map(tuple, prints.start[1].T.tolist()), strict=True)
    first, prints = parts[0], fingerprints[0]
    layout = _concatenated(tuple(part.layout for part in parts))
    figures = first.step, first.loss, first.lr
    return StepValues(
        *figures, layout, np.hstack(tables), start, prints.batch, prints.outputs, prints.is_smooth
    )


@lru_cache(maxsize=4)
def _concatenated(stages: tuple[Layout, ...]) -> Layout:
    """Joins the layouts of a pipeline's stages into one."""
    names, dtypes, shapes = (
        sum((getattr(stage, key) for stage in stages), ()) for key in ("names", "dtypes", "shapes")
    )
    return Layout(tuple(map(unwrapped, names)), dtypes, shapes)


class TensorUnion(NamedTuple):
    """The tensors that have a gradient in either run, under the first run's names."""

    names: Sequence[str]
    sqrt_numel: Floats
    is_matrix: Flags
    reshaped: Mapping[str, tuple[Shape, Shape]]  # the tensors whose shapes differ between the runs
    sides: tuple[Sequence[str], Sequence[str]]  # the names in each run's order

    def reordered_flags(self, other: TensorUnion, flags: Flags) -> Flags:
        """Reorders per-tensor flags from `other`'s tensor order to this one's. Tensors that it lacks get False."""
        return flags if other is self else np.isin(self.names, np.array(other.names)[flags])


def _tensor_union(first: Layout, second: Layout) -> TensorUnion:
    shapes_a, shapes_b = (dict(zip(layout.names, layout.shapes, strict=True)) for layout in (first, second))
    shapes = shapes_a | shapes_b
    reshaped = {name: (shape, shapes[name]) for name, shape in shapes_a.items() if shape != shapes[name]}
    sqrt_numel = np.sqrt([math.prod(shape) or 1 for shape in shapes.values()])
    is_matrix = np.array([len(shape) > 1 for shape in shapes.values()], bool)
    return TensorUnion(list(shapes), sqrt_numel, is_matrix, reshaped, (list(first.names), list(second.names)))


def _name_mapping(first: StepValues, second: StepValues) -> dict[str, str]:
    """Maps the second run's weight and module names to the first's, for a rewritten or wrapped model."""
    weights_a, weights_b = (
        side.start
        if first.start and second.start
        else dict(zip(side.layout.names, side.layout.shapes, strict=True))
        for side in (first, second)
    )
    only_a, only_b = (
        [name for name in weights_a if name not in weights_b],
        [name for name in weights_b if name not in weights_a],
    )
    if len(only_a) != len(only_b):
        return {}
    # Match the tensors by their values if both runs have the same values, and else by their order.
    if sorted(map(weights_a.__getitem__, only_a)) == sorted(map(weights_b.__getitem__, only_b)):
        only_a, only_b = sorted(only_a, key=weights_a.__getitem__), sorted(only_b, key=weights_b.__getitem__)
    weights = dict(zip(only_b, only_a, strict=True))
    return {name.rpartition(".")[0]: target.rpartition(".")[0] for name, target in weights.items()} | weights


def _renamed(side: StepValues, names: Mapping[str, str]) -> StepValues:
    def name_of(name: str) -> str:
        return names.get(name, name)

    return side._replace(
        layout=replace(side.layout, names=tuple(map(name_of, side.layout.names))),
        start={name_of(name): value for name, value in side.start.items()},
        outputs={name_of(name): value for name, value in side.outputs.items()},
    )


class StepPair(NamedTuple):
    """One step of both runs. Each array has a row for each run, and a column for each tensor."""

    sides: tuple[StepValues, StepValues]
    tensors: TensorUnion
    raw_gradients: Floats  # norms as backward left them; 0 for a tensor with no gradient
    gradients: Floats  # norms after the script's own changes to `.grad`
    weight_norms: Floats
    fingerprints: Floats
    updates: Floats  # norms of the update that led to this step's weights

    @property
    def step(self) -> int:
        return self.sides[0].step


def step_pairs(first: Gradients, second: Gradients, rows: Steps) -> Iterator[StepPair]:
    """Yields both runs' values at each step that they share, with the tensors matched by name."""
    layouts, tensors, names = None, None, None
    for row_a, row_b in rows.tolist():
        sides = _step_values(first, row_a), _step_values(second, row_b)
        names = _name_mapping(*sides) if names is None else names
        sides = (sides[0], _renamed(sides[1], names)) if names else sides
        if not tensors or layouts != (sides[0].layout, sides[1].layout):
            layouts = sides[0].layout, sides[1].layout
            tensors = _tensor_union(*layouts)
        table = np.stack(
            [
                side.tensors if names == tensors.names else picked(side.tensors, names, tensors.names)
                for side, names in zip(sides, tensors.sides, strict=True)
            ],
            axis=1,
        )
        table[:2][np.isnan(table[:2])] = 0
        if first.steps[row_a] - first.steps[row_a - 1] != second.steps[row_b] - second.steps[row_b - 1]:
            table[-1] = np.nan  # one run skipped recording steps, so its change spans more updates
        yield StepPair(sides, tensors, *table)


def shift_between(first: Gradients, second: Gradients) -> int:
    """Returns the offset to add to the second run's steps to get the first's.

    The Trainer counts from 1 and a plain loop from 0. A run resumed into a new folder may count from 0 again.
    """
    starts = int(first.steps[0]), int(second.steps[0])
    if max(starts) > 1:
        return 0
    if row := _resume_row(second, first):
        return int(first.steps[row]) - starts[1]
    if row := _resume_row(first, second):
        return starts[0] - int(second.steps[row])
    return starts[0] - starts[1]


def _resume_row(resumed: Gradients, whole: Gradients) -> int:
    """Finds the step, as a row of the full run, at which the other run resumed: by weights, else batches, else 0."""
    row = _row_with_same_weights(resumed.rows[0].witness, whole)
    return _row_with_same_batches(resumed, whole) if row is None else row


def _row_with_same_weights(first: Snapshot, whole: Gradients) -> int | None:
    """Finds the row at which the full run has a weight matrix equal to the resumed run's initial one, or None.

    A matrix that the checkpoint lacked keeps its initial value, so a match at row 0 counts only if all match there.
    """
    if (start := first.fingerprints().weights) is None:
        return 0
    unmatched = np.array([len(shape) > 1 for shape in first.layout.shapes])
    for row, step in enumerate(whole.rows):
        weights = step.witness.fingerprints().weights
        if weights is not None and weights.shape == start.shape:
            are_same = (weights[:2] == start[:2]).all(axis=0) & unmatched
            if row and are_same.any():
                return row
            unmatched &= ~are_same
        if not unmatched.any():
            return 0
    return None


def _row_with_same_batches(resumed: Gradients, whole: Gradients) -> int:
    """Finds the row at which the full run saw the batches that the resumed run begins with.

    If epochs repeat them, the nearest weights decide. Row 0 is favoured, since two seeds are far apart at every row.
    """
    start = [step.witness.fingerprints() for step in resumed.rows[:_MATCHING_BATCHES]]
    wanted, weights = [prints.batch for prints in start], start[0].weights
    if len(wanted) < _MATCHING_BATCHES or not all(wanted) or weights is None:
        return 0
    recent, distances = deque[Fingerprints](maxlen=_MATCHING_BATCHES), {}
    for row, step in enumerate(whole.rows, 1 - _MATCHING_BATCHES):
        recent.append(step.witness.fingerprints())
        other = recent[0].weights
        if (
            [prints.batch for prints in recent] == wanted
            and other is not None
            and other.shape == weights.shape
        ):
            distances[row] = np.abs(other[1] - weights[1]).sum() / (1 if row else 2)
    return min(distances, key=distances.__getitem__, default=0)


def common_rows(first: Gradients, second: Gradients, shift: int) -> Steps:
    """Returns, for each step that both runs have, its row number in each run."""
    _, rows_a, rows_b = np.intersect1d(
        first.steps, second.steps + shift, assume_unique=True, return_indices=True
    )
    return np.stack([rows_a, rows_b], axis=1)
