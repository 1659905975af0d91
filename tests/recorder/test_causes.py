"""Each well-known cause gets its phase, operation and line, and what is harmless gets no blame."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradtool
from tests.recorder.devices import DEVICE
from tests.recorder.loops import (
    BAD_STEP,
    Net,
    adam,
    assert_born,
    batch,
    lines_in,
    log_of_zero,
    recording,
    root_of_zero,
    train,
    verdict_of,
)
from tests.support import INF, NAN

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def all_masked(hidden, is_bad):
    scores = hidden.masked_fill(is_bad | (torch.arange(8) > 5), -INF)
    return scores.softmax(-1)  # born


def angle_at_one(hidden, is_bad):
    cosine = (hidden.tanh() / 2 + 4 * is_bad).clamp(max=1).detach() + 0 * hidden
    return cosine.acos()  # born


def dropped_log(hidden, is_bad):
    share = hidden.sigmoid() * ~is_bad
    return torch.where(share > 0, share.log(), 0)  # born


def power_at_zero(hidden, is_bad):
    size = (hidden.square() + 1) * ~is_bad
    return size**0.5  # born


def dropped_branch(hidden, is_bad):
    x = torch.where(is_bad, -hidden.square() - 1, hidden.square() + 1)
    root = x.sqrt()  # born
    return torch.where(x > 0, root, 0)


def overflow_first(hidden, is_bad):
    weights = (hidden + 200 * is_bad).exp()  # born
    return weights / weights.sum(-1, keepdim=True)


def mask_times_zero(hidden, is_bad):
    logs = hidden.masked_fill(is_bad & (torch.arange(8) == 1), -INF).log_softmax(-1)
    return logs.exp() * logs  # born


def after_a_harmless_nan(hidden, is_bad):
    ignored = torch.zeros(5, 8).log() * 0
    hidden = torch.where(ignored.isnan(), hidden, ignored)
    return hidden / ~is_bad  # born


def in_place(hidden, is_bad):
    hidden = hidden.clone()
    hidden[:, :4].div_(~is_bad)  # born
    return hidden


class Root(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(context, gradient):
        return gradient / (2 * context.saved_tensors[0].sqrt())


def custom_function(hidden, is_bad):
    size = (hidden.square() + 1) * ~is_bad
    return Root.apply(size)  # born


@pytest.mark.parametrize(
    ("middle", "phase", "op", "cause"),
    [
        (all_masked, "forward", "softmax", "all_masked"),
        (log_of_zero, "forward", "log", "log_of_zero"),
        (root_of_zero, "backward", "sqrt", "root_of_zero"),
        (angle_at_one, "backward", "acos", "angle"),
        (power_at_zero, "backward", "pow", "root_of_zero"),
        (dropped_branch, "backward", "sqrt", "dropped"),
        (dropped_log, "backward", "log", "dropped"),
        (overflow_first, "forward", "exp", "exp_overflow"),
        (mask_times_zero, "forward", "mul", "mask_arithmetic"),
        (after_a_harmless_nan, "forward", "div", "division_by_zero"),
        (in_place, "forward", "div", "division_by_zero"),
        (custom_function, "backward", "Root", "division_by_zero"),
    ],
)
def test_an_operation_is_blamed(tmp_path, middle, phase, op, cause):
    verdict = verdict_of(tmp_path, Net(middle))
    origin = verdict.origin
    assert_born(origin, phase, op)
    assert (verdict.kind, verdict.step) == (f"nan_{phase}", BAD_STEP)
    assert (origin.module, origin.cause, origin.samples) == ("middle", cause, (2,))
    assert verdict.advice and len(lines_in(tmp_path, "incident")) == 1


def test_the_alarm_says_what_the_input_held(tmp_path, capsys):
    origin = verdict_of(tmp_path, Net(all_masked)).origin
    head, code, held = capsys.readouterr().err.splitlines()[:3]
    assert head == "gradtool: step 3: NaN born in the forward pass, in softmax, in middle"
    assert code.endswith(f"test_causes.py:{origin.line}  return scores.softmax(-1)  # born")
    assert held == "  Its input [5, 8] is -inf throughout 1 row, all in sample 2: every key is masked."


def test_the_value_at_which_backward_failed_is_given(tmp_path):
    (operand,) = verdict_of(tmp_path, Net(angle_at_one)).origin.inputs
    assert (operand.shape, operand.values, operand.max) == ((5, 8), (1,), 1)


def test_labels_that_are_all_ignored(tmp_path):
    def loss_of(model, step):
        x, is_bad, labels = batch(step)
        return F.cross_entropy(model(x, is_bad), labels.masked_fill(is_bad.any(), -100))  # born

    verdict = verdict_of(tmp_path, Net(), loss_of)
    (finding,) = gradtool.diagnose(tmp_path).findings
    assert (verdict.kind, finding.kind, finding.origin.cause) == (
        "inconclusive",
        "nan_loss",
        "labels_ignored",
    )
    assert_born(finding.origin, "forward", "nll_loss")
    assert "0 / 0" in finding.evidence


def test_a_nan_in_the_batch_is_the_input_s(tmp_path):
    def loss_of(model, step):
        x, is_bad, labels = batch(step)
        x[is_bad, 1] = NAN
        return F.cross_entropy(model(x, is_bad), labels)

    origin = verdict_of(tmp_path, Net(), loss_of).origin
    assert (origin.phase, origin.name, origin.samples, origin.inputs[0].nan) == ("input", "x", (2,), 1)


def test_a_batch_that_the_loop_spoiled_is_followed_back(tmp_path):
    def loss_of(model, step):
        x, is_bad, labels = batch(step)
        x = x / (~is_bad[:, None]).float()  # born
        return F.cross_entropy(model(x * 2, is_bad), labels)

    assert_born(verdict_of(tmp_path, Net(), loss_of).origin, "input", "div")


def test_a_weight_that_was_never_initialised(tmp_path):
    model = Net()
    model.last.bias.data[1] = NAN
    verdict = verdict_of(tmp_path, model)
    assert (verdict.kind, verdict.step, verdict.tensor) == ("nan_forward", 0, "last.bias")
    assert (verdict.origin.phase, verdict.origin.name) == ("weights", "last.bias")


def half_loss(model, step):
    tokens = torch.tensor([step % 2, 2])
    return model(tokens).float().square().mean()


def test_adam_s_epsilon_in_fp16(tmp_path):
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 1)).half()
    verdict = verdict_of(tmp_path, model, half_loss)
    origin = verdict.origin
    assert (verdict.kind, verdict.step, verdict.tensor) == ("nan_update", 0, "0.weight")
    assert (origin.phase, origin.op, origin.cause, origin.code) == (
        "optimizer",
        "AdamW.step",
        "epsilon",
        "optimizer.step()",
    )
    assert len(lines_in(tmp_path, "incident")) == 1


@pytest.mark.parametrize("bad_step", [4, 5])
def test_a_bad_update_of_a_large_model_is_told_from_a_bad_weight(tmp_path, bad_step):
    """Each update looks at only one of these two weights."""
    model = nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.Linear(1024, 1024, bias=False))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)

    def spoil(step, loss):
        if step == bad_step:
            optimizer.state[model[0].weight]["exp_avg_sq"][0, 0] = -1

    with recording(tmp_path, optimizer):
        train(model, optimizer, lambda *_: model(torch.randn(2, 1024)).square().mean(), spoil, steps=8)
    verdict = gradtool.diagnose(tmp_path).verdict
    assert (verdict.kind, verdict.step, verdict.origin.cause) == ("nan_update", bad_step, "state")


def test_activations_that_pass_the_limit_of_fp16(tmp_path):
    model = Net(lambda hidden, is_bad: (hidden.float().abs() * (1 + 3e4 * is_bad)).clamp(-6e4, 6e4))
    nn.init.constant_(model.last.weight, 2)

    def loss_of(model, step):
        x, is_bad, labels = batch(step)
        with torch.autocast(DEVICE, torch.float16):
            return F.cross_entropy(model(x, is_bad), labels)

    verdict = verdict_of(tmp_path, model, loss_of)
    assert (verdict.origin.module, verdict.origin.cause, verdict.origin.op) == (
        "last",
        "fp16_overflow",
        "linear",
    )
    assert "bf16" in verdict.advice


def test_a_huge_input_spoils_batch_norm_s_statistics(tmp_path):
    def loss_of(model, step):
        x, is_bad, labels = batch(step)
        return F.cross_entropy(model(x * (1 + 1e22 * is_bad[:, None]), is_bad), labels)

    assert verdict_of(tmp_path, Net(), loss_of).kind == "inconclusive"
    (finding,) = [one for one in gradtool.diagnose(tmp_path).findings if one.kind == "bad_state"]
    assert (finding.step, finding.tensor, finding.origin.samples) == (BAD_STEP, "first.1.running_var", (2,))


def test_a_nan_that_does_not_come_again(tmp_path, capsys):
    calls = iter(range(100))
    verdict = verdict_of(tmp_path, Net(lambda hidden, _: hidden * (NAN if next(calls) == BAD_STEP else 1)))
    assert (verdict.kind, verdict.origin.reproduced, verdict.origin.op) == ("nan_forward", False, None)
    assert "did not reproduce" in capsys.readouterr().err and "hardware" in verdict.advice


def test_gradients_that_the_script_spoiled_are_not_put_down_to_the_hardware(tmp_path):
    model = Net()
    with gradtool.Recorder(model, tmp_path) as recorder:

        def record(step, loss):
            model.last.bias.grad /= step != BAD_STEP
            recorder.record(step, loss)

        train(model, adam(model), record=record)
    verdict = gradtool.diagnose(tmp_path).verdict
    assert (verdict.tensor, verdict.origin.reproduced, verdict.origin.obstacle) == ("last.bias", None, "read")


def test_harmless_values_get_no_blame(tmp_path, capsys):
    def masked(hidden, is_bad):
        missing = torch.where(is_bad, NAN, hidden.detach())
        return hidden.masked_fill(torch.arange(8) > 5, -INF).softmax(-1) + missing.nan_to_num()

    model = Net(masked)
    model.register_buffer("lowest_seen", torch.tensor(INF))
    assert verdict_of(tmp_path, model).origin is None
    assert not capsys.readouterr().err and not lines_in(tmp_path, "incident")


def train_with_scaler(folder, model, steps=14, **options):
    optimizer, scaler = adam(model), torch.amp.GradScaler(DEVICE, init_scale=2.0**21)
    with recording(folder, optimizer, **options):
        for step in range(steps):
            x, is_bad, labels = batch(step, bad_step=11)
            with torch.autocast(DEVICE, torch.float16):
                loss = F.cross_entropy(model(x, is_bad), labels)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    return gradtool.diagnose(folder)


@pytest.mark.parametrize("policy", ["warn", "skip", "stop"])
def test_an_overflow_that_the_scaler_expects_gets_no_blame(tmp_path, capsys, policy):
    diagnosis = train_with_scaler(tmp_path, Net(), on_nonfinite=policy)
    assert (diagnosis.verdict.kind, [one.kind for one in diagnosis.findings]) == (
        "inconclusive",
        ["scaler_overflow"],
    )
    replayed = set() if policy == "warn" else {"overflow"}
    assert {line["incident"] for line in lines_in(tmp_path, "incident")} == replayed
    assert not capsys.readouterr().err and not (tmp_path / "gradtool-batches").exists()
    assert 0.5 < lines_in(tmp_path, "loss")[0]["loss"] < 2


def test_a_replay_tells_a_bug_that_the_scaler_skips_from_its_overflows(tmp_path):
    verdict = train_with_scaler(tmp_path, Net(root_of_zero), replay="always").verdict
    assert (verdict.kind, verdict.step) == ("nan_backward", 11)
    assert_born(verdict.origin, "backward", "sqrt")


def test_explain():
    model = Net(root_of_zero)

    def step(number):
        x, is_bad, labels = batch(number)
        model.zero_grad()
        F.cross_entropy(model(x, is_bad), labels).backward()

    assert gradtool.explain(lambda: step(0)) is None
    origin = gradtool.explain(lambda: step(BAD_STEP))
    assert_born(origin, "backward", "sqrt")
    assert repr(origin).startswith("Inf born in the backward pass, in sqrt, in middle\n")
    assert model.last.weight.grad is not None


def test_explain_of_a_result_an_update_and_an_error():
    assert_born(
        gradtool.explain(lambda: log_of_zero(torch.ones(5, 2), batch(BAD_STEP)[1][:, None])), "forward", "log"
    )
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 1)).half()
    origin = gradtool.explain(lambda: train(model, adam(model), half_loss, steps=1))
    assert (origin.phase, origin.cause) == ("optimizer", "epsilon")
    weights = all_masked
    assert (
        gradtool.explain(lambda: weights(torch.ones(5, 8), batch(BAD_STEP)[1][:, None]).multinomial(1)).op
        == "softmax"
    )
    with pytest.raises(RuntimeError, match="must match"):
        gradtool.explain(lambda: torch.ones(2) + torch.ones(3))
    with pytest.raises(ValueError, match="function"):
        gradtool.explain(torch.ones(1))
