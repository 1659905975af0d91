"""Ordinary things that a script does, and that recording must not change."""

import gc
import queue
import tempfile
import threading
import time
import types
import warnings
from collections import OrderedDict
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradtool
from gradtool.recorder.process import process_hooks
from tests.recorder.devices import DEVICE, cpu_only
from tests.recorder.loops import (
    STEPS,
    Net,
    adam,
    batch,
    bits,
    lines_in,
    log_of_zero,
    plain_loss,
    recording,
    root_of_zero,
    train,
)

SHARED = types.SimpleNamespace(generator=None)


class Noisy(nn.Linear):
    calls = 0

    def noise(self):
        Noisy.calls += 1
        return SHARED.generator.random() + 1 / Noisy.calls

    def forward(self, x, generator, counts):
        counts["calls"] += 1
        return super().forward(x * self.noise() * generator.random() / counts["calls"])


def in_fp16(model, optimizer, call, steps=12):
    """Its first steps overflow, and are replayed."""
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**19)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = call(model).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**19


def test_state_that_a_replay_reaches_from_anywhere_is_put_back(tmp_path):
    def trained(is_recorded):
        torch.manual_seed(0)
        SHARED.generator, Noisy.calls = np.random.default_rng(0), 0
        model, generator, counts, hooked = Noisy(4, 1), np.random.default_rng(1), {"calls": 0}, []
        model.weight.register_hook(lambda gradient: hooked.append(1) or gradient / len(hooked))
        optimizer = adam(model)
        with recording(tmp_path, optimizer) if is_recorded else torch.enable_grad():
            in_fp16(model, optimizer, lambda model: model(torch.randn(8, 4), generator, counts))
        return bits(model, optimizer), counts, len(hooked), Noisy.calls

    assert trained(True) == trained(False)


@cpu_only
def test_other_threads_go_on_undisturbed_by_a_replay(tmp_path, capsys):
    other, batches, drawn, swapped = nn.Linear(4, 4), queue.Queue(3), [], []
    weight, is_replaying, has_served = other.weight, threading.Event(), threading.Event()

    def prefetch():
        for _ in range(6):
            drawn.append(np.random.random())
            batches.put(None)
            time.sleep(0.01)

    def serve():
        is_replaying.wait(60)
        other(torch.ones(4))
        swapped.append(other.weight is not weight)
        print("served")
        has_served.set()

    def middle(hidden, is_bad):
        if torch._C._len_torch_dispatch_stack():
            is_replaying.set()
            has_served.wait(60)
            print("replayed")
        else:
            batches.get()
        return log_of_zero(hidden, is_bad)

    np.random.seed(0)
    threads = [threading.Thread(target=job) for job in (prefetch, serve)]
    for thread in threads:
        thread.start()
    model = Net(middle)
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        train(model, optimizer)
    for thread in threads:
        thread.join()
    assert drawn == np.random.RandomState(0).random(6).tolist()
    assert (swapped, capsys.readouterr().out) == ([False], "served\n")


@cpu_only
def test_two_threads_that_train_end_the_recording(tmp_path):
    models = [Net(), Net()]
    optimizers, together = list(map(adam, models)), threading.Barrier(2)

    def trial(model, optimizer):
        train(model, optimizer, record=lambda *_: together.wait(60))

    threads = [threading.Thread(target=trial, args=pair) for pair in zip(models, optimizers, strict=True)]
    with pytest.warns(RuntimeWarning, match="several threads") as said, recording(tmp_path, *optimizers):
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(said) == 1
    assert all(optimizer.state[next(iter(optimizer.state))]["step"] == 6 for optimizer in optimizers)


def test_the_next_fold_s_overflow_does_not_stop_it(tmp_path):
    with recording(tmp_path, on_nonfinite="stop") as recorder:
        for _ in range(2):
            model = nn.Linear(4, 1)
            optimizer = adam(model)
            optimizer.cycle = optimizer
            recorder.note_optimizer(optimizer)
            in_fp16(model, optimizer, lambda model: model(torch.randn(8, 4)))
    assert len(lines_in(tmp_path, "figures")) == 24
    assert {line["incident"] for line in lines_in(tmp_path, "incident")} == {"overflow"}


@pytest.fixture
def recorded_model(tmp_path):
    model = Net()
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        train(model, optimizer, steps=2)
        yield model


def test_weights_can_be_swapped(recorded_model, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    recorded_model.load_state_dict(recorded_model.state_dict())
    assert recorded_model.double().last.weight.dtype == torch.float64


def test_an_evaluation_does_not_pile_up(recorded_model):
    recorded_model.last.weight.norm()
    with torch.no_grad():
        for _ in range(1500):
            recorded_model.last(torch.ones(8))
    assert len(process_hooks().tape.segment.calls) < 600


class Unpacks(nn.Linear):
    def forward(self, batch):
        return super().forward(batch.x)


def test_an_argument_that_takes_its_state_as_its_own(recorded_model):
    class Batch:
        def __setstate__(self, state):
            self.__dict__ = state

    given = Batch()
    given.x = torch.ones(4)
    assert Unpacks(4, 1)(given).shape == (1,)


def test_an_argument_is_not_finalised(recorded_model):
    class Context:
        def __del__(self):
            self.log.close()

    given = Context()
    with tempfile.TemporaryFile() as given.log:
        given.x = torch.ones(4)
        Unpacks(4, 1)(given)
        train(recorded_model, adam(recorded_model), steps=2)
        gc.collect()
        assert not given.log.closed


def test_a_test_for_nan_adds_no_operation(recorded_model):
    def part(x):
        loss = recorded_model.last(x).square().mean()
        assert not torch.isnan(loss)
        return loss.exp()

    checkpoint(part, torch.ones(2, 8), use_reentrant=False).backward()
    assert torch.isnan(torch.empty(1, device="meta")).is_meta
    assert "isnan" in torch.fx.symbolic_trace(lambda x: torch.isnan(x)).code


def test_skipping_the_first_step_spares_the_running_statistics(tmp_path):
    def spoiled_at_first(model, step):
        x, is_bad, labels = batch(step)
        return nn.functional.cross_entropy(model(x / step, is_bad), labels)

    model = Net()
    optimizer = adam(model)
    with recording(tmp_path, optimizer, on_nonfinite="skip"):
        train(model, optimizer, spoiled_at_first)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert gradtool.diagnose(tmp_path).findings[0].step == 0


def test_a_replay_within_a_loop_over_the_parameters(tmp_path):
    model = Net(root_of_zero)
    for module in model.modules():  # as in torch 2.4
        module._parameters = OrderedDict(module._parameters)
    with recording(tmp_path, adam(model)):
        for step in range(STEPS):
            model.zero_grad()
            plain_loss(model, step).backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
    assert gradtool.diagnose(tmp_path).verdict.origin.op == "sqrt"


@cpu_only
@pytest.mark.usefixtures("nothing_compiled")
@pytest.mark.parametrize("has_compiled", [False, True])
def test_torchs_warnings_name_the_lines_that_they_would_without_gradtool(tmp_path, has_compiled):
    if has_compiled:
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))

    def warned(context):
        model = nn.Linear(4, 1)
        with warnings.catch_warnings(record=True) as caught, context(optimizer := adam(model)):
            warnings.simplefilter("default")
            for _ in range(3):
                output = model(torch.ones(3, 4))
                loss = nn.functional.mse_loss(output, torch.ones(3))  # warns from Python
                output[:1].std()  # warns from C++
                output[:1].std()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return [(warning.filename, warning.lineno, str(warning.message)) for warning in caught]

    expected = warned(nullcontext)
    assert len(expected) == 3 and warned(partial(recording, tmp_path)) == expected


@cpu_only
def test_the_script_s_warning_filters_see_its_own_module(tmp_path):
    model = nn.Linear(4, 1)
    with warnings.catch_warnings(), recording(tmp_path, adam(model)):
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="target size"):
            nn.functional.mse_loss(model(torch.ones(3, 4)), torch.ones(3))
        warnings.filterwarnings("ignore", module=__name__)
        nn.functional.mse_loss(model(torch.ones(3, 4)), torch.ones(3))
