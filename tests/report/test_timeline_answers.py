"""Which clip limit, which layers, and which steps of a long run."""

import csv
import io
import json
import statistics

import numpy as np
import pytest
import torch

import gradtool
from tests.support import NAN, SAMPLES, l2, read, write

RUN = SAMPLES / "diverged_run"


def log(path, norms, every=1):
    rows = (f"{step * every},{2 + step % 7 / 100},{norm}\n" for step, norm in enumerate(norms))
    path.write_text("step,loss,grad_norm\n" + "".join(rows))
    return path


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A journal under a loss scale, and the true norms that torch measured."""
    folder, norms = tmp_path_factory.mktemp("run"), []
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).double()
    with gradtool.Recorder(model, folder, every=40) as recorder:
        for step in range(120):
            model.zero_grad()
            loss = model(torch.randn(5, 4).double()).square().mean()
            (loss * 1024).backward()
            recorder.record(step, loss, 1024)
            norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1)) / 1024)
    return folder, norms


def test_percentiles_and_clipped_share_are_of_every_step_of_the_journal(cli, recorded):
    folder, norms = recorded
    limit = statistics.mean(norms)
    clipping = cli.json("timeline", folder, "--max-norm", limit)["clipping"]
    cuts = statistics.quantiles(norms, n=100, method="inclusive")
    assert clipping["percentiles"] == pytest.approx({str(at): cuts[at - 1] for at in (50, 90, 99)})
    clipped = sum(norm > limit for norm in norms)
    assert (clipping["max_norm"], clipping["clipped_share"], clipping["caveats"]) == (
        limit,
        clipped / 120,
        [],
    )
    assert f"would clip {clipped} of them" in cli("timeline", folder, "--max-norm", limit).out
    assert (
        f"would clip {clipped} of them" in cli("timeline", folder, "--max-norm", limit, "--format", "csv").err
    )
    assert cli.json("timeline", folder)["clipping"] == clipping | {"max_norm": None, "clipped_share": None}


@pytest.mark.parametrize(("rows", "steps", "used"), [(130, 120, "gradients"), (500, 500, "log")])
def test_a_log_that_disagrees_with_the_journal(cli, recorded, tmp_path, rows, steps, used):
    path = log(tmp_path / "log.csv", np.linspace(100, 200, rows))
    clipping = cli.json("timeline", recorded[0], "--log", path)["clipping"]
    assert (clipping["steps"], clipping["percentiles"]["50"] == 150) == (steps, used == "log")
    assert f"These norms are from the {used}," in clipping["caveats"][0]


def test_clip_on_a_recorder_s_folder_points_to_timeline(cli, recorded):
    assert f"`gradtool timeline {recorded[0]} --max-norm 2`" in cli("clip", recorded[0], "--max-norm", 2).err
    assert "timeline" not in cli("clip", RUN, "--max-norm", 2).err


def test_nonfinite_steps_are_left_out_and_a_norm_at_the_limit_is_not_clipped(cli, tmp_path):
    path = log(tmp_path / "log.csv", [1, 2, NAN, 3, "inf", 4, 5])
    clipping = cli.json("timeline", path, "--max-norm", 3)["clipping"]
    assert (clipping["percentiles"]["50"], clipping["clipped_share"]) == (3, 0.4)
    assert (clipping["steps"], clipping["nonfinite_steps"]) == (5, 2)


def test_what_would_mislead_is_said(cli, tmp_path):
    def caveats(path):
        return " ".join(cli.json("timeline", path)["clipping"]["caveats"])

    norms = np.random.default_rng(0).lognormal(0, 0.3, 200)
    assert caveats(log(tmp_path / "a.csv", norms)) == ""
    assert "one step in 10" in caveats(log(tmp_path / "b.csv", norms, every=10))
    assert "after clipping" in caveats(log(tmp_path / "c.csv", np.minimum(norms, 1.2)))
    for step in (0, 50, 100):
        for rank in (0, 1):
            write(tmp_path / "dumps" / f"step_{step}_rank{rank}.safetensors", {"w": [step + rank + 1]})
    assert all(words in caveats(tmp_path / "dumps") for words in ("have dumps", "too few", "median rank"))


def test_questions_that_the_run_cannot_answer(cli, tmp_path):
    (tmp_path / "log.csv").write_text("step,loss\n1,3\n2,2\n")
    assert cli.json("timeline", tmp_path)["clipping"] is None
    assert "no finite gradient norm" in cli.error("timeline", tmp_path, "--max-norm", 1)
    assert "no per-tensor gradients" in cli.error("timeline", tmp_path, "--group-by", "block")
    assert "p = 0, 1, 2 and inf" in cli.error("timeline", RUN, "--group-by", "block", "-p", 3)
    assert "--max-norm" in cli.error("timeline", RUN, "--follow", "--max-norm", 1)
    assert "jsonl" in cli.error("timeline", RUN, "--follow", "--group-by", "kind")


def test_each_group_s_history_is_exported(cli):
    arguments = ["timeline", RUN, "--group-by", "block", "--loss-scale", 2]
    rows = list(csv.DictReader(io.StringIO(cli(*arguments, "--format", "csv").out)))
    plain = cli("timeline", RUN, "--format", "csv").out.partition("\n")[0].split(",")
    assert list(rows[0]) == [*list(plain)[:-5], "group", "tensors", "share", *list(plain)[-5:]]
    assert len(rows) == 36 * 8
    for row in rows[::7]:
        tensors = read(RUN / f"step_{row['step']}.safetensors")
        members = [values for name, values in tensors.items() if name.startswith(row["group"] + ".")]
        assert float(row["norm_2"]) == pytest.approx(l2(*members) / 2, nan_ok=True)
        assert int(row["tensors"]) == len(members)
    groups = cli.json(*arguments)["steps"][3]["groups"]
    assert sum(group["share"] for group in groups) == pytest.approx(1)
    lines = cli(*arguments, "--format", "jsonl").out.splitlines()[3 * 8 : 4 * 8]
    assert [(row["group"], row["norms"]) for row in map(json.loads, lines)] == [
        (group["name"], group["norms"]) for group in groups
    ]


def test_the_table_of_groups_over_steps_whose_tensors_differ(cli, tmp_path):
    write(tmp_path / "step_1.safetensors", {"h.0.a.weight": [3], "h.1.a.weight": [4]})
    write(tmp_path / "step_2.safetensors", {"h.0.a.weight": [6], "h.0.b.weight": [8]})
    write(tmp_path / "step_3.safetensors", {"h.0.a.weight": [4], "h.1.a.weight": [NAN]})
    lines = cli("timeline", tmp_path, "--group-by", "block").out.splitlines()
    rows = [line.split()[:5] for line in lines if line.startswith("h.")]
    assert rows == [["h.0", "68.0%", "4", "10", "2"], ["h.1", "32.0%", "2", "4", "1"]]
    steps = cli.json("timeline", tmp_path, "--group-by", "block")["steps"]
    assert [[group["tensors"] for group in step["groups"]] for step in steps] == [[1, 1], [2], [1, 1]]


def steps_in(lines):
    return {
        int(line.split()[0]): line
        for line in lines
        if line.split() and line.split()[0].isdigit() and "|" not in line
    }


def test_a_long_run_fits_a_screen_or_two_and_keeps_its_events(cli, tmp_path):
    norms = np.random.default_rng(0).lognormal(0, 0.1, 100_000)
    norms[1999::2000], norms[97_531:] = np.inf, NAN
    norms[[12_345, 54_321]] = 8, 40
    lines = cli.terminal("timeline", log(tmp_path / "log.csv", norms))
    assert len(lines) < 70
    assert steps_in(lines).keys() >= {0, 1999, 12_345, 54_321, 97_530, 97_531, 99_999}


def test_chosen_rows_are_those_of_the_whole_table(cli, recorded):
    chosen = steps_in(cli.terminal("timeline", recorded[0], columns=200))
    whole = steps_in(cli.terminal("timeline", recorded[0], "--all-steps", columns=200))
    assert 10 <= len(chosen) <= 30
    assert len(whole) == len(steps_in(cli("timeline", recorded[0]).out.splitlines())) == 120
    assert all(line.split() == whole[step].split() for step, line in chosen.items())


def test_of_many_ranks_the_bad_one_is_shown(cli, tmp_path):
    for step in range(12):
        for rank in range(8):
            value = NAN if (step, rank) == (7, 5) else 1 + (step + rank) % 3 / 10
            write(tmp_path / f"step_{step}_rank{rank}.safetensors", {"w": [value]})
    rows = [line.split()[:3] for line in cli.terminal("timeline", tmp_path)]
    assert ["7", "5", "NaN"] in rows
    assert len(rows) < 50
