import math
from collections.abc import Iterator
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
    number_option,
)
from gradtool.dumps.discovery import discover
from gradtool.engines.base import Request
from gradtool.errors import UsageError
from gradtool.execution.dispatch import scan_sources
from gradtool.execution.measure import Norms
from gradtool.execution.scan import by_role
from gradtool.names import counted
from gradtool.report.dumps import Orders, dumps_report, nonfinite_in
from gradtool.report.formats import StreamedRecord
from gradtool.report.norm import draw_norms, draw_totals, norm_record
from gradtool.report.text import exact


def norm(
    console: Console,
    dumps: DUMPS,
    *,
    p: ORDERS = None,
    total: Annotated[
        bool,
        typer.Option("--total", help="Print only the joint norm, at full precision, one line for each dump."),
    ] = False,
    error_if_nonfinite: Annotated[
        bool, typer.Option("--error-if-nonfinite", help="Exit 1 if any entry is NaN or Inf.")
    ] = False,
    fail_above: Annotated[
        float | None, number_option("--fail-above", help="Exit 1 if a joint norm is above X, or is NaN.")
    ] = None,
    rows: Rows,
    out: Output,
    inputs: Inputs,
    integers: INTEGERS = False,
    loss_scale: LOSS_SCALE = None,
    compute: Compute,
    cluster: Cluster,
) -> None:
    """Print the per-tensor and joint norms of saved gradients.

    The joint norm, in the row `total`, is that of all tensors together, as torch's clip_grad_norm_ returns it. `share`
    is a tensor's part of the sum of |x|^p, or for --p inf its norm over the joint norm. With several dumps, each gets
    one row.

    \b
    Examples:
      gradtool norm dump.safetensors --p 2 --p inf
      gradtool norm dump.safetensors --group-by block --top 5
      zcat dump.safetensors.gz | gradtool norm - --total --fail-above 10
    """
    if total and out.form != "table":
        raise UsageError("--total prints a bare number, so it takes no --format")
    context = context_of(console, inputs, compute, cluster, loss_scale=loss_scale, integers=integers)
    orders, sources = Orders(p), discover(dumps, shards=inputs.shards, notify=console.notify)
    many = len(sources) > 1
    listing = rows.listing(console, overview=many and out.form == "table")
    scans = scan_sources(context, sources, lambda _: Norms(Request(orders.summed)))

    def records() -> Iterator[StreamedRecord]:
        for scan in by_role(console.successes(scans)):
            record = norm_record(scan, context.loss_scale_of(scan.dump), orders, listing)
            bad = nonfinite_in(record["total"])
            if error_if_nonfinite and bad:
                console.report_finding(f"{scan.dump.path}: NaN or Inf in {counted(bad, 'element')}")
            for key, value in record["total"]["norms"].items() if fail_above is not None else ():
                if math.isnan(value) or value > fail_above or record["total"]["nan"]:
                    console.report_finding(
                        f"{scan.dump.path}: the p={key} norm, {exact(value)}, fails the limit of {fail_above:g}"
                    )
            yield record

    draw = draw_totals if total else partial(draw_norms, many=many, orders=orders)
    out.write(console, dumps_report(records(), console.errors, draw))
