"""Runs each script bare, under `gradtool run` and under detect_anomaly, and scores both against labels.json.

    python -m benchmarks.causes.score [NAME...]

A line is right if it lies in the statement of a labelled line. Where the label is a bad input or weight, its name
will do. detect_anomaly is credited with its innermost line in the script and its innermost outside torch.
"""

import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

HERE = Path(__file__).parent
LABELS = json.loads((HERE / "labels.json").read_text())
ANOMALY = (
    "import os, runpy, sys, torch; torch.autograd.set_detect_anomaly(True); "
    "sys.argv.pop(0); sys.path[0] = os.path.dirname(sys.argv[0]); runpy.run_path(sys.argv[0], run_name='__main__')"
)
GRADTOOL = [sys.executable, "-m", "gradtool"]


def run(*command):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900, check=False)


def ending(done):
    return re.findall(r"weights (\w+)", done.stdout), done.returncode


def is_labelled(label, file, line):
    source = Path(file).read_text()
    statements = [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.stmt) and not hasattr(node, "body") and node.lineno <= line <= node.end_lineno
    ]
    first, last = (statements[0].lineno, statements[0].end_lineno) if statements else (line, line)
    codes = {code.strip() for code in source.splitlines()[first - 1 : last]}
    return any(known["file"] == Path(file).name and known["code"] in codes for known in label["lines"])


def names_its_line(label, origin):
    places = [
        place for place in (origin, origin.get("library"), origin.get("backward")) if place and place["file"]
    ]
    is_named = bool(label["name"]) and label["name"] in re.findall(r"[\w.]+", origin.get("name") or "")
    return is_named or any(is_labelled(label, place["file"], place["line"]) for place in places)


def by_gradtool(script, label):
    with tempfile.TemporaryDirectory() as folder:
        done = run(*GRADTOOL, "run", "-o", folder, "--", sys.executable, script)
        journals = sorted(Path(folder).rglob("gradtool-journal.jsonl"))
        reports = [
            json.loads(run(*GRADTOOL, "diagnose", path, "--format", "json").stdout) for path in journals
        ]
    findings = [one for report in reports for one in (report["verdict"], *report["findings"])]
    marks = {"same weights and exit code": ending(done) == ending(run(sys.executable, script))}
    if label is None:
        is_blamed = "gradtool: step" in done.stderr or any(one["origin"] for one in findings)
        kinds = {report["verdict"]["kind"] for report in reports}
        is_alive = bool(kinds) and kinds <= {"healthy", "inconclusive"}
        return marks | {"no blame": not is_blamed, "no verdict of death": is_alive}
    origin = next((one["origin"] for one in findings if one["origin"]), None) or {}
    step = re.search(r"gradtool: step (\d+)", done.stderr)
    return marks | {
        "line": names_its_line(label, origin),
        "phase": origin.get("phase") == label["phase"],
        "step": bool(step) and int(step[1]) == label["step"],
    }


def by_detect_anomaly(script, label):
    printed = run(sys.executable, "-c", ANOMALY, script).stderr
    if label is None:
        return {"no blame": "returned nan values" not in printed}
    forward = re.search(
        r"Traceback of forward call that caused the error:(.*?)\(Triggered", printed, re.DOTALL
    )
    frames = re.findall(r'File "(/[^"]+)", line (\d+)', forward[1]) if forward else []
    own = [frame for frame in frames if frame[0] == str(script)]
    outside = [frame for frame in frames if "/torch/" not in frame[0]]
    return {"line": any(is_labelled(label, file, int(line)) for file, line in own[-1:] + outside[-1:])}


def main(names):
    right, tried = Counter(), Counter()
    for script in [*sorted(HERE.glob("faulty/*.py")), *sorted(HERE.glob("sound/*.py"))]:
        if names and script.stem not in names:
            continue
        label = LABELS[script.name] if script.parent.name == "faulty" else None
        marks = {
            f"{tool}: {what}": mark
            for tool, judge in (("gradtool", by_gradtool), ("detect_anomaly", by_detect_anomaly))
            for what, mark in judge(script.resolve(), label).items()
        }
        tried.update(marks.keys())
        right.update(what for what, mark in marks.items() if mark)
        print(
            f"{script.stem:28} missed: {', '.join(what for what, mark in marks.items() if not mark)}",
            flush=True,
        )
    for what in sorted(tried):
        print(f"{what:40} {right[what]:3} of {tried[what]}")


if __name__ == "__main__":
    main(sys.argv[1:])
