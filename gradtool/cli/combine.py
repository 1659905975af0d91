import math
from typing import Annotated

import typer

from gradtool.cli.console import Console
from gradtool.cli.options import (
    DUMP_FILE,
    DUMPS,
    FORCE_DUMP,
    FORMAT,
    LOSS_SCALE,
    Compute,
    Inputs,
    context_of,
)
from gradtool.dtypes import DTYPES, DType
from gradtool.dumps.discovery import discover
from gradtool.errors import UsageError
from gradtool.names import counted
from gradtool.ops import combine as combining
from gradtool.ops.destination import refuse_overwriting_pickled
from gradtool.report.combine import combine_report
from gradtool.storage.writer import is_stdout, refuse_existing, refuse_url

_FLOATS = [dtype for dtype in DTYPES.values() if dtype.kind == "float"]
_SHORT_NAMES = {"fp64": "f64", "fp32": "f32", "fp16": "f16", "half": "f16"}


def _parse_scale(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        value = float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not math.isfinite(value):
        raise typer.BadParameter(f"'{text}' is not a finite number or fraction.")
    return value


def _parse_dtype(text: str) -> DType:
    wanted = _SHORT_NAMES.get(text.lower(), text.lower())
    for dtype in _FLOATS:
        if wanted in (dtype.name.lower(), dtype.torch_name):
            return dtype
    raise UsageError(f"--dtype must be one of {', '.join(dtype.name for dtype in _FLOATS)}, not '{text}'")


def combine(
    console: Console,
    dumps: DUMPS,
    *,
    output: DUMP_FILE,
    scale: Annotated[
        list[float] | None,
        typer.Option(
            metavar="X",
            parser=_parse_scale,
            help="A factor, such as -1 or 1/8. Give one for each input, in order.",
        ),
    ] = None,
    mean: Annotated[bool, typer.Option("--mean", help="Average the inputs.")] = False,
    unscale: Annotated[
        bool,
        typer.Option(
            "--unscale/--no-unscale",
            help="First divide each input by its recorded loss scale, or use its values as stored.",
        ),
    ] = True,
    dtype: Annotated[
        str | None,
        typer.Option(
            "--dtype", metavar="DTYPE", help="The output's dtype, such as F32 or BF16. [default: as input]"
        ),
    ] = None,
    force: FORCE_DUMP = False,
    form: FORMAT = "table",
    inputs: Inputs,
    loss_scale: LOSS_SCALE = None,
    compute: Compute,
) -> None:
    """Add, average, subtract or rescale dumps, and write the result.

    The inputs must have the same tensors and shapes. Each is multiplied by its --scale, and they are summed in float64
    and rounded once. Exits 1 if a value overflows the output's dtype.

    \b
    Examples:
      gradtool combine rank*.safetensors --mean -o mean.safetensors
      gradtool combine step_2.safetensors step_1.safetensors --scale 1 --scale -1 -o change.safetensors
      gradtool combine a.safetensors b.safetensors --scale .25 --scale .75 -o mix.safetensors
      gradtool combine scaled.safetensors --scale 1/65536 --no-unscale --dtype F32 -o true.safetensors
    """
    if bool(scale) == mean:
        raise UsageError("give either one --scale for each input, or --mean")
    if not unscale and loss_scale:
        raise UsageError("--no-unscale uses the values as stored, so it takes no --loss-scale")
    stored = _parse_dtype(dtype) if dtype else None
    refuse_url(output)
    if not force:
        refuse_existing(output)
    context = context_of(console, inputs, compute, loss_scale=loss_scale)
    # Discover each path separately, since the scales follow the order on the command line.
    sources = (
        discover(dumps, shards=True)
        if inputs.shards
        else [source for path in dumps for source in discover([path], notify=console.notify)]
    )
    opened = [context.open(source, seekable=True) for source in sources]
    for dump in opened:
        refuse_overwriting_pickled(dump, output)
    if scale and len(scale) != len(opened):
        raise UsageError(
            f"give one --scale for each input: {counted(len(opened), 'input')}, {counted(len(scale), 'scale')}"
        )
    recipe = combining.CombineSettings(
        scale or [1.0] * len(opened), len(opened) if mean else 1, stored, unscale
    )
    combination = combining.combine(context, opened, recipe, output, force=force)
    console.found = any(combined.overflowed for _, combined in combination.tensors)
    console.write(combine_report(combination), form, to_stderr=is_stdout(output))
