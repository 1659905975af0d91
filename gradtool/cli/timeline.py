import math
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from gradtool.cli.console import Console
from gradtool.cli.options import (
    GROUP_BY,
    GROUP_DEPTH,
    LOSS_SCALE,
    ORDERS,
    Cluster,
    Compute,
    Inputs,
    Output,
    context_of,
    grouping_of,
    positive_option,
)
from gradtool.cli.post_mortem import RUN, PostMortem, RunOptions
from gradtool.errors import DumpError, UsageError
from gradtool.names import counted
from gradtool.report.dumps import Orders

if TYPE_CHECKING:
    from gradtool.runs.run import Run

_POLL_SECONDS = 1.0


def timeline(
    console: Console,
    paths: RUN = None,
    *,
    p: ORDERS = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep watching for new steps, until Ctrl-C.")
    ] = False,
    all_steps: Annotated[
        bool,
        typer.Option(
            "--all-steps", help="List every step, even in a terminal, and those without gradients too."
        ),
    ] = False,
    max_norm: Annotated[
        float | None,
        positive_option("--max-norm", help="Report the share of steps that this norm limit would clip."),
    ] = None,
    group_by: GROUP_BY = None,
    group_depth: GROUP_DEPTH = None,
    options: RunOptions,
    out: Output,
    inputs: Inputs,
    loss_scale: LOSS_SCALE = None,
    compute: Compute,
    cluster: Cluster,
) -> None:
    """Plot and list a run's loss and gradient norm, step by step.

    With a journal or dumps, each step also has its NaN and Inf counts, and the tensor whose gradient norm changed most.
    It ends with percentiles of the norm, to help choose a clipping limit. In a terminal, a long table is cut to its
    notable steps.

    \b
    Examples:
      gradtool timeline trainer_state.json
      gradtool timeline run/ --max-norm 1
      gradtool timeline run/ --group-by block --format csv
      gradtool timeline run/ --follow
      gradtool timeline run/ --cluster slurm --jobs 64 --html run.html
    """
    if follow and (out.form == "json" or out.output or options.html or cluster.cluster or max_norm):
        raise UsageError(
            "--follow never ends, so it cannot be used with --format json (use jsonl), -o, --html, --max-norm "
            "or --cluster"
        )
    grouping = grouping_of(group_by, group_depth)
    if grouping and follow and out.form == "table":
        raise UsageError(
            "a table of groups needs the whole run; with --follow, add --format jsonl, csv or tsv"
        )
    if grouping and not set(p or ()) <= {0, 1, 2, math.inf}:
        raise UsageError(
            "groups support only p = 0, 1, 2 and inf, since a run keeps no other per-tensor norms"
        )
    from gradtool.report.clip_limit import clipping_record, clipping_sentences
    from gradtool.report.timeline import TimelineView, timeline_report

    context, orders = context_of(console, inputs, compute, cluster, loss_scale=loss_scale), Orders(p)
    post_mortem = PostMortem(
        console,
        context,
        paths,
        options,
        out.output,
        force=out.force,
        shards=inputs.shards,
        norm_orders=orders.summed,
    )

    def watch() -> Iterator["Run"]:
        while True:
            yield post_mortem.read(live=True)
            console.rest()
            sys.stdout.flush()
            time.sleep(_POLL_SECONDS)

    runs: Iterable[Run] = watch()
    intervals, clipping, lists_logged = [], None, all_steps
    if not follow:
        run = post_mortem.read()
        named = [
            source.path for source in run.inputs if source.role == "log" and source.path in (paths or ())
        ]
        lists_logged = all_steps or bool(named)
        clipping = clipping_record(run, max_norm)
        if not console.errors:  # an unreadable file already explains what is missing
            if grouping and not run.gradients:
                raise DumpError(
                    post_mortem.title, "has no per-tensor gradients to group; give a journal or dumps"
                )
            if max_norm and not clipping:
                raise DumpError(post_mortem.title, "has no finite gradient norm to compare with --max-norm")
        if clipping and max_norm and out.form not in ("table", "json"):
            console.notify(" ".join(clipping_sentences(clipping, run.logging.unit)))
        if run.gradients and not lists_logged and (more := len(run.axis) - len(run.gradients)):
            console.notify(
                f"the log has {counted(more, 'more step')} with no gradients; --all-steps lists those too"
            )
        intervals = run.intervals or []
        if run.intervals is None:
            console.notify(
                "the checkpoints are large, so they were not read; pass --all-checkpoints to read them"
            )
        elif not len(run.axis) and run.checkpoints and not intervals:
            raise DumpError(
                post_mortem.title,
                "holds weights, but no gradients and no log; if they are gradients, pass --role gradients",
            )
        if options.html and not run.is_empty:
            post_mortem.diagnose(run)
        runs = [run]
    view = TimelineView(orders, post_mortem.thresholds, lists_logged, all_steps, follow, grouping)
    report = timeline_report(runs, console.errors, view, intervals=intervals, clipping=clipping)
    out.write(console, report)
