"""One checkpoint of a run. Its files are read lazily, and the results are cached."""

from __future__ import annotations

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar, cast

from gradtool.checkpoints.checksums import checksum_damage
from gradtool.checkpoints.scan import CheckpointScan, measure_source, merge_scans
from gradtool.checkpoints.values import without_padding
from gradtool.dumps.dump import Dump
from gradtool.dumps.roles import Role
from gradtool.dumps.slots import parameters_in
from gradtool.dumps.source import Source
from gradtool.dumps.zero import MASTER, join_zero_ranks
from gradtool.engines.base import Request
from gradtool.errors import FileError, UnreadableError
from gradtool.execution.context import Context
from gradtool.execution.measure import Norms, measure_tensors
from gradtool.formats.contents import read_contents
from gradtool.inventory.file_names import TRAINER_STATE
from gradtool.inventory.roles import FileRole, file_role
from gradtool.storage import stores
from gradtool.storage.file_cache import FileCache
from gradtool.storage.files import reading
from gradtool.storage.freshness import Fingerprint, is_settled, last_modified, paths_in
from gradtool.summary import Summary, merge

Value = TypeVar("Value")
_Updates = dict[str, tuple[tuple[int, ...], float | None]]
_MOST_COUNTERS = 8  # step counters to read; Adam has one for each parameter


@dataclass(eq=False)
class Checkpoint:
    """The files that hold the weights and optimizer state of one step."""

    path: str
    context: Context
    _cache: FileCache | None
    by_epoch: bool  # the log counts epochs, and so does `step`
    sources: dict[Source, Role] = field(default_factory=dict)
    step: int | None = None  # None if unknown, as for a model that was saved at the end
    # The previous and next checkpoints with the same pattern of names.
    earlier: Checkpoint | None = field(default=None, repr=False)
    later: Checkpoint | None = field(default=None, repr=False)
    is_abandoned: bool = False  # an attempt saved it after the step from which the next attempt went on
    is_contested: bool = False  # two attempts passed its step, and nothing shows which of them saved it

    @cached_property
    def joined(self) -> dict[Source, Role]:
        """The checkpoint's sources, with DeepSpeed ZeRO's per-rank files joined into one source."""
        return {source: self.sources.get(source, Role.OPTIMIZER) for source in join_zero_ranks(self.sources)}

    @cached_property
    def figures(self) -> CheckpointScan:
        """Scans the checkpoint's files, weights first. Stops at a damaged file or at nonfinite weights."""
        parts: list[CheckpointScan] = []
        # Weights first: they are smaller, and if they are bad the rest need not be read.
        for source in sorted(self.joined, key=lambda source: self.joined[source] is not Role.WEIGHTS):
            if not any(part.damage or part.weights for part in parts):
                parts.append(self._figures_of(source))
        return merge_scans(parts)

    @cached_property
    def checksum_damage(self) -> str | None:
        """Describes the file that fails its checksum, or returns None."""
        dumps = filter(None, map(self.opened, self.sources))
        paths = sorted(
            {*self.state_files, *(path for dump in dumps for path in paths_in(dump.fingerprint or ()))}
        )
        return self._cached(("checksums", *paths), lambda: checksum_damage(self.context.local_runner, paths))

    @property
    def predecessors(self) -> list[Checkpoint]:
        """The two previous checkpoints. Comparing with both catches a save that goes wrong twice in a row."""
        return list(filter(None, [self.earlier, self.earlier and self.earlier.earlier]))

    @property
    def was_read(self) -> bool:
        return "figures" in self.__dict__

    @property
    def has_fp16_moments(self) -> bool:
        """Whether Adam's second moments are stored in fp16. Reads only the headers."""
        dumps = (self.opened(source) for source in self.sources if source.is_named_as_pickled)
        tensors = (tensor for dump in dumps if dump for tensor in dump.tensors)
        return any(tensor.name.endswith(".exp_avg_sq") and tensor.dtype.name == "F16" for tensor in tensors)

    @cached_property
    def nbytes(self) -> int:
        return sum(file.data_end for dump in map(self.opened, self.sources) if dump for file in dump.files)

    @cached_property
    def saved_at(self) -> float:
        return last_modified(source.first_file or source.path for source in self.sources)

    @cached_property
    def names(self) -> dict[Role | None, set[str]]:
        """The tensor names by role, from the headers. Buffers count as weights.

        Empty tensors are left out, since a sharded model that was not gathered saves those.
        """
        names: dict[Role | None, set[str]] = defaultdict(set)
        for source, role in self.sources.items():
            dump = self.opened(source)
            roles = dump.state.roles if dump and dump.state else {}
            for tensor in dump.tensors if dump else ():
                if all(tensor.shape):
                    names[roles.get(tensor.name) if roles else role].add(tensor.name)
        return names

    @cached_property
    def state_files(self) -> list[str]:
        """The small files in the checkpoint's folder that a resume needs, such as the scheduler's state."""
        paths = (os.path.join(self.path, name) for name in sorted(stores.readable_names(self.path)))
        roles = (FileRole.TRAINING_STATE, FileRole.TRAINER_STATE)
        return [path for path in paths if file_role(path, ())[0] in roles]

    @cached_property
    def trainer_state(self) -> dict[str, Any]:
        """The contents of trainer_state.json. Empty if the file is missing or damaged."""
        path = os.path.join(self.path, TRAINER_STATE)
        if path not in self.state_files:
            return {}
        with suppress(ValueError, RecursionError), reading(path), stores.open_stream(path) as file:
            if isinstance(state := json.load(file), dict):
                return state
        return {}

    def is_cut(self, state_file: str) -> bool:
        """Whether one of `state_files` is truncated or damaged."""
        if state_file.endswith(TRAINER_STATE):
            return not self.trainer_state
        try:
            return read_contents(state_file).is_cut
        except UnreadableError:  # a disk or network error does not show that the checkpoint is damaged
            raise
        except FileError:
            return True

    @cached_property
    def saved_steps(self) -> dict[str, int]:
        """The steps stored inside the checkpoint, keyed by where each was found, most reliable first."""
        saved: Any = None if self.by_epoch else self.trainer_state.get("global_step")
        counted = None
        for source in self.sources:
            dump = self.opened(source) if source.is_named_as_pickled else None
            if dump and dump.state and saved is None:
                saved = dump.state.values.get("epoch") if self.by_epoch else dump.state.step
            if dump and not self.by_epoch and (counted := self._optimizer_steps(dump)) is not None:
                break
        steps = {"its saved state": saved, "its optimizer state": counted}
        return {holder: step for holder, step in steps.items() if type(step) is int}

    def _optimizer_steps(self, dump: Dump) -> int | None:
        moments = dump.state.moments if dump.state else {}
        counters = [
            tensor
            for tensor in dump.tensors
            if tensor.name in moments and moments[tensor.name].kind == "step"
        ]
        with suppress(FileError, ValueError):
            found = measure_tensors(self.context.local_runner, counters[:_MOST_COUNTERS], Norms(Request(())))
            return int(max(summary.max_abs for summary in found))
        return None

    def summaries(self, names: Set[str]) -> dict[str, Summary]:
        """Measures the named tensors. Those that are missing or hold NaN or Inf are left out."""
        parts: dict[str, list[Summary]] = defaultdict(list)
        for source in self.joined if names else ():
            with suppress(FileError):
                dump = self.context.open_named(source)
                tensors = [
                    without_padding(tensor) or tensor for tensor in dump.tensors if tensor.name in names
                ]
                found = measure_tensors(self.context.local_runner, tensors, Norms(Request(())))
                for tensor, summary in zip(tensors, found, strict=True):
                    parts[tensor.name].append(summary)
        merged = {name: merge(of_ranks, ()) for name, of_ranks in parts.items()}
        return {name: summary for name, summary in merged.items() if not summary.nonfinite}

    def opened(self, source: Source) -> Dump | None:
        """The source's headers, or None if they cannot be read."""
        try:
            return self.context.open(source)
        except FileError:
            return None

    def _figures_of(self, source: Source) -> CheckpointScan:
        def measure() -> tuple[tuple[Any, ...], Fingerprint | None]:
            figures, files = measure_source(self.context, source, self.joined[source])
            return tuple(figures), files

        return CheckpointScan(
            *self._cached(
                ("figures", CheckpointScan._fields, *source[:3], self.joined[source].value), measure
            )
        )

    def _cached(
        self, key: tuple[object, ...], measure: Callable[[], tuple[Value, Fingerprint | None]]
    ) -> Value:
        """Returns the value cached under `key`, or computes it and caches it until the measured files change."""
        if self._cache and (known := self._cache.get(key)):
            return cast(Value, known[1])
        opened_ns = time.time_ns()
        value, files = measure()
        if self._cache and files and is_settled(files, opened_ns):
            self._cache.put(key, (files, value))
            self._cache.save()
        return value

    def _weights(self) -> Dump | None:
        """The trained floating-point weights, if one source holds them all."""
        # ZeRO's master weights are the more precise, and in stage 3 the only ones.
        partitioned = [source for source in self.joined if source.is_partitioned]
        if len(partitioned) == 1 and (dump := self.opened(partitioned[0])):
            masters = (tensor for tensor in dump.tensors if tensor.name.endswith(f".{MASTER}"))
            renamed = [tensor._replace(name=tensor.name.removesuffix(f".{MASTER}")) for tensor in masters]
            return replace(dump, tensors=renamed)
        found = [
            dump
            for source, role in self.sources.items()
            if role is Role.WEIGHTS and (dump := self.opened(source))
        ]
        if len(found) != 1:
            return None
        dump = found[0]
        names = parameters_in(dump).shapes
        return replace(
            dump,
            tensors=[tensor for tensor in dump.tensors if tensor.name in names and tensor.dtype.encoding],
        )

    def updates_since(self, earlier: Checkpoint) -> _Updates:
        """Each weight's shape and relative update, norm(new - old) / norm(old), which is None if old is 0."""
        key = ("updates", *(source[:3] for source in (*earlier.sources, *self.sources)))
        return self._cached(key, lambda: self._measure_updates(earlier))

    def _measure_updates(self, earlier: Checkpoint) -> tuple[_Updates, Fingerprint | None]:
        from gradtool.engines.difference import Tolerance
        from gradtool.ops.compare import compare

        before, after = earlier._weights(), self._weights()
        if not (before and after):
            return {}, None
        try:
            pairs = compare(replace(self.context, cluster=None), before, after, Tolerance(), (1, 1)).pairs
        except FileError:
            return {}, None
        updates = {}
        for (_, tensor), change in pairs:
            size = change.a.norm(2)
            moved = float("nan") if change.nonfinite_mismatches else change.gap.norm(2)
            updates[tensor.name] = tensor.shape, None if moved and not size else moved / (size or 1)
        return updates, before.fingerprint and after.fingerprint and before.fingerprint + after.fingerprint
