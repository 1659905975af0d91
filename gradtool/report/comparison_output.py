"""The output of `gradtool compare`: a Comparison as tables, JSON or rows."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import starmap
from typing import NamedTuple

from gradtool.comparison.layers import NOTABLE_RATIO
from gradtool.comparison.sweep import DifferingSetting
from gradtool.errors import FileError
from gradtool.names import shortened, some_of
from gradtool.report.comparison import UNREADABLE, ComparedRun, Comparison, setting_text
from gradtool.report.formats import Record, Report, StreamedRecord, error_records
from gradtool.report.screen import ALARM, BOLD, Screen
from gradtool.report.table import Row, draw_table
from gradtool.report.text import number

_MOST_SETTING_COLUMNS, _LONGEST_CELL, _MOST_LAYERS = 6, 40, 10


class TextTable(NamedTuple):
    """A table that both the terminal and the HTML page draw."""

    headings: list[str]
    rows: list[Row]
    left: tuple[int, ...] = (0,)  # the left-aligned columns


def compare_report(comparison: Comparison, errors: Sequence[FileError]) -> Report:
    parting = comparison.parting and comparison.parting._asdict()
    document = StreamedRecord(
        runs=map(asdict, comparison.runs),
        best=comparison.best,
        settings=[setting._asdict() for setting in comparison.settings],
        parting=parting,
        divides=[setting._asdict() for setting in comparison.divides],
        layers=[layer._asdict() for layer in comparison.layers],
        message=comparison.message,
        errors=error_records(errors),
    )

    def row(at: int, run: ComparedRun) -> Record:
        record = asdict(run) | {"verdict": run.verdict.kind, "is_best": run.path == comparison.best}
        record |= {"verdict_step": run.verdict.step, "evidence": run.verdict.evidence}
        record |= {"parting": parting} if parting else {}
        return record | {"setting": {name: values[at] for name, values in comparison.settings}}

    return Report(document, starmap(row, enumerate(comparison.runs)), partial(_draw, comparison))


def _draw(comparison: Comparison, screen: Screen) -> None:
    screen.paragraph(comparison.headline, style=f"{BOLD} {ALARM}" if comparison.parting else BOLD)
    for text in filter(None, [comparison.explanation, *comparison.notes]):
        screen.paragraph(text, "  ")
    for table in filter(None, tables_of(comparison).values()):
        screen.line()
        draw_table(screen, table.headings, table.rows, left=table.left)
    rest = [setting.name for setting in _setting_columns(comparison)[_MOST_SETTING_COLUMNS:]]
    if rest and len(comparison.runs) > 2:
        screen.line()
        screen.paragraph(f"The runs also differ in {some_of(rest, 10)}; --format csv lists every setting.")


def tables_of(
    comparison: Comparison, most_columns: int | None = _MOST_SETTING_COLUMNS
) -> dict[str, TextTable | None]:
    """Returns the tables by title. Two runs get a table of settings; more runs get a column for each setting."""
    is_pair = len(comparison.runs) == 2
    return {
        "Runs": _runs_table(comparison, [] if is_pair else _setting_columns(comparison)[:most_columns]),
        "Settings that differ": _settings_table(comparison) if is_pair else None,
        "Median gradient and update norm, by layer": _layers_table(comparison),
    }


def _setting_columns(comparison: Comparison) -> list[DifferingSetting]:
    """Picks the settings to show, those that separate healthy from failed runs first.

    It leaves out a setting that repeats another's values, or is a path that holds the run's name.
    """
    dividing = [setting.name for setting in comparison.divides]
    found: dict[object, DifferingSetting] = {}
    for setting in sorted(comparison.settings, key=lambda setting: setting.name not in dividing):
        pairs = [
            (value, name)
            for value, name in zip(setting.values, comparison.names, strict=True)
            if value is not None
        ]
        if not all(isinstance(value, str) and os.sep + name in value for value, name in pairs):
            found.setdefault(setting.values, setting)
    return list(found.values())


def _runs_table(comparison: Comparison, columns: Sequence[DifferingSetting]) -> TextTable:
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
            *(shortened(setting_text(setting.values[at]), _LONGEST_CELL) for setting in columns),
        ]
        is_bad = run.is_healthy is False or verdict.kind == UNREADABLE
        rows.append(Row(cells, ALARM if is_bad else BOLD * is_best))
    return TextTable(
        ["run", "verdict", *counts, *figures, *(setting.name for setting in columns)], rows, (0, 1)
    )


def _settings_table(comparison: Comparison) -> TextTable | None:
    rows = [Row([name, *map(setting_text, values)]) for name, values in comparison.settings]
    names = comparison.names
    return TextTable(["setting", *names], rows, (0, 1, 2)) if rows else None


def _layers_table(comparison: Comparison) -> TextTable | None:
    differing = [layer for layer in comparison.layers if layer.spread > NOTABLE_RATIO and comparison.parting]
    differing = sorted(differing, key=lambda layer: -layer.spread)[:_MOST_LAYERS]
    names = comparison.names
    headings = ["layer", *(f"{what} in {name}" for what in ("gradient", "update") for name in names)]
    rows = [
        Row([name, *(number(norm, 3) for norm in (*gradient, *update))])
        for name, gradient, update in differing
    ]
    return TextTable(headings, rows) if rows else None
