"""A run's settings as flat names and plain values, with secrets hidden."""

from __future__ import annotations

import math
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradtool.names import shortened
from gradtool.runs.secrets import HIDDEN, is_secret, secrets_in_the_environment, without_secrets_in

Setting = str | float | bool | None
_MOST_SETTINGS, _DEEPEST, _MOST_MEMBERS, _MOST_CHARACTERS = 1000, 5, 20, 1000
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*")
_ASSIGNMENT = re.compile(r"([-+~]*[A-Za-z][\w.@-]*)=(.*)", re.DOTALL)


def flat_settings(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Setting]:
    """Nested keys are joined by dots. A list becomes text, and an object that holds no settings its class's name."""
    known = secrets_in_the_environment()

    def shown(text: str, name: str = "") -> str:
        return shortened(without_secrets_in(text[:_MOST_CHARACTERS], name, known))

    def flattened(fields: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Setting]]:
        for key, value in fields.items():
            name = prefix + shown(str(key))
            if depth < _DEEPEST and (inner := _fields_of(value)):
                yield from flattened(inner, f"{name}.", depth + 1)
            elif is_secret(name, plain := _plain(value)) or str(plain) in known:
                yield name, HIDDEN
            else:
                yield name, shown(plain, name) if isinstance(plain, str) else plain

    return dict(islice(flattened(values, prefix, 0), _MOST_SETTINGS))


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and isinstance(value, omegaconf.DictConfig):
        # Reading it as a mapping would run its resolvers.
        return dict(omegaconf.OmegaConf.to_container(value, resolve=False))
    if isinstance(value, Namespace | SimpleNamespace) or (
        is_dataclass(value) and not isinstance(value, type)
    ):
        return public_fields(getattr(value, "__dict__", {}))
    return value if isinstance(value, dict) else None


def public_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if not name.startswith("_")}


def _plain(value: Any, depth: int = 0) -> Setting:
    match value:
        case Enum():
            return _plain(value.value, depth)
        case np.generic() if not isinstance(item := value.item(), np.generic):
            return _plain(item, depth)
        case list() | tuple() if depth < 2:
            members = [str(_plain(member, depth + 1))[:_MOST_CHARACTERS] for member in value[:_MOST_MEMBERS]]
            return f"[{', '.join(members + ['...'] * (len(value) > _MOST_MEMBERS))}]"
        case str() | os.PathLike():
            return str(value)
        case float():
            return float(value) if math.isfinite(value) else str(value)
        case int() | None:
            return value
    return (value if isinstance(value, type) else type(value)).__name__


def parsed(text: str) -> Setting:
    """A number, if it spells one."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text) if len(text) < 25 else text
    return text


def command_line_settings(words: Sequence[str]) -> dict[str, Setting]:
    """`--lr 0.1`, `--lr=0.1` and `lr=0.1` are a setting each. Words that follow no flag are `argv[N]`."""
    found: dict[str, list[Setting]] = {}
    flag, name = None, ""  # the last word, if that may be a name
    for at, word in enumerate(words):
        if not word.startswith("--") and is_secret(name, parsed(word)):  # as in `--opts WANDB.API_KEY x` too
            word = HIDDEN
        if _FLAG.fullmatch(word) and at:
            found.setdefault(flag := word, [])
        elif assignment := _ASSIGNMENT.fullmatch(word):
            key = assignment[1] if word.startswith("-") else f"argv.{assignment[1]}"
            found[key], flag = [parsed(assignment[2])], None
        else:
            found.setdefault(flag or f"argv[{at}]", []).append(parsed(word))
        name = word if at and re.fullmatch(r"[\w.-]+", word) else ""
    return flat_settings(
        {key: given[0] if len(given) == 1 else given or True for key, given in found.items()}
    )
