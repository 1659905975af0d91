"""`gradtool diagnose` on logs of a million rows, beside `list(csv.DictReader(file))` on the same file.

python -m benchmarks.logs [FORM...] [--rows N]
"""

import argparse
import math
import random
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import GRADTOOL, SCRATCH, compare

Row = tuple[int, float, float, float]

DICT_READER = "import csv, sys; list(csv.DictReader(open(sys.argv[1])))"
JSON_LINES = "import json, sys; list(map(json.loads, open(sys.argv[1])))"
JSON_DOCUMENT = "import json, sys; json.load(open(sys.argv[1]))"
READER_ALONE = "import sys; from gradtool.logs.reading import read_log; read_log(sys.argv[1:], {})"


def sound_run(rows: int) -> Iterator[Row]:
    """Step, loss, norm and rate, with all the digits that a float32 prints as."""
    generator = random.Random(0)
    for step in range(1, rows + 1):
        loss, norm = 2 + 8 / math.sqrt(step) + generator.gauss(0, 0.05), generator.lognormvariate(0, 0.1)
        loss, norm = struct.unpack("2f", struct.pack("2f", loss, norm))
        yield step, loss, norm, 1.5e-4 * (1.1 + math.cos(math.pi * step / rows))


def table(rows: int) -> Iterator[str]:
    yield "step,loss,grad_norm,lr\n"
    for step, loss, norm, rate in sound_run(rows):
        yield f"{step},{loss},{norm},{rate}\n"


def short_table(rows: int) -> Iterator[str]:
    yield "step,loss,lr\n"
    for step, loss, _, rate in sound_run(rows):
        yield f"{step},{loss:.4f},{rate:.3g}\n"


def lightning(rows: int) -> Iterator[str]:
    yield "epoch,grad_norm,lr-AdamW,step,train_loss_epoch,train_loss_step,val_loss\r\n"
    for step, loss, norm, rate in sound_run(rows // 2):
        yield f",,{rate},{step},,,\r\n{step // 1000},{norm},,{step},,{loss},\r\n"
        if step % 1000 == 999:
            yield f"{step // 1000},,,{step},{loss},,{loss + 0.1}\r\n"


def json_lines(rows: int) -> Iterator[str]:
    for step, loss, norm, rate in sound_run(rows):
        yield f'{{"step": {step}, "loss": {loss}, "grad_norm": {norm}, "lr": {rate}}}\n'


def trainer_state(rows: int) -> Iterator[str]:
    yield f'{{\n  "global_step": {rows},\n  "log_history": [\n'
    for step, loss, norm, rate in sound_run(rows):
        entry = {"epoch": step / rows, "grad_norm": norm, "learning_rate": rate, "loss": loss, "step": step}
        pairs = ",\n".join(f'      "{key}": {value}' for key, value in entry.items())
        yield f"    {{\n{pairs}\n    }}{',' * (step < rows)}\n"
    yield "  ]\n}\n"


def printed(rows: int) -> Iterator[str]:
    for step, loss, norm, rate in sound_run(rows):
        yield f"[rank0]: step {step} | loss {loss:.4f} | grad norm {norm:.3f} | lr {rate:.3e} | 312.5 ms\n"


FORMS = {form.__name__: form for form in (table, short_table, lightning, json_lines, trainer_state, printed)}
JSON_PEERS = {"json_lines": JSON_LINES, "trainer_state": JSON_DOCUMENT}


def log_file(form: str, rows: int) -> Path:
    """Made on first use, and kept in the scratch folder."""
    path = SCRATCH / f"{form}-{rows}.log"
    if not path.exists():
        SCRATCH.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        with partial.open("w", newline="") as file:
            file.writelines(FORMS[form](rows))
        partial.rename(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", metavar="FORM", help=", ".join(FORMS))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for form in options.forms or FORMS:
        path = log_file(form, options.rows)
        commands = {"csv.DictReader": [sys.executable, "-c", DICT_READER, path]}
        if form in JSON_PEERS:
            commands["json"] = [sys.executable, "-c", JSON_PEERS[form], path]
        commands["gradtool diagnose"] = [*GRADTOOL, "diagnose", path]
        commands["its reader alone"] = [sys.executable, "-c", READER_ALONE, path]
        compare(
            f"{form}: {options.rows:,} rows, {path.stat().st_size / 1e6:.0f} MB", commands, options.repeats
        )


if __name__ == "__main__":
    main()
