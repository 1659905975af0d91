"""The report of `gradtool timeline`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from gradtool.checkpoints.intervals import Interval
from gradtool.diagnosis.thresholds import Thresholds
from gradtool.errors import FileError
from gradtool.layers.grouping import Grouping
from gradtool.report.clip_limit import clipping_sentences
from gradtool.report.dumps import Orders
from gradtool.report.formats import Record, Report, StreamedRecord, error_records
from gradtool.report.group_history import GroupRecords, draw_groups
from gradtool.report.notable_steps import steps_to_show
from gradtool.report.plots import draw_series, history_line
from gradtool.report.screen import ALARM, Screen
from gradtool.report.step_rows import StepLister, StepRow, write_delimited
from gradtool.report.step_table import StepTable
from gradtool.report.table import Row, draw_table
from gradtool.report.text import number
from gradtool.runs.run import Run
from gradtool.runs.stability import SIGNALS

_MOST_ROWS = 60
_CHOSEN_STEPS = 30
_SIGNAL_NAMES = {
    "update_ratio": "update / weight",
    "moment_ratio": "g / sqrt(v)",
    "attention_logit": "attention logit",
    "logsumexp": "log-sum-exp",
}


class TimelineView(NamedTuple):
    """The options of `gradtool timeline` that choose what is shown."""

    orders: Orders
    limits: Thresholds
    lists_logged: bool = False  # also list the steps that only the log has
    lists_all: bool = False  # do not shorten the table in a terminal
    is_live: bool = False
    grouping: Grouping | None = None


def timeline_report(
    runs: Iterable[Run],
    errors: Sequence[FileError],
    view: TimelineView,
    *,
    intervals: Sequence[Interval] = (),
    clipping: Record | None = None,
) -> Report:
    """Makes the report. `runs` yields a finished run once, or a live run after each read."""
    lister = StepLister(view.orders, lists_logged=view.lists_logged, is_live=view.is_live)
    between = list(map(_interval_record, intervals))

    def records() -> Iterator[Record]:
        by = view.grouping
        for run in runs:
            groups = GroupRecords(run.gradients.tensors, by, view.orders) if run.gradients and by else None
            for row in lister.new_rows(run):
                record = row.record(view.orders)
                if by:
                    record["groups"] = list(groups.records(row.snapshot)) if groups and row.snapshot else []
                yield record

    def rows() -> Iterator[Record]:
        for record in records():
            groups = record.pop("groups", None)
            signals = {name: record.pop(name) for name in SIGNALS}  # their columns come last
            row = {"step": record["step"], **record.pop("total"), **record}
            if groups is None:
                yield row | signals
            for group in groups or ():
                yield row | {"group": group.pop("name"), **group} | signals

    def draw(screen: Screen) -> None:
        table = None
        for run in runs:
            shown = None
            if table is None and screen.is_terminal and not view.lists_all:
                shown = _chosen_steps(run, view)
            steps = list(lister.new_rows(run, shown))
            if steps and table is None:
                table = StepTable(screen, run, steps, view.orders)
                _draw_plots(screen, run, steps, next(iter(view.orders.by_key)))
            if steps and table:
                table.draw(steps, shown, is_last=not view.is_live)
            if view.grouping and run.gradients:
                screen.line()
                draw_groups(screen, run.gradients, view.grouping)
            if clipping:
                screen.line()
                for sentence in clipping_sentences(clipping, run.logging.unit):
                    screen.paragraph(sentence)
        if intervals:
            _draw_intervals(screen, intervals, below_table=table is not None)

    document = StreamedRecord(
        steps=records(), intervals=between, errors=error_records(errors), clipping=clipping
    )
    if view.grouping:
        return Report(document, rows(), draw)
    return Report(document, rows(), draw, partial(write_delimited, map(lister.new_rows, runs), view.orders))


def _chosen_steps(run: Run, view: TimelineView) -> dict[int, bool] | None:
    """Chooses the steps to show in a terminal. Returns None to show all, if they fit on a screen or two."""
    steps = run.gradients.steps if run.gradients and not view.lists_logged else run.axis
    more_ranks = len(run.gradients.snapshots) - len(run.gradients) if run.gradients else 0
    if len(steps) + more_ranks <= _MOST_ROWS or len(steps) == 1:
        return None
    return steps_to_show(run, steps, _CHOSEN_STEPS, view.limits)


def _interval_record(interval: Interval) -> Record:
    tensors = [
        {"name": name, **change._asdict(), "shape": list(change.shape)}
        for name, change in interval.tensors.items()
    ]
    return interval._asdict() | {"norm": interval.norm, "tensors": tensors}


def _draw_intervals(screen: Screen, intervals: Sequence[Interval], *, below_table: bool) -> None:
    def row(interval: Interval) -> Row:
        updates = {
            name: change.relative_update for name, change in interval.tensors.items() if len(change.shape) > 1
        }
        known = {
            name: math.inf if math.isnan(update) else update for name, update in updates.items() if update
        }
        moved = max(known, key=known.__getitem__, default="")
        cells = [
            str(interval.first_step),
            str(interval.last_step),
            number(interval.norm, 4),
            number(updates.get(moved), 3),
        ]
        is_bad = not math.isfinite((interval.norm or 0) + known.get(moved, 0))
        return Row([*cells, moved], ALARM if is_bad else "")

    if below_table:
        screen.line()
    screen.paragraph(
        "Between checkpoints: norm is the mean gradient norm after clipping, estimated from Adam's second moment. "
        "update is the largest relative change of a weight matrix."
    )
    draw_table(screen, ["from", "to", "norm", "update", "moved most"], map(row, intervals), left=(4,))


def _draw_plots(screen: Screen, run: Run, steps: list[StepRow], key: str) -> None:
    """Plots the joint norm of order `key`, the update norm, the loss and the reward."""
    shown = [row for row in steps if row.rank is None] or steps
    norms = {row.step: norm for row in shown if (norm := row.norms[0]) is not None}
    # A row holds only one pipeline stage, so a pipeline's plot needs the run's joint norm.
    if run.gradients and any(row.stages for row in run.gradients.rows):
        joint = run.norm if key == "2" else None
        norms = dict(zip(joint.steps.tolist(), joint.values.tolist(), strict=True)) if joint else {}
    if len(norms) > 1:
        draw_series(screen, f"joint norm, p={key}", list(norms), list(norms.values()))
    for name, signal in (
        ("update norm", run.stability.update_norm),
        ("loss", run.loss),
        ("reward", run.reward),
    ):
        if signal and len(signal) > 1 and not (signal.values < 0).any():  # the scale is logarithmic
            draw_series(screen, name, signal.steps.tolist(), signal.values.tolist())
    _draw_signals(screen, run)


def _draw_signals(screen: Screen, run: Run) -> None:
    """Draws a line for each stability signal that the recorder measured, such as the largest attention logit."""
    rows = []
    for key, name in _SIGNAL_NAMES.items():
        if len(values := run.stability.signals[key].values) > 1:
            figures = [number(values[at], 3) for at in (0, abs(values).argmax(), -1)]
            history = history_line(screen, abs(values).tolist(), max(min(screen.width - 52, 60), 10))
            rows.append(Row([name, *figures, history]))
    if rows:
        draw_table(
            screen, ["signal", "first", "largest", "last", "size over time"], rows, left=(0, 4), names=()
        )
        screen.line()
