"""Compares two runs by all that they recorded: step by step if both have gradients, and else by their curves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradtool.comparison.alignment import common_rows, shift_between, step_pairs
from gradtool.comparison.curves import aligned_curves, curves_parting, rates_parting
from gradtool.comparison.layers import TypicalLayer, typical_layers
from gradtool.comparison.parting import Parting, earliest
from gradtool.comparison.steps import StepComparison
from gradtool.runs.run import Run


class NotComparable(Exception):
    """The two runs cannot be aligned. Its text says why."""


class PairResult(NamedTuple):
    parting: Parting | None
    curves: Parting | None  # where the curves alone part
    steps: int  # that were compared
    shift: int = 0  # from the second run's steps to the first's
    precision: str | None = None  # None if only the curves were compared
    noise: float = 0.0  # the largest error that rounding explained
    drifted_at: int | None = None
    layers: Sequence[TypicalLayer] = ()


def compare_pair(first: Run, second: Run, *, is_one_dead: bool) -> PairResult:
    if first.logging.unit != second.logging.unit:
        units = f"one counts {first.logging.unit}s and the other {second.logging.unit}s"
        raise NotComparable(f"{units}; give logs that both have steps, or name them with --column step=NAME")
    own, other = first.gradients, second.gradients
    shift = shift_between(own, other) if own and other else 0
    if not (own and other and len(rows := common_rows(own, other, shift))):
        return _by_curves(first, second)
    steps = StepComparison(first, second)
    parting = steps.first_parting(step_pairs(own, other, rows))
    curves = curves_parting(aligned_curves(first, second, shift))
    # Rounding alone moves two curves apart in time, but does not pass for a death.
    parting = parting or (curves if is_one_dead else None)
    noise, layers = steps.noise, typical_layers(own, other, rows)
    return PairResult(
        parting, curves, len(rows), shift, noise.coarser_precision.name, noise.level, noise.drifted_at, layers
    )


def _by_curves(first: Run, second: Run) -> PairResult:
    own, other, shift = first.axis, second.axis, 0
    if {*own[:1].tolist(), *other[:1].tolist()} == {0, 1} and np.array_equal(
        np.diff(own[:3]), np.diff(other[:3])
    ):
        shift = int(own[0] - other[0])
    if not (curves := aligned_curves(first, second, shift)):
        raise NotComparable("they have no loss, reward or gradient norm at a common step")
    parting, steps = curves_parting(curves), max(len(one.steps) for one in curves.values())
    # A log may give the rate of the step after, where a journal gives the step's own.
    rates = (
        rates_parting(first, second, shift=shift) if bool(first.gradients) == bool(second.gradients) else None
    )
    return PairResult(earliest([parting, rates]), parting, steps, shift)
