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
    Rows,
    context_of,
    orders_of,
)
from gradtool.dumps.discovery import discover
from gradtool.engines.base import Request
from gradtool.execution.dispatch import scan_sources
from gradtool.execution.scan import by_role
from gradtool.ops.describe import Describe
from gradtool.report.dumps import dumps_report, each_apart
from gradtool.report.stats import draw_stats, stats_record
from gradtool.summary import summed_orders


def stats(
    console: Console,
    dumps: DUMPS,
    *,
    p: ORDERS = None,
    top_rows: Annotated[
        int, typer.Option(min=0, metavar="N", help="How many of each tensor's heaviest rows to give.")
    ] = 5,
    rows: Rows,
    form: FORMAT = Format.table,
    output: REPORT_FILE = None,
    force: FORCE = False,
    inputs: Inputs,
    integers: INTEGERS = False,
    loss_scale: LOSS_SCALE = None,
    compute: Compute,
    cluster: Cluster,
) -> None:
    """Distributions, underflow in narrower formats, and outlier rows.

    \b
    Examples:
      gradtool stats dump.safetensors --group-by kind
      gradtool stats dump.safetensors --include '*embed*' --top-rows 20 --format json
    """
    context = context_of(console, inputs, compute, cluster, loss_scale=loss_scale, integers=integers)
    orders, sources = orders_of(p), discover(dumps, shards=inputs.shards, notify=console.notify)
    request = Request(summed_orders([*orders.summed, 2]))
    many = len(sources) > 1
    listing = rows.listing(console, overview=many and form is Format.table)
    scans = scan_sources(
        context, sources, lambda dump: Describe(request, context.loss_scale_of(dump), top_rows)
    )
    records = (
        stats_record(scan, context.loss_scale_of(scan.dump), orders, listing)
        for scan in by_role(console.successes(scans))
    )
    console.write(
        dumps_report(records, console.errors, each_apart(partial(draw_stats, many=many), many=many)),
        form.value,
        output,
        force=force,
    )
