"""Going on, skipping and stopping; the saved batch; the journal; and faults of gradtool's own."""

import csv
import io
import itertools
import json
import warnings

import pytest
import torch
from safetensors import safe_open
from torch import nn

import gradtool
from tests.recorder.devices import DEVICE
from tests.recorder.loops import (
    BAD_STEP,
    STEPS,
    Net,
    adam,
    assert_born,
    batch,
    bits,
    lines_in,
    log_of_zero,
    plain_loss,
    recording,
    root_of_zero,
    train,
    verdict_of,
)
from tests.support import NAN


def with_a_norm_after(middle):
    model = Net(middle)
    model.first[2] = nn.Identity()
    model.last = nn.Sequential(nn.BatchNorm1d(8, momentum=0.5), model.last)
    return model


def state(model):
    return {
        name: tensor.tolist() for name, tensor in model.state_dict().items() if tensor.is_floating_point()
    }


def recorded_by(way, folder, model, optimizer, **options):
    if way == "hooks":
        with recording(folder, optimizer, **options):
            train(model, optimizer)
    else:
        with gradtool.Recorder(model, folder, **options) as recorder:
            train(model, optimizer, record=recorder.record)


@pytest.mark.parametrize("way", ["hooks", "record"])
@pytest.mark.parametrize("middle", [root_of_zero, log_of_zero])
def test_a_skipped_step_is_as_if_its_batch_had_been_left_out(tmp_path, way, middle):
    model, oracle = with_a_norm_after(middle), with_a_norm_after(middle)
    recorded_by(way, tmp_path, model, adam(model), on_nonfinite="skip")
    train(
        oracle,
        adam(oracle),
        lambda model, step: plain_loss(model, step + (step >= BAD_STEP)),
        steps=STEPS - 1,
    )
    assert state(model) == state(oracle)
    assert [(line["step"], line["action"]) for line in lines_in(tmp_path, "incident")] == [(BAD_STEP, "skip")]


@pytest.mark.parametrize("way", ["hooks", "record"])
@pytest.mark.parametrize(("middle", "phase"), [(root_of_zero, "backward"), (log_of_zero, "forward")])
def test_a_stop_leaves_the_weights_of_the_step_before(tmp_path, way, middle, phase):
    model, oracle = with_a_norm_after(middle), with_a_norm_after(middle)
    with pytest.raises(gradtool.NonfiniteError, match=f"step 3: .* born in the {phase} pass"):
        recorded_by(way, tmp_path, model, adam(model), on_nonfinite="stop")
    train(oracle, adam(oracle), steps=BAD_STEP)
    assert state(model) == state(oracle)
    verdict = gradtool.diagnose(tmp_path).verdict
    assert (verdict.kind, verdict.step) == (f"nan_{phase}", BAD_STEP)


@pytest.mark.parametrize("policy", ["skip", "stop"])
def test_a_bad_update_is_taken_back(tmp_path, policy):
    oracle = Net()
    train(oracle, adam(oracle), steps=BAD_STEP)
    model = Net()
    optimizer = adam(model)

    def schedule(step, loss):
        optimizer.param_groups[0]["lr"] = NAN if step == BAD_STEP else 0.01

    try:
        with recording(tmp_path, optimizer, on_nonfinite=policy):
            train(model, optimizer, record=schedule, steps=BAD_STEP + 1)
    except gradtool.NonfiniteError:
        assert policy == "stop"
    else:
        assert policy == "skip"
    assert all(map(torch.equal, model.parameters(), oracle.parameters()))
    assert {int(state["step"]) for state in optimizer.state.values()} == {BAD_STEP}
    assert gradtool.diagnose(tmp_path).verdict.origin.cause == "rate"


def test_a_scaler_does_not_apply_a_skipped_step_whose_gradients_are_finite(tmp_path):
    model = Net()
    optimizer, scaler = adam(model), torch.amp.GradScaler(DEVICE, init_scale=2)
    before = [weight.clone() for weight in model.parameters()]
    with recording(tmp_path, optimizer, on_nonfinite="skip"):
        scaler.scale(plain_loss(model, 0) + NAN).backward()
        scaler.step(optimizer)
        scaler.update()
    assert all(map(torch.equal, model.parameters(), before))


def test_replays_are_few_however_many_steps_are_bad(tmp_path, capsys):
    calls = itertools.count(1)
    model = Net(lambda hidden, is_bad: next(calls) and root_of_zero(hidden, is_bad))
    optimizer = adam(model)
    with recording(tmp_path, optimizer, on_nonfinite="skip"):
        train(model, optimizer, lambda model, step: plain_loss(model, BAD_STEP * (step % 2)), steps=40)
    assert next(calls) - 1 == 40 + 3
    assert capsys.readouterr().err.count("gradtool: step") == 3 + 1
    assert len(lines_in(tmp_path, "incident")) == 20


def test_skipping_every_update_is_told(tmp_path, capsys):
    def loss_of(model, step):
        return plain_loss(model, min(step, BAD_STEP))

    model = Net(root_of_zero)
    optimizer = adam(model)
    with recording(tmp_path, optimizer, on_nonfinite="skip"):
        train(model, optimizer, loss_of, steps=BAD_STEP + 15)
    assert f"step {BAD_STEP + 9}: 10 updates in a row have been skipped" in capsys.readouterr().err
    assert "and 14 later ones. No update was made after it." in gradtool.diagnose(tmp_path).verdict.evidence


@pytest.mark.parametrize(
    ("fault", "is_symptom"), [(lambda x: (0 * x).log(), False), (lambda x: (99 + x).exp(), True)]
)
def test_only_an_overflow_is_surely_a_symptom_of_a_divergence(tmp_path, fault, is_symptom):
    def loss_of(model, step):
        loss = 0.01 * plain_loss(model, 0) + (0.9**step if step < 25 else step - 24)
        return loss + fault(loss) if step >= 40 else loss

    model = Net()
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        train(model, optimizer, loss_of, steps=45)
    verdict = gradtool.diagnose(tmp_path).verdict
    assert verdict.kind == "diverged" and verdict.origin.phase == "forward"
    assert ("is a symptom" in verdict.evidence, "log_softmax" in verdict.advice) == (
        is_symptom,
        not is_symptom,
    )


def test_following_an_input_back_warns_of_nothing(tmp_path):
    def loss_of(model, step):
        return plain_loss(model, step) * torch.arange(1.0 if step == BAD_STEP else 2.0).std()

    with pytest.warns(UserWarning, match="degrees of freedom") as caught:
        assert verdict_of(tmp_path, Net(), loss_of).origin.cause == "one_value"
    assert len(caught) == 1


def test_the_saved_batch_and_rng_give_the_step_again(tmp_path):
    model, losses = Net(root_of_zero), []
    optimizer = adam(model)
    with pytest.raises(gradtool.NonfiniteError), recording(tmp_path, optimizer, on_nonfinite="stop"):
        train(model, optimizer, record=lambda step, loss: losses.append(loss.item()))
    with safe_open(tmp_path / lines_in(tmp_path, "incident")[0]["batch"], "pt") as file:
        # A mapped tensor is not aligned as torch's own are, and some CPUs' matrix products round by alignment.
        saved = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        assert json.loads(file.metadata()["gradtool_batch"])["step"] == BAD_STEP
    torch.set_rng_state(saved["rng.cpu"])
    if DEVICE != "cpu":
        getattr(torch, DEVICE).set_rng_state(saved[f"rng.{DEVICE}"])
    saved = {name: tensor.to(DEVICE) for name, tensor in saved.items()}
    logits = model(saved["x"], saved["is_bad"])
    assert nn.functional.cross_entropy(logits, saved["cross_entropy.target"]).item() == losses[-1]


@pytest.mark.parametrize(
    ("options", "kept"), [({}, True), ({"save_batch": False}, False), ({"budget_bytes": 2000}, False)]
)
@pytest.mark.filterwarnings("ignore:.*budget_bytes")
def test_a_spike_s_batch_is_saved_too_unless_it_is_private_or_too_large(tmp_path, options, kept):
    model = Net()
    optimizer = adam(model)
    with recording(tmp_path, optimizer, **options):
        train(
            model, optimizer, lambda model, step: plain_loss(model, step) * (50 if step == 8 else 1), steps=10
        )
    saved = list(tmp_path.glob("gradtool-batches/*.safetensors"))
    assert [path.name for path in saved] == ["step_8.spike.safetensors"] * kept
    assert not kept or torch.equal(gradtool.load_grads(saved[0])["x"], batch(8)[0].cpu())


def test_every_format_shows_the_origin(cli, tmp_path):
    run = tmp_path / "run"
    origin = verdict_of(run, Net(root_of_zero)).origin
    shown = cli.json("diagnose", run, code=1)["verdict"]["origin"]
    assert {key: shown[key] for key in ("phase", "op", "module", "file", "line", "reproduced")} == {
        "phase": "backward",
        "op": "sqrt",
        "module": "middle",
        "file": origin.file,
        "line": origin.line,
        "reproduced": True,
    }
    assert shown["inputs"][0]["zeros"] == 8
    row = next(csv.DictReader(io.StringIO(cli("diagnose", run, "--format", "csv").out)))
    assert list(row)[-1] == "origin" and json.loads(row["origin"]) == shown
    line = f"loops.py:{origin.line}  return distance.sqrt()"
    assert line in cli("diagnose", run, "--html", tmp_path / "page.html").out
    assert line in (tmp_path / "page.html").read_text().replace("<wbr>", "")
    assert len(cli.json("timeline", run)["steps"]) == STEPS


def test_an_abandoned_attempt_s_origin_is_not_the_next_one_s(cli, tmp_path):
    verdict_of(tmp_path, Net(log_of_zero))
    model = Net()
    with gradtool.Recorder(model, tmp_path) as recorder:
        train(model, adam(model), record=recorder.record)
    assert cli.json("diagnose", tmp_path)["verdict"]["origin"] is None


def test_a_damaged_incident_is_skipped(cli, tmp_path):
    verdict_of(tmp_path, Net(root_of_zero))
    journal = tmp_path / "gradtool-journal.jsonl"
    journal.write_text(journal.read_text().replace('"phase":"backward"', '"phase":7'))
    outcome = cli("diagnose", tmp_path, "--format", "json")
    assert outcome.json["verdict"]["origin"] is None and "1 cut or damaged line" in outcome.err


def test_a_step_that_raises_in_its_replay_leaves_no_trace(tmp_path):
    outcomes = []
    for is_recorded in (False, True):
        seen = iter(range(STEPS))

        def once(hidden, is_bad, seen=seen):
            if is_bad.any() and next(seen):
                raise OSError("not twice")
            return root_of_zero(hidden, is_bad)

        model = Net(once)
        optimizer = adam(model)
        if is_recorded:
            recorded_by("hooks", tmp_path, model, optimizer)
        else:
            train(model, optimizer)
        outcomes.append(bits(model, optimizer))
    assert outcomes[0] == outcomes[1]
    assert gradtool.diagnose(tmp_path).verdict.origin.obstacle == "raised"


@pytest.mark.parametrize("way", ["hooks", "record"])
def test_a_fault_of_its_own_warns_once_even_where_warnings_raise(tmp_path, capsys, monkeypatch, way):
    monkeypatch.setattr("gradtool.recorder.stacks.plain.named_gradients", lambda *_: 1 / 0)
    model = Net()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        recorded_by(way, tmp_path, model, adam(model))
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


def test_two_recorders_share_one_replay_and_one_alarm(tmp_path, capsys):
    model = Net(root_of_zero)
    optimizer = adam(model)
    with recording(tmp_path / "hooks", optimizer):
        recorded_by("record", tmp_path / "record", model, optimizer)
    assert capsys.readouterr().err.count("born in") == 1
    for name in ("hooks", "record"):
        assert_born(gradtool.diagnose(tmp_path / name).verdict.origin, "backward", "sqrt")
