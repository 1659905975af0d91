"""Lines two recorded runs up, step by step and tensor by tensor."""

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
_PLACING_BATCHES = 3  # in a row; runs that only shuffle their batches otherwise share single ones


class StepFigures(NamedTuple):
    """One run's step. NaN marks what was not recorded."""

    step: int
    loss: float | None
    lr: float | None
    layout: Layout
    # A row each for the gradient's norm as first read, and as the script left it, without the loss scale and inf if
    # not finite; the weight's norm; its fingerprint; and the norm of the update before this step.
    tensors: Floats
    start: Mapping[str, tuple[float, float]]  # at an attempt's start, each weight's norm and fingerprint
    batch: Batch | None
    outputs: Mapping[str, Output]
    is_smooth: bool


def step_figures(gradients: Gradients, row: int) -> StepFigures:
    step = gradients.rows[row]
    # Ranks that sum their gradients by hand each have a journal.
    is_reduced = step.witness.rank is None or not step.peers
    parts = step.parts if is_reduced else [min(step.peers, key=lambda peer: peer.rank or 0)]
    tables, start, all_prints = [], dict[str, tuple[float, float]](), [part.fingerprints() for part in parts]
    for part, prints in zip(parts, all_prints, strict=True):
        stored = np.frombuffer(part.figures).reshape(len(COLUMNS), -1)
        norms = np.where(stored[:3].any(axis=0), np.inf, stored[_L2])
        edited = norms if prints.edited is None else np.where(np.isinf(norms), norms, prints.edited)
        weights = np.full((3, len(norms)), np.nan) if prints.weights is None else prints.weights
        tables.append(np.vstack([norms / part.divisor, edited / part.divisor, weights]))
        if prints.start:
            start |= zip(map(unwrapped, prints.start[0]), map(tuple, prints.start[1].T.tolist()), strict=True)
    first, prints = parts[0], all_prints[0]
    layout = _joined(tuple(part.layout for part in parts))
    figures = first.step, first.loss, first.lr
    return StepFigures(
        *figures, layout, np.hstack(tables), start, prints.batch, prints.outputs, prints.is_smooth
    )


@lru_cache(maxsize=4)
def _joined(stages: tuple[Layout, ...]) -> Layout:
    names, dtypes, shapes = (
        sum((getattr(one, key) for one in stages), ()) for key in ("names", "dtypes", "shapes")
    )
    return Layout(tuple(map(unwrapped, names)), dtypes, shapes)


class Tensors(NamedTuple):
    """Those that have a gradient in either run, by the first run's names."""

    names: Sequence[str]
    roots: Floats  # the square root of each one's number of entries
    is_matrix: Flags
    reshaped: Mapping[str, tuple[Shape, Shape]]  # those whose shapes differ
    sides: tuple[Sequence[str], Sequence[str]]  # each run's own

    def flags_from(self, other: Tensors, flags: Flags) -> Flags:
        """From the order of another step's tensors to theirs. False for one that it lacks."""
        return flags if other is self else np.isin(self.names, np.array(other.names)[flags])


def _tensors_of(first: Layout, second: Layout) -> Tensors:
    own, others = (dict(zip(layout.names, layout.shapes, strict=True)) for layout in (first, second))
    shapes = own | others
    reshaped = {name: (shape, shapes[name]) for name, shape in own.items() if shape != shapes[name]}
    roots = np.sqrt([math.prod(shape) or 1 for shape in shapes.values()])
    is_matrix = np.array([len(shape) > 1 for shape in shapes.values()], bool)
    return Tensors(list(shapes), roots, is_matrix, reshaped, (list(first.names), list(second.names)))


def _name_mapping(first: StepFigures, second: StepFigures) -> dict[str, str]:
    """From the second run's names of weights and modules to the first's, as a rewritten or wrapped model needs."""
    own, others = (
        side.start
        if first.start and second.start
        else dict(zip(side.layout.names, side.layout.shapes, strict=True))
        for side in (first, second)
    )
    new, old = [name for name in own if name not in others], [name for name in others if name not in own]
    if len(new) != len(old):
        return {}
    # By their values, if those are the same; else by their order.
    if sorted(map(own.__getitem__, new)) == sorted(map(others.__getitem__, old)):
        new, old = sorted(new, key=own.__getitem__), sorted(old, key=others.__getitem__)
    weights = dict(zip(old, new, strict=True))
    return {name.rpartition(".")[0]: one.rpartition(".")[0] for name, one in weights.items()} | weights


def _renamed(side: StepFigures, names: Mapping[str, str]) -> StepFigures:
    def name_of(name: str) -> str:
        return names.get(name, name)

    return side._replace(
        layout=replace(side.layout, names=tuple(map(name_of, side.layout.names))),
        start={name_of(name): one for name, one in side.start.items()},
        outputs={name_of(name): one for name, one in side.outputs.items()},
    )


class StepPair(NamedTuple):
    """The arrays have a row for each run, and a column for each tensor."""

    sides: tuple[StepFigures, StepFigures]
    tensors: Tensors
    first_read: Floats  # 0 for a tensor with no gradient
    gradients: Floats
    norms: Floats
    fingerprints: Floats
    updates: Floats

    @property
    def step(self) -> int:
        return self.sides[0].step


def step_pairs(first: Gradients, second: Gradients, rows: Steps) -> Iterator[StepPair]:
    layouts, tensors, names = None, None, None
    for own, other in rows.tolist():
        sides = step_figures(first, own), step_figures(second, other)
        names = _name_mapping(*sides) if names is None else names
        sides = (sides[0], _renamed(sides[1], names)) if names else sides
        if not tensors or layouts != (sides[0].layout, sides[1].layout):
            layouts = sides[0].layout, sides[1].layout
            tensors = _tensors_of(*layouts)
        table = np.stack(
            [
                side.tensors if names == tensors.names else picked(side.tensors, names, tensors.names)
                for side, names in zip(sides, tensors.sides, strict=True)
            ],
            axis=1,
        )
        table[:2][np.isnan(table[:2])] = 0
        if first.steps[own] - first.steps[own - 1] != second.steps[other] - second.steps[other - 1]:
            table[-1] = np.nan  # one run's change since its last line is of several updates
        yield StepPair(sides, tensors, *table)


def shift_between(first: Gradients, second: Gradients) -> int:
    """What to add to the second run's steps to get the first's.

    The Trainer counts from 1 and a loop from 0, and a run that is resumed into a new folder may count from 0 again.
    """
    starts = int(first.steps[0]), int(second.steps[0])
    if max(starts) > 1:
        return 0
    if row := _row_with_the_start_of(second, first):
        return int(first.steps[row]) - starts[1]
    if row := _row_with_the_start_of(first, second):
        return starts[0] - int(second.steps[row])
    return starts[0] - starts[1]


def _row_with_the_start_of(resumed: Gradients, whole: Gradients) -> int:
    """By the weights; or by the batches, if it starts from other weights than any row has. The default is 0."""
    row = _row_with_the_weights_of(resumed.rows[0].witness, whole)
    return _row_with_the_batches_of(resumed, whole) if row is None else row


def _row_with_the_weights_of(first: Snapshot, whole: Gradients) -> int | None:
    """A checkpoint brings its matrices back exactly. Those that it lacks are as at row 0."""
    if (start := first.fingerprints().weights) is None:
        return 0
    wanted = np.array([len(shape) > 1 for shape in first.layout.shapes])
    for row, step in enumerate(whole.rows):
        weights = step.witness.fingerprints().weights
        if weights is not None and weights.shape == start.shape:
            are_same = (weights[:2] == start[:2]).all(axis=0) & wanted
            if row and are_same.any():
                return row
            wanted &= ~are_same
        if not wanted.any():
            return 0
    return None


def _row_with_the_batches_of(resumed: Gradients, whole: Gradients) -> int:
    """Epochs may repeat them. The nearest weights then decide, unless row 0 is about as near, as with two seeds."""
    start = [step.witness.fingerprints() for step in resumed.rows[:_PLACING_BATCHES]]
    wanted, weights = [one.batch for one in start], start[0].weights
    if len(wanted) < _PLACING_BATCHES or not all(wanted) or weights is None:
        return 0
    recent, distances = deque[Fingerprints](maxlen=_PLACING_BATCHES), {}
    for row, step in enumerate(whole.rows, 1 - _PLACING_BATCHES):
        recent.append(step.witness.fingerprints())
        other = recent[0].weights
        if [one.batch for one in recent] == wanted and other is not None and other.shape == weights.shape:
            distances[row] = np.abs(other[1] - weights[1]).sum() / (1 if row else 2)
    return min(distances, key=distances.__getitem__, default=0)


def common_rows(first: Gradients, second: Gradients, shift: int) -> Steps:
    """For each step that both runs have, its row in each."""
    _, own, other = np.intersect1d(first.steps, second.steps + shift, assume_unique=True, return_indices=True)
    return np.stack([own, other], axis=1)
