"""Tells a loss scaler's routine fp16 overflows from nonfinite gradients that are a bug.

Recovery alone proves nothing, since a scaler skips the step of a real bug too. An overflow has a finite loss,
begins as Inf, and needs values within `overflow_margin` of fp16's limit in the layer where it began. Those values
are estimated from that layer's finite entries and from the neighbouring steps. A lasting bug fails this test once
the scale has fallen, and is then dated from its first step. `_Burst.is_overflow` has the exceptions.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from gradtool.diagnosis.nan_origin import origin_layer
from gradtool.diagnosis.thresholds import Thresholds
from gradtool.layers.parts import layer_of
from gradtool.runs.gradients import Gradients
from gradtool.runs.precision import Precision
from gradtool.runs.tensors import TensorStats
from gradtool.series import median, stretches
from gradtool.signals import Flags

_NEIGHBOURS = 2  # finite rows on either side of a nonfinite streak
_MOST_HALVINGS = 64  # keeps the factor within float64


def overflowed_rows(
    gradients: Gradients, precision: Precision, loss_at: Callable[[int], float | None], limits: Thresholds
) -> Flags:
    """Returns, for each row of the gradients, whether it is a routine overflow."""
    overflowed = np.zeros(len(gradients), bool)
    spans = stretches(~gradients.finite)
    if not spans or precision.has_scaler is False:
        return overflowed
    if spans[0].stop == len(gradients) and not precision.has_scaler and np.isnan(precision.ceiling).all():
        return overflowed  # no sign of fp16 or of a scaler
    clipped, finite_rows = _saved_after_clipping(gradients, limits), np.flatnonzero(gradients.finite)
    usual_layer = _usual_overflow_layer(gradients, spans, limits)
    for span in spans:
        at = int(np.searchsorted(finite_rows, span.start))
        near = finite_rows[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS].tolist()
        burst = _Burst(gradients, precision, limits, span, near, clipped, usual_layer)
        faults = (row for row in span if not (math.isfinite(loss_at(row) or 0) and burst.is_overflow(row)))
        fault = next(faults, None)
        overflowed[span.start : span.stop if fault is None else burst.start_of_fault(fault)] = True
    return overflowed


def _first_layer(gradients: Gradients, figures: TensorStats) -> str:
    return layer_of(gradients.tensors.names[origin_layer(gradients.tensors, figures)[0]])


def _usual_overflow_layer(gradients: Gradients, spans: list[range], limits: Thresholds) -> str | None:
    """Returns the layer where streaks of nonfinite steps begin as Inf, if that is the same for all streaks but one."""
    firsts = [gradients.figures(span.start) for span in spans[: limits.window]]
    layers = Counter(_first_layer(gradients, figures) for figures in firsts if (figures.inf > 0).any())
    layer, count = next(iter(layers.most_common()), (None, 0))
    return layer if count >= max(len(firsts) - 1, limits.frequent_overflows) else None


def _saved_after_clipping(gradients: Gradients, limits: Thresholds) -> bool:
    """Whether the gradients were saved after clipping: then several steps share the run's largest norm."""
    norms = (gradients.stored_norms / gradients.divisors)[
        gradients.finite & ~gradients.table.repeated.any(axis=1)
    ]
    return len(norms) > 0 and int(np.sum(norms > norms.max() * (1 - limits.clipped_tolerance))) > 2


def is_wiped(figures: TensorStats) -> bool:
    """Whether the gradients were clipped by an infinite norm, which turns Inf into NaN and all else into 0."""
    return not (figures.l2 > 0).any() and bool((figures.zeros == figures.numel).any())


def _norm_ratio(figures: TensorStats, other: TensorStats) -> float:
    """Returns the median ratio of the finite tensors' norms at two steps: the effect of loss scale and batch."""
    return float(median(np.where(figures.bad | (other.l2 == 0), np.nan, figures.l2 / other.l2)))


class _Burst:
    """A streak of steps with nonfinite gradients, and the finite steps around it."""

    def __init__(
        self,
        gradients: Gradients,
        precision: Precision,
        limits: Thresholds,
        rows: range,
        near: list[int],
        clipped: bool,
        usual_layer: str | None,
    ) -> None:
        self._gradients, self._precision, self._limits = gradients, precision, limits
        self._rows, self._clipped, self._usual_layer = rows, clipped, usual_layer
        self._neighbours = {row: gradients.figures(row) for row in near}
        self._has_ended = rows.stop < len(gradients)

    def is_overflow(self, row: int) -> bool:
        """Whether this row's nonfinite gradients are explained by a loss scale that was too high."""
        figures, limits, length = self._gradients.figures(row), self._limits, len(self._rows)
        holds_inf, holds_nan = bool((figures.inf > 0).any()), bool((figures.nan > 0).any())
        is_blank = not (figures.l2 > 0).any()
        if is_blank and holds_inf and not self._neighbours:
            return length <= limits.window  # an initial scale far too high leaves nothing finite
        # Clipping left no magnitudes to judge by, so recovery is the only evidence.
        if is_blank and (self._clipped or is_wiped(figures)) and length <= limits.window and self._has_ended:
            return True
        if length <= limits.lasting_steps and self._has_ended and self._is_scattered(figures):
            return True
        # If the run's overflows all begin in one layer, they do not explain a NaN in another.
        is_elsewhere = not holds_inf and self._usual_layer not in (
            None,
            _first_layer(self._gradients, figures),
        )
        # The record may end on an overflow, as on any other step.
        is_brief = (
            length <= limits.window
            if self._has_ended
            else self._rows.start > 0 and length < limits.stalled_steps
        )
        if is_brief and not is_elsewhere and self._is_scale_at_limit(row):
            return True
        if not is_elsewhere and self._is_expected(row, figures):
            # An activation's gradient can overflow far ahead of its own layer's, and reach it as NaN alone.
            return (
                self._share_of_limit(row, figures, np.flatnonzero(figures.numel > 0).tolist())
                * limits.overflow_margin
                >= 1
            )
        share = self._share_of_limit(row, figures, origin_layer(self._gradients.tensors, figures))
        if holds_inf or is_wiped(figures):
            # With no NaN, the weight gradients themselves overflowed, so they must be nearer to the limit.
            return share * limits.overflow_margin >= (1 if holds_nan else 2)
        # NaN without Inf needs an overflow so large that one halving of the scale does not end it.
        return share >= 2 and (row + 1 in self._rows or self._gap_after(row) > 1)

    def start_of_fault(self, fault: int) -> int:
        """Returns the row where a lasting NaN or Inf began. It looks like an overflow until the loss scale falls."""
        spoiled = self._gradients.table.spoiled
        first = fault
        while first > self._rows.start and spoiled[first - 1, spoiled[fault]].all():
            first -= 1
        return first

    def _is_scattered(self, figures: TensorStats) -> bool:
        """Whether several layers hold a few Inf and no NaN. A bug that propagates between layers gives NaN."""
        layers = {layer_of(self._gradients.tensors.names[column]) for column in np.flatnonzero(figures.bad)}
        return len(layers) > 1 and not (figures.nan > 0).any() and not (2 * figures.inf > figures.numel).any()

    def _is_scale_at_limit(self, row: int) -> bool:
        """Whether the run overflowed at about this scale at other times too, or the scale had just been raised.

        The saved gradients need not be large then: under LoRA, for example, an activation's gradient overflows
        first.
        """
        gradients, first = self._gradients, self._rows.start
        scales = gradients.divisors / self._precision.ceiling
        if not self._precision.has_scaler or self._precision.inferred or np.isnan(scales[row]):
            return False
        is_long_past = self._rows.stop + self._limits.window <= len(gradients)
        if first == 0 or ((is_long_past or not self._has_ended) and scales[first] > scales[first - 1]):
            return True
        elsewhere = ~gradients.finite & (scales <= 2 * scales[row])
        elsewhere[first : self._rows.stop] = False
        return len(stretches(elsewhere)) >= (1 if is_long_past else self._limits.frequent_overflows)

    def _gap_after(self, row: int) -> int:
        return int(np.diff(self._gradients.steps[row : row + 2]).sum())

    def _is_expected(self, row: int, figures: TensorStats) -> bool:
        """Whether a single nonfinite step came just as the loss scale or the batch raised the gradients.

        Sparse dumps cannot show that. They get the benefit of the doubt, since they seldom catch a one-step bug.
        """
        if len(self._rows) > 1 or not row or figures.bad.sum() < 2:
            return False
        change, ceiling = _norm_ratio(figures, self._neighbours[row - 1]), self._precision.ceiling
        if not change > 0:
            return False
        if self._gap_after(row) > 1:
            return bool(ceiling[row] > 0)
        return bool(change > self._limits.doubled_factor or ceiling[row] < ceiling[row - 1])

    def _share_of_limit(self, row: int, figures: TensorStats, columns: list[int]) -> float:
        """Estimates the largest value in these tensors, as a share of fp16's limit."""
        gradients, precision = self._gradients, self._precision
        largest, ceiling = float(figures.max_abs[columns].max()), float(precision.ceiling[row])
        for other, neighbour in self._neighbours.items():
            # Each overflow halves the scale, and any step with no dump may have been one.
            if other > row:
                halvings = int(
                    gradients.steps[other] - gradients.steps[row] - gradients.finite[row:other].sum()
                )
            else:
                halvings = self._rows.start - row
            rescaled = 2.0 ** max(min(halvings, _MOST_HALVINGS), -_MOST_HALVINGS)
            change = _norm_ratio(figures, neighbour)
            if not change > 0:
                change = (
                    rescaled if precision.inferred else gradients.divisors[row] / gradients.divisors[other]
                )
            largest = max(largest, change * float(np.fmax.reduce(neighbour.max_abs[columns], initial=0)))
            if np.isnan(precision.ceiling[row]):  # all that is known: the neighbour's values fitted
                fitted = np.fmax.reduce(neighbour.max_abs[self._made_in_fp16()], initial=0)
                ceiling = float(np.fmax(ceiling, fitted / rescaled))
        return largest / ceiling if ceiling > 0 else 0.0

    def _made_in_fp16(self) -> Flags:
        """Flags the gradients computed in fp16. Autocast computes those of embeddings and norm layers in fp32."""
        tensors = self._gradients.tensors
        narrow = tensors.is_weight & ~tensors.is_table
        return np.asarray(narrow if narrow.any() else ~narrow)
