"""Finds the step at which two runs' curves separate: loss, reward, gradient norm and learning rate.

Curves separate where one turns NaN or Inf, where losses that agreed closely stop doing so, or where one stays
above the other by 5 standard errors and by `_MIN_GAPS`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from gradtool.comparison.parting import RATE_TOLERANCE, Parting, What, earliest
from gradtool.ops.relation.noise import ERROR_JUMP_FACTOR
from gradtool.ops.relation.precisions import BF16
from gradtool.runs.run import Run
from gradtool.series import MEDIAN_DIFFERENCE, final_stretch, median, noise, stretches, windows_before
from gradtool.signals import Floats, Signal, Steps

_GAP_STANDARD_ERRORS, _ONSET_STANDARD_ERRORS = 5, 3  # to find a gap, and to date its start earlier
_MIN_GAPS = {"loss": 0.02, "reward": 0.02, "grad_norm": 0.2}  # relative to the curve's value
_LONGEST_SPAN, _SHORT_SPAN, _RECENT_ROWS = 50, 3, 7  # window lengths, in rows
_LASTING_SHARE = 0.25  # a gap over a smaller share of the rows must last to the end, or be wide
_LAGS = 16  # the longest lag for estimating noise is the number of rows divided by this


class AlignedCurves(NamedTuple):
    """One signal of both runs, at the same steps."""

    steps: Steps
    values: Floats  # a row for each run


@np.errstate(all="ignore")
def _aligned(
    first: Signal | None, second: Signal | None, shift: int = 0, *, exactly: bool = False
) -> AlignedCurves | None:
    """Samples two signals at their common steps.

    If those are few, it uses the steps of the signal that was logged less often, unless `exactly` is set.
    """
    if not (first and second):
        return None
    axes = first.steps, second.steps + shift
    within = [axis[(axis >= other[0]) & (axis <= other[-1])] for axis, other in (axes, axes[::-1])]
    steps, coarser = (
        np.intersect1d(*axes, assume_unique=True),
        min(within, key=lambda axis: len(axis) or math.inf),
    )
    if not (exactly or len(steps) >= min(len(coarser), _RECENT_ROWS)):
        steps = coarser
    are_means = (first.averaged or second.averaged) and not exactly
    values = [
        _values_at(steps, axis, signal.values, are_means)
        for axis, signal in zip(axes, (first, second), strict=True)
    ]
    return AlignedCurves(steps, np.stack(values)) if len(steps) else None


def _values_at(steps: Steps, axis: Steps, values: Floats, are_means: bool) -> Floats:
    """Samples a signal at `steps`: takes the value at or just after each step, or the mean since the step before."""
    last = np.searchsorted(axis, steps)
    if not are_means or len(steps) < 2:
        return values[last]
    first = np.minimum(np.searchsorted(axis, np.append(2 * steps[0] - steps[1], steps[:-1]), "right"), last)
    return np.array([values[start : stop + 1].mean() for start, stop in zip(first, last, strict=True)])


def aligned_curves(first: Run, second: Run, shift: int) -> dict[str, AlignedCurves]:
    """Aligns each of loss, reward and gradient norm that both runs have."""
    pairs = {
        "loss": (first.loss, second.loss),
        "reward": (first.reward, second.reward),
        "grad_norm": (first.norm, second.norm),
    }
    return {name: curves for name, signals in pairs.items() if (curves := _aligned(*signals, shift))}


@np.errstate(all="ignore")
def curves_parting(all_curves: Mapping[str, AlignedCurves]) -> Parting | None:
    """Returns the earliest point at which the two runs' loss, reward or gradient norm curves separate, or None."""
    return earliest(_partings(all_curves))


def _partings(all_curves: Mapping[str, AlignedCurves]) -> Iterator[Parting]:
    for name, curves in all_curves.items():
        if (row := _first_row_apart(curves.values, name)) is not None:
            after = curves.values[:, row:]
            ratios = after[1] / after[0]
            factor = float(median(ratios))
            is_steady = len(ratios) > 2 and median(abs(ratios - factor)) * ERROR_JUMP_FACTOR < abs(factor - 1)
            widest, values = _widest_gap(after)
            yield Parting(
                int(curves.steps[row]),
                What.GRADIENT if name == "grad_norm" else What.LOSS,
                name,
                values,
                factor if is_steady else None,
                values_step=int(curves.steps[row + widest]),
                is_from_curves=True,
            )


def _widest_gap(values: Floats) -> tuple[int, tuple[float, float]]:
    """Returns the row where the curves are furthest apart over several rows, and their values there."""
    gaps, span = np.nan_to_num(abs(values[1] - values[0]), nan=np.inf), min(values.shape[1], _SHORT_SPAN)
    row = int(np.lib.stride_tricks.sliding_window_view(gaps, span).min(axis=1).argmax()) + span // 2
    return row, (values[0, row].item(), values[1, row].item())


def _first_row_apart(values: Floats, name: str) -> int | None:
    is_finite = np.isfinite(values)
    rows = np.flatnonzero(is_finite.all(axis=0))
    found = [final_stretch(is_finite[0] != is_finite[1])]
    if len(rows):
        finite = values[:, rows]
        # Gaps are relative to the curves' value, with a floor so that a loss near 0 does not inflate them.
        floor = np.ptp(finite, axis=1).min() / 4 if name != "grad_norm" else 0
        gaps = (finite[1] - finite[0]) / np.maximum(np.maximum(abs(finite).mean(axis=0), floor), 1e-300)
        span = max(min(len(gaps) // 10, _LONGEST_SPAN), 1)
        onsets = [_gap_onset(gaps, window, _MIN_GAPS[name]) for window in {span, min(span, _SHORT_SPAN)}]
        onsets += [_first_jump(gaps)] if name == "loss" else []
        found += [int(rows[onset]) for onset in onsets if onset is not None]
    return min((row for row in found if row is not None), default=None)


def _gap_onset(gaps: Floats, span: int, min_gap: float) -> int | None:
    """Returns the row from which one curve stays above the other, or None.

    Rolling medians detect the gap, and a cumulative sum (CUSUM) dates its start.
    """
    skipped = len(gaps) % span
    levels = median(gaps[skipped:].reshape(-1, span))
    starts = skipped + span * np.arange(len(levels))
    # The noise may grow as the loss falls.
    growth = (
        np.fmax(noise(windows_before(gaps, starts, _LONGEST_SPAN)) / noise(gaps), 1) if noise(gaps) else 1
    )
    excess = abs(levels) / np.maximum(_GAP_STANDARD_ERRORS * _standard_error(gaps, span) * growth, min_gap)
    apart = (
        stretch
        for stretch in stretches(excess > 1)
        if stretch.stop == len(levels)
        or len(stretch) > _LASTING_SHARE * len(levels)
        or (
            len(stretch) * span > _LASTING_SHARE**2 * len(gaps)
            and span > _SHORT_SPAN
            and excess[stretch].max() > ERROR_JUMP_FACTOR / 2
        )
    )
    if (lasting := next(apart, None)) is None:
        return None
    signed = gaps[: skipped + (lasting.start + 1) * span] * np.sign(levels[lasting.start])
    onset = _change_point(signed, abs(float(levels[lasting.start])) / 2)
    if onset > 2:  # a gap that opens slowly may show earlier, against the noise of the rows before it
        start = _change_point(
            signed[:onset], max(_standard_error(signed[:onset], _RECENT_ROWS), min_gap / 1000)
        )
        if start < onset and signed[start:onset].mean() > _ONSET_STANDARD_ERRORS * _standard_error(
            signed[: max(start, 3)], onset - start
        ):
            onset = start
    return min(onset, len(signed) - 1)


def _change_point(gaps: Floats, slack: float) -> int:
    """Returns the CUSUM change point: the row from which the gaps exceed `slack` on average."""
    return int(np.cumsum(np.append(0, gaps - slack)).argmin())


def _robust_std(gaps: Floats) -> float:
    """Estimates the gaps' standard deviation. It tries long lags too, since smoothing hides noise from short ones."""
    changes = (gaps[lag:] - gaps[:-lag] for lag in {1, len(gaps) // _LAGS + 1, len(gaps) // _LAGS // 4 + 1})
    return float(
        np.nan_to_num([median(abs(change - median(change))) for change in changes]).max() / MEDIAN_DIFFERENCE
    )


def _standard_error(gaps: Floats, span: int) -> float:
    """Estimates the standard error of a rolling median of the gap between two curves, allowing for autocorrelation."""
    spread = _robust_std(gaps)
    rough = min(float(noise(gaps)) / spread, 1) ** 2 if spread else 1
    independent = span * rough / (2 - rough)  # the effective sample size of an AR(1) process
    return float(spread * math.sqrt(math.pi / 2 / max(independent, math.pi / 2)))


def _first_jump(gaps: Floats) -> int | None:
    """Returns the row at which losses that agreed to within rounding suddenly stop agreeing, or None."""
    sizes, rows = abs(gaps), np.arange(1, len(gaps) - 2)
    if not len(rows):
        return None
    limits = np.maximum(
        ERROR_JUMP_FACTOR * np.maximum.accumulate(sizes)[rows - 1], BF16.least / ERROR_JUMP_FACTOR
    )
    after = median(windows_before(sizes[::-1], len(sizes) - rows, _RECENT_ROWS))
    is_sudden = (sizes[rows] > limits) & (after > ERROR_JUMP_FACTOR * limits)
    return int(rows[is_sudden.argmax()]) if is_sudden.any() else None


def _printing_error(rates: Floats) -> Floats:
    """Bounds the rounding error of each printed learning rate, from the most digits that any of them has."""
    decimals = [
        Decimal(f"{rate:.6e}").normalize().as_tuple()
        for rate in set(rates[:: len(rates) // 100 + 1].tolist())
    ]
    decimals = [decimal for decimal in decimals if isinstance(decimal.exponent, int) and any(decimal.digits)]
    if len(decimals) < _RECENT_ROWS:  # a few round numbers do not show the printed precision
        return np.asarray(abs(rates) * 5e-3 * any(len(decimal.digits) > 2 for decimal in decimals))
    digits, exponent = (
        max(len(decimal.digits) for decimal in decimals),
        min(int(decimal.exponent) for decimal in decimals),
    )
    return np.asarray(np.maximum(abs(rates) * 10.0 ** (1 - digits), 10.0**exponent) / 2)


@np.errstate(all="ignore")
def rates_parting(*runs: Run, shift: int) -> Parting | None:
    """Finds the first step at which the learning rates differ by more than their printed digits explain."""
    if not (rates := _aligned(runs[0].lr, runs[1].lr, shift, exactly=True)):
        return None
    tolerance = sum(_printing_error(side) for side in rates.values) + RATE_TOLERANCE * abs(rates.values).max(
        axis=0
    )
    differs = abs(rates.values[0] - rates.values[1]) > tolerance
    if not differs.any():
        return None
    first, second = rates.values[:, differs.argmax()].tolist()
    step, factor = int(rates.steps[differs.argmax()]), second / first if first else None
    return Parting(step, What.UPDATE, "lr", factor=factor, rates=(first, second), is_from_curves=True)
