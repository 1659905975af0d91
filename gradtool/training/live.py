"""Helpers for torch tensors in a running script.

They get plain values from sparse tensors, non-contiguous tensors and DTensors, sample entries, and choose the
engine (C, Triton or torch) that computes statistics on a device.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradtool.engines.choice import EngineChoice, open_engine
from gradtool.engines.torch_engine import TorchEngine
from gradtool.engines.triton_check import TritonKernels
from gradtool.execution.runner import Runner
from gradtool.formats.torch_tensors import STORED_TYPES
from gradtool.messages import warn

if TYPE_CHECKING:
    from gradtool.engines.native import NativeEngine

TensorOrTensors = Tensor | Iterable[Tensor | None]
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
SAMPLE_ENTRIES, _GOLDEN_RATIO = 256, 0.6180339887498949
_DEVICE_MEMORY = 256 << 20  # the budget for temporaries on a GPU


@contextmanager
def without_function_modes() -> Iterator[None]:
    """Disables torch function modes, such as the recorder's, which add microseconds to every tensor access."""
    with torch._C.DisableTorchFunction():
        yield


def listed(tensors: TensorOrTensors) -> list[Tensor]:
    """A tensor or an iterable of tensors as a list, without the None entries."""
    present = (
        [tensors] if isinstance(tensors, Tensor) else [tensor for tensor in tensors if tensor is not None]
    )
    for kind in set(map(type, present)):
        if not issubclass(kind, Tensor):
            raise TypeError(f"expected tensors, not {kind.__name__}")
    return present


@without_function_modes()
def has_meta(tensors: Iterable[Tensor]) -> bool:
    """Whether any tensor is on the meta device. As in torch, tensor results are then meta, and numeric ones raise."""
    return any(tensor.is_meta for tensor in tensors)


def is_distributed(tensor: Any) -> bool:
    """Whether the tensor is a DTensor. It checks attributes, since the class has moved between torch versions."""
    return type(tensor) not in PLAIN_TYPES and hasattr(tensor, "device_mesh") and hasattr(tensor, "to_local")


def dtensor_positions(tensors: Sequence[Tensor]) -> list[int]:
    """The positions of the DTensors in the list."""
    if set(map(type, tensors)).issubset(PLAIN_TYPES):
        return []
    return [at for at, tensor in enumerate(tensors) if is_distributed(tensor)]


def is_partial(tensor: Any) -> bool:
    """Whether the tensor is a DTensor with a Partial placement, whose ranks each hold one term of a sum."""
    return is_distributed(tensor) and any(placement.is_partial() for placement in tensor.placements)


def dtensor_package() -> Any:
    """The module that defines DTensor, which was private before torch 2.5."""
    return import_module(f"torch.distributed.{'tensor' if torch.__version__ >= '2.5' else '_tensor'}")


def _without_partial(placements: Iterable[Any]) -> list[Any]:
    """The placements with each Partial replaced by Replicate."""
    return [
        dtensor_package().Replicate() if placement.is_partial() else placement for placement in placements
    ]


def reduced(tensor: Any) -> Any:
    """All-reduces a Partial DTensor, and returns any other tensor unchanged."""
    return (
        tensor.redistribute(placements=_without_partial(tensor.placements)) if is_partial(tensor) else tensor
    )


def distributed_like(values: Tensor, like: Any, placements: Iterable[Any] | None = None) -> Any:
    """Distributes a full tensor that every rank has over the mesh of `like`, by default with its placements."""
    mesh = like.device_mesh
    replicated = type(like).from_local(
        values, mesh, [dtensor_package().Replicate()] * mesh.ndim, run_check=False
    )
    return replicated.redistribute(placements=_without_partial(placements or like.placements))


def whole(tensor: Any) -> Tensor:
    """The full tensor, plain and dense. For a DTensor this is a collective."""
    full: Tensor = tensor.full_tensor() if is_distributed(tensor) else tensor
    return full.to_dense()


def local(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor itself, detached and without a copy."""
    part = tensor.detach().to_local() if is_distributed(tensor) else tensor.detach()
    return part.wait() if hasattr(part, "wait") else part  # type: ignore[no-any-return]


def stored_values(tensor: Tensor) -> Tensor:
    """A sparse tensor's coalesced values, or a dense tensor unchanged."""
    if tensor.layout == torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view with the dimensions sorted by stride, which is contiguous for a transposed or channels_last tensor."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def blocks(tensor: Tensor, max_elements: int) -> Iterator[Tensor]:
    """Splits a tensor into consecutive views of at most `max_elements` each."""
    if tensor.numel() <= max_elements:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(max_elements)
    elif len(tensor) == 1:
        yield from blocks(tensor[0], max_elements)
    else:
        for part in tensor.split(max(1, max_elements * len(tensor) // tensor.numel())):
            yield from blocks(part, max_elements)


def sample_indices(numel: int, entries: int) -> NDArray[np.int64]:
    """Up to `entries` flat indices that are spread evenly over a tensor, without using a random generator.

    They step by the golden ratio, since a fixed stride could keep hitting the same column.
    """
    spread = np.unique((np.arange(entries) * _GOLDEN_RATIO % 1 * numel).astype(np.int64))
    return np.arange(numel) if numel <= entries else spread


@lru_cache(maxsize=256)
def sample_positions(numel: int, entries: int, device: torch.device) -> Tensor:
    """`sample_indices` as a cached tensor on the device."""
    with torch.inference_mode(False):
        return torch.from_numpy(sample_indices(numel, entries)).to(device, non_blocking=True)


def sample(tensor: Tensor, entries: int = SAMPLE_ENTRIES) -> Tensor:
    """Copies the entries at `sample_indices`, which depend only on the size. A small tensor is copied whole."""
    positions = sample_positions(tensor.numel(), entries, tensor.device)
    if tensor.is_contiguous():
        return tensor.view(-1).index_select(0, positions)
    return tensor.take(positions)


def measurable(block: Tensor) -> Tensor:
    """A tensor with the same magnitudes, in a dtype and on a device that an engine supports."""
    block = block if block.is_cuda else block.cpu()
    if block.dtype in STORED_TYPES:
        return block
    if not block.is_complex():
        raise TypeError(f"tensors of {block.dtype} cannot be measured")
    wide = block.to(torch.complex128)
    return wide.abs().masked_fill_(wide.isnan(), torch.nan)


def is_queued(device: torch.device) -> bool:
    """Whether the device runs asynchronously, so that reading a result on the host means a sync."""
    return device.type == "cuda"


def host_copy(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts an asynchronous copy to the host. Returns a function that waits for just that copy, and returns it."""
    if not tensor.is_cuda:
        copy = tensor.to("cpu", copy=True)
        return lambda: copy
    pinned = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return pinned

    return wait


@cache
def triton_kernels(device: torch.device) -> TritonKernels | None:
    """The device's Triton kernels; None if it is not a supported GPU, or if Triton is not installed."""
    return TritonKernels.if_installed(device, warn) if device.type == "cuda" else None


def native_engine(device: torch.device) -> NativeEngine | None:
    """The C engine; None for a GPU, or if the C kernels are not built."""
    engine = runner_for(device).engine
    return None if is_queued(device) or engine.name != "native" else cast("NativeEngine", engine)


def runner_for(device: torch.device) -> Runner:
    """The cached engine and thread pool for a device, with as many threads as torch uses."""
    # A forked child has none of its parent's threads, so it needs a pool of its own.
    return _runner(
        device if device.type == "cuda" else torch.device("cpu"), torch.get_num_threads(), os.getpid()
    )


@lru_cache(maxsize=32)
def _runner(device: torch.device, threads: int, process: int) -> Runner:
    if device.type == "cuda":
        # One lane, since the work runs on the caller's thread and stream.
        return Runner(TorchEngine(1, device, _DEVICE_MEMORY, triton_kernels(device)))
    return Runner(open_engine(EngineChoice(threads=threads), warn))
