"""What the scorers of real runs and of public logs share: running `diagnose`, marking it, and the table."""

from __future__ import annotations

import contextlib
import io
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gradtool.cli.main import run

NEAR_STEPS = 5
_NANS = ("nan_forward", "nan_backward", "nonfinite")
_DEAD_MARKS = ("right", "near", "wrong step", "wrong kind", "inconclusive", "called healthy", "refused")
_SOUND_MARKS = ("right", "with a finding", "inconclusive", "false verdict", "refused")

Document = dict[str, Any]


def diagnosis_of(*paths: Path | str) -> Document | None:
    """As `--format json` gives it, or None if it was refused."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        code = run(["diagnose", *map(str, paths), "--format", "json", "--no-cache"])
    return json.loads(output.getvalue()) if code < 2 else None


def mark_dead(diagnosis: Document | None, kind: str, onset: Sequence[int] | None, *, is_log: bool) -> str:
    """`near` is a divergence that is dated within NEAR_STEPS of its onset, or one logged row if that is more."""
    if diagnosis is None:
        return "refused"
    found, step = diagnosis["verdict"]["kind"], diagnosis["verdict"]["step"]
    if not diagnosis["conclusive"]:
        return "inconclusive"
    if found == "healthy":
        return "called healthy"
    # A log need not tell in which pass a NaN was born, and a label from a log does not.
    if found != kind and not (is_log and {found, kind} <= set(_NANS) and "nonfinite" in (found, kind)):
        return "wrong kind"
    if not onset or onset[0] <= step <= onset[1]:
        return "right"
    row = (diagnosis["last_step"] - diagnosis["first_step"]) / max(diagnosis["steps"] - 1, 1)
    is_near = max(onset[0] - step, step - onset[1]) <= max(NEAR_STEPS, round(row))
    return "near" if kind == "diverged" and is_near else "wrong step"


def mark_sound(diagnosis: Document | None, expected_findings: Sequence[str] = ()) -> str:
    if diagnosis is None:
        return "refused"
    if not diagnosis["conclusive"]:
        return "inconclusive"
    if diagnosis["verdict"]["kind"] != "healthy":
        return "false verdict"
    is_quiet = all(finding["kind"] in expected_findings for finding in diagnosis["findings"])
    return "right" if is_quiet else "with a finding"


def print_marks(dead: Mapping[str, Mapping[str, str]], sound: Mapping[str, Mapping[str, str]]) -> None:
    """Each maps what was given to `diagnose` to the mark of each run. The runs that were not right follow."""
    for title, views, marks in (("dead runs", dead, _DEAD_MARKS), ("sound runs", sound, _SOUND_MARKS)):
        print(f"| {title} | all | {' | '.join(marks)} |\n|{'---|' * (len(marks) + 2)}")
        for view, runs in views.items():
            counts = Counter(runs.values())
            print(f"| {view} | {len(runs)} | {' | '.join(str(counts[mark]) for mark in marks)} |")
        print()
    for view, runs in (*dead.items(), *sound.items()):
        for name, mark in runs.items():
            if mark != "right":
                print(f"{view}: {name}: {mark}")
