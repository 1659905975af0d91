from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from gradtool.cli.console import Console
from gradtool.cli.options import Output
from gradtool.cli.post_mortem import COLUMN, HTML, check_outputs, columns_of, refuse_to_overwrite
from gradtool.cli.report_file import save_report
from gradtool.errors import DumpError

if TYPE_CHECKING:
    from gradtool.comparison.reading import ReadRun


def compare(
    console: Console,
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...", help="Each run's folder, journal or log; or one folder that holds the runs."
        ),
    ],
    *,
    column: COLUMN = None,
    html: HTML = None,
    out: Output,
) -> None:
    """Finds where two runs first differ, or which runs of a sweep failed. Exits 1 if two runs differ.

    For two runs it names the first step and the first thing that differs by more than rounding: the starting weights,
    the batch, a module's output, the loss, the gradient or the update. From logs alone it finds only the step.

    \b
    Examples:
      gradtool run -o one --steps 20 -- python train.py
      gradtool run -o two --steps 20 -- torchrun --nproc-per-node 2 train.py
      gradtool compare one two
      gradtool compare sweep/ --html sweep.html
    """
    from gradtool.comparison.reading import read_runs
    from gradtool.report.comparison import compared
    from gradtool.report.comparison_output import compare_report

    check_outputs(html, out.output, paths)

    def checked() -> Iterator["ReadRun"]:
        for found in read_runs(console, paths, columns_of(column or [])):
            for error in found.errors:
                console.fail(error)
            refuse_to_overwrite(
                [html, out.output], [one.path for one in found.run.inputs] if found.run else []
            )
            yield found

    comparison = compared(checked())
    console.found = comparison.parting is not None
    if comparison.error:
        console.fail(DumpError(comparison.runs[1].path, comparison.error))
    if html:
        from gradtool.report.page.comparison import render_comparison

        save_report(
            html, render_comparison(comparison, console.notices, len(console.errors)), force=out.force
        )
    out.write(console, compare_report(comparison, console.errors))
