"""A journal's summaries only save time: every answer is the one that its figures give."""

import base64
import csv
import io
import json
import math
import zlib
from array import array

import numpy as np
import pytest

from gradtool.report.dumps import Orders
from gradtool.report.step_rows import StepLister
from gradtool.runs import gradients, journal
from gradtool.runs.assembly import assemble
from gradtool.runs.journal import JournalReader, JournalWriter
from gradtool.runs.snapshot import Layout, Snapshot, total_of

NAMES = ("a", "b", "c")
NUMEL = 4


def snapshot(step, norms, names=NAMES, scale=None, loss=None):
    """Each tensor has one entry that is not zero. None stands for a NaN."""
    nan, sizes = [float(norm is None) for norm in norms], [norm or 0.0 for norm in norms]
    zeros = [NUMEL - (norm != 0) for norm in norms]
    figures = array("d", [*nan, *[0] * (2 * len(names)), *zeros, *sizes * 3])
    layout = Layout(names, ("F32",) * len(names), ((2, 2),) * len(names))
    return Snapshot(step, "", layout, figures, total_of(figures, layout.numel), None, scale, loss)


def write(path, snapshots):
    writer = JournalWriter(str(path))
    for one in snapshots:
        writer.append(one)


def edit(path, change):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    for line in lines:
        change(line)
    path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))


def moves(cli, *arguments):
    steps = cli.json("timeline", *arguments)["steps"]
    return [tuple(row["moved_most"].values())[:3] for row in steps]


@pytest.fixture(params=["in memory", "on disk"])
def path(request, tmp_path, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(journal, "_KEPT_BYTES", 0)
    return tmp_path / "gradtool-journal.jsonl"


@pytest.mark.parametrize("has_summaries", [True, False])
def test_moves_through_resumes_overflows_ties_and_changes_of_scale(cli, path, has_summaries):
    chance, written, step = np.random.default_rng(0), {}, 0
    for _ in range(8):
        attempt = []
        for _ in range(40):
            norms = [None if chance.random() < 0.05 else float(chance.integers(3)) for _ in NAMES]
            attempt.append(snapshot(step, norms, scale=float(chance.choice([1, 1, 1, 4]))))
            written = {at: one for at, one in written.items() if at < step} | {step: attempt[-1]}
            step += int(chance.choice([1, 1, 1, 1, 1, 1, 1, 0]))
        write(path, attempt)
        step -= 5
    if not has_summaries:
        edit(path, lambda line: [line.pop(key, None) for key in ("summary", "crc")])
    before = None
    for one, move in zip(written.values(), moves(cli, path), strict=True):
        norms = [norm / one.loss_scale for norm in one.columns()["l2"]]
        if one.total.nan:
            at = NAMES.index(move[0])
            assert one.columns()["nan"][at]
            assert move[1:] == (before and before[at], 0)
            continue
        at = before and max(range(3), key=lambda at: abs(norms[at] - before[at]))
        assert move == ((NAMES[at], before[at], norms[at]) if before and before != norms else (None,) * 3)
        before = norms


def test_a_timeline_inflates_no_figures_but_the_first_step_s(cli, path, monkeypatch):
    write(path, [snapshot(step, [1.0, step * 2.0, 3.0]) for step in range(50)])
    calls, inflated = [], journal._inflated
    monkeypatch.setattr(journal, "_inflated", lambda *arguments: calls.append(1) or inflated(*arguments))
    assert moves(cli, path)[-1] == ("b", 96, 98)
    assert len(calls) == 1


def test_options_that_change_the_figures_outrank_the_summary(cli, path, tmp_path):
    write(path, [snapshot(0, [100.0, 100.0, 800.0]), snapshot(1, [400.0, 200.0, 800.0])])
    assert moves(cli, path)[1] == ("a", 100, 400)
    assert moves(cli, path, "--loss-scale", 2)[1] == ("a", 50, 200)
    assert moves(cli, path, "--exclude", "a")[1] == ("b", 100, 200)
    (tmp_path / "scales.csv").write_text("step,loss_scale\n0,2\n1,8\n")
    assert moves(cli, path, "--log", tmp_path / "scales.csv")[1] == ("c", 400, 100)


def test_a_tie_goes_by_forward_order(cli, path, tmp_path):
    write(path, [snapshot(0, [1.0, 1.0, 1.0]), snapshot(1, [2.0, 1.0, 2.0])])
    (tmp_path / "order").write_text("c\nb\na\n")
    assert moves(cli, path, "--order", tmp_path / "order")[1] == ("c", 1, 2)


def test_a_script_may_edit_a_line(cli, path):
    def rescale(line):
        if line.get("step") == 1:
            figures = np.frombuffer(zlib.decompress(base64.b64decode(line["figures"]))).reshape(7, -1).copy()
            figures[4:, 2] = 12
            line["figures"] = base64.b64encode(zlib.compress(figures.tobytes())).decode()

    write(path, [snapshot(step, [3.0, 4.0, float(step > 1)]) for step in range(3)])
    edit(path, rescale)
    assert moves(cli, path)[1:] == [("c", 0, 12), ("c", 12, 1)]
    assert cli.json("timeline", path)["steps"][1]["total"]["norms"]["2"] == 13


@pytest.mark.parametrize(("old", "new"), [('":"', '": "'), ('"figures":"e', '"figures":"\\u0065')])
def test_a_script_may_spell_a_line_otherwise(cli, path, old, new):
    write(path, [snapshot(step, [3.0, 4.0 + step, 0.0]) for step in range(3)])
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    assert moves(cli, path)[1:] == [("b", 4, 5), ("b", 5, 6)]


@pytest.mark.parametrize(("key", "norms"), [("figures", [1, 4]), ("summary", [1, 2, 4]), ("crc", [1, 2, 4])])
def test_damage_within_a_line(cli, path, key, norms):
    def damage(line):
        if line.get("step") == 1:
            line[key] = line[key][:-12] + line[key][-12:][::-1]

    write(path, [snapshot(step, [2.0**step, 0.0, 0.0]) for step in range(3)])
    edit(path, damage)
    outcome = cli("timeline", path, "--format", "json")
    assert [row["total"]["norms"]["2"] for row in outcome.json["steps"]] == norms
    assert moves(cli, path)[-1] == ("a", *norms[-2:])
    assert ("damaged line (line 3)" in outcome.err) == (key == "figures")


def test_a_step_is_not_read_under_another_model_s_layout(cli, path):
    write(path, [snapshot(0, [1.0, 1.0, 1.0]), snapshot(1, [1.0], ("a",))])
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:2] + lines[3:]))
    assert len(moves(cli, path)) == 1


def test_a_live_journal_that_is_started_anew(path):
    reader = JournalReader(str(path), pytest.fail)
    lister = StepLister(Orders([2.0]), lists_logged=False, is_live=True)
    write(path, [snapshot(step, [1.0, float(step), 1.0]) for step in range(5)])
    snapshots = reader.read(live=True)
    assert len(list(lister.new_rows(assemble([snapshots])))) == 5
    path.unlink()
    write(path, [snapshot(0, [1.0, 9.0], ("d", "b"))])
    (row,) = lister.new_rows(assemble([snapshots + reader.read(live=True)]))
    assert row.moved_most == ("b", 4, 9, 0)


@pytest.mark.parametrize(("form", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_delimited_rows_are_those_of_the_general_writer(cli, path, form, delimiter):
    """With one group for all the tensors, the rows go through the writer that other commands use."""
    names = ('=m.a,"x"', "=m.b\t\n", "=m.c")
    steps = [[1.0, 1.0, 1.0], [5.0, 1.0, 1.0], [5.0, 0.1, 1.0], [None, 1.0, 1.0], [5.0, 0.1, 1e300]]
    for losses in ([0.0, -0.0, 0.0, 0.0, 0.0], [1.0, None, math.nan, -math.inf, 1e-7]):
        write(path, [snapshot(step, steps[step], names, loss=loss) for step, loss in enumerate(losses)])
        arguments = ["timeline", path, "--format", form, "-p", 2, "-p", 0]
        plain, grouped = (
            list(csv.reader(io.StringIO(cli(*arguments, *more).out), delimiter=delimiter))
            for more in ([], ["--group-depth", 1])
        )
        assert len(plain) == 6
        assert plain == [row[:-8] + row[-5:] for row in grouped]


def test_a_long_log_with_gaps_is_listed_whole(cli, tmp_path):
    losses = {step: None if step % 3 == 1 else step + 0.5 for step in range(2500)}
    rows = "".join(f"{step},{loss or ''},1\n" for step, loss in losses.items())
    (tmp_path / "log.csv").write_text("step,loss,grad_norm\n" + rows)
    listed = csv.DictReader(io.StringIO(cli("timeline", tmp_path / "log.csv", "--format", "csv").out))
    assert [(row["step"], row["loss"]) for row in listed] == [
        (str(step), str(loss or "")) for step, loss in losses.items()
    ]


def test_the_table_across_blocks_and_layouts(monkeypatch):
    monkeypatch.setattr(gradients, "_BLOCK_CELLS", 6)
    steps = [[1.0, 10.0, 0.0], [10.0, 10.0, 0.0], [10.0, 100.0, None], [0.0, 0.0, 0.0], [1.0, 1.0, 1.0]]
    snapshots = [snapshot(step, norms) for step, norms in enumerate(steps)]
    for one in snapshots:
        one.layout = snapshots[0].layout
    table = gradients.Gradients([*snapshots, snapshot(5, [1.0, 100.0], ("c", "a"), scale=10.0)]).table
    np.testing.assert_allclose(
        10**table.norms, [*steps[:2], [10, 100, 0], *steps[3:], [10, math.nan, 0.1]], rtol=1e-6
    )
    assert np.argwhere(table.spoiled).tolist() == [[2, 2]]
    assert np.argwhere(table.repeated).tolist() == [[1, 1], [2, 0], [5, 2]]
    assert table.zero_share.tolist() == [0.75, 0.75, 0.75, 1, 0.75, 0.75]
