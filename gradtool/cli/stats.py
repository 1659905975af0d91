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
    Rows,
    context_of,
)
from gradtool.dumps.discovery import discover
from gradtool.engines.base import Request
from gradtool.execution.dispatch import scan_sources
from gradtool.execution.scan import by_role
from gradtool.ops.describe import Describe
from gradtool.report.dumps import Orders, dumps_report
from gradtool.report.stats import draw_stats, stats_record
from gradtool.summary import summed_orders


def stats(
    console: Console,
    dumps: DUMPS,
    *,
    p: ORDERS = None,
    top_rows: Annotated[
        int, typer.Option(min=0, metavar="N", help="List each tensor's N rows with the largest norm.")
    ] = 5,
    rows: Rows,
    out: Output,
    inputs: Inputs,
    integers: INTEGERS = False,
    loss_scale: LOSS_SCALE = None,
    compute: Compute,
    cluster: Cluster,
) -> None:
    """Show how gradients are distributed, and what would underflow.

    It gives each tensor's mean, std and range; a histogram of magnitudes; the share that would underflow or overflow
    in fp16, bf16 and fp8, with the loss scales that avoid it; and the rows that dominate a tensor's norm.

    \b
    Examples:
      gradtool stats dump.safetensors --group-by kind
      gradtool stats dump.safetensors --include '*embed*' --top-rows 20 --format json
    """
    context = context_of(console, inputs, compute, cluster, loss_scale=loss_scale, integers=integers)
    orders, sources = Orders(p), discover(dumps, shards=inputs.shards, notify=console.notify)
    request = Request(summed_orders([*orders.summed, 2]))
    many = len(sources) > 1
    listing = rows.listing(console, overview=many and out.form == "table")
    scans = scan_sources(
        context, sources, lambda dump: Describe(request, context.loss_scale_of(dump), top_rows)
    )
    records = (
        stats_record(scan, context.loss_scale_of(scan.dump), orders, listing)
        for scan in by_role(console.successes(scans))
    )
    out.write(console, dumps_report(records, console.errors, partial(draw_stats, many=many)))
