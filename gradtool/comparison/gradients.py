"""Compares the norms of two runs' gradients, tensor by tensor."""

from __future__ import annotations

import math

import numpy as np

from gradtool.comparison.alignment import StepPair
from gradtool.comparison.noise import Noise, beyond, errors_between, gradients_in_noise, usual_norms
from gradtool.comparison.parting import Outcome, Parting, What, common_factor
from gradtool.ops.relation.noise import UNSTEADY, relu_flip_error
from gradtool.runs.run import Run
from gradtool.signals import Floats

_FLOOR = 0.25  # of a usual gradient's size, since one whose true value is 0 is all noise


class GradientComparison:
    """Gradients are measured when they are first read. What a script then does to `.grad` is known at audited steps."""

    def __init__(self, first: Run, second: Run, noise: Noise) -> None:
        self._noise = noise
        self._may_clip_by_hand = first.settings.get("clip") != second.settings.get("clip")
        # As when a script sums them over ranks itself. A step that is not audited then shows nothing.
        self._differ_when_first_read = False

    def compare(self, pair: StepPair, forward: float | None) -> Outcome:
        """`forward` is the error of the forward pass, if it is known."""
        as_read = self._of_norms(pair, pair.first_read, forward)
        if np.array_equal(pair.first_read, pair.gradients):
            unknown = Outcome(None, relu_flip_error(self._noise.compute.least))
            return unknown if self._differ_when_first_read else as_read
        self._differ_when_first_read |= as_read.error > self._noise.allowed
        if self._may_clip_by_hand and not as_read.parting:
            return as_read
        return self._of_norms(pair, pair.gradients, forward)

    def _of_norms(self, pair: StepPair, norms: Floats, forward: float | None) -> Outcome:
        tensors, noise = pair.tensors, self._noise
        errors = errors_between(norms, _FLOOR * usual_norms(norms, tensors))
        # The other run may hide its graph, as a compiled one does.
        allowed = noise.of_gradient(forward, is_smooth=any(side.is_smooth for side in pair.sides))
        differs = beyond(errors, allowed, UNSTEADY * allowed)
        steady = errors[tensors.is_matrix] if tensors.is_matrix.any() else errors
        error = max(float(steady.max(initial=0)), _upper_quartile(errors), math.ulp(0) * errors.any())
        # Noise turns a gradient more than it stretches it, so a factor that all tensors share stands out sooner.
        factor = common_factor(norms[:, ~gradients_in_noise(norms, tensors, noise.compute)])
        is_scaled = factor and abs(math.log(factor)) > max(noise.of_a_later_gradient, noise.compute.most)
        # A tensor that one run alone trains is too small to count for the factor, but must not pass under it.
        if is_scaled and not (differs & (norms.min(axis=0) == 0)).any():
            name, values, count = None, None, len(errors)
        elif differs.any():
            at = np.flatnonzero(differs)[-1]  # nearest to the loss
            name, values, count = tensors.names[at], tuple(norms[:, at].tolist()), int(differs.sum())
            factor = common_factor(norms[:, differs])
        else:
            return Outcome(None, error)
        return Outcome(Parting(pair.step, What.GRADIENT, name, values, factor, count, len(errors)), error)


def _upper_quartile(errors: Floats) -> float:
    return float(np.sort(errors)[3 * (len(errors) - 1) // 4]) if len(errors) else 0.0
