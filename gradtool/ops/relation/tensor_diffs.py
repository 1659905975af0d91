"""Reduces each tensor's difference to a few numbers, and sorts the tensors in the order of the backward pass."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from typing import NamedTuple

from gradtool.dumps.dump import Tensor
from gradtool.engines.difference import Difference
from gradtool.execution.lockstep import Group
from gradtool.layers.grouping import group_of
from gradtool.layers.order import forward_order
from gradtool.layers.parts import is_table, kind_of
from gradtool.ops.compare import Comparison
from gradtool.ops.sizes import error_denominator, is_matrix, is_multiple

_ROUTED = re.compile(r"expert|router|\.gate\.")
_ANGLE_RESOLUTION = 1e-7  # the smallest angle that a float64 cosine resolves
_NEAR_ONE = 1e-6  # a factor this close to 1 counts as 1


class TensorDiff(NamedTuple):
    """How one tensor differs between the dumps A and B."""

    name: str
    a: float = 0.0  # the L2 norms of A, B and A - B
    b: float = 0.0
    gap: float = 0.0
    cosine: float = 0.0
    floor_a: float = 0.0  # see `norm_floors`
    floor_b: float = 0.0
    stored_a: float = 0.0  # the largest error that rounding to the stored dtype can have caused
    stored_b: float = 0.0
    # True for a matrix outside a mixture of experts, since its noise averages out. One entry can dominate a
    # vector, and one rerouted token can dominate an expert.
    is_low_noise: bool = False
    is_convolution: bool = False
    is_multiple: bool = False  # one side is a multiple of the other
    is_mismatched: bool = False  # NaNs, integers or shapes differ, or one side lacks the tensor

    @property
    def norms(self) -> tuple[float, float, float]:
        return self.a, self.b, self.gap

    @property
    def ratio(self) -> float | None:
        """The signed factor from A to B, or None if either side is mostly noise."""
        if self.a <= self.floor_a / 10 or self.b <= self.floor_b / 10:
            return None
        ratio = math.copysign(self.b / self.a, self.cosine)
        return ratio if 0 < abs(ratio) < math.inf else None

    def error(self, factor: float) -> Error:
        """The error of B, compared with `factor` times A."""
        scale = abs(factor)
        norm, floor = max(self.a * scale, self.b), max(self.floor_a * scale, self.floor_b)
        if not (norm > 0 and max(norm, floor) < math.inf):
            unknown = math.inf if self.gap else 0.0
            return Error(unknown, 0.0, 0.0, 0.0, unknown)
        a, b = self.a * scale / norm, self.b / norm
        angle = math.sqrt(2 * a * b * (1 - math.copysign(1, factor) * self.cosine))
        total = self.gap / norm if factor == 1 else math.hypot(b - a, angle)
        size = error_denominator(norm, total * norm, floor, is_multiple=self.is_multiple)
        share, stored = norm / size, (self.stored_a * scale + self.stored_b) / size
        if abs(factor - 1) > _NEAR_ONE:
            stored = max(stored, _ANGLE_RESOLUTION * share)
        return Error(total * share, (b - a) * share, min(angle, total) * share, stored, total)


class Error(NamedTuple):
    """A tensor's error and its components, each divided by the tensor's `error_denominator`."""

    total: float  # the norm of the difference
    length: float  # the signed change of length
    angle: float  # the change of direction
    stored: float  # the part that rounding to the stored dtypes can explain
    relative: float  # like `total`, but divided by the tensor's own norm, with no floor


def tensor_diffs(comparison: Comparison) -> list[TensorDiff]:
    """The differences in backward order, from the loss to the input. Tensors that are 0 on both sides are left out."""
    diffs = {
        group[0].name: _tensor_diff(group, difference, comparison.scales, *floors)
        for (group, difference), *floors in zip(comparison.pairs, *comparison.norm_floors, strict=True)
    }
    diffs |= {name: TensorDiff(name, is_mismatched=True) for name in comparison.unmatched}
    order = forward_order(comparison.order, registered=any(dump.ordered for dump in comparison.dumps))
    forward = [diffs[name] for name in order if name in diffs]
    tables = {diff.norms for diff in forward if is_table(diff.name)}
    forward.sort(key=lambda diff: not _is_shared(diff, tables))
    return [diff for diff in reversed(forward) if diff.a or diff.b or diff.is_mismatched]


def _is_shared(diff: TensorDiff, tables: Collection[tuple[object, ...]]) -> bool:
    """Whether the tensor is a tied head or a position bias that all blocks use.

    Its gradient is complete only when the backward pass reaches the input. `tables` has the `norms` of the embedding
    tables, which a tied head repeats.
    """
    if "lm_head" in diff.name:
        return not tables or diff.norms in tables
    return (
        "bias" in diff.name and kind_of(group_of(diff.name, "block").rpartition(".")[2])[0] == "position_bias"
    )


def _tensor_diff(
    group: Group, difference: Difference, scales: tuple[float, float], floor_a: float, floor_b: float
) -> TensorDiff:
    name, shape, gap = group[0].name, group[0].shape, difference.gap.norm(2)
    if not all(tensor.dtype.encoding for tensor in group):
        return TensorDiff(name, is_mismatched=bool(gap or difference.beyond_tolerance))
    a, b = difference.a.norm(2), difference.b.norm(2)
    return TensorDiff(
        name,
        a,
        b,
        gap,
        difference.cosine or 0.0,
        floor_a,
        floor_b,
        _storage_error(group[0], a, scales[0]),
        _storage_error(group[1], b, scales[1]),
        is_low_noise=is_matrix(group[0]) and not _ROUTED.search(name),
        is_convolution=len(shape) > 3,
        is_multiple=is_multiple(group[0], difference),
        is_mismatched=bool(difference.nonfinite_mismatches),
    )


def _storage_error(tensor: Tensor, norm: float, loss_scale: float) -> float:
    """The norm of an error of half an ulp in every entry, including subnormal ones."""
    encoding = tensor.dtype.float_format
    return (
        norm * 2.0**-encoding.mantissa_bits + math.sqrt(tensor.numel) * encoding.smallest / loss_scale
    ) / 2
