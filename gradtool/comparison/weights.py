"""Compares two runs' weights: their values at a start or resume, and their updates at every other step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradtool.comparison.alignment import StepPair
from gradtool.comparison.noise import Noise, errors_between, flag_differing, negligible_gradients
from gradtool.comparison.parting import RATE_TOLERANCE, Parting, What, common_factor
from gradtool.ops.relation.noise import ERROR_JUMP_FACTOR, VECTOR_NOISE_FACTOR, relu_flip_error
from gradtool.ops.relation.precisions import F32
from gradtool.runs.fingerprints import WEIGHT_ENTRIES
from gradtool.series import median
from gradtool.signals import Flags, Floats

# Adam takes a full step even where the gradient is pure noise, so a single tensor's update must differ by this much.
_SINGLE_MATRIX_ERROR, _SINGLE_VECTOR_ERROR = 0.1, 0.5
_ROUNDINGS = 3  # a weight's norm is rounded by each run's update, and by the journal


class WeightComparison:
    """Compares two runs' weights and updates step by step. An update is known only from the next step's weights."""

    def __init__(self, noise: Noise) -> None:
        self._noise = noise
        self._last: StepPair | None = None
        # At the previous step: each weight's relative distance, and the largest error of a matrix's norm.
        self._drifts, self._norm_drift = np.zeros(0), 0.0
        self.only_in: tuple[tuple[str, ...], tuple[str, ...]] = (), ()

    def compare(self, pair: StepPair) -> Parting | None:
        """Compares the two runs' weights at the start of a step, and returns how they differ, or None."""
        last = self._last
        if last is None or any(side.start for side in pair.sides):
            parting = self._compare_rates(last) or self._compare_start(pair)
        else:
            parting = self.compare_update(last, pair)
        norm_errors = np.where(np.isnan(pair.updates).any(axis=0), 0, errors_between(pair.weight_norms))
        self._last, self._drifts = pair, _drifts(pair.weight_norms, pair.fingerprints)
        self._norm_drift = float(norm_errors[pair.tensors.is_matrix].max(initial=0))
        self._noise.record(min(float(self._drifts.max(initial=0)), F32.least))
        return parting

    def drift_by_module(self) -> dict[str, float]:
        """Returns, for each module, the largest relative distance between the two runs' weights or biases."""
        if not (self._last and self._last.sides[0].outputs):
            return {}
        drifts = sorted(zip(self._drifts.tolist(), self._last.tensors.names, strict=True))
        return {name.rpartition(".")[0]: drift for drift, name in drifts}

    def compare_last_rates(self) -> Parting | None:
        """Compares the two runs' learning rates at the last step, since that step's update is not recorded."""
        return self._compare_rates(self._last)

    @staticmethod
    def _compare_rates(pair: StepPair | None) -> Parting | None:
        first, second = (side.lr for side in pair.sides) if pair else (None, None)
        if not pair or first is None or second is None or math.isclose(first, second, rel_tol=RATE_TOLERANCE):
            return None
        return Parting(
            pair.step, What.UPDATE, factor=second / first if first else None, rates=(first, second)
        )

    def _compare_start(self, pair: StepPair) -> Parting | None:
        """Compares the two runs' weights at a start or a resume, and returns how they differ, or None."""
        for name, shapes in pair.tensors.reshaped.items():
            return Parting(pair.step, What.WEIGHTS, name, shapes=shapes)
        names, figures = pair.tensors.names, np.stack([pair.weight_norms, pair.fingerprints])
        precision, outlier_scale = (
            self._noise.trained_weight_precision,
            np.where(pair.tensors.is_matrix, 1, np.inf),
        )
        start_a, start_b = (side.start for side in pair.sides)
        if start_a and start_b:
            names, precision = [name for name in start_a if name in start_b], self._noise.weight_precision
            figures = np.array([[side[name] for name in names] for side in (start_a, start_b)]).reshape(
                2, -1, 2
            )
            figures, outlier_scale = figures.transpose(2, 0, 1), np.full(len(names), np.inf)
            self.only_in = (
                tuple(name for name in start_a if name not in start_b),
                tuple(name for name in start_b if name not in start_a),
            )
        drift = self._drifts[self._last.tensors.is_matrix].max(initial=0) if self._last else 0
        allowed = max(ERROR_JUMP_FACTOR * 2.0**-precision.bits, F32.least, ERROR_JUMP_FACTOR * drift)
        errors = _drifts(*figures)
        differs = flag_differing(
            errors, allowed, VECTOR_NOISE_FACTOR * allowed * outlier_scale if self._noise.level else allowed
        )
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

    def compare_update(self, last: StepPair, pair: StepPair, among: Flags | bool = True) -> Parting | None:
        """Compares the two runs' weight updates between two steps, and returns how they differ, or None."""
        noise, tensors, rates = self._noise, pair.tensors, self._compare_rates(last)
        is_counted = ~np.isnan(pair.updates).any(axis=0) & among
        if noise.level:
            is_clear = ~negligible_gradients(last.gradients, last.tensors, noise.compute)
            is_counted &= tensors.reordered_flags(last.tensors, is_clear)
        if not is_counted.any():
            return rates
        names, updates = np.array(tensors.names)[is_counted].tolist(), pair.updates[:, is_counted]
        norms, is_matrix = pair.weight_norms.min(axis=0)[is_counted], tensors.is_matrix[is_counted]
        rounding = 2.0**-noise.trained_weight_precision.bits

        def errors_of(sizes: Floats) -> Floats:
            """Returns the errors beyond what rounding the stored weights explains."""
            low, high = np.sort(sizes, axis=0)
            return errors_between(np.stack([np.minimum(low + rounding * norms, high), high]))

        errors, allowed = errors_of(updates), noise.allowed
        outlier_limit = np.maximum(
            VECTOR_NOISE_FACTOR * allowed, np.where(is_matrix, _SINGLE_MATRIX_ERROR, _SINGLE_VECTOR_ERROR)
        )
        parting = Parting(last.step, What.UPDATE, total=len(names), rates=rates.rates if rates else None)
        if (differs := flag_differing(errors, allowed, outlier_limit if noise.level else allowed)).any():
            factor = common_factor(updates[:, differs])
            parting = replace(
                _with_worst_tensor(parting, names, updates, np.where(differs, errors, 0)), factor=factor
            )
            is_of_all = factor and differs.mean() > 0.75
            return replace(parting, name=None, count=len(names)) if is_of_all else parting
        # Weight decay or a different direction can leave the update's norm equal, but changes the weight's norm.
        turn = allowed + _sign_flip_error(allowed, tensors.sqrt_numel[is_counted] ** 2)
        explained = (
            turn * updates.max(axis=0) / norms + ERROR_JUMP_FACTOR * self._norm_drift + _ROUNDINGS * rounding
        )
        excess = np.nan_to_num(errors_between(pair.weight_norms[:, is_counted]) / explained, posinf=np.inf)
        if (differs := flag_differing(excess, 1, np.inf if noise.level else VECTOR_NOISE_FACTOR)).any():
            parting = _with_worst_tensor(
                parting, names, pair.weight_norms[:, is_counted], np.where(differs, excess, 0)
            )
            return replace(parting, shows_weight_norms=True)
        noise.record(float(errors[is_matrix].max(initial=0)))
        # Only the first parameter group's learning rate is recorded, and the groups' order may differ.
        # So differing rates count only if the updates do not contradict their ratio.
        is_refuted = rates and median(errors_of(updates * np.array(rates.rates)[::-1, None])) > allowed
        return None if is_refuted else rates


def _with_worst_tensor(parting: Parting, names: Sequence[str], sizes: Floats, errors: Floats) -> Parting:
    """Adds to a difference the tensor with the largest error, and the number of tensors whose error is not 0."""
    at = int(errors.argmax())
    values = sizes[0, at].item(), sizes[1, at].item()
    return replace(parting, name=names[at], values=values, count=int(np.count_nonzero(errors)))


def _sign_flip_error(share: float, numel: Floats) -> Floats:
    """Estimates how far flipped signs in Adam's update move a weight's norm, relative to the update's norm."""
    entries = np.minimum(numel, WEIGHT_ENTRIES)
    chance = np.minimum(4 * share * entries, 1)  # of a sign flip in a quarter of the tensors
    return np.asarray(chance * 2 * relu_flip_error(share) / np.sqrt(entries))


def _drifts(norms: Floats, fingerprints: Floats) -> Floats:
    """Estimates the distance between the two runs' weights, relative to their norm."""
    gaps = np.maximum(abs(norms[0] - norms[1]), abs(fingerprints[0] - fingerprints[1]))
    is_one_nonfinite = np.isinf(norms[0]) != np.isinf(norms[1])
    return np.asarray(np.where(is_one_nonfinite, np.inf, np.nan_to_num(gaps / norms.max(axis=0))))
