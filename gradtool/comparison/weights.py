"""Compares two runs' weights at each step: those that an attempt starts from, or the update that led to them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradtool.comparison.alignment import StepPair
from gradtool.comparison.noise import Noise, beyond, errors_between, gradients_in_noise
from gradtool.comparison.parting import SAME_RATE, Parting, What, common_factor
from gradtool.ops.relation.noise import JUMP, UNSTEADY, relu_flip_error
from gradtool.ops.relation.precisions import F32
from gradtool.runs.fingerprints import WEIGHT_ENTRIES
from gradtool.series import median
from gradtool.signals import Flags, Floats

# Adam makes a whole step of an entry whose gradient is only noise, so one tensor alone must differ by this much.
_ONE_MATRIX, _ONE_VECTOR = 0.1, 0.5
_ROUNDINGS = 3  # of a weight's norm: in each run's update, and in the journal


class WeightComparison:
    def __init__(self, noise: Noise) -> None:
        self._noise = noise
        self._last: StepPair | None = None
        # At the last step: how far each weight was apart, and the most that a matrix's norm was.
        self._drifts, self._norm_drift = np.zeros(0), 0.0
        self.only_in: tuple[tuple[str, ...], tuple[str, ...]] = (), ()

    def before(self, pair: StepPair) -> Parting | None:
        last = self._last
        if last is None or any(side.start for side in pair.sides):
            parting = self._rates_of(last) or self._at_a_start(pair)
        else:
            parting = self.of_update(last, pair)
        norm_errors = np.where(np.isnan(pair.updates).any(axis=0), 0, errors_between(pair.norms))
        self._last, self._drifts = pair, _drifts(pair.norms, pair.fingerprints)
        self._norm_drift = float(norm_errors[pair.tensors.is_matrix].max(initial=0))
        self._noise.note(min(float(self._drifts.max(initial=0)), F32.least))
        return parting

    def drift_by_module(self) -> dict[str, float]:
        """The largest of each module's own weights. Adam moves a bias whose gradient is noise as far as any."""
        if not (self._last and self._last.sides[0].outputs):
            return {}
        drifts = sorted(zip(self._drifts.tolist(), self._last.tensors.names, strict=True))
        return {name.rpartition(".")[0]: drift for drift, name in drifts}

    def after_the_last(self) -> Parting | None:
        """The last update is not recorded, but its rate is."""
        return self._rates_of(self._last)

    @staticmethod
    def _rates_of(pair: StepPair | None) -> Parting | None:
        first, second = (side.lr for side in pair.sides) if pair else (None, None)
        if not pair or first is None or second is None or math.isclose(first, second, rel_tol=SAME_RATE):
            return None
        return Parting(
            pair.step, What.UPDATE, factor=second / first if first else None, rates=(first, second)
        )

    def _at_a_start(self, pair: StepPair) -> Parting | None:
        for name, shapes in pair.tensors.reshaped.items():
            return Parting(pair.step, What.WEIGHTS, name, shapes=shapes)
        names, figures = pair.tensors.names, np.stack([pair.norms, pair.fingerprints])
        precision, singly = self._noise.of_trained_weights, np.where(pair.tensors.is_matrix, 1, np.inf)
        own, others = (side.start for side in pair.sides)
        if own and others:
            names, precision = [name for name in own if name in others], self._noise.of_all_weights
            figures = np.array([[side[name] for name in names] for side in (own, others)]).reshape(2, -1, 2)
            figures, singly = figures.transpose(2, 0, 1), np.full(len(names), np.inf)
            self.only_in = (
                tuple(one for one in own if one not in others),
                tuple(one for one in others if one not in own),
            )
        drift = self._drifts[self._last.tensors.is_matrix].max(initial=0) if self._last else 0
        allowed = max(JUMP * 2.0**-precision.bits, F32.least, JUMP * drift)
        errors = _drifts(*figures)
        differs = beyond(errors, allowed, UNSTEADY * allowed * singly if self._noise.level else allowed)
        if not differs.any():
            return None
        at = int(differs.argmax())
        return Parting(
            pair.step,
            What.WEIGHTS,
            names[at],
            (figures[0, 0, at].item(), figures[0, 1, at].item()),
            count=int(differs.sum()),
            total=len(names),
            distance=float(median(errors[differs])),
        )

    def of_update(self, last: StepPair, pair: StepPair, among: Flags | bool = True) -> Parting | None:
        """The update of `last`, which led to `pair`."""
        noise, tensors, rates = self._noise, pair.tensors, self._rates_of(last)
        is_counted = ~np.isnan(pair.updates).any(axis=0) & among
        if noise.level:
            is_clear = ~gradients_in_noise(last.gradients, last.tensors, noise.compute)
            is_counted &= tensors.flags_from(last.tensors, is_clear)
        if not is_counted.any():
            return rates
        names, updates = np.array(tensors.names)[is_counted].tolist(), pair.updates[:, is_counted]
        norms, is_matrix = pair.norms.min(axis=0)[is_counted], tensors.is_matrix[is_counted]
        rounding = 2.0**-noise.of_trained_weights.bits

        def errors_of(sizes: Floats) -> Floats:
            """Beyond what storing the weights explains."""
            low, high = np.sort(sizes, axis=0)
            return errors_between(np.stack([np.minimum(low + rounding * norms, high), high]))

        errors, allowed = errors_of(updates), noise.allowed
        singly = np.maximum(UNSTEADY * allowed, np.where(is_matrix, _ONE_MATRIX, _ONE_VECTOR))
        parting = Parting(last.step, What.UPDATE, total=len(names), rates=rates.rates if rates else None)
        if (differs := beyond(errors, allowed, singly if noise.level else allowed)).any():
            factor = common_factor(updates[:, differs])
            parting = replace(
                _naming_the_worst(parting, names, updates, np.where(differs, errors, 0)), factor=factor
            )
            is_of_all = factor and differs.mean() > 0.75
            return replace(parting, name=None, count=len(names)) if is_of_all else parting
        # A weight decay or a change of direction leaves the update's norm, but not the weight's.
        turn = allowed + _sign_flips(allowed, tensors.roots[is_counted] ** 2)
        explained = turn * updates.max(axis=0) / norms + JUMP * self._norm_drift + _ROUNDINGS * rounding
        excess = np.nan_to_num(errors_between(pair.norms[:, is_counted]) / explained, posinf=np.inf)
        if (differs := beyond(excess, 1, np.inf if noise.level else UNSTEADY)).any():
            parting = _naming_the_worst(
                parting, names, pair.norms[:, is_counted], np.where(differs, excess, 0)
            )
            return replace(parting, is_of_weight_norms=True)
        noise.note(float(errors[is_matrix].max(initial=0)))
        # The rate is the first group's, and another script may list its groups in another order.
        is_refuted = rates and median(errors_of(updates * np.array(rates.rates)[::-1, None])) > allowed
        return None if is_refuted else rates


def _naming_the_worst(parting: Parting, names: Sequence[str], sizes: Floats, errors: Floats) -> Parting:
    """`errors` are 0 for the tensors that do not differ."""
    at = int(errors.argmax())
    values = sizes[0, at].item(), sizes[1, at].item()
    return replace(parting, name=names[at], values=values, count=int(np.count_nonzero(errors)))


def _sign_flips(share: float, numel: Floats) -> Floats:
    """Noise flips the sign of this share of Adam's steps. How far that moves a weight's norm, beside the update's."""
    entries = np.minimum(numel, WEIGHT_ENTRIES)
    chance = np.minimum(4 * share * entries, 1)  # that it is so in a quarter of the tensors
    return np.asarray(chance * 2 * relu_flip_error(share) / np.sqrt(entries))


def _drifts(norms: Floats, fingerprints: Floats) -> Floats:
    """An estimate of the distance between the two runs' weights, beside their norm."""
    gaps = np.maximum(abs(norms[0] - norms[1]), abs(fingerprints[0] - fingerprints[1]))
    is_one_spoiled = np.isinf(norms[0]) != np.isinf(norms[1])
    return np.asarray(np.where(is_one_spoiled, np.inf, np.nan_to_num(gaps / norms.max(axis=0))))
