"""Works out which precisions two dumps may have been computed in, and gives the verdict for those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from gradtool.dumps.dump import Dump
from gradtool.dumps.roles import Role, role_of_file
from gradtool.ops.compare import Comparison
from gradtool.ops.relation.classify import Relation, relate
from gradtool.ops.relation.noise import nearest_to_loss, reliable
from gradtool.ops.relation.precisions import (
    BF16,
    F32,
    F64,
    Precision,
    precision_of_storage,
    precisions_shown,
)
from gradtool.ops.relation.tensor_diffs import TensorDiff, tensor_diffs


def relation_of(comparison: Comparison, declared: Precision | None) -> Relation:
    """The verdict on a comparison. `declared` is the coarsest precision of either side, if the user gave it."""
    if comparison.identical:
        return Relation("identical", factor=1.0)
    diffs = tensor_diffs(comparison)
    sides = [[group[side] for group, _ in comparison.pairs] for side in (0, 1)]
    stored = precision_of_storage([*sides[0], *sides[1]])
    finest = F64 if stored is F64 else F32
    may_be_coarser = not declared and all(map(_holds_gradients, comparison.dumps))

    def precisions() -> Iterator[Precision]:
        """Yields the precisions to try. It is lazy, since inferring the coarser ones reads values."""
        yield finest
        if declared:
            yield declared
        elif may_be_coarser:
            yield from _coarser_precisions([*map(precisions_shown, sides), {stored} - {finest}], diffs)

    relation = relate(diffs, precisions(), may_hide=may_be_coarser)
    return replace(relation, precision=_stored_name(comparison, relation.precision))


def _coarser_precisions(evidence: list[set[Precision]], diffs: Sequence[TensorDiff]) -> list[Precision]:
    """The 16-bit precisions to try, finest first.

    Sums of bf16 and of f16 values look alike, but only f16 keeps the layers nearest to the loss very close.
    """
    possible = set().union(*evidence)
    angles = [diff.error(diff.ratio or 1).angle for diff in nearest_to_loss(reliable(diffs))]
    if {BF16} in evidence or (BF16 in possible and median(angles or [0]) > BF16.least / 2):
        return [BF16]
    return sorted(possible, key=lambda precision: -precision.bits)


def _stored_name(comparison: Comparison, arithmetic: str | None) -> str | None:
    """The precision to report: the narrowest stored dtype among the differing tensors, if the arithmetic was wider."""
    if arithmetic not in (F64.name, F32.name):
        return arithmetic
    dtypes = {
        tensor.dtype for group, difference in comparison.pairs if difference.gap.max_abs for tensor in group
    }
    narrow = [(d.encoding.mantissa_bits, d.name.lower()) for d in dtypes if d.encoding and d.bits < 32]
    return min(narrow)[1] if narrow else arithmetic


def _holds_gradients(dump: Dump) -> bool:
    """Whether the dump holds gradients. Weights have been through no backward pass, so only storing rounds them."""
    if dump.ordered:
        return True
    if dump.state:
        return Role.GRADIENTS in dump.state.roles.values() or not dump.state.roles
    return all(role_of_file(file.path) is Role.GRADIENTS for file in dump.files[:1])
