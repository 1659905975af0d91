"""Compares two runs' forward passes: each module's output, and the loss."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from gradtool.comparison.alignment import StepPair
from gradtool.comparison.noise import Noise, errors_between
from gradtool.comparison.parting import Discrepancy, Parting, What
from gradtool.ops.relation.noise import ERROR_JUMP_FACTOR
from gradtool.series import joint_norm

_LAST_MODULES = 7  # the loss inherits the error of this many final modules


def compare_outputs(pair: StepPair, noise: Noise, drifts: Mapping[str, float]) -> Discrepancy | None:
    """Finds the first module whose output RMS differs between the runs beyond rounding. None if too few are comparable.

    A module's output must have as many entries in both runs. `drifts` gives, for each module, the relative
    distance between the two runs' weights.
    """
    first, second = (side.outputs for side in pair.sides)
    names = [name for name, output in first.items() if name in second and output.numel == second[name].numel]
    sizes = np.array([[side[name].size for name in names] for side in (first, second)])
    errors, level = errors_between(sizes).tolist(), noise.level
    for name, error in zip(names, errors, strict=True):
        if error > max(ERROR_JUMP_FACTOR * max(level, drifts.get(name, 0)), 2 * noise.compute.least):
            values, module_type = (first[name].size, second[name].size), first[name].module_type
            return Discrepancy(Parting(pair.step, What.FORWARD, name, values, module_type=module_type), level)
        level = max(level, error)
    return Discrepancy(None, max(errors[-_LAST_MODULES:])) if len(errors) > 2 else None


def compare_losses(
    pair: StepPair, noise: Noise, outputs: Discrepancy | None, factor: float
) -> Discrepancy | None:
    """Compares the two runs' losses at one step, allowing for a known constant factor. None if a run has no loss."""
    first, second = (side.loss for side in pair.sides)
    if first is None or second is None:
        return None
    if not (math.isfinite(first) or math.isfinite(second)):
        return Discrepancy(None, 0.0)
    # How far the loss moves for a relative change of the weights. It is the scale when the loss itself is near 0.
    sensitivity = joint_norm(
        np.nan_to_num(pair.gradients[0] * pair.weight_norms[0] / pair.tensors.sqrt_numel, posinf=0)
    )
    error = min(
        abs(first - candidate) / (max(min(abs(first), abs(candidate)), sensitivity) or 1e-300)
        for candidate in (second, second / factor)
    )
    error = math.log1p(error) if math.isfinite(error) else math.inf
    if error <= max(noise.allowed, ERROR_JUMP_FACTOR * (outputs.error if outputs else noise.compute.least)):
        return Discrepancy(None, error)
    ratio = second / first if first and math.isfinite(first + second) else None
    return Discrepancy(Parting(pair.step, What.LOSS, values=(first, second), factor=ratio), error)
