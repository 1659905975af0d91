"""Parses JSON as strictly as the safetensors library does, in bounded time and memory."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from gradtool.formats import limits

Pairs = list[tuple[str, Any]]
_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[{,'))
_BLOCK = 1 << 20


class JsonError(ValueError):
    """An invalid header or index. The message continues "its header ..." or "the index ..."."""


class Members(tuple[tuple[str, Any], ...]):
    """A JSON object as (key, value) pairs. Unlike a dict, it keeps repeated keys."""

    __slots__ = ()

    def repeated_key(self) -> str | None:
        if len(dict(self)) == len(self):
            return None
        return Counter(key for key, _ in self).most_common(1)[0][0]


def parse(raw: bytes, make_object: Callable[[Pairs], Any] = Members) -> Any:
    _refuse_too_many_values(raw)
    try:
        document = json.loads(
            raw.decode("utf-8"),
            object_pairs_hook=make_object,
            parse_constant=_finite,
            parse_float=_finite,
            # The hook slows parsing, and only "-0" needs it.
            parse_int=_integer if b"-0" in raw else None,
        )
    except UnicodeDecodeError as error:
        raise JsonError(f"is not UTF-8 (byte {error.start:,})") from None
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise JsonError(f"is not valid JSON ({error})") from None
    if _SURROGATE_ESCAPE.search(raw):
        check_value(document, depth=0)
    return document


def check_value(value: Any, depth: int) -> None:
    """Rejects values that Python's parser accepts and safetensors does not. `depth` is the value's nesting level."""
    if isinstance(value, str):
        if _SURROGATE.search(value):
            raise JsonError("holds half of a UTF-16 surrogate pair")
    elif isinstance(value, int):
        if value.bit_length() > 1024:
            raise JsonError("holds a number out of range")
    elif isinstance(value, list) or type(value) is Members:
        if depth >= limits.NESTING:
            raise _too_deep()
        for member in value if isinstance(value, list) else (part for pair in value for part in pair):
            check_value(member, depth + 1)
    elif type(value) is tuple:  # an entry that `make_object` compacted; it was two levels deep
        check_value([[]], depth)


def _too_deep() -> JsonError:
    return JsonError(f"is nested more than {limits.NESTING} deep")


def _finite(text: str) -> float:
    value = float(text)
    if not math.isfinite(value):
        raise ValueError("a number is not finite")
    return value


def _integer(text: str) -> int | float:
    return -0.0 if text == "-0" else int(text)


def _refuse_too_many_values(raw: bytes) -> None:
    """Enforces the size limits by counting punctuation before parsing: 100 MB of `[],` would take 2 GB."""
    if len(raw) <= limits.TENSORS:
        return
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in raw else raw
    objects = arrays = commas = in_string = 0
    for start in range(0, len(unescaped), _BLOCK):
        # Punctuation inside strings does not count. Few strings hold any, so the others are dropped first.
        pieces = (
            unescaped[start : start + _BLOCK].translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        )
        marks = b"".join(pieces[in_string::2])
        in_string = (in_string + len(pieces) - 1) % 2
        objects, arrays, commas = (
            objects + marks.count(b"{"),
            arrays + marks.count(b"["),
            commas + marks.count(b","),
        )
        if objects > limits.TENSORS + 2 or arrays > 3 * limits.TENSORS:
            raise JsonError(f"holds more than {limits.TENSORS:,} tensors, which is the limit")
        if commas > limits.JSON_VALUES:
            raise JsonError(f"holds more than {limits.JSON_VALUES:,} values, which is the limit")
