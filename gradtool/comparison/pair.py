"""Compares two runs: step by step if both recorded gradients, and otherwise by their curves."""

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
    """The two runs cannot be aligned. The message says why."""


class PairResult(NamedTuple):
    """The result of comparing two runs."""

    parting: Parting | None
    curves: Parting | None  # where the curves separate, whatever the cause
    steps: int  # how many were compared
    shift: int = 0  # add this to the second run's steps to get the first's
    precision: str | None = None  # None if only the curves were compared
    noise: float = 0.0  # the largest error that rounding explained
    drifted_at: int | None = None  # the step from which rounding hides all but gross differences
    layers: Sequence[TypicalLayer] = ()


def compare_pair(first: Run, second: Run, *, has_one_failure: bool) -> PairResult:
    """Finds where two runs first differ. If all steps agree, separating curves count only if just one run failed."""
    if first.logging.unit != second.logging.unit:
        units = f"one run counts {first.logging.unit}s and the other {second.logging.unit}s"
        raise NotComparable(f"{units}; name the step column with --column step=NAME")
    gradients_a, gradients_b = first.gradients, second.gradients
    shift = shift_between(gradients_a, gradients_b) if gradients_a and gradients_b else 0
    if not (gradients_a and gradients_b and len(rows := common_rows(gradients_a, gradients_b, shift))):
        return _by_curves(first, second)
    steps = StepComparison(first, second)
    parting = steps.first_parting(step_pairs(gradients_a, gradients_b, rows))
    curves = curves_parting(aligned_curves(first, second, shift))
    # Rounding alone separates curves in the long run, so that counts only if one run failed.
    parting = parting or (curves if has_one_failure else None)
    noise, layers = steps.noise, typical_layers(gradients_a, gradients_b, rows)
    return PairResult(
        parting, curves, len(rows), shift, noise.coarser_precision.name, noise.level, noise.drifted_at, layers
    )


def _by_curves(first: Run, second: Run) -> PairResult:
    steps_a, steps_b, shift = first.axis, second.axis, 0
    if {*steps_a[:1].tolist(), *steps_b[:1].tolist()} == {0, 1} and np.array_equal(
        np.diff(steps_a[:3]), np.diff(steps_b[:3])
    ):
        shift = int(steps_a[0] - steps_b[0])
    if not (curves := aligned_curves(first, second, shift)):
        raise NotComparable("they have no loss, reward or gradient norm at a common step")
    parting, steps = curves_parting(curves), max(len(curve.steps) for curve in curves.values())
    # A log may give the next step's learning rate, so it is not compared with a journal's.
    rates = (
        rates_parting(first, second, shift=shift) if bool(first.gradients) == bool(second.gradients) else None
    )
    return PairResult(earliest([parting, rates]), parting, steps, shift)
