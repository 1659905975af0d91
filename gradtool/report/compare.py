"""The report of `gradtool compare`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

from gradtool.comparison.layers import DIFFERENT
from gradtool.comparison.sweep import DifferingSetting
from gradtool.errors import FileError
from gradtool.names import shortened, some_of
from gradtool.report.comparison import UNREADABLE, ComparedRun, Comparison, setting_text
from gradtool.report.dumps import ALARM, TOTAL, error_records
from gradtool.report.formats import Record, Report, StreamedRecord
from gradtool.report.screen import Screen
from gradtool.report.table import Row, draw_table
from gradtool.report.text import number

_MOST_SETTING_COLUMNS, _LONGEST_CELL, _MOST_LAYERS = 6, 40, 10


class TextTable(NamedTuple):
    headings: list[str]
    rows: list[Row]
    left: tuple[int, ...] = (0,)  # the columns that hold text


def compare_report(comparison: Comparison, errors: Sequence[FileError]) -> Report:
    parting = comparison.parting and comparison.parting._asdict()
    document = StreamedRecord(
        runs=map(asdict, comparison.runs),
        best=comparison.best,
        settings=[one._asdict() for one in comparison.settings],
        parting=parting,
        divides=[one._asdict() for one in comparison.divides],
        layers=[one._asdict() for one in comparison.layers],
        message=comparison.message,
        errors=error_records(errors),
    )

    def row(at: int, run: ComparedRun) -> Record:
        record = asdict(run) | {"verdict": run.verdict.kind, "is_best": run.path == comparison.best}
        record |= {"verdict_step": run.verdict.step, "evidence": run.verdict.evidence}
        record |= {"parting": parting} if parting else {}
        return record | {"setting": {name: values[at] for name, values in comparison.settings}}

    return Report(document, (row(*one) for one in enumerate(comparison.runs)), partial(_draw, comparison))


def _draw(comparison: Comparison, screen: Screen) -> None:
    screen.paragraph(comparison.headline, style=f"{TOTAL} {ALARM}" if comparison.parting else TOTAL)
    for text in filter(None, [comparison.explanation, *comparison.notes]):
        screen.paragraph(text, "  ")
    for table in filter(None, tables_of(comparison).values()):
        screen.line()
        draw_table(screen, table.headings, table.rows, left=table.left)
    if len(comparison.runs) > 2 and (
        rest := [one.name for one in _columns(comparison)[_MOST_SETTING_COLUMNS:]]
    ):
        screen.line()
        screen.paragraph(f"They also differ in {some_of(rest, 10)}; --format csv has all.")


def tables_of(
    comparison: Comparison, most_columns: int | None = _MOST_SETTING_COLUMNS
) -> dict[str, TextTable | None]:
    """By their titles. Two runs have their settings in rows, and more have them in columns."""
    is_pair = len(comparison.runs) == 2
    return {
        "Runs": _runs(comparison, [] if is_pair else _columns(comparison)[:most_columns]),
        "Settings that differ": _settings(comparison) if is_pair else None,
        "Typical gradient and update, by layer": _layers(comparison),
    }


def _columns(comparison: Comparison) -> list[DifferingSetting]:
    """Those that divide the runs come first. One that repeats another, or the run's name, is left out."""
    dividing, homes = (
        [one.name for one in comparison.divides],
        comparison.names,
    )
    found: dict[object, DifferingSetting] = {}
    for one in sorted(comparison.settings, key=lambda one: one.name not in dividing):
        texts = [(value, home) for value, home in zip(one.values, homes, strict=True) if value is not None]
        if not all(isinstance(value, str) and os.sep + home in value for value, home in texts):
            found.setdefault(one.values, one)
    return list(found.values())


def _runs(comparison: Comparison, columns: Sequence[DifferingSetting]) -> TextTable:
    runs, rows = comparison.runs, []
    figures = {"final loss": "final_loss", "final reward": "final_reward", "peak lr": "peak_lr"}
    figures = {
        title: key for title, key in figures.items() if any(getattr(run, key) is not None for run in runs)
    }
    is_sparse = any((run.last_step or 0) > (run.steps or 0) for run in runs)
    counts = ["logged steps", "last step"] if is_sparse else ["steps"]
    for at, (run, name) in enumerate(zip(runs, comparison.names, strict=True)):
        verdict, is_best = run.verdict, run.path == comparison.best and len(runs) > 2
        cause = (
            f" ({verdict.figures['cause']})" if verdict.kind == "miswired" else " (crashed)" * run.has_crashed
        )
        step = "" if verdict.step is None else f" at {verdict.step}"
        cells = [
            name,
            verdict.kind + cause + step + ", the best" * is_best,
            *("-" if count is None else f"{count:,}" for count in (run.steps, run.last_step)[: len(counts)]),
            *(number(getattr(run, key), 4) for key in figures.values()),
            *(shortened(setting_text(one.values[at]), _LONGEST_CELL) for one in columns),
        ]
        is_bad = run.is_alive is False or verdict.kind == UNREADABLE
        rows.append(Row(cells, ALARM if is_bad else TOTAL * is_best))
    return TextTable(["run", "verdict", *counts, *figures, *(one.name for one in columns)], rows, (0, 1))


def _settings(comparison: Comparison) -> TextTable | None:
    rows = [Row([name, *map(setting_text, values)]) for name, values in comparison.settings]
    names = comparison.names
    return TextTable(["setting", *names], rows, (0, 1, 2)) if rows else None


def _layers(comparison: Comparison) -> TextTable | None:
    unlike = [layer for layer in comparison.layers if layer.spread > DIFFERENT and comparison.parting]
    unlike = sorted(unlike, key=lambda layer: -layer.spread)[:_MOST_LAYERS]
    names = comparison.names
    headings = ["layer", *(f"{what} in {name}" for what in ("gradient", "update") for name in names)]
    rows = [
        Row([name, *(number(one, 3) for one in (*gradient, *update))]) for name, gradient, update in unlike
    ]
    return TextTable(headings, rows) if rows else None
