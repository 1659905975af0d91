import numpy as np
import pytest

from gradtool.summary import SPAN
from tests.support import INF, NAN, SAMPLES, array, close, l2, write, write_slices


def test_a_finite_dump_passes(cli):
    outcome = cli("check", SAMPLES / "healthy_f32.safetensors")
    assert outcome.code == 0
    assert "all finite" in outcome.out


@pytest.mark.parametrize(
    ("marks", "pattern", "rows", "columns"),
    [
        ([np.s_[700], np.s_[2]], "rows", [2, 700], []),
        ([np.s_[:, 5]], "columns", [], [5]),
        ([np.s_[3], np.s_[:, 0]], "rows and columns", [3], [0]),
        ([np.s_[3], np.s_[800, 1, 2]], "scattered", [3], []),
        ([np.s_[873, 99, 1], np.s_[0, 0, 0]], "scattered", [], []),
    ],
)
@pytest.mark.parametrize("sliced", [False, True])
def test_places_are_in_the_whole_tensor(cli, backend, tmp_path, marks, pattern, rows, columns, sliced):
    values = np.ones((900, 100, 3), np.float32)
    assert values.size > SPAN
    for mark, value in zip(marks, (NAN, -INF), strict=False):
        values[mark] = value
    boxes = [np.s_[:400, :, :], np.s_[400:, :30, :], np.s_[400:, 30:, :]]
    path = (
        write_slices(tmp_path, {"w": values}, [{"w": box} for box in boxes])
        if sliced
        else write(tmp_path / "d", {"w": values})
    )
    (row,) = cli.dump("check", path, *backend, code=1)["tensors"]
    assert row["indices"] == np.argwhere(~np.isfinite(values))[:5].tolist()
    assert (row["pattern"], row["full_rows"], row["full_columns"]) == (pattern, rows, columns)
    assert (row["nan"], row["neginf"]) == (np.isnan(values).sum(), np.isneginf(values).sum())
    assert close(row["finite_norms"]["2"], l2(values[np.isfinite(values)]))


def test_the_text_says_where(cli, tmp_path):
    tensors = {
        "all": [[NAN, INF]],
        "good": [1],
        "rows": [[NAN] * 2, [INF] * 2, [0, 1]],
        "scalar": NAN,
        "z": array([1, complex(0, INF)], "C64"),
    }
    outcome = cli("check", write(tmp_path / "d", tensors))
    assert outcome.code == 1
    assert "in 4 of 5 tensors" in outcome.out
    assert "in every entry of 2 of them" in outcome.out
    assert "rows: 2 whole rows (0-1); at [0, 0] [0, 1] [1, 0] [1, 1]" in outcome.out
    assert "z: at [1]" in outcome.out
    assert "good" not in outcome.out


def test_many_dumps_get_a_row_each(cli):
    outcome = cli("check", SAMPLES / "healthy_f32.safetensors", SAMPLES / "overflow_fp16.safetensors")
    assert (outcome.code, len(outcome.out.splitlines())) == (1, 3)


def test_info_reads_no_data(cli, tmp_path, monkeypatch):
    from gradtool.storage.files import DiskFile

    path = write(tmp_path / "d", {"w": np.ones((2, 3), np.float16), "n": array(1, "I64")}, {"note": "hello"})
    ends, read_some = [], DiskFile.read_some
    monkeypatch.setattr(
        DiskFile,
        "read_some",
        lambda file, at, into: (ends.append(at + len(into)), read_some(file, at, into))[1],
    )
    dump = cli.dump("info", path)
    assert max(ends) == path.stat().st_size - 20
    assert [(row["name"], row["dtype"], row["shape"], row["bytes"]) for row in dump["tensors"]] == [
        ("n", "I64", [], 8),
        ("w", "F16", [2, 3], 12),
    ]
    assert dump["metadata"] == {"note": "hello"}
    assert "note: hello" in cli("info", path).out


@pytest.mark.parametrize("command", ["norm", "diff", "timeline", "diagnose", "compare"])
def test_a_json_report_is_replaced_without_its_checksum(cli, tmp_path, command):
    dump, log = SAMPLES / "healthy_f32.safetensors", SAMPLES / "diverged_run" / "log.csv"
    inputs = {"norm": [dump], "diff": [dump, dump], "compare": [log, log]}.get(command, [log])
    report = tmp_path / "report.json"
    report.write_text(cli(command, *inputs, "--format", "json").out)
    assert cli("info", dump, "-o", report).code == 0
    assert report.read_text().startswith(str(dump))
