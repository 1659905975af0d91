"""Options that several commands share. Each NamedTuple is a group of flags, which `command.py` expands."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import typer

from gradtool.cli.console import Console
from gradtool.dumps.selection import Selection
from gradtool.engines.choice import DEFAULT_DEVICE_MEMORY, EngineChoice
from gradtool.errors import UsageError
from gradtool.execution.context import ClusterSettings, Context
from gradtool.layers.grouping import Grouping
from gradtool.report.formats import Report
from gradtool.report.listing import Listing


def number_option(
    *flags: str,
    help: str,
    metavar: str = "X",
    accepts: Callable[[float], bool] = lambda _: True,
    must_be: str = "a number",
) -> Any:
    """Makes an option that takes a float. Any value that `accepts` rejects gives "'x' is not <must_be>." """

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if math.isnan(value) or not accepts(value):
            raise typer.BadParameter(f"'{text}' is not {must_be}.")
        return value

    return typer.Option(*flags, help=help, metavar=metavar, parser=parse)


def positive_option(*flags: str, help: str, metavar: str = "X", allows_inf: bool = False) -> Any:
    def accepts(value: float) -> bool:
        return value > 0 and (allows_inf or math.isfinite(value))

    return number_option(*flags, help=help, metavar=metavar, accepts=accepts, must_be="a number above 0")


DUMPS = Annotated[
    list[str],
    typer.Argument(
        metavar="DUMP...",
        help="Saved gradients: safetensors or torch.save files, index files of shards, folders, URLs, or - for stdin.",
    ),
]
ORDERS = Annotated[
    list[float] | None,
    number_option(
        "--p",
        "-p",
        metavar="P",
        help="Order of the norm: 2 is L2, inf is the largest magnitude, 0 counts nonzero entries. Any number "
        "works. Repeatable. [default: 2]",
        must_be="a number, inf or -inf",
    ),
]
FORMAT = Annotated[
    Literal["table", "json", "jsonl", "csv", "tsv"],
    typer.Option("--format", help="A table to read, one JSON document, or rows of JSON, CSV or TSV."),
]
REPORT_FILE = Annotated[
    str | None,
    typer.Option("--output", "-o", metavar="FILE", help="Write the report to this file instead of stdout."),
]
DUMP_FILE = Annotated[
    str, typer.Option("--output", "-o", metavar="OUT", help="The safetensors file to write, or - for stdout.")
]
FORCE = Annotated[
    bool,
    typer.Option(
        "--force", help="Overwrite the output file if it exists. An earlier report needs no --force."
    ),
]
FORCE_DUMP = Annotated[bool, typer.Option("--force", help="Overwrite the output file if it exists.")]
LOSS_SCALE = Annotated[
    float | None,
    positive_option(
        "--loss-scale",
        help="The fp16 loss scale to divide the gradients by. [default: the recorded one, if any]",
    ),
]
INTEGERS = Annotated[
    bool, typer.Option("--integers", help="Include integer and bool tensors, which are otherwise skipped.")
]
GROUP_BY = Annotated[
    Literal["block", "kind"] | None,
    typer.Option(
        help="Merge tensors into a row per numbered block (model.layers.3), or per kind of layer (q_proj, norm)."
    ),
]
GROUP_DEPTH = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="Merge tensors whose names share their first N dot-separated parts."
    ),
]
DEBUG = Annotated[bool, typer.Option("--debug", help="Show a traceback with an error.")]


class Output(NamedTuple):
    """The report's format and destination."""

    form: FORMAT = "table"
    output: REPORT_FILE = None
    force: FORCE = False

    def write(self, console: Console, report: Report) -> None:
        console.write(report, self.form, self.output, force=self.force)


class Inputs(NamedTuple):
    """Which tensors to read, and how to treat the files."""

    include: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB", help="Use only tensors whose whole name matches, as in '*.mlp.*'. Repeatable."
        ),
    ] = None
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Skip tensors whose whole name matches. Repeatable."),
    ] = None
    min_ndim: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="Use only tensors with at least N dimensions.", show_default=False
        ),
    ] = 0
    shards: Annotated[bool, typer.Option("--shards", help="Treat all the files as shards of one dump.")] = (
        False
    )
    salvage: Annotated[
        bool,
        typer.Option(
            "--salvage", help="Use the intact tensors of a damaged dump, and mark the result as partial."
        ),
    ] = False


class Compute(NamedTuple):
    """Where and how to do the arithmetic."""

    device: Annotated[str, typer.Option(metavar="cpu|cuda|cuda:N", help="The device to compute on.")] = "cpu"
    engine: Annotated[
        Literal["native", "torch"] | None,
        typer.Option(
            help="Compute with gradtool's C code, or with torch. [default: native; torch with CUDA]"
        ),
    ] = None
    threads: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=256,
            metavar="N",
            help="Worker threads. [default: one per core, up to 8; 1 in a cluster job; 4 with CUDA]",
        ),
    ] = None
    device_memory: Annotated[int, typer.Option(min=1, metavar="MB", help="Limit on GPU memory.")] = (
        DEFAULT_DEVICE_MEMORY >> 20
    )


class Cluster(NamedTuple):
    """How to spread a scan over several jobs."""

    cluster: Annotated[
        Literal["slurm", "local"] | None,
        typer.Option(help="Split the work over a Slurm job array, or over processes on this machine."),
    ] = None
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Number of jobs. [default: 8 on Slurm, 2 locally]")
    ] = None
    partition: Annotated[str | None, typer.Option(metavar="NAME", help="Slurm partition.")] = None
    account: Annotated[str | None, typer.Option(metavar="NAME", help="Slurm account.")] = None
    time_limit: Annotated[
        int | None, typer.Option(min=1, metavar="MINUTES", help="Time limit of each job. [default: 60]")
    ] = None
    memory: Annotated[
        int | None, typer.Option(min=1, metavar="MB", help="Memory of each Slurm job. [default: estimated]")
    ] = None
    sbatch: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=VALUE]", help="Another sbatch option, such as qos=high. Repeatable."),
    ] = None
    work_dir: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER",
            help="Folder for the jobs' logs and results. All nodes must see it. [default: in gradtool's cache]",
        ),
    ] = None

    def settings(self) -> ClusterSettings | None:
        if self.cluster is None:
            if given := [name for name, value in self._asdict().items() if value is not None]:
                raise UsageError(f"--{given[0].replace('_', '-')} needs --cluster")
            return None
        return ClusterSettings(
            self.cluster,
            self.jobs or (8 if self.cluster == "slurm" else 2),
            self.partition,
            self.account,
            self.time_limit,
            self.work_dir,
            self.memory,
            tuple(self.sbatch or ()),
        )


def grouping_of(group_by: Literal["block", "kind"] | None, group_depth: int | None) -> Grouping | None:
    if group_by and group_depth:
        raise UsageError("give either --group-by or --group-depth, not both")
    return group_by or group_depth


class Rows(NamedTuple):
    """Which tensors get a row, and in what order."""

    top: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Show only the first N rows. The total still covers all tensors."
        ),
    ] = None
    sort: Annotated[
        Literal["order", "name", "norm", "numel", "nonfinite"] | None,
        typer.Option(
            help="Sort the rows; 'order' is the model's, if recorded. [default: order; norm with --top]"
        ),
    ] = None
    group_by: GROUP_BY = None
    group_depth: GROUP_DEPTH = None

    def listing(self, console: Console, *, overview: bool) -> Listing:
        """Returns the chosen sorting and grouping. Warns that they have no effect on a table with a row per dump."""
        if overview and self != Rows():
            console.notify(
                "a table of several dumps has no tensor rows to sort or group; add --format csv, or give one dump"
            )
        return Listing(self.sort, self.top, grouping_of(self.group_by, self.group_depth))


def context_of(
    console: Console,
    inputs: Inputs,
    compute: Compute | None = None,
    cluster: Cluster | None = None,
    *,
    loss_scale: float | None = None,
    integers: bool = False,
) -> Context:
    """Checks the options, and makes the Context in which a command reads and computes."""
    device, engine, threads, megabytes = compute or Compute()
    choice = EngineChoice(engine, device, threads, megabytes << 20)
    choice.check()
    selection = Selection(tuple(inputs.include or ()), tuple(inputs.exclude or ()), inputs.min_ndim, integers)
    context = Context(
        console, choice, selection, inputs.salvage, loss_scale, cluster.settings() if cluster else None
    )
    # A missing cluster or GPU is an error even if every result is cached.
    if context.cluster:
        from gradtool.execution.schedulers import require_cluster

        require_cluster(context.cluster)
    elif device != "cpu":
        _ = context.runner
    return context
