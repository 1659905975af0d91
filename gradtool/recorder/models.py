"""Finds the model that an optimizer's weights belong to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradtool.recorder.hooks import private
from gradtool.recorder.hooks.startup import built_modules
from gradtool.training.modules import UNNAMED_CHILDREN, unwrapped


class FoundModel(NamedTuple):
    whole: nn.Module  # the single model, or a container of all the models and bare weights
    models: list[nn.Module]


def known_modules(called: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules that the script has built or called, apart from those still being constructed."""
    modules = {id(module): module for module in (*list(built_modules.values()), *called)}
    return [module for module in modules.values() if private.is_constructed(module)]


def wrapper_of(model: nn.Module, called: Iterable[nn.Module]) -> nn.Module:
    """The wrapper through which the model was called, such as DDP, or else the model itself."""
    return next(
        (module for module in called if module is not model and unwrapped(module) is unwrapped(model)), model
    )


def find_models(
    weights: Mapping[int, Tensor], called: Mapping[int, nn.Module], earlier: Mapping[int, set[int]]
) -> FoundModel:
    """The fewest modules that hold these weights. A tie goes to the module that the loop calls.

    `earlier` has the ids of a module's weights before its forward pass, during which FSDP swaps them.
    """
    candidates = [
        (module, {*map(id, module.parameters()), *earlier.get(id(module), ())})
        for module in known_modules(called.values())
    ]
    missing, models = set(weights), []

    def score(candidate: tuple[nn.Module, set[int]]) -> tuple[int, ...]:
        module, held = candidate
        parts = [id(part) for part in module.modules()]
        return len(held & missing), sum(part in called for part in parts), id(module) in called, len(parts)

    while candidates := [candidate for candidate in candidates if candidate[1] & missing]:
        model, held = max(candidates, key=score)
        models.append(model)
        missing -= held
    if len(models) == 1 and not missing:
        return FoundModel(models[0], models)
    order = [id(model) for model in called.values()]
    models.sort(key=lambda model: order.index(id(model)) if id(model) in order else len(order))
    whole = nn.Module()
    for model in models:
        kind = type(unwrapped(model)).__name__
        names = (kind if number == 1 else f"{kind}_{number}" for number in count(1))
        name = (
            UNNAMED_CHILDREN[0]
            if len(models) == 1
            else next(name for name in names if name not in private.children_of(whole))
        )
        private.children_of(whole)[name] = model
    bare_weights: list[Any] = [weight for key, weight in weights.items() if key in missing]
    private.parameters_of(whole).update({f"parameter_{at}": weight for at, weight in enumerate(bare_weights)})
    return FoundModel(whole, models)
