"""Builds the journal's typed records from JSON, by their annotations."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

Parser = Callable[[Any], Any]
# Names are interned, since a long journal repeats them on every line.
_SCALARS: dict[Any, Parser] = {int: int, float: float, bool: bool, str: sys.intern}


def from_record(kind: Any, record: Any) -> Any:
    """A dataclass or NamedTuple from a JSON object or list. Keys from later releases are ignored.

    Raises ValueError, TypeError or AttributeError if a value does not fit its field.
    """
    return _parser_of(kind)(record)


@cache
def _parser_of(kind: Any) -> Parser:
    if kind in _SCALARS:
        return _SCALARS[kind]
    container = get_origin(kind)
    inner = [_parser_of(part) for part in get_args(kind) if part not in (..., NoneType)]
    if container is tuple and len(inner) == 1:
        return lambda values: tuple(map(inner[0], values))
    if container is tuple:
        return lambda values: tuple(parse(value) for parse, value in zip(inner, values, strict=True))
    if container is Mapping:
        return lambda mapping: {inner[0](key): inner[1](value) for key, value in mapping.items()}
    if container:  # `X | None`
        return lambda value: None if value is None else inner[0](value)
    fields = {name: _parser_of(hint) for name, hint in get_type_hints(kind).items()}

    def parse_fields(record: Any) -> Any:
        pairs = record.items() if isinstance(record, dict) else zip(fields, record, strict=True)
        return kind(**{name: fields[name](value) for name, value in pairs if name in fields})

    return parse_fields
