"""What the reports of norm, check, stats, clip, combine and info share: a record per dump, with a row per tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from gradtool.dumps.dump import Dump
from gradtool.errors import FileError
from gradtool.names import counted, some_of
from gradtool.report.formats import Record, Report, StreamedRecord, error_records
from gradtool.report.screen import ALARM, BOLD, Screen
from gradtool.report.table import Row, draw_table
from gradtool.report.text import order_key, shape_text
from gradtool.summary import Summary, summed_orders

COUNT_HEADINGS = ("NaN", "+Inf", "-Inf")


class Orders:
    """The orders p of the norms to report. The default is p = 2."""

    def __init__(self, orders: Sequence[float] | None = None) -> None:
        orders = orders or [2.0]
        self.by_key = {order_key(p): p for p in orders}
        self.first = orders[0]
        self.summed = summed_orders(orders)

    def record(self, summary: Summary) -> Record:
        """Returns a summary's counts and norms under their JSON keys."""
        finite = {key: summary.finite_norm(p) for key, p in self.by_key.items()}
        norms = {key: summary.norm(p) for key, p in self.by_key.items()} if summary.nonfinite else finite
        return {
            "numel": summary.numel,
            "nan": summary.nan,
            "posinf": summary.posinf,
            "neginf": summary.neginf,
            "norms": norms,
            "finite_norms": finite,
        }


def nonfinite_in(record: Record) -> int:
    """Counts a record's NaN and Inf entries."""
    return int(record["nan"] + record["posinf"] + record["neginf"])


def count_cells(record: Record) -> list[str]:
    if not (record["nan"] or record["posinf"] or record["neginf"]):
        return ["0", "0", "0"]
    return [f"{record['nan']:,}", f"{record['posinf']:,}", f"{record['neginf']:,}"]


def dump_record(dump: Dump, **fields: Any) -> StreamedRecord:
    return StreamedRecord(
        path=dump.path,
        partial=dump.partial,
        lost=list(dump.lost),
        role=dump.role and dump.role.value,
        **fields,
    )


def _title(record: Record) -> str:
    role = f" ({record['role']})" if record.get("role") else ""
    return str(record["path"]) + role + (" (PARTIAL)" if record["partial"] else "")


def draw_title(screen: Screen, record: Record, detail: str = "") -> None:
    screen.line(_title(record) + (f": {detail}" if detail else ""), BOLD)
    if record["lost"]:
        screen.line(f"lost {counted(len(record['lost']), 'tensor')}: {some_of(record['lost'], 20)}", ALARM)


def dumps_report(
    records: Iterator[StreamedRecord],
    errors: Sequence[FileError],
    draw: Callable[[Screen, Iterator[StreamedRecord]], None],
    **fields: Any,
) -> Report:
    """Builds the report of several dumps as they are read. If every dump fails, no table is drawn."""

    def draw_any(screen: Screen) -> None:
        if (first := next(records, None)) is not None:
            draw(screen, chain([first], records))

    rows = (
        {"path": record["path"], **row, "partial": record["partial"]}
        | ({"role": record["role"]} if "role" in record else {})
        for record in records
        for row in record["tensors"]
    )
    return Report(StreamedRecord(dumps=records, **fields, errors=error_records(errors)), rows, draw_any)


def spaced(screen: Screen, records: Iterable[StreamedRecord]) -> Iterator[StreamedRecord]:
    """Yields the records, and draws a blank line between them. A checkpoint has a record for each of its roles."""
    for at, record in enumerate(records):
        if at:
            screen.line()
        yield record


def draw_dump_table(
    screen: Screen,
    records: Iterable[StreamedRecord],
    headings: Sequence[str],
    cells_of: Callable[[Record], Row],
    *,
    ends_in_name: bool = False,
) -> None:
    """Draws a row for each dump. `cells_of` gets the dump's record, merged with its total."""

    def row(record: Record) -> Row:
        cells, style = cells_of(record | record.get("total", {}))
        return Row([_title(record), *cells], style)

    names = (0, len(headings)) if ends_in_name else (0,)
    draw_table(screen, ["dump", *headings], map(row, records), left=names, names=names)


def draw_tensor_table(
    screen: Screen,
    record: Record,
    headings: Sequence[str],
    cells_of: Callable[[Record], Row],
    *,
    with_shapes: bool = True,
) -> None:
    """Draws one dump: its title, a row for each tensor, and the total."""
    labels = ["name", "dtype", "shape"] if with_shapes else ["name"]

    def rows() -> Iterator[Row]:
        for row in record["tensors"]:
            cells, style = cells_of(row)
            details = (row["dtype"], shape_text(row["shape"])) if with_shapes else ()
            yield Row([row["name"], *details, *cells], style)
        cells, style = cells_of(record.get("total", record))
        name = "total (PARTIAL)" if record["partial"] else "total"
        yield Row([name, *[""] * (len(labels) - 1), *cells], f"{BOLD} {style}".strip())

    draw_title(screen, record)
    draw_table(screen, [*labels, *headings], rows(), left=range(len(labels)))
