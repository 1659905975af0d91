"""Hides the secrets among a run's settings. In doubt it hides, since a journal is shared with its run.

A secret is known by its name, by its form, or by being the value of an environment variable that has such a name.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from gradtool.storage.urls import hide_secrets

HIDDEN = "***"
# Names are matched as `_snake_case` gives them, and whole: a secret may be any entry of `api_tokens`.
_ALWAYS = re.compile(r"secret|pass(w|_?phrase|code)|credential|authoriz|webhook|(api|access|private)_?key")
# These also name numbers, such as `max_tokens`.
_WORD = r"(token|key|pass|pwd?|(?<![a-z])(o?auth|pat|dsn|sas|[as]k|cookie|bearer|jwt|cred|login|licen[cs]e))"
_IF_TEXT = re.compile(rf"{_WORD}s?(?![a-z])")
_IF_LONG_NUMBER = re.compile(rf"({_WORD}|(?<![a-z])pin)$")
_IF_PAIR = re.compile(r"(^u|user|user_?name)$")  # as curl takes a login
_LONG_NUMBER = 100_000
# Only whole phrases, whose other word can name no service: `image_token` may open a registry.
_HARMLESS = re.compile(
    r"(?<![a-z])((pad|[be]os|unk|sep|cls|mask|special|start|stop)_tokens?"
    r"|token_(type|classification|mixer)|tokens_seen|(sort|label|text|prompt|column)_keys?)(?![a-z])"
)
_LAYERS = ("query", "value", "dense")  # that follow `key` in a list of LoRA's targets
# It looks ahead, so that a value is searched for names too.
_NAME_AND_VALUE = re.compile(
    r"""(?<![\w.-]) (?= (-*) ([\w.][\w.-]*) ['"]? (\s*[:=,]\s*|\s+) ['"]? ([^\s,;'"\]}]*) )""",
    re.VERBOSE,
)
# As many keys are: W&B's 40 hex digits, a UUID, the end of a webhook's URL.
_RANDOM_TEXT = re.compile(
    r"(?<![A-Za-z0-9+])(?=[A-Za-z+]*[0-9])[A-Za-z0-9+]{32,}"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<=[0-9]{8}:)[\w-]{30,}"
    r"|(?<=hooks.slack.com/)\S+|(?<=/webhooks/)\S+|(?<=[Bb]earer )\S+"
)
_SHORTEST_VARIABLE = 6  # a shorter value would be found in other text by chance


def _snake_case(name: str) -> str:
    """`Hub.apiKey-2` is `hub.api_key`."""
    words = (re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", part) for part in name.split("."))
    return ".".join("_".join(part).lower() for part in words)


def is_secret(name: str, value: object) -> bool:
    """Whether a setting with this name and this kind of value may be a secret."""
    if str(value).lower() in ("none", "true", "false") or (name == "key" and value in _LAYERS):
        return False
    name = _HARMLESS.sub("", _snake_case(name))
    if _ALWAYS.search(name):
        return True
    if isinstance(value, str):
        return bool(_IF_TEXT.search(name)) or bool(_IF_PAIR.search(name) and ":" in value)
    return isinstance(value, int) and value >= _LONG_NUMBER and bool(_IF_LONG_NUMBER.search(name))


def secrets_in_the_environment() -> list[str]:
    """A shell puts one under any flag, as in `-p $DB_PASSWORD`. A variable that names a file holds none."""
    values = (value for name, value in os.environ.items() if is_secret(name, _number_or_text(value)))
    return [value for value in values if len(value) >= _SHORTEST_VARIABLE and not os.path.exists(value)]


def without_secrets_in(text: str, name: str, known: Iterable[str]) -> str:
    """A text that holds a `known` secret, or sets one as a connection string or a dict does, is hidden whole."""
    sets_one = any(
        (dashes or separator.strip()) and is_secret(inner, _number_or_text(value))
        for dashes, inner, separator, value in _NAME_AND_VALUE.findall(text)
    )
    if sets_one or any(secret in text for secret in known):
        return HIDDEN
    is_a_commit = re.search(r"(?<![a-z])(commit|revision|sha)(_id|_hash)?$", _snake_case(name))
    return hide_secrets(text if is_a_commit else _RANDOM_TEXT.sub(_hidden_unless_a_class_name, text))


def _number_or_text(text: str) -> int | str:
    return int(text[:20]) if text.isdecimal() else text


def _hidden_unless_a_class_name(found: re.Match[str]) -> str:
    """A name such as `Qwen2ForCausalLMWithValueHead32B` is mostly words."""
    text = found[0]
    in_words = sum(map(len, re.findall("[A-Z][a-z]{2,}", text)))
    return text if len(text) >= 32 and text.isalnum() and 4 * in_words > 3 * len(text) else HIDDEN
