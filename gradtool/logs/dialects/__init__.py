"""One module for each program that writes logs.

To add a dialect, write a module with `read(table) -> DialectHints | None`, which returns None for another program's
table, and add the module's name to `_DIALECTS`.
"""

from __future__ import annotations

from importlib import import_module

from gradtool.logs.dialects.hints import DialectHints
from gradtool.logs.table import Table

# The first that recognises a table reads it. If none does, the column names alone decide.
_DIALECTS = (
    "trainer",
    "megatron",
    "torchtitan",
    "verl",
    "fairseq",
    "detectron2",
    "openmmlab",
    "ultralytics",
    "keras",
    "nanogpt",
    "lightning",
)


def apply_dialect(table: Table) -> DialectHints:
    answers = (import_module(f"{__name__}.{name}").read(table) for name in _DIALECTS)
    return next(filter(None, answers), None) or DialectHints(table)
