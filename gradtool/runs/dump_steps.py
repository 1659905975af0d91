"""Measures a run's dumps into snapshots, and gives each a step and a rank."""

from __future__ import annotations

import math
import time
from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gradtool.dumps.opening import open_dump
from gradtool.dumps.roles import Role
from gradtool.dumps.source import Source
from gradtool.engines.base import Request
from gradtool.errors import DumpError, FileError
from gradtool.execution.context import Context
from gradtool.execution.dispatch import scan_sources
from gradtool.execution.measure import Norms, measure_tensors
from gradtool.execution.scan import Scan, by_role
from gradtool.runs.dump_roles import gradients_in, role_by_figures
from gradtool.runs.snapshot import Layout, Snapshot, snapshot_of
from gradtool.signals import Floats
from gradtool.storage.file_cache import FileCache
from gradtool.storage.freshness import (
    Fingerprint,
    files_unchanged,
    fingerprint,
    is_settled,
    seconds_unchanged,
)
from gradtool.storage.stores import is_file
from gradtool.summary import Summary

_UNNUMBERED = -(1 << 62)  # the step of a dump that states none, until it is given one
_WRITE_TIMEOUT = 10  # seconds that a live run's unreadable file must stay unchanged before it is reported

Place = tuple[int, int | None]  # a step and a rank


class DumpSteps:
    """The snapshots of a run's dumps. Each `read` measures only the new dumps whose steps are in no journal."""

    def __init__(
        self, context: Context, request: Request, cache: FileCache | None, *, checks_roles: bool
    ) -> None:
        """With `checks_roles`, a dump whose values look like weights or optimizer state goes to `not_gradients`."""
        self._context, self._request, self._cache, self._checks_roles = context, request, cache, checks_roles
        self._seen: dict[str, Fingerprint] = {}  # by each source's path
        self._sources: dict[Place, Source] = {}
        self._layouts: dict[Layout, Layout] = {}
        self._by_position: bool | None = None
        self._positions: Counter[int | None] = Counter()
        self.snapshots: dict[Place, Snapshot] = {}
        self.not_gradients: dict[Source, Role] = {}

    def read(
        self, sources: Sequence[Source], journalled: Collection[Place], errors: list[FileError], *, live: bool
    ) -> None:
        """Adds the new dumps to `snapshots`. With `live`, a file that is still being written is left for later."""
        new = []
        for source in sources:
            if journalled and (places := _journalled_places(source, journalled)):
                self._sources |= places
            elif source.path not in self._seen or not files_unchanged(self._seen[source.path]):
                new.append(source)
        try:
            measured = self._measured(new, errors, live)
        finally:
            if self._cache and (cause := self._cache.save()):
                self._context.listener.notify_once(f"summaries are not cached: {cause}")
        for snapshot in self._numbered(list(self._gradients(measured)), errors, bool(journalled)):
            self.snapshots[snapshot.step, snapshot.rank] = snapshot

    @property
    def steps(self) -> set[int]:
        """The steps that have a dump, including those that were read from a journal."""
        return {step for step, _ in self._sources}

    def _gradients(self, measured: list[tuple[Source, Snapshot]]) -> Iterator[tuple[Source, Snapshot]]:
        for source, snapshot in measured:
            if not self._checks_roles:
                yield source, snapshot
            elif (role := role_by_figures(source, snapshot)) is Role.GRADIENTS:
                yield source, gradients_in(snapshot, self._context.listener.notify)
            else:
                self.not_gradients[source] = role

    def _measured(
        self, sources: list[Source], errors: list[FileError], live: bool
    ) -> list[tuple[Source, Snapshot]]:
        """The snapshot of each readable source, from the cache or from a scan."""
        listener, found = self._context.listener, {}
        for source in sources:
            if self._cache and (entry := self._cache.get(source[:3])):
                self._seen[source.path], notices, stored = entry
                found[source] = self._from_cache(source.path, stored)
                for notice in notices:
                    listener.notify(notice)
        uncached, opened_ns = [source for source in sources if source not in found], time.time_ns()
        outcomes = scan_sources(self._context, uncached, lambda _: Norms(self._request)) if uncached else ()
        for source, outcome in zip(uncached, outcomes, strict=True):
            if isinstance(outcome, FileError):
                files = fingerprint((*source.files, *source.indexes) or [source.path]) or ()
                if not live or (files and seconds_unchanged(files) > _WRITE_TIMEOUT):
                    errors.append(outcome)
                    self._seen[source.path] = files
                continue
            found[source] = snapshot = self._snapshot(outcome)
            opened = outcome.dump.fingerprint
            self._seen[source.path] = opened or ()
            if self._cache and opened and is_settled(opened, opened_ns) and not snapshot.partial:
                self._cache.put(source[:3], (opened, list(outcome.notices), _for_cache(snapshot)))
        return [(source, found[source]) for source in sources if source in found]

    def _from_cache(self, path: str, stored: tuple[Any, ...]) -> Snapshot:
        step, tensors, figures, total, rank, loss_scale = stored
        layout = self._layouts.setdefault(Layout(*tensors), Layout(*tensors))
        return Snapshot(step, path, layout, array("d", figures), Summary(*total), rank, loss_scale)

    def _snapshot(self, scan: Scan[Summary]) -> Snapshot:
        # A pickled file may hold weights and optimizer state beside its gradients.
        scan = next((part for part in by_role([scan]) if part.dump.role is Role.GRADIENTS), scan)
        dump, tensors = scan.dump, scan.tensors
        names = tuple(tensor.name for tensor in tensors)
        dtypes = tuple(tensor.dtype.name for tensor in tensors)
        layout = Layout(names, dtypes, tuple(tensor.shape for tensor in tensors), dump.ordered)
        step = _UNNUMBERED if dump.step is None else dump.step
        snapshot = snapshot_of(
            step, dump.path, self._layouts.setdefault(layout, layout), scan.results, self._request.orders
        )
        return replace(snapshot, rank=dump.rank, loss_scale=dump.loss_scale, partial=dump.partial)

    def _numbered(
        self, measured: list[tuple[Source, Snapshot]], errors: list[FileError], has_journal: bool
    ) -> Iterator[Snapshot]:
        """Gives each dump a unique step and rank. If the names give no distinct steps, dumps are numbered in order."""
        notify = self._context.listener.notify
        if self._by_position is None and measured:
            places = {
                (snapshot.step, snapshot.rank) for _, snapshot in measured if snapshot.step != _UNNUMBERED
            }
            self._by_position = not has_journal and len(places) <= len(measured) / 2
            if self._by_position and len(measured) > len({snapshot.rank for _, snapshot in measured}):
                notify(
                    "the file names give no distinct step numbers, so the dumps are numbered from 0 in natural order"
                )
        for source, snapshot in measured:
            if self._by_position:
                snapshot = replace(snapshot, step=self._positions[snapshot.rank])
                self._positions[snapshot.rank] += 1
            if snapshot.step == _UNNUMBERED:
                notify(f"{source.path}: skipped, as neither its name nor its metadata gives a step")
                continue
            first = self._sources.setdefault((snapshot.step, snapshot.rank), source)
            if first.path == source.path:
                yield snapshot
            else:
                advice = "remove one, or put `rankN` in each rank's file name"
                errors.append(
                    DumpError(source.path, f"is step {snapshot.step}, as is {first.path}; {advice}")
                )

    def row_norms(self, snapshot: Snapshot, name: str) -> Floats | None:
        """The L2 norm of each row of a tensor, with the loss scale still in it.

        None if the step has no dump that can be read again, or if its dump is from another attempt.
        """
        from gradtool.ops.row_norms import RowNorms

        source = self._sources.get((snapshot.step, snapshot.rank))
        if source is None or not all(map(is_file, source.files)):
            return None
        try:
            dump = open_dump(source, lambda _: None, salvage=self._context.salvage)
            tensors = [tensor for tensor in dump.tensors if tensor.name == name]
            found = measure_tensors(self._context.local_runner, tensors, RowNorms())
            dump.verify()
        except DumpError:
            return None
        expected = snapshot.columns()["l2"][snapshot.layout.names.index(name)]
        is_same_gradient = found and math.isclose(math.hypot(*found[0].tolist()), expected, rel_tol=1e-6)
        return found[0] if is_same_gradient else None


def _for_cache(snapshot: Snapshot) -> tuple[Any, ...]:
    """A snapshot as plain tuples. marshal stores those of a shared layout only once."""
    layout = snapshot.layout
    tensors = layout.names, layout.dtypes, layout.shapes, layout.ordered
    return snapshot.step, tensors, snapshot.figures, tuple(snapshot.total), snapshot.rank, snapshot.loss_scale


def _journalled_places(source: Source, journalled: Collection[Place]) -> dict[Place, Source]:
    """Maps (step, rank) to a dump's parts if the journals already cover all of them, and is empty otherwise.

    The dumps of pipeline stages share no tensor, so they are found as one source, though each has its own journal.
    """
    for parts in ([source], [source._replace(path=file, files=(file,)) for file in source.files]):
        places: dict[Place, Source] = {}
        for part in parts:
            step, rank = part.named_step_and_rank()
            if step is not None and (step, rank) in journalled:
                places[step, rank] = part
        if len(places) == len(parts):
            return places
    return {}
