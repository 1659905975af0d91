"""`python -m benchmarks.sweep`: `gradtool compare` on 200 logs of 10,000 rows, beside `csv.DictReader` on them."""

import math
import random
import sys

from benchmarks.timing import GRADTOOL, SCRATCH, compare

RUNS, ROWS = 200, 10_000
DICT_READER = """
import csv, glob, sys
for path in glob.glob(sys.argv[1] + "/*/metrics.csv"):
    list(csv.DictReader(open(path)))
"""


def rows_of(seed, peak):
    """The runs with the highest rates diverge, and half of those end in NaN."""
    generator = random.Random(seed)
    onset = generator.randrange(ROWS // 5, ROWS * 4 // 5) if peak > 2e-3 else math.inf
    yield "step,loss,grad_norm,lr\n"
    for step in range(1, ROWS + 1):
        rise = min(max(step - onset, 0) / 20, 8) if step < onset + 300 or seed % 2 else math.nan
        loss = 2 + 8 / math.sqrt(1 + step * peak * 1e3) + generator.gauss(0, 0.05) + rise
        norm = generator.lognormvariate(0, 0.1) * (1 + 5 * rise)
        yield f"{step},{loss},{norm},{peak * (1 + math.cos(math.pi * step / ROWS)) / 2}\n"


def main():
    folder = SCRATCH / "sweep"
    for at in range(RUNS):
        run, peak = folder / f"run{at}", [1e-4, 3e-4, 1e-3, 3e-3][at % 4]
        if not (run / "hparams.yaml").exists():
            run.mkdir(parents=True, exist_ok=True)
            (run / "metrics.csv").write_text("".join(rows_of(at // 4, peak)))
            (run / "hparams.yaml").write_text(f"lr: {peak}\nseed: {at // 4}\nlayers: 12\n")
    commands = {
        "csv.DictReader": [sys.executable, "-c", DICT_READER, folder],
        "gradtool compare": [*GRADTOOL, "compare", folder],
    }
    compare(f"{RUNS} runs of {ROWS:,} rows", commands, 5)


if __name__ == "__main__":
    main()
