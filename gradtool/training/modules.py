"""A model's modules, named as if it had no wrappers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

# Children that wrappers hold their module under: torch.compile, activation checkpointing.
UNNAMED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module")
PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def named_modules(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """In the model's order. A wrapper has the name of what it wraps, and a shared module comes twice."""
    yield name, model
    for key, child in model._modules.items():
        if child is not None:
            is_unnamed = key in UNNAMED_CHILDREN or isinstance(model, PARALLEL)
            yield from named_modules(child, name if is_unnamed else dotted(name, key))


def dotted(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def weights_of(optimizers: Iterable[Optimizer]) -> dict[int, Tensor]:
    """By id."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(weight): weight for group in groups for weight in group["params"]}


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
