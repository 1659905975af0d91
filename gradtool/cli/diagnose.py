from typing import Annotated

import typer

from gradtool.cli.console import Console
from gradtool.cli.options import (
    LOSS_SCALE,
    Cluster,
    Compute,
    Inputs,
    Output,
    context_of,
)
from gradtool.cli.post_mortem import RUN, PostMortem, RunOptions
from gradtool.errors import DumpError


def diagnose(
    console: Console,
    paths: RUN = None,
    *,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also exit 1 if the verdict is inconclusive.")
    ] = False,
    options: RunOptions,
    out: Output,
    inputs: Inputs,
    loss_scale: LOSS_SCALE = None,
    compute: Compute,
    cluster: Cluster,
) -> None:
    """Says what went wrong in a run, at which step, and which checkpoint to resume from.

    Exits 1 if the verdict is a fault: a divergence, a NaN, a stall or a miswired training step.

    \b
    Examples:
      gradtool diagnose trainer_state.json
      gradtool diagnose slurm-123.out
      gradtool diagnose output_dir/ --html post-mortem.html
      gradtool diagnose export.csv --column loss=train/mse --format json
    """
    from gradtool.report.diagnosis_output import diagnose_report

    context = context_of(console, inputs, compute, cluster, loss_scale=loss_scale)
    post_mortem = PostMortem(
        console, context, paths, options, out.output, force=out.force, shards=inputs.shards
    )
    run = post_mortem.read()
    if run.is_empty:
        if not console.errors:
            raise DumpError(post_mortem.title, "holds no step to diagnose")
        return
    diagnosis = post_mortem.diagnose(run)
    console.found = diagnosis.verdict.kind != "healthy" and (strict or diagnosis.conclusive)
    out.write(console, diagnose_report(diagnosis, run, console.errors))
