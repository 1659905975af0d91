from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from gradtool.cli.console import Console
from gradtool.cli.options import (
    DUMPS,
    FORCE,
    FORMAT,
    INTEGERS,
    LOSS_SCALE,
    ORDERS,
    REPORT_FILE,
    Cluster,
    Compute,
    Format,
    Inputs,
    context_of,
    orders_of,
)
from gradtool.dumps.discovery import discover
from gradtool.dumps.saved_state import unread_listed
from gradtool.engines.base import Request
from gradtool.errors import DumpError
from gradtool.execution.dispatch import scan_sources
from gradtool.execution.scan import by_role
from gradtool.ops.locate import Locate
from gradtool.report.check import check_record, draw_check
from gradtool.report.dumps import dumps_report, each_apart
from gradtool.report.formats import StreamedRecord


def check(
    console: Console,
    dumps: DUMPS,
    *,
    p: ORDERS = None,
    indices: Annotated[
        int, typer.Option(min=0, max=1000, metavar="N", help="How many positions to list for each tensor.")
    ] = 5,
    form: FORMAT = Format.table,
    output: REPORT_FILE = None,
    force: FORCE = False,
    inputs: Inputs,
    integers: INTEGERS = False,
    loss_scale: LOSS_SCALE = None,
    compute: Compute,
    cluster: Cluster,
) -> None:
    """Where the NaN and Inf entries are. Exits 1 if there are any.

    \b
    Examples:
      gradtool check dump.safetensors
      gradtool check run/ --format json
    """
    context = context_of(console, inputs, compute, cluster, loss_scale=loss_scale, integers=integers)
    orders, sources = orders_of(p), discover(dumps, shards=inputs.shards, everything=True)
    scans = scan_sources(context, sources, lambda _: Locate(Request(orders.summed), indices))

    def records() -> Iterator[StreamedRecord]:
        for scan in console.successes(scans):
            unread = context.selection.unread(scan.dump)
            if unread:
                scan = replace(scan, dump=replace(scan.dump, partial=True))
            found = any(located.summary.nonfinite for located in scan.results)
            console.found |= found
            if unread and not found:
                cause = f"may hold NaN in what cannot be read: {unread_listed(unread, 5)}; see --exclude"
                console.fail(DumpError(scan.dump.path, cause))
            for part in by_role([scan]):
                yield check_record(part, context.loss_scale_of(scan.dump), orders)

    many = len(sources) > 1
    draw = each_apart(partial(draw_check, many=many, orders=orders), many=many)
    console.write(dumps_report(records(), console.errors, draw), form.value, output, force=force)
