import math
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import typer

from gradtool.cli.console import Console
from gradtool.cli.options import (
    DUMPS,
    FORMAT,
    LOSS_SCALE,
    Compute,
    Inputs,
    context_of,
    number_option,
    positive_option,
)
from gradtool.dumps.discovery import discover, discover_one
from gradtool.errors import UsageError
from gradtool.ops.clip import ClipSettings
from gradtool.ops.clip_run import clip_sources
from gradtool.ops.destination import Destination
from gradtool.report.clip import clip_record, draw_clip
from gradtool.report.dumps import dumps_report
from gradtool.report.formats import StreamedRecord
from gradtool.storage.writer import is_stdout
from gradtool.strategies import (
    AGC,
    Adaptive,
    AutoClip,
    ClipperStats,
    GlobalNorm,
    PerTensorNorm,
    Strategy,
    ValueClip,
    ZClip,
)


class Rule(NamedTuple):
    """The flags that choose a clipping strategy."""

    max_norm: Annotated[
        float | None,
        positive_option(
            "--max-norm",
            help="Scale the gradients so that their joint norm is at most X. With ema or zclip, a cap on the limit.",
            allows_inf=True,
        ),
    ] = None
    p: Annotated[
        float | None,
        positive_option("--p", "-p", metavar="P", help="Order of the norm. [default: 2]", allows_inf=True),
    ] = None
    per_tensor: Annotated[
        bool, typer.Option("--per-tensor", help="Apply --max-norm to each tensor separately.")
    ] = False
    max_value: Annotated[float | None, number_option("--max-value", help="Clamp each entry to [-X, X].")] = (
        None
    )
    min_value: Annotated[
        float | None, number_option("--min-value", help="With --max-value, a different lower bound.")
    ] = None
    agc: Annotated[
        float | None,
        positive_option(
            "--agc", help="Adaptive gradient clipping: limit each row to X times its weights' norm."
        ),
    ] = None
    weights: Annotated[str | None, typer.Option(metavar="FILE", help="The model's weights, for --agc.")] = (
        None
    )
    adaptive: Annotated[
        Literal["ema", "autoclip", "zclip"] | None,
        typer.Option(
            help="Set each step's limit from the norms so far: 1.5 times their moving average (ema), a percentile "
            "(autoclip), or by z-score (zclip)."
        ),
    ] = None
    momentum: Annotated[
        float | None,
        number_option(
            "--momentum", help="Decay of the moving average. [default: 0.9 for ema, 0.97 for zclip]"
        ),
    ] = None
    percentile: Annotated[
        float | None, number_option("--percentile", help="The percentile for autoclip. [default: 10]")
    ] = None

    def strategy(self) -> Strategy:
        momentum: dict[str, Any] = {} if self.momentum is None else {"momentum": self.momentum}
        if self.adaptive == "autoclip":
            self._allow_only("adaptive", "percentile")
            return AutoClip() if self.percentile is None else AutoClip(self.percentile)
        if self.adaptive:
            self._allow_only("adaptive", "momentum", "max_norm")
            if self.adaptive == "ema":
                return Adaptive(self.max_norm, **momentum)
            return ZClip(max_norm=self.max_norm or ZClip.max_norm, **momentum)
        if self.agc is not None:
            self._allow_only("agc", "weights")
            if self.weights is None:
                raise UsageError("--agc needs --weights FILE")
            return AGC(self.agc)
        if self.max_norm is not None:
            self._allow_only("max_norm", "per_tensor", "p")
            return (PerTensorNorm if self.per_tensor else GlobalNorm)(self.max_norm, self.p or 2.0)
        if self.max_value is None:
            raise UsageError("choose a clipping rule: --max-norm, --max-value, --agc or --adaptive")
        self._allow_only("max_value", "min_value", "p")
        low = -self.max_value if self.min_value is None else self.min_value
        if not low < self.max_value or (math.isinf(low) and math.isinf(self.max_value)):
            raise UsageError(
                f"cannot clip to the range {low + 0:g} to {self.max_value:g}; "
                "the minimum must be below the maximum, and at least one must be finite"
            )
        return ValueClip(low, self.max_value)

    def _allow_only(self, *allowed: str) -> None:
        """Raises if any clipping flag is given but the allowed ones, the first of which names the strategy."""
        for name, value in self._asdict().items():
            if value is not None and value is not False and name not in allowed:
                rule = f"adaptive {self.adaptive}" if self.adaptive else allowed[0]
                raise UsageError(f"--{name} does not go with --{rule}".replace("_", "-"))


def clip(
    console: Console,
    dumps: DUMPS,
    *,
    rule: Rule,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="Write the clipped gradients to a file, to stdout (-), or to a folder for shards or several dumps.",
        ),
    ] = None,
    in_place: Annotated[
        bool, typer.Option("--in-place", help="Replace the input files, atomically.")
    ] = False,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Overwrite existing output. Also allows --in-place on shards without file locks."
        ),
    ] = False,
    nonfinite: Annotated[
        Literal["refuse", "zero", "keep"],
        typer.Option(
            help="If a dump holds NaN or Inf: skip it and exit 1, set them to 0, or leave them as they are."
        ),
    ] = "refuse",
    rounding: Annotated[
        Literal["zero", "nearest"],
        typer.Option(
            help="Round toward zero, so the stored norm is within the limit, or to nearest as torch does."
        ),
    ] = "zero",
    form: FORMAT = "table",
    inputs: Inputs,
    loss_scale: LOSS_SCALE = None,
    compute: Compute,
) -> None:
    """Clip saved gradients, or preview what clipping would do.

    Choose one rule: --max-norm, --max-value, --agc or --adaptive. Nothing is written without -o or --in-place. The
    joint norm is that of all tensors together, as in torch's clip_grad_norm_.

    \b
    Examples:
      gradtool clip dump.safetensors --max-norm 1
      gradtool clip dump.safetensors --max-norm 1 -o clipped.safetensors
      gradtool clip checkpoint/ --max-value 0.5 --in-place
      gradtool clip run/ --adaptive autoclip
    """
    strategy, writes = rule.strategy(), in_place or output is not None
    if in_place and output is not None:
        raise UsageError("give either -o or --in-place, not both")
    if inputs.salvage and writes:
        raise UsageError(
            "clip cannot write with --salvage; first save the intact tensors with "
            "`gradtool combine DUMP --salvage --scale 1 -o OUT`"
        )
    context = context_of(console, inputs, compute, loss_scale=loss_scale)
    settings = ClipSettings(strategy, rule.p or 2.0, nonfinite, rounding == "nearest")
    if isinstance(strategy, AGC) and rule.weights:
        from gradtool.ops.agc_limits import AGCLimits  # imported late, since only this rule needs numpy

        settings = settings._replace(
            units=AGCLimits(strategy, context.open(discover_one(rule.weights), seekable=True))
        )
    sources = discover(dumps, shards=inputs.shards, notify=console.notify)
    destination = Destination(output, sources, force=force, also_read=rule.weights) if writes else None
    stats = ClipperStats()

    def records() -> Iterator[StreamedRecord]:
        nonlocal stats
        for report in console.successes(clip_sources(context, sources, settings, destination)):
            console.found |= report.refused
            stats = stats.after([tensor.result for tensor in report.tensors])
            yield clip_record(report)

    draw = partial(draw_clip, many=len(sources) > 1, stats=lambda: stats)
    # Write every dump before reporting any, so that a closed pipe cannot leave a run half clipped.
    done = iter(list(records())) if writes else records()
    report = dumps_report(done, console.errors, draw, stats=lambda: asdict(stats))
    console.write(report, form, to_stderr=is_stdout(output))
