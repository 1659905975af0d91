"""A model's modules, named as if it had no wrappers."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from functools import lru_cache

from torch import Tensor, nn
from torch.optim import Optimizer

# Children that wrappers hold their module under: torch.compile, activation checkpointing, FSDP1.
UNNAMED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
# Classes that hold theirs as `module`, by name, since DeepSpeed and Megatron may not be installed.
_WRAPPERS = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "Float16Module"}

# By the id of an optimizer that a library steps on master weights: the model's weights that they stand for.
MODEL_WEIGHTS: dict[int, dict[int, Tensor]] = {}


def link_weights(optimizer: Optimizer, weights: Iterable[Tensor]) -> None:
    MODEL_WEIGHTS[id(optimizer)] = {id(weight): weight for weight in weights}
    weakref.finalize(optimizer, MODEL_WEIGHTS.pop, id(optimizer), None)


def is_wrapper(module: nn.Module) -> bool:
    return _is_wrapper(type(module))  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _is_wrapper(kind: type) -> bool:
    return any(base.__name__ in _WRAPPERS for base in kind.__mro__)


def named_modules(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """In the model's order. A wrapper has the name of what it wraps, and a shared module comes twice."""
    yield name, model
    for key, child in model._modules.items():
        if child is not None:
            is_unnamed = key in UNNAMED_CHILDREN or (key == "module" and is_wrapper(model))
            yield from named_modules(child, name if is_unnamed else dotted(name, key))


def dotted(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def weights_of(optimizers: Iterable[Optimizer]) -> dict[int, Tensor]:
    """By id. In place of a library's master weights, it gives the model's."""
    weights: dict[int, Tensor] = {}
    for optimizer in optimizers:
        weights |= MODEL_WEIGHTS.get(id(optimizer)) or {id(one): one for one in tensors_of(optimizer)}
    return weights


def tensors_of(optimizer: Optimizer) -> list[Tensor]:
    """Those that it updates itself."""
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def unwrapped(model: nn.Module) -> nn.Module:
    return [module for name, module in named_modules(model) if not name][-1]


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    """A shared one appears once, under its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for owner, module in named_modules(model):
        for name, tensor in module._buffers.items():
            if tensor is not None and id(tensor) not in found:
                found[id(tensor)] = dotted(owner, name), tensor
    return dict(found.values())
