"""`on_norms`, against torch's own norms and the real loggers."""

import json
import math
import warnings

import pytest
import torch
from torch import nn

import gradtool
from tests.gloo import on_two_ranks
from tests.support import INF, NAN
from tests.training.layouts import FSDP_RUNS, Layout, Part, on_one_process


def network():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.layers = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(2)))
    model.head = nn.Linear(4, 1)
    return model


def train(folder, on_norms, steps=3):
    """Returns the model, and torch's norms at each step."""
    model, expected = network(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    modules = {"layers.0": model.layers[0], "layers.1": model.layers[1], "head": model.head, "total": model}
    with gradtool.Recorder(model, folder, on_norms=on_norms) as recorder:
        for step in range(steps):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
            recorder.record(step)
            scaler.unscale_(optimizer)
            expected.append({f"grad_norm/{name}": norm_of(module) for name, module in modules.items()})
            scaler.step(optimizer)
            scaler.update()
    return model, expected


def norm_of(module):
    return torch.cat([weight.grad.flatten() for weight in module.parameters()]).double().norm().item()


def test_tensorboard_gets_each_block_without_the_loss_scale(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "tb") as writer:
        _, expected = train(
            tmp_path, lambda norms, step: [writer.add_scalar(*n, step) for n in norms.items()]
        )
    events = EventAccumulator(str(tmp_path / "tb")).Reload()
    assert events.Tags()["scalars"] == list(expected[0])
    for tag in expected[0]:
        found = {event.step: event.value for event in events.Scalars(tag)}
        assert found == pytest.approx({step: norms[tag] for step, norms in enumerate(expected)})
    assert gradtool.load_run(tmp_path / "tb").steps()["grad_norm"] == pytest.approx(
        [norms["grad_norm/total"] for norms in expected]
    )


def test_a_logger_that_raises_changes_nothing(tmp_path):
    called = []

    def failing(norms, step):
        called.append(step)
        raise ConnectionError(f"lost at {step}")

    with pytest.warns(RuntimeWarning, match="on_norms raised ConnectionError: lost at 0") as said:
        model, _ = train(tmp_path / "failing", failing)
    assert (called, len(said)) == ([0, 1, 2], 1)
    torch.testing.assert_close(model.state_dict(), train(tmp_path, None)[0].state_dict(), rtol=0, atol=0)
    assert gradtool.load_run(tmp_path / "failing").steps()["step"] == [0, 1, 2]
    with pytest.raises(ValueError, match="on_norms must be a callable"):
        gradtool.Recorder(model, tmp_path, on_norms="wandb")


def test_only_the_spoiled_blocks_are_nonfinite(tmp_path):
    model, seen = network(), {}
    model(torch.randn(8, 4)).sum().backward()
    model.layers[0][0].bias.grad[0], model.head.bias.grad[0] = NAN, -INF
    with gradtool.Recorder(model, tmp_path, on_norms=lambda norms, _: seen.update(norms)) as recorder:
        recorder.record(0)
    assert list(seen.values()) == pytest.approx([NAN, norm_of(model.layers[1]), INF, NAN], nan_ok=True)


LAYOUTS = {"ddp": Layout(copies=2), "stages": Layout(stages=2)} | (
    {"fsdp": Layout(shards=2)} if FSDP_RUNS else {}
)


def record_each_layout(rank, folder):
    warnings.filterwarnings("error", "gradtool")
    seen = {name: [] for name in LAYOUTS}
    for name, layout in LAYOUTS.items():
        part, log = Part(layout, rank), seen[name].append
        with gradtool.Recorder(
            part.model, folder / name, per_rank=name != "fsdp", on_norms=lambda norms, _, log=log: log(norms)
        ) as recorder:
            recorder.record(0, part.backward())
    (folder / f"{rank}.json").write_text(json.dumps(seen))


def test_one_rank_speaks_for_each_part_of_the_model(tmp_path):
    on_two_ranks(record_each_layout, tmp_path)
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for name, layout in LAYOUTS.items():
        gradients = on_one_process(layout)[1]

        def norms(total, blocks, gradients=gradients):
            found = {
                f"grad_norm/{block}": math.hypot(*(g.norm() for n, g in gradients.items() if n[0] == block))
                for block in blocks
            }
            return [pytest.approx({**found, f"grad_norm/{total}": math.hypot(*found.values())}, rel=1e-5)]

        by_stage = [norms("total_rank0", "01"), norms("total_rank1", "23")]
        assert [rank[name] for rank in seen] == (
            by_stage if name == "stages" else [norms("total", "0123"), []]
        )
