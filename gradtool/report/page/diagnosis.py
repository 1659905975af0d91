"""The HTML page of one run's diagnosis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from gradtool.messages import printable
from gradtool.names import counted, some_of
from gradtool.report.diagnosis import Diagnosis, Finding, code_lines_of, lines_of, resume_sentence
from gradtool.report.long_names import SharedEnds, shared_ends
from gradtool.report.page.heat_map import heat_map, median_log_norms
from gradtool.report.page.line_charts import Data, charts_of_run
from gradtool.report.page.render import render
from gradtool.report.page.tensor_tables import tensor_tables
from gradtool.report.table import Row
from gradtool.runs.intervals import as_gradients
from gradtool.runs.run import Run

_HEADLINES = {
    "healthy": "The run is learning",
    "inconclusive": "The evidence is inconclusive",
    "diverged": "The run diverged",
    "nan_backward": "NaN or Inf began in the backward pass",
    "nan_forward": "NaN or Inf began in the forward pass",
    "nan_everywhere": "All gradients became NaN or Inf",
    "nan_update": "The optimizer's step made the weights NaN or Inf",
    "nonfinite": "The run became NaN or Inf",
    "stalled": "The run is not learning",
    "miswired": "The training step is miswired",
}
_SAFETY = {True: "safe", False: "not safe", None: "not known"}


def render_page(
    title: str, run: Run, diagnosis: Diagnosis, notices: Sequence[str] = (), errors: int = 0
) -> str:
    """Renders the HTML page of a diagnosis, with the notices and errors that the terminal showed."""
    verdict, gradients = diagnosis.verdict, run.gradients
    findings = [verdict, *diagnosis.findings]
    marks: list[Data] = [
        {"step": step, "text": printable(" in ".join(filter(None, [finding.kind, finding.tensor])))}
        for finding in findings
        for step in dict.fromkeys((finding.step, *finding.figures.get("steps", ())))
        if step is not None
    ]
    shared, tensors, heat = SharedEnds(), None, None
    if gradients:
        if (ends := shared_ends(gradients.tensors.names)).is_long:
            shared = ends
        usual = median_log_norms(gradients, verdict.step)
        tensors = tensor_tables(gradients, usual, verdict, shared)
        heat = heat_map(gradients, usual, findings) if gradients.tensors.names else None
    elif (means := as_gradients(run.intervals or [])) and np.isfinite(means.table.norms).any():
        heat = heat_map(means, median_log_norms(means, verdict.step, fewest=2), [])
    partial_steps = sorted({dump.step for dump in gradients.snapshots if dump.partial} if gradients else ())
    has_doubt = notices or run.is_partial or any(status.safe is False for status in diagnosis.checkpoints)
    return render(
        "diagnosis.html",
        title=title,
        subtitle=" · ".join(_extent(run)),
        notices=notices,
        errors=errors,
        charts={
            "unit": run.logging.unit,
            "focus": verdict.step,
            "marks": marks,
            "lineCharts": list(charts_of_run(run, [mark["step"] for mark in marks])),
            "heat": heat,
        },
        run=run,
        diagnosis=diagnosis,
        headline=_HEADLINES.get(verdict.kind, verdict.kind),
        tone={"healthy": "unsure" if has_doubt else "good", "inconclusive": "unsure"}.get(
            verdict.kind, "bad"
        ),
        partial_steps=some_of(partial_steps, 10),
        resume=resume_sentence(diagnosis),
        checkpoints=_checkpoint_rows(diagnosis),
        tensors=tensors,
        shared=shared,
        notes=[text for text, role in lines_of(diagnosis) if role == "note" and text],
        facts_of=_facts_of,
        code_lines_of=code_lines_of,
    )


def _extent(run: Run) -> Iterator[str]:
    axis, unit = run.axis, run.logging.unit
    yield "gradtool diagnose"
    if len(axis):
        yield f"{unit} {axis[0]}" if len(axis) == 1 else f"{len(axis):,} {unit}s from {axis[0]} to {axis[-1]}"
    if run.gradients:
        yield counted(len(run.gradients.tensors.names), "tensor")
        if ranks := {snapshot.rank for snapshot in run.gradients.snapshots} - {None}:
            yield counted(len(ranks), "rank")


def _facts_of(finding: Finding) -> dict[str, object]:
    """A finding's cause and place, by their labels. What is not known is None."""
    figures, origin = finding.figures, finding.origin
    return {
        "cause": figures.get("cause") if finding.kind == "miswired" else figures.get("blame"),
        "operation": origin and origin.op,
        "module": origin and origin.module,
        "tensor": finding.tensor,
        "rank": finding.rank,
        "rows": some_of(finding.rows or (), 20),
    }


def _checkpoint_rows(diagnosis: Diagnosis) -> list[Row]:
    """The checkpoint to resume from, and then the others from the newest."""
    chosen = diagnosis.resume_from and diagnosis.resume_from.path
    ordered = sorted(diagnosis.checkpoints, key=lambda status: status.path == chosen)
    return [
        Row(
            [
                path,
                "" if step is None else str(step),
                "resume from here" if path == chosen else _SAFETY[safe],
                reason,
            ],
            "bold" if path == chosen else "red" * (safe is False),
        )
        for path, step, safe, reason in reversed(ordered)
    ]
