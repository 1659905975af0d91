"""The output of `gradtool diagnose`: a Diagnosis as text, JSON or rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from gradtool.errors import FileError
from gradtool.report.diagnosis import Diagnosis, Finding, lines_of
from gradtool.report.formats import Cell, Record, Report, StreamedRecord, error_records
from gradtool.report.screen import ALARM, BOLD, Screen
from gradtool.runs.run import Run


def diagnose_report(diagnosis: Diagnosis, run: Run, errors: Sequence[FileError]) -> Report:
    is_partial, axis = bool(errors) or run.is_partial, run.axis
    document = StreamedRecord(
        verdict=asdict(diagnosis.verdict),
        findings=map(asdict, diagnosis.findings),
        steps=len(axis),
        first_step=int(axis[0]) if len(axis) else None,
        last_step=int(axis[-1]) if len(axis) else None,
        partial=is_partial,
        errors=error_records(errors),
        conclusive=diagnosis.conclusive,
        unit=run.logging.unit,
        **{
            key: [entry._asdict() for entry in getattr(diagnosis, key)]
            for key in ("sources", "skipped", "attempts", "checkpoints")
        },
        resume_from=diagnosis.resume_from and diagnosis.resume_from._asdict(),
    )

    def row(finding: Finding) -> Record:
        record = asdict(finding)
        figures, origin = Cell(record.pop("figures")), record.pop("origin")
        record |= {"is_verdict": finding is diagnosis.verdict, "partial": is_partial}
        return record | {
            "conclusive": diagnosis.conclusive,
            "figures": figures,
            "origin": origin and Cell(origin),
        }

    return Report(document, map(row, (diagnosis.verdict, *diagnosis.findings)), partial(_draw, diagnosis))


def _draw(diagnosis: Diagnosis, screen: Screen) -> None:
    tone = {"healthy": "green", "inconclusive": "yellow"}.get(diagnosis.verdict.kind, ALARM)
    styles = {"verdict": f"{BOLD} {tone}", "finding": BOLD}
    for text, role in lines_of(diagnosis):
        if role in styles or not text:
            screen.line(text, styles.get(role, ""))
        elif role == "code":
            screen.line(f"  {text}")
        else:
            screen.paragraph(text, "  " if role == "body" else "")
