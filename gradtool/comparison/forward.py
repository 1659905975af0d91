"""Compares two runs' forward passes: each module's output, and the loss."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from gradtool.comparison.alignment import StepPair
from gradtool.comparison.noise import Noise, errors_between
from gradtool.comparison.parting import Outcome, Parting, What
from gradtool.ops.relation.noise import JUMP
from gradtool.series import joint_norm

_LAST_MODULES = 7  # whose errors the loss inherits


def compare_outputs(pair: StepPair, noise: Noise, drifts: Mapping[str, float]) -> Outcome | None:
    """Of the modules that gave as many entries in both runs. None if too few did to show the noise.

    `drifts` says for each module how far its own weights are apart.
    """
    own, others = (side.outputs for side in pair.sides)
    names = [name for name, one in own.items() if name in others and one.numel == others[name].numel]
    sizes = np.array([[side[name].size for name in names] for side in (own, others)])
    errors, level = errors_between(sizes).tolist(), noise.level
    for name, error in zip(names, errors, strict=True):
        if error > max(JUMP * max(level, drifts.get(name, 0)), 2 * noise.compute.least):
            values, module_type = (own[name].size, others[name].size), own[name].module_type
            return Outcome(Parting(pair.step, What.FORWARD, name, values, module_type=module_type), level)
        level = max(level, error)
    return Outcome(None, max(errors[-_LAST_MODULES:])) if len(errors) > 2 else None


def compare_losses(pair: StepPair, noise: Noise, outputs: Outcome | None, factor: float) -> Outcome | None:
    """None unless both runs have one. `factor` is the ratio that the second's is known to have to the first's."""
    first, second = (side.loss for side in pair.sides)
    if first is None or second is None:
        return None
    if not (math.isfinite(first) or math.isfinite(second)):
        return Outcome(None, 0.0)
    # Rounding the weights moves the loss by a share of this, even if its terms cancel to 0.
    reach = joint_norm(np.nan_to_num(pair.gradients[0] * pair.norms[0] / pair.tensors.roots, posinf=0))
    error = min(
        abs(first - one) / (max(min(abs(first), abs(one)), reach) or 1e-300)
        for one in (second, second / factor)
    )
    error = math.log1p(error) if math.isfinite(error) else math.inf
    if error <= max(noise.allowed, JUMP * (outputs.error if outputs else noise.compute.least)):
        return Outcome(None, error)
    ratio = second / first if first and math.isfinite(first + second) else None
    return Outcome(Parting(pair.step, What.LOSS, values=(first, second), factor=ratio), error)
