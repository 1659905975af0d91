"""A run's settings as flat names and plain values, with secrets hidden."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from itertools import islice
from typing import Any

from gradtool.names import shortened
from gradtool.storage.urls import hide_secrets

Setting = str | float | bool | None
HIDDEN = "***"
_MOST_SETTINGS, _DEEPEST, _MOST_MEMBERS = 1000, 5, 20
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authorization|webhook"
    r"|(?<!pad.)(?<!eos.)(?<!bos.)(?<!unk.)(?<!sep.)(?<!cls.)(?<!mask.)(?<!per.)token$"
    r"|(key|(^|[^a-z])(auth|pass|pwd|pw|pat|dsn|cookie))$|(api|access).?key",
    re.IGNORECASE,
)
# As many keys are, such as W&B's 40 hex digits.
_RANDOM_TEXT = re.compile(r"(?=[A-Za-z0-9+]*[0-9])(?=[A-Za-z0-9+]*[A-Za-z])[A-Za-z0-9+]{32,}")
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*")
_ASSIGNMENT = re.compile(r"([-+~]*[A-Za-z][\w.@-]*)=(.*)", re.DOTALL)


def flat_settings(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Setting]:
    """Nested keys are joined by dots. A list becomes text, and any other object its class's name."""
    return dict(islice(_flattened(values, prefix, 0), _MOST_SETTINGS))


def _flattened(values: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Setting]]:
    for key, value in values.items():
        name = prefix + _harmless(str(key))
        if _SECRET_NAME.search(name) and not isinstance(value, bool | None):
            yield name, HIDDEN
        elif isinstance(value, Mapping) and value and depth < _DEEPEST:
            yield from _flattened(value, f"{name}.", depth + 1)
        else:
            yield name, _plain(value)


def _plain(value: Any, depth: int = 0) -> Setting:
    value = value.value if isinstance(value, Enum) else value
    if isinstance(value, list | tuple) and depth < 2:
        members = (_plain(member, depth + 1) for member in value[:_MOST_MEMBERS])
        return shortened(f"[{', '.join(map(str, members))}]")
    if isinstance(value, str | os.PathLike):
        return _harmless(str(value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return value if isinstance(value, int | None) else type(value).__name__


def _harmless(text: str) -> str:
    return shortened(_RANDOM_TEXT.sub(HIDDEN, hide_secrets(text[:1000])))


def public_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if not name.startswith("_")}


def parsed(text: str) -> Setting:
    """A number, if it spells one."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text) if len(text) < 25 else text
    return text


def command_line_settings(words: Sequence[str]) -> dict[str, Setting]:
    """`--lr 0.1`, `--lr=0.1` and `lr=0.1` are a setting each. Words that follow no flag are `argv[N]`."""
    found: dict[str, list[Setting]] = {}
    flag = None
    for at, word in enumerate(words):
        is_value = (
            flag is not None and not found[flag] and not word.startswith("--") and _SECRET_NAME.search(flag)
        )
        if not is_value and _FLAG.fullmatch(word) and at:
            found.setdefault(flag := word, [])
        elif not is_value and (assignment := _ASSIGNMENT.fullmatch(word)):
            name = assignment[1] if word.startswith("-") else f"argv.{assignment[1]}"
            found[name], flag = [parsed(assignment[2])], None
        else:
            found.setdefault(flag or f"argv[{at}]", []).append(parsed(word))
    return flat_settings(
        {name: given[0] if len(given) == 1 else given or True for name, given in found.items()}
    )
