"""A model's gradients by name, and the loss scale that they carry."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

# Children that wrappers hold their module under: torch.compile, activation checkpointing, FSDP.
_WRAPPER_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """In the model's order, without wrappers' prefixes. A tied weight appears once, under its first name."""
    found: dict[int, tuple[str, Tensor]] = {}

    def visit(module: nn.Module, prefix: str) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            found.setdefault(id(parameter), (prefix + name, parameter))
        is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
        for name, child in module.named_children():
            visit(child, prefix if is_parallel or name in _WRAPPER_CHILDREN else f"{prefix}{name}.")

    visit(model, "")
    return dict(found.values())


def named_gradients(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: parameter.grad
        for name, parameter in named_parameters(model).items()
        if parameter.grad is not None
    }


def carried_scale(scaler: Any, *, before_unscaling: bool = False) -> float | None:
    """From a GradScaler or a plain number. It is 1 once `scaler.unscale_` has been called for this step."""
    if scaler is None or isinstance(scaler, int | float):
        return None if scaler is None else float(scaler)
    # torch has no public way to ask.
    stages = [state["stage"].name for state in getattr(scaler, "_per_optimizer_states", {}).values()]
    if not before_unscaling and any(stage != "READY" for stage in stages):
        return 1.0
    return float(scaler.get_scale()) or None  # a scaler that meets only overflow halves its way down to 0
