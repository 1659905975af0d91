"""Lines two recorded runs up, step by step and tensor by tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gradtool.names import unwrapped
from gradtool.runs.fingerprints import Batch, Output, picked
from gradtool.runs.gradients import Gradients
from gradtool.runs.snapshot import COLUMNS, Layout
from gradtool.signals import Flags, Floats, Steps

_L2 = COLUMNS.index("l2")


class StepFigures(NamedTuple):
    """One run's step. NaN marks what was not recorded."""

    step: int
    loss: float | None
    lr: float | None
    layout: Layout
    # A row each for the gradient's norm as first read, and as the script left it, without the loss scale and inf if
    # not finite; the weight's norm; its fingerprint; and the norm of the update before this step.
    tensors: Floats
    start: Mapping[
        str, tuple[float, float]
    ]  # at an attempt's first step, every weight's norm and fingerprint
    batch: Batch | None
    outputs: Mapping[str, Output]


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
            start |= zip(prints.start[0], map(tuple, prints.start[1].T.tolist()), strict=True)
    first, prints = parts[0], all_prints[0]
    layout = _joined(tuple(part.layout for part in parts)) if parts[1:] else first.layout
    figures = first.step, first.loss, first.lr
    return StepFigures(*figures, layout, np.hstack(tables), start, prints.batch, prints.outputs)


@lru_cache(maxsize=4)
def _joined(stages: tuple[Layout, ...]) -> Layout:
    names, dtypes, shapes = (
        sum((getattr(one, key) for one in stages), ()) for key in ("names", "dtypes", "shapes")
    )
    return Layout(names, dtypes, shapes)


class Tensors(NamedTuple):
    """Those that have a gradient in either run, by the first run's names."""

    names: Sequence[str]
    roots: Floats  # the square root of each one's number of entries
    is_matrix: Flags
    renamed: Mapping[str, str]  # the second run's tensors and their modules, where the first has other names
    sides: tuple[Sequence[str], Sequence[str]]  # each run's own, by the first's names


def _tensors_of(first: Layout, second: Layout) -> Tensors:
    names, others = ([unwrapped(name) for name in layout.names] for layout in (first, second))
    renamed: dict[str, str] = {}
    # A rewritten or wrapped model has other names for the same tensors.
    if first.shapes == second.shapes and set(names) != set(others):
        for old, new in zip(others, names, strict=True):
            renamed |= {old: new, old.rpartition(".")[0]: new.rpartition(".")[0]}
        others = names
    shapes = dict(zip(names, first.shapes, strict=True)) | dict(zip(others, second.shapes, strict=True))
    roots = np.sqrt([math.prod(shape) or 1 for shape in shapes.values()])
    is_matrix = np.array([len(shape) > 1 for shape in shapes.values()], bool)
    return Tensors(list(shapes), roots, is_matrix, renamed, (names, others))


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
    layouts, tensors = None, None
    for own, other in rows.tolist():
        sides = step_figures(first, own), step_figures(second, other)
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
        yield StepPair(sides, tensors, *table)


def shift_between(first: Gradients, second: Gradients) -> int:
    """What to add to the second run's steps to get the first's.

    The Trainer counts from 1 and a loop from 0, and a run that is resumed into a new folder may count from 0 again.
    """
    starts = int(first.steps[0]), int(second.steps[0])
    if max(starts) > 1:
        return 0
    if (row := _row_with_the_start_of(second, first)) is not None:
        return int(first.steps[row]) - starts[1]
    if (row := _row_with_the_start_of(first, second)) is not None:
        return starts[0] - int(second.steps[row])
    return starts[0] - starts[1]


def _row_with_the_start_of(resumed: Gradients, whole: Gradients) -> int | None:
    """A checkpoint brings the weights back exactly."""
    if (start := resumed.rows[0].witness.fingerprints().weights) is None:
        return None
    weights = (step.witness.fingerprints().weights for step in whole.rows)
    return next(
        (row for row, one in enumerate(weights) if one is not None and np.array_equal(start[1], one[1])), None
    )


def common_rows(first: Gradients, second: Gradients, shift: int) -> Steps:
    """For each step that both runs have, its row in each."""
    _, own, other = np.intersect1d(first.steps, second.steps + shift, assume_unique=True, return_indices=True)
    return np.stack([own, other], axis=1)
