"""The fields of one JSON object or printed Python dict, found in its shape."""

from __future__ import annotations

import re

from gradtool.logs.formats.shapes import Field

DICT_START = re.compile(r"""\{\s*["']""")
_STRING = r""""[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*'"""
_KEY = re.compile(rf"[\s,]*(?:/\*.*?\*/\s*)?(?:(?P<key>{_STRING}|0)\s*:\s*|(?P<close>\}}))")
_TOKEN = re.compile(rf"{_STRING}|[\[\](){{}},]")
_PLAIN_VALUE = re.compile(r"[^\s\"':]+|[\w.]*[(\[<].*[)\]>]")


def dict_fields(shape: str, start: int) -> tuple[list[Field], int] | None:
    """The fields of the dict that opens at `start`, and where it ends. None if it is not whole.

    Nested keys are joined by `/`.
    """
    fields = []
    prefixes, at = [""], start + 1
    while prefixes:
        if not (match := _KEY.match(shape, at)):
            return None
        at = match.end()
        if match["close"]:
            prefixes.pop()
            continue
        name = prefixes[-1] + match["key"].strip("\"'").replace("\\/", "/")
        if shape.startswith("{", at):
            prefixes.append(f"{name}/")
            at += 1
            continue
        if (end := _value_end(shape, at)) is None:
            return None
        value = shape[at:end].rstrip()
        if value[1:-1] == "0/0":  # a step, and the number of them
            fields.append(Field(name.removesuffix("/max_steps"), at + 1, at + 2))
        elif re.fullmatch(_STRING, value):
            fields.append(Field(name, at + 1, at + len(value) - 1))
        elif _PLAIN_VALUE.fullmatch(value):
            fields.append(Field(name, at, at + len(value)))
        else:
            return None
        at = end
    return fields, at


def _value_end(shape: str, start: int) -> int | None:
    depth = 0
    for token in _TOKEN.finditer(shape, start):
        if depth == 0 and token[0] in ",}":
            return token.start()
        depth += (token[0] in "[({") - (token[0] in "])}")
    return None
