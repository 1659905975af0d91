"""The verdict of `gradtool diff`, as a sentence and as a JSON record."""

from __future__ import annotations

from gradtool.layers.parts import layer_of
from gradtool.names import counted
from gradtool.ops.compare import Comparison
from gradtool.ops.relation.classify import Relation
from gradtool.report.formats import Record
from gradtool.report.text import number


def relation_record(comparison: Comparison, relation: Relation) -> Record:
    return {
        "kind": relation.kind,
        "factor": relation.factor,
        "precision": relation.precision,
        "parts_at": relation.parts_at,
        "from_loss": relation.from_loss,
        "size": relation.size,
        "conclusive": relation.doubt is None,
        "doubt": relation.doubt,
        "message": " ".join(
            filter(None, [relation_text(comparison, relation, "A", "B"), doubt_text(relation)])
        ),
    }


def relation_text(comparison: Comparison, relation: Relation, a: str, b: str) -> str:
    """Says whether the dumps named `a` and `b` differ by rounding, by a factor, or from some layer on."""
    if relation.kind == "identical":
        return f"{a} and {b} are identical."
    if relation.kind == "rounding":
        return f"{a} and {b} differ only by {relation.precision} rounding{_typically(relation)}."
    if relation.kind == "scaled":
        return f"{b} is {a} scaled by {_factor(relation)}, to within {relation.precision} rounding."
    if relation.from_loss:
        # In some trained models, 16-bit rounding alone ruins the gradient.
        check_precision = (
            ""
            if relation.precision in ("f32", "f64")
            else f", and check that {relation.precision} is precise enough for the model"
        )
        return (
            f"{a} and {b} differ even in the layers nearest the loss{_typically(relation)}. "
            f"Look at the batch, the weights, the forward pass and how the loss is averaged{check_precision}."
        )
    apart = f", apart from a factor of {_factor(relation)}," if relation.factor else ""
    how = (
        f"by {number(relation.size, 2)} of its norm"
        if relation.size
        else _unmeasured_difference(comparison, relation)
    )
    if relation.is_local:
        return f"{a} and {b} differ{apart} only in {relation.parts_at}, {how}."
    return f"Going back from the loss, {a} and {b} first differ{apart} at {relation.parts_at}, {how}."


def _typically(relation: Relation) -> str:
    return f" ({number(relation.size, 2)} of a typical layer's norm)" if relation.size else ""


def _factor(relation: Relation) -> str:
    """Formats the factor to the digits that rounding leaves, as in `0.25 (1/4)`."""
    factor = relation.factor or 1.0
    digits = 3 if relation.precision not in ("f32", "f64") else 6
    text = f"{factor:,.0f}" if 10**digits <= abs(factor) < 1e9 else f"{factor:.{digits}g}"
    if 1e-9 < factor < 0.6 and abs(1 / factor - round(1 / factor)) < min(0.1, 10.0 ** (1 - digits) / factor):
        return f"{text} (1/{round(1 / factor)})"
    return text


def _unmeasured_difference(comparison: Comparison, relation: Relation) -> str:
    """Describes a difference that has no norm, such as a missing tensor or a NaN."""

    def is_there(name: str) -> bool:
        return layer_of(name) == relation.parts_at

    if any(map(is_there, [*comparison.only_in_a, *comparison.only_in_b])):
        return "where one dump lacks a tensor"
    if any(is_there(group[0].name) for group in comparison.incomparable):
        return "where the shapes or kinds of dtype differ"
    if count := sum(gap.nonfinite_mismatches for group, gap in comparison.pairs if is_there(group[0].name)):
        return f"where NaN or Inf differs in {counted(count, 'place')}"
    return "where integers differ"


def doubt_text(relation: Relation) -> str | None:
    """Says why the verdict is not conclusive, or None if it is."""
    if relation.doubt is None:
        return None
    finer = {"f64": None, "f32": "f64"}.get(relation.precision or "", "f32")
    settle = f"Run both in {finer} to settle it." if finer else ""
    tipping = (
        "rounding can cause as large a difference by flipping a ReLU, a max or an expert router."
        if relation.kind == "different"
        else "some layers differ by more. Rounding may have flipped a ReLU or a max, but a small bug looks the same."
    )
    reason = {
        "near_limit": f"the difference is near the limit of what {relation.precision} rounding explains. {settle}",
        "noisy": f"some layers have so much rounding noise that a bug could hide in it. {settle}",
        "few_tensors": f"there are too few tensors to tell rounding from a bug. {settle}",
        "tipping": f"{tipping} {settle}",
        "underflow": "the values are so small that they underflow in the stored dtype. "
        "Save them in f32, or with a loss scale.",
        "hidden_precision": "rounding would explain the difference if either dump was computed in bf16, f16 or tf32. "
        "The values do not show that; if it is so, pass --precision.",
    }[relation.doubt]
    return f"This is not conclusive: {reason}".rstrip()
