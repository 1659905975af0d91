"""Flattens a parsed pickle into tensors and plain values under dotted names, as in a `state_dict()`."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gradtool.formats import limits
from gradtool.formats.header import Shape
from gradtool.formats.pickled_tensors import (
    PickledTensor,
    Storage,
    decode_shape,
    decode_storage,
    decode_tensor,
    global_shape,
    is_array,
    is_trainable,
    object_attributes,
    tensor_attributes,
    torch_function,
    views_of,
)
from gradtool.formats.pickles import Node, PickleError
from gradtool.names import shortened

UNNAMED = "tensor"  # the name given to a tensor that is saved on its own
OTHER_SLICES = "other ranks' slices"  # the unread part of a sharded DTensor
_MAPPINGS = ("collections.OrderedDict", "collections.defaultdict")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_PICKLED_FLOATS = re.compile(r"(Double|Float|Half|BFloat16)Storage|_rebuild_tensor_v3")
_MODEL_KEYS = (
    "state_dict",
    "model_state_dict",
    "model_state",
    "weights",
    "model",
    "net",
    "network",
    "module",
    "ema",
    "generator",
    "discriminator",
)
_LONGEST_LISTED = 20_000
_FREE_VISITS = 100_000

Value = bool | int | float | str | None
Members = Iterable[tuple[Any, Any]]


@dataclass
class Tree:
    """The contents of a pickle, by dotted name."""

    tensors: dict[str, PickledTensor] = field(default_factory=dict)  # in the order saved
    values: dict[str, Value] = field(default_factory=dict)
    objects: dict[str, str] = field(default_factory=dict)  # describes each unreadable entry
    weights: set[str] = field(default_factory=set)  # Parameters, and tensors in a model or its state_dict
    sizes: dict[str, Shape] = field(default_factory=dict)  # the values that are a torch.Size

    @property
    def tied(self) -> list[str]:
        """The names of tensors that already appear under an earlier name, such as tied weights."""
        firsts: dict[PickledTensor, str] = {}
        return [
            name
            for name, tensor in self.tensors.items()
            if firsts.setdefault(tensor, name) != name and 0 not in tensor.shape
        ]


def tree_of(root: object, pickle_bytes: int, storages: Mapping[str, Storage]) -> Tree:
    """Flattens a parsed pickle. Any of its `storages` that no listed tensor uses is reported as unread."""
    tree = _Walk(root, pickle_bytes).run()
    used = {view.storage.key for tensor in tree.tensors.values() for view in views_of(tensor)}
    # A DTensor's mesh is a tensor of ranks, which is left out on purpose.
    unused = [
        key
        for key, storage in storages.items()
        if key not in used and storage.dtype.name not in ("I32", "I64")
    ]
    tree.objects = tree.objects or {f"data/{key}": "storage" for key in unused}
    return tree


class _Walk:
    """Traverses a pickle: first its dicts, lists and modules, then the attributes of objects that contain tensors.

    A container can be pickled once and referenced many times, so the visits and the total length of names are
    bounded.
    """

    def __init__(self, root: object, pickle_bytes: int) -> None:
        self._root, self._tree = root, Tree()
        self._visits_left = min(_FREE_VISITS + pickle_bytes, 2 * limits.TENSORS)
        self._name_chars_left = limits.HEADER_BYTES
        self._ancestors: set[int] = set()
        self._models: set[int] = set()
        self._objects: deque[tuple[str | None, Members]] = deque()
        self._queued: set[int] = set()
        self._new_weights: list[PickledTensor] = []
        self._earlier_weights: set[PickledTensor] = set()

    def run(self) -> Tree:
        self._visit(self._root, None)
        while self._objects:
            self._earlier_weights.update(self._new_weights)
            self._new_weights.clear()
            self._visit_all(*self._objects.popleft())
        return self._tree

    @cached_property
    def _holders(self) -> set[int]:
        return _tensor_holders(self._root)

    def _visit_all(self, name: str | None, members: Members) -> None:
        for at, (key, member) in enumerate(members):
            # A pickled optimizer has its parameters for keys.
            text = str(at) if type(key) is Node else _key_text(key)
            path = text if name is None else f"{name}.{text}"
            self._visit(member, path)
            if isinstance(key, Node | tuple) and id(key) in self._holders:
                self._objects.append((path, [("key", key)]))

    def _visit(self, value: object, name: str | None) -> None:
        self._visits_left -= 1
        self._name_chars_left -= len(name or "")
        if self._visits_left < 0 or self._name_chars_left < 0 or len(self._tree.tensors) > limits.TENSORS:
            raise PickleError(
                f"expands to far more entries than it stores, or to over {limits.TENSORS:,} tensors"
            )
        if id(value) in self._ancestors:  # a reference cycle
            return
        members = self._members(value, name)
        if members is None:
            self._add_leaf(value, name)
            return
        if len(self._ancestors) > limits.NESTING:
            raise PickleError(f"is nested over {limits.NESTING} deep, which is the limit")
        self._ancestors.add(id(value))
        self._visit_all(name, members)
        self._ancestors.remove(id(value))

    def _members(self, value: object, name: str | None) -> Members | None:
        """The children of a list, dict or module, with a module's named as in its `state_dict()`. Else None."""
        if isinstance(value, tuple | list):
            # Skips long lists of numbers, such as a loss history or an RNG state.
            is_data = len(value) > _LONGEST_LISTED and {*map(type, value)} <= {int, float}
            return () if is_data else enumerate(value)
        if type(value) is not Node:
            return None
        attributes = object_attributes(value.state) if value.state else {}
        is_state_dict = attributes.pop("_metadata", None) is not None
        if all(type(attributes.get(part)) is Node for part in _MODULE_PARTS):
            parts = [attributes.pop(part) for part in _MODULE_PARTS]
            members = [pair for part in parts for pair in part.pairs() if pair[1] is not None]
            is_model = name is None or name in _MODEL_KEYS
        elif value.items is not None or value.name in _MAPPINGS:
            members, is_model = _entries(value), is_state_dict or name in _MODEL_KEYS
        else:
            return None
        if is_model:
            self._models.add(id(value))
        self._queue(value, name, attributes.items())
        return members

    def _queue(self, owner: object, name: str | None, attributes: Members) -> None:
        """Queues the attributes of a container or tensor that contain further tensors, to be visited later."""
        if id(owner) not in self._queued and (held := [a for a in attributes if id(a[1]) in self._holders]):
            self._queued.add(id(owner))
            self._objects.append((name, held))

    def _add_leaf(self, value: Any, path: str | None) -> None:
        tree, name = self._tree, UNNAMED if path is None else path
        if type(value) is not Node:
            if _is_pickle_of_floats(value):
                tree.objects[name] = "a pickle within the pickle"
            else:
                tree.values[name] = None if type(value) is bytes else value
        elif (tensor := decode_tensor(value)) is not None:
            self._add_tensor(value, tensor, name)
        elif "_meta_" in torch_function(value):
            tree.objects[name] = "meta tensor"
        elif decode_storage(value) or is_array(value):
            tree.objects[name] = "storage" if decode_storage(value) else "NumPy array"
        elif id(value) not in self._holders:
            tree.values[name] = None
            if value.name == "torch.Size":
                with suppress(PickleError):
                    tree.sizes[name] = decode_shape(value)
        elif id(value) not in self._queued:
            self._queued.add(id(value))
            self._objects.append((path, _parts_of(value)))

    def _add_tensor(self, node: Node, tensor: PickledTensor, name: str) -> None:
        tree = self._tree
        if self._earlier_weights and tensor in self._earlier_weights:
            return  # an optimizer or a trainer refers to the model's weights, which must not count twice
        if tree.tensors.setdefault(name, tensor) != tensor:
            raise PickleError(f"has two tensors that would both be named {shortened(name)}; rename one")
        if is_trainable(node) or self._models & self._ancestors:
            tree.weights.add(name)
            self._new_weights.append(tensor)
        if global_shape(node) not in (None, tensor.shape):
            tree.objects[name] = OTHER_SLICES
        if attributes := tensor_attributes(node):
            attributes.pop("_local_tensor", None)
            attributes.pop("_spec", None)
            self._queue(node, name, attributes.items())


def _entries(mapping: Node) -> list[tuple[Any, Any]]:
    match mapping.arguments:
        case ([*pairs],) if mapping.items is None:  # as Python 2 pickled an OrderedDict
            return [(pair[0], pair[1]) for pair in pairs if type(pair) is list and len(pair) == 2]
    return mapping.pairs()


def _parts_of(node: Node) -> Members:
    """An object's attributes by name, and its other parts by position: a pickle omits a namedtuple's field names."""
    arguments: tuple[Any, ...] = node.arguments if type(node.arguments) is tuple else (node.arguments,)
    state = node.state
    if torch_function(node).startswith("_rebuild_from_type") and len(arguments) == 4:  # a subclass of Tensor
        arguments, state = arguments[2:3], arguments[-1]
    attributes = object_attributes(state)
    unnamed = [*arguments, *(node.elements or ())]
    if not attributes and state is not None:
        unnamed += state if type(state) is tuple else [state]
    return [*attributes.items(), *enumerate(unnamed)]


def _is_pickle_of_floats(value: object) -> bool:
    """Whether the value is a nested pickle of floating-point tensors. Protocol 2 stores bytes as text."""
    text = value.decode("latin1") if type(value) is bytes else value
    return type(text) is str and "\0" in text and _PICKLED_FLOATS.search(text) is not None


def _tensor_holders(root: object) -> set[int]:
    """The ids of all tensors, and of every object from which a tensor can be reached."""
    parents: dict[int, list[int]] = defaultdict(list)
    found, waiting = [], [root]
    while waiting:
        value = waiting.pop()
        if _is_tensor_data(value):
            found.append(id(value))
        for child in _children(value):
            if id(child) not in parents:
                waiting.append(child)
            parents[id(child)].append(id(value))
    holders = set(found)
    while found:
        new = set(parents[found.pop()]) - holders
        holders |= new
        found += new
    return holders


def _is_tensor_data(value: object) -> bool:
    if type(value) is not Node:
        return _is_pickle_of_floats(value)
    return (
        torch_function(value).startswith("_rebuild") or decode_storage(value) is not None or is_array(value)
    )


def _children(value: object) -> Iterator[object]:
    # A plain tensor contains only its own storage.
    if type(value) is Node and not torch_function(value).startswith("_rebuild_tensor"):
        value = (value.arguments, value.state, value.items, value.elements)
    members = value if isinstance(value, tuple | list) else ()
    return (member for member in members if member and not isinstance(member, int | float))


def _key_text(key: object) -> str:
    if (
        type(key) is tuple
        and len(key) <= limits.RANK
        and not any(isinstance(part, Node | tuple | list) for part in key)
    ):
        return str(tuple(part[:200] if isinstance(part, str | bytes) else part for part in key))
    return f"<{type(key).__name__.lower()}>" if isinstance(key, Node | tuple | list) else str(key)
