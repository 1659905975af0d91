"""Classifies a pickled checkpoint's tensors by name: weights, gradients, optimizer state or counters."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from gradtool.dumps.roles import Role, is_optimizer_state
from gradtool.formats.header import Shape
from gradtool.names import some_of

if TYPE_CHECKING:
    from gradtool.formats.pickled_tree import Value

_STATE = re.compile(r"(?P<optimizer>(?:.*?\.)??)state\.(?P<key>.+)\.(?P<kind>[^.]+)", re.DOTALL)
_OPTIMIZER_ROOT = re.compile(
    r"(opt|optim|optimi[sz]er)s?([-_]\w*|[0-9]*)|\w+_(opt|optim|optimi[sz]er)(_state\w*)?", re.IGNORECASE
)
_GRADIENTS = re.compile(r"(^|\.)(\w+_)?(grads?|gradients?)(\.|$)", re.IGNORECASE)
_PARAMETER = re.compile(
    r"^model\.|(weight|bias|kernel|gamma|beta|scale|embedding|token|running_(mean|var))$|(^|\.)params\."
)
_STEPS = ("global_step", "step", "global_steps", "iteration", "iter_num", "iter", "steps", "train_state.step")


class Moment(NamedTuple):
    """One tensor of an optimizer's state."""

    optimizer: str  # the prefix of its `state` and `param_groups`
    key: str  # the parameter's index, or its name
    kind: str  # such as exp_avg


@dataclass(frozen=True)
class SavedState:
    """What a pickled checkpoint holds beside tensor data: its plain values, and the role of each tensor."""

    shapes: Mapping[str, Shape]  # in the order saved, which for a module is that of its parameters
    values: Mapping[str, Value]
    roles: Mapping[str, Role]  # empty if the names do not show the roles
    moments: Mapping[str, Moment]
    bookkeeping: frozenset[str]  # scalars such as step counters, which are not part of the model
    tied: frozenset[str]  # second and later names of a shared tensor
    objects: Mapping[str, str]  # a description of each entry that could not be read

    @property
    def step(self) -> int | None:
        return next((step for key in _STEPS if type(step := self.values.get(key)) is int), None)


def saved_state(
    shapes: Mapping[str, Shape],
    values: Mapping[str, Value],
    *,
    weights: Collection[str] = (),
    tied: Collection[str] = (),
    objects: Mapping[str, str] | None = None,
) -> SavedState:
    """Classifies the tensors. `weights` are those that the pickle itself marks as weights, such as Parameters."""
    others = [name for name in shapes if name not in weights]
    moments = _moments_among(others, values)
    roles = {name: role for name in others if (role := _role_of(name, is_moment=name in moments))}
    bookkeeping = {name for name, moment in moments.items() if moment.kind == "step"}
    if weights or Role.OPTIMIZER in roles.values():
        rest = [name for name in others if name not in roles]
        bookkeeping |= {name for name in rest if math.prod(shapes[name]) == 1 and not _PARAMETER.search(name)}
        # Other tensors, such as a loss history, get no role.
        likely = [*weights, *filter(_PARAMETER.search, rest)] or [
            name for name in rest if name not in bookkeeping
        ]
        roles |= dict.fromkeys(likely, Role.WEIGHTS)
    elif len(roles) < len(shapes):  # the match may be a layer that is called `grad`
        roles = {}
    return SavedState(shapes, values, roles, moments, frozenset(bookkeeping), frozenset(tied), objects or {})


def describe_unread(objects: Mapping[str, str], most: int) -> str:
    """Lists the unread entries for a message, each with its description."""
    return some_of([f"{name} ({kind})" for name, kind in objects.items()], most)


def _moments_among(names: Collection[str], values: Collection[str]) -> dict[str, Moment]:
    optimizers = {name.partition("param_groups.")[0] for name in values if "param_groups." in name}
    return {
        name: Moment(*found.groups())
        for name in names
        if "state." in name
        and (found := _STATE.fullmatch(name))
        and (found["optimizer"] in optimizers or is_optimizer_state(name) or _is_under_optimizer(name))
    }


def _is_under_optimizer(name: str) -> bool:
    return "." in name and bool(_OPTIMIZER_ROOT.fullmatch(name.partition(".")[0]))


def _role_of(name: str, *, is_moment: bool) -> Role | None:
    if is_moment or is_optimizer_state(name) or _is_under_optimizer(name):
        return Role.OPTIMIZER
    return Role.GRADIENTS if _GRADIENTS.search(name) else None
