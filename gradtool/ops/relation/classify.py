"""Finds the simplest explanation of a difference: rounding in the finest precision, with a factor only if needed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median, median_low
from typing import Literal, NamedTuple

from gradtool.layers.parts import layer_of
from gradtool.ops.relation.noise import ERROR_JUMP_FACTOR, Noise, nearest_to_loss, peak_error, reliable
from gradtool.ops.relation.precisions import BF16, F32, Precision
from gradtool.ops.relation.tensor_diffs import TensorDiff

Doubt = Literal["near_limit", "noisy", "hidden_precision", "tipping", "few_tensors", "underflow"]
_MARGIN = 1.5  # a verdict is conclusive if it holds with this many times more or less noise allowed
_MIN_RELIABLE = 3
_NEARBY = 8  # tensors; a finer precision is used if it fails at most this much earlier
_MAX_NOISE = 0.04  # above this much noise, a gradient that is 10% too large would not be noticed
_MAX_STORAGE_LOSS = 0.1  # even fp8 loses less than this, unless the values underflow


@dataclass(frozen=True)
class Relation:
    """The verdict on how two dumps, A and B, differ."""

    kind: Literal["identical", "rounding", "scaled", "different"]
    factor: float | None = None  # B is about this times A; for "different", in the layers before `parts_at`
    precision: str | None = None  # the precision whose rounding was allowed for
    parts_at: str | None = None  # the first layer that differs, going back from the loss
    from_loss: bool = False  # even the layers next to the loss differ
    is_local: bool = False  # only the layer `parts_at` differs
    size: float | None = None  # the relative error, without the factor: at `parts_at`, or of a typical matrix
    doubt: Doubt | None = None  # why the verdict is not conclusive


class _Fit(NamedTuple):
    """How well one hypothesis, a level of noise and a common factor, explains the differences."""

    noise: Noise
    factor: float
    explained: int  # how many tensors it explains, counted from the loss
    excess: float  # the largest `Noise.excesses` among those


def relate(diffs: Sequence[TensorDiff], precisions: Iterable[Precision], *, may_hide: bool) -> Relation:
    """The verdict from the finest precision that explains the diffs. With `may_hide`, a coarser one may be in use."""
    has_relus = _has_relus(diffs)
    tried = []
    for precision in precisions:
        tried.append(_best_fit(diffs, precision, has_relus))
        if tried[-1].explained == len(diffs):
            return _agreement(diffs, tried[-1])
    coarsest = tried[-1]
    # A finer precision locates the first differing layer better, if it explains nearly as many tensors.
    finer = (_disagreement(diffs, fit) for fit in tried[:-1] if fit.explained >= coarsest.explained - _NEARBY)
    located = next((relation for relation in finer if not relation.from_loss), None)
    precision = coarsest.noise.precision
    relation = replace(located or _disagreement(diffs, coarsest), precision=precision.name)

    def is_explained_by(precision: Precision, has_relus: bool, limit: float = 1.0) -> bool:
        return _best_fit(diffs, precision, has_relus, limit).explained == len(diffs)

    if is_explained_by(precision, has_relus, _MARGIN):
        return replace(relation, doubt="near_limit")
    if may_hide and relation.from_loss and precision is not BF16 and is_explained_by(BF16, has_relus):
        return replace(relation, doubt="hidden_precision")
    if not has_relus and is_explained_by(precision, True):
        return replace(relation, doubt="tipping")
    return relation


def _has_relus(diffs: Sequence[TensorDiff]) -> bool:
    """Guesses whether the model has ReLUs: most of its matrices are convolutions, or a layer is named for one."""
    matrices = reliable(diffs)
    return 2 * sum(diff.is_convolution for diff in matrices) > len(matrices) or any(
        "relu" in diff.name.lower() for diff in matrices
    )


def _typical_ratio(diffs: Iterable[TensorDiff]) -> float:
    return median_low([ratio for diff in diffs if (ratio := diff.ratio)] or [1.0])


def _best_fit(diffs: Sequence[TensorDiff], precision: Precision, has_relus: bool, limit: float = 1.0) -> _Fit:
    """Finds the factor from A to B that explains most tensors. Tries the typical one, 1, then that nearest the loss."""

    def fit(factor: float) -> _Fit:
        noise = Noise(precision).with_relu_flips(diffs, factor) if has_relus else Noise(precision)
        largest = 0.0
        for at, excess in enumerate(noise.excesses(diffs, factor, limit)):
            if not excess <= limit:
                return _Fit(noise, factor, at, largest)
            largest = max(largest, excess)
        return _Fit(noise, factor, len(diffs), largest)

    if (common := fit(_typical_ratio(reliable(diffs)))).explained == len(diffs):
        return common
    plain, first = fit(1.0), fit(_typical_ratio(nearest_to_loss(diffs)))
    # A single tensor always fits its own factor, so at least two must.
    close = sum(
        diff.error(first.factor).total <= ERROR_JUMP_FACTOR * precision.least
        for diff in diffs[: first.explained]
    )
    return first if first.explained > plain.explained and close > 1 else plain


def _typical_error(diffs: Sequence[TensorDiff], factor: float, part: str = "relative") -> float | None:
    """The median of one field of `Error`, over the reliable tensors that differ at all."""
    errors = [error for diff in reliable(diffs) if (error := getattr(diff.error(factor), part))]
    return median(errors) if errors else None


def _agreement(diffs: Sequence[TensorDiff], fit: _Fit) -> Relation:
    """The verdict "rounding" or "scaled", for a fit that explains every tensor."""
    precision = fit.noise.precision
    doubt: Doubt | None = None
    factor_excess = fit.noise.excess_of_factor(diffs, fit.factor)
    factor = fit.factor if factor_excess > 1 else 1.0
    size = _typical_error(diffs, factor)
    usual = _MAX_NOISE if precision.bits < F32.bits else max(precision.most, fit.noise.relu_flips)
    if peak_error(diffs, fit.factor) > usual:
        doubt = "noisy"
    elif _is_underflowed(diffs, factor):
        doubt = "underflow"
    elif fit.noise.relu_flips and max(Noise(precision).excesses(diffs, fit.factor)) > 1:
        doubt = "tipping"
    elif fit.excess > 1 / _MARGIN or 1 / _MARGIN < factor_excess < _MARGIN:
        doubt = "near_limit"
    elif precision.bits < F32.bits and len(reliable(diffs)) < _MIN_RELIABLE:
        doubt = "few_tensors"
    return Relation("rounding" if factor == 1 else "scaled", factor, precision.name, size=size, doubt=doubt)


def _is_underflowed(diffs: Sequence[TensorDiff], factor: float) -> bool:
    """Whether the typical tensor has lost much of its value to underflow in the stored dtype."""
    errors = [diff.error(factor) for diff in reliable(diffs)]
    return median([min(error.total, error.stored) for error in errors] or [0.0]) > _MAX_STORAGE_LOSS


def _disagreement(diffs: Sequence[TensorDiff], fit: _Fit) -> Relation:
    """The verdict "different", at the first tensor that the fit does not explain."""
    noise, factor, at, _ = fit
    first, layer = diffs[at], layer_of(diffs[at].name)
    size = None if first.is_mismatched else first.error(factor).total
    excesses = zip(diffs, noise.excesses(diffs, factor), strict=True)
    differing = [diff.name for diff, excess in excesses if not excess <= 1]
    agreed, rest = (
        [diff for diff in part if layer_of(diff.name) != layer] for part in (diffs[:at], diffs[at:])
    )
    level = median([diff.error(factor).total for diff in agreed] or [math.inf])
    # The first few tensors after the loss may pass only because no noise level has been learned yet.
    has_agreed = sum(diff.is_low_noise for diff in agreed) >= _MIN_RELIABLE or ERROR_JUMP_FACTOR * level < (
        size or 0
    )
    if (
        size
        and not has_agreed
        and ERROR_JUMP_FACTOR * median(diff.error(factor).total for diff in reliable(diffs)) > size
    ):
        return Relation(
            "different", parts_at=layer_of(diffs[0].name), from_loss=True, size=_typical_error(diffs, 1.0)
        )
    is_rest_noisier = (_typical_error(rest, factor, "total") or 0) > 2 * max(level, noise.precision.least)
    return Relation(
        "different",
        factor if factor != 1 and noise.excess_of_factor(diffs[:at], factor) > 1 else None,
        parts_at=layer,
        is_local=not is_rest_noisier and all(layer_of(name) == layer for name in differing),
        size=size and first.error(factor).relative,
    )
