"""Caches each dump's snapshot between commands."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from gradtool.dumps.source import Source
from gradtool.runs.snapshot import Layout, Snapshot
from gradtool.storage.file_cache import FileCache
from gradtool.storage.freshness import Fingerprint
from gradtool.summary import Summary


class StepCache:
    """Snapshots by source, in a FileCache. Each distinct layout is stored once."""

    def __init__(self, paths: Sequence[str], settings: object) -> None:
        self._cache = FileCache(paths, settings)
        self._layouts = [Layout(*layout) for layout in self._cache.shared]
        self._numbers = {layout: number for number, layout in enumerate(self._layouts)}
        self.save = self._cache.save

    def get(self, source: Source) -> tuple[Snapshot, Fingerprint, list[str]] | None:
        """The cached snapshot, its files' fingerprint, and the notices from measuring it. None if there is no entry."""
        if (entry := self._cache.get(source[:3])) is None:
            return None
        files, notices, step, layout, figures, total, rank, loss_scale = entry
        snapshot = Snapshot(
            step, source.path, self._layouts[layout], array("d", figures), Summary(*total), rank, loss_scale
        )
        return snapshot, files, notices

    def put(self, source: Source, snapshot: Snapshot, files: Fingerprint, notices: list[str]) -> None:
        if (layout := snapshot.layout) not in self._numbers:
            self._numbers[layout] = len(self._layouts)
            self._layouts.append(layout)
            self._cache.shared.append((layout.names, layout.dtypes, layout.shapes, layout.ordered))
        figures = (self._numbers[layout], snapshot.figures, tuple(snapshot.total))
        self._cache.put(
            source[:3], (files, notices, snapshot.step, *figures, snapshot.rank, snapshot.loss_scale)
        )
