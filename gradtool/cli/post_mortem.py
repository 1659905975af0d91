"""What `timeline`, `diagnose` and `compare` share: their options, reading the run, diagnosing it, and the HTML page."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import typer

from gradtool.cli.console import Console
from gradtool.cli.report_file import refuse_data_file, save_report
from gradtool.dumps.roles import Role
from gradtool.errors import UsageError
from gradtool.execution.context import Context

if TYPE_CHECKING:
    from gradtool.report.diagnosis import Diagnosis
    from gradtool.runs.run import Run

RUN = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="RUN...", help="Any mix of an output folder, a log, a journal, checkpoints and dumps."
    ),
]
COLUMN = Annotated[
    list[str] | None,
    typer.Option(
        metavar="WHAT=NAME",
        help="Which column of the log holds loss, step, grad_norm, lr or loss_scale, as in loss=train/mse. Repeatable.",
    ),
]
HTML = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Also write the result as one HTML page that works offline."),
]


class RunOptions(NamedTuple):
    log: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Read this training log, and not the one found in the folder; - for stdin."
        ),
    ] = None
    column: COLUMN = None
    role: Annotated[
        Literal["gradients", "weights"] | None,
        typer.Option(help="Whether the dumps hold gradients or weights. [default: detected from the files]"),
    ] = None
    all_checkpoints: Annotated[
        bool,
        typer.Option(
            "--all-checkpoints",
            help="Read every checkpoint, not only those needed to choose one to resume from.",
        ),
    ] = False
    html: HTML = None
    order: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="A file of tensor names or prefixes in forward order, one on each line."
        ),
    ] = None
    set: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Change a threshold of the diagnosis. Repeatable."),
    ] = None
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Read every dump again, and write nothing to the cache.")
    ] = False


class PostMortem:
    """Reads and diagnoses the training run named on the command line. Checks the options before any slow reading."""

    def __init__(
        self,
        console: Console,
        context: Context,
        paths: Sequence[str] | None,
        options: RunOptions,
        output: str | None,
        *,
        force: bool,
        shards: bool,
        norm_orders: Sequence[float] = (),
    ) -> None:
        from gradtool.diagnosis.thresholds import thresholds_from
        from gradtool.runs.order_file import read_order
        from gradtool.runs.reading import RunReader, RunSettings

        self._console, self._html, self._paths = console, options.html, paths or []
        self._force = force
        if not paths and not options.log:
            raise UsageError("give a run: its output folder, log, journal or dumps")
        self._written = options.html, output
        check_outputs(*self._written, [*self._paths, *filter(None, (options.log, options.order))])
        self.title = " ".join(self._paths) or str(options.log)
        self.thresholds = thresholds_from(options.set or ())
        settings = RunSettings(
            options.log,
            columns_of(options.column or []),
            Role(options.role) if options.role else None,
            read_order(options.order) if options.order else None,
            norm_orders,
            shards,
            not options.no_cache,
            options.all_checkpoints,
        )
        self._reader = RunReader(context, self._paths, settings)

    def read(self, *, live: bool = False) -> "Run":
        run, errors = self._reader.read(live=live)
        for error in errors:
            self._console.fail(error)
        if self._html and run.is_empty and os.path.exists(self._html):
            self._console.notify(f"no page was written, so {self._html} is not about this run")
        refuse_to_overwrite(self._written, [source.path for source in run.inputs if source.role == "log"])
        return run

    def diagnose(self, run: "Run") -> "Diagnosis":
        """Diagnoses the run, and writes the page if `--html` was given."""
        from gradtool.examination import examine
        from gradtool.report.diagnosis import build_diagnosis

        diagnosis = build_diagnosis(run, examine(run, self.thresholds), partial=bool(self._console.errors))
        if self._html:
            from gradtool.report.page.diagnosis import render_page

            page = render_page(self.title, run, diagnosis, self._console.notices, len(self._console.errors))
            save_report(self._html, page, force=self._force)
        return diagnosis


def check_outputs(html: str | None, output: str | None, inputs: Sequence[str]) -> None:
    for written in filter(None, (html, output)):
        refuse_data_file(written)
    refuse_to_overwrite((html, output), inputs)


def refuse_to_overwrite(outputs: Sequence[str | None], inputs: Sequence[str]) -> None:
    for written in filter(None, outputs):
        if os.path.realpath(written) in map(os.path.realpath, inputs):
            raise UsageError(f"{written} is an input; name another file to write")


def columns_of(assignments: Sequence[str]) -> dict[str, str]:
    if bare := [assignment for assignment in assignments if "=" not in assignment]:
        raise UsageError(f"--column takes WHAT=NAME, as in --column loss={bare[0]}")
    return {what.strip(): name for what, _, name in (assignment.partition("=") for assignment in assignments)}
