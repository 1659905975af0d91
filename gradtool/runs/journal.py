"""Writes and reads the recorder's journal: a JSON line for each layout, step and incident.

docs/formats.md has the keys.
"""

from __future__ import annotations

import json
import math
import os
import struct
import zlib
from array import array
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gradtool.errors import DumpError
from gradtool.names import counted, some_of
from gradtool.runs.faults import FAULT_KEY, Fault
from gradtool.runs.fingerprints import SETTINGS, Fingerprints, fingerprints_in
from gradtool.runs.incidents import INCIDENT_KEY, MARKS, PHASES, STARTS_AT, Incident
from gradtool.runs.json_records import from_record
from gradtool.runs.secrets import environment_secrets
from gradtool.runs.settings import Setting, flat_settings
from gradtool.runs.snapshot import COLUMNS, SNAPSHOT_ORDERS, Change, Layout, Snapshot, joint_norms, total_of
from gradtool.runs.stability import STABILITY, stability_in
from gradtool.signals import Floats
from gradtool.storage.files import reading
from gradtool.storage.stores import open_stream
from gradtool.storage.urls import is_url
from gradtool.summary import Summary

JOURNAL_VERSION = 1
_KEPT_BYTES = 16 << 20  # per-tensor data beyond this many bytes of a journal is read from disk on demand
_READ_BYTES = 1 << 18
WEIGHTS_AFTER, BATCH = "weights_after", "batch"  # the keys of a step's fingerprints
_PARSE_ERRORS = (
    ValueError,
    TypeError,
    KeyError,
    AttributeError,
    OverflowError,
    RecursionError,
    zlib.error,
    struct.error,
)
_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode_start = json.JSONDecoder().raw_decode

# A step's line ends in these three keys. They are joined and split as bytes, since they are most of the line
# and hold nothing that JSON escapes.
_SUMMARY_KEY, _FIGURES_KEY, _CRC_KEY = b',"summary":"', b'","figures":"', b'","crc":"%08x"}\n'
_CRC_BYTES = len(_CRC_KEY % 0)
# Four counts, the L2 and L1 norms, the largest magnitude; then a Change.
_SUMMARY = struct.Struct("<4q3dqi2d")
_UNKNOWN_CHANGE = Change(-1, -1, 0.0, 0.0)


def _json_number(value: float | None) -> float | str | None:
    """Strict JSON has no NaN or Infinity, so they go as strings."""
    return value if value is None or math.isfinite(value) else json.dumps(value)


def _checksum(text: bytes, layout: Layout) -> int:
    """A line's CRC-32. It is seeded with the number of tensors, so that it fails under another model's layout."""
    return zlib.crc32(text, len(layout.names))


class _Norms(NamedTuple):
    """Each tensor's L2 norm at a finite step, with the loss scale divided out."""

    layout: Layout
    values: Floats
    checksum: int


@np.errstate(all="ignore")
def _norms_and_change(
    last: _Norms | None, layout: Layout, figures: array[float], divisor: float
) -> tuple[Floats, Change | None]:
    """A step's per-tensor norms, and the largest change since `last`.

    A tie gives no Change, since only the reader knows the forward order that breaks it.
    """
    count = len(layout.names)
    norms = np.frombuffer(figures, float, count, 8 * count * COLUMNS.index("l2")) / divisor
    if not (last and last.layout is layout and count):
        return norms, None
    changes = abs(norms - last.values)
    at = int(changes.argmax())
    largest, changes[at] = changes.item(at), 0
    if not largest:
        return norms, Change(last.checksum, -1, 0.0, 0.0)
    if largest > changes.item(changes.argmax()):
        return norms, Change(last.checksum, at, last.values.item(at), norms.item(at))
    return norms, None


class JournalWriter:
    """Appends to a journal. Each step is one unbuffered write, so a kill can cut only the last line."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._layout: Layout | None = None  # None until this writer's line is known to end the file
        self._last: _Norms | None = None

    def append(self, snapshot: Snapshot, extras: Mapping[str, Any] = {}) -> None:
        """Writes a step, after a layout line if its tensors have changed. Empty `extras` are left out."""
        layout, figures, header = snapshot.layout, snapshot.figures, b""
        if layout == self._layout:
            layout = self._layout
        else:
            tensors = {"names": layout.names, "dtypes": layout.dtypes, "shapes": layout.shapes}
            header = _line_of({"gradtool_journal": JOURNAL_VERSION, "rank": snapshot.rank, **tensors})
        total = snapshot.total
        record: dict[str, Any] = {
            "step": snapshot.step,
            "norm": _json_number(snapshot.norm),
            "nonfinite": total.nonfinite,
            "loss": _json_number(snapshot.loss),
            "lr": _json_number(snapshot.lr),
            "loss_scale": _json_number(snapshot.loss_scale),
            "scaler": _json_number(snapshot.scaler_scale) if snapshot.has_scaler else snapshot.has_scaler,
        }
        if snapshot.bad_loss_ranks:
            record["bad_loss_ranks"] = snapshot.bad_loss_ranks
        if snapshot.stability and (stability := snapshot.stability.as_record()):
            record[STABILITY] = stability
        record |= {key: value for key, value in extras.items() if value}
        norms, change = _norms_and_change(self._last, layout, figures, snapshot.divisor)
        counts = total.nan, total.posinf, total.neginf, total.zeros
        # The total's own norms can differ in the last bit from those that a reader adds up over the tensors.
        summary = _SUMMARY.pack(*counts, *joint_norms(figures), total.max_abs, *(change or _UNKNOWN_CHANGE))
        text = b"".join(
            [
                _encode(record).removesuffix("}").encode(),
                _SUMMARY_KEY,
                b2a_base64(summary, newline=False),
                _FIGURES_KEY,
                b2a_base64(zlib.compress(figures, 1), newline=False),
            ]
        )
        checksum = _checksum(text, layout)
        self._write(header + text + _CRC_KEY % checksum)
        self._layout = layout
        if not total.nonfinite:
            self._last = _Norms(layout, norms, checksum)

    def note(self, record: Mapping[str, Any]) -> None:
        """Writes a line that is not a step, such as an incident."""
        self._write(_line_of(record))

    def _write(self, text: bytes) -> None:
        layout, self._layout = self._layout, None
        file = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            if layout is None and (size := os.fstat(file).st_size) and os.pread(file, 1, size - 1) != b"\n":
                text = b"\n" + text
            while text:
                text = text[os.write(file, text) :]
        finally:
            os.close(file)
        self._layout = layout


def _line_of(record: Mapping[str, Any]) -> bytes:
    return f"{_encode(record)}\n".encode()


def _inflated(text: bytes | str, layout: Layout) -> array[float]:
    """Decodes and decompresses the per-tensor statistics (`figures`) of a journal line."""
    size = 8 * len(COLUMNS) * len(layout.names)
    inflater = zlib.decompressobj()
    raw = inflater.decompress(a2b_base64(text), size + 1)
    if len(raw) != size or not inflater.eof:
        raise ValueError("figures of another layout")
    return array("d", raw)


@dataclass(slots=True)
class _StepLine:
    """A step's line, from which its per-tensor data is decoded on demand. A long journal's would fill the memory."""

    path: str
    layout: Layout
    position: int
    length: int
    kept: bytes  # empty if the line is left on disk

    def _read(self) -> bytes:
        if self.kept:
            return self.kept
        with reading(self.path), open(self.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), self.length, self.position)

    def figures(self) -> array[float]:
        try:
            line = self._read()
            _, found, tail = line.rpartition(_FIGURES_KEY)
            text = tail.partition(b'"')[0]
            is_as_written = found and b"\\" not in text
            return _inflated(text if is_as_written else json.loads(line)["figures"], self.layout)
        except _PARSE_ERRORS as error:
            raise DumpError(self.path, "was rewritten while it was being read; try again") from error

    def fingerprints(self) -> Fingerprints:
        try:
            return fingerprints_in(json.loads(self._read()), len(self.layout.names))
        except _PARSE_ERRORS:  # fingerprints are optional, and a script may have edited the line
            return Fingerprints()


class JournalReader:
    """Reads a journal. Each `read` continues where the last one ended, so that a live run can be followed."""

    def __init__(self, path: str, notify: Callable[[str], None], *, fingerprints: bool = False) -> None:
        self._path, self._notify, self._wants_fingerprints = path, notify, fingerprints
        self._kept_bytes = math.inf if is_url(path) else _KEPT_BYTES
        self._position = self._line = 0
        self._layout: Layout | None = None
        self._rank: int | None = None
        self._may_have_resumed = False
        self._has_new_layout = False
        self._has_started = False  # a `starts_at` line has already dropped the earlier attempt's incidents
        self._last_step = -math.inf
        self.resumed_at: list[int] = []  # the steps at which a new recorder took over
        self.incidents: list[Incident] = []  # of the last attempt, and of the steps that it resumed from
        self.faults: list[Fault] = []  # of the last attempt, or of the last `gradtool run`
        self.marks: set[str] = set()
        self.settings: dict[str, Setting] = {}  # of the last attempt

    def read(self, *, live: bool = False) -> list[Snapshot]:
        """The new steps. With `live`, an unfinished last line is left for the next call."""
        snapshots, damaged = [], []
        with reading(self._path), self._open() as file:
            if file.seek(0, os.SEEK_END) < self._position:  # the journal was replaced
                self._position = self._line = 0
                self.incidents, self.faults = [], []
            file.seek(self._position)
            for line in file:
                if live and not line.endswith(b"\n"):
                    break
                self._line += 1
                try:
                    if snapshot := self._summarized_step(line) or self._parse(line):
                        snapshots.append(snapshot)
                except _PARSE_ERRORS:
                    damaged.append(self._line)
                    if b'"gradtool_journal"' in line:
                        self._layout = None
                self._position += len(line)
        has_records = snapshots or self.incidents or self.faults
        if damaged and self._layout is None and not has_records and self._line > 1:
            raise DumpError(self._path, "is not a gradtool journal, or its first line is lost")
        if damaged:
            lines = counted(len(damaged), "cut or damaged line")
            self._notify(f"{self._path}: skipped {lines} (line {some_of(damaged)})")
        return snapshots

    def _open(self) -> BinaryIO:
        return open_stream(self._path) if is_url(self._path) else open(self._path, "rb", _READ_BYTES)

    def _summarized_step(self, line: bytes) -> Snapshot | None:
        """The fast path: reads a step's `summary` without its per-tensor data. None unless the line's CRC matches."""
        layout, text = self._layout, line[:-_CRC_BYTES]
        if layout is None or not line.endswith(_CRC_KEY % (checksum := _checksum(text, layout))):
            return None
        head, _, summary = text.rpartition(_FIGURES_KEY)[0].rpartition(_SUMMARY_KEY)
        nan, posinf, neginf, zeros, l2, l1, largest, since, at, before, after = _SUMMARY.unpack(
            a2b_base64(summary)
        )
        total = Summary(
            layout.numel, nan, posinf, neginf, zeros, largest, SNAPSHOT_ORDERS, (l2, 1.0, l1, 1.0)
        )
        record, _ = _decode_start(head.decode() + "}")
        snapshot = self._step(line, record, layout, total)
        snapshot.checksum = checksum
        snapshot.change = Change(since, at, before, after) if since >= 0 and at < len(layout.names) else None
        return snapshot

    def _parse(self, line: bytes) -> Snapshot | None:
        if not line.strip():
            return None
        record = json.loads(line)
        if "gradtool_journal" in record:
            self._read_layout(record)
        elif INCIDENT_KEY in record:
            incident = from_record(Incident, {**record, "kind": record[INCIDENT_KEY]})
            if incident.origin and incident.origin.phase not in PHASES:
                raise ValueError("not an incident")
            self.incidents.append(incident)
        elif FAULT_KEY in record:
            self.faults.append(from_record(Fault, {**record, "cause": record[FAULT_KEY]}))
        elif STARTS_AT in record:
            self.incidents = [incident for incident in self.incidents if incident.step < record[STARTS_AT]]
            self.faults = [
                fault for fault in self.faults if fault.command and fault.command == record.get("command")
            ]
            self._has_started = True
        elif marks := {key for key in MARKS if key in record}:
            self.marks |= marks
        elif layout := self._layout:  # a step that has no summary, or was edited
            return self._step(
                line, record, layout, total_of(_inflated(record["figures"], layout), layout.numel)
            )
        else:
            raise ValueError("not a step of a known layout")
        return None

    def _step(self, line: bytes, record: dict[str, Any], layout: Layout, total: Summary) -> Snapshot:
        kept = line if self._position < self._kept_bytes else b""
        stored = _StepLine(self._path, layout, self._position, len(line), kept)
        step, scaler = record["step"], record.get("scaler")
        loss, lr, scale = record.get("loss"), record.get("lr"), record.get("loss_scale")
        if type(step) is not int:
            raise ValueError("not a step")
        snapshot = Snapshot(
            step,
            self._path,
            layout,
            stored.figures,
            total,
            self._rank,
            None if scale is None else float(scale),
            None if loss is None else float(loss),
            None if lr is None else float(lr),
        )
        if self._wants_fingerprints:
            snapshot.fingerprints = stored.fingerprints
        if scaler is not None:
            snapshot.has_scaler = scaler is not False
            snapshot.scaler_scale = None if scaler is False else float(scaler)
        if type(record.get(SETTINGS)) is dict:
            self.settings = flat_settings(record[SETTINGS], secrets=environment_secrets())
        if STABILITY in record:
            with suppress(*_PARSE_ERRORS):  # it is optional, and a script may have edited the line
                snapshot.stability = stability_in(record[STABILITY])
        if "bad_loss_ranks" in record:
            snapshot.bad_loss_ranks = tuple(map(int, record["bad_loss_ranks"]))
        if not self._has_started and (self._has_new_layout or step < self._last_step):
            self.incidents = [incident for incident in self.incidents if incident.step < step]
        self._has_new_layout, self._has_started, self._last_step = False, False, step
        if self._may_have_resumed:
            self.resumed_at.append(step)
            self._may_have_resumed = False
        return snapshot

    def _read_layout(self, record: dict[str, Any]) -> None:
        if record["gradtool_journal"] > JOURNAL_VERSION:
            raise DumpError(
                self._path, f"is a journal of version {record['gradtool_journal']}; upgrade gradtool"
            )
        names, dtypes = (tuple(map(str, record[key])) for key in ("names", "dtypes"))
        shapes = tuple(tuple(map(int, shape)) for shape in record["shapes"])
        if not len(names) == len(dtypes) == len(shapes):
            raise ValueError("columns of unequal length")
        layout = Layout(names, dtypes, shapes, ordered=True)
        # A running recorder writes a layout only when it changes, so a repeated layout means a new process.
        self._may_have_resumed, self._has_new_layout = layout == self._layout, True
        self._layout = self._layout if self._may_have_resumed else layout
        self._rank = None if record["rank"] is None else int(record["rank"])
