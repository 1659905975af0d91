"""Recognises URLs, and hides credentials in URLs and in text."""

from __future__ import annotations

import re
from urllib.parse import quote, unquote

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_LOGIN = r"""
    (?<=://) (?<!hf://)              # in hf://gpt2@main, what follows the @ is a revision
    (?: [^\s/?:\[]* : (?!\d{1,5}/) [^\s@]{0,200}  # a password may hold a slash, but a port is no password
      | [^\s/?@]* )
    (?: @[^\s/?@]* )* (?=@)
"""
_PARTS = re.compile(
    rf"(?P<scheme>[^:]+://) (?:(?P<login>{_LOGIN})@)? (?P<place>[^?]*) (?P<query>\?.*)?",
    re.VERBOSE | re.DOTALL,
)
_SECRETS = [  # each keeps its first group, and hides the rest
    re.compile(f"() {_LOGIN}", re.VERBOSE),
    re.compile(r"""(?<!\S)([^\s?/]*/[^\s?]*\?)[^\s'"?)][^\s'"]*"""),  # the query of a URL, or of its path
    re.compile(r"(\bBearer\s+|\bAuthorization\W{1,4}\w+\s+)[\w.~+/=-]{8,}", re.IGNORECASE),
    re.compile(r"""((?:password|passwd|secret)['"]?\s?[=:]\s?['"]?)[^\s'"]+""", re.IGNORECASE),
    re.compile(  # a tokenizer's `pad_token=<pad>` is no secret
        r"""((?:(?:api|access|secret|account|private)[_ -]?key|token)['"]?\s?[=: ]\s?['"]?)"""
        r"(?:(?<=[='\"])|(?=[\w.~+/=-]{16}))[\w.~+/=-]{6,}",
        re.IGNORECASE,
    ),
    re.compile(  # on a command line, which an error may quote as a list
        r"""((?:--[\w-]*(?:token|key|password|passwd|secret)|\bwandb['",\s]+login)['",\s=]+)(?!-)[^\s'",]+""",
        re.IGNORECASE,
    ),
    re.compile(r"""((?:\b(?:sig|signature)|_key)=['"]?)[\w.~+/=%-]{16,}""", re.IGNORECASE),
    # A login with no scheme.
    re.compile(
        r"(?<![^\s'\"=(\[])([\w.-]+:)[^\s@:/]+(?=@(?:[a-z][\w.-]*[:/(]|\d+(?:\.\d+){3}))", re.IGNORECASE
    ),
    # A password that begins like a port, but is followed by a host.
    re.compile(r"((?<=://)[^\s/?:]+:)\d+/[^\s@/]+(?=@[\w-]+\.\w|@[a-z][\w-]*(?:[:/\s]|$))"),
    re.compile(r"()\b(?:hf_|gh[pousr]_|AKIA|ASIA)[A-Za-z0-9]{16,}"),
    re.compile(r"()\b(?:sk-|github_pat_|glpat-|xox[abps]-|wandb_v1_|AIza|ya29\.|eyJ)[\w.-]{20,}"),
]
_logins: dict[str, str] = {}  # by the scheme and host
_queries: dict[str, str] = {}  # by the URL without its secrets


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def without_secrets(path: str) -> str:
    """Strips a URL's login and query, so that no message or cache shows them. `with_secrets` restores them."""
    if not is_url(path) or not (parts := _PARTS.fullmatch(path)):
        return path
    shown = parts["scheme"] + parts["place"]
    if parts["login"]:
        _logins[parts["scheme"] + parts["place"].partition("/")[0]] = quote(parts["login"], safe=":%")
    query = parts["query"] or ""
    while _queries.setdefault(shown, query) != query:
        shown += "?"  # keeps apart two URLs that differ only in their query
    return shown


def with_secrets(url: str) -> str:
    scheme, _, place = url.partition("://")
    login = _logins.get(f"{scheme}://{place.partition('/')[0]}")
    return f"{scheme}://{f'{login}@' if login else ''}{place.rstrip('?')}{_queries.get(url, '')}"


def hide_secrets(text: str) -> str:
    """Replaces logins, URL queries, passwords and access tokens in a text with `***`."""
    for login in _logins.values():  # a library's error may quote a login without its URL
        text = text.replace(f"{login}@", "***@").replace(f"{unquote(login)}@", "***@")
    for secret in _SECRETS:
        text = secret.sub(r"\1***", text)
    return text
