"""Detects secrets among a run's settings. In doubt it hides a value, since journals get shared.

A secret is recognised by its setting's name, by its form, or by being the value of an environment variable with
such a name. Command lines must also pass the allowlist in `ordinary_values`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from gradtool.storage.urls import hide_secrets

HIDDEN = "***"
# These match the whole dotted name in snake case, since any entry of `api_tokens` may be a secret.
_SECRET_NAME = re.compile(
    r"secret|pass(w|_?phrase|code)|credential|authoriz|webhook|(api|access|private)_?key"
)
# These words also name counts, such as `max_tokens`, so the value's type decides.
_WORD = r"(token|key|pass|pwd?|(?<![a-z])(o?auth|pat|dsn|sas|[as]k|cookie|bearer|jwt|cred|login|licen[cs]e))"
_SECRET_IF_TEXT = re.compile(rf"{_WORD}s?(?![a-z])")
_SECRET_IF_LONG_NUMBER = re.compile(rf"({_WORD}|(?<![a-z])pin)$")
_SECRET_IF_PAIR = re.compile(r"(^u|user|user_?name)$")  # curl's `-u user:password`
_LONG_NUMBER = 100_000
# Exceptions. They are whole phrases, since `image_token`, say, may be a registry's password.
_HARMLESS = re.compile(
    r"(?<![a-z])((pad|[be]os|unk|sep|cls|mask|special|start|stop)_tokens?"
    r"|token_(type|classification|mixer)|tokens_seen|(sort|label|text|prompt|column)_keys?)(?![a-z])"
)
_LORA_TARGETS = ("query", "value", "dense")  # these follow `key` in a list of LoRA targets
# Finds `name=value` inside a text. It is a lookahead, so that each value is searched for names too.
_NAME_AND_VALUE = re.compile(
    r"""(?<![\w.-]) (?= (-*) ([\w.][\w.-]*) ['"]? (\s*[:=,]\s*|\s+) ['"]? ([^\s,;'"\]}]*) )""",
    re.VERBOSE,
)
# Common forms of keys: W&B's 40 hex digits, a UUID, the end of a webhook's URL.
_RANDOM_TEXT = re.compile(
    r"(?<![A-Za-z0-9+])(?=[A-Za-z+]*[0-9])[A-Za-z0-9+]{32,}"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<=[0-9]{8}:)[\w-]{30,}"
    r"|(?<=hooks.slack.com/)\S+|(?<=/webhooks/)\S+|(?<=[Bb]earer )\S+"
)
_MIN_SECRET_LENGTH = 6  # a shorter value would be found in other text by chance


def snake_case(name: str) -> str:
    """Turns `Hub.apiKey-2` into `hub.api_key`."""
    words = (re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", part) for part in name.split("."))
    return ".".join("_".join(part).lower() for part in words)


def is_secret(name: str, value: object) -> bool:
    """Whether a setting with this name and this kind of value may be a secret."""
    if str(value).lower() in ("none", "true", "false") or (name == "key" and value in _LORA_TARGETS):
        return False
    name = _HARMLESS.sub("", snake_case(name))
    if _SECRET_NAME.search(name):
        return True
    if isinstance(value, str):
        return bool(_SECRET_IF_TEXT.search(name)) or bool(_SECRET_IF_PAIR.search(name) and ":" in value)
    return isinstance(value, int) and value >= _LONG_NUMBER and bool(_SECRET_IF_LONG_NUMBER.search(name))


def environment_secrets() -> list[str]:
    """The values of secret environment variables. A shell may put them after any flag: `-p $DB_PASSWORD`."""
    values = (value for name, value in os.environ.items() if is_secret(name, _number_or_text(value)))
    return [value for value in values if len(value) >= _MIN_SECRET_LENGTH and not os.path.exists(value)]


def without_secrets_in(text: str, name: str, known: Iterable[str]) -> str:
    """Hides the secrets in a setting's text.

    The whole text is hidden if it holds a `known` secret, or assigns one, as a connection string or a dict does.
    """
    assigns_secret = any(
        (dashes or separator.strip()) and is_secret(inner, _number_or_text(value))
        for dashes, inner, separator, value in _NAME_AND_VALUE.findall(text)
    )
    if assigns_secret or any(secret in text for secret in known if len(secret) >= _MIN_SECRET_LENGTH):
        return HIDDEN
    is_a_commit = re.search(r"(?<![a-z])(commit|revision|sha)(_id|_hash)?$", snake_case(name))
    return hide_secrets(text if is_a_commit else _RANDOM_TEXT.sub(_hidden_unless_a_class_name, text))


def _number_or_text(text: str) -> int | str:
    return int(text[:20]) if text.isdecimal() else text


def _hidden_unless_a_class_name(found: re.Match[str]) -> str:
    """Keeps a long name that is mostly words, such as `Qwen2ForCausalLMWithValueHead32B`."""
    text = found[0]
    in_words = sum(map(len, re.findall("[A-Z][a-z]{2,}", text)))
    return text if len(text) >= 32 and text.isalnum() and 4 * in_words > 3 * len(text) else HIDDEN
