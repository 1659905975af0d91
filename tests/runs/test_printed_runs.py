"""What a job printed, beyond its figures, and how it is weighed beside the run's other files."""

import json
import os

import numpy as np
import pandas
import pytest
import torch

import gradtool
from gradtool.execution.context import Context
from gradtool.runs.reading import RunReader, RunSettings
from tests.diagnosis.made_up import noisy
from tests.runs.test_output_folders import RUINED, SOUND, record, trainer_folder, verdict_in
from tests.support import NAN, run_process, write


def printed(path, losses, ending="", line="step {step} loss {loss:.4f}\n"):
    path.write_text(
        "".join(line.format(step=step, loss=loss) for step, loss in enumerate(losses, 1)) + ending
    )
    return path


@pytest.mark.parametrize("after", ["grad norm: 1.5", "learning rate: 0.001", "time per batch: 3"])
def test_a_nan_is_read_whatever_follows_it(cli, tmp_path, after):
    path = printed(
        tmp_path / "out.log", SOUND[:50] + [NAN] * 9, line=f"step: {{step}} loss: {{loss}} {after}\n"
    )
    assert verdict_in(cli.json("diagnose", path, code=1)) == ("nonfinite", 51)


@pytest.mark.parametrize(
    "ending",
    [
        "Loss is nan, stopping training",
        "Traceback (most recent call last):\n    raise ValueError('NaN loss')\nValueError: NaN loss",
        "[rank3]: RuntimeError: Function 'PowBackward0' returned nan values in its 0th output.\nChildFailedError:",
        "Exception: Current loss scale already at minimum - cannot decrease scale anymore. Exiting run.",
    ],
)
def test_a_nan_that_ended_the_job_before_its_row(cli, tmp_path, ending):
    path = printed(tmp_path / "out.log", SOUND[:50], ending)
    assert verdict_in(cli.json("diagnose", path, code=1)) == ("nonfinite", 51)
    path.write_text(ending + "\n" + printed(path, SOUND[:50]).read_text())
    assert cli.json("diagnose", path)["conclusive"]


@pytest.mark.parametrize(
    ("ending", "conclusive"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", False),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=5.0", False),
        ("slurmstepd: error: *** JOB 5 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", True),
    ],
)
def test_another_ending_is_quoted_though_the_figures_come_from_data(cli, tmp_path, ending, conclusive):
    printed(tmp_path / "slurm-5.out", SOUND[:50], ending)
    printed(tmp_path / "metrics.jsonl", SOUND[:50], line='{{"step": {step}, "loss": {loss}}}\n')
    document = cli.json("diagnose", tmp_path)
    assert document["conclusive"] is conclusive
    assert f"slurm-5.out, line 51 says: {ending}" in document["verdict"]["evidence"]


def test_a_closing_summary_is_no_attempt(cli, tmp_path):
    path = printed(tmp_path / "out.log", SOUND[:50] + RUINED[:50], "Best model: step 45, loss 2.7\n")
    assert verdict_in(cli.json("diagnose", path, code=1)) == ("diverged", 51)


def test_an_attempt_of_two_steps_does_not_clear_a_death(cli, tmp_path):
    record(record(tmp_path, SOUND[:50] + RUINED[:50]), SOUND[40:42], start=40)
    assert cli.json("diagnose", tmp_path)["verdict"]["figures"]["doubt"] == "young_attempt"


def test_the_loss_is_the_mean_over_ranks(tmp_path):
    path = printed(
        tmp_path / "out.log", [1, 2], line="[rank0] step {step} loss {loss}\n[rank1] step {step} loss 5\n"
    )
    run = gradtool.load_run(path)
    assert (run.steps()["loss"], run.loss.derivation) == ([3, 3.5], "the mean over 2 ranks")


def test_a_step_that_was_resumed_from_twice_is_named_once(cli, tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("step,loss\n" + "".join(f"{s},1\n" for s in [*range(20), *range(6, 20), *range(6, 20)]))
    assert "the steps go back to 6, as after" in cli("timeline", path).err


def test_nan_as_pandas_saves_it(cli, tmp_path):
    table = {"step": range(70), "loss": SOUND[:50] + [NAN] * 20, "lr": [0.1] * 70}
    pandas.DataFrame(table).to_csv(tmp_path / "metrics.csv", index=False)
    assert verdict_in(cli.json("diagnose", tmp_path, code=1)) == ("nonfinite", 50)


@pytest.mark.parametrize("named", ["run", "run/checkpoint-40/trainer_state.json"])
def test_named_output_goes_on_past_the_trainer_s_state(cli, tmp_path, named):
    losses = SOUND[:50] + RUINED[:30]
    state = trainer_folder(tmp_path / "run", losses, [40]) / "checkpoint-40/trainer_state.json"
    history = json.loads(state.read_text())["log_history"]
    state.write_text(json.dumps({"log_history": [row | {"step": 10 * row["step"]} for row in history]}))
    line = "{{'loss': {loss}, 'grad_norm': 1.0, 'learning_rate': 0.1, 'epoch': 0.{step:03}}}\n"
    path = printed(tmp_path / "slurm-1.out", losses, line=line)
    assert verdict_in(cli.json("diagnose", tmp_path / named, path, code=1)) == ("diverged", 510)


def test_two_runs_are_never_mixed(cli, tmp_path):
    for name, losses in (("a", SOUND[:60]), ("b", RUINED[:60])):
        trainer_folder(tmp_path / name, losses, [30, 60])
    assert "one run at a time" in cli.error("diagnose", tmp_path / "a", tmp_path / "b")
    record(tmp_path / "a/grads", SOUND[:60])
    assert "several runs: a, b" in cli.error("diagnose", tmp_path)


@pytest.mark.parametrize("name", ["checkpoints/step-{}", "model_epoch{}", "epoch_{}/model"])
def test_a_plain_network_s_weights_are_known_by_name_and_spread(cli, tmp_path, name):
    chance = np.random.default_rng(0)
    for folder, draw in (
        ("weights_run", lambda: chance.normal(size=(32, 32))),
        ("other_run", lambda: np.outer(*chance.normal(size=(2, 32)))),
    ):
        for step in (1, 2):
            write(
                tmp_path / folder / f"{name.format(step)}.safetensors",
                {"0.weight": draw(), "2.weight": draw()},
            )
    assert {source["role"] for source in cli.json("diagnose", tmp_path / "weights_run")["sources"]} == {
        "weights"
    }
    assert {source["role"] for source in cli.json("diagnose", tmp_path / "other_run")["sources"]} == {
        "gradients"
    }


def test_a_live_log_is_read_to_its_last_whole_line(tmp_path):
    path = tmp_path / "out.csv"
    reader = RunReader(Context(), [str(path)], RunSettings())
    for text, losses in (
        ("loading\n", []),
        ("step,loss\n1,2.5\n2,1", [2.5]),
        ("step,loss\n1,2.5\n2,1.75\n", [2.5, 1.75]),
    ):
        path.write_text(text)
        assert reader.read(live=True)[0].steps()["loss"] == losses


def test_a_recorder_warns_of_steps_that_start_again_each_epoch(tmp_path):
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    with gradtool.Recorder(model, tmp_path) as recorder, pytest.warns(RuntimeWarning, match="went back"):
        for step in (0, 1, 0):
            recorder.record(step)


def test_only_paths_are_taken():
    with pytest.raises(ValueError, match="not a list"):
        gradtool.diagnose(noisy([1, 2]))


def test_the_bar_that_tqdm_draws_after_a_traceback_is_no_progress(cli, tmp_path):
    bar = "\r{0:3}%|##  | {0}/100 [00:01<00:01, 50it/s, loss={1:.4f}]"
    drawn = "".join(bar.format(step, loss) for step, loss in enumerate(SOUND[:40], 1))
    error = "\nTraceback (most recent call last):\nRuntimeError: Loss is nan, stopping training\n"
    (tmp_path / "slurm-1.err").write_text(drawn + error + bar.format(41, SOUND[39]) + "\n")
    assert verdict_in(cli.json("diagnose", tmp_path, code=1)) == ("nonfinite", 41)


@pytest.mark.parametrize(
    "given", [["."], ["logs", "slurm-2.out", "slurm-2.err"], ["logs/metrics.csv", "slurm-2.err"]]
)
def test_output_with_no_figures_tells_how_the_run_ended(cli, tmp_path, given):
    (tmp_path / "logs").mkdir()
    printed(tmp_path / "logs" / "metrics.csv", SOUND, line="{step},{loss}\n")
    (tmp_path / "logs" / "metrics.csv").write_text(
        "step,loss\n" + (tmp_path / "logs" / "metrics.csv").read_text()
    )
    (tmp_path / "slurm-2.out").write_text("starting\n")
    (tmp_path / "slurm-2.err").write_text(
        "Traceback (most recent call last):\nIndexError: index out of range\n"
    )
    paths = [tmp_path / name for name in given]
    assert "IndexError" in cli.json("diagnose", *paths)["verdict"]["evidence"]
    os.utime(tmp_path / "slurm-2.out", (0, 0))
    os.utime(tmp_path / "slurm-2.err", (0, 0))  # of an earlier job
    assert cli.json("diagnose", *paths)["verdict"]["kind"] == "healthy"


def test_a_piped_log_takes_its_ending_from_the_job_s_output(tmp_path):
    (tmp_path / "slurm-2.err").write_text("Traceback (most recent call last):\nIndexError: out of range\n")
    rows = "step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in enumerate(SOUND))
    done = run_process("diagnose", tmp_path / "slurm-2.err", "--log", "-", input=rows.encode())
    assert (done.returncode, b"says: IndexError" in done.stdout) == (0, True), done.stderr
