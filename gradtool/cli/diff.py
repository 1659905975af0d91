import math
from typing import Annotated, Any, Literal

import typer

from gradtool.cli.console import Console
from gradtool.cli.options import (
    GROUP_BY,
    GROUP_DEPTH,
    INTEGERS,
    Compute,
    Inputs,
    Output,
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

# TF32 has as many mantissa bits as f16.
_PRECISION_NAMES = {"fp64": "f64", "fp32": "f32", "fp16": "f16", "tf32": "f16"}


def _parse_precision(text: str) -> Precision:
    wanted = _PRECISION_NAMES.get(text.lower(), text.lower())
    for precision in PRECISIONS:
        if precision.name == wanted:
            return precision._replace(name="tf32") if text.lower() == "tf32" else precision
    raise UsageError(f"--precision must be one of f64, f32, tf32, f16 and bf16, not '{text}'")


def _tolerance_option(flag: str, help: str) -> Any:
    return number_option(
        flag, help=help, accepts=lambda value: 0 <= value < math.inf, must_be="a number of 0 or more"
    )


def diff(
    console: Console,
    a: Annotated[
        str, typer.Argument(metavar="A", help="Saved gradients: a file, a folder of shards, or a URL.")
    ],
    b: Annotated[str, typer.Argument(metavar="B", help="The dump to compare it with.")],
    *,
    rtol: Annotated[
        float | None,
        _tolerance_option("--rtol", "Relative tolerance: entries agree if |a - b| <= atol + rtol * |b|."),
    ] = None,
    atol: Annotated[
        float | None, _tolerance_option("--atol", "Absolute tolerance. Both default to 0.")
    ] = None,
    norm_rtol: Annotated[
        float | None,
        _tolerance_option("--norm-rtol", "A whole tensor also agrees if norm(a - b) <= X * its larger norm."),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="f64|f32|tf32|f16|bf16",
            help="The lowest precision that either dump was computed in, which sets how much counts as rounding. "
            "[default: inferred from the values]",
        ),
    ] = None,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="Show only the first N rows.")] = None,
    sort: Annotated[
        Literal["worst", "order", "name"],
        typer.Option(help="Sort the rows by largest difference, in the model's order, or by name."),
    ] = "worst",
    group_by: GROUP_BY = None,
    group_depth: GROUP_DEPTH = None,
    out: Output,
    inputs: Inputs,
    integers: INTEGERS = False,
    loss_scale: Annotated[
        list[float] | None,
        positive_option(
            "--loss-scale",
            help="The fp16 loss scale to divide out: once for both dumps, or for A and then B.",
        ),
    ] = None,
    compute: Compute,
) -> None:
    """Compare two dumps of gradients, tensor by tensor.

    It says whether they differ only by rounding, by a constant factor, or from some layer on. They may have different
    dtypes, shardings and name prefixes. Exits 1 unless they are equal, or within the tolerance that you give.

    In CI, prefer --norm-rtol, since per-entry tolerances fail for entries near 0. 1e-3 suits f32. For bf16, run
    `--norm-rtol 0` on a pair that you trust, and take twice the value that it prints.

    \b
    Examples:
      gradtool diff f32.safetensors bf16.safetensors
      gradtool diff before.safetensors after.safetensors --group-by block --sort order
      gradtool diff eager_f32.safetensors sdpa_f32.safetensors --norm-rtol 1e-3
    """
    if loss_scale and len(loss_scale) > 2:
        raise UsageError("give --loss-scale once for both dumps, or once for each")
    listing = Listing(sort, top, grouping_of(group_by, group_depth))
    declared = None if precision is None else _parse_precision(precision)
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
    out.write(console, diff_report(comparison, relation, listing, has_tolerance=has_tolerance))
