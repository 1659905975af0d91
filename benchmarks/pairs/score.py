"""Records both sides of each pair in a folder's pairs.json, and scores `gradtool compare` on them.

    python -m benchmarks.pairs.score FOLDER [NAME...]

A planted difference is right if both its step and its kind are. Recordings are kept in the scratch folder; delete
`pairs` there after a change to the recorder.
"""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gradtool
from benchmarks.timing import GRADTOOL, SCRATCH

PROGRAMS = {"python": [sys.executable], "torchrun": [sys.executable, "-m", "torch.distributed.run"]}


def recorded(folder, commands):
    home = SCRATCH / "pairs" / folder.name / hashlib.sha256(repr(commands).encode()).hexdigest()[:10]
    if not (home / "done").exists():
        shutil.rmtree(home, ignore_errors=True)
        (home / "work").mkdir(parents=True)
        for command in commands:
            program, *words = shlex.split(command)
            words = [folder / word if word.endswith(".py") else word for word in words]
            done = subprocess.run(
                [*GRADTOOL, "run", "-o", home / "run", "--", *PROGRAMS[program], *words],
                capture_output=True,
                text=True,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                cwd=home / "work",
            )
            assert done.returncode == 0, f"{command}\n{done.stderr[-3000:]}"
            (home / "stderr").write_text(f"{command}\n{done.stderr}")
        shutil.rmtree(home / "work")
        (home / "done").touch()
    return home / "run"


def main(folder, *names):
    folder = Path(folder).resolve()
    pairs = [
        pair for pair in json.loads((folder / "pairs.json").read_text()) if pair["name"] in names or not names
    ]
    sides = list(dict.fromkeys(tuple(pair[side]) for pair in pairs for side in "ab"))
    with ThreadPoolExecutor(2) as pool:
        runs = dict(zip(sides, pool.map(lambda side: recorded(folder, side), sides), strict=True))
    right, tried = Counter(), Counter()
    warnings.simplefilter("ignore")
    for pair in pairs:
        parting = gradtool.compare(*(runs[tuple(pair[side])] for side in "ab")).parting
        if pair["step"] is None:
            marks = {"rounding: no parting": parting is None}
        else:
            is_at_step = parting is not None and parting.step == pair["step"]
            marks = {
                "planted: found": parting is not None,
                "planted: right step": is_at_step,
                "planted: right step and kind": is_at_step and parting.what in pair["what"],
            }
        tried.update(marks.keys())
        right.update(what for what, mark in marks.items() if mark)
        print(f"{pair['name']:36} {parting.message if parting else 'agree'}")
        if not all(marks.values()):
            print(f"    MISSED: {pair['step']} {' or '.join(pair['what'])}")
    for what in sorted(tried):
        print(f"{what:32} {right[what]:3} of {tried[what]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
