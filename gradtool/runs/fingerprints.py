"""The fingerprints in a journal's line, which `compare` reads. docs/formats.md has the keys."""

from __future__ import annotations

from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradtool.signals import Floats

INPUTS, OUTPUTS, SMOOTH = "inputs", "outputs", "smooth"
START, WEIGHTS, EDITED, SETTINGS = "start", "weights", "edited", "settings"
WEIGHT_ENTRIES = 256  # that are followed. Runs can be compared only if it is the same for both.


@np.errstate(over="ignore")
def packed(figures: Floats) -> str:
    return b2a_base64(figures.astype("<f4").tobytes(), newline=False).decode()


def _unpacked(text: str, rows: int, columns: int) -> Floats:
    return np.frombuffer(a2b_base64(text), "<f4").astype(float).reshape(rows, columns)


def picked(figures: Floats, names: Sequence[str], wanted: Sequence[str]) -> Floats:
    """The columns of the wanted names. NaN for one that is not there."""
    places = {name: at for at, name in enumerate(names)}
    padded = np.hstack([figures, np.full((len(figures), 1), np.nan)])
    return padded[:, [places.get(name, -1) for name in wanted]]


class Batch(NamedTuple):
    samples: int
    entries: int
    hashes: Mapping[str, frozenset[str]]  # by input. Two inputs are the same if they share one.


class Output(NamedTuple):
    module_type: str
    numel: int
    size: float  # the root mean square


class Fingerprints(NamedTuple):
    batch: Batch | None = None
    outputs: Mapping[str, Output] = {}  # in the order in which the modules returned
    # For each of the layout's tensors: its weight's norm and fingerprint, and the norm of the update before.
    weights: Floats | None = None
    start: tuple[Sequence[str], Floats] | None = None  # the first two of those, for frozen weights too
    edited: Floats | None = None  # the gradients' norms after the script's own changes, with any loss scale
    is_smooth: bool = False  # the loss's graph is known to have no ReLU, max or the like


def fingerprints_in(record: Mapping[str, Any], tensors: int) -> Fingerprints:
    batch, start = record.get(INPUTS), record.get(START)
    hashes = {name: frozenset(map(str, one)) for name, one in batch["hashes"].items()} if batch else {}
    return Fingerprints(
        Batch(int(batch["samples"]), int(batch["entries"]), hashes) if batch and hashes else None,
        {
            name: Output(str(kind), int(numel), np.nan if size is None else float(size))
            for name, (kind, numel, size) in record.get(OUTPUTS, {}).items()
        },
        _unpacked(record[WEIGHTS], 3, tensors) if WEIGHTS in record else None,
        (list(map(str, start["names"])), _unpacked(start["figures"], 2, len(start["names"])))
        if start
        else None,
        _unpacked(record[EDITED], 1, tensors)[0] if EDITED in record else None,
        record.get(SMOOTH) is True,
    )
