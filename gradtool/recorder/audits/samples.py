"""Copies of a few entries of tensors, which is all that audits compare."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradtool.recorder.trace.operands import is_freed, is_plain, numbers_of
from gradtool.training import live

Sample = NDArray[np.float64]
_SMALL_BYTES = 1 << 15


def _picked(tensor: Any, entries: int) -> Tensor | None:
    """None for what has no plain values here: a sparse or quantised tensor, or one whose storage FSDP has freed."""
    if tensor is None or torch.nn.parameter.is_lazy(tensor):
        return None
    part = live.local(tensor)
    if not (is_plain(part) and part.numel() and part.data_ptr()) or is_freed(part):
        return None
    return live.sample(part, entries)


def launch_samples(
    tensors: Mapping[int, Tensor | None], entries: int = live.SAMPLE_ENTRIES
) -> Callable[[], dict[int, Sample]]:
    """The same entries of any tensor of one shape. The result waits for a device."""
    alike: dict[object, dict[int, Tensor]] = {}
    for key, tensor in tensors.items():
        if (picked := _picked(tensor, entries)) is not None:
            picked = picked.real if picked.is_complex() else picked
            alike.setdefault((picked.device, picked.dtype), {})[key] = picked
    keys, copies = (
        list(tensors),
        [(picks, live.host_copy(torch.cat(list(picks.values())))) for picks in alike.values()],
    )

    def read() -> dict[int, Sample]:
        found = {}
        for picks, copy in copies:
            values, start = copy().double().numpy(), 0
            for key, picked in picks.items():
                found[key], start = values[start : start + len(picked)], start + len(picked)
        return {key: found[key] for key in keys if key in found}

    return read


def samples_of(tensors: Mapping[int, Tensor | None], entries: int = live.SAMPLE_ENTRIES) -> dict[int, Sample]:
    return launch_samples(tensors, entries)()


def sample_of(tensor: Tensor | None) -> Sample | None:
    return samples_of({0: tensor}).get(0)


def has_nonzero(tensors: Iterable[Tensor | None]) -> bool:
    """A sample mostly shows that, and spares a pass over all of it."""
    gradients = [tensor for tensor in tensors if tensor is not None]
    return any(map(seems_nonzero, gradients)) or any(bool(numbers_of(one).any()) for one in gradients)


def seems_nonzero(tensor: Tensor | None) -> bool:
    return (sample := sample_of(tensor)) is not None and bool(sample.any())


def is_random_like(sample: Sample) -> bool:
    """Whether a tensor that equals it must be a copy. One that starts at 0 or 1 throughout equals many."""
    return len(np.unique(sample[-16:])) > 4


def checksum_of(tensors: Iterable[Tensor]) -> str | None:
    """A hash of a batch, too short to give it away."""
    return launch_checksum(tensors)()


def launch_checksum(tensors: Iterable[Tensor]) -> Callable[[], str | None]:
    parts, others = [], dict[int, Tensor]()
    for tensor in tensors:
        # Each step takes one, and reading a small tensor whole is quicker than any torch call.
        is_in_one_piece = is_plain(tensor) and tensor.is_cpu and tensor.is_contiguous()
        if is_in_one_piece and 0 < tensor.nbytes <= _SMALL_BYTES and tensor.data_ptr():
            parts.append(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
        else:
            others[len(others)] = tensor
    samples = launch_samples(others)

    def read() -> str | None:
        data = b"".join([*parts, *(sample.tobytes() for sample in samples().values())])
        return f"{zlib.crc32(data):08x}" if data else None

    return read
