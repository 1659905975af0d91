"""DDP, FSDP2 and DTensors, on two gloo processes."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.testing import assert_close

import gradtool as gt
from tests.gloo import on_two_ranks
from tests.support import INF, NAN, close, l2
from tests.training.layouts import FSDP_RUNS


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))  # 5 and 1 rows split unevenly


def batch(rank, step):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(10 * step + rank))


def gradients_of(ranks, steps):
    model = small_model()
    for rank in ranks:
        for step in steps:
            (model(batch(rank, step)).sum() / len(ranks)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def norm_of(gradients):
    return l2(*(tensor.numpy() for tensor in gradients.values()))


def check_dtensors(rank):
    torch.manual_seed(0)
    mesh, wholes = (
        init_device_mesh("cpu", (2,)),
        [torch.randn(shape) for shape in ((5, 3), (3, 7), (1, 4), (2, 2), (6,))],
    )

    def spread():
        placements = (Shard(0), Shard(1), Shard(0), Replicate(), Shard(0))
        return [
            distribute_tensor(whole.clone(), mesh, [placement])
            for whole, placement in zip(wholes, placements, strict=True)
        ]

    summed = DTensor.from_local(torch.full((2,), rank + 1.0), mesh, [Partial()])
    for p in (2, 0, 0.5, INF, -INF):
        assert close(
            gt.get_total_norm([*spread(), summed, wholes[0]], p),
            gt.get_total_norm([*wholes, torch.full((2,), 3.0), wholes[0]], p).item(),
        )
    for strategy in (gt.GlobalNorm(1), gt.PerTensorNorm(1), gt.ValueClip(-0.5, 1), gt.AGC(0.5)):
        ours, plain = spread(), copy.deepcopy(wholes)
        results = [
            gt.TensorGradientClipper(strategy).clip(tensors, weights=weights)
            for tensors, weights in ((ours, spread()), (plain, wholes))
        ]
        assert [result.was_clipped for result in results[0]] == [result.was_clipped for result in results[1]]
        assert_close([tensor.full_tensor() for tensor in ours], plain)
    for function in (
        gt.param_norm,
        lambda a: gt.param_norm(a, INF),
        lambda a: gt.param_norm(a, 3),
        lambda a: gt.param_dot(a, a),
    ):
        ours, plain = (
            [tensor.requires_grad_() for tensor in group] for group in (spread(), copy.deepcopy(wholes))
        )
        assert_close(function(ours), function(plain))
        assert_close(
            [tensor.full_tensor() for tensor in torch.autograd.grad(function(ours), ours)],
            torch.autograd.grad(function(plain), plain),
        )
    assert_close(
        [tensor.full_tensor() for tensor in gt.param_reshape_like(gt.param_flatten(spread()), spread())],
        wholes,
    )


def sharded_backward(model, rank, step):
    if FSDP_RUNS:
        model(batch(rank, step)).sum().backward()
        return
    for parameter, gradient in zip(model.parameters(), gradients_of([0, 1], [step]).values(), strict=True):
        parameter.grad = distribute_tensor(gradient, parameter.device_mesh, parameter.placements)


def train(rank, folder):
    check_dtensors(rank)
    model = nn.parallel.DistributedDataParallel(small_model(), gradient_as_bucket_view=True)
    with gt.Recorder(model, folder / "ddp", every=2, per_rank=True) as recorder:
        for step in range(4):
            model.zero_grad()
            with model.no_sync():
                model(batch(rank, 99)).sum().backward()
            (model(batch(rank, step)).sum() * (NAN if (rank, step) == (1, 3) else 1)).backward()
            recorder.record(step)
    stage = nn.ModuleDict({f"stage{rank}": small_model()})
    stage[f"stage{rank}"](batch(rank, 0)).mul(NAN if rank else 1).sum().backward()
    gt.Recorder(stage, folder / "stages").record(0)
    with pytest.raises(ValueError, match="use a Recorder"):
        gt.save_grads(FullyShardedDataParallel(small_model(), device_id=torch.device("cpu")), folder)
    model = fully_shard(small_model(), mesh=init_device_mesh("cpu", (2,)))
    with gt.Recorder(model, folder / "fsdp", every=2) as recorder:
        for step in range(4):
            model.zero_grad()
            sharded_backward(model, rank, step)
            if step == 2:
                gt.save_grads(model, folder / "gathered.safetensors")
                gt.save_grads(model, folder / "own_paths" / f"part{rank}.safetensors")
                gt.save_grads(model, f"{folder}/as_folder/")
            if (rank, step) == (1, 3):
                model[0].weight.grad.to_local()[1, 2] = NAN
            recorder.record(step)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return on_two_ranks(train, tmp_path_factory.mktemp("ranks"))


def test_ddp_ranks_are_seen_before_the_all_reduce(cli, folder):
    norms = {
        (row["step"], row["rank"]): row["total"]["norms"]["2"]
        for row in cli.json("timeline", folder / "ddp")["steps"]
    }
    for rank, members in ((0, [0]), (1, [1]), (None, [0, 1])):
        assert close(norms[1, rank], norm_of(gradients_of(members, [99, 1])), 1e-6)
    assert [norms[3, rank] == "NaN" for rank in (0, 1, None)] == [False, True, True]
    findings = cli.json("diagnose", folder / "ddp", code=1)["findings"]
    assert [(finding["step"], finding["rank"]) for finding in findings if finding["kind"] == "bad_rank"] == [
        (3, 1)
    ]
    assert next(iter(load_file(folder / "ddp" / "step_3.safetensors"))).startswith("0.")


@pytest.mark.parametrize("name", ["fsdp/step_2", "gathered.safetensors", "own_paths", "as_folder"])
def test_fsdp_dumps_are_whole(cli, folder, tmp_path, name):
    right = gradients_of([0, 1], [2])
    assert list(gt.load_grads(folder / name)) == list(right)
    assert_close(gt.load_grads(folder / name), right)
    save_file(right, tmp_path / "right")
    assert cli("diff", folder / name, tmp_path / "right", "--atol", 1e-5).code == 0


def test_fsdp_ranks_write_only_their_slices_and_dump_together(cli, folder):
    assert load_file(folder / "fsdp" / "step_2" / "rank1.safetensors")["0.weight"].shape == (2, 4)
    assert close(
        cli.json("timeline", folder / "fsdp")["steps"][1]["total"]["norms"]["2"],
        norm_of(gradients_of([0, 1], [1])),
        1e-6,
    )
    assert cli.dump("check", folder / "fsdp" / "step_3", code=1)["tensors"][0]["indices"] == [[4, 2]]
    (folder / "fsdp" / "step_0" / "rank1.safetensors").unlink()
    assert "lost" in cli.error("norm", folder / "fsdp" / "step_0")


def test_ranks_with_different_models_each_record_their_own(cli, folder):
    steps = cli.json("timeline", folder / "stages")["steps"]
    assert [(row["rank"], row["total"]["nan"] > 0) for row in steps] == [(0, False), (1, True)]
    assert cli("check", folder / "stages" / "step_0.rank1.safetensors").code == 1
