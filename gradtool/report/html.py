"""A diagnosis as one self-contained page. Only the charts need its script; the words are plain HTML."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterable
from importlib import resources
from string import Template

from gradtool.errors import UsageError
from gradtool.names import counted, some_of
from gradtool.report.chart_data import heat_data, timeline_data
from gradtool.report.diagnosis import Diagnosis, Finding, code_lines_of, lines_of, resume_sentence
from gradtool.report.heat_map import usual_levels
from gradtool.report.long_names import SharedEnds, shared_ends
from gradtool.report.markup import as_code, as_prose, escaped, folding_table
from gradtool.report.tensor_tables import tensor_tables
from gradtool.runs.intervals import as_gradients
from gradtool.runs.run import Run

_HEADLINES = {
    "healthy": "The run is learning",
    "inconclusive": "The evidence is inconclusive",
    "diverged": "The run diverged",
    "nan_backward": "NaN or Inf was born in the backward pass",
    "nan_forward": "NaN or Inf came from the forward pass",
    "nan_everywhere": "NaN or Inf is everywhere",
    "nan_update": "The optimizer's step spoiled the weights",
    "nonfinite": "NaN or Inf took over",
    "stalled": "The run is not learning",
    "miswired": "The training step is miswired",
}
_FINDING_HEADINGS = ("Step", "Kind", "Evidence")
_SAFETY = {True: "safe", False: "not safe", None: "not known"}
_FROM_CHECKPOINTS = (
    "Each column is a mean since the checkpoint before, after clipping, from Adam's second moment. "
    "A gradient that has fallen several hundredfold shows as zero."
)


def require_plotly() -> None:
    """Call this before a long scan, so that the scan is not wasted."""
    try:
        import plotly  # noqa: F401
    except ImportError as error:
        raise UsageError(
            '--html needs plotly, from the `html` extra. In your clone of gradtool: pip install ".[html]"'
        ) from error


def render_page(title: str, run: Run, diagnosis: Diagnosis) -> str:
    """The page always encodes as UTF-8, and declares that."""
    charts = {"timeline": timeline_data(run, diagnosis) if len(run.axis) else None, "heat": None}
    verdict, tensors, shared = diagnosis.verdict, "", SharedEnds()
    if gradients := run.gradients:
        if (ends := shared_ends(gradients.tensors.names)).is_long:
            shared = ends
        usual = usual_levels(gradients, verdict.step)
        focus = (
            None
            if verdict.step is None or verdict.step > gradients.steps[-1]
            else gradients.row_at(verdict.step)
        )
        step = int(gradients.steps[-1 if focus is None else focus])
        charts["heat"] = heat_data(gradients, usual, focus) if gradients.tensors.names else None
        tensors = _section(
            "tensors",
            f"Tensors at step {step}" + (", the last" if focus is None else ""),
            '<p class="note">The most alarming come first. Norms and largest magnitudes are of the finite entries.</p>'
            + tensor_tables(gradients, step, usual, verdict, shared),
        )
    elif means := as_gradients(run.intervals or []):
        charts["heat"] = heat_data(means, usual_levels(means, verdict.step, fewest=2), None)
    return Template(asset("page.html")).substitute(
        page_parts("page.js", charts),
        title=escaped(title),
        extent=_extent(run),
        verdict=_verdict(diagnosis, run.logging.unit, shared),
        partial=_partial_warning(run),
        findings=folding_table(
            _FINDING_HEADINGS, [_finding_row(one, shared) for one in diagnosis.findings], "finding"
        ),
        checkpoints=_checkpoints(diagnosis, are_too_large=run.intervals is None),
        tensors=tensors,
        heat_source="" if gradients else _FROM_CHECKPOINTS,
        notes="".join(
            f"<p>{as_prose(text)}</p>" for text, role in lines_of(diagnosis) if role == "note" and text
        ),
    )


def page_parts(script_name: str, charts: object) -> dict[str, str]:
    """The style, the scripts and their data, as HTML."""
    require_plotly()
    from plotly.offline import get_plotlyjs

    library, script = get_plotlyjs(), asset("charts.js") + asset(script_name)
    return {
        "script_hashes": " ".join(map(_policy_hash, (library, script))),
        "style": asset("page.css"),
        # Without `<`, no name can end the element that holds the data.
        "charts": json.dumps(charts, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
        "library": library,
        "script": script,
    }


def _section(name: str, heading: str, body: str) -> str:
    return f'<section id="{name}"><h2>{heading}</h2>{body}</section>'


def asset(name: str) -> str:
    return resources.files("gradtool.report").joinpath(name).read_text(encoding="utf-8")


def _policy_hash(script: str) -> str:
    # Browsers turn every line end into LF before they hash.
    digest = hashlib.sha256(script.replace("\r\n", "\n").replace("\r", "\n").encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


def _extent(run: Run) -> str:
    axis, unit, parts = run.axis, run.logging.unit, []
    if len(axis):
        parts.append(
            f"{unit} {axis[0]}" if len(axis) == 1 else f"{len(axis):,} {unit}s from {axis[0]} to {axis[-1]}"
        )
    if run.gradients:
        parts.append(counted(len(run.gradients.tensors.names), "tensor"))
        if ranks := {snapshot.rank for snapshot in run.gradients.snapshots} - {None}:
            parts.append(counted(len(ranks), "rank"))
    return " · ".join(["gradtool post-mortem", *parts])


def _whereabouts(finding: Finding) -> list[tuple[str, str]]:
    places = [("cause", as_code(finding.figures["cause"]))] if finding.kind == "miswired" else []
    if finding.tensor is not None:
        places.append(("tensor", as_code(finding.tensor)))
    if finding.origin and finding.origin.op:
        places.append(("operation", as_code(finding.origin.op)))
    if finding.origin and finding.origin.module:
        places.append(("module", as_code(finding.origin.module)))
    if finding.rank is not None:
        places.append(("rank", str(finding.rank)))
    if finding.rows:
        places.append(("rows", some_of(finding.rows, 20)))
    return places


def _facts(facts: Iterable[tuple[str, str]]) -> str:
    return "<dl>" + "".join(f"<div><dt>{term}</dt><dd>{value}</dd></div>" for term, value in facts) + "</dl>"


def _account(finding: Finding, shared: SharedEnds) -> str:
    """The tensor's whole name stands just above, so the sentences do without its start."""
    evidence = finding.evidence
    if shared.start and (finding.tensor or "").startswith(shared.start):
        evidence = evidence.replace(shared.start, shared.mark)
    lines = code_lines_of(finding)
    advice = f'<p class="advice"><b>What to try.</b> {as_prose(finding.advice)}</p>' if finding.advice else ""
    return f"<p>{as_prose(evidence)}</p>{''.join(f'<p>{as_code(line)}</p>' for line in lines)}{advice}"


def _verdict(diagnosis: Diagnosis, unit: str, shared: SharedEnds) -> str:
    verdict, resume = diagnosis.verdict, resume_sentence(diagnosis)
    name, heading = verdict.kind, _HEADLINES.get(verdict.kind, verdict.kind)
    tone = name if name in ("healthy", "inconclusive") else "fault"
    step = [] if verdict.step is None else [(unit, str(verdict.step))]
    return (
        f'<section id="verdict" class="{tone}"><h2>{escaped(heading)}</h2>'
        f"{_facts([('verdict', as_code(name)), *step, *_whereabouts(verdict)])}"
        f"{_account(verdict, shared)}{f'<p>{as_prose(resume)}</p>' if resume else ''}</section>"
    )


def _checkpoints(diagnosis: Diagnosis, *, are_too_large: bool) -> str:
    rows = [
        f"<tr><td>{as_code(path)}</td><td>{'' if step is None else step}</td><td>{_SAFETY[safe]}</td>"
        f"<td>{as_prose(reason)}</td></tr>"
        for path, step, safe, reason in reversed(diagnosis.checkpoints)
    ]
    table = folding_table(("Checkpoint", "Step", "State", "Reason"), rows, "checkpoint")
    table += '<p class="note">With --all-checkpoints, a heat map is drawn from them.</p>' * are_too_large
    return _section("checkpoints", "Checkpoints", table) if rows else ""


def _partial_warning(run: Run) -> str:
    steps = (
        sorted({snapshot.step for snapshot in run.gradients.snapshots if snapshot.partial})
        if run.gradients
        else []
    )
    if not steps:
        return ""
    return (
        f'<p id="partial" class="warning"><b>Partial data at step {some_of(steps, 10)}.</b> Some tensors '
        "were lost there, so norms may be too low and faults may be missing.</p>"
    )


def _finding_row(finding: Finding, shared: SharedEnds) -> str:
    places = _whereabouts(finding)
    return (
        f"<tr><td>{'' if finding.step is None else finding.step}</td><td>{as_code(finding.kind)}</td>"
        f"<td>{_facts(places) if places else ''}"
        f"{_account(finding, shared)}</td></tr>"
    )
