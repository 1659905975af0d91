"""However the loop is written, the line is found, and the run goes bit for bit as it would without gradtool."""

import gc
import random
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradtool
from gradtool.recorder.process import process_hooks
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
)
from tests.support import NAN

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def finish(model, *optimizers):
    """Bad gradients are zeroed, so that the weights after the replay can show a difference."""
    for weight in model.parameters():
        if weight.grad is not None:
            weight.grad.nan_to_num_(0, 0, 0)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def plain(model, optimizers):
    for step in range(STEPS):
        plain_loss(model, step).backward()
        finish(model, *optimizers)


def accumulating(model, optimizers):
    for step in range(STEPS):
        for part in (100 + step, step, 200 + step):
            (plain_loss(model, part) / 3).backward()
        finish(model, *optimizers)


def autocast(model, optimizers):
    for step in range(STEPS):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = plain_loss(model, step)
        loss.backward()
        finish(model, *optimizers)


def checkpointed(is_reentrant):
    def loop(model, optimizers):
        for step in range(STEPS):
            x, is_bad, labels = batch(step)
            hidden = checkpoint(model.middle, model.first(x), is_bad, use_reentrant=is_reentrant)
            F.cross_entropy(model.last(hidden), labels).backward()
            finish(model, *optimizers)

    return loop


def checkpointed_within(is_reentrant):
    def loop(model, optimizers):
        def forward(x, is_bad):
            return model.last(checkpoint(model.middle, model.first(x), is_bad, use_reentrant=is_reentrant))

        model.forward = forward
        plain(model, optimizers)

    return loop


def compiled_module(model, optimizers):
    plain(torch.compile(model, backend="aot_eager"), optimizers)


def compiled_in_place(model, optimizers):
    model.compile(backend="aot_eager")
    plain(model, optimizers)


def compiled_function(model, optimizers):
    loss_of = torch.compile(
        lambda x, is_bad, labels: F.cross_entropy(model(x, is_bad), labels), backend="aot_eager"
    )
    for step in range(STEPS):
        loss_of(*batch(step)).backward()
        finish(model, *optimizers)


def compiled_step(model, optimizers):
    @torch.compile(backend="aot_eager")
    def one_step(x, is_bad, labels):
        F.cross_entropy(model(x, is_bad), labels).backward()
        finish(model, *optimizers)

    for step in range(STEPS):
        one_step(*batch(step))


def noisy(model, optimizers):
    noise = model.first.register_forward_hook(lambda *call: call[2] * (random.random() + np.random.rand()))
    generator = torch.Generator().manual_seed(1)
    random.seed(0), np.random.seed(0)
    for step in range(STEPS):
        x, is_bad, labels = batch(step)
        logits = F.dropout(model(x, is_bad), 0.1) + torch.randn(5, 3, generator=generator, device="cpu").to(
            DEVICE
        )
        F.cross_entropy(logits, labels).backward()
        finish(model, *optimizers)
    noise.remove()


def with_evaluation(model, optimizers):
    for step in range(STEPS):
        plain_loss(model, step).backward()
        finish(model, *optimizers)
        with torch.no_grad():
            model.eval()
            assert [plain_loss(model, BAD_STEP) for _ in range(12)]
            model.train()


def with_closure(model, optimizers):
    def closure():
        loss = plain_loss(model, step)
        loss.backward()
        finish(model)
        return loss

    for step in range(STEPS):  # noqa: B007
        optimizers[0].step(closure)
        optimizers[0].zero_grad()


def with_penalty(model, optimizers):
    for step in range(STEPS):
        x, is_bad, labels = batch(step)
        (slope,) = torch.autograd.grad(model.first(x.requires_grad_()).square().sum(), x, create_graph=True)
        (F.cross_entropy(model(x, is_bad), labels) + slope.square().mean()).backward()
        finish(model, *optimizers)


def with_attack(model, optimizers):
    for step in range(STEPS):
        x, is_bad, labels = batch(step)
        F.cross_entropy(model(x.requires_grad_(), is_bad & False), labels).backward()
        x = (x + 0.1 * x.grad.sign()).detach()
        model.zero_grad()
        F.cross_entropy(model(x, is_bad), labels).backward()
        finish(model, *optimizers)


def by_hand(model, optimizers):
    for step in range(STEPS):
        plain_loss(model, step).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad.nan_to_num(0, 0, 0)
                weight.grad.zero_()


def one_optimizer(model):
    return [adam(model)]


def two_optimizers(model):
    return [adam(model.first), torch.optim.SGD(model.last.parameters(), lr=0.1)]


LOOPS = {
    **{
        loop.__name__: (loop, one_optimizer)
        for loop in (
            *(plain, accumulating, autocast, noisy, with_evaluation, with_closure, with_penalty, with_attack),
            *(compiled_module, compiled_in_place, compiled_function, compiled_step),
        )
    },
    **{f"checkpointed_{flag}": (checkpointed(flag), one_optimizer) for flag in (False, True)},
    **{f"checkpointed_within_{flag}": (checkpointed_within(flag), one_optimizer) for flag in (False, True)},
    "two_optimizers": (plain, two_optimizers),
    "by_hand": (by_hand, lambda model: []),
}


@pytest.mark.parametrize(("middle", "phase"), [(root_of_zero, "backward"), (log_of_zero, "forward")])
@pytest.mark.parametrize("name", LOOPS)
def test_the_line_is_found_and_no_bit_changes(tmp_path, name, middle, phase):
    loop, optimizers_of = LOOPS[name]
    outcomes = []
    for is_recorded in (False, True):
        torch.compiler.reset()
        model = Net(middle)
        optimizers = optimizers_of(model)
        with recording(tmp_path, *optimizers) if is_recorded else nullcontext():
            loop(model, optimizers)
        outcomes.append(bits(model, *optimizers))
    assert outcomes[0] == outcomes[1]
    verdict = gradtool.diagnose(tmp_path).verdict
    assert (verdict.kind, verdict.step) == (f"nan_{phase}", BAD_STEP)
    assert_born(verdict.origin, phase)
    assert [line["step"] for line in lines_in(tmp_path, "figures")] == list(range(STEPS))


def test_the_loss_the_rate_and_the_norm_before_clipping_are_found(tmp_path):
    model, seen = Net(), []
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with recording(tmp_path, optimizer):
        for step in range(STEPS):
            losses = [plain_loss(model, part) / 2 for part in (step, 100 + step)]
            for loss in losses:
                loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            seen += [sum(losses).item(), schedule.get_last_lr()[0], norm.item()]
            optimizer.step(), schedule.step(), optimizer.zero_grad()
    recorded = [line[key] for line in lines_in(tmp_path, "figures") for key in ("loss", "lr", "norm")]
    assert recorded == pytest.approx(seen, rel=1e-6)


@pytest.mark.parametrize("critic_turns", [1, 3])
def test_a_gan_s_two_updates_are_one_step(tmp_path, critic_turns):
    generator, critic = Net(root_of_zero), nn.Sequential(nn.Linear(3, 1))
    optimizers = adam(critic), adam(generator)
    with recording(tmp_path, *optimizers):
        for step in range(STEPS):
            fake = generator(*batch(step)[:2])
            for _ in range(critic_turns):
                optimizers[0].zero_grad()
                F.softplus(critic(fake.detach())).mean().backward()
                optimizers[0].step()
            optimizers[1].zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            finish(generator, optimizers[1])
    verdict = gradtool.diagnose(tmp_path).verdict
    assert_born(verdict.origin, "backward", "sqrt")
    assert (verdict.step, verdict.origin.module) == ((BAD_STEP + 1) * critic_turns - 1, "middle")
    assert [line["step"] for line in lines_in(tmp_path, "figures")] == list(range(STEPS * critic_turns))
    assert (tmp_path / f"step_{verdict.step}.safetensors").exists()


def test_a_loss_that_is_written_in_the_loop(tmp_path):
    model = Net()
    optimizer = adam(model)

    def loss_of(model, step):
        x, is_bad, _ = batch(step)
        out = model(x, is_bad)
        distance = (out - out.detach() * is_bad[:, None]).square().sum(1)
        return distance.sqrt().mean()  # born

    with recording(tmp_path, optimizer):
        train(model, optimizer, loss_of)
    origin = gradtool.diagnose(tmp_path).verdict.origin
    assert_born(origin, "backward", "sqrt")
    assert (origin.module, origin.samples) == (None, (2,))


def test_a_loss_that_a_module_leaves_in_an_attribute(tmp_path):
    class Gate(nn.Linear):
        def forward(self, x, is_bad):
            self.calls += 1
            self.seen.append(len(x))
            y = super().forward(x)
            self.penalty = ((y.square() + 1) * ~is_bad[:, None]).sqrt().mean()  # born
            return y

    model = Gate(4, 3)
    model.calls, model.seen = 0, []
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        train(model, optimizer, lambda model, step: plain_loss(model, step) + model.penalty)
    assert_born(gradtool.diagnose(tmp_path).verdict.origin, "backward", "sqrt")
    assert (model.calls, len(model.seen)) == (STEPS, STEPS)


@pytest.mark.parametrize("guard", ["item", "isnan", "distribution", "clip"])
def test_a_script_that_gives_up_is_explained(tmp_path, guard):
    model = Net(lambda hidden, is_bad: log_of_zero(hidden, is_bad) * 0)
    optimizer = adam(model)
    with pytest.raises((ValueError, RuntimeError)), recording(tmp_path, optimizer):
        for step in range(STEPS):
            out = model(*batch(step)[:2])
            loss = (
                -torch.distributions.Normal(out, 1, guard == "distribution").log_prob(torch.zeros(3)).mean()
            )
            if (guard == "item" and np.isnan(loss.item())) or (guard == "isnan" and torch.isnan(loss)):
                raise ValueError("giving up")
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
            finish(model, optimizer)
    verdict = gradtool.diagnose(tmp_path).verdict
    assert (verdict.kind, verdict.step) == ("nan_forward", BAD_STEP)
    assert_born(verdict.origin, "forward", "log")


def test_another_error_is_not_put_down_to_a_harmless_nan(tmp_path):
    model = Net(lambda hidden, _: torch.where((hidden * NAN).isnan(), hidden, 0))
    optimizer = adam(model)
    with pytest.raises(RuntimeError), recording(tmp_path, optimizer):
        train(model, optimizer)
        model(*batch(0)[:2]) @ torch.ones(7)
    assert not lines_in(tmp_path, "incident")


def test_models_one_after_another_are_attempts_and_are_freed(tmp_path):
    with recording(tmp_path) as recorder:
        for middle in (root_of_zero, lambda hidden, _: hidden):
            model = Net(middle)
            optimizer = adam(model)
            recorder.note_optimizer(optimizer)
            train(model, optimizer)
            trained = weakref.ref(model)
            del model, optimizer
            gc.collect(), gc.collect()
            assert trained() is None
    with pytest.warns(UserWarning, match="go back"):
        diagnosis = gradtool.diagnose(tmp_path)
    assert (diagnosis.verdict.origin, [one.kind for one in diagnosis.findings]) == (None, ["abandoned"])


def test_a_new_optimizer_for_the_same_model_counts_on(tmp_path):
    model = Net()
    with recording(tmp_path) as recorder:
        for part in (model.last, model):
            optimizer = adam(part)
            recorder.note_optimizer(optimizer)
            train(model, optimizer)
    assert [line["step"] for line in lines_in(tmp_path, "figures")] == list(range(2 * STEPS))


def test_a_model_that_is_trained_beside_another_has_a_journal_of_its_own(tmp_path):
    model, probe = Net(), Net(root_of_zero)
    optimizer, probes = adam(model), adam(probe)
    with recording(tmp_path, optimizer) as recorder:
        train(model, optimizer)
        recorder.note_optimizer(probes)
        train(probe, probes)
        train(model, optimizer)
    assert [line["step"] for line in lines_in(tmp_path, "step")] == list(range(2 * STEPS))
    assert gradtool.diagnose(tmp_path / "model_2").verdict.step == BAD_STEP


def test_no_batch_or_activation_outlives_its_step(tmp_path):
    model, kept, total = Net(), [], 0
    optimizers = two_optimizers(model)
    model.middle.register_forward_hook(lambda *call: kept.append(weakref.ref(call[2])))
    with recording(tmp_path, *optimizers):
        for step in range(20):
            x, is_bad, labels = batch(step)
            kept.append(weakref.ref(x))
            loss = F.cross_entropy(model(x, is_bad), labels)
            loss.backward()
            total = total + loss.detach()
            finish(model, *optimizers)
        assert not any(tensor() is not None for tensor in kept[:-6])


def test_torch_is_left_as_it_was(tmp_path):
    def state():
        patched = nn.Module._call_impl, torch.autograd.backward, torch.compile, torch.amp.GradScaler.step
        return *patched, torch._C._len_torch_function_stack()

    gc.collect()
    process_hooks().uninstall_if_unused()  # recorders that other tests left open are gone now
    before, model = state(), Net(root_of_zero)
    with gradtool.Recorder(model, tmp_path) as recorder:
        train(model, adam(model), record=recorder.record)
        assert state() != before
    assert state() == before
    assert_born(gradtool.diagnose(tmp_path).verdict.origin, "backward", "sqrt")


@pytest.mark.parametrize("is_during", [False, True])
@pytest.mark.parametrize("loop", [compiled_in_place, compiled_function])
def test_a_library_may_wrap_compile_before_a_later_recorder(tmp_path, monkeypatch, loop, is_during):
    """As Lightning does when it is imported."""
    monkeypatch.setattr(torch, "compile", torch.compile)  # so that it is put back
    with gradtool.Recorder(Net(root_of_zero), tmp_path / "earlier"):
        patched = torch.compile
    wrapped = patched if is_during else torch.compile
    torch.compile = theirs = lambda *args, **kwargs: wrapped(*args, **kwargs)
    torch.compiler.reset()
    model = Net(root_of_zero)
    optimizers = one_optimizer(model)
    with recording(tmp_path / "later", *optimizers):
        loop(model, optimizers)
    assert_born(gradtool.diagnose(tmp_path / "later").verdict.origin, "backward", "sqrt")
    assert torch.compile is theirs


def test_assigned_gradients_are_measured_before_the_clip(tmp_path):
    model, norms = Net(), []
    with recording(tmp_path, optimizer := adam(model)):
        for step in range(STEPS):
            gradients = torch.autograd.grad(plain_loss(model, step), list(model.parameters()))
            for weight, gradient in zip(model.parameters(), gradients, strict=True):
                weight.grad = gradient
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
            optimizer.step()
    steps = gradtool.load_run(tmp_path).steps()
    assert steps["step"] == list(range(STEPS)) and steps["grad_norm"] == pytest.approx(norms, rel=1e-5)


def assign_and_clip(model, loss):
    weights = list(model.parameters())
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.grad = gradient
    return nn.utils.clip_grad_norm_(weights, 0.01).item()


def test_assigned_gradients_that_are_skipped_do_not_replace_the_next_step_s(tmp_path):
    model, norms = Net(), []
    with recording(tmp_path, optimizer := adam(model)):
        for step in range(STEPS):
            norm = assign_and_clip(model, plain_loss(model, step) * (1e4 if step == 3 else 1))
            if step != 3:
                norms.append(norm)
                optimizer.step()
            optimizer.zero_grad()
    assert gradtool.load_run(tmp_path).steps()["grad_norm"] == pytest.approx(norms, rel=1e-5)


def test_a_sum_of_gradients_that_are_clipped_one_by_one_is_measured_at_the_update(tmp_path):
    model, norms = Net(), []
    with recording(tmp_path, optimizer := adam(model)):
        for step in range(STEPS):
            parts = []
            for sample in range(3):
                assign_and_clip(model, plain_loss(model, step + sample))
                parts.append([weight.grad for weight in model.parameters()])
            for weight, *gradients in zip(model.parameters(), *parts, strict=True):
                weight.grad = sum(gradients)
            norms.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm().item())
            optimizer.step()
            optimizer.zero_grad()
    assert gradtool.load_run(tmp_path).steps()["grad_norm"] == pytest.approx(norms, rel=1e-5)
    assert gradtool.diagnose(tmp_path).verdict.kind != "miswired"
