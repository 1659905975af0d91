"""The report of `gradtool check`."""

from __future__ import annotations

from collections.abc import Iterator

from gradtool.execution.scan import Scan
from gradtool.names import counted
from gradtool.ops.locate import Located
from gradtool.report.dumps import (
    COUNT_HEADINGS,
    Orders,
    count_cells,
    draw_dump_table,
    draw_tensor_table,
    draw_title,
    dump_record,
    nonfinite_in,
    spaced,
)
from gradtool.report.formats import Record, StreamedRecord
from gradtool.report.listing import tensor_record
from gradtool.report.screen import ALARM, Screen
from gradtool.report.table import Row
from gradtool.report.text import norm_text
from gradtool.summary import merge

_MOST_RANGES = 6


def check_record(scan: Scan[Located], loss_scale: float, orders: Orders) -> StreamedRecord:
    whole = merge([located.summary for located in scan.results], orders.summed)
    rows = (
        {
            **tensor_record(tensor),
            **orders.record(located.summary.unscaled(loss_scale)),
            **dict(zip(located._fields[1:], located[1:], strict=True)),
        }
        for tensor, located in zip(scan.tensors, scan.results, strict=True)
    )
    return dump_record(
        scan.dump,
        loss_scale=loss_scale,
        total=orders.record(whole.unscaled(loss_scale)),
        tensor_count=len(scan.tensors),
        nonfinite_tensors=sum(bool(located.summary.nonfinite) for located in scan.results),
        tensors=rows,
    )


def draw_check(screen: Screen, records: Iterator[StreamedRecord], *, many: bool, orders: Orders) -> None:
    headings = [*COUNT_HEADINGS, *(f"finite p={key}" for key in orders.by_key)]
    if many:
        draw_dump_table(
            screen, records, ["bad tensors", *headings, "such as"], _dump_cells, ends_in_name=True
        )
        return
    for record in spaced(screen, records):
        _draw_dump(screen, record, headings)


def _cells(row: Record) -> Row:
    norms = [norm_text(value, key) for key, value in row["finite_norms"].items()]
    return Row([*count_cells(row), *norms], ALARM if nonfinite_in(row) else "")


def _dump_cells(dump: Record) -> Row:
    bad = (tensor["name"] for tensor in dump["tensors"] if nonfinite_in(tensor))
    first = next(bad) if dump["nonfinite_tensors"] else ""
    cells, style = _cells(dump)
    return Row([f"{dump['nonfinite_tensors']:,} of {dump['tensor_count']:,}", *cells, first], style)


def _draw_dump(screen: Screen, record: Record, headings: list[str]) -> None:
    bad = [row for row in record["tensors"] if nonfinite_in(row)]
    size = counted(record["tensor_count"], "tensor")
    if not bad:
        norms = (f"p={key} norm {norm_text(value, key)}" for key, value in record["total"]["norms"].items())
        draw_title(screen, record, f"all finite ({size}; {', '.join(norms)})")
        return
    draw_tensor_table(screen, record | {"tensors": bad}, headings, _cells)
    screen.line()
    screen.line(f"NaN or Inf in {len(bad):,} of {size}:", ALARM)
    if throughout := sum(row["pattern"] == "all" for row in bad):
        screen.line(f"  in every entry of {throughout:,} of them")
    for row in bad:
        if row["pattern"] != "all":
            screen.paragraph(f"{row['name']}: {_where(row)}", indent="  ")


def _where(row: Record) -> str:
    """Describes where a tensor's NaN and Inf entries are: whole rows and columns, then the first indices."""
    whole = {axis: (row[f"full_{axis}s"], row[f"full_{axis}_count"]) for axis in ("row", "column")}
    filled = [
        f"{counted(count, 'whole ' + axis)} ({_ranges(listed, count)})"
        for axis, (listed, count) in whole.items()
        if count
    ]
    if filled and row["pattern"] == "scattered":
        filled.append("other entries")
    clauses = [" and ".join(filled)] if filled else []
    if indices := " ".join(str(list(index)) for index in row["indices"]):
        clauses.append(f"{'at' if len(row['indices']) == nonfinite_in(row) else 'first at'} {indices}")
    return "; ".join(clauses) or "scattered"


def _ranges(listed: list[int], count: int) -> str:
    """Formats indices as `3-5, 9`. It ends in `...` if there are more; `count` is their full number."""
    ranges: list[list[int]] = []
    for index in listed:
        if ranges and ranges[-1][1] == index - 1:
            ranges[-1][1] = index
        else:
            ranges.append([index, index])
    shown = [f"{first}-{last}" if last > first else str(first) for first, last in ranges[:_MOST_RANGES]]
    return ", ".join([*shown, "..."] if count > len(listed) or len(ranges) > _MOST_RANGES else shown)
