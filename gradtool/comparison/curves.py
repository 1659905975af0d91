"""Finds the step at which two runs' curves part, from their losses, rewards, gradient norms and rates alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from gradtool.comparison.parting import SAME_RATE, Parting, What, earliest
from gradtool.ops.relation.noise import JUMP
from gradtool.ops.relation.precisions import BF16
from gradtool.runs.run import Run
from gradtool.series import MEDIAN_DIFFERENCE, final_stretch, median, noise, stretches, windows_before
from gradtool.signals import Floats, Signal, Steps

_STANDARD_ERRORS, _EARLIER = 5, 3  # for a gap, and for its start
_LEAST_GAPS = {"loss": 0.02, "reward": 0.02, "grad_norm": 0.2}  # that count, beside the curve's size
_LONGEST_SPAN, _SHORT_SPAN, _RECENT = 50, 3, 7  # rows
_LASTING = 0.25  # of the rows; curves that are apart for fewer must stay so to the end, or be far apart
_LAGS = 16  # of the longest lag fit in the rows


class Aligned(NamedTuple):
    steps: Steps
    values: Floats  # a row for each run


@np.errstate(all="ignore")
def _aligned(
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


def aligned_curves(first: Run, second: Run, shift: int) -> dict[str, Aligned]:
    """Those that both runs have at some step."""
    pairs = {
        "loss": (first.loss, second.loss),
        "reward": (first.reward, second.reward),
        "grad_norm": (first.norm, second.norm),
    }
    return {name: curves for name, signals in pairs.items() if (curves := _aligned(*signals, shift))}


@np.errstate(all="ignore")
def curves_parting(all_curves: Mapping[str, Aligned]) -> Parting | None:
    return earliest(_partings(all_curves))


def _partings(all_curves: Mapping[str, Aligned]) -> Iterator[Parting]:
    for name, curves in all_curves.items():
        if (row := _first_row_apart(curves.values, name)) is not None:
            after = curves.values[:, row:]
            ratios = after[1] / after[0]
            factor = float(median(ratios))
            is_steady = len(ratios) > 2 and median(abs(ratios - factor)) * JUMP < abs(factor - 1)
            widest, values = _widest_gap(after)
            yield Parting(
                int(curves.steps[row]),
                What.GRADIENT if name == "grad_norm" else What.LOSS,
                name,
                values,
                factor if is_steady else None,
                values_step=int(curves.steps[row + widest]),
                is_of_curves=True,
            )


def _widest_gap(values: Floats) -> tuple[int, tuple[float, float]]:
    """The row where the curves are furthest apart for more than a moment, and their values there."""
    gaps, span = np.nan_to_num(abs(values[1] - values[0]), nan=np.inf), min(values.shape[1], _SHORT_SPAN)
    row = int(np.lib.stride_tricks.sliding_window_view(gaps, span).min(axis=1).argmax()) + span // 2
    return row, (values[0, row].item(), values[1, row].item())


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
    growth = (
        np.fmax(noise(windows_before(gaps, starts, _LONGEST_SPAN)) / noise(gaps), 1) if noise(gaps) else 1
    )
    excess = abs(levels) / np.maximum(_STANDARD_ERRORS * _standard_error(gaps, span) * growth, least)
    apart = (
        one
        for one in stretches(excess > 1)
        if one.stop == len(levels)
        or len(one) > _LASTING * len(levels)
        or (len(one) * span > _LASTING**2 * len(gaps) and span > _SHORT_SPAN and excess[one].max() > JUMP / 2)
    )
    if (lasting := next(apart, None)) is None:
        return None
    signed = gaps[: skipped + (lasting.start + 1) * span] * np.sign(levels[lasting.start])
    onset = _last_row_under(signed, abs(float(levels[lasting.start])) / 2)
    if onset > 2:  # a gap that opens slowly began earlier, by the noise of the rows before
        start = _last_row_under(signed[:onset], max(_standard_error(signed[:onset], _RECENT), least / 1000))
        if start < onset and signed[start:onset].mean() > _EARLIER * _standard_error(
            signed[: max(start, 3)], onset - start
        ):
            onset = start
    return min(onset, len(signed) - 1)


def _last_row_under(gaps: Floats, slack: float) -> int:
    """The row from which the gaps are over `slack` on the whole."""
    return int(np.cumsum(np.append(0, gaps - slack)).argmin())


def _spread(gaps: Floats) -> float:
    """Their standard deviation. A smoothed log changes little from row to row, and shows its noise at long lags."""
    changes = (gaps[lag:] - gaps[:-lag] for lag in {1, len(gaps) // _LAGS + 1, len(gaps) // _LAGS // 4 + 1})
    return float(np.nan_to_num([median(abs(one - median(one))) for one in changes]).max() / MEDIAN_DIFFERENCE)


def _standard_error(gaps: Floats, span: int) -> float:
    """Of a median of so many rows."""
    spread = _spread(gaps)
    rough = min(float(noise(gaps)) / spread, 1) ** 2 if spread else 1
    independent = span * rough / (2 - rough)  # rows, as in an autoregressive process
    return float(spread * math.sqrt(math.pi / 2 / max(independent, math.pi / 2)))


def _first_jump(gaps: Floats) -> int | None:
    """Runs with the same batches agree to rounding. The first row from which they no longer do, if that is sudden."""
    sizes, rows = abs(gaps), np.arange(1, len(gaps) - 2)
    if not len(rows):
        return None
    limits = np.maximum(JUMP * np.maximum.accumulate(sizes)[rows - 1], BF16.least / JUMP)
    after = median(windows_before(sizes[::-1], len(sizes) - rows, _RECENT))
    is_sudden = (sizes[rows] > limits) & (after > JUMP * limits)
    return int(rows[is_sudden.argmax()]) if is_sudden.any() else None


def _resolution(rates: Floats) -> Floats:
    """How far printing may have moved each: by the most digits, and the most decimals, that any of them has."""
    some = [
        Decimal(f"{rate:.6e}").normalize().as_tuple()
        for rate in set(rates[:: len(rates) // 100 + 1].tolist())
    ]
    some = [one for one in some if isinstance(one.exponent, int) and any(one.digits)]
    if len(some) < _RECENT:  # a few round numbers show nothing of that
        return np.asarray(abs(rates) * 5e-3 * any(len(one.digits) > 2 for one in some))
    digits, exponent = max(len(one.digits) for one in some), min(int(one.exponent) for one in some)
    return np.asarray(np.maximum(abs(rates) * 10.0 ** (1 - digits), 10.0**exponent) / 2)


@np.errstate(all="ignore")
def rates_parting(*runs: Run, shift: int) -> Parting | None:
    """A rate has no noise, but for the digits that a log keeps."""
    if not (rates := _aligned(runs[0].lr, runs[1].lr, shift, exactly=True)):
        return None
    tolerance = sum(_resolution(side) for side in rates.values) + SAME_RATE * abs(rates.values).max(axis=0)
    differs = abs(rates.values[0] - rates.values[1]) > tolerance
    if not differs.any():
        return None
    first, second = rates.values[:, differs.argmax()].tolist()
    step, factor = int(rates.steps[differs.argmax()]), second / first if first else None
    return Parting(step, What.UPDATE, "lr", factor=factor, rates=(first, second), is_of_curves=True)
