"""How `gradtool run` talks to its command: settings go in an environment variable, and notes come back in a file."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

_SETTINGS, _NOTES = "GRADTOOL_RUN", "GRADTOOL_RUN_NOTES"
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
# A note is a line with one of these words, and optional text. boot/sitecustomize.py writes the first two.
PYTHON, REFUSED, TORCH, FOLDER, CUT_SHORT = "python", "refused", "torch", "folder", "cut_short"


class Notes(NamedTuple):
    """What the command's processes have reported."""

    folders: list[str]  # that a journal was written to
    refusals: list[str]  # why a Python could not be recorded
    saw_python: bool
    saw_torch: bool
    was_cut_short: bool  # by `--steps`


def environment_for(settings: Mapping[str, Any], notes: str) -> dict[str, str]:
    """The environment variables for the command, with the settings and the path of the notes file."""
    path = os.pathsep.join(filter(None, [_BOOT, os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, _SETTINGS: json.dumps(settings), _NOTES: notes}


def given_settings() -> dict[str, Any] | None:
    return json.loads(os.environ[_SETTINGS]) if _SETTINGS in os.environ else None


def was_cut_short() -> bool:
    """Whether `--steps` has ended a process of this command, on this node."""
    return os.path.exists(os.environ.get(_NOTES, "")) and read_notes(os.environ[_NOTES]).was_cut_short


def read_notes(path: str) -> Notes:
    texts: dict[str, list[str]] = {}
    with open(path, errors="surrogateescape") as file:
        for line in dict.fromkeys(file):
            word, _, text = line.removesuffix("\n").partition(" ")
            texts.setdefault(word, []).append(text)
    return Notes(
        texts.get(FOLDER, []), texts.get(REFUSED, []), PYTHON in texts, TORCH in texts, CUT_SHORT in texts
    )
