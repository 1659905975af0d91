"""The weights and optimizer state that a run saved. They are read only when someone asks what state they are in."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

from gradtool.checkpoints.figures import Figures, measured, together
from gradtool.dumps.dump import Dump
from gradtool.dumps.roles import Role
from gradtool.dumps.slots import parameters_in
from gradtool.dumps.source import Source
from gradtool.errors import FileError, UnreadableError
from gradtool.execution.context import Context
from gradtool.formats.contents import read_contents
from gradtool.storage import stores
from gradtool.storage.file_cache import FileCache
from gradtool.storage.freshness import Fingerprint, is_settled

_SMALL_FILE = re.compile(r"trainer_state\.json|(scheduler|scaler|rng_state(_[0-9]+)?)\.(pt|pth|bin)")


@dataclass(eq=False)
class Checkpoint:
    path: str
    step: int | None  # in the log's unit. None if nothing says, as of a model that was saved at the end
    context: Context
    _cache: FileCache | None
    sources: dict[Source, Role] = field(default_factory=dict)
    earlier: Checkpoint | None = None  # the one before it in the same place
    is_abandoned: bool = False  # an earlier attempt saved it, after the step from which the last went on

    @cached_property
    def figures(self) -> Figures:
        # A save that was killed between two files leaves each of them whole.
        if self.earlier and (lacking := self.earlier._files() - self._files()):
            kind = min(lacking)
            what = f"{lacking[kind]} of the files" if self._files()[kind] else "the file"
            return Figures(f"it lacks {what} like {kind} that {os.path.basename(self.earlier.path)} has")
        if cut := next(filter(_is_cut, self._small_files()), None):
            return Figures(f"{os.path.basename(cut)}: cut short")
        parts: list[Figures] = []
        # The weights first: they are the smaller, and if they are bad the rest need not be read.
        for source in sorted(self.sources, key=lambda source: self.sources[source] is not Role.WEIGHTS):
            if not any(part.damage or part.weights for part in parts):
                parts.append(self._figures_of(source))
        return together(parts)

    @property
    def was_read(self) -> bool:
        return "figures" in self.__dict__

    @property
    def has_fp16_moments(self) -> bool:
        """By its headers."""
        dumps = (self.opened(source) for source in self.sources if source.is_named_as_pickled)
        tensors = (tensor for dump in dumps if dump for tensor in dump.tensors)
        return any(tensor.name.endswith(".exp_avg_sq") and tensor.dtype.name == "F16" for tensor in tensors)

    def _small_files(self) -> list[str]:
        names = stores.readable_names(self.path) if stores.is_folder(self.path) else []
        return [os.path.join(self.path, name) for name in names if _SMALL_FILE.fullmatch(name)]

    def _files(self) -> Counter[str]:
        """By kind. An index counts for its shards, whose number may change."""
        paths = [path for source in self.sources for path in source.indexes or source.files[:1]]
        paths += [path for path in self._small_files() if "rng" not in os.path.basename(path)]
        return Counter(re.sub(r"[0-9.]*[0-9]", "N", os.path.basename(path)) for path in paths)

    def _figures_of(self, source: Source) -> Figures:
        key, opened_ns = ("figures", *source[:3], self.sources[source].value), time.time_ns()
        if self._cache and (known := self._cache.get(key)):
            return Figures(*known[1:])
        figures, files = measured(self.context, source, self.sources[source])
        self._remember(key, files, opened_ns, tuple(figures))
        return figures

    def _remember(
        self, key: tuple[object, ...], files: Fingerprint | None, opened_ns: int, values: tuple[object, ...]
    ) -> None:
        if self._cache and files and is_settled(files, opened_ns):
            self._cache.put(key, (files, *values))
            self._cache.save()

    @cached_property
    def nbytes(self) -> int:
        return sum(file.data_end for dump in map(self.opened, self.sources) if dump for file in dump.files)

    def opened(self, source: Source) -> Dump | None:
        try:
            return self.context.open(source)
        except FileError:
            return None

    def _weights(self) -> tuple[Source, Dump] | None:
        found = [
            (source, dump)
            for source, role in self.sources.items()
            if role is Role.WEIGHTS and (dump := self.opened(source))
        ]
        if len(found) != 1:
            return None
        source, dump = found[0]
        names = parameters_in(dump).shapes
        return source, replace(
            dump, tensors=[one for one in dump.tensors if one.name in names and one.dtype.encoding]
        )

    def updates_since(self, earlier: Checkpoint) -> dict[str, tuple[tuple[int, ...], float | None]]:
        """Each weight's shape, and the norm of its change over the norm that it had. None if it moved from 0."""
        from gradtool.engines.difference import Tolerance
        from gradtool.ops.compare import compare

        opened_ns, before, after = time.time_ns(), earlier._weights(), self._weights()
        if not (before and after):
            return {}
        key = ("updates", *before[0][:3], *after[0][:3])
        if self._cache and (known := self._cache.get(key)):
            return dict(known[1])
        try:
            pairs = compare(
                replace(self.context, cluster=None), before[1], after[1], Tolerance(), (1, 1)
            ).pairs
        except FileError:
            return {}
        updates = {}
        for (_, tensor), change in pairs:
            size, moved = (
                change.a.norm(2),
                float("nan") if change.nonfinite_mismatches else change.gap.norm(2),
            )
            updates[tensor.name] = tensor.shape, None if moved and not size else moved / (size or 1)
        files = (
            before[1].fingerprint and after[1].fingerprint and before[1].fingerprint + after[1].fingerprint
        )
        self._remember(key, files, opened_ns, (updates,))
        return updates


def _is_cut(path: str) -> bool:
    try:
        if path.endswith(".json"):
            file = stores.open_file(path)
            return not file.read(max((file.size or 0) - 64, 0), 64).rstrip().endswith(b"}")
        return read_contents(path).is_cut
    except UnreadableError:
        raise
    except FileError:
        return True
