"""Any tensor, whether sparse, strided or distributed, as dense local values that an engine can take."""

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
_DEVICE_MEMORY = 256 << 20  # for temporaries, beside the model


@contextmanager
def unwatched() -> Iterator[None]:
    """Under a function mode, such as a recorder's, each look at a tensor would take microseconds."""
    with torch._C.DisableTorchFunction():
        yield


def listed(tensors: TensorOrTensors) -> list[Tensor]:
    found = [tensors] if isinstance(tensors, Tensor) else [tensor for tensor in tensors if tensor is not None]
    for kind in set(map(type, found)):
        if not issubclass(kind, Tensor):
            raise TypeError(f"expected tensors, not {kind.__name__}")
    return found


@unwatched()
def has_meta(tensors: Iterable[Tensor]) -> bool:
    """As in torch, a result that is a tensor is then a meta tensor too, and one that is a number is an error."""
    return any(tensor.is_meta for tensor in tensors)


def is_distributed(tensor: Any) -> bool:
    """Whether it is a DTensor. By its attributes, since the class has moved between torch versions."""
    return type(tensor) not in PLAIN_TYPES and hasattr(tensor, "device_mesh") and hasattr(tensor, "to_local")


def distributed_among(tensors: Sequence[Tensor]) -> list[int]:
    """Their places."""
    if set(map(type, tensors)).issubset(PLAIN_TYPES):
        return []
    return [at for at, tensor in enumerate(tensors) if is_distributed(tensor)]


def is_partial(tensor: Any) -> bool:
    return is_distributed(tensor) and any(placement.is_partial() for placement in tensor.placements)


def dtensor_package() -> Any:
    # It has been public since torch 2.5.
    return import_module(f"torch.distributed.{'tensor' if torch.__version__ >= '2.5' else '_tensor'}")


def _summed(placements: Iterable[Any]) -> list[Any]:
    return [
        dtensor_package().Replicate() if placement.is_partial() else placement for placement in placements
    ]


def reduced(tensor: Any) -> Any:
    """A DTensor whose ranks hold terms of a sum, with that sum carried out. Anything else, as it is."""
    return tensor.redistribute(placements=_summed(tensor.placements)) if is_partial(tensor) else tensor


def distributed_like(values: Tensor, like: Any, placements: Iterable[Any] | None = None) -> Any:
    """Values that every rank has whole, on a DTensor's mesh, and by default with its placements."""
    mesh = like.device_mesh
    everywhere = type(like).from_local(
        values, mesh, [dtensor_package().Replicate()] * mesh.ndim, run_check=False
    )
    return everywhere.redistribute(placements=_summed(placements or like.placements))


def whole(tensor: Any) -> Tensor:
    """A plain dense tensor with all the values, on every rank."""
    full: Tensor = tensor.full_tensor() if is_distributed(tensor) else tensor
    return full.to_dense()


def local(tensor: Any) -> Tensor:
    """This rank's part, detached, in the same memory."""
    part = tensor.detach().to_local() if is_distributed(tensor) else tensor.detach()
    return part.wait() if hasattr(part, "wait") else part  # type: ignore[no-any-return]


def stored_values(tensor: Tensor) -> Tensor:
    """A sparse tensor's values, with repeated indices summed. A dense one, as it is."""
    if tensor.layout == torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view that is contiguous if the tensor is only transposed or channels_last."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def blocks(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """Views that make up the tensor in order, none with more than `most` elements."""
    if tensor.numel() <= most:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(most)
    elif len(tensor) == 1:
        yield from blocks(tensor[0], most)
    else:
        for part in tensor.split(max(1, most * len(tensor) // tensor.numel())):
            yield from blocks(part, most)


def sample_indices(numel: int, entries: int) -> NDArray[np.int64]:
    """Spread by the golden ratio, since a fixed stride may meet only one column. It draws no random number."""
    spread = np.unique((np.arange(entries) * _GOLDEN_RATIO % 1 * numel).astype(np.int64))
    return np.arange(numel) if numel <= entries else spread


@lru_cache(maxsize=256)
def sample_positions(numel: int, entries: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(sample_indices(numel, entries)).to(device, non_blocking=True)


def sample(tensor: Tensor, entries: int = SAMPLE_ENTRIES) -> Tensor:
    """A copy of the same few entries of any tensor of one shape. A sample's sample is all of it."""
    positions = sample_positions(tensor.numel(), entries, tensor.device)
    if tensor.is_contiguous():
        return tensor.view(-1).index_select(0, positions)
    return tensor.take(positions)


def measurable(block: Tensor) -> Tensor:
    """With the same magnitudes, in a dtype and on a device that an engine has."""
    block = block if block.is_cuda else block.cpu()
    if block.dtype in STORED_TYPES:
        return block
    if not block.is_complex():
        raise TypeError(f"tensors of {block.dtype} cannot be measured")
    wide = block.to(torch.complex128)
    return wide.abs().masked_fill_(wide.isnan(), torch.nan)


def is_queued(device: torch.device) -> bool:
    """Whether its work is queued, so that reading a result means waiting for it."""
    return device.type == "cuda"


def host_copy(tensor: Tensor) -> Callable[[], Tensor]:
    """Queues a copy of its present values. The result gives that, and waits for nothing that was queued later."""
    if not tensor.is_cuda:
        copy = tensor.to("cpu", copy=True)
        return lambda: copy
    pinned, copied = (
        tensor.to("cpu", non_blocking=True),
        torch.cuda.current_stream(tensor.device).record_event(),
    )

    def wait() -> Tensor:
        copied.synchronize()
        return pinned

    return wait


@cache
def triton_kernels(device: torch.device) -> TritonKernels | None:
    return TritonKernels.if_installed(device, warn) if device.type == "cuda" else None


def native_engine(device: torch.device) -> NativeEngine | None:
    """None for a GPU, and where the kernels were not built."""
    engine = runner_for(device).engine
    return None if is_queued(device) or engine.name != "native" else cast("NativeEngine", engine)


def runner_for(device: torch.device) -> Runner:
    # A forked child has none of its parent's threads, so it needs a pool of its own.
    return _runner(
        device if device.type == "cuda" else torch.device("cpu"), torch.get_num_threads(), os.getpid()
    )


@lru_cache(maxsize=32)
def _runner(device: torch.device, threads: int, process: int) -> Runner:
    if device.type == "cuda":
        # It is used on the caller's thread and stream.
        return Runner(TorchEngine(1, device, _DEVICE_MEMORY, triton_kernels(device)))
    return Runner(open_engine(EngineChoice(threads=threads), warn))
