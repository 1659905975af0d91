"""Finds the step at which two runs' curves part, from their losses, rewards, gradient norms and rates alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradtool.comparison.parting import Parting, What
from gradtool.ops.relation.noise import JUMP
from gradtool.ops.relation.precisions import BF16
from gradtool.runs.run import Run
from gradtool.series import final_stretch, median, noise, stretches, windows_before
from gradtool.signals import Floats, Signal, Steps

_STANDARD_ERRORS = 5
_LEAST_GAPS = {"loss": 0.02, "reward": 0.02, "grad_norm": 0.2}  # that count, beside the curve's size
_LONGEST_SPAN, _SHORT_SPAN, _RECENT = 50, 3, 7  # rows
_LASTING = 0.25  # of the rows; curves that are apart for fewer must stay apart to the end


class Aligned(NamedTuple):
    steps: Steps
    values: Floats  # a row for each run


def aligned(
    first: Signal | None, second: Signal | None, shift: int = 0, *, exactly: bool = False
) -> Aligned | None:
    """At their common steps. If those are few, at the steps of the one that was logged less often, unless `exactly`."""
    if not (first and second):
        return None
    axes = first.steps, second.steps + shift
    within = [axis[(axis >= other[0]) & (axis <= other[-1])] for axis, other in (axes, axes[::-1])]
    steps, coarser = (
        np.intersect1d(*axes, assume_unique=True),
        min(within, key=lambda axis: len(axis) or math.inf),
    )
    if not (exactly or len(steps) >= min(len(coarser), _RECENT)):
        steps = coarser
    are_means = (first.averaged or second.averaged) and not exactly
    values = [
        _values_at(steps, axis, one.values, are_means)
        for axis, one in zip(axes, (first, second), strict=True)
    ]
    return Aligned(steps, np.stack(values)) if len(steps) else None


def _values_at(steps: Steps, axis: Steps, values: Floats, are_means: bool) -> Floats:
    """Beside a log of means, it takes the mean since the step before. Else it takes the step's own or next value."""
    last = np.searchsorted(axis, steps)
    if not are_means or len(steps) < 2:
        return values[last]
    first = np.minimum(np.searchsorted(axis, np.append(2 * steps[0] - steps[1], steps[:-1]), "right"), last)
    return np.array([values[start : stop + 1].mean() for start, stop in zip(first, last, strict=True)])


@np.errstate(all="ignore")
def curves_parting(first: Run, second: Run, shift: int = 0, *, with_rates: bool = True) -> Parting | None:
    found = list(_partings(first, second, shift))
    if (
        with_rates
        and (rates := aligned(first.lr, second.lr, shift, exactly=True))
        and (parting := _parting_of_rates(rates))
    ):
        found.append(parting)
    return min(found, key=lambda parting: parting.step, default=None)


def _partings(first: Run, second: Run, shift: int) -> Iterator[Parting]:
    pairs = {
        "loss": (first.loss, second.loss),
        "reward": (first.reward, second.reward),
        "grad_norm": (first.norm, second.norm),
    }
    for name, signals in pairs.items():
        if (curves := aligned(*signals, shift)) and (
            row := _first_row_apart(curves.values, name)
        ) is not None:
            after = curves.values[:, row:]
            ratios = after[1] / after[0]
            factor = float(median(ratios))
            is_steady = len(ratios) > 2 and median(abs(ratios - factor)) * JUMP < abs(factor - 1)
            last = after[:, -max(min(after.shape[1] // 10, _LONGEST_SPAN), 1) :]
            yield Parting(
                int(curves.steps[row]),
                What.GRADIENT if name == "grad_norm" else What.LOSS,
                name,
                (float(np.median(last[0])), float(np.median(last[1]))),
                factor if is_steady else None,
                is_of_curves=True,
            )


def _first_row_apart(values: Floats, name: str) -> int | None:
    is_finite = np.isfinite(values)
    rows = np.flatnonzero(is_finite.all(axis=0))
    found = [final_stretch(is_finite[0] != is_finite[1])]
    if len(rows):
        finite = values[:, rows]
        # Beside the curve's size, but a loss that nears 0 is not blown up by it.
        least = np.ptp(finite, axis=1).min() / 4 if name != "grad_norm" else 0
        gaps = (finite[1] - finite[0]) / np.maximum(np.maximum(abs(finite).mean(axis=0), least), 1e-300)
        span = max(min(len(gaps) // 10, _LONGEST_SPAN), 1)
        onsets = [_onset_of_a_gap(gaps, one, _LEAST_GAPS[name]) for one in {span, min(span, _SHORT_SPAN)}]
        onsets += [_first_jump(gaps)] if name == "loss" else []
        found += [int(rows[onset]) for onset in onsets if onset is not None]
    return min((row for row in found if row is not None), default=None)


def _onset_of_a_gap(gaps: Floats, span: int, least: float) -> int | None:
    """The medians of so many rows show whether one curve stays above the other. A cumulative sum shows since when."""
    skipped = len(gaps) % span
    levels = median(gaps[skipped:].reshape(-1, span))
    starts = skipped + span * np.arange(len(levels))
    # The noise may grow as the loss falls.
    spreads = np.maximum(noise(windows_before(gaps, starts, _LONGEST_SPAN)), noise(gaps))
    limits = np.maximum(_STANDARD_ERRORS * spreads * math.sqrt(math.pi / 2 / span), least)
    apart = (
        one
        for one in stretches(abs(levels) > limits)
        if one.stop == len(levels) or len(one) > _LASTING * len(levels)
    )
    if (lasting := next(apart, None)) is None:
        return None
    signed = gaps[: skipped + (lasting.start + 1) * span] * np.sign(levels[lasting.start])
    onset, slack = len(signed), float(limits[lasting.start]) / 2
    for _ in range(2):  # the second time, by the noise of the rows before the first estimate
        onset = int(np.cumsum(np.append(0, signed - slack)).argmin())
        slack = min(max(float(noise(signed[:onset])) / 2, least / 1000), slack) if onset > 2 else slack
    return min(onset, len(signed) - 1)


def _first_jump(gaps: Floats) -> int | None:
    """Runs with the same batches agree to rounding. The first row from which they no longer do, if that is sudden."""
    sizes, rows = abs(gaps), np.arange(1, len(gaps) - 2)
    if not len(rows):
        return None
    limits = np.maximum(JUMP * np.maximum.accumulate(sizes)[rows - 1], BF16.least / JUMP)
    after = median(windows_before(sizes[::-1], len(sizes) - rows, _RECENT))
    is_sudden = (sizes[rows] > limits) & (after > JUMP * limits)
    return int(rows[is_sudden.argmax()]) if is_sudden.any() else None


def _parting_of_rates(rates: Aligned) -> Parting | None:
    """A rate has no noise, but for the digits that a log keeps."""
    some = [set(side) for side in rates.values[:, :: max(rates.values.shape[1] // 100, 1)].tolist()]
    # A constant rate is mostly a round number, and shows nothing of how many are kept.
    kept = (
        max(len(f"{rate:.6e}".partition("e")[0].rstrip("0")) - 1 for rate in side)
        for side in some
        if len(side) > 1
    )
    digits = min(kept, default=0)
    differs = ~np.isclose(
        rates.values[0], rates.values[1], rtol=10.0 ** -max(digits - 1, 2), atol=0, equal_nan=True
    )
    if not differs.any():
        return None
    first, second = rates.values[:, differs.argmax()].tolist()
    step, factor = int(rates.steps[differs.argmax()]), second / first if first else None
    return Parting(step, What.UPDATE, "lr", factor=factor, rates=(first, second), is_of_curves=True)
