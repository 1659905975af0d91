"""Saves and restores the Python variables that a forward pass can reach through a few references.

It cannot restore everything: an iterator, a queue or a file keeps its own state.
"""

from __future__ import annotations

import gc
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

_MAX_DEPTH = 3
_MAX_LENGTH = 10_000  # a longer container is taken for data, and its members are not followed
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
    """A snapshot of the variables that are reachable from the objects given to `add`."""

    def __init__(self) -> None:
        self.has_generator = False  # a random generator, whose state from before the step is unknown
        self._slots: list[_Slot] = []
        self._seen: dict[int, Any] = {}

    def restore(self) -> None:
        for _, write, value in self._slots:
            write(value)

    def snapshot_again(self) -> Variables:
        """A new snapshot of the same variables, with their current values."""
        now = Variables()
        now._slots = [slot._replace(value=slot.read()) for slot in self._slots]
        return now

    def has_changed_number(self) -> bool:
        """Whether any number, such as a call counter, has changed since the snapshot."""
        return any(_numbers_in(read()) != _numbers_in(value) for read, _, value in self._slots)

    def add(self, target: Any, depth: int = 0) -> None:
        if isinstance(target, Tensor | ModuleType | str | int | float | None) or id(target) in self._seen:
            return
        if isinstance(target, nn.Module):
            depth = -1  # a module's hooks are two dicts deep
        if depth <= _MAX_DEPTH:
            self._seen[id(target)] = target
            for member in list(self._save_and_expand(target)):
                self.add(member, depth + 1)

    def _save(self, read: Callable[[], Any], write: Callable[[Any], object]) -> Any:
        self._slots.append(_Slot(read, write, value := read()))
        return value

    def _save_attribute(self, owner: Any, name: str) -> Any:
        return self._save(partial(getattr, owner, name), partial(setattr, owner, name))

    def _save_and_expand(self, target: Any) -> Iterator[Any]:
        """Saves the object's own state, and yields the objects that it refers to."""
        if isinstance(target, dict | list | set | deque | tuple):
            if not isinstance(target, tuple):
                self._save(partial(_contents, target), partial(_refill, target))
            if len(target) < _MAX_LENGTH:
                yield from target.values() if isinstance(target, dict) else target
        elif isinstance(target, np.ndarray) and target.size < _MAX_LENGTH and target.flags.writeable:
            self._save(target.copy, partial(np.copyto, target))
        elif isinstance(target, np.random.Generator):
            self.has_generator = True
            self._save_attribute(target.bit_generator, "state")
        elif methods := _GENERATORS.get(type(target)):
            self.has_generator = True
            self._save(*(getattr(target, name) for name in methods))
        elif isinstance(target, MethodType | staticmethod | classmethod):
            yield from (target.__func__, getattr(target, "__self__", None))
        elif isinstance(target, partial):
            yield from (target.func, *target.args, *target.keywords.values())
        elif isinstance(target, FunctionType):
            yield from self._save_scope(target) if _is_user_function(target) else ()
        elif isinstance(target, type):
            for name, value in list(vars(target).items()) if _has_user_code(target) else ():
                is_counter = isinstance(value, int | float) and not name.startswith("__")
                if is_counter or not name.startswith("__") or isinstance(value, FunctionType):
                    yield self._save_attribute(target, name) if is_counter else value
        elif hasattr(target, "__dict__") and (isinstance(target, nn.Module) or _is_user_object(target)):
            self._save(partial(_contents, vars(target)), partial(_refill, vars(target)))
            yield from (*vars(target).values(), *type(target).__mro__)

    def _save_scope(self, function: FunctionType) -> Iterator[Any]:
        """Saves and yields the globals and closure variables that the function uses."""
        scope = function.__globals__
        for name in set(_names_in(function.__code__)) & scope.keys():
            yield self._save(partial(scope.get, name), partial(scope.__setitem__, name))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                yield self._save_attribute(cell, "cell_contents")
        yield from function.__defaults__ or ()


def _contents(container: Any) -> list[Any]:
    """The members as a list. For a dict, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, old: list[Any]) -> None:
    new, half = _contents(container), len(old) // 2
    if [*map(id, old)] == [*map(id, new)]:
        return
    # Clear a dict only if its keys changed: the script may be iterating over it, as in `parameters()`.
    if not (isinstance(container, dict) and [*map(id, container)] == [*map(id, old[:half])]):
        container.clear()
    if isinstance(container, dict):
        for key, value in zip(old[:half], old[half:], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(old)


def _numbers_in(value: Any) -> str:
    """The numbers in a value, as text so that NaN equals NaN."""
    values = value.ravel().tolist() if isinstance(value, np.ndarray) else value
    members = values if type(values) is list else [values]
    return repr([member for member in members if type(member) in (int, float)])


def _names_in(code: CodeType) -> Iterator[str]:
    """The names that the code uses, including those in its lambdas and comprehensions."""
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else ()


def _is_user_function(function: Any) -> bool:
    return isinstance(function, FunctionType) and owner_of(function.__code__.co_filename) is Owner.USER


def _has_user_code(kind: type) -> bool:
    return any(
        _is_user_function(member.__func__ if isinstance(member, staticmethod | classmethod) else member)
        for member in vars(kind).values()
    )


def _is_user_object(target: Any) -> bool:
    return type(target).__module__ in ("types", "argparse", "__main__") or _has_user_code(type(target))


def instances_of(kind: type) -> list[Any]:
    """The live instances of a class, including those that were created before any hook could see it."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()  # frozen objects are not listed
    objects = gc.get_objects()
    if was_frozen:
        gc.freeze()
    return [instance for instance in objects if issubclass(type(instance), kind)]
