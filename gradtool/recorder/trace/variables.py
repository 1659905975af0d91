"""Saves and restores the Python variables that a forward pass can reach in a few steps.

It cannot reach everything: an iterator, a queue or a file keeps its own state.
"""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradtool.training.callers import Owner, owner_of

_DEEPEST = 3
_LONGEST = 10_000  # a container with more members is data, and is not looked into
_GENERATORS = {
    random.Random: ("getstate", "setstate"),
    np.random.RandomState: ("get_state", "set_state"),
    torch.Generator: ("get_state", "set_state"),
}


class _Slot(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    value: Any


class Variables:
    def __init__(self) -> None:
        self.has_generator = False  # whose state before the step was not kept
        self._slots: list[_Slot] = []
        self._seen: dict[int, Any] = {}

    def restore(self) -> None:
        for _, write, value in self._slots:
            write(value)

    def as_they_are_now(self) -> Variables:
        now = Variables()
        now._slots = [slot._replace(value=slot.read()) for slot in self._slots]
        return now

    def has_moved_a_counter(self) -> bool:
        return any(_numbers_in(read()) != _numbers_in(value) for read, _, value in self._slots)

    def add(self, thing: Any, depth: int = 0) -> None:
        if isinstance(thing, Tensor | ModuleType | str | int | float | None) or id(thing) in self._seen:
            return
        if isinstance(thing, nn.Module):
            depth = -1  # its hooks lie in dicts in its dict
        if depth <= _DEEPEST:
            self._seen[id(thing)] = thing
            for member in list(self._members(thing)):
                self.add(member, depth + 1)

    def _keep(self, read: Callable[[], Any], write: Callable[[Any], object]) -> Any:
        self._slots.append(_Slot(read, write, value := read()))
        return value

    def _keep_attribute(self, owner: Any, name: str) -> Any:
        return self._keep(partial(getattr, owner, name), partial(setattr, owner, name))

    def _members(self, thing: Any) -> Iterator[Any]:
        """Saves the thing's own state, and gives what it refers to."""
        if isinstance(thing, dict | list | set | deque | tuple):
            if not isinstance(thing, tuple):
                self._keep(partial(_contents, thing), partial(_refill, thing))
            if len(thing) < _LONGEST:
                yield from thing.values() if isinstance(thing, dict) else thing
        elif isinstance(thing, np.ndarray) and thing.size < _LONGEST and thing.flags.writeable:
            self._keep(thing.copy, partial(np.copyto, thing))
        elif isinstance(thing, np.random.Generator):
            self.has_generator = True
            self._keep_attribute(thing.bit_generator, "state")
        elif methods := _GENERATORS.get(type(thing)):
            self.has_generator = True
            self._keep(*(getattr(thing, name) for name in methods))
        elif isinstance(thing, MethodType | staticmethod | classmethod):
            yield from (thing.__func__, getattr(thing, "__self__", None))
        elif isinstance(thing, partial):
            yield from (thing.func, *thing.args, *thing.keywords.values())
        elif isinstance(thing, FunctionType):
            yield from self._scope(thing) if _is_users(thing) else ()
        elif isinstance(thing, type):
            for name, value in list(vars(thing).items()) if _has_users_code(thing) else ():
                is_counter = isinstance(value, int | float) and not name.startswith("__")
                if is_counter or not name.startswith("__") or isinstance(value, FunctionType):
                    yield self._keep_attribute(thing, name) if is_counter else value
        elif hasattr(thing, "__dict__") and (isinstance(thing, nn.Module) or _is_users_object(thing)):
            self._keep(partial(_contents, vars(thing)), partial(_refill, vars(thing)))
            yield from (*vars(thing).values(), *type(thing).__mro__)

    def _scope(self, function: FunctionType) -> Iterator[Any]:
        scope = function.__globals__
        for name in set(_names_in(function.__code__)) & scope.keys():
            yield self._keep(partial(scope.get, name), partial(scope.__setitem__, name))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                yield self._keep_attribute(cell, "cell_contents")
        yield from function.__defaults__ or ()


def _contents(container: Any) -> list[Any]:
    """A dict gives its keys, and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, old: list[Any]) -> None:
    new, half = _contents(container), len(old) // 2
    if [*map(id, old)] == [*map(id, new)]:
        return
    # The script may be in a loop over a dict, as over `parameters()`, which an OrderedDict's `clear` would break.
    if not (isinstance(container, dict) and [*map(id, container)] == [*map(id, old[:half])]):
        container.clear()
    if isinstance(container, dict):
        for key, value in zip(old[:half], old[half:], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(old)


def _numbers_in(value: Any) -> str:
    members = value.ravel().tolist() if isinstance(value, np.ndarray) else value
    return repr(
        [one for one in (members if type(members) is list else [members]) if type(one) in (int, float)]
    )


def _names_in(code: CodeType) -> Iterator[str]:
    """Also those of its lambdas and comprehensions."""
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else ()


def _is_users(function: Any) -> bool:
    return isinstance(function, FunctionType) and owner_of(function.__code__.co_filename) is Owner.USER


def _has_users_code(kind: type) -> bool:
    members = vars(kind).values()
    return any(
        _is_users(one.__func__ if isinstance(one, staticmethod | classmethod) else one) for one in members
    )


def _is_users_object(thing: Any) -> bool:
    return type(thing).__module__ in ("types", "argparse", "__main__") or _has_users_code(type(thing))
