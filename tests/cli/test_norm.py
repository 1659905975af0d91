import csv
import io
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from gradtool.engines.native import NativeEngine
from gradtool.summary import SPAN
from tests.support import INF, NAN, SAMPLES, array, close, entry, exact_norm, from_bytes, l2, raw_file, write


@pytest.mark.parametrize(
    ("dtype", "tensors", "p", "right"),
    [
        ("F16", [[60000, 60000]], 2, 84852.8137),
        ("F32", [[3e19, 4e19]], 2, 5e19),
        ("F32", [[3e-24, 4e-24]], 2, 5e-24),
        ("F64", [[3e200, 4e200]], 2, 5e200),
        ("F32", [[3, 4]], 64, 4.00000000063),
        ("F32", [[3, 4]], -100, 3),
        ("F32", [[1e-6, 1e-6]], 8, 1.0905077e-6),
        ("F64", [[1e-4, 2e-4]], 100, 2e-4),
        ("BF16", [[1], [1] * 6], 2, 2.6457513),
        ("BF16", [[1] * 2, [1] * 5], 2, 2.6457513),
        ("F32", [[1, 2, 3], [0, 5], [0]], 0, 4),
        ("F32", [[3, -4], []], INF, 4),
        ("F32", [[3, -4], []], -INF, 3),
    ],
)
def test_cases_that_torch_gets_wrong(cli, backend, tmp_path, dtype, tensors, p, right):
    arrays = {f"t{at}": array(values, dtype) for at, values in enumerate(tensors)}
    found = cli.total(write(tmp_path / "d", arrays), "--p", p, *backend)
    assert close(found, right, 1e-7)
    assert close(found, exact_norm(arrays.values(), p))


def test_long_sums_lose_nothing(cli, backend, tmp_path):
    values = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    path = write(tmp_path / "d", {"normal": values, "ones": np.ones(20_000_000, np.float32)})
    normal, ones = cli.dump("norm", path, "-p", 1, "-p", 0, *backend)["tensors"]
    assert close(normal["norms"]["1"], math.fsum(abs(values).sum(1, dtype=np.float64)))
    assert ones["norms"] == {"1": 2e7, "0": 2e7}


def test_nonfinite_entries_are_counted_not_guessed(cli, backend, tmp_path):
    tensors = {"a": [INF, 2], "b": [NAN, 2], "c": from_bytes(bytes.fromhex("7C7D7E7F"), "F8_E5M2")}
    a, b, c = cli.dump("norm", write(tmp_path / "d", tensors), "-p", -1, "-p", "inf", *backend)["tensors"]
    assert (a["norms"], a["posinf"]) == ({"-1": 2, "inf": "Infinity"}, 1)
    assert (b["norms"]["inf"], b["finite_norms"]["inf"]) == ("NaN", 2)
    assert (c["posinf"], c["nan"], c["neginf"]) == (1, 3, 0)


def test_no_tensors_give_zero_and_a_warning(cli, tmp_path):
    outcome = cli("norm", write(tmp_path / "d", {}), "--total")
    assert (outcome.code, outcome.out) == (0, "0.0\n")
    assert "no tensors" in outcome.err


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch lacks the newest dtypes")
def test_files_of_the_safetensors_library(cli, backend, tmp_path):
    torch.manual_seed(0)
    names = "float64 float32 float16 bfloat16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz float8_e8m0fnu"
    tensors = {name: (torch.rand(3, 5) + 0.1).to(getattr(torch, name)) for name in names.split()}
    tensors |= {"complex": torch.randn(4, dtype=torch.complex64), "scalar": torch.tensor(-2.0)}
    packed = torch.tensor([[0x72, 0xF1]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)  # 1, 6, 0.5, -6
    save_file({**tensors, "f4": packed}, tmp_path / "d")
    rows = {row["name"]: row for row in cli.dump("norm", tmp_path / "d", *backend)["tensors"]}
    for name, tensor in tensors.items():
        assert close(
            rows[name]["norms"]["2"], l2((tensor if tensor.is_complex() else tensor.double()).numpy())
        )
    assert rows["f4"]["shape"] == [1, 4]
    assert close(rows["f4"]["norms"]["2"], l2([1, 6, 0.5, 6]))


def test_real_gradients(cli, backend):
    path = SAMPLES / "healthy_bf16.safetensors"
    assert close(
        cli.total(path, *backend), l2(*(tensor.double().numpy() for tensor in load_file(path).values()))
    )


@given(st.integers(0, 1000), st.integers(2, 5), st.integers(2, 4))
def test_threads_and_chunk_size_change_no_bit(cli, tmp_path, monkeypatch, seed, threads, spans):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([0, 1, 33, 1000, SPAN, SPAN + 1, 2 * SPAN + 5], 5)
    path = write(tmp_path / "d", {f"t{at}": rng.random(size, np.float32) for at, size in enumerate(sizes)})
    expected = cli.json("norm", path, "--threads", 1)
    with monkeypatch.context() as patch:
        patch.setattr(NativeEngine, "chunk_elements", lambda *_, small: spans * SPAN)
        assert cli.json("norm", path, "--threads", threads) == expected


@pytest.fixture
def layers(tmp_path):
    tensors = {
        "l.10.w": [[12.0]],
        "l.2.w": [[3.0, 0.0]],
        "l.2.b": [4.0],
        "tiny": [1e-9],
        "count": array([7], "I64"),
    }
    return write(tmp_path / "d.safetensors", tensors)


def names(dump):
    return [row["name"] for row in dump["tensors"]]


def test_the_table(cli, layers):
    outcome = cli("norm", layers)
    assert [line.split() for line in outcome.out.splitlines()[1:]] == [
        ["name", "dtype", "shape", "p=2", "share", "NaN", "+Inf", "-Inf"],
        ["l.2.b", "F32", "1", "4", "9.5%", "0", "0", "0"],
        ["l.2.w", "F32", "1x2", "3", "5.3%", "0", "0", "0"],
        ["l.10.w", "F32", "1x1", "12", "85.2%", "0", "0", "0"],
        ["tiny", "F32", "1", "1.00000e-09", "<0.1%", "0", "0", "0"],
        ["total", "13", "0", "0", "0"],
    ]
    assert "skipped 1 integer" in outcome.err


def test_choosing_rows(cli, layers):
    assert names(cli.dump("norm", layers, "--top", 2)) == ["l.10.w", "l.2.b"]
    assert cli.dump("norm", layers, "--top", 1)["total"]["norms"]["2"] == 13
    assert names(cli.dump("norm", layers, "--sort", "numel"))[0] == "l.2.w"
    assert names(cli.dump("norm", layers, "--include", "l.*", "--exclude", "*.b")) == ["l.2.w", "l.10.w"]
    assert names(cli.dump("norm", layers, "--min-ndim", 2)) == ["l.2.w", "l.10.w"]
    assert "count" in names(cli.dump("norm", layers, "--integers"))
    groups = cli.dump("norm", layers, "--group-depth", 2, "--exclude", "tiny")["tensors"]
    assert [(row["name"], row["norms"]["2"], row["tensors"]) for row in groups] == [
        ("l.2", 5, 2),
        ("l.10", 12, 1),
    ]
    assert cli.total(layers, "--loss-scale", 4) == 3.25


@pytest.mark.parametrize("command", ["norm", "stats"])
def test_grouping_by_block_and_by_kind(cli, tmp_path, command):
    tensors = {"m.h.0.q.weight": [3], "m.h.0.ln.bias": [4], "m.h.1.q.weight": [4], "head.weight": [12]}
    path = write(tmp_path / "g.safetensors", tensors)

    def groups(by):
        rows = cli.dump(command, path, "--group-by", by)["tensors"]
        return {row["name"]: (row["norms"]["2"], row["tensors"]) for row in rows}

    assert groups("block") == {"m.h.0": (5, 2), "m.h.1": (4, 1), "head": (12, 1)}
    assert groups("kind") == {"q": (5, 2), "norm": (4, 1), "head": (12, 1)}
    assert "not both" in cli.error(command, path, "--group-by", "kind", "--group-depth", 1)


@pytest.mark.parametrize(
    "flags", [["--include", "nothing"], ["--exclude", "*"], ["--min-ndim", 3], ["--include", "count"]]
)
def test_a_filter_that_leaves_nothing_is_an_error(cli, layers, flags):
    assert "match" in cli.error("norm", layers, *flags)


@pytest.mark.parametrize(
    "flags",
    [
        ["--p", "nan"],
        ["--p", "two"],
        ["--loss-scale", 0],
        ["--fail-above", "nan"],
        ["--threads", 0],
        ["--jobs", 2],
    ],
)
def test_usage_errors(cli, layers, flags):
    assert flags[0] in cli.error("norm", layers, *flags)


def test_f6_is_an_error_unless_excluded(cli, tmp_path):
    header = {"six": entry("F6_E2M3", [4], 0, 3), "w": entry("F32", [1], 3, 7)}
    (tmp_path / "d").write_bytes(raw_file(header, b"abc" + array([2]).tobytes()))
    assert "no defined packing" in cli.error("norm", tmp_path / "d")
    assert cli.total(tmp_path / "d", "--exclude", "six") == 2


def test_exit_codes_for_pipelines(cli, layers, tmp_path):
    bad = write(tmp_path / "bad", {"w": [NAN, 1]})
    assert [cli("norm", layers, "--fail-above", limit).code for limit in (13, 12.99)] == [0, 1]
    assert [
        cli("norm", bad, *flags).code for flags in ([], ["--error-if-nonfinite"], ["--fail-above", "inf"])
    ] == [0, 1, 1]
    assert cli("norm", bad, "--fail-above", 9, "--p", 0).code == 1
    assert cli("norm", layers, "--error-if-nonfinite").code == 0


def test_a_bad_input_does_not_stop_the_rest(cli, layers, tmp_path):
    document = cli.json("norm", tmp_path / "absent", layers, "--fail-above", 1, code=2)
    assert [dump["path"] for dump in document["dumps"]] == [str(layers)]
    assert document["errors"] == [{"path": str(tmp_path / "absent"), "error": "no such file or directory"}]


def test_row_formats_agree(cli, layers):
    rows = [json.loads(line) for line in cli("norm", layers, "--format", "jsonl").out.splitlines()]
    for form, delimiter in (("csv", ","), ("tsv", "\t")):
        table = list(
            csv.DictReader(io.StringIO(cli("norm", layers, "--format", form).out), delimiter=delimiter)
        )
        assert [(row["name"], float(row["norm_2"])) for row in table] == [
            (row["name"], row["norms"]["2"]) for row in rows
        ]
    assert len(rows) == 4


HOSTILE = [
    "[bold red]x[/]",
    "\x1b]0;title\x07\x1b[2J",
    "=cmd|' /C calc'!A0",
    "two\nlines",
    "tab\there",
    "\x9b31m\u202e",
    "{0}名" * 90,
]


@pytest.mark.parametrize(
    "command",
    [["norm"], ["check"], ["info"], ["stats"], ["clip", "--max-norm", 1], ["timeline"], ["diagnose"]],
)
def test_names_stay_text(cli, tmp_path, command):
    path = write(tmp_path / "d", {name: [[1, NAN]] for name in HOSTILE}, {name: name for name in HOSTILE})
    for form in ("table", "csv", "json"):
        outcome = cli(*command, path, "--format", form)
        assert outcome.out
        assert all(line.isprintable() for line in (outcome.out + outcome.err).split("\n"))
    cells = [
        cell for row in csv.reader(io.StringIO(cli(*command, path, "--format", "csv").out)) for cell in row
    ]
    assert not any(cell.startswith("=") for cell in cells)


def test_a_piped_table_has_one_whole_line_for_each_tensor(cli, tmp_path):
    path = write(tmp_path / "d", {name: [1] for name in HOSTILE})
    text = cli("norm", path).out
    assert len(text.splitlines()) == len(HOSTILE) + 3
    assert HOSTILE[0] in text
    assert HOSTILE[-1] in text
    assert sorted(names(cli.dump("norm", path))) == sorted(HOSTILE)


def test_a_long_table_keeps_every_row_in_order(cli, tmp_path):
    path = write(tmp_path / "d", {f"t.{at}": [at + 1] for at in range(9000)})
    assert [line.split()[3] for line in cli("norm", path).out.splitlines()[2:-1]] == [
        str(at + 1) for at in range(9000)
    ]


@pytest.mark.parametrize(
    "command",
    [[name, "-o"] for name in ("norm", "check", "stats", "info", "diff", "timeline", "diagnose")]
    + [["timeline", "--html"], ["diagnose", "--html"]],
    ids=" ".join,
)
def test_only_force_replaces_a_file_that_is_not_a_report(cli, tmp_path, monkeypatch, command):
    def report(value, *flags):
        dump = write(tmp_path / "step_1.safetensors", {"w": [value] * value})
        return cli(command[0], *[dump] * (1 + ("diff" in command)), command[1], target, *flags)

    (target := tmp_path / "log.csv").write_text("step,loss\n")
    refused = report(1)
    assert (refused.code, "--force" in refused.err, target.read_text()) == (2, True, "step,loss\n")
    assert [report(1, "--force").code, report(2).code] == [0, 0]
    target.write_text(target.read_text() + "my note")
    assert report(2).code == 2
    monkeypatch.setenv("GRADTOOL_CACHE", str(target))  # which cannot be written
    assert [report(2, "--force").code, report(2).code] == [0, 0]


def test_a_report_replaces_a_report_but_never_a_dump(cli, layers, tmp_path):
    for _ in range(2):
        assert cli("norm", layers, "--format", "json", "-o", tmp_path / "report").code == 0
    assert json.loads((tmp_path / "report").read_text())["schema"] == 1
    other = write(tmp_path / "no_suffix", {"w": [1]})
    for target in (layers, other):
        before = target.read_bytes()
        assert "holds data" in cli.error("norm", layers, "-o", target)
        assert target.read_bytes() == before
