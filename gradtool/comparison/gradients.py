"""Compares the norms of two runs' gradients, tensor by tensor."""

from __future__ import annotations

import math

import numpy as np

from gradtool.comparison.alignment import StepPair
from gradtool.comparison.noise import (
    Noise,
    errors_between,
    flag_differing,
    negligible_gradients,
    typical_norms,
)
from gradtool.comparison.parting import Discrepancy, Parting, What, common_factor
from gradtool.ops.relation.noise import VECTOR_NOISE_FACTOR, relu_flip_error
from gradtool.runs.run import Run
from gradtool.signals import Floats

# The share of a typical norm that is added to every norm, since a gradient that should be 0 is pure noise.
_FLOOR = 0.25


class GradientComparison:
    """Compares two runs' gradient norms after backward and, at audited steps, after the script edits `.grad`."""

    def __init__(self, first: Run, second: Run, noise: Noise) -> None:
        self._noise = noise
        self._may_clip_by_hand = first.settings.get("clip") != second.settings.get("clip")
        # True if, say, a script all-reduces by hand. Then only audited steps can be compared.
        self._raw_gradients_differ = False

    def compare(self, pair: StepPair, forward: float | None) -> Discrepancy:
        """Compares the two runs' gradient norms at one step, allowing for the forward pass's error if known."""
        raw = self._compare_norms(pair, pair.raw_gradients, forward)
        if np.array_equal(pair.raw_gradients, pair.gradients):
            unknown = Discrepancy(None, relu_flip_error(self._noise.compute.least))
            return unknown if self._raw_gradients_differ else raw
        self._raw_gradients_differ |= raw.error > self._noise.allowed
        if self._may_clip_by_hand and not raw.parting:
            return raw
        return self._compare_norms(pair, pair.gradients, forward)

    def _compare_norms(self, pair: StepPair, norms: Floats, forward: float | None) -> Discrepancy:
        tensors, noise = pair.tensors, self._noise
        errors = errors_between(norms, _FLOOR * typical_norms(norms, tensors))
        # It is enough that one run saw no ReLU in the graph, since a compiled run hides its graph.
        allowed = noise.allowed_gradient_error(forward, is_smooth=any(side.is_smooth for side in pair.sides))
        differs = flag_differing(errors, allowed, VECTOR_NOISE_FACTOR * allowed)
        matrix_errors = errors[tensors.is_matrix] if tensors.is_matrix.any() else errors
        error = max(float(matrix_errors.max(initial=0)), _upper_quartile(errors), math.ulp(0) * errors.any())
        # Noise changes a gradient's direction more than its length, so a factor on all tensors has a tighter limit.
        factor = common_factor(norms[:, ~negligible_gradients(norms, tensors, noise.compute)])
        is_scaled = factor and abs(math.log(factor)) > max(noise.inherited_gradient_error, noise.compute.most)
        # A common factor must not hide a tensor that only one run trains.
        if is_scaled and not (differs & (norms.min(axis=0) == 0)).any():
            name, values, count = None, None, len(errors)
        elif differs.any():
            at = np.flatnonzero(differs)[-1]  # nearest to the loss
            name, values, count = tensors.names[at], tuple(norms[:, at].tolist()), int(differs.sum())
            factor = common_factor(norms[:, differs])
        else:
            return Discrepancy(None, error)
        return Discrepancy(Parting(pair.step, What.GRADIENT, name, values, factor, count, len(errors)), error)


def _upper_quartile(errors: Floats) -> float:
    return float(np.sort(errors)[3 * (len(errors) - 1) // 4]) if len(errors) else 0.0
