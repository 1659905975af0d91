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
    whole: nn.Module  # that has every weight
    models: list[nn.Module]


def known_modules(called: Iterable[nn.Module]) -> list[nn.Module]:
    modules = {id(module): module for module in (*list(built_modules.values()), *called)}
    return [module for module in modules.values() if private.is_constructed(module)]


def wrapper_of(model: nn.Module, called: Iterable[nn.Module]) -> nn.Module:
    """Such as DDP, through which it was called."""
    return next(
        (module for module in called if module is not model and unwrapped(module) is unwrapped(model)), model
    )


def find_models(
    weights: Mapping[int, Tensor], called: Mapping[int, nn.Module], earlier: Mapping[int, set[int]]
) -> FoundModel:
    """The fewest modules that have these weights. Of equals, the one that the loop's calls went to.

    `earlier` has the ids of a module's weights from before its forward pass, for which FSDP swaps them.
    """
    candidates = [
        (module, {*map(id, module.parameters()), *earlier.get(id(module), ())})
        for module in known_modules(called.values())
    ]
    missing, models = set(weights), []

    def merit(candidate: tuple[nn.Module, set[int]]) -> tuple[int, ...]:
        module, held = candidate
        parts = [id(part) for part in module.modules()]
        return len(held & missing), sum(part in called for part in parts), id(module) in called, len(parts)

    while candidates := [candidate for candidate in candidates if candidate[1] & missing]:
        model, held = max(candidates, key=merit)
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
    loose: list[Any] = [weight for key, weight in weights.items() if key in missing]
    private.parameters_of(whole).update({f"parameter_{at}": weight for at, weight in enumerate(loose)})
    return FoundModel(whole, models)
