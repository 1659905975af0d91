"""Hashes a step's inputs, independently of the samples' order and of their split over micro-batches and ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradtool.recorder.trace.operands import is_plain
from gradtool.training import live

_PRIME = (1 << 31) - 1
_TOKENS, _FEATURES = 4096, 128  # hashed per sample: its first tokens, or a spread of its other values
_MOST_SAMPLES = 4096  # per micro-batch; more are probably a graph's nodes, and would be slow
_MASK = "attention_mask"
# A batch with less content than this could be recovered from its hash by trying every possible batch.
_FEWEST_TOKENS, _FEWEST_VALUES = 16, 4
Hashes = NDArray[np.uint64]


class BatchSums(NamedTuple):
    """The sum of the hashes of a batch's samples, which can be added to another part's."""

    samples: int = 0
    entries: int = 0  # of the first input
    # By input, the sum of its samples' hashes. With an attention mask, a second sum leaves the padding out.
    hashes: Mapping[str, tuple[int, ...]] = {}
    is_guessable: bool = False  # a micro-batch is so small that its hash would reveal it

    def as_record(self) -> dict[str, Any]:
        """The journal's record. The hashes are averaged, so that ranks which share a batch count as one."""
        inverse = pow(self.samples, -1, _PRIME)
        means = {
            name: [f"{total * inverse % _PRIME:08x}" for total in sums] for name, sums in self.hashes.items()
        }
        return {"samples": self.samples, "entries": self.entries, "hashes": means}


def merge_batch_sums(parts: Iterable[BatchSums]) -> BatchSums:
    samples, entries, hashes, is_guessable = 0, 0, dict[str, tuple[int, ...]](), False
    for part in parts:
        samples, entries = samples + part.samples, entries + part.entries
        is_guessable |= part.is_guessable
        for name, sums in part.hashes.items():
            hashes[name] = tuple(map(sum, zip(sums, hashes.get(name, (0, 0)), strict=False)))
    return BatchSums(samples, entries, hashes, is_guessable)


def launch_batch_sums(inputs: Mapping[str, Tensor]) -> Callable[[], BatchSums]:
    """Launches the hash of one micro-batch. The samples lie along the first input's first dimension."""
    inputs = {
        name: tensor
        for name, tensor in inputs.items()
        if is_plain(tensor) and tensor.numel() and not tensor.is_complex()
    }
    first = next(iter(inputs.values()), None)
    if first is None or (samples := len(first)) > _MOST_SAMPLES:
        return BatchSums
    entries = first.numel()
    copies = {
        name: live.host_copy(
            _hashed_values(tensor if len(tensor) == samples else tensor.reshape(samples, -1))
        )
        for name, tensor in inputs.items()
        if len(tensor) == samples
        or (tensor.ndim == 1 and len(tensor) % samples == 0)  # as flattened labels are
    }

    main = next((name for name in copies if name != _MASK), _MASK)
    fewest = _FEWEST_TOKENS if _is_token_ids(inputs[main]) else _FEWEST_VALUES

    def read() -> BatchSums:
        rows = {name: copy().numpy().astype(np.uint64) for name, copy in copies.items()}
        mask = rows[_MASK] > 0 if _MASK in rows else None
        variants = [_sample_hashes(rows, None)] + ([] if mask is None else [_sample_hashes(rows, mask)])
        sums = {name: tuple(int((variant[name] % _PRIME).sum()) for variant in variants) for name in rows}
        return BatchSums(samples, entries, sums, not _has_content(rows[main], mask, fewest))

    return read


def _is_token_ids(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and not tensor.is_floating_point()


def _has_content(rows: Hashes, mask: NDArray[np.bool_] | None, fewest: int) -> bool:
    """Whether the samples hold at least `fewest` values, not counting padding, repeated values or repeated samples."""
    counts: dict[bytes, int] = {}
    for index, row in enumerate(rows):  # the first sample usually settles it
        values = row[mask[index]] if mask is not None and mask.shape == rows.shape else row
        counts[values.tobytes()] = 1 + int(np.count_nonzero(values[1:] != values[:-1]))
        if sum(counts.values()) >= fewest:
            return True
    return False


def _hashed_values(tensor: Tensor) -> Tensor:
    """A row of integers for each sample. Floats are rounded to bfloat16, so that casting to it keeps the hash."""
    if _is_token_ids(tensor):
        return tensor[:, :_TOKENS]
    positions = live.sample_positions(tensor.numel() // len(tensor), _FEATURES, tensor.device)
    if tensor.is_contiguous() or tensor.ndim == 1:
        rows = tensor.reshape(len(tensor), -1).index_select(1, positions)
    else:
        starts = torch.arange(0, tensor.numel(), tensor.numel() // len(tensor), device=tensor.device)
        rows = tensor.take(starts[:, None] + positions)
    return rows.to(torch.bfloat16).view(torch.int16) if tensor.is_floating_point() else rows


def _sample_hashes(rows: Mapping[str, Hashes], mask: NDArray[np.bool_] | None) -> dict[str, Hashes]:
    """Hashes each sample of each input. The first input's hash is mixed in, so swapped labels show and stay secret."""
    hashes: dict[str, Hashes] = {}
    for name, values in rows.items():
        factors = _factors()[: values.shape[1]]
        if mask is not None and mask.shape == values.shape:
            factors = factors[mask.cumsum(1) - 1] * mask
        hashes[name] = _mixed((values * factors).sum(1) + next(iter(hashes.values()), np.uint64(1)))
    return hashes


@lru_cache(maxsize=1)
def _factors() -> Hashes:
    return _mixed(np.arange(1, _TOKENS + 1, dtype=np.uint64))


def _mixed(values: Hashes) -> Hashes:
    """Mixes the bits by multiply and xor-shift, so that the sum over samples is not linear in their values."""
    for _ in range(2):
        values = values * np.uint64(0x9E3779B97F4A7C15)
        values ^= values >> np.uint64(29)
    return values
