"""Writes each step's line to the journal. A line is queued until other ranks or the GPU deliver, so no step waits."""

from __future__ import annotations

import os
from array import array
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gradtool.engines.summary_table import MAX_ABS, NAN
from gradtool.inventory.file_names import journal_name, journal_ranks
from gradtool.names import some_of
from gradtool.recorder import events
from gradtool.recorder.curves import NormLogger
from gradtool.recorder.fingerprints.step import record_of
from gradtool.recorder.folder import OutputFolder
from gradtool.recorder.hooks import events as hooks
from gradtool.recorder.ranks import AllRanksResult, RankSync, Timeouts
from gradtool.recorder.stability.step import SpikeMerger, with_prefix, with_update
from gradtool.recorder.stage_names import RankChecksums, mismatched_replica, prefixes
from gradtool.recorder.warn_once import WarnOnce
from gradtool.runs.earlier_steps import EarlierSteps
from gradtool.runs.faults import Fault
from gradtool.runs.fingerprints import SETTINGS
from gradtool.runs.incidents import RIVAL_LOSSES, STARTS_AT, Incident
from gradtool.runs.journal import BATCH, WEIGHTS_AFTER, JournalWriter
from gradtool.runs.snapshot import Snapshot
from gradtool.signals import Floats
from gradtool.training.gradient_stats import GradientStats, combined

_MOST_QUEUED_LINES = 32
_MINIMAL_TIMEOUT = 1e-3  # seconds; unlike 0, it marks the ranks that have not reported as absent
_FIRST_STEP_TIMEOUT = 60.0  # pipeline stages share no all-reduce, so their first steps can end far apart
_LINE_BYTES = 200  # an estimate per tensor
_written_here: set[str] = set()  # the journals that this process has written to


class Journal:
    """Combines the ranks' reports of each step into one line, and adds lines for incidents and faults."""

    def __init__(
        self,
        folder: OutputFolder,
        ranks: RankSync,
        warn: WarnOnce,
        curves: NormLogger | None,
        on_write: Callable[[str], None],
        *,
        is_new_attempt: bool,
        command: str | None,
    ) -> None:
        self._folder, self._ranks, self._rank_group = folder, ranks, ranks.rank_group
        self._warn, self._curves, self._on_write = warn, curves, on_write
        self._writers: dict[str, JournalWriter] = {}
        self._turns: list[events.Committed] = []  # one commit for each optimizer of the current step
        self._queue: deque[tuple[list[events.Committed], events.StepEnded | None]] = deque()
        self._last_line: tuple[int, bool] | None = None  # the last line's step, and whether it was bad
        self._prefix: str | None = None  # for this pipeline stage's tensor names; None until known
        self._spikes = SpikeMerger()
        self.marks: set[str] = set()
        self._has_begun, self._lookups = False, 0
        self._is_new_attempt, self._command = is_new_attempt, command
        self.on_step: Callable[[Snapshot], None] = lambda _: None  # is given each step that is written
        self._sizes_at_close: dict[str, int] = {}

    def handle(self, event: hooks.Event) -> None:
        match event:
            case events.WillMeasure():
                event.is_needed_now |= self._curves is not None  # a logger needs each step in order
            case events.Committed(measurement):
                self._flush(0)  # for a loop that never calls backward
                self._begin(measurement.step)
                if self._rank_group.is_first or measurement.unreduced:
                    self._turns.append(event)
                if measurement.is_bad or not event.is_open:  # a bad step may crash the script
                    self._end_line(Timeouts.brief * (measurement.is_bad and not event.is_last))
            case events.StepEnded():
                self._end_line(0, event)
            case events.Observed(hooks.BackwardStarted()):
                self._flush(0)
            case events.Observed(hooks.ProcessGroupEnding()):
                self._flush(Timeouts.brief)
            case events.Observed(hooks.TrainingEnded()):
                self._end_line(Timeouts.brief)

    def step_after(self, weights: str) -> int | None:
        """The step that followed these weights in an earlier attempt, or None. Every rank gets rank 0's answer."""
        self._lookups += 1
        if self._ranks.rank:
            return self._ranks.decide(("resume", self._lookups), None, Timeouts.brief)
        line = self.earlier.line_with(WEIGHTS_AFTER, weights)
        return self._ranks.decide(("resume", self._lookups), line["step"] + 1 if line else None)

    @cached_property
    def earlier(self) -> EarlierSteps:
        """What this rank's journal contained before this recorder first wrote to it."""
        path = self._path(self._file_rank)
        return EarlierSteps(path, _size_of(path), is_of_this_process=path in _written_here)

    def close(self) -> None:
        paths = (*self._writers, self._path(self._file_rank)) if self._folder.is_claimed else ()
        self._sizes_at_close = {path: _size_of(path) for path in paths}
        self._folder.release()

    @property
    def _file_rank(self) -> int | None:
        """The rank in the name of this rank's journal file. None for the job's main journal."""
        return self._rank_group.label if self._rank_group.is_first else self._rank_group.rank

    def _begin(self, step: int) -> None:
        """Marks the start of a new attempt, which voids earlier faults, and earlier incidents from this step on."""
        if (
            not self._has_begun
            and self.earlier.size
            and (self._is_new_attempt or not self._rank_group.is_first)
        ):
            self._add_record(self._start_record(step))
            # The earlier attempt may have had more ranks, whose journals no other rank would mark.
            for rank in () if self._ranks.rank else journal_ranks(os.listdir(self._folder.path)):
                if rank >= self._rank_group.world:
                    self._write(rank, 1, lambda writer: writer.note(self._start_record(step)))
        self._has_begun = True

    def _start_record(self, step: int) -> dict[str, Any]:
        return {STARTS_AT: step, **({"command": self._command} if self._command else {})}

    def _end_line(self, timeout: float, end: events.StepEnded | None = None) -> None:
        """Queues the current step's line, and passes its norms to `on_norms`."""
        if self._turns:
            self._queue.append((self._turns, end))
            if (
                self._curves
                and self._rank_group.is_first
                and (snapshot := self._snapshot(self._turns, Timeouts.brief, []))
            ):
                self._curves.log_step(snapshot)
            self._turns = []
        if not (end and end.is_queued):
            self._flush(timeout)

    def _flush(self, timeout: float) -> None:
        """Writes the queued lines that are complete or overdue. With a `timeout`, it waits for all and writes them."""
        while self._queue:
            last = self._queue[0][0][-1]
            longest = (
                _FIRST_STEP_TIMEOUT
                if self._prefix is None and self._rank_group.label is not None
                else Timeouts.brief
            )
            is_due = len(self._queue) > (2 if last.reports.age > longest else _MOST_QUEUED_LINES)
            shards = last.measurement.shards
            if not (timeout or is_due or (last.reports.is_ready() and (not shards or shards.is_ready()))):
                return
            self._write_line(*self._queue.popleft(), timeout or _MINIMAL_TIMEOUT)

    def _write_line(
        self, turns: list[events.Committed], end: events.StepEnded | None, timeout: float
    ) -> None:
        results = [commit.result(timeout) for commit in turns]
        result, measurement = results[-1], turns[-1].measurement
        self._check_ranks(result)
        line = measurement.step, result.is_bad
        if self._last_line in ((measurement.step, True), line):  # a repeated step, as in L-BFGS's closure
            return
        self._last_line = line
        if len(turns) > 1:
            self.mark(RIVAL_LOSSES)
        is_on_some_ranks = len(result.bad_loss_ranks) < len(result.reports)
        context: dict[str, Any] = {
            "loss": sum(turn.loss or 0 for turn in results) if len(turns) > 1 else result.loss,
            "lr": turns[0].lr,
            "bad_loss_ranks": tuple(result.bad_loss_ranks) if is_on_some_ranks else (),
        }
        if measurement.unreduced:
            # DDP's hooks saw these gradients before any `unscale_`.
            scale = (
                measurement.loss_scale
                if measurement.scaler_scale is None
                else measurement.scaler_scale or None
            )
            unreduced = _snapshot_of(measurement, measurement.unreduced, "")
            self._append(replace(unreduced, rank=self._rank_group.rank, loss_scale=scale, **context))
        team_reports = [
            report for report in result.reports.values() if report.rank_group == self._rank_group.first
        ]
        nonfinite_copies = [report.nonfinite_copy for report in team_reports if report.nonfinite_copy]
        if not (self._rank_group.is_first and (snapshot := self._snapshot(turns, timeout, nonfinite_copies))):
            return
        first, weights = turns[0].measurement, end.weights() if end and end.weights else None
        record, figures = self._fingerprints(first, results[0], snapshot)
        stability = with_prefix(first.stability, self._prefix) if self._prefix else first.stability
        if figures is not None:
            stability = with_update(stability, figures, snapshot.layout)
        if len(turns) == 1:  # with several losses, the shares would cover only one of them
            spikes = [report.spike for report in team_reports if report.spike]
            stability = stability._replace(spike=self._spikes.merge(first.step, spikes))
        snapshot = replace(snapshot, stability=stability, **context)
        self._append(snapshot, {WEIGHTS_AFTER: weights, **record})
        self.on_step(snapshot)

    def _fingerprints(
        self, measurement: events.Measurement, result: AllRanksResult, snapshot: Snapshot
    ) -> tuple[dict[str, Any], Floats | None]:
        """The journal line's fingerprints, which need every rank's part, and the weights' statistics."""
        record, figures, samples = dict[str, Any](), None, 0
        sums = {rank: report.sums for rank, report in result.reports.items() if report.sums}
        if measurement.sums and len(sums) == self._rank_group.world:
            rank_group = [measurement.sums, *(sums[rank] for rank in self._rank_group.ranks[1:])]
            record, figures = record_of(
                list(sums.values()), rank_group, snapshot.layout.names, self._prefix or ""
            )
            samples = sum(rank_sums.batch.samples for rank_sums in sums.values())
        if not (measurement.sums and measurement.sums.batch.is_guessable):
            record[BATCH] = measurement.batch
        if measurement.settings:
            record[SETTINGS] = {**({"batch_size": samples} if samples else {}), **measurement.settings}
        return record, figures

    def _check_ranks(self, result: AllRanksResult) -> None:
        """Warns of ranks that do not report. At the first step, also checks the replicas and chooses the prefix."""
        if (absent := set(self._rank_group.ranks) - result.reports.keys()) and not self._ranks.is_cut_off:
            lost = "these steps" if self._rank_group.is_sharded else "that loss"
            self._warn(
                f"rank {some_of(sorted(absent))} is not recording in step with rank {self._rank_group.rank}, "
                f"so the journal lacks {lost}; record every step on every rank, to the same folder",
                kind="absent",
            )
        if self._prefix is None:
            rank_groups: dict[int, list[RankChecksums]] = {}
            for report in result.reports.values():
                if report.checksums:
                    rank_groups.setdefault(report.rank_group, []).append(report.checksums)
            self._prefix = prefixes(rank_groups).get(self._rank_group.first, "")
            if self._rank_group.is_first and (
                name := mismatched_replica(rank_groups.get(self._rank_group.first, ()))
            ):
                self._warn(
                    f"'{name}' differs between ranks that should hold replicas of it, so only one rank's gradient "
                    "of it is recorded: the first rank's, or a nonfinite one"
                )

    def _snapshot(
        self, turns: list[events.Committed], timeout: float, nonfinite_copies: list[GradientStats]
    ) -> Snapshot | None:
        """Combines a step's statistics over shards and optimizers.

        Returns None if a shard is missing, unless the others have a NaN or an Inf to show.
        """
        merged: GradientStats | None = None
        for commit in turns:
            figures = commit.measurement.figures
            if shards := commit.measurement.shards:
                figures = combined([shard.figures for shard in shards.collect(timeout).values()])
                if not (shards.is_complete or figures.total.nonfinite):
                    return None
            merged = (
                figures
                if merged is None or figures.total.nonfinite
                else _merge_turns(merged, figures, commit.updated)
            )
        assert merged is not None
        merged = combined([merged, *nonfinite_copies]) if nonfinite_copies else merged
        return replace(
            _snapshot_of(turns[-1].measurement, merged, self._prefix or ""), rank=self._rank_group.label
        )

    def add_incident(self, incident: Incident) -> None:
        self._flush(Timeouts.brief)
        self._begin(incident.step)
        if not self._writers:  # otherwise the first step's line would void the incident
            self._add_record(self._start_record(incident.step))
        self._add_record(incident.as_record())

    def mark(self, key: str) -> None:
        """Adds the line `{key: true}`, once."""
        if self._rank_group.is_first and key not in self.marks:
            self.marks.add(key)
            self._add_record({key: True})

    def add_fault(self, fault: Fault) -> None:
        self._begin(fault.step)
        self._add_record(replace(fault, command=self._command).as_record())

    def _add_record(self, record: Mapping[str, Any]) -> None:
        """Adds a line that is not a step to this rank's journal."""
        self._write(self._file_rank, 1, lambda writer: writer.note(record))

    def _append(self, snapshot: Snapshot, extras: Mapping[str, Any] = {}) -> None:
        self._write(snapshot.rank, len(snapshot.layout.names), lambda writer: writer.append(snapshot, extras))

    def _path(self, rank: int | None) -> str:
        return os.path.join(self._folder.path, journal_name(rank))

    def _write(self, rank: int | None, tensors: int, write: Callable[[JournalWriter], None]) -> None:
        with self._folder.writing() as folder:
            path = self._path(rank)
            # A later attempt is writing to it.
            is_taken = path in self._sizes_at_close and self._sizes_at_close[path] != _size_of(path)
            if not is_taken and self._folder.has_room(tensors * _LINE_BYTES, is_journal=True):
                write(self._writers.setdefault(path, JournalWriter(path)))
                self._on_write(folder)
                _written_here.add(path)
                if path in self._sizes_at_close:
                    self._sizes_at_close[path] = _size_of(path)


def _size_of(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


def _merge_turns(earlier: GradientStats, later: GradientStats, updated: frozenset[str]) -> GradientStats:
    """Merges the gradient statistics measured for two optimizers in the same training step.

    For a weight in both, `later` wins, unless an earlier optimizer has already stepped it (it is in `updated`).
    """
    kept = updated.intersection(earlier.layout.names)
    new = [at for at, name in enumerate(later.layout.names) if name not in kept]
    replaced = {later.layout.names[at] for at in new}
    old = [at for at, name in enumerate(earlier.layout.names) if name not in replaced]
    merged = combined([earlier.pick(old), later.pick(new)])
    places = {name: at for at, name in enumerate(merged.layout.names)}
    return merged.pick([places[name] for name in dict.fromkeys((*earlier.layout.names, *later.layout.names))])


def _snapshot_of(measurement: events.Measurement, figures: GradientStats, prefix: str) -> Snapshot:
    table, layout = figures.table, figures.layout
    columns = np.vstack(
        [table.rows[:, NAN:MAX_ABS].T, table.norms(2), table.norms(1), table.rows[:, MAX_ABS]]
    )
    return Snapshot(
        measurement.step,
        "",
        replace(layout, names=tuple(prefix + name for name in layout.names)) if prefix else layout,
        array("d", columns.tobytes()),
        figures.total,
        loss_scale=measurement.loss_scale,
        has_scaler=measurement.scaler_scale is not None,
        scaler_scale=measurement.scaler_scale,
    )
