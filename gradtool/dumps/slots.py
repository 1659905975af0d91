"""Matches an optimizer's parameter indices to parameter names, where names, shapes and order prove the match.

An optimizer numbers its parameters group by group, and within a group in the model's order.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gradtool.dumps.dump import Dump
from gradtool.dumps.roles import Role, is_buffer
from gradtool.dumps.saved_state import SavedState
from gradtool.formats.header import Shape
from gradtool.layers.registration import registered_order
from gradtool.names import natural_key

_GROUP_PARAM = re.compile(
    r"(?P<optimizer>.*)param_groups\.(?P<group>[0-9]+)\.params\.(?P<place>[0-9]+)", re.DOTALL
)
_MAX_ROUNDS = 4


class Slot(NamedTuple):
    """One parameter as an optimizer's state dict refers to it: by an index (`key`) in a param group."""

    optimizer: str
    key: str
    group: int
    shape: Shape | None  # None if it has no state, as when it never got a gradient
    name: str | None  # from the group's `param_names`, if it has them


class Parameters(NamedTuple):
    shapes: dict[str, Shape]
    is_ordered: bool  # whether `shapes` is in the order of `model.parameters()`


def slots_of(state: SavedState) -> list[Slot]:
    """The parameters of every optimizer in the checkpoint, in the optimizers' own order."""
    parts: dict[tuple[str, str], dict[str, Shape]] = defaultdict(dict)
    for name, (optimizer, key, kind) in state.moments.items():
        if kind != "step":
            parts[optimizer, key][kind] = state.shapes[name]
    slots = []
    for path, index in state.values.items():
        if ".params." in path and (found := _GROUP_PARAM.fullmatch(path)):
            optimizer, group, place = found.groups()
            named = state.values.get(f"{optimizer}param_groups.{group}.param_names.{place}")
            shape = _shape_of(parts.get((optimizer, str(index)), {}))
            slots.append(
                Slot(optimizer, str(index), int(group), shape, named if isinstance(named, str) else None)
            )
    return slots


def _shape_of(parts: Mapping[str, Shape]) -> Shape | None:
    if {"exp_avg_sq_row", "exp_avg_sq_col"} <= parts.keys():  # Adafactor's
        return (*parts["exp_avg_sq_row"], *parts["exp_avg_sq_col"][-1:])
    return max(parts.values(), key=len, default=None)


def parameters_in(weights: Dump) -> Parameters:
    """The names and shapes of the tensors in a dump of weights that are likely to be parameters."""
    state = weights.state
    unused = state.bookkeeping | state.tied if state else frozenset()
    shapes = {
        tensor.name: tensor.shape
        for tensor in weights.tensors
        if weights.role_of(tensor) in (None, Role.WEIGHTS)
        and tensor.dtype.kind != "integer"
        and not (tensor.name in unused or is_buffer(tensor.name))
    }
    # Only a single pickle keeps the parameter order; shards and distributed checkpoints lose it.
    order = [name for name in state.shapes if name in shapes] if state and len(weights.files) == 1 else None
    order = order or registered_order(shapes)
    return Parameters({name: shapes[name] for name in order or sorted(shapes, key=natural_key)}, bool(order))


def certain_names(slots: Sequence[Slot], parameters: Parameters) -> dict[Slot, str]:
    """Maps an optimizer's parameter indices (slots) to parameter names, where only one name is possible."""
    names = {slot: slot.name for slot in slots if slot.name}
    for _ in range(_MAX_ROUNDS):  # each match narrows the candidates for the other groups
        taken = set(names.values())
        left = {name: shape for name, shape in parameters.shapes.items() if name not in taken}
        unmatched = [slot for slot in slots if slot not in names]
        found = _by_shape(unmatched, left, is_ordered=parameters.is_ordered)
        for group in _by_param_group(unmatched).values() if parameters.is_ordered else ():
            found |= _by_order(group, left)
        if not found or len(set(found.values())) < len(found):
            break
        names |= found
    return names


def _by_param_group(slots: Iterable[Slot]) -> dict[tuple[str, int], list[Slot]]:
    groups: dict[tuple[str, int], list[Slot]] = defaultdict(list)
    for slot in slots:
        groups[slot.optimizer, slot.group].append(slot)
    return groups


def grouped_by_shape(
    slots: Iterable[Slot], shapes: Mapping[str, Shape]
) -> list[tuple[list[Slot], list[str]]]:
    """Groups an optimizer's parameters (slots) and the model's parameter names by the shapes that both have."""
    classes: dict[Shape, tuple[list[Slot], list[str]]] = defaultdict(lambda: ([], []))
    for slot in slots:
        if slot.shape is not None:
            classes[slot.shape][0].append(slot)
    for name, shape in shapes.items():
        classes[shape][1].append(name)
    return [(of_shape, names) for of_shape, names in classes.values() if of_shape and names]


def _by_shape(slots: Sequence[Slot], shapes: Mapping[str, Shape], *, is_ordered: bool) -> dict[Slot, str]:
    """Names the optimizer's parameters whose shape only one kind of weight has. Blocks go in numeric order."""
    found: dict[Slot, str] = {}
    for of_shape, names in grouped_by_shape(slots, shapes):
        is_one_part = len({re.sub(r"\.[0-9]+\.", "..", f".{name}") for name in names}) == 1
        if (
            len(of_shape) == len(names)
            and is_one_part
            and len(_by_param_group(of_shape)) == 1
            and not (is_ordered and len(names) > 1)
        ):
            found |= dict(zip(of_shape, sorted(names, key=natural_key), strict=True))
    return found


def _by_order(group: Sequence[Slot], shapes: Mapping[str, Shape]) -> dict[Slot, str]:
    """Names the optimizer's parameters that match the same weight whether aligned from the front or the back."""

    def fitted(slots: Iterable[Slot], parameters: Iterable[tuple[str, Shape]]) -> list[str | None]:
        left = iter(parameters)
        return [next((name for name, shape in left if slot.shape in (None, shape)), None) for slot in slots]

    earliest, latest = (
        fitted(group, shapes.items()),
        fitted(group[::-1], reversed(list(shapes.items())))[::-1],
    )
    if None in earliest:
        return {}
    return {
        slot: name
        for slot, name, other in zip(group, earliest, latest, strict=True)
        if name and name == other
    }
