from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from gradtool.cli.console import Console
from gradtool.cli.options import (
    DUMPS,
    INTEGERS,
    LOSS_SCALE,
    ORDERS,
    Cluster,
    Compute,
    Inputs,
    Output,
    context_of,
)
from gradtool.dumps.discovery import discover
from gradtool.dumps.saved_state import describe_unread
from gradtool.engines.base import Request
from gradtool.errors import DumpError
from gradtool.execution.dispatch import scan_sources
from gradtool.execution.scan import by_role
from gradtool.ops.locate import Locate
from gradtool.report.check import check_record, draw_check
from gradtool.report.dumps import Orders, dumps_report
from gradtool.report.formats import StreamedRecord


def check(
    console: Console,
    dumps: DUMPS,
    *,
    p: ORDERS = None,
    indices: Annotated[
        int, typer.Option(min=0, max=1000, metavar="N", help="List the first N positions in each tensor.")
    ] = 5,
    out: Output,
    inputs: Inputs,
    integers: INTEGERS = False,
    loss_scale: LOSS_SCALE = None,
    compute: Compute,
    cluster: Cluster,
) -> None:
    """Find the NaN and Inf entries in saved gradients.

    For each tensor that has any, it gives their counts, their first positions, the rows and columns that they fill,
    and the norm of the finite entries. Exits 1 if there are any.

    \b
    Examples:
      gradtool check dump.safetensors
      gradtool check run/ --format json
    """
    context = context_of(console, inputs, compute, cluster, loss_scale=loss_scale, integers=integers)
    orders, sources = Orders(p), discover(dumps, shards=inputs.shards, everything=True)
    scans = scan_sources(context, sources, lambda _: Locate(Request(orders.summed), indices))

    def records() -> Iterator[StreamedRecord]:
        for scan in console.successes(scans):
            unread = context.selection.unread(scan.dump)
            if unread:
                scan = replace(scan, dump=replace(scan.dump, partial=True))
            found = any(located.summary.nonfinite for located in scan.results)
            console.found |= found
            if unread and not found:
                cause = f"may hold NaN in what cannot be read: {describe_unread(unread, 5)}; skip that with --exclude"
                console.fail(DumpError(scan.dump.path, cause))
            for part in by_role([scan]):
                yield check_record(part, context.loss_scale_of(scan.dump), orders)

    many = len(sources) > 1
    draw = partial(draw_check, many=many, orders=orders)
    out.write(console, dumps_report(records(), console.errors, draw))
