"""Names a model's modules and buffers as if it had no wrappers, and finds the weights that optimizers train."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from functools import lru_cache

from torch import Tensor, nn
from torch.optim import Optimizer

# The attributes under which wrappers hold the wrapped module: torch.compile, activation checkpointing, FSDP1.
UNNAMED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
# Wrappers that hold it as `module`. They are matched by name, since DeepSpeed and Megatron may not be installed.
_WRAPPERS = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "Float16Module"}

# Maps the id of an optimizer that holds master weights to the model's weights, by their ids.
MODEL_WEIGHTS: dict[int, dict[int, Tensor]] = {}


def register_master_weights(optimizer: Optimizer, weights: Iterable[Tensor]) -> None:
    """Records which model weights an optimizer trains, when it holds only master copies of them."""
    MODEL_WEIGHTS[id(optimizer)] = {id(weight): weight for weight in weights}
    weakref.finalize(optimizer, MODEL_WEIGHTS.pop, id(optimizer), None)


def is_wrapper(module: nn.Module) -> bool:
    """Whether the module only wraps a model that it holds as `.module`, as DDP does."""
    return _is_wrapper(type(module))  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _is_wrapper(kind: type) -> bool:
    return any(base.__name__ in _WRAPPERS for base in kind.__mro__)


def named_modules(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules in order. A wrapper has the same name as what it wraps, and a shared module comes twice."""
    yield name, model
    for key, child in model._modules.items():
        if child is not None:
            is_unnamed = key in UNNAMED_CHILDREN or (key == "module" and is_wrapper(model))
            yield from named_modules(child, name if is_unnamed else dotted(name, key))


def dotted(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def weights_of(optimizers: Iterable[Optimizer]) -> dict[int, Tensor]:
    """The weights that the optimizers train, by id. For master weights it gives the model's weights instead."""
    weights: dict[int, Tensor] = {}
    for optimizer in optimizers:
        weights |= MODEL_WEIGHTS.get(id(optimizer)) or {
            id(weight): weight for weight in optimizer_params(optimizer)
        }
    return weights


def optimizer_params(optimizer: Optimizer) -> list[Tensor]:
    """The tensors in an optimizer's parameter groups, which may be master weights."""
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def unwrapped(model: nn.Module) -> nn.Module:
    """The model without its outer wrappers, such as DDP and torch.compile."""
    return [module for name, module in named_modules(model) if not name][-1]


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The model's buffers, without wrappers' prefixes. A shared buffer appears once, by its first name."""
    by_id: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in named_modules(model):
        for name, tensor in module._buffers.items():
            if tensor is not None and id(tensor) not in by_id:
                by_id[id(tensor)] = dotted(prefix, name), tensor
    return dict(by_id.values())
