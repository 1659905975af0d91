"""A model's gradients by name, and the loss scale that they carry."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from torch import Tensor, nn

from gradtool.training import live
from gradtool.training.loss_scale import already_unscaled, scale_of
from gradtool.training.modules import dotted, named_modules

_HIDES_SHARDS = "torch.distributed.tensor.parallel.ddp"


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """In the model's order, without wrappers' prefixes. A tied weight appears once, under its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    sharded: dict[int, Tensor] = {}
    may_hide = _HIDES_SHARDS in sys.modules
    for owner, module in named_modules(model):
        if hasattr(type(module), "_get_fsdp_state"):
            sharded |= sharded_by_gathered(fsdp_weights(cast(Any, module)._get_fsdp_state()))
        own = module._parameters.items()
        for name, parameter in (*own, *_hidden_shards(module)) if may_hide else own:
            parameter = sharded.get(id(parameter), parameter)
            if parameter is not None and id(parameter) not in found:
                found[id(parameter)] = dotted(owner, name), parameter
    return dict(found.values())


def fsdp_weights(state: Any) -> list[Any]:
    """FSDP2's record of each weight of a module that it wraps."""
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return [one for group in groups for one in group.fsdp_params]


def sharded_by_gathered(weights: Iterable[Any]) -> dict[int, Tensor]:
    """Until it reshards, FSDP2 leaves gathered copies in the module. The gradients go to the shards."""
    return {
        id(one._unsharded_param): one.sharded_param for one in weights if hasattr(one, "_unsharded_param")
    }


def _hidden_shards(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """In its first forward pass, DDP with tensor parallel replaces each split parameter by a DTensor made of it."""
    for name, value in vars(module).items():
        if isinstance(value, Tensor) and live.is_distributed(value) and value.grad_fn:
            parameter: Any = getattr(value.grad_fn.next_functions[0][0], "variable", None)
            if hasattr(parameter, "_st_info"):
                yield name, parameter


def as_distributed(values: Any, parameter: Tensor) -> Any:
    """DDP cannot hold DTensors, so under it tensor parallel keeps plain shards, with their placements noted on them."""
    spec = getattr(parameter, "_st_info", None)
    if spec is None or live.is_distributed(values):
        return values
    return live.dtensor_package().DTensor.from_local(
        values.detach(), spec.mesh, spec.placements, run_check=False, shape=spec.shape, stride=spec.stride
    )


def named_gradients(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    gradients = {name: gradient for name, one in parameters.items() if (gradient := one.grad) is not None}
    if _HIDES_SHARDS in sys.modules:
        gradients |= {
            name: as_distributed(gradients[name], one)
            for name, one in parameters.items()
            if name in gradients and "_st_info" in vars(one)
        }
    return gradients


def with_scale(
    gradients: dict[str, Tensor], parameters: Mapping[str, Tensor], scaler: Any
) -> tuple[dict[str, Tensor], float | None]:
    """Adds the loss scale that they all carry: 1 once `scaler.unscale_` has been called for them."""
    scale = scale_of(scaler)
    if scale is None or not (unscaled := already_unscaled(scaler, parameters.values())):
        return gradients, scale
    scaled = [name for name in gradients if id(parameters[name]) not in unscaled]
    if len(scaled) == len(gradients):
        return gradients, scale
    # One optimizer of several has been unscaled, and a dump has only one scale.
    return gradients | {name: gradients[name] / scale for name in scaled}, 1.0
