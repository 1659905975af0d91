"""torch.distributed.checkpoint's default format, from two real ranks."""

import argparse
import inspect
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn

from tests.gloo import on_two_ranks
from tests.support import NAN, close, l2

HAS_OPTIONS = "use_collectives" in inspect.signature(dcp.save).parameters
with_options = pytest.mark.skipif(not HAS_OPTIONS, reason="this torch saves in one way only")


def whole():
    generator = torch.Generator().manual_seed(0)
    shapes = {"uneven": (701, 500), "by_column": (30, 7), "one_row": (1, 6), "replicated": (4,), "scalar": ()}
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return tensors | {"turned": torch.randn(5, 3, generator=generator).bfloat16().t()}


def save_all(rank, folder):
    from torch.distributed import fsdp
    from torch.distributed._tensor import Replicate, Shard, distribute_tensor  # the only name in torch 2.4
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    placements = {"uneven": Shard(0), "by_column": Shard(1), "one_row": Shard(0), "replicated": Replicate()}
    for name, tensors in (("sound", whole()), ("poisoned", whole())):
        if name == "poisoned":
            tensors["by_column"][2, 5] = NAN
        state = {
            key: distribute_tensor(one, mesh, [placements[key]]) if key in placements else one
            for key, one in tensors.items()
        }
        dcp.save(state | {"note": "text"}, checkpoint_id=folder / name)
        if HAS_OPTIONS:
            own = {"own": torch.tensor([1.0, rank])} if name == "poisoned" else {}
            state |= {"note": "text"}
            dcp.save(state | own, checkpoint_id=folder / f"{name}-by-rank", use_collectives=False)
            form = dcp.filesystem.SerializationFormat.SAFETENSORS
            writer = dcp.FileSystemWriter(folder / f"{name}-safetensors", serialization_format=form)
            dcp.save(state | {"turned": state["turned"].contiguous()}, storage_writer=writer)

    # As torchtitan does it: FSDP2, a flattened optimizer, and its own kind of printed line.
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
    if hasattr(fsdp, "fully_shard"):
        fsdp.fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, betas=(0.9, 0.95))
    (folder / "titan").mkdir(exist_ok=True)
    for step in range(1, 61):
        optimizer.param_groups[0]["lr"] = rate = 0.01 if step < 35 else 5.0
        inputs = torch.randn(64, 8)
        loss = (model(inputs) - inputs[:, :1]).square().mean() + 0.1
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            with (folder / "titan/train.log").open("a") as log:
                print(
                    f"[titan] 00:00:00,000 - root - INFO - step: {step:2}  loss: {loss.item():7.4f}  lr: {rate}",
                    file=log,
                )
        if step % 15 == 0:
            weights, moments = get_state_dict(
                model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True)
            )
            state = {**weights, "optimizer": moments, "train_state": {"step": step}}
            dcp.save(state, checkpoint_id=folder / f"titan/checkpoint/step-{step}")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return on_two_ranks(save_all, tmp_path_factory.mktemp("distcp"))


def test_it_gives_the_bits_of_the_whole_tensors(cli, saved, tmp_path, backend):
    plain = tmp_path / "whole.safetensors"
    save_file({name: tensor.contiguous() for name, tensor in whole().items()}, plain)
    for command in (["norm", "-p", 2, "-p", 2.5], ["stats"]):
        ours, theirs = (cli.dump(*command, path, *backend) | {"path": 0} for path in (saved / "sound", plain))
        assert ours == theirs
    assert cli.json("diff", saved / "sound/.metadata", plain, *backend)["identical"]


def test_positions_are_in_the_whole_tensor(cli, saved):
    rows = cli.dump("check", saved / "poisoned", code=1)["tensors"]
    assert [(row["name"], row["indices"]) for row in rows if row["nan"]] == [("by_column", [[2, 5]])]


def test_what_is_written_is_one_safetensors_file(cli, saved, tmp_path):
    assert cli("convert", saved / "sound", "-o", tmp_path / "converted").code == 0
    torch.testing.assert_close(load_file(tmp_path / "converted"), whole(), rtol=0, atol=0)
    assert cli("clip", saved / "sound", "--max-norm", 1, "-o", tmp_path / "clipped").code == 0
    assert close(
        l2(*(tensor.double().numpy() for tensor in load_file(tmp_path / "clipped").values())), 1, 1e-5
    )


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda folder: (folder / "__1_0.distcp").unlink(), "missing 1 file"),
        (lambda folder: os.truncate(folder / "__1_0.distcp", 5000), "__1_0.distcp is cut short"),
    ],
)
def test_a_lost_rank_is_always_seen(cli, saved, tmp_path, harm, cause):
    harm(folder := shutil.copytree(saved / "sound", tmp_path / "copy"))
    assert cause in cli.error("norm", folder)
    dump = cli.dump("norm", folder, "--salvage")
    assert "uneven" in dump["lost"]
    assert {*dump["lost"], *(row["name"] for row in dump["tensors"])} == whole().keys()
    (folder / ".metadata").unlink()
    assert "did not finish" in cli.error("norm", folder)
    assert "give its folder" in cli.error("norm", folder / "__0_0.distcp")


@with_options
@pytest.mark.parametrize("way", ["by-rank", "safetensors"])
def test_other_ways_to_save(cli, saved, tmp_path, way):
    folder = shutil.copytree(saved / f"sound-{way}", tmp_path / "copy")
    assert cli("convert", folder, "-o", tmp_path / "converted").code == 0
    torch.testing.assert_close(load_file(tmp_path / "converted"), whole(), rtol=0, atol=0)
    rows = cli.dump("check", saved / f"poisoned-{way}", code=1)["tensors"]
    assert [(row["name"], row["indices"]) for row in rows if row["nan"]] == [("by_column", [[2, 5]])]
    os.truncate(folder / "__1_0.distcp", (folder / "__1_0.distcp").stat().st_size - 1)
    assert "__1_0.distcp is cut short: 1 bytes" in cli.error("norm", folder)
    assert len(cli.dump("norm", folder, "--salvage")["lost"]) == 1


@with_options
@pytest.mark.parametrize("rank", [0, 1])
def test_ranks_that_saved_by_themselves(cli, saved, tmp_path, rank):
    folder = shutil.copytree(saved / "poisoned-by-rank", tmp_path / "copy")
    rows = cli.dump("norm", folder, "--include", "*own", "-p", 1)["tensors"]
    assert {row["name"]: row["norms"]["1"] for row in rows} == {"own": 1, "rank1.own": 2}
    (folder / f"__{rank}.metadata").unlink()
    assert f"has no __{rank}.metadata" in cli.error("norm", folder)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tensor_inside_an_object(cli, tmp_path):
    dcp.save(
        {"w": torch.ones(2), "state": argparse.Namespace(a=torch.tensor([1, NAN]))}, checkpoint_id=tmp_path
    )
    rows = cli.dump("check", tmp_path, code=1)["tensors"]
    assert {row["name"]: row["nan"] for row in rows} == {"w": 0, "state.a": 1}


def test_a_torchtitan_folder(cli, saved, tmp_path):
    folder = shutil.copytree(saved / "titan", tmp_path / "run")
    document = cli.json("diagnose", folder, code=1)
    assert (document["verdict"]["kind"], document["resume_from"]["step"]) == ("diverged", 30)
    assert document["verdict"]["figures"]["layers_interval"] == [30, 45]
    tensors = cli.json("timeline", folder)["intervals"][1]["tensors"]
    assert len(tensors) == 6
    assert all(row["rms_gradient"] > 0 and row["relative_update"] > 0 for row in tensors)
    (folder / "checkpoint/step-30/.metadata").unlink()
    assert cli.json("diagnose", folder, code=1)["resume_from"]["step"] == 15
