"""How far rounding moves two runs apart, by `diff`'s model of noise.

Runs that have been equal bit for bit have no noise to hand on. Once they are not, each quantity takes its noise from
those before it, and may have JUMP times the largest error so far. A fault shows as a larger jump than that.
Errors are logarithms of ratios, so that a small one is a relative error and a factor has no bound.
"""

from __future__ import annotations

import math

import numpy as np

from gradtool.comparison.alignment import Tensors
from gradtool.ops.relation.noise import JUMP, UNSTEADY, relu_flip_error
from gradtool.ops.relation.precisions import BF16, F16, F32, Precision, are_of_16_bits
from gradtool.runs.run import Run
from gradtool.series import median
from gradtool.signals import Flags, Floats

_PRECISIONS = {"bfloat16": BF16, "BF16": BF16, "float16": F16, "F16": F16}
_FIRST_STEPS = 8
_OF_THE_ARITHMETIC = (
    "optimizer",
    "accumulation",
    "ranks",
    "compute_dtype",
    "tf32",
    "device",
    "threads",
    "version",
)
_SMOOTH_F32 = 1e-3  # what a gradient with no ReLU may have, since its terms can cancel
_GROSS = math.log(2)


def _coarsest(*precisions: Precision) -> Precision:
    return min((F32, *precisions), key=lambda precision: precision.bits)


def stored_precision(run: Run, *names: str) -> Precision:
    """The coarsest among its gradients' dtypes and those of these settings."""
    dtypes = {*run.gradients.snapshots[0].layout.dtypes} if run.gradients else set()
    dtypes.update(dtype for name in names for dtype in str(run.settings.get(name)).split(", "))
    return _coarsest(*(_PRECISIONS.get(dtype, BF16 if "float8" in dtype else F32) for dtype in dtypes))


def compute_precision(run: Run) -> Precision:
    """Autocast within compiled code is not recorded, but the gradients' values show it."""
    known = stored_precision(run, "dtype", "compute_dtype")
    if known is not F32 or not run.gradients:
        return known
    rows = range(min(len(run.gradients), _FIRST_STEPS))
    peaks = np.concatenate(
        [run.gradients.figures(row).max_abs[run.gradients.tensors.is_weight] for row in rows]
    )
    if are_of_16_bits(peaks.tolist()):
        return BF16
    return F16._replace(name="tf32") if run.settings.get("tf32") else F32


@np.errstate(all="ignore")
def errors_between(values: Floats, floor: Floats | float = 0.0) -> Floats:
    """Of two rows of sizes. Sizes under `floor` count for little. Inf if just one side is not finite."""
    is_finite = np.isfinite(values)
    errors = np.nan_to_num(abs(np.log((values[1] + floor) / (values[0] + floor))), nan=0.0, posinf=np.inf)
    return np.asarray(np.where(is_finite[0] == is_finite[1], errors * is_finite[0], np.inf))


def beyond(errors: Floats, allowed: float, singly: Floats | float) -> Flags:
    """The tensors that differ: all over `allowed` if they are a quarter of all, and else those over `singly`."""
    is_over = errors > allowed
    return is_over if 4 * np.count_nonzero(is_over) > max(len(errors), 4) else errors > singly


def usual_norms(norms: Floats, tensors: Tensors) -> Floats:
    """The norm that each gradient would have with entries of the median tensor's size."""
    sizes = norms.max(axis=0) / tensors.roots
    return np.asarray(np.nan_to_num(median(sizes[(sizes > 0) & np.isfinite(sizes)])) * tensors.roots)


def gradients_in_noise(norms: Floats, tensors: Tensors, precision: Precision) -> Flags:
    """Those so small in either run that their true value may be 0, as that of an attention key's bias is."""
    return np.asarray((norms.min(axis=0) <= precision.most * usual_norms(norms, tensors)) & norms.any(axis=0))


class Noise:
    """The rounding error that two runs have gathered so far, and what it allows the next quantity."""

    def __init__(self, first: Run, second: Run) -> None:
        runs = first, second
        self.coarser_precision = _coarsest(*map(compute_precision, runs))  # of the two that they compute in
        self.of_trained_weights = _coarsest(*(stored_precision(run, "dtype") for run in runs))
        self.of_all_weights = _coarsest(*(stored_precision(run, "dtype", "frozen_dtype") for run in runs))
        names = (name for name in {*first.settings, *second.settings} if name.startswith(_OF_THE_ARITHMETIC))
        self._compute_alike = bool(first.settings) and all(
            first.settings.get(name) == second.settings.get(name) for name in names
        )
        self._agreed_steps = 0
        self.level = 0.0  # the largest error so far; 0 while the runs are equal
        self.drifted_at: int | None = None  # the step from which it hides all but gross differences

    @property
    def compute(self) -> Precision:
        """Runs that compute alike, and have been equal for some steps, round alike: 16 bits then explain nothing."""
        is_repeatable = self._compute_alike and not self.level and self._agreed_steps >= _FIRST_STEPS
        return F32 if is_repeatable else self.coarser_precision

    @property
    def allowed(self) -> float:
        return max(JUMP * self.level, F32.least)

    def note(self, error: float) -> None:
        """The least difference in a weight is rounded anew in each later pass, in the compute precision."""
        if 0 < error < math.inf:
            self.level = max(self.level, error, self.coarser_precision.least)

    def end_step(self, step: int) -> None:
        """The runs agreed at it."""
        self._agreed_steps += 1
        if self.drifted_at is None and self.of_a_later_gradient > _GROSS:
            self.drifted_at = step

    @property
    def of_a_later_gradient(self) -> float:
        """At an unstable step, a gradient's error grows far more than the loss's does."""
        return JUMP * UNSTEADY * self.level

    def of_gradient(self, forward: float | None, *, is_smooth: bool) -> float:
        """After this error of the forward pass, or None if that is not known. An exact one flips no ReLU."""
        error = max(self.compute.least, forward or 0)
        flips = 0 if forward == 0 and not self.level else relu_flip_error(error)
        flips = min(flips, _SMOOTH_F32) if is_smooth and self.compute is F32 else flips
        return max(JUMP * error, self.of_a_later_gradient, flips)
