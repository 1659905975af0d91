import json
import os
import signal
import subprocess
import time

import numpy as np
import pytest

from gradtool.execution import scan
from tests.support import GRADTOOL, NAN, SAMPLES, files_in, write, write_indexed

RUN = SAMPLES / "diverged_run"


def series(document):
    return [(row["step"], row["total"]["norms"]["2"]) for row in document["steps"]]


@pytest.fixture
def run(tmp_path):
    folder = tmp_path / "run"
    write(folder / "step_2.safetensors", {"a": [3], "b": [4], "n": np.arange(2)})
    write_indexed(folder / "step_10", [{"a": [3]}, {"b": [0.5]}])
    write(folder / "step_11.safetensors", {"a": [NAN], "b": [4]})
    time.sleep(0.05)  # a file is cached only once a further write would change its time
    return folder


@pytest.fixture
def scanned(monkeypatch):
    paths, measure = [], scan.measure_tensors

    def counted(runner, **arguments):
        paths.append(arguments["tensors"][0].slices[0].file.path)
        return measure(runner, **arguments)

    monkeypatch.setattr(scan, "measure_tensors", counted)
    return paths


def test_a_row_for_each_step(cli, backend, run):
    document = cli.json("timeline", run, *backend)
    assert series(document) == [(2, 5), (10, 9.25**0.5), (11, "NaN")]
    assert [row["moved_most"]["tensor"] for row in document["steps"]] == [None, "b", "a"]
    text = cli("timeline", run).out
    assert all(words in text for words in ("log scale", "!", "b (x0.125)", "a (1 nonfinite)"))
    assert len(cli("timeline", run, "--format", "csv").out.splitlines()) == 4


def test_the_cache_saves_the_scan_and_nothing_else_changes(cli, run, scanned, private_cache):
    before = files_in(run)
    first = cli("timeline", run, "--format", "json")
    assert cli("timeline", run, "--format", "json") == first
    assert (len(scanned), files_in(run)) == (3, before)
    assert series(cli.json("timeline", run, "--include", "b"))[0] == (2, 4)
    assert series(cli.json("timeline", run, "--loss-scale", 2))[0] == (2, 2.5)
    scanned.clear()
    assert cli("timeline", run, "--format", "json", "--no-cache") == first
    for path in private_cache.rglob("*.bin"):
        path.write_bytes(path.read_bytes()[:-9] + b"123456789")
    assert cli("timeline", run, "--format", "json") == first
    assert len(scanned) == 6


@pytest.mark.parametrize("name", ["step_2.safetensors", "step_10/model-00002-of-00002.safetensors"])
def test_a_change_that_keeps_size_and_mtime_is_seen(cli, run, name):
    before, status = series(cli.json("timeline", run)), (run / name).stat()
    with (run / name).open("r+b") as file:
        file.seek(-4 if "model" in name else -20, os.SEEK_END)
        file.write(np.float32(0).tobytes())
    os.utime(run / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert series(cli.json("timeline", run)) == series(cli.json("timeline", run, "--no-cache")) != before


def test_a_cache_that_cannot_be_written_is_no_error(cli, run, monkeypatch):
    monkeypatch.setenv("GRADTOOL_CACHE", str(run / "step_2.safetensors"))
    outcome = cli("timeline", run)
    assert outcome.code == 0
    assert "not cached" in outcome.err


def test_a_damaged_step_is_reported_and_the_rest_are_done(cli, run):
    os.truncate(run / "step_11.safetensors", 20)
    document = cli.json("timeline", run, code=2)
    assert (len(document["steps"]), len(document["errors"])) == (2, 1)
    assert cli.json("diagnose", run, code=2)["partial"]


@pytest.mark.parametrize(
    ("names", "places"),
    [
        (["grads_100", "grads_20"], [(20, None), (100, None)]),
        (["a", "b"], [(0, None), (1, None)]),
        (["step_3_rank1", "step_3_rank0"], [(3, 0), (3, 1)]),
        (["rank0/step_7", "rank1/step_7"], [(7, 0), (7, 1)]),
        (["rank0", "rank1"], [(0, 0), (0, 1)]),
        (["checkpoint-500/g_fp16", "checkpoint-1000/g_fp16"], [(500, None), (1000, None)]),
        (["step_1", "step_2", "final"], [(1, None), (2, None)]),
    ],
)
def test_steps_and_ranks_come_from_names(cli, tmp_path, names, places):
    for name in names:
        write(tmp_path / f"{name}.safetensors", {"w": [1]})
    assert [(row["step"], row["rank"]) for row in cli.json("timeline", tmp_path)["steps"]] == places


def test_two_dumps_of_one_step_are_not_passed_over(cli, run):
    write(run / "step_2_copy.safetensors", {"a": [1]})
    assert "is step 2, as is" in cli.error("timeline", run)


def test_the_log_gives_loss_and_loss_scale(cli, run, tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("Step;Loss;loss_scale\n2;0.5;4\n")
    first = cli.json("timeline", run, "--log", log)["steps"][0]
    assert (first["loss"], first["total"]["norms"]["2"]) == (0.5, 1.25)
    assert "is an input" in cli.error("diagnose", run, "--log", log, "--html", log)


def test_a_log_s_scale_is_not_taken_out_of_unscaled_dumps_but_the_flag_s_is(cli, run, tmp_path):
    (tmp_path / "log.csv").write_text("step,loss_scale\n2,65536\n")
    outcome = cli("timeline", run, "--log", tmp_path / "log.csv", "--format", "json")
    assert series(outcome.json)[0] == (2, 5)
    assert "not divided out" in outcome.err
    assert (
        "not divided out"
        not in cli("diagnose", run, "--log", tmp_path / "log.csv", "--loss-scale", 65536).out
    )


def test_follow(run):
    with subprocess.Popen(
        [*GRADTOOL, "timeline", run, "--follow", "--format", "jsonl"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            assert [json.loads(process.stdout.readline())["step"] for _ in range(3)] == [2, 10, 11]
            raw = write(run.parent / "next", {"a": [7]}).read_bytes()
            (run / "step_12.safetensors").write_bytes(raw[:-2])
            time.sleep(1.5)
            (run / "step_12.safetensors").write_bytes(raw)
            assert json.loads(process.stdout.readline())["norms"]["2"] == 7
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert b"error" not in process.stderr.read()


def test_diagnose_the_samples(cli, backend):
    verdict = cli.json("diagnose", RUN, "--log", RUN / "log.csv", *backend, code=1)["verdict"]
    jump = np.flatnonzero(np.diff(np.genfromtxt(RUN / "log.csv", delimiter=",", names=True)["lr"]))[0] + 1
    assert verdict["kind"] == "diverged"
    assert jump <= verdict["step"] <= jump + 2
    assert set(verdict) >= {"kind", "step", "tensor", "rank", "rows", "evidence"}
    assert (
        cli.json("diagnose", SAMPLES / "nan_backward.safetensors", code=1)["verdict"]["kind"]
        == "nan_backward"
    )
    assert cli.json("diagnose", SAMPLES / "healthy_f32.safetensors")["verdict"]["kind"] == "inconclusive"


def test_rows_are_read_back_from_the_dumps(cli, backend, tmp_path):
    rng = np.random.default_rng(0)
    for step in range(30):
        embedding = rng.normal(size=(50, 8))
        embedding[17] *= 200 if step == 25 else 1
        write(
            tmp_path / f"step_{step}.safetensors",
            {"embed.weight": embedding, "head.weight": rng.normal(size=(9, 8))},
        )
    findings = cli.json("diagnose", tmp_path, *backend)["findings"]
    assert [(finding["step"], finding["rows"]) for finding in findings if finding["kind"] == "row_spike"] == [
        (25, [17])
    ]


def test_order_and_thresholds(cli, tmp_path):
    dump = write(tmp_path / "d", {"p.weight": [NAN, NAN], "q.weight": [NAN, NAN], "r.weight": [1, 2]})
    for order in ("pqr", "qpr"):
        (tmp_path / "order").write_text("\r\n".join(order), "utf-8-sig")
        assert (
            cli.json("diagnose", dump, "--order", tmp_path / "order", code=1)["verdict"]["tensor"]
            == f"{order[1]}.weight"
        )
    assert "no threshold 'nothing'" in cli.error("diagnose", dump, "--set", "nothing=1")


@pytest.mark.parametrize("command", ["timeline", "diagnose"])
def test_html(cli, tmp_path, command):
    cli(command, RUN, "--html", tmp_path / "page.html")
    assert "The run diverged" in (tmp_path / "page.html").read_text()
