"""Walks two recorded runs step by step, and finds the first quantity that differs by more than rounding.

A batch, a module's output or the loss can differ between runs that train identically, as with different padding.
So such a difference counts only if the gradient differs too, and it then names the cause.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from gradtool.comparison.alignment import StepPair
from gradtool.comparison.batches import BatchComparison, differing_inputs
from gradtool.comparison.forward import compare_losses, compare_outputs
from gradtool.comparison.gradients import GradientComparison
from gradtool.comparison.noise import Noise, errors_between
from gradtool.comparison.parting import Parting, What, cause_of_factor, is_same_factor
from gradtool.comparison.weights import WeightComparison
from gradtool.ops.relation.precisions import F32
from gradtool.runs.run import Run


class StepComparison:
    """Compares the weights, batch, forward pass, loss and gradient of each step in turn."""

    def __init__(self, first: Run, second: Run) -> None:
        self._runs, self.noise = (first, second), Noise(first, second)
        self._weights, self._batches = WeightComparison(self.noise), BatchComparison(first, second)
        self._gradients = GradientComparison(first, second, self.noise)
        # A loop that divides its gradients instead of its loss trains the same, but its loss has this factor.
        self._loss_factor = 1.0
        self._negated_loss: Parting | None = None  # kept for a step, since only the update shows a wrong sign

    @np.errstate(all="ignore")
    def first_parting(self, pairs: Iterable[StepPair]) -> Parting | None:
        remaining = iter(pairs)
        for pair in remaining:
            if parting := self._weights.compare(pair):
                return self._negated_loss if self._negated_loss and parting.what is What.UPDATE else parting
            if parting := self._compare_step(pair):
                return self._earlier_update(parting, pair, next(remaining, None)) or parting
            self.noise.end_step(pair.step)
        return self._weights.compare_last_rates()

    def _earlier_update(self, parting: Parting, pair: StepPair, following: StepPair | None) -> Parting | None:
        """Looks for a weight update that differed earlier in the step, as when a GAN's other optimizer ran first."""
        takes_turns = self._runs[0].logging.has_rival_losses
        if not (following and takes_turns and parting.what in (What.LOSS, What.GRADIENT)):
            return None
        agrees = errors_between(pair.gradients) <= self.noise.allowed
        return self._weights.compare_update(
            pair, following, following.tensors.reordered_flags(pair.tensors, agrees)
        )

    def _compare_step(self, pair: StepPair) -> Parting | None:
        """Compares the two runs' batch, forward pass, loss and gradient at one step. Returns how they differ."""
        noise = self.noise
        outputs = compare_outputs(pair, noise, self._weights.drift_by_module())
        loss = compare_losses(pair, noise, outputs, self._loss_factor)
        forward = (outputs and outputs.parting) or (loss and loss.parting)
        error = max(outputs.error if outputs else 0, loss.error if loss and not loss.parting else 0)
        gradient = self._gradients.compare(pair, error if outputs else None)
        # An input that changes neither an output nor the loss is not the cause.
        batch = None if loss and loss.error <= F32.least and not forward else self._batches.difference(pair)
        factor = forward.factor if forward else None
        is_rescaled = cause_of_factor(factor, *(run.settings for run in self._runs))
        if (
            gradient.parting
            or (forward and not is_rescaled and gradient.error > max(noise.compute.least, noise.level))
            or (batch and batch.has_other_samples and gradient.error > F32.least)
        ):
            parting = self._cause(batch and batch.parting, forward, gradient.parting)
            return replace(parting, agreeing=self._agreeing(parting.what, pair))
        self._batches.accept(pair)
        self._loss_factor = factor if factor and is_rescaled else self._loss_factor
        self._negated_loss = replace(forward, factor=None) if forward and (factor or 0) < 0 else None
        noise.record(max(error, gradient.error))
        return None

    def _cause(self, batch: Parting | None, forward: Parting | None, gradient: Parting | None) -> Parting:
        """Picks the earliest difference of the step. Weights that only one run has explain a differing forward pass."""
        only_in = self._weights.only_in
        if forward and any(only_in):
            return Parting(forward.step, What.WEIGHTS, (only_in[0] + only_in[1])[0], only_in=only_in)
        # The losses' ratio is reported as a factor only if the gradients have the same ratio.
        if forward and not (gradient and is_same_factor(forward.factor, gradient.factor)):
            forward = replace(forward, factor=None)
        first = batch or forward or (gradient and replace(gradient, only_in=only_in))
        assert first
        return first

    def _agreeing(self, what: What, pair: StepPair) -> tuple[What, ...]:
        """Lists what is known to agree between the runs before the differing quantity: weights, and batch or loss."""
        has_weights = what is not What.WEIGHTS and not np.isnan(pair.weight_norms).any(axis=0).all()
        has_batch = all(side.batch for side in pair.sides) and not differing_inputs(pair)
        has_loss = all(side.loss is not None for side in pair.sides) and self._loss_factor == 1
        are_equal = {
            What.WEIGHTS: has_weights,
            What.BATCH: has_batch and what in (What.FORWARD, What.LOSS),
            What.LOSS: has_loss and what is What.GRADIENT,
        }
        return tuple(quantity for quantity, is_equal in are_equal.items() if is_equal)
