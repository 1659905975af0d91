"""Walks two recorded runs step by step, and finds the first thing that differs by more than noise.

An input's hash, a module's output or the loss can differ in runs that train alike, as with other padding. So those
only say where a difference began, and it counts once the gradient shows it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from gradtool.comparison.alignment import StepPair
from gradtool.comparison.noise import Noise, beyond, errors_between, gradients_in_noise, usual_norms
from gradtool.comparison.parting import Parting, What, cause_of_factor, common_factor, is_same_factor
from gradtool.comparison.weights import WeightComparison
from gradtool.ops.relation.noise import JUMP, UNSTEADY, tipping_of
from gradtool.ops.relation.precisions import F32
from gradtool.runs.run import Run
from gradtool.series import joint_norm
from gradtool.signals import Floats

_SHELTER = 0.25  # of a usual gradient's size, since one whose true value is 0 is all noise
_LAST_MODULES = 7


class _Check(NamedTuple):
    parting: Parting | None
    error: float


class StepComparison:
    def __init__(self, first: Run, second: Run) -> None:
        self._settings = first.settings, second.settings
        self.noise = Noise(first, second)
        self._weights = WeightComparison(self.noise)
        self._varying_inputs: set[str] = set()  # that have differed at a step at which the runs agreed
        self._needs_edits = False  # the gradients agree only once a script has changed them by hand
        self._has_turns = first.logging.has_rival_losses
        # Only a cast to bfloat16 leaves a batch's hash as it is.
        dtypes = {str(settings.get("compute_dtype")) for settings in self._settings}
        self._may_cast_batch = len(dtypes) > 1 and "float16" in dtypes
        self._flipped_loss: Parting | None = None  # of the last step: no gradient's norm shows its sign
        self.drifted_at: int | None = None  # the step from which rounding hides all but gross differences

    @np.errstate(all="ignore")
    def first_parting(self, pairs: Iterable[StepPair]) -> Parting | None:
        remaining = iter(pairs)
        for pair in remaining:
            if parting := self._weights.before(pair):
                return self._flipped_loss if self._flipped_loss and parting.what is What.UPDATE else parting
            if parting := self._within(pair):
                earlier = self._earlier_turn(parting, pair, next(remaining, None))
                return earlier or replace(parting, agreeing=_compared_before(parting.what, pair))
            if self.drifted_at is None and self.noise.has_drifted:
                self.drifted_at = pair.step
        return self._weights.after_the_last()

    def _earlier_turn(self, parting: Parting, pair: StepPair, following: StepPair | None) -> Parting | None:
        """Where optimizers take turns, as in a GAN, one's update comes before the next one's loss."""
        if not (following and self._has_turns and parting.what in (What.LOSS, What.GRADIENT)):
            return None
        agrees = errors_between(pair.gradients) <= self.noise.allowed
        return self._weights.of_update(pair, following, following.tensors.flags_from(pair.tensors, agrees))

    def _within(self, pair: StepPair) -> Parting | None:
        noise, inputs = self.noise, _differing_inputs(pair)
        forward = self._forward(pair)
        loss = self._loss(pair, forward)
        errors = [forward.error if forward else 0, 0 if loss.parting else loss.error]
        gradient = self._gradient(pair, max(errors) if forward else None)
        name = next((name for name in inputs if name not in self._varying_inputs), None)
        earliest = (forward and forward.parting) or loss.parting
        # An input that changes no output and no loss, such as a rank's own targets, is not the cause.
        has_no_effect = not earliest and loss.error <= F32.least and all(side.loss for side in pair.sides)
        batch = (
            None if name is None or has_no_effect else Parting(pair.step, What.BATCH, name, _samples_of(pair))
        )
        is_other_batch = batch and _are_other_samples(pair, batch) and not self._may_cast_batch
        # A loop that divides its gradients, and not its loss, trains alike.
        is_rescaled = earliest and cause_of_factor(earliest.factor, *self._settings)
        if (
            gradient.parting
            or (earliest and not is_rescaled and gradient.error > max(noise.compute.least, noise.level))
            or (is_other_batch and gradient.error > F32.least)
        ):
            return self._first_of(batch, earliest, gradient.parting)
        self._varying_inputs.update(inputs)
        self._flipped_loss = (
            replace(loss.parting, factor=None) if loss.parting and (loss.parting.factor or 0) < 0 else None
        )
        noise.note(max(*errors, gradient.error))
        noise.steps += 1
        return None

    def _first_of(
        self, batch: Parting | None, earliest: Parting | None, gradient: Parting | None
    ) -> Parting | None:
        only_in = self._weights.only_in
        if earliest and any(only_in):
            return Parting(earliest.step, What.WEIGHTS, (only_in[0] + only_in[1])[0], only_in=only_in)
        # Any two losses have a ratio. It is a factor if the gradients have it too.
        if earliest and not (gradient and is_same_factor(earliest.factor, gradient.factor)):
            earliest = replace(earliest, factor=None)
        return batch or earliest or (gradient and replace(gradient, only_in=only_in))

    def _forward(self, pair: StepPair) -> _Check | None:
        """A module is compared if it gave as many entries in both runs. None if too few did to show the noise."""
        own, others = (side.outputs for side in pair.sides)
        names = [name for name, one in own.items() if name in others and one.numel == others[name].numel]
        sizes = np.array([[side[name].size for name in names] for side in (own, others)])
        errors, level = errors_between(sizes).tolist(), self.noise.level
        drifts = self._weights.drift_by_module() if names else {}
        for at, name in enumerate(names):
            if errors[at] > max(JUMP * max(level, drifts.get(name, 0)), 2 * self.noise.compute.least):
                values, module_type = (sizes[0, at].item(), sizes[1, at].item()), own[name].module_type
                return _Check(Parting(pair.step, What.FORWARD, name, values, module_type=module_type), level)
            level = max(level, errors[at])
        return _Check(None, max(errors[-_LAST_MODULES:])) if len(errors) > 2 else None

    def _loss(self, pair: StepPair, forward: _Check | None) -> _Check:
        first, second = (side.loss for side in pair.sides)
        if first is None or second is None or not (math.isfinite(first) or math.isfinite(second)):
            return _Check(None, 0.0)
        # Rounding the weights moves the loss by a share of this, even if its terms cancel to 0.
        reach = joint_norm(np.nan_to_num(pair.gradients[0] * pair.norms[0] / pair.tensors.roots, posinf=0))
        error = abs(first - second) / (max(min(abs(first), abs(second)), reach) or 1e-300)
        error = math.log1p(error) if math.isfinite(error) else math.inf
        if error <= max(self.noise.allowed, JUMP * (forward.error if forward else self.noise.compute.least)):
            return _Check(None, error)
        factor = second / first if first and math.isfinite(first + second) else None
        return _Check(Parting(pair.step, What.LOSS, values=(first, second), factor=factor), error)

    def _gradient(self, pair: StepPair, forward: float | None) -> _Check:
        """What a script does to its gradients by hand is recorded only at audited steps."""
        as_read = self._gradient_norms(pair, pair.first_read, forward)
        if np.array_equal(pair.first_read, pair.gradients):
            return _Check(None, tipping_of(self.noise.compute.least)) if self._needs_edits else as_read
        self._needs_edits |= as_read.error > self.noise.allowed
        is_clipped_by_hand = self._settings[0].get("clip") != self._settings[1].get("clip")
        if is_clipped_by_hand and not as_read.parting:
            return as_read
        return self._gradient_norms(pair, pair.gradients, forward)

    def _gradient_norms(self, pair: StepPair, norms: Floats, forward: float | None) -> _Check:
        tensors, noise = pair.tensors, self.noise
        errors = errors_between(norms, _SHELTER * usual_norms(norms, tensors))
        allowed, is_clear = noise.of_gradient(forward), ~gradients_in_noise(norms, tensors, noise.compute)
        differs = beyond(errors, allowed, UNSTEADY * allowed)
        # Noise turns a gradient more than it stretches it, so a factor that all tensors share stands out sooner.
        factor = common_factor(norms[:, is_clear])
        is_scaled = bool(factor and abs(math.log(factor)) > max(noise.growth, noise.compute.most))
        steady = errors[tensors.is_matrix] if tensors.is_matrix.any() else errors
        error = max(float(steady.max(initial=0)), _upper_quartile(errors), math.ulp(0) * errors.any())
        if not (is_scaled or differs.any()):
            return _Check(None, error)
        at = len(errors) - 1 - int(differs[::-1].argmax())  # nearest to the loss
        parting = Parting(pair.step, What.GRADIENT, count=len(errors), total=len(errors), factor=factor)
        # A tensor that one run alone trains is too small to count for the factor, but must not pass under it.
        if not is_scaled or (differs & (norms.min(axis=0) == 0)).any():
            values, factor = (
                (norms[0, at].item(), norms[1, at].item()),
                common_factor(norms[:, differs]),
            )
            parting = replace(
                parting, name=tensors.names[at], values=values, factor=factor, count=int(differs.sum())
            )
        return _Check(parting, error)


def _compared_before(what: What, pair: StepPair) -> tuple[What, ...]:
    """What both runs recorded of the step before that, for a report to say that it agrees."""
    known = {
        What.WEIGHTS: not np.isnan(pair.norms).any(axis=0).all(),
        What.BATCH: what is not What.GRADIENT
        and all(side.batch for side in pair.sides)
        and not _differing_inputs(pair),
        What.LOSS: what is What.GRADIENT and all(side.loss is not None for side in pair.sides),
    }
    return tuple(one for one in takewhile(what.__ne__, What) if known.get(one))


def _upper_quartile(errors: Floats) -> float:
    return float(np.sort(errors)[3 * (len(errors) - 1) // 4]) if len(errors) else 0.0


def _differing_inputs(pair: StepPair) -> list[str]:
    """The first run's. An input that only one run passes, such as a mask, is a difference of the forward pass."""
    first, second = (side.batch for side in pair.sides)
    # With as many entries in other rows, the first dimension is time, and does not count the samples.
    if not (first and second) or (first.entries == second.entries and first.samples != second.samples):
        return []
    own, others = (
        [name for name, hashes in one.hashes.items() if all(map(hashes.isdisjoint, other.hashes.values()))]
        for one, other in ((first, second), (second, first))
    )
    is_padded_otherwise = first.entries != second.entries and next(iter(first.hashes)) not in own
    return own if others and not is_padded_otherwise else []


def _samples_of(pair: StepPair) -> tuple[float, float]:
    first, second = (side.batch.samples if side.batch else 0 for side in pair.sides)
    return first, second


def _are_other_samples(pair: StepPair, parting: Parting) -> bool:
    """Whether the first input differs though it has the same size, which no padding or split explains."""
    first, second = (side.batch for side in pair.sides)
    return bool(first and second and first[:2] == second[:2] and parting.name == next(iter(first.hashes)))
