"""What an update left on a GPU is read during the next step."""

import math

import pytest
import torch
from torch import nn

import gradtool
from gradtool.training import live
from tests.conftest import CUDA
from tests.recorder.loops import lines_in, recording, train

LAST = 9


@pytest.fixture(params=["queued", CUDA])
def device(request, monkeypatch):
    monkeypatch.setattr(live, "is_queued", lambda device: True)
    return "cuda" if request.param == "cuda" else "cpu"


def network(device):
    """Large enough that an update looks at only a share of its weights."""
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm1d(400), *(nn.Linear(400, 400) for _ in range(4))).to(device)


def loss_of(model, step, size=1.0):
    x = torch.randn(4, 400, device=model[0].weight.device) * size
    return model(x).square().mean()


@pytest.mark.parametrize("bad_step", [5, 6, LAST])
def test_an_update_that_spoils_the_weights(tmp_path, device, bad_step):
    model = network(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def spoil(step, loss):
        if step == bad_step:
            optimizer.param_groups[0]["lr"] = math.nan

    with recording(tmp_path, optimizer):
        train(model, optimizer, loss_of, spoil, LAST + 1)
    verdict = gradtool.diagnose(tmp_path).verdict
    assert (verdict.kind, verdict.step, verdict.origin.cause) == ("nan_update", bad_step, "rate")
    assert len(lines_in(tmp_path, "incident")) == 1


@pytest.mark.parametrize("bad_step", [5, LAST])
def test_spoiled_buffers_are_reported_with_their_own_step_s_batch(tmp_path, device, bad_step):
    model = network(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with recording(tmp_path, optimizer):
        train(
            model, optimizer, lambda _, step: loss_of(model, step, 1e20 ** (step == bad_step)), steps=LAST + 1
        )
    (incident,) = lines_in(tmp_path, "incident")
    assert (incident["step"], incident["origin"]["name"]) == (bad_step, "0.running_var")
    assert incident["origin"]["samples"]


def test_a_resumed_loop_finds_its_step(tmp_path, device):
    model = network(device)
    for _ in range(2):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with recording(tmp_path, optimizer):
            train(model, optimizer, loss_of, steps=5)
    assert [line["step"] for line in lines_in(tmp_path, "norm")] == list(range(10))
