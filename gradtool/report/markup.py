"""Users' text as HTML that stays text, and tables that fold."""

from __future__ import annotations

import html
from collections.abc import Sequence

from gradtool.messages import printable
from gradtool.names import counted, shortened
from gradtool.report.long_names import parts_of

OPEN_ROWS = 12  # the rest of a table is folded away
_LONGEST_NAME = 500
_LONG_WORD = 24


def escaped(text: str) -> str:
    return html.escape(printable(text))


def as_code(name: str) -> str:
    return f"<code>{_breakable(shortened(name, _LONGEST_NAME))}</code>"


def as_prose(text: str) -> str:
    """Only a word as long as a tensor's name may be broken."""
    return " ".join(_breakable(word) if len(word) > _LONG_WORD else escaped(word) for word in text.split(" "))


def _breakable(name: str) -> str:
    return "<wbr>".join(map(escaped, parts_of(name)))


def folding_table(headings: Sequence[str], rows: Sequence[str], noun: str) -> str:
    def table(part: Sequence[str]) -> str:
        head = "".join(f"<th>{heading}</th>" for heading in headings)
        return f'<table class="{noun}s"><thead><tr>{head}</tr></thead><tbody>{"".join(part)}</tbody></table>'

    if len(rows) <= OPEN_ROWS:
        return table(rows) if rows else '<p class="note">None.</p>'
    summary = counted(len(rows) - OPEN_ROWS, f"more {noun}")
    return (
        f"{table(rows[:OPEN_ROWS])}<details><summary>{summary}</summary>{table(rows[OPEN_ROWS:])}</details>"
    )
