"""Builds the Diagnosis that `gradtool.diagnose` returns, and that every output format is made from."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradtool.attempts import Attempt
from gradtool.checkpoints.choice import resume_point
from gradtool.diagnosis.events import Doubt, Event, SkipReason
from gradtool.examination import Outcome
from gradtool.messages import printable
from gradtool.names import counted, some_of
from gradtool.report.checkpoints import CheckpointStatus, ResumePoint, resume_advice, status_of
from gradtool.report.origin import Explanation, code_lines, explanation_of, quoted
from gradtool.report.wording import words_for
from gradtool.runs.incidents import Code
from gradtool.runs.json_records import from_record
from gradtool.runs.run import Input, Run

_SKIP_REASONS = {
    SkipReason.LOSS: "there is no loss",
    SkipReason.NORM: "there is no gradient norm",
    SkipReason.RATE: "there is no learning rate",
    SkipReason.TENSORS: "there are no per-tensor gradients",
    SkipReason.DUMPS: "there are no dumps",
    SkipReason.RANKS: "there are no per-rank gradients",
    SkipReason.STEPS: "there are too few steps",
    SkipReason.PROGRESS: "this kind of loss need not fall",
}
# The checks to mention when skipped. Those that need dumps or several ranks are not, since most runs have neither.
_CHECKS = {
    "lost_progress": "a rising loss",
    "runaway_norm": "a runaway gradient norm",
    "rate_jump": "learning rate jumps",
    "nonfinite_gradients": "the layer where a NaN began",
    "nonfinite_signals": "NaN and Inf",
    "stalled": "stalls",
    "spikes": "spikes",
    "survived_nonfinite": "skipped steps",
    "idle_tensors": "dead or vanishing layers",
}


@dataclass(frozen=True)
class Finding:
    """The verdict, or one further finding. Fields that do not apply are None."""

    kind: str
    step: int | None = None
    tensor: str | None = None
    rank: int | None = None
    rows: tuple[int, ...] | None = None
    evidence: str = ""
    advice: str | None = None
    figures: dict[str, Any] = field(default_factory=dict)  # the numbers behind the evidence
    origin: Explanation | None = None  # the operation and line that produced the NaN or Inf, if recorded


class Skipped(NamedTuple):
    """A check that could not run, and why."""

    check: str
    reason: str


class Line(NamedTuple):
    """One line or paragraph of a diagnosis as text."""

    text: str
    role: str  # verdict, finding, body, code or note; a blank line is a note


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What happened to a run. `conclusive` is false if the verdict is `inconclusive`. Its repr is the report."""

    verdict: Finding
    findings: tuple[Finding, ...]
    conclusive: bool
    resume_from: ResumePoint | None
    sources: tuple[Input, ...]
    skipped: tuple[Skipped, ...]
    attempts: tuple[Attempt, ...]
    checkpoints: tuple[CheckpointStatus, ...]
    _unit: str = "step"
    _notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "\n".join(
            f"  {printable(text)}"
            if role == "code"
            else textwrap.indent(
                textwrap.fill(printable(text), 100, break_long_words=False), "  " * (role == "body")
            )
            for text, role in lines_of(self)
        )

    def _repr_html_(self) -> str:
        tags = {"verdict": "h3", "finding": "h4", "body": "p", "code": "code", "note": "small"}
        parts = (
            f"<{tags[role]}>{html.escape(printable(text))}</{tags[role]}>"
            for text, role in lines_of(self)
            if text
        )
        return "".join(f"<div>{part}</div>" for part in parts)


def build_diagnosis(run: Run, outcome: Outcome, *, partial: bool = False) -> Diagnosis:
    """Makes the Diagnosis from the examination's outcome. `partial` says that some input could not be read."""
    checkpoint = resume_point(outcome.checkpoints)

    def finding(event: Event) -> Finding:
        evidence, advice = words_for(event, run, can_resume=checkpoint is not None)
        if event is outcome.verdict and run.precision.overruled:
            evidence += " The gradients look already unscaled, so the log's loss scale was not divided out."
        if isinstance(event, Doubt):  # an inconclusive verdict names no step or tensor
            return Finding(
                event.kind, evidence=evidence, advice=advice, figures=event.figures | {"step": event.step}
            )
        place = event.step, event.tensor, event.rank, event.rows
        origin = event.incident.origin if event.incident else None
        return Finding(
            event.kind, *place, evidence, advice, event.figures, explanation_of(origin) if origin else None
        )

    skipped = tuple(Skipped(check, _SKIP_REASONS[reason]) for check, reason in outcome.skipped.items())
    statuses = tuple(status_of(assessment, outcome.onset) for assessment in outcome.checkpoints)
    return Diagnosis(
        finding(outcome.verdict),
        tuple(map(finding, outcome.findings)),
        not isinstance(outcome.verdict, Doubt),
        ResumePoint(checkpoint.path, checkpoint.step or 0) if checkpoint else None,
        tuple(run.inputs),
        skipped,
        tuple(run.attempts),
        statuses,
        run.logging.unit,
        tuple(_notes(run, outcome, partial or run.is_partial)),
    )


def _notes(run: Run, outcome: Outcome, partial: bool) -> Iterator[str]:
    """Yields the closing notes: what was read, and what could not be checked."""
    paths: dict[str, list[str]] = {}
    for path, role in run.inputs:
        paths.setdefault(role, []).append(path)
    named = [some_of(paths[role], 2) for role in ("log", "journal") if role in paths]
    if dumps := paths.get("gradients"):
        named.append(dumps[0] if len(dumps) == 1 else counted(len(dumps), "dump"))
    if read := sum(checkpoint.was_read and bool(checkpoint.figures.read) for checkpoint in run.checkpoints):
        named.append(f"{read} of {counted(len(outcome.checkpoints), 'checkpoint')}")
    axis, unit = run.axis, run.logging.unit
    if len(axis):
        extent = f" ({axis[0]} to {axis[-1]})" if len(axis) > 1 else ""
        attempts = f", in the last of {len(run.attempts)} attempts" if len(run.attempts) > 1 else ""
        yield f"From {counted(len(axis), unit)}{extent}{attempts}" + (
            f", in {' and '.join(filter(None, [', '.join(named[:-1]), named[-1]]))}." if named else "."
        )
    if unit == "row":
        yield "The log has no steps, so its rows are numbered from 1."
    if partial:
        yield "PARTIAL: some of the run could not be read."
    checks: dict[SkipReason, list[str]] = {}
    for check, reason in outcome.skipped.items():
        if check in _CHECKS:
            checks.setdefault(reason, []).append(_CHECKS[check])
    for reason, names in checks.items():
        yield f"Not checked, as {_SKIP_REASONS[reason]}: {', '.join(names)}."


def headline(diagnosis: Diagnosis, finding: Finding) -> str:
    """Returns a finding's kind and location, as in `nan_backward at step 3 in h.2.mlp`."""
    places = {
        f"at {diagnosis._unit}": finding.step,
        "on rank": finding.rank,
        "in": None if finding.kind == "diverged" or "cause" in finding.figures else finding.tensor,
        "rows": some_of(finding.rows, 10) if finding.rows else None,
    }
    return " ".join(
        [finding.kind, *(f"{word} {value}" for word, value in places.items() if value is not None)]
    )


def code_lines_of(finding: Finding) -> Iterator[str]:
    """Yields the lines of the user's script that the finding points at."""
    if finding.origin:
        yield from code_lines(finding.origin)
    elif finding.figures.get("file"):
        yield quoted(from_record(Code, finding.figures))


def resume_sentence(diagnosis: Diagnosis) -> str | None:
    """Says which checkpoint to resume from. None if the run has no checkpoints."""
    is_healthy = diagnosis.verdict.kind in ("healthy", "miswired")  # no failure has damaged the checkpoints
    return resume_advice(diagnosis.checkpoints, diagnosis.resume_from, diagnosis._unit, is_healthy=is_healthy)


def lines_of(diagnosis: Diagnosis) -> Iterator[Line]:
    """Yields the whole diagnosis as text: the verdict, the findings, and the notes."""
    for finding in (diagnosis.verdict, *diagnosis.findings):
        role = "verdict" if finding is diagnosis.verdict else "finding"
        yield Line(f"{role.title()}: {headline(diagnosis, finding)}", role)
        yield Line(finding.evidence, "body")
        yield from (Line(line, "code") for line in code_lines_of(finding))
        if finding.advice:
            yield Line(f"Try: {finding.advice}", "body")
        if role == "verdict" and (resume := resume_sentence(diagnosis)):
            yield Line(resume, "body")
        yield Line("", "note")
    yield from (Line(note, "note") for note in diagnosis._notes)
