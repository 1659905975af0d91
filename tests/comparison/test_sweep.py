"""Many runs: their rows, the best, the setting that divides them, and every format."""

import csv
import json

import numpy as np
import pytest

import gradtool

STEPS = np.arange(1, 301)


def write_run(folder, *, floor, dies=False, column="loss", **settings):
    values = floor + 4 / np.sqrt(STEPS) + np.random.default_rng(0).normal(0, 0.01, len(STEPS))
    values = np.where(dies & (STEPS >= 200), np.nan, values if column == "loss" else 9 - values)
    folder.mkdir(parents=True)
    rows = (
        f"{step},{value},{settings.get('lr', 1) * min(step / 10, 1)}\n"
        for step, value in zip(STEPS, values, strict=True)
    )
    (folder / "metrics.csv").write_text(f"step,{column},lr\n" + "".join(rows))
    (folder / "config.json").write_text(json.dumps(settings))


@pytest.fixture
def sweep(tmp_path):
    for at, (lr, floor) in enumerate([(1e-4, 2.5), (1e-3, 2.0), (1e-2, 1.0), (1e-1, 1.0)]):
        for norm in ("pre", "post"):
            settings = {"lr": lr, "model": {"norm": norm, "width": 64}, "seed": 2 * at + (norm == "pre")}
            write_run(
                tmp_path / "sweep" / f"{lr}-{norm}",
                floor=floor + (norm == "post"),
                dies=lr >= 1e-2,
                **settings,
            )
    return tmp_path / "sweep"


def test_the_rows_the_best_and_the_dividing_setting(cli, sweep):
    report = cli.json("compare", sweep)
    assert report == cli.json("compare", *(run["path"] for run in report["runs"]))
    runs = {run["path"].rpartition("/")[2]: run for run in report["runs"]}
    best, dead = runs["0.001-pre"], runs["0.1-post"]
    assert (len(runs), report["best"], report["parting"]) == (8, best["path"], None)
    assert (best["verdict"]["kind"], best["steps"], best["peak_lr"]) == ("healthy", 300, 0.001)
    assert best["final_loss"] == pytest.approx(2 + 4 / 300**0.5, abs=0.02)
    assert (dead["verdict"]["step"], dead["final_loss"]) == (200, "NaN")
    assert [one["name"] for one in report["settings"]] == ["config.lr", "config.model.norm", "config.seed"]
    assert report["divides"] == [{"name": "config.lr", "living": [1e-4, 1e-3], "dead": [1e-2, 1e-1]}]
    assert "healthy at 0.0001 to 0.001, and failed at 0.01 or more" in cli("compare", sweep).out
    assert gradtool.compare(sweep).best == best["path"]


@pytest.mark.parametrize(
    ("values", "deaths", "words"),
    [
        (["a", "a", "b", "b"], [0, 0, 1, 1], "is a in the healthy ones, and b in those that failed"),
        ([1, 2, 3, 4], [1, 0, 0, 1], "healthy at 2 to 3, and failed at 1 or less and at 4 or more"),
        ([1, 2, 3, 4], [0, 1, 0, 1], None),
        (["a", "b", "c", "d"], [0, 0, 1, 1], None),  # as the runs' names are
    ],
)
def test_what_divides(tmp_path, values, deaths, words):
    for at, (value, dies) in enumerate(zip(values, deaths, strict=True)):
        write_run(tmp_path / f"run{at}", floor=1, dies=bool(dies), x=value)
    comparison = gradtool.compare(tmp_path)
    assert words in repr(comparison) if words else not comparison.divides


def test_with_no_settings_the_peak_rate_divides(sweep):
    for path in sweep.glob("*/config.json"):
        path.unlink()
    assert [one.name for one in gradtool.compare(sweep).divides] == ["peak_lr"]


def test_the_best_of_reinforcement_learning_has_the_highest_reward(tmp_path):
    for floor in (3, 1, 2):
        write_run(tmp_path / f"run{floor}", floor=floor, column="reward")
    assert gradtool.compare(tmp_path).best == str(tmp_path / "run1")


def test_a_run_that_cannot_be_read_is_a_row(cli, sweep):
    (sweep / "empty").mkdir()
    (sweep / "0.001-post" / "config.json").write_text("{")
    outcome = cli("compare", sweep, "--format", "json")
    row = outcome.json["runs"][-1]
    assert (outcome.code, row["verdict"]["kind"], row["steps"]) == (2, "unreadable", None)
    assert "holds no log" in row["verdict"]["evidence"] and "its settings cannot be read" in outcome.err
    assert outcome.json["best"] == str(sweep / "0.001-pre")
    outcome = cli("compare", sweep / "empty", sweep / "0.1-pre")
    assert outcome.code == 2 and "agree" not in outcome.out


def test_nested_folders_and_a_job_s_two_streams(tmp_path):
    for group in "ab":
        for seed in "xy":
            write_run(tmp_path / "all" / group / seed, floor=1 + (seed == "x") + 2 * (group == "a"))
    assert len(gradtool.compare(tmp_path / "all").runs) == 4
    for job in (1, 2, 3):
        (tmp_path / f"slurm-{job}.out").write_text(
            "".join(f"step {step} loss {job / step}\n" for step in STEPS)
        )
        (tmp_path / f"slurm-{job}.err").write_text("a warning\n")
    assert [run.steps for run in gradtool.compare(*sorted(tmp_path.glob("slurm*"))).runs] == [300] * 3


def test_one_run_is_refused_and_diagnose_points_here(cli, sweep):
    assert "is one run" in cli.error("compare", sweep / "0.1-pre")
    assert "gradtool compare" in cli.error("diagnose", sweep)
    assert "is an input" in cli.error("compare", sweep, "-o", sweep / "0.1-pre" / "metrics.csv", "--force")


def test_csv_has_a_row_for_each_run_and_keeps_text_as_text(cli, sweep):
    write_run(sweep / "odd", floor=9, lr=1e-4, note="=1+1\x1b[2J")
    rows = list(csv.DictReader(cli("compare", sweep, "--format", "csv").out.splitlines()))
    assert [row["is_best"] for row in rows].count("true") == 1 and len(rows) == 9
    assert (rows[-1]["setting_config.note"], rows[-1]["verdict"]) == ("'=1+1\\x1b[2J", "healthy")
    assert "\x1b" not in "".join(cli.terminal("compare", sweep, columns=60))


def test_a_sweep_s_own_files_are_no_runs(cli, sweep):
    (sweep / "summary.csv").write_text("step,loss\n1,2\n2,1\n3,nan\n")
    (sweep / "plots").mkdir()
    (sweep / "plots" / "loss.png").touch()
    assert len(cli.json("compare", sweep)["runs"]) == 8
    named = gradtool.compare(*sweep.glob("0.*"), sweep / "summary.csv")
    assert [one.name for one in named.divides] == ["config.lr"]


def test_its_own_report_is_no_run(cli, tmp_path):
    for at in (1, 2, 3):
        (tmp_path / f"{at}.csv").write_text(
            "step,loss\n" + "".join(f"{step},{at / step}\n" for step in STEPS)
        )
    for _ in range(2):
        assert cli("compare", tmp_path, "--format", "csv", "-o", tmp_path / "report.csv").code == 0
    assert len((tmp_path / "report.csv").read_text().splitlines()) == 4


def test_lightning_s_versions_are_runs_of_a_sweep(cli, tmp_path):
    for group in "abc":
        for version in (0, 1):
            folder = tmp_path / group / "lightning_logs" / f"version_{version}"
            write_run(folder, floor=1 + version, dies=(group, version) == ("b", 0))
    assert [run.verdict.kind == "healthy" for run in gradtool.compare(tmp_path).runs].count(False) == 1
    assert "gradtool compare" in cli("diagnose", tmp_path / "a").err


def test_a_crash_is_a_death(cli, tmp_path):
    for size in (8, 16, 64):
        write_run(tmp_path / f"run{size}", floor=1, batch=size, job_id=size)
    (tmp_path / "run64" / "train.err").write_text(
        "Traceback (most recent call last):\ntorch.OutOfMemoryError: CUDA\n"
    )
    assert [one.name for one in gradtool.compare(tmp_path).divides] == ["config.batch"]
    assert "(crashed)" in cli("compare", tmp_path).out


def test_a_setting_s_name_is_text_in_a_csv_header(cli, sweep):
    write_run(sweep / "odd", floor=9, **{"a\x1b[2J\nb": 1})
    assert "setting_config.a\\x1b[2J\\nb" in cli("compare", sweep, "--format", "csv").out.splitlines()[0]
