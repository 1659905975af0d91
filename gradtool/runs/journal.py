"""The recorder's journal: JSON lines, one for each layout, step and incident. docs/formats.md has the keys."""

from __future__ import annotations

import base64
import json
import math
import os
import zlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from mmap import ACCESS_READ, mmap
from typing import Any

from gradtool.errors import DumpError
from gradtool.names import counted, some_of
from gradtool.runs.incidents import INCIDENT_KEY, RIVAL_LOSSES, STARTS_AT, Incident, incident_in
from gradtool.runs.snapshot import COLUMNS, Layout, Snapshot, total_of
from gradtool.storage.files import reading
from gradtool.storage.stores import open_stream
from gradtool.storage.urls import is_url

JOURNAL_VERSION = 1
_KEPT_BYTES = 16 << 20  # of a journal, for which the figures stay in memory
_WEIGHTS_AFTER = "weights_after"
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError, zlib.error)


def _plain(value: float | None) -> float | str | None:
    """Strict JSON has no NaN or Infinity, so they go as strings."""
    return value if value is None or math.isfinite(value) else json.dumps(value)


class JournalWriter:
    """Each step is one append with no buffering, so a kill can cut only the last line."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._layout: Layout | None = None  # None: the file's end is not known to be ours, or whole

    def append(self, snapshot: Snapshot, weights_after: str | None = None) -> None:
        layout = snapshot.layout
        records: list[dict[str, Any]] = []
        if layout != self._layout:
            tensors = {"names": layout.names, "dtypes": layout.dtypes, "shapes": layout.shapes}
            records.append({"gradtool_journal": JOURNAL_VERSION, "rank": snapshot.rank, **tensors})
        records.append(
            {
                "step": snapshot.step,
                "norm": _plain(snapshot.norm),
                "nonfinite": snapshot.total.nonfinite,
                **{key: _plain(getattr(snapshot, key)) for key in ("loss", "lr", "loss_scale")},
                "scaler": _plain(snapshot.scaler_scale) if snapshot.has_scaler else snapshot.has_scaler,
                **({"bad_loss_ranks": snapshot.bad_loss_ranks} if snapshot.bad_loss_ranks else {}),
                **({_WEIGHTS_AFTER: weights_after} if weights_after else {}),
                "figures": base64.b64encode(zlib.compress(snapshot.figures.tobytes(), 1)).decode(),
            }
        )
        self._write(records)
        self._layout = layout

    def note(self, record: Mapping[str, Any]) -> None:
        """A line that is no step."""
        self._write([record])

    def _write(self, records: Sequence[Mapping[str, Any]]) -> None:
        text = "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records).encode()
        layout, self._layout = self._layout, None
        fresh = layout is None
        with open(self._path, "a+b") as file:
            if fresh and file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                text = b"\n" + text
            file.write(text)
        self._layout = layout


def step_that_left(path: str, weights: str) -> int | None:
    """The latest step whose update left the weights with this fingerprint."""
    with (
        suppress(OSError, *_DAMAGE),
        open(path, "rb") as file,
        mmap(file.fileno(), 0, access=ACCESS_READ) as text,
    ):
        if (place := text.rfind(f'"{_WEIGHTS_AFTER}":"{weights}"'.encode())) >= 0:
            text.seek(text.rfind(b"\n", 0, place) + 1)
            return int(json.loads(text.readline())["step"])
    return None


def _figures_in(record: dict[str, Any], layout: Layout) -> array[float]:
    size = 8 * len(COLUMNS) * len(layout.names)
    inflater = zlib.decompressobj()
    raw = inflater.decompress(base64.b64decode(record["figures"]), size + 1)
    if len(raw) != size or not inflater.eof:
        raise ValueError("figures of another layout")
    return array("d", raw)


@dataclass(frozen=True, slots=True)
class _Line:
    """Call it to read a step's figures again."""

    path: str
    position: int
    layout: Layout

    def __call__(self) -> array[float]:
        with reading(self.path), open_stream(self.path) as file:
            file.seek(self.position)
            try:
                return _figures_in(json.loads(file.readline()), self.layout)
            except _DAMAGE as error:
                raise DumpError(self.path, "was rewritten while it was being read; try again") from error


class JournalReader:
    """Reads what has been added since the last call, so that a live run can be followed."""

    def __init__(self, path: str, notify: Callable[[str], None]) -> None:
        self._path, self._notify = path, notify
        self._position = self._line = 0
        self._layout: Layout | None = None
        self._rank: int | None = None
        self._may_have_resumed = False
        self._has_new_layout = False
        self._has_started = False  # by a `starts_at` line, so the incidents since then are this attempt's
        self._last_step = -math.inf
        self.resumed_at: list[int] = []  # the steps at which a new recorder took over
        self.incidents: list[Incident] = []  # of the last attempt, and of the steps that it resumed from
        self.has_rival_losses = False

    def read(self, *, live: bool = False) -> list[Snapshot]:
        """With `live`, an unfinished last line is left for the next call."""
        snapshots, damaged = [], []
        with reading(self._path), open_stream(self._path) as file:
            if file.seek(0, os.SEEK_END) < self._position:  # it has been started anew
                self._position = self._line = 0
                self.incidents = []
            file.seek(self._position)
            for line in file:
                if live and not line.endswith(b"\n"):
                    break
                self._line += 1
                try:
                    snapshots += self._parse(line) if line.strip() else []
                except _DAMAGE:
                    damaged.append(self._line)
                    if b'"gradtool_journal"' in line:
                        self._layout = None
                self._position += len(line)
        if damaged and self._layout is None and not snapshots and not self.incidents and self._line > 1:
            raise DumpError(self._path, "is not a gradtool journal, or its first line is lost")
        if damaged:
            lines = counted(len(damaged), "cut or damaged line")
            self._notify(f"{self._path}: skipped {lines} (line {some_of(damaged)})")
        return snapshots

    def _parse(self, line: bytes) -> list[Snapshot]:
        record = json.loads(line)
        if "gradtool_journal" in record:
            self._begin(record)
            return []
        if INCIDENT_KEY in record:
            self.incidents.append(incident_in(record))
            return []
        if STARTS_AT in record:
            self.incidents = [incident for incident in self.incidents if incident.step < record[STARTS_AT]]
            self._has_started = True
            return []
        if RIVAL_LOSSES in record:
            self.has_rival_losses = True
            return []
        if self._layout is None or type(record["step"]) is not int:
            raise ValueError("not a step of a known layout")
        loss, lr, scale = (
            None if record.get(key) is None else float(record[key]) for key in ("loss", "lr", "loss_scale")
        )
        figures = _figures_in(record, self._layout)
        scaler = record.get("scaler")
        snapshot = Snapshot(
            record["step"],
            self._path,
            self._layout,
            figures
            if self._position < _KEPT_BYTES or is_url(self._path)
            else _Line(self._path, self._position, self._layout),
            total_of(figures, self._layout.numel),
            self._rank,
            scale,
            loss,
            lr,
            has_scaler=None if scaler is None else scaler is not False,
            scaler_scale=None if scaler is None or scaler is False else float(scaler),
            bad_loss_ranks=tuple(map(int, record.get("bad_loss_ranks", ()))),
        )
        if not self._has_started and (self._has_new_layout or snapshot.step < self._last_step):
            self.incidents = [incident for incident in self.incidents if incident.step < snapshot.step]
        self._has_new_layout, self._has_started, self._last_step = False, False, snapshot.step
        if self._may_have_resumed:
            self.resumed_at.append(snapshot.step)
            self._may_have_resumed = False
        return [snapshot]

    def _begin(self, record: dict[str, Any]) -> None:
        if record["gradtool_journal"] > JOURNAL_VERSION:
            raise DumpError(
                self._path, f"is a journal of version {record['gradtool_journal']}; upgrade gradtool"
            )
        names, dtypes = (tuple(map(str, record[key])) for key in ("names", "dtypes"))
        shapes = tuple(tuple(map(int, shape)) for shape in record["shapes"])
        if not len(names) == len(dtypes) == len(shapes):
            raise ValueError("columns of unequal length")
        layout = Layout(names, dtypes, shapes, ordered=True)
        # A recorder that goes on writes a layout only when it has changed.
        self._may_have_resumed, self._has_new_layout = layout == self._layout, True
        self._layout = self._layout if self._may_have_resumed else layout
        self._rank = None if record["rank"] is None else int(record["rank"])
