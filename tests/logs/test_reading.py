import gzip
import io
import itertools
import json
import math
import os
import random
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from benchmarks.logs import FORMS, sound_run
from gradtool.errors import DumpError
from gradtool.logs.reading import read_log


class Entry(NamedTuple):
    loss: float | None = None
    lr: float | None = None
    loss_scale: float | None = None


TABLE = "step,loss,lr,loss_scale\n1,2.5,0.001,65536\n2,0.125,2e-05,1024\n"
JSONL = (
    '{"step": 1, "loss": 2.5, "lr": 0.001, "loss_scale": 65536}\n'
    '{"step": 2, "loss": 0.125, "lr": 2e-05, "loss_scale": 1024}\n'
)
ENTRIES = {1: Entry(2.5, 0.001, 65536), 2: Entry(0.125, 2e-05, 1024)}


@pytest.fixture
def notices():
    return []


@pytest.fixture
def read(tmp_path, notices):
    def read(content):
        path = tmp_path / "log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        found = {}
        log = read_log([str(path)], {})
        notices.extend(log.notices)
        for attempt in log.attempts:
            for quantity in attempt.keys() & Entry._fields:
                for step, value in zip(attempt[quantity].steps, attempt[quantity].values, strict=True):
                    found.setdefault(int(step), {})[quantity] = float(value)
        return {step: Entry(**found[step]) for step in sorted(found)}

    return read


def losses(entries):
    return {step: entry.loss for step, entry in entries.items()}


SAME_LOG = {
    "csv": TABLE,
    "semicolons": TABLE.replace(",", ";"),
    "decimal commas": TABLE.replace(",", ";").replace(".", ","),
    "quoted decimal commas": TABLE.replace("2.5", '"2,5"').replace("0.125", '"0,125"'),
    "tabs": TABLE.replace(",", "\t"),
    "padded": TABLE.replace(",", " , "),
    "numpy savetxt": "# " + TABLE.replace(",", "   "),
    "markdown": "|step|loss|lr|loss_scale|\n|--|--|--|--|\n|1|2.5|1e-3|65536|\n|2|.125|2E-5|1024|\n",
    "letter case": TABLE.replace(
        "step,loss,lr,loss_scale", "Global Step,Training Loss,LearningRate,LOSS-SCALE"
    ),
    "bom": TABLE.encode("utf-8-sig"),
    "utf-16": TABLE.encode("utf-16"),
    "utf-16 without a bom": TABLE.encode("utf-16-be"),
    "code page": ("Résumé\n" + TABLE).encode("cp1252"),
    "crlf": TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "empty rows": "\n" + TABLE.replace("\n", "\n\n,,,\n"),
    "title like a header": "Loss per step\nsep=,\n" + TABLE,
    "title with cells": "Report,,,\nsep=,\nfirst,second,third,fourth\n" + TABLE,
    "a colon in a name": TABLE.replace("\n", ",0.5\n").replace("scale,0.5", "scale,mAP_0.5:0.95"),
    "comment like a header": TABLE.replace("\n2,", '\n# "loss per step\n# loss per step\n2,'),
    "settings above a table": '{"lr": 0.5, "step": 0}\n' + TABLE,
    "header again, reordered": "step,loss,lr,loss_scale\n1,2.5,.001,65536\nlr,step,loss_scale,loss\n"
    "2e-5,2,1024,.125\n",
    "thousands": TABLE.replace("65536", '"65,536"').replace("1024", "1 024"),
    "printed objects": TABLE.replace("2.5", "\"tensor(2.5, device='cuda:0')\"").replace("0.001", "[0.001]"),
    "note over two lines": 'step,note,loss,lr,loss_scale\n1,"a\n9,b",2.5,.001,65536\n2,\0,.125,2e-5,1024\n',
    "gzip": gzip.compress(TABLE.encode(), mtime=0),
    "jsonl": JSONL,
    "jsonl without line ends": JSONL.replace("\n", ""),
    "indented objects": "".join(json.dumps(json.loads(line), indent=1) + "\n" for line in JSONL.splitlines()),
    "a list for each name": '{"step": [1, 2], "loss": [2.5, 0.125], "lr": [1e-3, 2e-5], "loss_scale": [65536, 1024]}',
    "jsonl in utf-16": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "jsonl with a title and settings": '[INFO] loss per step\n{"lr": 0.5}\n# start\n' + JSONL,
    "nested keys": JSONL.replace('"loss": 2.5', '"train": {"loss": 2.5}, "eval": {"loss": 9}').replace(
        '"loss": 0.125', '"train/loss": "0.125"'
    ),
    "evaluation rows": JSONL + '{"step": 2, "loss": 9, "split": "val"}\n',
    "json list": json.dumps([json.loads(line) for line in JSONL.splitlines()], indent=1),
}


@pytest.mark.parametrize("form", SAME_LOG)
def test_every_form_of_a_log_reads_the_same(read, notices, form):
    assert read(SAME_LOG[form]) == ENTRIES
    assert notices == []


def test_zeros_after_a_crash_are_skipped_with_a_notice(read, notices):
    assert read(TABLE + "\0" * 100) == ENTRIES
    assert ["NUL bytes" in notice for notice in notices] == [True]


def test_trainer_state_gives_neither_eval_loss_nor_the_closing_mean(read, notices):
    history = [
        {"step": 10, "loss": 3.0, "learning_rate": 1e-4, "grad_norm": math.nan},
        {"step": 10, "eval_loss": 7.0},
        {"step": 15, "train_loss": 8.0, "train_runtime": 12.0},
    ]
    state = json.dumps({"global_step": 15, "log_history": history}, indent=2)
    assert read(state) == {10: Entry(3.0, 1e-4)}
    assert notices == []


def test_lightning_rows_of_one_step_are_joined(read, notices):
    entries = read(
        "epoch,lr-AdamW,lr-AdamW-momentum,step,train_loss_epoch,train_loss_step,val_loss\n"
        ",0.01,0.9,49,,,\n0,,,49,,1.5,\n0,,,49,,,7.0\n0,,,49,8.0,,\n0,,,60,,,7.0\n"
    )
    assert entries == {49: Entry(1.5, 0.01)}
    assert notices == []


def test_wandb_export_goes_by_the_trainers_step(read, notices):
    entries = read(
        '"Step","train/global_step","test-7 - train/loss","test-7 - train/loss__MIN","test-7 - eval/loss"\n'
        '"0","50","1.5","1.0","7"\n'
    )
    assert entries == {50: Entry(1.5)}
    assert "'train/global_step', not 'Step'" in notices[0]


def test_first_parameter_group_gives_the_rate_with_a_notice(read, notices):
    assert read("step,lr-SGD/pg1,lr-SGD/pg2\n1,0.1,0.2\n") == {1: Entry(lr=0.1)}
    assert "not 'lr-SGD/pg2'" in notices[0]


def test_the_only_loss_under_another_name_is_used_with_a_notice(read, notices):
    assert read("step,lr,mse_loss,val_loss\n1,0.1,2,3\n") == {1: Entry(2, 0.1)}
    assert "'mse_loss' is used as the loss" in notices[0]


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        *[(text, "nan") for text in ("nan", "NaN", "-nan(ind)", "1.#QNAN", ".nan", "tensor(nan)")],
        *[(text, "inf") for text in ("inf", "+Infinity", "∞", "1.#INF", "1e999")],
        *[(text, "None") for text in ("", "N/A", "null", "None")],
        ("-Inf", "-inf"),
        ("\N{MINUS SIGN}\N{FULLWIDTH DIGIT ONE}.5", "-1.5"),
    ],
)
def test_spellings_of_a_loss(read, spelling, expected):
    assert str(read(f"step,loss,lr\n1,{spelling},0.1\n")[1].loss) == expected


def test_json_takes_nonfinite_numbers_as_python_prints_them(read):
    entries = read('{"step": 1, "loss": nan}\n{"step": 2, "loss": -inf}\n{"step": 3, "loss": Infinity}\n')
    assert str(losses(entries)) == "{1: nan, 2: -inf, 3: inf}"


def test_other_cells_settle_what_a_mark_means(read):
    assert losses(read("step;loss\n1.000;2,345\n2.000;0,5\n")) == {1000: 2.345, 2000: 0.5}
    assert losses(read("step;loss\n1,000;2.345\n2,000;0.5\n")) == {1000: 2.345, 2000: 0.5}


def test_later_values_win_after_a_resume(read, notices):
    entries = read("step,loss\n2,2\n3,nan\nResuming from step 1\nstep,loss\n1,10\n2,20\n3,30\n")
    assert list(losses(entries).items()) == [(1, 10), (2, 20), (3, 30)]
    assert "cells: line 4" in notices[0]


@pytest.mark.parametrize("log", [TABLE, JSONL])
def test_a_kill_at_any_byte_of_the_last_line_is_never_misread_in_silence(read, notices, log):
    for end in range(log.rindex("\n", 0, -1) + 2, len(log)):
        notices.clear()
        entries = read(log[:end])
        assert entries[1] == ENTRIES[1]
        assert entries == ENTRIES or notices


def test_cut_exponent_is_left_out(read, notices):
    assert read("step,lr\n1,1e-05\n2,1e-") == {1: Entry(lr=1e-5)}
    assert "line 3: '1e-' under 'lr' is not a number" in notices[1]


@pytest.mark.parametrize("cell", ["#DIV/0!", "skipped", "1.2.3"])
def test_a_cell_that_is_no_number_is_missing(read, notices, cell):
    assert losses(read(f"step,loss\n1,2\n2,{cell}\n3,1\n")) == {1: 2, 3: 1}
    assert f"line 3: '{cell}' under 'loss' is not a number" in notices[0]


@pytest.mark.parametrize(
    ("rate", "expected"), [("0.000", None), ("0.000000", None), ("0.0", 0), ("0", 0), ("0.00e+00", 0)]
)
def test_a_rate_that_is_rounded_to_0_is_missing(read, rate, expected):
    rows = 300  # enough for lines to be matched by their template
    for text in (
        "step,loss,lr\n" + "".join(f"{step},2,{rate}\n" for step in range(rows)),
        "".join(f"step {step} loss 2 lr {rate}\n" for step in range(rows)),
    ):
        assert read(text) == dict.fromkeys(range(rows), Entry(2, expected))


def test_code_and_word_lists_hold_no_table(read):
    code = 'clip_norm = get("CLIP", 0.0, float)\n' + 'size = get("SIZE", 64, int)\n' * 60
    assert losses(read(code + "step 1 loss 2\nstep 2 loss 1\n")) == {1: 2, 2: 1}
    with pytest.raises(DumpError, match="found no training loss"):
        read("1\tcd\n2\tce\n3\tcf\n4\tcg\n5\tch\n")


def test_a_collapsed_loss_scale_is_kept_and_a_nan_rate_is_not(read):
    assert read("step,loss,lr,loss_scale\n1,2,nan,0\n") == {1: Entry(2, None, 0)}


def test_a_row_with_no_step_is_left_out_with_a_notice(read, notices):
    assert read("step,loss\n1,2\n,3\n") == {1: Entry(2)}
    assert "1 value of the loss with no step (the first on line 3)" in notices[0]


def test_a_line_that_a_kill_cut_before_a_resume_is_left_out_with_a_notice(read, notices):
    assert read(JSONL + '{"step": 3, "lo' + JSONL) == ENTRIES
    assert "cut short or malformed: line 3" in notices[0]


def test_a_cut_trainer_state_gives_its_whole_entries(read, notices):
    history = [{"loss": 3.0, "step": 1}, {"loss": 2.5, "step": 2}, {"loss": 2.25, "step": 30}]
    state = json.dumps({"log_history": history}, indent=2)
    assert losses(read(state[: state.index("30") + 1])) == {1: 3.0, 2: 2.5}
    assert "cut short; its 2 complete rows" in notices[0]


def test_a_cut_gzip_file_gives_what_came_before(read, notices):
    packed = gzip.compress(("step,loss\n" + "".join(f"{step},{step / 8}\n" for step in range(2000))).encode())
    found = losses(read(packed[: len(packed) // 2]))
    assert [found[step] for step in range(500)] == [step / 8 for step in range(500)]
    assert "gzip data is cut short" in notices[0]


@pytest.mark.parametrize("form", FORMS)
def test_logs_of_several_blocks_are_read_to_the_bit(tmp_path, form):
    rows = 25_000 if form in ("json_lines", "trainer_state", "printed") else 70_000
    (tmp_path / "log").write_text("".join(FORMS[form](rows)), newline="")
    (attempt,) = read_log([str(tmp_path / "log")], {}).attempts
    steps, expected, *_ = zip(*sound_run(rows // 2 if form == "lightning" else rows), strict=True)
    digits = 4 if form in ("short_table", "printed") else 20
    assert attempt["loss"].steps.tolist() == list(steps)
    assert attempt["loss"].values.tolist() == [round(loss, digits) for loss in expected]


def test_rows_that_all_look_different_read_alike(read):
    generator = random.Random(0)
    expected = {step: generator.gauss(0, 1) * 10 ** generator.randint(-9, 20) for step in range(600)}
    rows = [
        {"id": f"{generator.getrandbits(64):016x}", "step": step, "loss": loss}
        for step, loss in expected.items()
    ]
    for form in (json.dumps, lambda row: "{id} step {step} loss {loss}".format(**row)):
        assert losses(read("".join(form(row) + "\n" for row in rows))) == expected


def test_a_pipe_and_standard_input_are_read(monkeypatch):
    reading, writing = os.pipe()
    os.write(writing, TABLE.encode())
    os.close(writing)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(JSONL.encode()))))
    for path in (f"/dev/fd/{reading}", "-"):
        assert read_log([path], {}).attempts[0]["loss"].values.tolist() == [2.5, 0.125]
    os.close(reading)


@pytest.mark.parametrize("row", [b'{"text": "a cat, a loss: 3"}\n', b"some words\n", b"a,1\n"])
def test_an_endless_file_that_is_no_log_is_given_up(monkeypatch, row):
    class Endless(io.RawIOBase):
        content = itertools.chain([b"a,b\n"] * (row == b"a,1\n"), itertools.repeat(row * 100))

        def readable(self):
            return True

        def readinto(self, buffer):
            piece = next(self.content)
            buffer[: len(piece)] = piece
            return len(piece)

    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BufferedReader(Endless())))
    with pytest.raises(DumpError, match="found no training loss"):
        read_log(["-"], {})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        (b"\x10\0\0\0\0\0\0\0{}", "binary file"),
        ("step,loss\n", "the file begins with 'step,loss'"),
        ("step,loss\n1,\n", "'loss' (empty)"),
        ("step,eval_loss\n1,2\n", "the file has 'step', 'eval_loss'"),
        ("1,2\n3,4\n", "the file begins with '1,2'"),
        ("learning_rate=5e-05\nLoss: 0.4\n", "found no training loss"),
        ('  File "a.py", line 3, in f\n  File "b.py", line 4, in g\n', "found no training loss"),
        ("step,loss\n1.5,2\n", "line 2: 1.5 under 'step' is not a whole number"),
        ("step;loss\n1;2,345\n", "'2,345' could be 2.345 or 2345"),
        ("step;loss_scale\n1;65.536\n", "'65.536' could be 65.536 or 65536"),
        ("step,loss\n1,2,5\n", "line 2 does not have the header's 2 cells"),
        ('step,loss\n1,"2\n2,3\n', "line 2: unbalanced quotes"),
        ('step,note,loss\n1,a,2\n2,"b,3\n3,c,4\n', "line 3: unbalanced quotes"),
        ("step,loss,loss\n1,2,3\n", "'loss' and 'loss (2)' could each be the loss"),
        ("Step,a - loss,b - loss\n1,2,\n2,,3\n", "'a - loss' and 'b - loss' could each be the loss"),
        ('{"a": [{"loss": 1}], "b": [{"loss": 2}]}', "'a - loss' and 'b - loss' could each be the loss"),
        ('{"step": 1, "loss": true}\n', "'loss' (empty)"),
        pytest.param('{"a":' * 40_000 + "1" + "}" * 40_000, "nested too deeply", id="deep"),
        pytest.param(JSONL + '{"a":' * 40_000, "nested too deeply", id="a deep row"),
    ],
)
def test_bad_logs_are_refused_with_the_cause(read, content, words):
    with pytest.raises(DumpError) as caught:
        read(content)
    assert words in caught.value.cause


def test_unreadable_paths_are_refused(tmp_path, notices):
    for path in (tmp_path, tmp_path / "missing.csv"):
        with pytest.raises(DumpError, match="cannot read the log"):
            read_log([str(path)], {})


def test_damage_is_read_or_refused_but_never_crashes(read):
    generator = random.Random(0)
    logs = [log.encode() if isinstance(log, str) else log for log in SAME_LOG.values()]
    outcomes = set()
    for _ in range(500):
        log = bytearray(generator.choice(logs))
        for _ in range(generator.randint(1, 4)):
            at = generator.randrange(len(log) + 1)
            log[at : at + generator.choice((0, 1, 5, 99))] = [generator.choice(b'\0\xff\n\t ",;.-#{}[]:e1')]
        try:
            outcomes.add(type(read(bytes(log))))
        except DumpError:
            outcomes.add(DumpError)
    assert outcomes == {dict, DumpError}
