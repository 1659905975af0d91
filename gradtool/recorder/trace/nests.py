"""Finds and replaces the tensors in a call's arguments or result, however they are nested."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_PLAIN = {int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size, type(...), slice}
_FLAT = {*_PLAIN, Tensor, torch.nn.Parameter}
_MAX_DEPTH = 6
_MAX_SCANNED_NUMBERS = 16  # a longer list that begins with a number is taken to hold only numbers


class Leaf:
    """The base class of the placeholders that replace tensors on the tape."""

    __slots__ = ()


_LEAVES = (Tensor, Leaf, torch.Generator)


def _children(value: Any, depth: int) -> Iterable[tuple[Any, Any]]:
    if type(value) in _PLAIN or depth > _MAX_DEPTH:
        return ()
    if isinstance(value, list | tuple):
        return (
            ()
            if len(value) > _MAX_SCANNED_NUMBERS and type(value[0]) in (int, float, str)
            else enumerate(value)
        )
    if isinstance(value, dict | UserDict):
        return value.items()
    # A copy's __del__ would close what the original still uses.
    if callable(value) or isinstance(value, ModuleType | Enum) or hasattr(type(value), "__del__"):
        return ()
    return getattr(value, "__dict__", {}).items()


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields each tensor, placeholder and generator, with the keys that lead to it."""
    if isinstance(value, _LEAVES):
        yield path, value
    else:
        for key, child in _children(value, len(path)):
            if type(child) not in _PLAIN:
                yield from leaves(child, (*path, key))


def tensors_in(value: Any) -> list[Tensor]:
    if type(value) is Tensor:
        return [value]
    if _is_flat(value):
        return [member for member in value if type(member) not in _PLAIN]
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor)]


def _is_flat(value: Any) -> bool:
    """Whether the value is a tuple of tensors and scalars. This fast path matters for loops of thousands of calls."""
    return type(value) is tuple and _FLAT.issuperset(map(type, value))


def mapped(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Applies `change` to each leaf. Containers of leaves are copied, so later changes to them do not show."""
    if _is_flat(value) and not _PLAIN.issuperset(map(type, value)):
        return tuple([member if type(member) in _PLAIN else change(member) for member in value])
    if isinstance(value, _LEAVES):
        return change(value)
    changed = {
        key: new
        for key, child in _children(value, depth)
        if type(child) not in _PLAIN and (new := mapped(child, change, depth + 1)) is not child
    }
    if not changed:
        return value
    if isinstance(value, tuple):
        members = [changed.get(index, member) for index, member in enumerate(value)]
        # Skip a named tuple's constructor: PackedSequence's would inspect the placeholders.
        return tuple.__new__(type(value), members) if hasattr(value, "_fields") else type(value)(members)
    duplicate = copy.copy(value)
    if duplicate is value:
        return value
    is_container = isinstance(value, list | dict | UserDict)
    if not is_container and vars(duplicate) is vars(value):  # its __setstate__ has shared the dict
        object.__setattr__(duplicate, "__dict__", dict(vars(value)))
    into = duplicate if is_container else vars(duplicate)
    for key, new in changed.items():
        into[key] = new
    return duplicate
