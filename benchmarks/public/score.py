"""Scores `gradtool diagnose` on public logs, each given as it is, with no option.

python -m benchmarks.public.score FOLDER [--set tuning]

labels.json names each log's GitHub repository, commit and path. Save it as FOLDER/OWNER/NAME/PATH. The labels
are model-labelled, from plots of the logs, without gradtool.
"""

from __future__ import annotations

import argparse
import bisect
import json
import warnings
from pathlib import Path
from typing import Any

import gradtool
from benchmarks.verdicts import diagnosis_of, mark_dead, mark_sound, print_marks

NEAR_ROWS = 2
LABELS = Path(__file__).with_name("labels.json")


def mark_of(path: Path, label: dict[str, Any]) -> str:
    diagnosis = diagnosis_of(path)
    if label["label"] == "healthy":
        return mark_sound(diagnosis)
    mark = mark_dead(diagnosis, label["label"], None, is_log=True)
    if mark != "right" or not label["onset"] or label["label"] == "stalled":
        return mark
    return "right" if _rows_off(path, diagnosis["verdict"]["step"], label) <= NEAR_ROWS else "wrong step"


def _rows_off(path: Path, step: int, label: dict[str, Any]) -> int:
    """A log with no global step is labelled by its rows, though gradtool may work out steps from its epochs."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        columns = gradtool.load_run(path).steps()
    values = columns.get("reward") or columns["loss"]
    steps = [step for step, value in zip(columns["step"], values, strict=True) if value is not None]
    row, (first, last) = bisect.bisect_left(steps, step) + 1, label["onset"]
    if not label["by_row"]:
        first, last = (bisect.bisect_left(steps, edge) + 1 for edge in (first, last))
    return max(first - row, row - last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--set", choices=("held out", "tuning"), default="held out")
    arguments = parser.parse_args()
    dead: dict[str, str] = {}
    sound: dict[str, str] = {}
    for label in json.loads(LABELS.read_text()):
        if label["set"] == arguments.set and label["label"] != "unclear":
            name = f"{label['repo']}/{label['path']}"
            if not (arguments.folder / name).is_file():
                raise SystemExit(f"{arguments.folder / name} is missing")
            (sound if label["label"] == "healthy" else dead)[name] = mark_of(arguments.folder / name, label)
    print_marks({"public logs": dead}, {"public logs": sound})


if __name__ == "__main__":
    main()
