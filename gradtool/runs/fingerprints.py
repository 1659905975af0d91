"""The per-step fingerprints that `compare` reads from a journal. docs/formats.md has the keys."""

from __future__ import annotations

from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradtool.signals import Floats

INPUTS, OUTPUTS, SMOOTH = "inputs", "outputs", "smooth"
START, WEIGHTS, EDITED, SETTINGS = "start", "weights", "edited", "settings"
WEIGHT_ENTRIES = 256  # sampled from each weight; two runs are comparable only if this is equal


@np.errstate(over="ignore")
def packed(figures: Floats) -> str:
    """Encodes values as base64 of little-endian float32."""
    return b2a_base64(figures.astype("<f4").tobytes(), newline=False).decode()


def _unpacked(text: str, rows: int, columns: int) -> Floats:
    return np.frombuffer(a2b_base64(text), "<f4").astype(float).reshape(rows, columns)


def picked(figures: Floats, names: Sequence[str], wanted: Sequence[str]) -> Floats:
    """The columns of the wanted names, with NaN for a name that is missing."""
    places = {name: at for at, name in enumerate(names)}
    padded = np.hstack([figures, np.full((len(figures), 1), np.nan)])
    return padded[:, [places.get(name, -1) for name in wanted]]


class Batch(NamedTuple):
    """The size and hashes of a step's batch."""

    samples: int
    entries: int
    hashes: Mapping[str, frozenset[str]]  # by input; two inputs are equal if they share any hash


class Output(NamedTuple):
    """The size of a module's output."""

    module_type: str
    numel: int
    size: float  # the root mean square


class Fingerprints(NamedTuple):
    """What one step recorded for `compare`."""

    batch: Batch | None = None
    outputs: Mapping[str, Output] = {}  # in the order in which the modules returned
    # A column for each tensor, with three rows: the weight's norm, its fingerprint, the previous update's norm.
    weights: Floats | None = None
    start: tuple[Sequence[str], Floats] | None = None  # all starting weights' names, norms and fingerprints
    edited: Floats | None = None  # the gradient norms after the script's in-place edits, still loss-scaled
    is_smooth: bool = False  # the loss's graph is known to have no ReLU, max or the like


def fingerprints_in(record: Mapping[str, Any], tensors: int) -> Fingerprints:
    """Parses the fingerprints of a step's line, whose layout has that many tensors."""
    batch = start = None
    if (inputs := record.get(INPUTS)) and inputs["hashes"]:
        hashes = {name: frozenset(map(str, values)) for name, values in inputs["hashes"].items()}
        batch = Batch(int(inputs["samples"]), int(inputs["entries"]), hashes)
    if stored := record.get(START):
        start = list(map(str, stored["names"])), _unpacked(stored["figures"], 2, len(stored["names"]))
    outputs = {
        name: Output(str(kind), int(numel), np.nan if size is None else float(size))
        for name, (kind, numel, size) in record.get(OUTPUTS, {}).items()
    }
    weights = _unpacked(record[WEIGHTS], 3, tensors) if WEIGHTS in record else None
    edited = _unpacked(record[EDITED], 1, tensors)[0] if EDITED in record else None
    return Fingerprints(batch, outputs, weights, start, edited, record.get(SMOOTH) is True)
