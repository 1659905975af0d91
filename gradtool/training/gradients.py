"""Finds a model's parameters and gradients by name, through DDP, FSDP2, tensor parallel and torch.compile."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from torch import Tensor, nn

from gradtool.training import live
from gradtool.training.loss_scale import already_unscaled, scale_of
from gradtool.training.modules import dotted, named_modules

_TP_DDP_MODULE = "torch.distributed.tensor.parallel.ddp"  # imported only when DDP wraps tensor parallel


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """The model's parameters in order, without wrappers' prefixes. A tied weight appears once, by its first name."""
    by_id: dict[int, tuple[str, Tensor]] = {}
    sharded: dict[int, Tensor] = {}
    may_hide_shards = _TP_DDP_MODULE in sys.modules
    for prefix, module in named_modules(model):
        if hasattr(type(module), "_get_fsdp_state"):
            sharded |= sharded_by_gathered(fsdp_weights(cast(Any, module)._get_fsdp_state()))
        direct = module._parameters.items()
        for name, parameter in (*direct, *_hidden_shards(module)) if may_hide_shards else direct:
            parameter = sharded.get(id(parameter), parameter)
            if parameter is not None and id(parameter) not in by_id:
                by_id[id(parameter)] = dotted(prefix, name), parameter
    return dict(by_id.values())


def fsdp_weights(state: Any) -> list[Any]:
    """The FSDPParam objects of one FSDP2 state: one for each weight that it shards."""
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return [weight for group in groups for weight in group.fsdp_params]


def sharded_by_gathered(weights: Iterable[Any]) -> dict[int, Tensor]:
    """Maps the id of each all-gathered FSDP2 parameter to its sharded parameter, which receives the gradient.

    Until FSDP2 reshards, the module holds the all-gathered copies.
    """
    return {
        id(weight._unsharded_param): weight.sharded_param
        for weight in weights
        if hasattr(weight, "_unsharded_param")
    }


def _hidden_shards(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the parameters that DDP with tensor parallel has hidden from `module._parameters`.

    In the first forward pass it replaces each sharded parameter with a DTensor that is computed from it.
    """
    for name, value in vars(module).items():
        if isinstance(value, Tensor) and live.is_distributed(value) and value.grad_fn:
            parameter: Any = getattr(value.grad_fn.next_functions[0][0], "variable", None)
            if hasattr(parameter, "_st_info"):
                yield name, parameter


def as_distributed(values: Any, parameter: Tensor) -> Any:
    """Wraps `values` in a DTensor if `parameter` is a tensor-parallel shard under DDP, and else returns them.

    DDP cannot hold DTensors, so torch gives it plain shards with their placements in `_st_info`.
    """
    spec = getattr(parameter, "_st_info", None)
    if spec is None or live.is_distributed(values):
        return values
    return live.dtensor_package().DTensor.from_local(
        values.detach(), spec.mesh, spec.placements, run_check=False, shape=spec.shape, stride=spec.stride
    )


def named_gradients(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The gradients of those parameters that have one. Shards come as DTensors."""
    gradients = {
        name: gradient for name, weight in parameters.items() if (gradient := weight.grad) is not None
    }
    if _TP_DDP_MODULE in sys.modules:
        gradients |= {
            name: as_distributed(gradients[name], weight)
            for name, weight in parameters.items()
            if name in gradients and "_st_info" in vars(weight)
        }
    return gradients


def with_loss_scale(
    gradients: dict[str, Tensor], parameters: Mapping[str, Tensor], scaler: Any
) -> tuple[dict[str, Tensor], float | None]:
    """Returns the gradients and their common loss scale: None without a scaler, and 1 after `scaler.unscale_`."""
    scale = scale_of(scaler)
    if scale is None or not (unscaled := already_unscaled(scaler, parameters.values())):
        return gradients, scale
    scaled = [name for name in gradients if id(parameters[name]) not in unscaled]
    if len(scaled) == len(gradients):
        return gradients, scale
    # Only some optimizers have been unscaled. A dump records a single scale, so the rest are unscaled too.
    return gradients | {name: gradients[name] / scale for name in scaled}, 1.0
