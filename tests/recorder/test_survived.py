"""A NaN that the script survives is announced at once, and its step is not run again before the script ends."""

import gc
import json
import math
import os
import queue
import stat
import weakref
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradtool
from gradtool.recorder import exit_replays, folder
from gradtool.recorder.hooks import events, private
from tests.recorder.devices import DEVICE, cpu_only
from tests.recorder.loops import (
    BAD_STEP,
    STEPS,
    Net,
    adam,
    assert_born,
    batch,
    lines_in,
    log_of_zero,
    plain_loss,
    recording,
    root_of_zero,
    train,
)


class Counted:
    """A middle for `Net` that counts its calls where no sandbox reaches."""

    def __init__(self, middle):
        self.middle, self.calls = middle, queue.SimpleQueue()

    def __call__(self, hidden, is_bad):
        self.calls.put(None)
        return self.middle(hidden, is_bad)


def checks_its_loss(model, optimizer, loss):
    if loss.isfinite():
        loss.backward(), optimizer.step()


def checks_its_norm(model, optimizer, loss):
    loss.backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
        optimizer.step()


def cleans_its_gradients(model, optimizer, loss):
    loss.backward()
    for weight in model.parameters():
        weight.grad.nan_to_num_(0, 0, 0)
    optimizer.step()


def leaves_it_to_the_optimizer(model, optimizer, loss):
    loss.backward(), optimizer.step()


class Careful(torch.optim.SGD):
    def step(self):
        if all(weight.grad.isfinite().all() for weight in self.param_groups[0]["params"]):
            super().step()


def surviving(model, optimizer, finish, steps=STEPS, loss_of=plain_loss):
    for step in range(steps):
        optimizer.zero_grad()
        finish(model, optimizer, loss_of(model, step))


def origin_in(path):
    diagnosis = gradtool.diagnose(path)
    return next(one.origin for one in (diagnosis.verdict, *diagnosis.findings) if one.origin)


@pytest.mark.parametrize(
    "finish", [checks_its_loss, checks_its_norm, cleans_its_gradients, leaves_it_to_the_optimizer]
)
@pytest.mark.parametrize(("replay", "during", "in_all"), [("auto", 0, 1), ("always", 1, 1), ("never", 0, 0)])
def test_when_the_step_is_run_again(tmp_path, capsys, finish, replay, during, in_all):
    model = Net(counted := Counted(log_of_zero))
    optimizer = Careful(model.parameters(), lr=0.1)
    with recording(tmp_path, optimizer, replay=replay):
        surviving(model, optimizer, finish)
        assert counted.calls.qsize() == STEPS + during
        assert capsys.readouterr().err.count(f"gradtool: step {BAD_STEP}: ") == 1
    assert counted.calls.qsize() == STEPS + in_all
    if in_all:
        assert_born(origin_in(tmp_path), "forward", "log")
    else:
        assert origin_in(tmp_path).obstacle == "never"


def test_the_step_that_the_script_ends_on_gets_its_line_however_many_came_before(tmp_path):
    model = Net(root_of_zero)
    with recording(tmp_path, optimizer := Careful(model.parameters(), lr=0.1)) as recorder:
        surviving(
            model,
            optimizer,
            leaves_it_to_the_optimizer,
            12,
            lambda _, at: plain_loss(model, at % 2 * BAD_STEP),
        )
        recorder.handle(events.TrainingEnded(is_exiting=True))
    verdict = gradtool.diagnose(tmp_path).verdict
    assert verdict.step == 11
    assert_born(verdict.origin, "backward", "sqrt")


def test_the_replay_at_the_end_has_that_step_s_weights_variables_and_batch(tmp_path):
    class Shifted(nn.Linear):
        def forward(self, x):
            return (super().forward(x) - at_bad_step[0] + (step != BAD_STEP)).sum().abs().log()  # born

    model, x, at_bad_step = Shifted(4, 1), torch.zeros(4), [0]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with recording(tmp_path, optimizer):
        for step in range(STEPS):
            x.copy_(batch(step)[0][0])
            at_bad_step[0] = F.linear(x, model.weight, model.bias).item()
            optimizer.zero_grad()
            checks_its_loss(model, optimizer, model(x))
    assert_born(origin_in(tmp_path), "forward", "log")
    assert step == STEPS - 1


@pytest.mark.parametrize("survives", [False, True])
def test_a_model_that_is_too_large_to_copy(tmp_path, monkeypatch, survives):
    monkeypatch.setattr(exit_replays, "MOST_BYTES", 0)
    model = Net(counted := Counted(root_of_zero))
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        surviving(model, optimizer, cleans_its_gradients if survives else leaves_it_to_the_optimizer)
        assert counted.calls.qsize() == STEPS + (not survives)
    assert_born(origin_in(tmp_path), "backward", "sqrt")


def test_a_large_model_is_let_go_when_the_script_builds_another(tmp_path, monkeypatch):
    monkeypatch.setattr(exit_replays, "MOST_BYTES", 0)
    with gradtool.Recorder(model := Net(log_of_zero), tmp_path) as recorder:
        surviving(model, adam(model), checks_its_loss)
    trained = weakref.ref(model)
    del model, recorder
    nn.Linear(1, 1)
    gc.collect()
    assert trained() is None


def test_a_loss_that_stays_nonfinite_is_explained_while_the_script_runs(tmp_path):
    model = Net(log_of_zero)
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        surviving(
            model, optimizer, checks_its_loss, 60, lambda model, step: plain_loss(model, min(step, BAD_STEP))
        )
        assert lines_in(tmp_path, "incident")[-1]["origin"]["op"] == "log"


def test_a_fatal_nan_is_explained_however_many_were_survived(tmp_path):
    model = Net(log_of_zero)
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        surviving(
            model,
            optimizer,
            checks_its_norm,
            21,
            lambda model, step: plain_loss(model, BAD_STEP * (step % 2)),
        )
        train(model, optimizer)
        assert_born(gradtool.diagnose(tmp_path).verdict.origin, "forward", "log")


def test_the_last_of_bad_steps_in_a_row_is_explained_if_it_reaches_the_weights(tmp_path):
    model = Net(log_of_zero)
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        for step in range(STEPS):
            x, is_bad, labels = batch(step)
            x = x * (torch.nan if step in (BAD_STEP - 2, BAD_STEP - 1) else 1)
            optimizer.zero_grad(), F.cross_entropy(model(x, is_bad), labels).backward()
            if x.isfinite().all():
                optimizer.step()
    origins = {line["step"]: line["origin"] for line in lines_in(tmp_path, "incident")}
    assert (origins[BAD_STEP - 2]["phase"], origins[BAD_STEP]["op"]) == ("input", "log")


@pytest.mark.parametrize("earlier", [(), (2, 4, 6, 8)])
def test_a_script_that_gives_up_after_some_skips_in_a_row(tmp_path, earlier):
    model, skips = Net(log_of_zero), 0
    optimizer = adam(model)
    with pytest.raises(RuntimeError), recording(tmp_path, optimizer):
        for step in range(20):
            loss = plain_loss(model, BAD_STEP * (step in earlier or step >= 12))
            skips = 0 if loss.isfinite() else skips + 1
            if skips == 5:
                raise RuntimeError("too many")
            if not skips:
                optimizer.zero_grad(), loss.backward(), optimizer.step()
    verdict = gradtool.diagnose(tmp_path).verdict
    assert (verdict.kind, verdict.step) == ("nan_forward", 12 - len(earlier))
    assert_born(verdict.origin, "forward", "log")


def test_a_nan_after_a_rollback_is_the_verdict(tmp_path):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with recording(tmp_path, optimizer):
        for step in range(12):
            optimizer.param_groups[0]["lr"] = torch.inf if step in (4, 9) else 0.1
            train(model, optimizer, lambda *_, step=step: model(batch(step)[0]).square().mean(), steps=1)
            if step == 4:
                model.load_state_dict(saved)
    verdict = gradtool.diagnose(tmp_path).verdict
    assert (verdict.kind, verdict.step, verdict.origin.cause) == ("nan_update", 9, "rate")


def test_a_metric_that_is_nan_is_no_loss_though_it_has_a_graph(tmp_path, capsys):
    model = Net()
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        for step in range(3):
            train(model, optimizer, steps=2)
            x, is_bad, labels = batch(step)
            assert math.isnan(model(x, is_bad)[labels == 7].mean().item())
    assert not lines_in(tmp_path, "incident") and not capsys.readouterr().err


def test_a_model_that_the_script_drops_is_freed_at_once(tmp_path):
    model, teacher = Net(), Net()
    optimizer, weight = adam(model), weakref.ref(teacher.last)
    with recording(tmp_path, optimizer):
        with torch.no_grad():
            teacher(*batch(0)[:2])
        del teacher
        assert weight() is None


def test_a_replay_that_waits_on_an_empty_queue_gives_up(tmp_path, monkeypatch):
    monkeypatch.setattr(exit_replays, "_STALL_SECONDS", 0.05)
    factors = queue.Queue()
    [factors.put(1) for _ in range(STEPS)]
    model = Net(lambda hidden, is_bad: log_of_zero(hidden * factors.get(), is_bad))
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        surviving(model, optimizer, checks_its_loss)
    assert origin_in(tmp_path).obstacle == "raised" and "no progress" in origin_in(tmp_path).error


def test_the_error_of_a_replay_is_kept_without_its_secret(tmp_path, capsys):
    calls = iter(range(STEPS))

    def fetching(hidden, is_bad):
        if next(calls, None) is None:
            raise ConnectionError("no answer from https://user:a1b2c3d4e5@store.example/scale")
        return log_of_zero(hidden, is_bad)

    model = Net(fetching)
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        surviving(model, optimizer, checks_its_loss)
    assert origin_in(tmp_path).error == "ConnectionError: no answer from https://***@store.example/scale"
    assert "a1b2c3d4e5" not in capsys.readouterr().err


def test_a_scaler_s_overflows_are_never_replayed(tmp_path, capsys):
    model = Net(counted := Counted(lambda hidden, _: hidden))
    optimizer, scaler = adam(model), torch.amp.GradScaler(DEVICE, init_scale=2.0**20, growth_interval=5)
    with recording(tmp_path, optimizer):
        for step in range(200):
            with torch.autocast(DEVICE, torch.float16):
                loss = plain_loss(model, step) * (100 if step % 30 == 29 else 1)
            optimizer.zero_grad(), scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
    assert sum(line["nonfinite"] > 0 for line in lines_in(tmp_path, "figures")) > 20
    assert (counted.calls.qsize(), capsys.readouterr().err) == (200, "")
    assert len(list(tmp_path.glob("step_*"))) <= 3


@pytest.mark.parametrize("period", [1, 3])
def test_a_bug_under_a_scaler_is_explained_once_no_scale_can_be_the_cause(tmp_path, period):
    def root(hidden, is_bad):
        return (hidden - hidden.detach() + ~is_bad).sqrt()  # born

    model = nn.Linear(4, 1)
    optimizer, scaler = adam(model), torch.amp.GradScaler(DEVICE, init_scale=2.0**4)
    with recording(tmp_path, optimizer):
        for step in range(20):
            x, is_bad, _ = batch(min(step, BAD_STEP + step % period))
            loss = root(model(x), is_bad[:, None]).mean()
            optimizer.zero_grad(), scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
    assert_born(gradtool.diagnose(tmp_path).verdict.origin, "backward", "sqrt")


@pytest.mark.parametrize("rows", [5, 200_000])
def test_a_replay_never_runs_on_overwritten_inputs(tmp_path, rows):
    seen = []
    model = nn.Sequential(nn.Embedding(9, 2).requires_grad_(False), nn.Linear(2, 9))
    model.register_forward_pre_hook(lambda _, given: seen.append(int(given[0].min())))
    optimizer = adam(model)

    def loss_of(model, step):
        ids = torch.randint(1, 9, (rows, 3)) * (step != BAD_STEP)
        logits = model(ids)
        ids[ids == 0] = -100
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())  # born

    with recording(tmp_path, optimizer):
        train(model, optimizer, loss_of)
    assert min(seen) == 0
    if rows == 5:
        assert_born(origin_in(tmp_path), "forward", "nll_loss")
    else:
        assert origin_in(tmp_path).obstacle == "changed"


@cpu_only
def test_a_forked_child_frees_no_batch(tmp_path):
    model, (reader, writer) = Net(), os.pipe()
    optimizer, parent = adam(model), os.getpid()
    with recording(tmp_path, optimizer):
        train(model, optimizer, steps=2)
        x, is_bad, labels = batch(2)
        weakref.finalize(x, lambda: os.getpid() == parent or os.write(writer, b"freed"))
        F.cross_entropy(model(x, is_bad), labels).backward(), optimizer.step()
        del x
        assert (
            len(list(torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")))
            == 4
        )
    os.close(writer)
    assert os.read(reader, 9) == b""
    os.close(reader)


def spiky(model, step):
    return plain_loss(model, step) * (50 if step % 25 == 24 else 1)


def test_a_sound_run_leaves_three_dumps_and_private_batches(tmp_path):
    model = Net()
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        train(model, optimizer, spiky, steps=200)
    dumps, batches = list(tmp_path.glob("step_*")), list(tmp_path.glob("gradtool-batches/*.safetensors"))
    assert len(dumps) == 3 and len(batches) <= 8
    assert {path.name.split(".")[0] for path in batches} >= {path.stem for path in dumps}
    assert {stat.S_IMODE(path.stat().st_mode) for path in batches} == {0o600}


@pytest.mark.parametrize("free", [[10**6], [10**12] * 150 + [0, 10**6], [10**5] * 50 + [0]])
def test_it_leaves_room_for_a_checkpoint(tmp_path, monkeypatch, free):
    """At first there is no room for a dump; or the script's own files take it later; or even the journal's."""
    readings = iter(free)
    usage = namedtuple("Usage", "free")
    monkeypatch.setattr(folder.shutil, "disk_usage", lambda _: usage(next(readings, free[-1])))
    model = Net()
    optimizer = adam(model)
    with pytest.warns(RuntimeWarning) as said, recording(tmp_path, optimizer):
        train(model, optimizer, spiky, steps=200)
    assert len(said) == 1 and "keep room for the script's checkpoints" in str(said[0].message)
    assert (len(lines_in(tmp_path, "figures")) == 200) == bool(free[-1])
    assert len(list(tmp_path.glob("step_*"))) == 2 * (free[0] == 10**12)


def test_without_replays_a_recorder_patches_nothing_and_still_skips(tmp_path):
    def state():
        return [
            vars(nn.Module)["_call_impl"],
            torch.autograd.backward,
            torch.compile,
            private.function_modes(),
        ]

    before, model = state(), Net(root_of_zero)
    with gradtool.Recorder(model, tmp_path, replay=False, on_nonfinite="skip") as recorder:
        train(model, adam(model), record=recorder.record)
        assert state() == before
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert [(line["step"], line["action"]) for line in lines_in(tmp_path, "incident")] == [(BAD_STEP, "skip")]
    assert json.dumps(lines_in(tmp_path, "figures")).count('"norm": "NaN"') == 1


def test_without_replays_the_loss_that_record_is_given_shows_the_phase(tmp_path, capsys):
    with gradtool.Recorder(model := Net(log_of_zero), tmp_path, replay=False) as recorder:
        train(model, adam(model), record=recorder.record)
    assert f"gradtool: step {BAD_STEP}: NaN in the loss" in capsys.readouterr().err
