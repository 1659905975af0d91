import math
from enum import Enum
from typing import Annotated, Any

import typer

from gradtool.cli.console import Console
from gradtool.cli.options import (
    FORCE,
    FORMAT,
    GROUP_BY,
    GROUP_DEPTH,
    INTEGERS,
    REPORT_FILE,
    Compute,
    Format,
    Inputs,
    context_of,
    grouping_of,
    number_option,
    positive_option,
)
from gradtool.dumps.discovery import discover_one
from gradtool.engines.difference import Tolerance
from gradtool.errors import UsageError
from gradtool.ops.compare import compare
from gradtool.ops.relation.precisions import PRECISIONS, Precision
from gradtool.ops.relation.verdict import relation_of
from gradtool.report.diff import diff_report
from gradtool.report.listing import Listing

# TF32 has the significant bits of f16.
_PRECISION_NAMES = {"fp64": "f64", "fp32": "f32", "fp16": "f16", "tf32": "f16"}


class DiffSort(str, Enum):
    worst = "worst"
    order = "order"
    name_ = "name"


def _precision(text: str) -> Precision:
    wanted = _PRECISION_NAMES.get(text.lower(), text.lower())
    for precision in PRECISIONS:
        if precision.name == wanted:
            return precision._replace(name="tf32") if text.lower() == "tf32" else precision
    raise UsageError(f"--precision is one of f64, f32, tf32, f16 and bf16, not '{text}'")


def _tolerance(flag: str, help: str) -> Any:
    return number_option(
        flag, help=help, accepts=lambda value: 0 <= value < math.inf, must_be="a number of 0 or more"
    )


def diff(
    console: Console,
    a: Annotated[str, typer.Argument(metavar="A", help="A dump.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The dump to compare it with.")],
    *,
    rtol: Annotated[
        float | None, _tolerance("--rtol", "Entries agree if |a - b| <= atol + rtol * |b|.")
    ] = None,
    atol: Annotated[float | None, _tolerance("--atol", "See --rtol. Both are 0 unless given.")] = None,
    norm_rtol: Annotated[
        float | None,
        _tolerance(
            "--norm-rtol", "A tensor also agrees if the norm of a - b is at most this share of its norm."
        ),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="f64|f32|tf32|f16|bf16",
            help="The coarsest that either side was computed in, for the verdict. [default: what the values show]",
        ),
    ] = None,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the first N rows.")] = None,
    sort: Annotated[DiffSort, typer.Option(help="order is as recorded, or else by name.")] = DiffSort.worst,
    group_by: GROUP_BY = None,
    group_depth: GROUP_DEPTH = None,
    form: FORMAT = Format.table,
    output: REPORT_FILE = None,
    force: FORCE = False,
    inputs: Inputs,
    integers: INTEGERS = False,
    loss_scale: Annotated[
        list[float] | None,
        positive_option("--loss-scale", help="Divide by this. Give it twice for A and then B."),
    ] = None,
    compute: Compute,
) -> None:
    """Compare two dumps, and say if they differ by rounding, by a factor, or from which layer.

    They may differ in dtypes, shardings and name prefixes. Exits 1 unless they are equal, or within the tolerance.

    No tolerance by entry suits bf16, and the one by norm depends on the model. On a pair that you trust,
    `--norm-rtol 0` prints the least that passes.

    \b
    Examples:
      gradtool diff f32.safetensors bf16.safetensors
      gradtool diff before.safetensors after.safetensors --group-by block --sort order
      gradtool diff eager_f32.safetensors sdpa_f32.safetensors --norm-rtol 1e-3
    """
    if loss_scale and len(loss_scale) > 2:
        raise UsageError("give --loss-scale once for both dumps, or once for each")
    listing = Listing(sort.value, top, grouping_of(group_by, group_depth))
    declared = None if precision is None else _precision(precision)
    context = context_of(console, inputs, compute, integers=integers)
    first, second = (
        context.open(discover_one(path, shards=inputs.shards, notify=console.notify), seekable=True)
        for path in (a, b)
    )
    scales = (
        (loss_scale[0], loss_scale[-1])
        if loss_scale
        else (context.loss_scale_of(first), context.loss_scale_of(second))
    )
    comparison = compare(context, first, second, Tolerance(rtol or 0.0, atol or 0.0), scales)
    relation = relation_of(comparison, declared)
    if norm_rtol is not None:
        comparison = comparison.forgiving(norm_rtol)
    console.found = not comparison.within_tolerance
    has_tolerance = (rtol, atol, norm_rtol) != (None, None, None)
    console.write(
        diff_report(comparison, relation, listing, has_tolerance=has_tolerance),
        form.value,
        output,
        force=force,
    )
