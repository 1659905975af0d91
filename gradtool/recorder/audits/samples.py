"""Samples and checksums of tensors. Audits compare a few hundred entries of a tensor, never all of it."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradtool.recorder.trace.operands import is_freed, is_plain, real_entries
from gradtool.training import live

Sample = NDArray[np.float64]
_SMALL_BYTES = 1 << 15


def _sampled_entries(tensor: Any, entries: int) -> Tensor | None:
    """A sample of this rank's entries. None if the tensor is sparse, quantised or lazy, or FSDP has freed it."""
    if tensor is None or torch.nn.parameter.is_lazy(tensor):
        return None
    part = live.local(tensor)
    if not (is_plain(part) and part.numel() and part.data_ptr()) or is_freed(part):
        return None
    return live.sample(part, entries)


def launch_samples(
    tensors: Mapping[int, Tensor | None], entries: int = live.SAMPLE_ENTRIES
) -> Callable[[], dict[int, Sample]]:
    """Starts copying a sample of each tensor to the host, and returns a function that waits for the samples.

    Tensors of the same shape are sampled at the same entries.
    """
    keys = list(tensors)
    groups: dict[object, dict[int, Tensor]] = {}  # by device and dtype, so that each takes one copy
    for key, tensor in tensors.items():
        if (sample := _sampled_entries(tensor, entries)) is not None:
            sample = sample.real if sample.is_complex() else sample
            groups.setdefault((sample.device, sample.dtype), {})[key] = sample
    copies = [(group, live.host_copy(torch.cat(list(group.values())))) for group in groups.values()]

    def read() -> dict[int, Sample]:
        found = {}
        for group, copy in copies:
            values, start = copy().double().numpy(), 0
            for key, sample in group.items():
                found[key], start = values[start : start + len(sample)], start + len(sample)
        return {key: found[key] for key in keys if key in found}

    return read


def samples_of(tensors: Mapping[int, Tensor | None], entries: int = live.SAMPLE_ENTRIES) -> dict[int, Sample]:
    return launch_samples(tensors, entries)()


def sample_of(tensor: Tensor | None) -> Sample | None:
    return samples_of({0: tensor}).get(0)


def has_nonzero(tensors: Iterable[Tensor | None]) -> bool:
    """Whether any tensor has a nonzero entry. Samples are tried first, which usually saves a full pass."""
    present = [tensor for tensor in tensors if tensor is not None]
    return any(map(seems_nonzero, present)) or any(bool(real_entries(tensor).any()) for tensor in present)


def seems_nonzero(tensor: Tensor | None) -> bool:
    return (sample := sample_of(tensor)) is not None and bool(sample.any())


def is_distinctive(sample: Sample) -> bool:
    """Whether the values vary enough that an equal tensor must be a copy, unlike all zeros or all ones."""
    return len(np.unique(sample[-16:])) > 4


def checksum_of(tensors: Iterable[Tensor]) -> str | None:
    """A hash of a batch, too short to reveal the data."""
    return launch_checksum(tensors)()


def launch_checksum(tensors: Iterable[Tensor]) -> Callable[[], str | None]:
    """Starts hashing a batch, and returns a function that waits for the hash."""
    parts, others = [], dict[int, Tensor]()
    for tensor in tensors:
        # This runs at every step, and reading a small tensor's bytes is faster than any torch call.
        is_contiguous = is_plain(tensor) and tensor.is_cpu and tensor.is_contiguous()
        if is_contiguous and 0 < tensor.nbytes <= _SMALL_BYTES and tensor.data_ptr():
            parts.append(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
        else:
            others[len(others)] = tensor
    samples = launch_samples(others)

    def read() -> str | None:
        data = b"".join([*parts, *(sample.tobytes() for sample in samples().values())])
        return f"{zlib.crc32(data):08x}" if data else None

    return read
