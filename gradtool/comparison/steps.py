"""Walks two recorded runs step by step, and finds the first thing that differs by more than noise.

An input's hash, a module's output or the loss can differ in runs that train alike, as with other padding. So those
only say where a difference began, and it counts once the gradient shows it.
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
    def __init__(self, first: Run, second: Run) -> None:
        self._runs, self.noise = (first, second), Noise(first, second)
        self._weights, self._batches = WeightComparison(self.noise), BatchComparison(first, second)
        self._gradients = GradientComparison(first, second, self.noise)
        # A loop that divides its gradients, and not its loss, trains alike with this factor on its loss.
        self._loss_factor = 1.0
        self._negated_loss: Parting | None = None  # of the last step: only the update shows a sign

    @np.errstate(all="ignore")
    def first_parting(self, pairs: Iterable[StepPair]) -> Parting | None:
        remaining = iter(pairs)
        for pair in remaining:
            if parting := self._weights.before(pair):
                return self._negated_loss if self._negated_loss and parting.what is What.UPDATE else parting
            if parting := self._within(pair):
                return self._earlier_update(parting, pair, next(remaining, None)) or parting
            self.noise.end_step(pair.step)
        return self._weights.after_the_last()

    def _earlier_update(self, parting: Parting, pair: StepPair, following: StepPair | None) -> Parting | None:
        """Where optimizers take turns, as in a GAN, one's update comes before the next one's loss."""
        takes_turns = self._runs[0].logging.has_rival_losses
        if not (following and takes_turns and parting.what in (What.LOSS, What.GRADIENT)):
            return None
        agrees = errors_between(pair.gradients) <= self.noise.allowed
        return self._weights.of_update(pair, following, following.tensors.flags_from(pair.tensors, agrees))

    def _within(self, pair: StepPair) -> Parting | None:
        noise = self.noise
        outputs = compare_outputs(pair, noise, self._weights.drift_by_module())
        loss = compare_losses(pair, noise, outputs, self._loss_factor)
        forward = (outputs and outputs.parting) or (loss and loss.parting)
        error = max(outputs.error if outputs else 0, loss.error if loss and not loss.parting else 0)
        gradient = self._gradients.compare(pair, error if outputs else None)
        # An input that changes no output and no loss, such as a rank's own targets, is not the cause.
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
        noise.note(max(error, gradient.error))
        return None

    def _cause(self, batch: Parting | None, forward: Parting | None, gradient: Parting | None) -> Parting:
        """The first of those that differ. Weights that one run alone has explain another forward pass."""
        only_in = self._weights.only_in
        if forward and any(only_in):
            return Parting(forward.step, What.WEIGHTS, (only_in[0] + only_in[1])[0], only_in=only_in)
        # Any two losses have a ratio. It is a factor if the gradients have it too.
        if forward and not (gradient and is_same_factor(forward.factor, gradient.factor)):
            forward = replace(forward, factor=None)
        first = batch or forward or (gradient and replace(gradient, only_in=only_in))
        assert first
        return first

    def _agreeing(self, what: What, pair: StepPair) -> tuple[What, ...]:
        """The weights, and the last thing before `what`, if both runs recorded them and have them equal."""
        has_weights = what is not What.WEIGHTS and not np.isnan(pair.norms).any(axis=0).all()
        has_batch = all(side.batch for side in pair.sides) and not differing_inputs(pair)
        has_loss = all(side.loss is not None for side in pair.sides) and self._loss_factor == 1
        are_equal = {
            What.WEIGHTS: has_weights,
            What.BATCH: has_batch and what in (What.FORWARD, What.LOSS),
            What.LOSS: has_loss and what is What.GRADIENT,
        }
        return tuple(one for one, is_equal in are_equal.items() if is_equal)
