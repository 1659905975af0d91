import math
from collections.abc import Iterator
from dataclasses import asdict
from enum import Enum
from functools import partial
from typing import Annotated, Any, NamedTuple

import typer

from gradtool.cli.console import Console
from gradtool.cli.options import (
    DUMPS,
    FORMAT,
    LOSS_SCALE,
    Compute,
    Format,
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


class AdaptiveRule(str, Enum):
    ema = "ema"
    autoclip = "autoclip"
    zclip = "zclip"


class Nonfinite(str, Enum):
    refuse = "refuse"
    zero = "zero"
    keep = "keep"


class Rounding(str, Enum):
    zero = "zero"
    nearest = "nearest"


def _above_zero(*flags: str, help: str, metavar: str = "X") -> Any:
    return number_option(
        *flags, help=help, metavar=metavar, accepts=lambda value: value > 0, must_be="a number above 0"
    )


def _any_number(*flags: str, help: str) -> Any:
    return number_option(*flags, help=help, accepts=lambda _: True, must_be="a number")


class Rule(NamedTuple):
    max_norm: Annotated[
        float | None,
        _above_zero(
            "--max-norm", help="Scale the dump to at most this joint norm. With ema or zclip, a ceiling."
        ),
    ] = None
    p: Annotated[
        float | None, _above_zero("--p", "-p", metavar="P", help="Order of the norm. [default: 2]")
    ] = None
    per_tensor: Annotated[
        bool, typer.Option("--per-tensor", help="Apply --max-norm to each tensor by itself.")
    ] = False
    max_value: Annotated[float | None, _any_number("--max-value", help="Clamp each entry to [-X, X].")] = None
    min_value: Annotated[
        float | None, _any_number("--min-value", help="The lower bound, for an uneven range.")
    ] = None
    agc: Annotated[
        float | None, positive_option("--agc", help="Clip each row to X times the norm of its weights.")
    ] = None
    weights: Annotated[str | None, typer.Option(metavar="FILE", help="The weights, for --agc.")] = None
    adaptive: Annotated[AdaptiveRule | None, typer.Option(help="Learn the limit from the steps so far.")] = (
        None
    )
    momentum: Annotated[
        float | None, _any_number("--momentum", help="For ema and zclip. [default: 0.9 and 0.97]")
    ] = None
    percentile: Annotated[float | None, _any_number("--percentile", help="For autoclip. [default: 10]")] = (
        None
    )

    def strategy(self) -> Strategy:
        momentum: dict[str, Any] = {} if self.momentum is None else {"momentum": self.momentum}
        if self.adaptive is AdaptiveRule.autoclip:
            self._only("adaptive", "percentile")
            return AutoClip() if self.percentile is None else AutoClip(self.percentile)
        if self.adaptive:
            self._only("adaptive", "momentum", "max_norm")
            if self.adaptive is AdaptiveRule.ema:
                return Adaptive(self.max_norm, **momentum)
            return ZClip(max_norm=self.max_norm or ZClip.max_norm, **momentum)
        if self.agc is not None:
            self._only("agc", "weights")
            if self.weights is None:
                raise UsageError("--agc needs --weights FILE")
            return AGC(self.agc)
        if self.max_norm is not None:
            self._only("max_norm", "per_tensor", "p")
            return (PerTensorNorm if self.per_tensor else GlobalNorm)(self.max_norm, self.p or 2.0)
        if self.max_value is None:
            raise UsageError("give a rule: --max-norm, --max-value, --agc or --adaptive")
        self._only("max_value", "min_value", "p")
        low = -self.max_value if self.min_value is None else self.min_value
        if not low < self.max_value or (math.isinf(low) and math.isinf(self.max_value)):
            raise UsageError(
                f"the range to clip to, {low + 0:g} to {self.max_value:g}, must be wider than a point and have an end"
            )
        return ValueClip(low, self.max_value)

    def _only(self, *allowed: str) -> None:
        for name, value in self._asdict().items():
            if value is not None and value is not False and name not in allowed:
                rule = f"adaptive {self.adaptive.value}" if self.adaptive else allowed[0]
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
            help="Write the result: a file, - for stdout, or a folder for shards or a run.",
        ),
    ] = None,
    in_place: Annotated[bool, typer.Option("--in-place", help="Replace the input.")] = False,
    force: Annotated[
        bool,
        typer.Option("--force", help="Replace output that exists; clip shards in place where locks fail."),
    ] = False,
    nonfinite: Annotated[
        Nonfinite, typer.Option(help="For NaN and Inf: write nothing and exit 1, zero them, or keep them.")
    ] = Nonfinite.refuse,
    rounding: Annotated[
        Rounding, typer.Option(help="Toward zero keeps the stored norm under the limit; nearest is torch's.")
    ] = Rounding.zero,
    form: FORMAT = Format.table,
    inputs: Inputs,
    loss_scale: LOSS_SCALE = None,
    compute: Compute,
) -> None:
    """Report what clipping does; write the result when asked.

    \b
    Examples:
      gradtool clip dump.safetensors --max-norm 1
      gradtool clip dump.safetensors --max-norm 1 -o clipped.safetensors
      gradtool clip checkpoint/ --max-value 0.5 --in-place
      gradtool clip run/ --adaptive autoclip
    """
    strategy, writes = rule.strategy(), in_place or output is not None
    if in_place and output is not None:
        raise UsageError("give either -o or --in-place")
    if inputs.salvage and writes:
        raise UsageError(
            "with --salvage, clip only reports; `gradtool combine DUMP --salvage --scale 1 -o OUT` makes a whole file"
        )
    context = context_of(console, inputs, compute, loss_scale=loss_scale)
    settings = ClipSettings(strategy, rule.p or 2.0, nonfinite.value, rounding is Rounding.nearest)
    if isinstance(strategy, AGC) and rule.weights:
        from gradtool.ops.unit_limits import UnitLimits  # needs numpy, which the other rules do without

        settings = settings._replace(
            units=UnitLimits(strategy, context.open(discover_one(rule.weights), seekable=True))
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
    # All is written before any is reported, so that a closed pipe cannot leave a run half done.
    done = iter(list(records())) if writes else records()
    report = dumps_report(done, console.errors, draw, stats=lambda: asdict(stats))
    console.write(report, form.value, to_stderr=is_stdout(output))
