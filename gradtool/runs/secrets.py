"""Tells which of a run's settings are secrets. In doubt it hides, since a journal is shared with its run."""

from __future__ import annotations

import re

from gradtool.storage.urls import hide_secrets

HIDDEN = "***"
_SECRET = re.compile(r"secret|passw|passphrase|credential|authorization|webhook|api.?key|access.?key")
# These also name harmless things, such as `max_tokens` and `text_key`.
_MAYBE_SECRET = re.compile(r".*(tokens?|keys?)|auth|pass|pwd?|pat|dsn|cookies?|bearer|jwt|creds|login")
_HARMLESS = {
    *("pad", "eos", "bos", "unk", "sep", "cls", "mask", "special", "start", "stop", "type", "classification"),
    *("sort", "label", "text", "input", "target", "prompt", "image", "metric", "monitor", "column", "rng"),
}
_NAME_BEFORE_A_VALUE = re.compile(r"([A-Za-z][\w.-]{0,60})['\"]?\s*[:=,]\s*['\"]?([^\s,;'\"\]}]*)")
# As many keys are: W&B's 40 hex digits, a UUID, the end of a webhook's URL.
_RANDOM_TEXT = re.compile(
    r"(?=[A-Za-z+]*[0-9])[A-Za-z0-9+]{32,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?<=hooks.slack.com/)\S+|(?<=/webhooks/)\S+|(?<=[Bb]earer )\S+"
)


def _words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def is_secret(name: str, value: object) -> bool:
    """By its name. A number is one only under a name that can mean nothing else."""
    if value is None or isinstance(value, bool):
        return False
    words = _words_of(name.rpartition(".")[2])
    may_be = (
        isinstance(value, str) and _HARMLESS.isdisjoint(words) and any(map(_MAYBE_SECRET.fullmatch, words))
    )
    return may_be or bool(_SECRET.search(name.lower())) or (words[-1:] == ["user"] and ":" in str(value))


def without_secrets_in(text: str, name: str = "") -> str:
    """A text that sets a secret within it, as a connection string or a dict does, is hidden whole."""
    for inner, value in _NAME_BEFORE_A_VALUE.findall(text):
        if is_secret(inner, 0 if value.isdecimal() else value):
            return HIDDEN
    is_a_hash = not {"commit", "revision", "sha", "hash"}.isdisjoint(_words_of(name))
    return hide_secrets(text if is_a_hash else _RANDOM_TEXT.sub(_unless_a_class, text))


def _unless_a_class(found: re.Match[str]) -> str:
    """Such as `Qwen2ForCausalLMWithValueHead32B`, which is mostly words."""
    in_words = sum(map(len, re.findall("[A-Z][a-z]{2,}", found[0])))
    return (
        found[0]
        if len(found[0]) >= 32 and found[0].isalnum() and 4 * in_words > 3 * len(found[0])
        else HIDDEN
    )
