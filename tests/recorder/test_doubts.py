"""Steps that a replay could get wrong, and NaNs that a recorder could miss."""

from contextlib import suppress

import pytest
import torch
from torch import nn

import gradtool
from tests.gloo import on_two_ranks
from tests.recorder.devices import cpu_only
from tests.recorder.loops import (
    BAD_STEP,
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
from tests.support import NAN


class Annealed(nn.Linear):
    count = 0

    def forward(self, x):
        self.count += 1
        return super().forward(x) / (BAD_STEP + 1 - self.count)


class OwnGenerator(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        kept = torch.rand(2, generator=self.generator, device="cpu") > 0.5
        return super().forward(x) / kept.sum()


class InPlace(nn.Linear):
    def forward(self, x):
        x /= x.std(1, keepdim=True)  # born
        return super().forward(x)


def called(model, step):
    x, is_bad, _ = batch(step)
    return model(x * ~is_bad[:, None]).mean()


def with_other_weights(model, step):
    weights = {name: weight / (step - BAD_STEP) for name, weight in model.named_parameters()}
    return torch.func.functional_call(model, weights, batch(step)[0]).mean()


@pytest.mark.parametrize(
    ("kind", "loss_of", "obstacle"),
    [
        (Annealed, called, "stateful"),
        (OwnGenerator, called, "own_generator"),
        (nn.Linear, with_other_weights, "borrowed"),
    ],
)
def test_neither_the_hardware_nor_the_data_is_blamed(tmp_path, kind, loss_of, obstacle):
    origin = verdict_of(tmp_path, kind(4, 1), loss_of).origin
    assert (origin.phase, origin.obstacle, origin.reproduced) == ("forward", obstacle, None)


def test_a_model_that_overwrites_its_batch(tmp_path):
    assert_born(verdict_of(tmp_path, InPlace(4, 1), called).origin, "forward", "div")


def undefined_metric(model):
    x, is_bad, _ = batch(0)
    return model(x, is_bad).argmax(1)[is_bad].float().mean().item()


def undefined_evaluation(model):
    x, is_bad, _ = batch(0)
    return model.eval()(x, is_bad)[is_bad].mean().item()


def missed_target(model):
    x, is_bad, _ = batch(0)
    labels = torch.tensor([NAN, 1, 1, 1, 1])
    known = ~labels.isnan()
    error = (model(x, is_bad)[known, 0] - labels[known]).abs().mean()
    assert error < 0


@pytest.mark.parametrize("ending", [undefined_metric, undefined_evaluation, missed_target])
def test_a_nan_after_training_is_no_death(tmp_path, ending):
    model = Net()
    optimizer = adam(model)
    with suppress(AssertionError), recording(tmp_path, optimizer):
        train(model, optimizer)
        ending(model)
    assert lines_in(tmp_path, "incident") == []


def test_a_loss_that_the_script_leaves_out_is_a_finding(tmp_path, capsys):
    model = Net(log_of_zero)
    optimizer = adam(model)
    with recording(tmp_path, optimizer, on_nonfinite="stop"):
        for step in range(30):
            if not (loss := plain_loss(model, step)).isfinite():
                continue
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    diagnosis = gradtool.diagnose(tmp_path)
    (finding,) = (one for one in diagnosis.findings if one.kind == "nan_loss")
    assert (diagnosis.verdict.kind, finding.step) == ("inconclusive", BAD_STEP)
    assert_born(finding.origin, "forward", "log")
    assert "The script skipped this batch" in capsys.readouterr().err


def test_a_term_that_the_script_leaves_out_is_none(tmp_path):
    def loss_of(model, step):
        x, is_bad, _ = batch(step)
        scores = model(x, is_bad)
        extra = scores[is_bad].mean()
        return scores.square().mean() + (0 if extra.isnan() else extra)

    verdict_of(tmp_path, Net(), loss_of)
    assert lines_in(tmp_path, "incident") == []


def test_a_module_that_joins_the_optimizer_later(tmp_path):
    model, head = nn.Linear(4, 8), nn.Linear(8, 8)
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        train(model, optimizer, called, steps=2)
        optimizer.add_param_group({"params": list(head.parameters())})
        train(
            model,
            optimizer,
            lambda model, step: root_of_zero(head(model(batch(step)[0])), batch(step)[1][:, None]).mean(),
        )
    run = gradtool.load_run(tmp_path)
    tensors = run.tensors()
    spoiled = {step for step, nan in zip(tensors["step"], tensors["nan"], strict=True) if nan}
    assert (run.steps()["step"], tensors["step"].count(2), min(spoiled)) == ([*range(8)], 4, 2 + BAD_STEP)


def test_the_update_of_a_weight_that_was_unfrozen_later(tmp_path):
    class Normalising(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                if weight.grad is not None:
                    weight.data /= weight.data.norm()

    model = Net()
    nn.init.zeros_(model.last.bias.requires_grad_(False))
    optimizer = Normalising([model.last.weight, model.last.bias])
    with recording(tmp_path, optimizer):
        train(model, optimizer)
        model.last.bias.requires_grad_()
        train(model, optimizer)
    verdict = gradtool.diagnose(tmp_path).verdict
    assert (verdict.kind, verdict.step, verdict.tensor) == ("nan_update", 6, "last.bias")


@pytest.mark.parametrize(("middle", "phase"), [(root_of_zero, "backward"), (log_of_zero, "forward")])
@pytest.mark.parametrize("steps_with_backward", [0, 2])
def test_gradients_that_the_loop_assigns(tmp_path, middle, phase, steps_with_backward):
    model = Net(middle)
    optimizer, weights = adam(model), list(model.parameters())
    with recording(tmp_path, optimizer):
        train(model, optimizer, steps=steps_with_backward)
        for step in range(steps_with_backward, 6):
            for weight, gradient in zip(
                weights, torch.autograd.grad(plain_loss(model, step), weights), strict=True
            ):
                weight.grad = gradient
            optimizer.step()
    verdict = gradtool.diagnose(tmp_path).verdict
    assert (verdict.kind, verdict.step) == (f"nan_{phase}", BAD_STEP)
    assert_born(verdict.origin, phase)


def two_stages(rank, folder):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    class Stage(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return self.fault(hidden, x[:, :1].abs() > 1e3) if self.fault else hidden + x

    for name, faulty_rank, fault in (("forward", 0, log_of_zero), ("backward", 1, root_of_zero)):
        model = Stage(4, 4)
        model.fault = fault if rank == faulty_rank else None
        nn.init.zeros_(model.weight)
        optimizer = adam(model)
        stage = PipelineStage(model, rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
        with recording(folder / name, optimizer):
            for step in range(6):
                x = torch.randn(8, 4)
                x[5, 0] += 1e4 * (step == BAD_STEP)
                optimizer.zero_grad()
                schedule.step(x) if rank == 0 else schedule.step(target=torch.zeros(8, 4))
                optimizer.step()


@cpu_only
@pytest.mark.skipif(torch.__version__ < "2.6", reason="its pipeline stages need CUDA or example inputs")
def test_a_pipeline_s_nan_is_blamed_on_the_stage_where_it_was_born(tmp_path):
    on_two_ranks(two_stages, tmp_path)
    for phase, rank in (("forward", 0), ("backward", 1)):
        verdict = gradtool.diagnose(tmp_path / phase).verdict
        assert (verdict.kind, verdict.step, verdict.rank) == (f"nan_{phase}", BAD_STEP, rank)
        assert_born(verdict.origin, phase)
