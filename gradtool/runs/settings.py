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
from gradtool.runs.secrets import HIDDEN, is_secret, without_secrets_in

Setting = str | float | bool | None
_MOST_SETTINGS, _DEEPEST, _MOST_MEMBERS = 1000, 5, 20
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*")
_ASSIGNMENT = re.compile(r"([-+~]*[A-Za-z][\w.@-]*)=(.*)", re.DOTALL)


def flat_settings(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Setting]:
    """Nested keys are joined by dots. A list becomes text, and an object that holds no settings its class's name."""
    return dict(islice(_flattened(values, prefix, 0), _MOST_SETTINGS))


def _flattened(values: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Setting]]:
    for key, value in values.items():
        name, fields = prefix + _shown(str(key)), _fields_of(value)
        if fields and depth < _DEEPEST:
            yield from _flattened(fields, f"{name}.", depth + 1)
        else:
            plain = _plain(value, name)
            yield name, HIDDEN if is_secret(name, plain) else plain


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and isinstance(
        value, omegaconf.DictConfig
    ):  # reading it as a mapping would run its resolvers
        return dict(omegaconf.OmegaConf.to_container(value, resolve=False))
    if isinstance(value, Namespace | SimpleNamespace) or (
        is_dataclass(value) and not isinstance(value, type)
    ):
        return public_fields(getattr(value, "__dict__", {}))
    return value if isinstance(value, dict) else None


def public_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if not name.startswith("_")}


def _plain(value: Any, name: str, depth: int = 0) -> Setting:
    value = (
        value.value if isinstance(value, Enum) else value.item() if isinstance(value, np.generic) else value
    )
    if isinstance(value, list | tuple) and depth < 2:
        members = [str(_plain(member, name, depth + 1)) for member in value[:_MOST_MEMBERS]]
        return _shown(f"[{', '.join(members + ['...'] * (len(value) > _MOST_MEMBERS))}]", name)
    if isinstance(value, str | os.PathLike):
        return _shown(str(value), name)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return (
        value
        if isinstance(value, int | None)
        else getattr(value, "__name__", None)
        if isinstance(value, type)
        else type(value).__name__
    )


def _shown(text: str, name: str = "") -> str:
    return shortened(without_secrets_in(text[:1000], name))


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
