"""Whole runs as the recorder and the Trainer leave them, through the command line and from Python."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import gradtool
from gradtool.runs import journal
from gradtool.storage import stores
from tests.diagnosis.made_up import noisy
from tests.support import INF, NAN, SAMPLES, write

RUN = SAMPLES / "diverged_run"
SOUND, RUINED = noisy(np.linspace(3, 2, 200)), noisy([9] * 200)


def record(folder, losses, start=0, spoil=lambda step, model: None, scaler=None):
    torch.manual_seed(start)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    with gradtool.Recorder(model, folder) as recorder:
        for step, loss in enumerate(losses, start):
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            spoil(step, model)
            recorder.record(step, loss, scaler, lr=0.1)
    return folder


def trainer_folder(folder, losses, saves):
    history = [{"step": step, "loss": loss, "grad_norm": 1.0} for step, loss in enumerate(losses, 1)]
    for step in saves:
        checkpoint = folder / f"checkpoint-{step}"
        write(checkpoint / "model.safetensors", {"fc.weight": [[step, 1.0]]})
        (checkpoint / "trainer_state.json").write_text(
            json.dumps({"global_step": step, "log_history": history[:step]})
        )
    return folder


def verdict_in(document):
    return document["verdict"]["kind"], document["verdict"]["step"]


def test_a_log_needs_no_dumps_and_goes_on_past_them(cli, tmp_path):
    assert verdict_in(cli.json("diagnose", RUN / "log.csv", code=1)) == ("diverged", 25)
    for step in range(21):
        shutil.copy(RUN / f"step_{step}.safetensors", tmp_path)
    document = cli.json("diagnose", tmp_path, "--log", RUN / "log.csv", code=1)
    assert (*verdict_in(document), document["last_step"]) == ("diverged", 25, 35)
    assert len(cli.json("timeline", tmp_path, "--log", RUN / "log.csv")["steps"]) == 21
    rows = cli.json("timeline", tmp_path, RUN / "log.csv")["steps"]
    assert rows == cli.json("timeline", tmp_path, "--log", RUN / "log.csv", "--all-steps")["steps"]
    assert (len(rows), rows[27]["loss"], rows[27]["total"]["norms"]) == (36, 40.8052, {"2": None})


def test_the_evidence_and_the_timeline_agree(cli):
    figures = cli.json("diagnose", RUN, code=1)["verdict"]["figures"]
    norms = {row["step"]: row["total"]["norms"]["2"] for row in cli.json("timeline", RUN)["steps"]}
    assert figures["peak_norm"] == norms[figures["peak_step"]]
    dump = SAMPLES / "nan_backward.safetensors"
    (row,) = cli.json("timeline", dump)["steps"]
    assert row["moved_most"]["tensor"] == cli.json("diagnose", dump, code=1)["verdict"]["tensor"]


def test_a_resume_that_blows_up(cli, tmp_path):
    record(record(tmp_path, SOUND), SOUND[50:90] + RUINED[:14], start=50)
    document = cli.json("diagnose", tmp_path, code=1)
    assert (*verdict_in(document), document["last_step"]) == ("diverged", 90, 103)
    assert document["attempts"] == [{"first_step": 0, "last_step": 199}, {"first_step": 50, "last_step": 103}]


@pytest.mark.parametrize("start", [60, 0])
@pytest.mark.parametrize("source", ["journal", "log", "journal and a stale log"])
def test_an_attempt_that_died_is_a_finding(cli, tmp_path, start, source):
    first, second = SOUND[:101] + RUINED[:12], SOUND[start:80]
    if "journal" in source:
        record(record(tmp_path, first), second, start)
    if "log" in source:
        rows = [*enumerate(first), *(enumerate(second, start) if source == "log" else ())]
        (tmp_path / "log.csv").write_text("step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in rows))
    document = cli.json("diagnose", tmp_path)
    assert (*verdict_in(document), document["conclusive"], document["last_step"]) == (
        "healthy",
        None,
        True,
        79,
    )
    assert [(finding["kind"], finding["step"]) for finding in document["findings"]] == [("abandoned", 101)]


def test_trouble_just_after_a_resume_says_so(cli, tmp_path):
    assert "resume" not in cli("diagnose", record(tmp_path / "whole", SOUND[:50] + RUINED[:20])).out
    folder = record(record(tmp_path / "resumed", SOUND[:50]), RUINED[:20], start=50)
    assert "just after the resume at step 50" in cli("diagnose", folder).out


@pytest.mark.parametrize(("scaler", "kind"), [(None, "nan_backward"), (1024, "healthy")])
def test_with_no_scaler_an_inf_is_no_overflow(cli, tmp_path, scaler, kind):
    def spoil(step, model):
        for layer in model[:2] if step == 20 else ():
            layer.weight.grad[0, 0] = INF

    outcome = cli("diagnose", record(tmp_path, SOUND[:40], spoil=spoil, scaler=scaler), "--format", "json")
    assert outcome.json["verdict"]["kind"] == kind
    assert ("fp16" in outcome.out) == bool(scaler)


@pytest.mark.parametrize("recorded", [False, True])
def test_a_trainer_folder_names_the_checkpoint_to_resume_from(cli, tmp_path, recorded):
    losses = SOUND[:45] + RUINED[:35]
    trainer_folder(tmp_path, losses, saves=(20, 40, 60, 80))
    if recorded:
        record(tmp_path / "grads", losses, start=1)
    document = cli.json("diagnose", tmp_path, code=1)
    assert verdict_in(document) == ("diverged", 46)
    assert document["resume_from"] == {"path": str(tmp_path / "checkpoint-40"), "step": 40}
    assert [checkpoint["safe"] for checkpoint in document["checkpoints"]] == [None, True, False, False]
    assert {source["role"] for source in document["sources"]} == {"log", "weights", *["journal"] * recorded}
    assert not document["errors"]


@pytest.mark.parametrize("fault", ["cut", "nan"])
def test_a_bad_checkpoint_is_passed_over(cli, tmp_path, fault):
    weights = (
        trainer_folder(tmp_path, SOUND[:45] + RUINED[:35], (20, 40, 80))
        / "checkpoint-40"
        / "model.safetensors"
    )
    if fault == "cut":
        weights.write_bytes(weights.read_bytes()[:-1])
    else:
        write(weights, {"fc.weight": [[NAN, 1]]})
    document = cli.json("diagnose", tmp_path, code=1)
    assert document["resume_from"]["step"] == 20
    assert [finding["kind"] for finding in document["findings"]] == ["bad_state"] * (fault == "nan")


def test_finite_gradients_and_spoiled_weights_blame_the_update(cli, tmp_path):
    write(
        trainer_folder(tmp_path, SOUND[:40], (20, 40)) / "checkpoint-40" / "model.safetensors", {"w": [NAN]}
    )
    document = cli.json("diagnose", tmp_path, code=1)
    assert (*verdict_in(document), document["resume_from"]["step"]) == ("nan_update", 40, 20)


def test_weights_are_known_by_what_they_hold(cli, tmp_path):
    chance = np.random.default_rng(0)
    for step in range(12):
        weights = {"ln.weight": chance.normal(1, 0.1, 32), "fc.weight": chance.normal(0, 0.02, (8, 32))}
        write(tmp_path / f"step_{step}.safetensors", weights)
    document = cli.json("diagnose", tmp_path)
    assert ({source["role"] for source in document["sources"]}, document["conclusive"]) == (
        {"weights"},
        False,
    )
    assert cli("diagnose", tmp_path, "--strict").code == 1
    assert "Verdict: inconclusive" in cli("diagnose", tmp_path).out
    assert cli.json("diagnose", tmp_path, "--role", "gradients")["steps"] == 12
    assert cli.json("diagnose", RUN / "step_3.safetensors", "--role", "weights")["steps"] == 0


@pytest.mark.parametrize("files", [("grads", "optimizer"), ("both", "both")])
def test_gradients_and_optimizer_state_are_never_added_up(cli, tmp_path, files):
    tensors = {}
    for name, contents in zip(files, ({"w": [3]}, {"w.exp_avg": [4]}), strict=True):
        tensors[name] = tensors.get(name, {}) | contents
        write(tmp_path / "step_1" / f"{name}.safetensors", tensors[name])
    assert [row["total"]["norms"]["2"] for row in cli.json("timeline", tmp_path)["steps"]] == [3]


def test_lora_s_first_matrix_is_not_blamed_while_the_second_is_near_0(cli, tmp_path):
    chance = np.random.default_rng(0)
    for step in range(12):
        gradients = {"q.lora_A.default.weight": 1e-10 * step, "q.lora_B.default.weight": 1e-2}
        write(
            tmp_path / f"step_{step}.safetensors",
            {k: chance.normal(0, v, (4, 8)) for k, v in gradients.items()},
        )
    assert cli.json("diagnose", tmp_path)["findings"] == []


def test_an_order_that_matches_nothing_gets_a_notice(cli, tmp_path):
    (tmp_path / "order").write_text("wte\nh.9\n")
    outcome = cli("diagnose", RUN, "--order", tmp_path / "order")
    assert "no tensor matches h.9" in outcome.err


def test_a_page_never_replaces_a_log_that_was_found(cli, tmp_path):
    log = shutil.copy(RUN / "log.csv", tmp_path)
    assert "is an input" in cli.error("diagnose", tmp_path, "-o", log)


def test_other_commands_say_what_a_log_or_a_journal_is(cli, tmp_path):
    record(trainer_folder(tmp_path, SOUND[:3], [3]), SOUND[:3])
    for path in ("checkpoint-3/trainer_state.json", "gradtool-journal.jsonl", RUN / "log.csv"):
        message = cli.error("norm", tmp_path / path)
        assert "gradtool diagnose" in message
        assert "download" not in message


def test_a_long_journal_is_read_from_disk_again_to_the_same_result(cli, tmp_path, monkeypatch):
    record(tmp_path, SOUND[:20] + RUINED[:20])
    commands = [
        (command, tmp_path, "--format", "json", "--exclude", "*bias") for command in ("timeline", "diagnose")
    ]
    kept = [cli(*command) for command in commands]
    monkeypatch.setattr(journal, "_KEPT_BYTES", 0)
    assert [cli(*command) for command in commands] == kept


def test_from_python(cli):
    diagnosis, document = gradtool.diagnose(RUN), cli.json("diagnose", RUN, code=1)
    assert (diagnosis.verdict.kind, diagnosis.verdict.step) == verdict_in(document)
    assert (diagnosis.verdict.evidence, diagnosis.resume_from) == (document["verdict"]["evidence"], None)
    assert repr(diagnosis).startswith("Verdict: diverged at step 25\n")
    assert "<h3>Verdict: diverged" in diagnosis._repr_html_()
    run = gradtool.load_run(RUN / "step_3.safetensors", log=RUN / "log.csv")
    steps, tensors = run.steps(), run.tensors()
    assert steps["step"] == list(range(36))
    assert [norm is None for norm in steps["grad_norm"][2:5]] == [True, False, True]
    assert np.isnan(steps["loss"][-1])
    gradients = gradtool.load_grads(RUN / "step_3.safetensors")
    assert tensors["norm"] == pytest.approx(
        [gradients[name].double().norm().item() for name in tensors["tensor"]]
    )
    assert {len(column) for column in tensors.values()} == {len(gradients)}
    with pytest.raises(gradtool.GradtoolError, match="no such file"):
        gradtool.diagnose(RUN / "missing")


def test_python_needs_no_torch():
    script = "import sys, gradtool; gradtool.diagnose(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, RUN], check=True, timeout=120)


def table(path, **columns):
    rows = (
        ",".join(map(str, row)) for row in zip(range(len(columns["loss"])), *columns.values(), strict=True)
    )
    path.write_text("\n".join([",".join(["step", *columns]), *rows, ""]))
    return path


@pytest.mark.parametrize(
    ("names", "judged"),
    [
        (["reward", "kl"], False),
        (["rollout/ep_rew_mean"], False),
        (["charts/episodic_return"], False),
        (["rewards/chosen", "rewards/margins"], True),
        (["returned_tokens"], True),
    ],
)
def test_a_rising_loss_is_not_held_against_reinforcement_learning(cli, tmp_path, names, judged):
    path = table(tmp_path / "log.csv", loss=SOUND[:50] + RUINED[:50], **dict.fromkeys(names, [1] * 100))
    assert cli.json("diagnose", path, code=judged)["conclusive"] is judged


def test_a_loss_that_pandas_left_empty_is_not_healthy(cli, tmp_path):
    document = cli.json("diagnose", table(tmp_path / "log.csv", loss=SOUND[:50] + [""] * 50))
    assert (document["conclusive"], document["verdict"]["figures"]["doubt"]) == (False, "loss_ends")


def test_a_column_must_be_of_a_known_quantity():
    with pytest.raises(ValueError, match=r"step, loss, grad_norm, lr, loss_scale, reward, .*, not 'los'"):
        gradtool.diagnose(RUN / "log.csv", columns={"los": "loss"})


def test_a_piped_log():
    def piped(*arguments):
        command = [sys.executable, "-m", "gradtool", "diagnose", *arguments]
        return subprocess.run(command, input=(RUN / "log.csv").read_bytes(), capture_output=True, check=False)

    assert b"diagnose --log -" in piped("-").stderr
    assert piped("--log", "-").stdout.startswith(b"Verdict: diverged at step 25")


def test_a_run_s_folder_is_walked_once(cli, tmp_path, monkeypatch):
    record(trainer_folder(tmp_path, SOUND[:40], (20, 40)) / "grads", SOUND[:40], start=1)
    (tmp_path / "latest").symlink_to("latest")
    (tmp_path / "best").symlink_to("checkpoint-20")
    listed, entries = [], stores.entries
    monkeypatch.setattr(stores, "entries", lambda folder: listed.append(folder) or entries(folder))
    document = cli.json("diagnose", tmp_path)
    assert ([one["step"] for one in document["checkpoints"]], document["errors"]) == ([20, 40], [])
    assert len(listed) == len(set(listed)) == 4


def test_numbered_folders_of_other_things_have_lost_no_dump(cli, tmp_path):
    metrics = tmp_path / "mlruns" / "0" / ("ab" * 16) / "metrics"
    metrics.mkdir(parents=True)
    (metrics / "loss").write_text(
        "".join(f"{1700000000000 + step} {2 / (step + 1)} {step}\n" for step in range(20))
    )
    (tmp_path / "mlruns" / "1").mkdir()
    (tmp_path / "mlruns" / "1" / "meta.yaml").write_text("name: other\n")
    assert cli.json("diagnose", tmp_path / "mlruns")["verdict"]["kind"] == "healthy"


def test_the_reward_is_in_the_steps_and_on_the_page(cli, tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("step,loss,reward\n" + "".join(f"{step},0,{step / 8}\n" for step in range(30)))
    assert gradtool.load_run(log).steps()["reward"] == [step / 8 for step in range(30)]
    assert any(
        line.startswith("reward") for line in cli.terminal("timeline", log, "--html", tmp_path / "page.html")
    )
    assert '"title":"reward"' in (tmp_path / "page.html").read_text().replace(" ", "")
