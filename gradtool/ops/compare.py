"""Compares two dumps tensor by tensor, over the positions where both are finite."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

from gradtool.dumps.dump import Dump, Tensor
from gradtool.dumps.zero_tail import warn_of_zero_tails
from gradtool.engines.base import Engine, Side
from gradtool.engines.difference import Difference, Tolerance, merge_differences
from gradtool.errors import DumpError
from gradtool.execution.chunks import Chunk
from gradtool.execution.context import Context
from gradtool.execution.lockstep import Group, fold_in_lockstep, read_side
from gradtool.execution.measure import Fold
from gradtool.ops.pairing import by_shared_name
from gradtool.ops.sizes import error_denominator, is_multiple, norm_floors


@dataclass(frozen=True)
class Comparison:
    """The differences between two dumps, A and B."""

    dumps: tuple[Dump, Dump]
    pairs: list[tuple[Group, Difference]]  # in `order`
    total: Difference
    only_in_a: list[str]
    only_in_b: list[str]
    incomparable: list[Group]  # shapes differ, or only one side is complex
    order: list[str]  # every name: as recorded, or else in natural order
    scales: tuple[float, float]  # the loss scales that were divided out

    @property
    def unmatched(self) -> list[str]:
        """The names of the tensors that could not be compared."""
        return [*self.only_in_a, *self.only_in_b, *(group[0].name for group in self.incomparable)]

    @property
    def within_tolerance(self) -> bool:
        return not (self.unmatched or self.total.beyond_tolerance or self.total.nonfinite_mismatches)

    @property
    def identical(self) -> bool:
        return self.within_tolerance and self.total.gap.norm(0) == 0

    @cached_property
    def norm_floors(self) -> tuple[list[float], list[float]]:
        """For A and for B, the floor on the norm of each compared tensor. See `sizes.norm_floors`."""
        tensors = [group[0] for group, _ in self.pairs]
        return (
            norm_floors(tensors, [difference.a.norm(2) for _, difference in self.pairs]),
            norm_floors(tensors, [difference.b.norm(2) for _, difference in self.pairs]),
        )

    @cached_property
    def norm_errors(self) -> list[float]:
        """For each compared tensor, the relative error that --norm-rtol limits. Any difference in integers is Inf."""

        def error(group: Group, difference: Difference, *floors: float) -> float:
            if not all(tensor.dtype.encoding for tensor in group):
                return math.inf if difference.beyond_tolerance else 0.0
            gap, norm = difference.gap.norm(2), max(difference.a.norm(2), difference.b.norm(2))
            return gap and gap / error_denominator(
                norm, gap, max(floors), is_multiple=is_multiple(group[0], difference)
            )

        return [error(*pair, *floors) for pair, *floors in zip(self.pairs, *self.norm_floors, strict=True)]

    @property
    def least_norm_rtol(self) -> float | None:
        """The smallest --norm-rtol with which the dumps agree, or None if there is none."""
        worst = 0.0 if self.identical else max(self.norm_errors, default=0.0)
        return (
            worst
            if math.isfinite(worst) and not (self.unmatched or self.total.nonfinite_mismatches)
            else None
        )

    def forgiving(self, norm_rtol: float) -> Comparison:
        """A copy in which all finite entries of a tensor agree if its relative error is at most `norm_rtol`."""
        pairs = [
            (group, difference._replace(beyond_tolerance=0) if error <= norm_rtol else difference)
            for (group, difference), error in zip(self.pairs, self.norm_errors, strict=True)
        ]
        beyond = sum(difference.beyond_tolerance for _, difference in pairs)
        return replace(self, pairs=pairs, total=self.total._replace(beyond_tolerance=beyond))


def compare(
    context: Context, a: Dump, b: Dump, tolerance: Tolerance, scales: tuple[float, float]
) -> Comparison:
    """Compares two dumps, each divided by its loss scale in `scales`. Tensors lost from a damaged dump are skipped."""
    in_a, in_b = by_shared_name(*_selected(context, a, b))
    order = [*{**in_b, **in_a}] if (b.ordered, len(in_b)) > (a.ordered, len(in_a)) else [*{**in_a, **in_b}]
    shared = [(in_a[name], in_b[name]) for name in order if name in in_a and name in in_b]
    groups: list[Group] = [pair for pair in shared if _comparable(*pair)]
    if not (in_a or in_b) and (a.tensors or b.tensors):
        raise DumpError(a.path, "there are only integer tensors to compare; pass --integers")
    comparing = partial(_compare_chunk, context.runner.engine, tolerance, scales)
    fold: Fold[Difference, Difference] = Fold([group[0] for group in groups], merge_differences)
    fold_in_lockstep(
        context.runner, groups, comparing, fold, most_elements=context.runner.engine.pass_elements
    )
    for dump in (a, b):
        dump.verify()
        warn_of_zero_tails(dump, context.listener.notify)
    differences = fold.results()
    return Comparison(
        (a, b),
        list(zip(groups, differences, strict=True)),
        merge_differences(differences)._replace(indices=()),
        [tensor.name for name, tensor in in_a.items() if name not in in_b and tensor.name not in b.lost],
        [tensor.name for name, tensor in in_b.items() if name not in in_a and tensor.name not in a.lost],
        [pair for pair in shared if not _comparable(*pair)],
        [(in_a.get(name) or in_b[name]).name for name in order],
        scales,
    )


def _selected(context: Context, a: Dump, b: Dump) -> list[list[Tensor]]:
    """The selected tensors of each dump. A filter that matches in only one is a difference, and not an error."""
    if all(not context.selection.kept(dump) for dump in (a, b)):
        return [context.measurable(dump) for dump in (a, b)]
    return [context.measurable(dump) if context.selection.kept(dump) else [] for dump in (a, b)]


def _comparable(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype.parts == b.dtype.parts


def _compare_chunk(
    engine: Engine, tolerance: Tolerance, scales: tuple[float, float], chunk: Chunk[Group]
) -> list[Difference]:
    sides = [
        Side(engine.upload(read_side(engine, chunk, side, slot=side)), chunk.dtypes[side], scale)
        for side, scale in enumerate(scales)
    ]
    differences = engine.compare(sides, chunk.spans, tolerance)
    return [
        difference.placed(start, group[0].shape) if difference.indices else difference
        for difference, start, group in zip(differences, chunk.starts, chunk.owners, strict=True)
    ]
