"""NaNs that pass through what the tracer cannot see, and steps that are not a plain forward and backward."""

import csv
import gzip
import itertools
import math
import os
import subprocess
import sys
import tempfile

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradtool
from gradtool.recorder import exit_replays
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
    verdict_of,
)
from tests.support import INF, NAN, ROOT

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.fixture(params=[False, True], ids=["as_allocated", "filled_with_nan"])
def fresh_memory(request):
    torch.use_deterministic_algorithms(request.param, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def by_pointer(function, x):
    """As a Triton kernel does."""
    out = torch.empty_like(x)
    out.numpy()[...] = function(x.detach().numpy())
    return out


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return by_pointer(lambda values: 2 * values, x)

    @staticmethod
    def backward(context, gradient):
        return by_pointer(lambda values: 2 * values, gradient)


@cpu_only
@pytest.mark.parametrize(("middle", "phase"), [(log_of_zero, "forward"), (root_of_zero, "backward")])
def test_a_nan_that_passes_through_a_kernel_outside_torch(tmp_path, fresh_memory, middle, phase):
    model = Net(lambda hidden, is_bad: Doubling.apply(middle(Doubling.apply(hidden), is_bad)))
    assert_born(verdict_of(tmp_path, model).origin, phase)


@cpu_only
def test_a_nan_that_such_a_kernel_makes_is_not_put_down_to_a_harmless_one(tmp_path, fresh_memory):
    def middle(hidden, is_bad):
        hidden = hidden + torch.full_like(hidden, NAN).nan_to_num()
        out = torch.empty_like(hidden)  # born
        out.numpy()[...] = NAN if is_bad.any() else 1
        return hidden * out

    assert_born(verdict_of(tmp_path, Net(middle)).origin, "forward")


@torch.library.custom_op("gradtool_test::backward_into", mutates_args=["into"])
def backward_into(gradient: torch.Tensor, into: torch.Tensor) -> torch.Tensor:
    into.copy_(gradient)
    return torch.zeros_like(gradient)


@torch.library.custom_op("gradtool_test::attend", mutates_args=[])
def attend(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.clone(), F.pad(x.logsumexp(-1), (0, 3), value=INF)


class FlashLike(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        out, logsumexp = attend(x)
        context.save_for_backward(logsumexp)
        return out

    @staticmethod
    def backward(context, gradient):
        into = torch.empty_like(gradient)
        backward_into(gradient + 0 * context.saved_tensors[0].neg().exp().sum(), into)
        return into


def test_an_operation_that_mutates_returns_and_pads_with_inf(tmp_path, fresh_memory):
    model = Net(lambda hidden, is_bad: root_of_zero(FlashLike.apply(hidden), is_bad))
    assert_born(verdict_of(tmp_path, model).origin, "backward", "sqrt")


def partly_written(hidden, is_bad):
    rows = 3 if is_bad.any() else 5
    out = hidden.new_empty(5, 8)  # born
    out[:rows] = hidden[:rows]
    return out


def grouped(hidden, is_bad):
    ends = torch.tensor([2, 3 if is_bad.any() else 5], dtype=torch.int32)
    return torch._grouped_mm(hidden.detach(), torch.ones(2, 8, 8), offs=ends)  # born


@cpu_only
@pytest.mark.parametrize("experts", [partly_written, grouped])
def test_unwritten_rows_that_are_masked_too_late(tmp_path, experts):
    if experts is grouped and not hasattr(torch, "_grouped_mm"):
        pytest.skip("this torch has no grouped matmul")

    def middle(hidden, is_bad):
        is_routed = torch.arange(5)[:, None] < (3 if is_bad.any() else 5)
        return torch.where(is_routed, experts(hidden, is_bad) * hidden.sigmoid(), 0)

    model = Net(middle)
    optimizer = adam(model)

    def loss_of(model, step):  # only the step itself gets memory that holds NaN
        torch.use_deterministic_algorithms(True, warn_only=True)
        loss = plain_loss(model, step)
        torch.use_deterministic_algorithms(False)
        return loss

    with recording(tmp_path, optimizer):
        train(model, optimizer, loss_of)
    verdict = gradtool.diagnose(tmp_path).verdict
    assert_born(verdict.origin, "backward")
    assert "uninitialised memory" in verdict.evidence and verdict.advice.startswith("Mask the result")


def test_a_gradient_penalty_s_own_nan(tmp_path):
    def loss_of(model, step):
        x, is_bad, _ = batch(step)
        out = model(x.requires_grad_(), is_bad)
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return (slope * ~is_bad[:, None]).square().sum(1).sqrt().mean()  # born

    assert_born(verdict_of(tmp_path, Net(), loss_of).origin, "backward", "sqrt")


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_with_accumulation(tmp_path, is_reentrant):
    model = Net(lambda *given: checkpoint(root_of_zero, *given, use_reentrant=is_reentrant))
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        for step in range(STEPS):
            for part in (100, 200, step):
                (plain_loss(model, part) / 3).backward()
            optimizer.step(), optimizer.zero_grad()
    assert_born(gradtool.diagnose(tmp_path).verdict.origin, "backward", "sqrt")


@cpu_only
@pytest.mark.filterwarnings("ignore:flex_attention called")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_flex_attention(tmp_path, is_compiled):
    flex = pytest.importorskip("torch.nn.attention.flex_attention").flex_attention
    flex = torch.compile(flex, backend="eager") if is_compiled else flex

    def middle(hidden, is_bad):
        heads = hidden.detach().repeat(1, 2)[None, None]  # it has no backward on a CPU
        return log_of_zero(
            hidden + flex(heads, heads, heads, lambda score, *_: 2 * score)[0, 0, :, :8], is_bad
        )

    assert_born(verdict_of(tmp_path, Net(middle)).origin, "forward", "log")


class Scripted(nn.Linear):
    def forward(self, x, is_bad):
        return (F.linear(x, self.weight, self.bias).sigmoid() * ~is_bad[:, None]).log() * 0


@cpu_only
@pytest.mark.parametrize("way", ["script", "trace", "function"])
def test_torchscript(tmp_path, way):
    model, loss_of = Scripted(4, 3), plain_loss
    if way == "function":
        scripted = torch.jit.script(log_of_zero)
        model = Net()

        def loss_of(model, step):
            x, is_bad, _ = batch(step)
            return scripted(model(x, is_bad), is_bad[:, None]).mean()
    else:
        model = torch.jit.script(model) if way == "script" else torch.jit.trace(model, batch(0)[:2])
    weights = list(model.parameters())
    verdict = verdict_of(tmp_path, model, loss_of)
    assert (verdict.step, verdict.origin.op, verdict.origin.cause) == (BAD_STEP, "log", "log_of_zero")
    assert all(one is other for one, other in zip(weights, model.parameters(), strict=True))


def test_updates_with_no_backward_pass_in_python(tmp_path):
    """As a CUDA graph writes the gradients of the three warm-up steps again and again."""
    model = Net()
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        train(model, optimizer, steps=3)
        gradients = [weight.grad.data for weight in model.parameters()]
        for step in range(3, 55):
            for gradient in gradients:
                gradient.fill_(NAN if step == 50 else 0.25)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    verdict, lines = gradtool.diagnose(tmp_path).verdict, lines_in(tmp_path, "figures")
    assert (verdict.step, [line["step"] for line in lines]) == (50, list(range(55)))
    if hasattr(nn.utils, "get_total_norm"):
        assert lines[10]["norm"] == pytest.approx(math.sqrt(sum(map(torch.numel, gradients))) / 4)


@pytest.mark.skipif(DEVICE != "standin", reason="needs a device that can pretend to capture")
def test_nothing_waits_for_the_device_during_a_capture(tmp_path, monkeypatch):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with recording(tmp_path, optimizer):
        train(model, optimizer, steps=2)
        x, is_bad, labels = batch(2)
        with (
            monkeypatch.context() as patch,
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        ):
            patch.setattr(torch.standin, "is_current_stream_capturing", lambda: True)
            patch.setattr(torch.standin, "get_rng_state", None)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x, is_bad), labels)
            loss.isnan(), loss.backward(), optimizer.step()
    assert not {"aten::item", "aten::is_nonzero"} & {
        event.name for event in profile.events() if not event.cpu_parent
    }
    assert len(lines_in(tmp_path, "figures")) == 2


@pytest.mark.skipif(DEVICE != "standin", reason="needs two devices")
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_dropout_on_a_device_that_is_not_the_current_one(tmp_path, is_wrapped):
    class Sparse(nn.Linear):
        def forward(self, x):
            return F.dropout(super().forward(x).sigmoid(), 0.6).sum().log()  # born

    torch.manual_seed(0)
    model = Sparse(4, 4, device="standin:1")
    if is_wrapped:  # as DDP does, it moves inputs from the host
        model = nn.DataParallel(model.cpu()).to("standin:1")
        model.device_ids, model.forward = [1], lambda x: model.module(x.to("standin:1"))
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        train(
            model,
            optimizer,
            lambda *_: model(torch.ones(4, device="cpu" if is_wrapped else "standin:1")),
            steps=30,
        )
    assert_born(gradtool.diagnose(tmp_path).verdict.origin, "forward", "log")


def test_a_loss_that_is_0_by_design(tmp_path):
    """GRPO's first update on a rollout: the ratio is 1, and the advantages add up to 0."""
    model = Net()
    optimizer = adam(model)

    def loss_of(model, step):
        x, is_bad, _ = batch(step, bad_step=30)
        logs = model(x, is_bad).log_softmax(-1)[:, 0]
        rewards = x[:, 0] * (1 + step / 5)
        ratio = (logs - logs.detach() + 200 * is_bad).exp()  # born
        return -(torch.where(is_bad, 1, ratio) * (rewards - rewards.mean())).mean()

    with recording(tmp_path, optimizer):
        train(model, optimizer, loss_of, steps=40)
    verdict = gradtool.diagnose(tmp_path).verdict
    assert (verdict.kind, verdict.step) == ("nan_backward", 30)
    assert_born(verdict.origin, "backward", "exp")


def test_a_buffer_that_was_never_filled(tmp_path):
    model = Net(lambda hidden, _: hidden * model.table)
    model.register_buffer("table", torch.full((8,), NAN))
    verdict = verdict_of(tmp_path, model)
    assert (verdict.step, verdict.origin.name, "to_empty" in verdict.advice) == (0, "table", True)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_an_optimizer_that_divides_by_the_norm_of_a_zero_gradient(tmp_path, is_in_place):
    class Normalised(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                divide = weight.grad.div_ if is_in_place else weight.grad.div
                direction = divide(weight.grad.norm())  # born
                weight.sub_(direction, alpha=0.01)

    model = Net(lambda hidden, is_bad: hidden * ~is_bad.any())
    optimizer = Normalised([model.first[0].weight, model.last.bias])
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    with recording(tmp_path, optimizer):
        train(model, optimizer)
    verdict = gradtool.diagnose(tmp_path).verdict
    assert (verdict.kind, verdict.step, verdict.tensor) == ("nan_update", BAD_STEP, "first.0.weight")
    assert verdict.origin.code.endswith("# born") and "Its gradient was all zero" in verdict.evidence


def test_a_replay_at_exit_leaves_the_script_s_files_alone(tmp_path):
    def middle(hidden, is_bad):
        call = next(calls)
        table.writerow([call]), zipped.write(f"{call}\n")
        with open(tmp_path / "appended", "a") as file:
            print(call, file=file)
        (tmp_path / "replaced").write_text(str(call))
        torch.save(call, tmp_path / "saved")
        return log_of_zero(hidden, is_bad)

    model, calls = Net(middle), itertools.count()
    optimizer = adam(model)
    with open(tmp_path / "table", "w") as held_open, gzip.open(tmp_path / "zipped", "wt") as zipped:
        table = csv.writer(held_open)
        with recording(tmp_path / "run", optimizer):
            for step in range(STEPS):
                if (loss := plain_loss(model, step)).isfinite():
                    optimizer.zero_grad(), loss.backward(), optimizer.step()
        exit_replays.run()
        table.writerow(["end"])
    (finding,) = gradtool.diagnose(tmp_path / "run").findings
    assert_born(finding.origin, "forward", "log")
    steps = list(map(str, range(STEPS)))
    assert (tmp_path / "table").read_text().split() == [*steps, "end"]
    assert (tmp_path / "appended").read_text().split() == steps
    assert (tmp_path / "replaced").read_text() == steps[-1]
    assert torch.load(tmp_path / "saved", weights_only=True) == STEPS - 1
    assert gzip.decompress((tmp_path / "zipped").read_bytes()).decode().split()[:STEPS] == steps


@pytest.mark.parametrize("way", ["atomic", "removed first", "imported by name"])
def test_a_replay_at_exit_neither_removes_nor_replaces_a_file(tmp_path, way):
    (folder := tmp_path / "saved").mkdir()
    (path := folder / "last").touch()
    remove_by_name = os.remove

    def middle(hidden, is_bad):
        if way == "atomic":
            descriptor, temporary = tempfile.mkstemp(dir=folder)
            os.close(descriptor), torch.save(next(calls), temporary), os.replace(temporary, path)
        else:
            (os.remove if way == "removed first" else remove_by_name)(path), torch.save(next(calls), path)
        return log_of_zero(hidden, is_bad)

    model, calls = Net(middle), itertools.count()
    with recording(tmp_path / "run", optimizer := adam(model)):
        for step in range(STEPS):
            if (loss := plain_loss(model, step)).isfinite():
                optimizer.zero_grad(), loss.backward(), optimizer.step()
    exit_replays.run()
    assert os.listdir(folder) == ["last"] and torch.load(path, weights_only=True) == STEPS - 1
    (finding,) = gradtool.diagnose(tmp_path / "run").findings
    assert finding.origin.op == (None if way == "imported by name" else "log")


def test_a_nan_in_a_python_number(tmp_path):
    verdict = verdict_of(
        tmp_path, Net(), lambda model, step: plain_loss(model, step) * (NAN if step == 3 else 1)
    )
    assert "Of its inputs, a scalar tensor is " in verdict.evidence
    assert "; a Python number is NaN: Python computed that number" in verdict.evidence


def test_a_step_that_the_script_skips_after_record_is_announced_once(tmp_path, capsys):
    model = Net(log_of_zero)
    optimizer = adam(model)
    with gradtool.Recorder(model, tmp_path) as recorder:
        for step in range(STEPS):
            optimizer.zero_grad()
            (loss := plain_loss(model, step)).backward()
            recorder.record(step, loss)
            if loss.isfinite():
                optimizer.step()
    exit_replays.run()
    heads = [line for line in capsys.readouterr().err.splitlines() if line.startswith("gradtool")]
    assert [head.rpartition(":")[0] for head in heads] == ["gradtool: step 3", "gradtool: replayed step 3"]
    assert_born(gradtool.diagnose(tmp_path).verdict.origin, "forward", "log")


@pytest.mark.parametrize("first_ends_at", [16, 20])
@pytest.mark.parametrize(
    ("kind", "is_journal_lost"),
    [(torch.optim.AdamW, True), (torch.optim.RMSprop, True), (torch.optim.SGD, False)],
)
def test_a_resumed_loop_counts_on(tmp_path, kind, is_journal_lost, first_ends_at):
    """With no journal that knows the weights, the optimizer's count is all there is."""

    def attempt(first, last, bad_step):
        model = Net(log_of_zero)
        optimizer = kind(model.parameters(), lr=1e-3)
        with recording(tmp_path, optimizer):
            if first:
                # As torch.distributed.checkpoint makes the state to load into.
                for weight in model.parameters():
                    weight.grad = torch.zeros_like(weight)
                optimizer.step(), optimizer.zero_grad()
                saved = torch.load(tmp_path / f"ckpt_{first}.pt", weights_only=True)
                model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
            for step in range(first, last):
                train(
                    model,
                    optimizer,
                    lambda *_, step=step: plain_loss(model, BAD_STEP * (step == bad_step)),
                    steps=1,
                )
                if (step + 1) % 8 == 0:
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save(state, tmp_path / f"ckpt_{step + 1}.pt")

    if DEVICE == "standin":
        pytest.skip("torch cannot load onto it")
    attempt(0, first_ends_at, None)
    if is_journal_lost:
        (tmp_path / "gradtool-journal.jsonl").unlink()
    attempt(16, 30, 27)
    diagnosis = gradtool.diagnose(tmp_path)
    earlier = range(0 if is_journal_lost else first_ends_at)
    assert [line["step"] for line in lines_in(tmp_path, "figures")] == [*earlier, *range(16, 30)]
    assert (diagnosis.verdict.step, diagnosis.resume_from.path) == (27, str(tmp_path / "ckpt_24.pt"))


def test_a_fresh_start_counts_from_0_though_the_first_updates_change_nothing(tmp_path):
    for _ in range(2):
        model = Net()
        optimizer = adam(model)
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step > 1))
        with recording(tmp_path, optimizer):
            for _ in range(4):
                train(model, optimizer, steps=1), warm_up.step()
    assert [line["step"] for line in lines_in(tmp_path, "figures")] == [0, 1, 2, 3] * 2


LARGE_OPERAND = """
import resource, torch
from gradtool.recorder.trace.operands import nonfinite_rows, count_nonfinite, operand_of
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for rows in (2, 4096):  # the first loads the kernels
    x = torch.ones(rows, 4096)
    x[1, 5] = -3
    result = x.log()
    before = peak()
    found = operand_of(x.T, result.T), count_nonfinite(result), nonfinite_rows(result, 0)
print(found[0].values[0], found[1].nan, *found[2], (peak() - before) // 1024)
"""


@cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="its unit of memory")
def test_a_64_mb_operand_is_described_in_a_few_mb():
    *found, megabytes = subprocess.check_output([sys.executable, "-c", LARGE_OPERAND], cwd=ROOT).split()
    assert list(map(float, found)) == [-3, 1, 1] and int(megabytes) < 16
