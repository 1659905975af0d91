"""Sorts tensor and file names, and formats lists and counts for messages."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

_DIGITS = re.compile(rb"([0-9]+)")
_WRAPPERS = re.compile(r"^(?:module\.)+|(?<![^.])_orig_mod\.(?:module\.)*")


@lru_cache(maxsize=1024)
def _sortable_number(digits: bytes) -> bytes:
    digits = digits.lstrip(b"0")
    return b"0" + chr(min(len(digits), 0xD7FF)).encode() + digits


@lru_cache(maxsize=4096)  # every step of a run has the same names
def natural_key(name: str) -> bytes:
    """A sort key that puts `step_2` before `step_10`. It is bytes, which are smaller and faster than a tuple."""
    pieces = _DIGITS.split(name.encode(errors="surrogatepass"))
    pieces[1::2] = map(_sortable_number, pieces[1::2])
    return b"".join(pieces)


def unwrapped(name: str) -> str:
    """The name without the prefixes that DDP (`module.`) and torch.compile (`_orig_mod.`) add."""
    return _WRAPPERS.sub("", name)


def some_of(names: Sequence[object], most: int = 5) -> str:
    """Joins the first few names for a message, and counts the rest: `a, b and 3 more`."""
    shown = ", ".join(shortened(str(name)) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def abridged(names: Sequence[str], most: int = 4) -> str:
    """Lists tensor names for a message, with numbered modules as ranges: `h.0-11.ln.weight`, or `h.0-11.*`."""
    split = [name.split(".") for name in names]
    for depth in range(max(map(len, split), default=0), 0, -1):
        groups: dict[tuple[str, ...], list[list[str]]] = {}
        for parts in split:
            parts = parts if len(parts) <= depth else [*parts[:depth], "*"]
            groups.setdefault(tuple("" if part.isdigit() else part for part in parts), []).append(parts)
        if len(groups) <= most or depth == 1:
            return some_of(
                [".".join(map(_as_range, zip(*group, strict=True))) for group in groups.values()], most
            )
    return ""


def _as_range(parts: Sequence[str]) -> str:
    if len(set(parts)) == 1:
        return parts[0]
    numbers = sorted(set(map(int, parts)))
    is_consecutive = numbers[-1] - numbers[0] == len(numbers) - 1
    listed = ",".join(map(str, numbers if len(numbers) <= 4 else [*numbers[:2], "...", numbers[-1]]))
    return f"{numbers[0]}-{numbers[-1]}" if is_consecutive else f"{{{listed}}}"


def shortened(text: str, most: int = 200) -> str:
    """Truncates a text, so that a name from a damaged file cannot flood a message."""
    return text if len(text) <= most else text[:most] + "..."


def values_that(count: int, verb: str) -> str:
    """A count of values with a verb that agrees: `1 value overflows`, `2 values overflow`."""
    return f"{counted(count, 'value')} {verb}{'s' if count == 1 else ''}"


def counted(count: int, noun: str) -> str:
    """A count with its noun: `1 tensor`, `1,200 tensors`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
