"""The report of `gradtool stats`."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradtool.engines.distribution import NARROW_FORMATS
from gradtool.execution.scan import Scan
from gradtool.ops.cast_effects import cast_effects
from gradtool.ops.describe import Described, merge_described
from gradtool.report.dumps import (
    Orders,
    draw_dump_table,
    draw_tensor_table,
    dump_record,
    nonfinite_in,
    spaced,
)
from gradtool.report.formats import Record, StreamedRecord
from gradtool.report.listing import Listing
from gradtool.report.plots import draw_histogram, sparkline, summed_in_bins
from gradtool.report.screen import ALARM, BOLD, Screen
from gradtool.report.table import Row, draw_table
from gradtool.report.text import number, percent
from gradtool.summary import summed_orders

_STATISTICS = ("mean", "std", "rms", "min", "max")
_SPARK_WIDTH = 20
_MOST_ROW_LINES = 10


def _statistics(described: Described, orders: Orders) -> Record:
    """Returns the statistics of a tensor's finite entries under their JSON keys."""
    summary, spread, top_rows = described
    count = spread.count

    def if_any(value: float) -> float | None:
        return value if count else None

    first, counts = spread.exponents
    return {
        **orders.record(summary),
        "mean": if_any(spread.mean),
        "std": if_any(spread.spread / math.sqrt(count or 1)),
        "rms": if_any(summary.finite_norm(2) / math.sqrt(count or 1)),
        "min": if_any(spread.least),
        "max": if_any(spread.greatest),
        "zero_share": if_any(summary.zeros / (count or 1)),
        "negative_share": if_any(spread.negative / (count or 1)),
        "subnormal_share": if_any(spread.subnormal / (count or 1)),
        **{label: narrowing._asdict() for label, narrowing in cast_effects(spread).items()},
        "histogram": {
            "first_exponent": first if len(counts) else None,
            "counts": counts.astype(int).tolist(),
        },
        "top_rows": [{"row": row, "share": share} for row, share in top_rows],
    }


def stats_record(
    scan: Scan[Described], loss_scale: float, orders: Orders, listing: Listing
) -> StreamedRecord:
    summed = summed_orders([*orders.summed, 2])
    listed = listing.rows(
        scan.tensors,
        scan.results,
        lambda parts: merge_described(parts, summed),
        lambda described: described.summary,
        orders.first,
    )
    total = _statistics(merge_described(scan.results, summed)._replace(top_rows=()), orders)
    return dump_record(
        scan.dump,
        loss_scale=loss_scale,
        total=total,
        tensors=({**row, **_statistics(described, orders)} for row, described in listed),
    )


def draw_stats(screen: Screen, records: Iterator[StreamedRecord], *, many: bool) -> None:
    headings = [*_STATISTICS, "nonfinite"]
    if many:
        draw_dump_table(screen, records, [*headings, "zero", "fp16 underflow"], _dump_cells)
        return
    for record in spaced(screen, records):
        rows, total = list(record["tensors"]), record["total"]
        draw_tensor_table(screen, record | {"tensors": rows}, headings, _cells, with_shapes=False)
        if total["histogram"]["counts"]:
            _draw_shares(screen, rows, total)
            screen.line()
            screen.line("histogram of nonzero magnitudes, by lower bound", BOLD)
            draw_histogram(screen, total["histogram"]["first_exponent"], total["histogram"]["counts"])
            _draw_formats(screen, total)
            _draw_top_rows(screen, rows)


def _cells(row: Record) -> Row:
    cells = [number(row[key], 3) for key in _STATISTICS]
    return Row([*cells, f"{nonfinite_in(row):,}"], ALARM if nonfinite_in(row) else "")


def _dump_cells(total: Record) -> Row:
    cells, style = _cells(total)
    return Row([*cells, percent(total["zero_share"]), percent(total["fp16"]["underflow"])], style)


def _draw_shares(screen: Screen, rows: list[Record], total: Record) -> None:
    """Draws each tensor's shares of zero, negative and tiny values, and a sparkline of its magnitudes."""
    first, span = total["histogram"]["first_exponent"], len(total["histogram"]["counts"])
    bin_size = math.ceil(span / _SPARK_WIDTH)
    span += -span % bin_size

    def cells(row: Record) -> list[str]:
        start, counts = row["histogram"]["first_exponent"], row["histogram"]["counts"]
        padded = [*[0] * (start - first if counts else 0), *counts, *[0] * span][:span]
        shares = [row["zero_share"], row["negative_share"], row["subnormal_share"], row["fp16"]["underflow"]]
        return [*map(percent, shares), f"|{sparkline(screen, summed_in_bins(padded, bin_size))}|"]

    screen.line()
    draw_table(
        screen,
        ["name", "zero", "negative", "subnormal", "fp16 underflow", f"2^{first} to 2^{first + span}"],
        [*(Row([row["name"], *cells(row)]) for row in rows), Row(["total", *cells(total)], BOLD)],
        left=(0, 5),
    )


def _draw_formats(screen: Screen, total: Record) -> None:
    """Draws what a cast to each narrow dtype would lose, and the loss scales that would avoid that."""

    def scales(low: float | None, high: float | None) -> str:
        return (
            f"2^{math.log2(low):.0f} to 2^{math.log2(high):.0f}" if low and high and low <= high else "none"
        )

    rows = []
    for label in NARROW_FORMATS:
        narrowing = total[label]
        fitting = [
            scales(narrowing[key], narrowing["max_loss_scale"])
            for key in ("min_loss_scale", "min_loss_scale_99")
        ]
        rows.append(Row([label, percent(narrowing["underflow"]), percent(narrowing["overflow"]), *fitting]))
    screen.line()
    draw_table(
        screen,
        ["stored as", "underflow", "overflow", "loss scales that fit all values", "that fit 99%"],
        rows,
    )


def _draw_top_rows(screen: Screen, rows: list[Record]) -> None:
    """Draws the tensors whose norm is most concentrated in a few rows."""

    def unevenness(row: Record) -> float:
        return float(sum(top["share"] for top in row["top_rows"]) - len(row["top_rows"]) / row["shape"][0])

    uneven = sorted((row for row in rows if row["top_rows"]), key=unevenness, reverse=True)[:_MOST_ROW_LINES]
    if uneven:
        screen.line()
        listed = (
            [row["name"], ", ".join(f"{top['row']} ({percent(top['share'])})" for top in row["top_rows"])]
            for row in uneven
        )
        draw_table(
            screen,
            ["most uneven", "rows with the largest share of the squared norm"],
            map(Row, listed),
            left=(0, 1),
        )
