"""Flattens a run's settings and command line into dotted names and plain values, with secrets hidden."""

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
from itertools import islice, pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradtool.names import shortened
from gradtool.runs.ordinary_values import is_ordinary_value, is_setting_name
from gradtool.runs.secrets import HIDDEN, environment_secrets, is_secret, without_secrets_in

Setting = str | float | bool | None
_MOST_SETTINGS, _DEEPEST, _MOST_MEMBERS, _MOST_CHARACTERS = 1000, 5, 20, 1000
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*")
_SHORT_FLAG = re.compile(r"-[A-Za-z]{1,3}[0-9]{0,2}")
_ASSIGNMENT = re.compile(r"([-+~]*[A-Za-z][\w.@-]*)=(?!=)(.+)", re.DOTALL)
_CONFIG_KEY = re.compile(r"[+~]*[a-z]+([._][a-z0-9]+)+")


def flat_settings(
    values: Mapping[Any, Any], prefix: str = "", secrets: Sequence[str] | None = None
) -> dict[str, Setting]:
    """Joins nested keys with dots, and turns lists into text and other objects into their class names.

    `secrets` are values to hide under any name. By default they are those of this process's environment and
    command line, since a script may copy its arguments into its hyperparameters.
    """
    known = [*environment_secrets(), *_parse_command_line(sys.argv)[1]] if secrets is None else secrets

    # A hidden word of the command line may be an ordinary one, as in `--ablate dropout`, so it hides no name.
    known_in_names = environment_secrets()

    def shown(text: str, name: str, secrets: Sequence[str]) -> str:
        return shortened(without_secrets_in(text[:_MOST_CHARACTERS], name, secrets))

    def flattened(fields: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Setting]]:
        for key, value in fields.items():
            name = prefix + shown(str(key), "", known_in_names)
            if depth < _DEEPEST and (inner := _fields_of(value)):
                yield from flattened(inner, f"{name}.", depth + 1)
            elif is_secret(name, plain := _plain(value)) or str(plain) in known:
                yield name, HIDDEN
            else:
                yield name, shown(plain, name, known) if isinstance(plain, str) else plain

    return dict(islice(flattened(values, prefix, 0), _MOST_SETTINGS))


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a dict, namespace, dataclass or OmegaConf config. None for any other value."""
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
    """The number that the text spells, or else the text."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text) if len(text) < 25 else text
    return text


def command_line_settings(words: Sequence[str]) -> dict[str, Setting]:
    """The settings on a command line, with every value hidden that is not known to be ordinary.

    `--lr 0.1` and `--lr=0.1` are named `--lr`, `lr=0.1` is `argv.lr`, and a word that follows no flag is `argv[N]`.
    """
    found, hidden = _parse_command_line(words)
    settings = {name: values[0] if len(values) == 1 else values or True for name, values in found.items()}
    return flat_settings(settings, secrets=[*environment_secrets(), *hidden])


def _parse_command_line(words: Sequence[str]) -> tuple[dict[str, list[Setting]], list[str]]:
    """Each setting's values, and the texts that were replaced by HIDDEN."""
    found: dict[str, list[Setting]] = {"argv[0]": [*words[:1]]} if words else {}
    hidden: list[str] = []
    flag = ""  # that the next words belong to

    def add(name: str, text: str, *, is_named_secret: bool = False) -> None:
        is_ordinary = not is_named_secret and (is_setting_name(name) or is_ordinary_value(text))
        found.setdefault(name, []).append(parsed(text) if is_ordinary else HIDDEN)
        if not is_ordinary:
            hidden.append(text)

    for at, (previous, word) in enumerate(pairwise(words), 1):
        # The previous word may be a name without dashes, as in `--opts WANDB.API_KEY x`.
        follows_name = at > 1 and re.fullmatch(r"[\w.-]+", previous)
        assignment = _ASSIGNMENT.fullmatch(word)
        if follows_name and not word.startswith("--") and is_secret(previous, parsed(word)):
            add(flag or f"argv[{at}]", word, is_named_secret=True)
        elif _FLAG.fullmatch(word) and _is_name(word):
            found.setdefault(flag := word, [])
        elif assignment and _is_name(assignment[1], may_be_value=previous == flag):
            name, flag = assignment[1] if word.startswith("-") else f"argv.{assignment[1]}", ""
            found.pop(name, None)
            add(name, assignment[2])
        else:
            flag = "" if _FLAG.match(word) else flag
            add(flag or f"argv[{at}]", word)
    return found, hidden


def _is_name(text: str, *, may_be_value: bool = False) -> bool:
    """Whether a flag or key may be stored as a name. `-phunter2` and `-p hunter2=x` only look like names."""
    if text.startswith("--") or is_setting_name(text):
        return True
    if text.startswith("-"):
        return _SHORT_FLAG.fullmatch(text) is not None
    return not may_be_value or _CONFIG_KEY.fullmatch(text) is not None
