"""Estimates how far rounding alone moves two runs apart, with the noise model of `gradtool diff`.

An error is the absolute logarithm of a ratio, so a small one equals the relative error. While the runs are equal
bit for bit, only the precision's own rounding is allowed. After that, a quantity may have ERROR_JUMP_FACTOR times the
largest error so far. A real difference shows as a larger jump.

Gradients are allowed more, since rounding can switch a ReLU on or off. At the first step, a quarter of the tensors
may differ by 1% in f32, 10% in f16 or TF32, and 27% in bf16.
"""

from __future__ import annotations

import math

import numpy as np

from gradtool.comparison.alignment import TensorUnion
from gradtool.ops.relation.noise import ERROR_JUMP_FACTOR, VECTOR_NOISE_FACTOR, relu_flip_error
from gradtool.ops.relation.precisions import BF16, F16, F32, Precision, look_like_autocast
from gradtool.runs.run import Run
from gradtool.series import median
from gradtool.signals import Flags, Floats

_PRECISIONS = {"bfloat16": BF16, "BF16": BF16, "float16": F16, "F16": F16}
_FIRST_STEPS = 8
_ARITHMETIC_SETTINGS = (
    "optimizer",
    "accumulation",
    "ranks",
    "compute_dtype",
    "tf32",
    "device",
    "threads",
    "version",
)
_SMOOTH_F32 = 1e-3  # the error allowed to an f32 gradient with no ReLU, whose terms can still cancel
_GROSS_ERROR = math.log(2)


def _coarsest(*precisions: Precision) -> Precision:
    return min((F32, *precisions), key=lambda precision: precision.bits)


def stored_precision(run: Run, *names: str) -> Precision:
    """Returns the coarsest precision among the run's gradient dtypes and the dtypes in the named settings."""
    dtypes = {*run.gradients.snapshots[0].layout.dtypes} if run.gradients else set()
    dtypes.update(dtype for name in names for dtype in str(run.settings.get(name)).split(", "))
    return _coarsest(*(_PRECISIONS.get(dtype, BF16 if "float8" in dtype else F32) for dtype in dtypes))


def compute_precision(run: Run) -> Precision:
    """Returns the precision that the run computes in. Autocast in compiled code shows only in the gradients' bits."""
    known = stored_precision(run, "dtype", "compute_dtype")
    if known is not F32 or not run.gradients:
        return known
    rows = range(min(len(run.gradients), _FIRST_STEPS))
    peaks = np.concatenate(
        [run.gradients.figures(row).max_abs[run.gradients.tensors.is_weight] for row in rows]
    )
    if look_like_autocast(peaks.tolist()):
        return BF16
    return F16._replace(name="tf32") if run.settings.get("tf32") else F32


@np.errstate(all="ignore")
def errors_between(values: Floats, floor: Floats | float = 0.0) -> Floats:
    """Returns |log(second / first)| for two rows of sizes, after adding `floor`. Inf if only one side is finite."""
    is_finite = np.isfinite(values)
    errors = np.nan_to_num(abs(np.log((values[1] + floor) / (values[0] + floor))), nan=0.0, posinf=np.inf)
    return np.asarray(np.where(is_finite[0] == is_finite[1], errors * is_finite[0], np.inf))


def flag_differing(errors: Floats, allowed: float, outlier_limit: Floats | float) -> Flags:
    """Flags tensors that differ: those over `allowed` if more than a quarter are, else those over `outlier_limit`."""
    is_over = errors > allowed
    return is_over if 4 * np.count_nonzero(is_over) > max(len(errors), 4) else errors > outlier_limit


def typical_norms(norms: Floats, tensors: TensorUnion) -> Floats:
    """Returns the norm that each gradient would have if its entries were as large as the median tensor's."""
    sizes = norms.max(axis=0) / tensors.sqrt_numel
    return np.asarray(np.nan_to_num(median(sizes[(sizes > 0) & np.isfinite(sizes)])) * tensors.sqrt_numel)


def negligible_gradients(norms: Floats, tensors: TensorUnion, precision: Precision) -> Flags:
    """Flags the gradients that are so small in either run that they may truly be 0, like an attention key's bias."""
    return np.asarray(
        (norms.min(axis=0) <= precision.most * typical_norms(norms, tensors)) & norms.any(axis=0)
    )


class Noise:
    """Tracks the rounding error between two runs so far, and gives the limits for the next quantity."""

    def __init__(self, first: Run, second: Run) -> None:
        runs = first, second
        self.coarser_precision = _coarsest(*map(compute_precision, runs))  # of the two compute precisions
        self.trained_weight_precision = _coarsest(*(stored_precision(run, "dtype") for run in runs))
        self.weight_precision = _coarsest(*(stored_precision(run, "dtype", "frozen_dtype") for run in runs))
        names = (
            name for name in {*first.settings, *second.settings} if name.startswith(_ARITHMETIC_SETTINGS)
        )
        self._compute_alike = bool(first.settings) and all(
            first.settings.get(name) == second.settings.get(name) for name in names
        )
        self._agreed_steps = 0
        self.level = 0.0  # the largest error so far; 0 while the runs are equal
        self.drifted_at: int | None = None  # the step from which rounding hides all but gross differences

    @property
    def compute(self) -> Precision:
        """The precision whose rounding is allowed for.

        Runs with the same settings that have been equal for some steps also round alike, so they get f32's limits.
        """
        is_repeatable = self._compute_alike and not self.level and self._agreed_steps >= _FIRST_STEPS
        return F32 if is_repeatable else self.coarser_precision

    @property
    def allowed(self) -> float:
        """The largest difference between the runs that rounding can explain in the next quantity."""
        return max(ERROR_JUMP_FACTOR * self.level, F32.least)

    def record(self, error: float) -> None:
        """Records a difference that rounding explained. Any nonzero one raises the level to the compute precision's."""
        if 0 < error < math.inf:
            self.level = max(self.level, error, self.coarser_precision.least)

    def end_step(self, step: int) -> None:
        """Records that the runs agreed at this step."""
        self._agreed_steps += 1
        if self.drifted_at is None and self.inherited_gradient_error > _GROSS_ERROR:
            self.drifted_at = step

    @property
    def inherited_gradient_error(self) -> float:
        """The gradient error that earlier errors explain. An unstable step amplifies it far more than the loss's."""
        return ERROR_JUMP_FACTOR * VECTOR_NOISE_FACTOR * self.level

    def allowed_gradient_error(self, forward: float | None, *, is_smooth: bool) -> float:
        """Returns the largest gradient difference that rounding explains, given the forward pass's error if known.

        A forward pass that is equal bit for bit flips no ReLU, so the limit is then tighter.
        """
        error = max(self.compute.least, forward or 0)
        flips = 0 if forward == 0 and not self.level else relu_flip_error(error)
        flips = min(flips, _SMOOTH_F32) if is_smooth and self.compute is F32 else flips
        return max(ERROR_JUMP_FACTOR * error, self.inherited_gradient_error, flips)
