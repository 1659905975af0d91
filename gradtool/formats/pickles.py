"""Reads a pickle as plain data. Nothing is imported, called or hashed, so nothing in it can run.

The standard unpickler is unsafe even with `find_class` replaced: a few bytes make it allocate gigabytes for its memo,
or hash a tuple that is nested until the C stack overflows. `pickletools.genops` is safe, but takes five times as long.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from gradtool.formats import limits


class PickleError(ValueError):
    """A damaged or oversized pickle. The message continues "its pickle ..."."""


class TruncatedPickleError(PickleError):
    def __init__(self) -> None:
        super().__init__("is cut short")


class Node:
    """Any pickled object but a number, string, bytes, tuple or list: the call that would build it, and its contents."""

    __slots__ = ("arguments", "elements", "items", "maker", "state")

    def __init__(self, maker: object, arguments: object = None) -> None:
        self.maker = maker  # a dotted name, or whatever else the pickle calls
        self.arguments = arguments  # None for a global that is not called, such as a class or a dtype
        self.state: object = None
        self.items: list[Any] | None = None  # a mapping's keys and values, alternating
        self.elements: list[Any] | None = None  # of a set, a deque or a subclass of list

    @property
    def name(self) -> str:
        return self.maker if type(self.maker) is str else "object"

    def pairs(self) -> list[tuple[Any, Any]]:
        items = self.items or []
        return list(zip(items[::2], items[1::2], strict=True))

    def fields(self) -> dict[str, Any]:
        """A mapping's entries with string keys, or else an object's attributes."""
        holder = self if self.items is not None else self.state
        pairs = holder.pairs() if type(holder) is Node else ()
        return {key: value for key, value in pairs if type(key) is str}


DICT, SET, PERSISTENT = "builtins.dict", "builtins.set", "persistent id"

_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_NUMBERS = {ord("K"): struct.Struct("<B"), ord("M"): struct.Struct("<H"), ord("J"): struct.Struct("<i")}
_NUMBERS[ord("G")] = struct.Struct(">d")
# By opcode: the width of the length prefix, and the type of the value after it.
_STRINGS: dict[int, tuple[int, type]] = {
    ord("X"): (4, str),
    0x8C: (1, str),
    0x8D: (8, str),
    ord("U"): (1, str),
    ord("T"): (4, str),
    ord("C"): (1, bytes),
    ord("B"): (4, bytes),
    0x8E: (8, bytes),
    0x96: (8, bytes),
    0x8A: (1, int),
    0x8B: (4, int),
}
_SKIPPED = {0x80: 1, 0x95: 8}  # the protocol, and a frame's length
_FREE_OBJECTS = 100_000
_TOO_MANY = "has more containers than its size allows, which is one for each 8 bytes"
_LONGEST_INTEGER = 256  # bytes


def read_pickle(data: bytes, start: int = 0, persistent: list[Node] | None = None) -> tuple[Any, int]:
    """Parses the pickle (protocol 2 to 5) at `start`. Returns its value and the offset of its end.

    Every persistent id, which is how torch refers to a storage, is appended to `persistent`.
    """
    try:
        return _run(data, start, [] if persistent is None else persistent)
    except (IndexError, KeyError, TypeError, AttributeError):
        raise PickleError("is damaged") from None


def _run(data: bytes, at: int, persistent: list[Node]) -> tuple[Any, int]:
    stack: list[Any] = []
    marked: list[list[Any]] = []
    memo: dict[int, Any] = {}
    size = len(data)
    # Bounds the memory: a hostile pickle could create millions of empty containers at one byte each.
    objects_left = _FREE_OBJECTS + size // 8
    # The most common opcodes come first, for speed.
    while at < size:
        code = data[at]
        at += 1
        if code == 0x94:  # MEMOIZE
            memo[len(memo)] = stack[-1]
        elif code in b"hqjr":  # BINGET and BINPUT, short and long
            stop = at + (1 if code in b"hq" else 4)
            if stop >= size:
                break
            index, at = int.from_bytes(data[at:stop], "little"), stop
            if code in b"hj":
                stack.append(memo[index])
            else:
                memo[index] = stack[-1]
        elif code in _NUMBERS:
            number = _NUMBERS[code]
            if at + number.size >= size:
                break
            stack += number.unpack_from(data, at)
            at += number.size
        elif code == 0x28:  # MARK
            marked.append(stack)
            stack = []
            if len(marked) > limits.PICKLE_DEPTH:
                raise PickleError(f"is nested over {limits.PICKLE_DEPTH:,} deep, which is the limit")
        elif 0x85 <= code <= 0x87:  # TUPLE1 to TUPLE3
            first = 0x84 - code
            stack[first:] = [(stack[first], *stack[len(stack) + first + 1 :])]
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code in b"R\x81":  # REDUCE, NEWOBJ
            arguments = stack.pop()
            stack[-1] = _call_node(stack[-1], arguments)
        elif code == 0x7D:  # EMPTY_DICT
            stack.append(node := Node(DICT, ()))
            node.items = []
            if (objects_left := objects_left - 1) < 0:
                raise PickleError(_TOO_MANY)
        elif code in b"tue\x90\x911":  # opcodes that consume the stack back to a MARK
            values, stack = stack, marked.pop()
            _apply_to_marked(code, stack, values)
        elif code == 0x62:  # BUILD
            state = stack.pop()
            stack[-1].state = state
        elif code in _STRINGS:
            width, kind = _STRINGS[code]
            stop = at + width + int.from_bytes(data[at : at + width], "little")
            if stop >= size:
                break
            stack.append(_decoded(data[at + width : stop], kind))
            at = stop
        elif code == 0x51:  # BINPERSID
            stack[-1] = Node(PERSISTENT, stack[-1])
            persistent.append(stack[-1])
        elif code in _SKIPPED:
            at += _SKIPPED[code]
        elif code == 0x63:  # GLOBAL
            if (stop := data.find(b"\n", data.find(b"\n", at) + 1 or size)) < 0:
                break
            stack.append(Node(data[at:stop].replace(b"\n", b".").decode(errors="replace")))
            at = stop + 1
        elif code == 0x2E:  # STOP
            return stack[-1], at
        else:
            _apply(code, stack)
            if code in b"]\x8f" and (objects_left := objects_left - 1) < 0:
                raise PickleError(_TOO_MANY)
    raise TruncatedPickleError


def _call_node(maker: object, arguments: object) -> Node:
    return Node(maker.maker if type(maker) is Node and maker.arguments is None else maker, arguments)


def _decoded(raw: bytes, kind: type) -> object:
    if kind is int:
        return int.from_bytes(raw, "little", signed=True) if len(raw) <= _LONGEST_INTEGER else Node("int", ())
    return raw.decode(errors="replace") if kind is str else raw


def _apply_to_marked(code: int, stack: list[Any], values: list[Any]) -> None:
    if code == ord("t"):
        stack.append(tuple(values))
    elif code == ord("u"):
        _set_items(stack[-1], values)
    elif code in b"e\x90":  # APPENDS, ADDITEMS
        _append(stack[-1], values)
    elif code == 0x91:  # FROZENSET
        stack.append(Node(SET, tuple(values)))


def _apply(code: int, stack: list[Any]) -> None:
    """Applies one of the rarer opcodes that take no argument."""
    if code == ord("]"):
        stack.append([])
    elif code == ord("a"):
        value = stack.pop()
        _append(stack[-1], [value])
    elif code == ord("s"):
        value, key = stack.pop(), stack.pop()
        _set_items(stack[-1], [key, value])
    elif code == 0x93:  # STACK_GLOBAL
        name, module = stack.pop(), stack.pop()
        stack.append(Node(".".join((module[:200], name[:200]))))
    elif code == 0x92:  # NEWOBJ_EX
        _, arguments = stack.pop(), stack.pop()
        stack[-1] = _call_node(stack[-1], arguments)
    elif code == 0x8F:  # EMPTY_SET
        stack.append(Node(SET, ()))
    elif code == ord("0"):
        stack.pop()
    else:
        raise PickleError(f"is damaged, or of a protocol before 2 (unknown opcode {code:#04x})")


def _set_items(mapping: Node, values: list[Any]) -> None:
    if len(values) % 2:
        raise PickleError("is damaged")
    if mapping.items is None:
        mapping.items = []
    mapping.items += values


def _append(target: Any, values: Sequence[Any]) -> None:
    if type(target) is Node:
        target.elements = target.elements or []
        target.elements += values
    else:
        target.extend(values)
