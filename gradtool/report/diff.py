"""The report of `gradtool diff`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from gradtool.dumps.dump import Tensor
from gradtool.engines.difference import Difference, merge_differences
from gradtool.layers.grouping import grouped
from gradtool.names import counted, natural_key, some_of
from gradtool.ops.compare import Comparison
from gradtool.ops.relation.classify import Relation
from gradtool.report.formats import Record, Report, StreamedRecord
from gradtool.report.listing import Listing
from gradtool.report.relation import doubt_text, relation_record, relation_text
from gradtool.report.screen import ALARM, BOLD, Screen
from gradtool.report.table import Row, draw_table
from gradtool.report.text import number, shape_text


def _difference_record(difference: Difference) -> Record:
    return {
        "dot": difference.dot,
        "cosine": difference.cosine,
        "diff_norm": difference.gap.norm(2),
        "max_abs_diff": difference.gap.norm(float("inf")),
        "relative_diff": difference.relative,
        "norm_a": difference.a.norm(2),
        "norm_b": difference.b.norm(2),
        "mismatches": difference.beyond_tolerance,
        "nonfinite_mismatches": difference.nonfinite_mismatches,
        "nonfinite_indices": difference.indices,
    }


def _dtype_and_shape(tensor: Tensor) -> str:
    return f"{tensor.dtype.name} {shape_text(tensor.shape)}"


def _listed_rows(comparison: Comparison, listing: Listing) -> list[tuple[str, Difference]]:
    """Applies --group-by, --sort and --top to the pairs of tensors."""
    rows = [(group[0].name, difference) for group, difference in comparison.pairs]
    if listing.grouping:
        rows = [
            (name, merge_differences([rows[at][1] for at in indices])._replace(indices=()))
            for name, indices in grouped((name for name, _ in rows), listing.grouping).items()
        ]
    if listing.sort == "worst":
        rows.sort(
            key=lambda row: (not row[1].nonfinite_mismatches, not row[1].beyond_tolerance, -row[1].relative)
        )
    elif listing.sort == "name":
        rows.sort(key=lambda row: natural_key(row[0]))
    return rows[: listing.top]


def diff_report(
    comparison: Comparison, relation: Relation, listing: Listing, *, has_tolerance: bool
) -> Report:
    a, b = comparison.dumps
    partial_result = a.partial or b.partial
    listed = _listed_rows(comparison, listing)

    def tensors() -> Iterator[Record]:
        return ({"name": name, **_difference_record(difference)} for name, difference in listed)

    def rows() -> Iterator[Record]:
        """Yields the rows for JSONL and CSV, including one for each unmatched tensor."""
        blank = dict.fromkeys(_difference_record(merge_differences([])))
        unmatched = {
            "only_in_a": comparison.only_in_a,
            "only_in_b": comparison.only_in_b,
            "shape_mismatch": [pair[0].name for pair in comparison.incomparable],
        }
        for status, names in unmatched.items():
            yield from (
                {"name": name, **blank, "status": status, "partial": partial_result} for name in names
            )
        for row in tensors():
            yield {**row, "status": "differs" if _differs(row) else "same", "partial": partial_result}

    document = StreamedRecord(
        a=a.path,
        b=b.path,
        identical=comparison.identical,
        within_tolerance=comparison.within_tolerance,
        least_norm_rtol=comparison.least_norm_rtol,
        relation=relation_record(comparison, relation),
        partial=partial_result,
        lost=sorted({*a.lost, *b.lost}),
        total=_difference_record(comparison.total),
        tensors=tensors(),
        only_in_a=comparison.only_in_a,
        only_in_b=comparison.only_in_b,
        shape_mismatches=[
            {"name": x.name, "shape_a": x.shape, "shape_b": y.shape} for x, y in comparison.incomparable
        ],
    )
    return Report(document, rows(), partial(_draw, comparison, relation, document, has_tolerance))


def _differs(row: Record) -> bool:
    return bool(row["mismatches"] or row["nonfinite_mismatches"])


def _tolerance_text(comparison: Comparison) -> str:
    if comparison.within_tolerance:
        return "The dumps are the same within tolerance."
    needed = comparison.least_norm_rtol
    # The 5% margin keeps rounding to two digits from going below the needed value.
    hint = f"; --norm-rtol {needed * 1.05:.2g} would pass" if needed else ""
    return f"The dumps are not within tolerance{hint}."


def _draw(
    comparison: Comparison, relation: Relation, document: StreamedRecord, has_tolerance: bool, screen: Screen
) -> None:
    def row(name: str, record: Record, style: str) -> Row:
        cosine = "-" if record["cosine"] is None else f"{record['cosine']:.8f}"
        figures = [number(record[key], 4) for key in ("relative_diff", "diff_norm", "max_abs_diff", "dot")]
        return Row(
            [name, *figures, cosine, f"{record['mismatches'] + record['nonfinite_mismatches']:,}"], style
        )

    tensors = list(document["tensors"])
    rows = [
        row(tensor["name"], tensor, ALARM if tensor["nonfinite_mismatches"] else "") for tensor in tensors
    ]
    headings = ["name", "relative", "diff norm", "max diff", "dot", "cosine", "differing"]
    draw_table(screen, headings, [*rows, row("total", document["total"], BOLD)])
    screen.line()
    for tensor in tensors:
        if tensor["nonfinite_mismatches"]:
            indices = " ".join(str(list(index)) for index in tensor["nonfinite_indices"])
            places = counted(tensor["nonfinite_mismatches"], "place")
            screen.paragraph(
                f"{tensor['name']}: NaN or Inf differs in {places}" + (indices and f", first at {indices}")
            )
    for side in "ab":
        if names := document[f"only_in_{side}"]:
            screen.paragraph(f"only in {document[side]}: {some_of(names, 20)}")
    for x, y in comparison.incomparable:
        screen.paragraph(
            f"{x.name}: the shapes or kinds of dtype differ, {_dtype_and_shape(x)} against {_dtype_and_shape(y)}"
        )
    if document["partial"]:
        screen.paragraph(f"PARTIAL; lost: {some_of(document['lost']) or 'unknown'}")
    screen.paragraph(relation_text(comparison, relation, document["a"], document["b"]))
    if doubt := doubt_text(relation):
        screen.paragraph(doubt)
    if has_tolerance and not comparison.identical:
        screen.paragraph(_tolerance_text(comparison))
