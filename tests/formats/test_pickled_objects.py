"""Tensors that were pickled inside objects."""

import argparse
import collections
import dataclasses
import io

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import gradtool
from tests.gloo import on_two_ranks
from tests.support import NAN

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class State:
    held: object


@dataclasses.dataclass(slots=True)
class Slotted:
    held: object


class Listed(list):
    pass


def with_attribute(owner, value):
    owner.held = value
    return owner


def saved(content, folder, **options):
    torch.save(content, folder / "in.pt", **options)
    return folder / "in.pt"


HOLDERS = {
    "x.1": lambda tensor: Pair("text", tensor),
    "x.held": State,
    "x.held.held": lambda tensor: Slotted(argparse.Namespace(held=tensor)),
    "x.weight": lambda tensor: torch.nn.NLLLoss(tensor),
    "x.0.held": lambda tensor: torch.nn.Sequential(with_attribute(torch.nn.ReLU(), tensor)),
    "x.0": lambda tensor: Listed([tensor]),
    "x.held.0": lambda tensor: with_attribute(collections.OrderedDict(), collections.deque([tensor])),
    "x.0.key": lambda tensor: {tensor: "text"},
    "x": lambda tensor: tensor.numpy(),
}


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}])
@pytest.mark.parametrize("name", HOLDERS)
def test_a_tensor_in_any_object_is_converted_and_checked(cli, tmp_path, name, options):
    tensor = torch.tensor([[1, 2, 3], [4, NAN, 6]]).t()
    path = saved({"w": torch.ones(2), "x": HOLDERS[name](tensor)}, tmp_path, **options)
    assert cli("convert", path, "-o", tmp_path / "out").code == 0
    expected = {"w": torch.ones(2), name: tensor}
    torch.testing.assert_close(load_file(tmp_path / "out"), expected, rtol=0, atol=0, equal_nan=True)
    assert cli("check", path).code == 1


@pytest.mark.parametrize("kind", [torch.clone, torch.nn.Parameter])
def test_a_tensor_on_a_tensor_or_in_a_set(tmp_path, kind):
    content = {"w": with_attribute(kind(torch.ones(2)), torch.zeros(1)), "s": {torch.ones(3)}}
    found = gradtool.load_grads(saved(content, tmp_path, pickle_protocol=4))
    assert {name: len(tensor) for name, tensor in found.items()} == {"w": 2, "w.held": 1, "s.0": 3}


@pytest.mark.parametrize("whole_model", [True, False])
def test_a_pickled_optimizer_gives_its_moments_and_no_second_copy_of_the_weights(cli, tmp_path, whole_model):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    content = {
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "optimizer": optimizer,
        "model": model if whole_model else model.state_dict(),
        "args": argparse.Namespace(best=np.float64(1), device=torch.device("cpu")),
        "rng": np.random.get_state(),
    }
    assert cli("check", saved(content, tmp_path)).code == 0
    optimizer.state[model.bias]["exp_avg"][1] = NAN
    weights, moments = cli.json("check", saved(content, tmp_path), code=1)["dumps"]
    assert [row["name"] for row in weights["tensors"]] == ["model.bias", "model.weight"]
    assert (moments["role"], moments["tensor_count"], moments["total"]["nan"]) == ("optimizer", 4, 1)


def test_what_cannot_be_read_is_named_and_never_called_finite(cli, tmp_path):
    torch.save(torch.tensor([NAN]), nested := io.BytesIO())
    unread = {
        "nested": nested,
        "storage": torch.tensor([NAN]).storage(),
        "swapped": np.array([NAN], ">f4"),
        **{f"meta{at}": torch.ones(2, device="meta") for at in range(9)},
    }
    path = saved({"w": torch.ones(2), "x": State(unread)}, tmp_path)
    refusal = cli.error("convert", path, "-o", tmp_path / "out")
    assert [name for name in unread if f"x.held.{name}" not in refusal] == []
    assert not (tmp_path / "out").exists()
    assert cli.dump("check", path, code=2)["partial"]
    assert cli("check", path, "--exclude", "x.*").code == 0
    assert cli("combine", path, "--scale", 1, "-o", tmp_path / "out").code == 0


def test_a_dict_of_arrays_in_an_npz_is_refused(cli, tmp_path):
    np.savez(tmp_path / "in.npz", w=np.ones(2), grads={"a": np.ones(2)})
    assert "'grads' is object" in cli.error("convert", tmp_path / "in.npz", "-o", tmp_path / "out")


def save_dtensors(rank, folder):
    from torch.distributed._tensor import Replicate, Shard, distribute_tensor  # the only name in torch 2.4
    from torch.distributed.device_mesh import init_device_mesh

    mesh, values = init_device_mesh("cpu", (2,)), torch.tensor([1, 2, 3, NAN])
    for name, placement in (("sharded", Shard(0)), ("replicated", Replicate())):
        tensor = distribute_tensor(values, mesh, [placement])
        torch.save({"w": tensor, "p": torch.nn.Parameter(tensor.clone())}, folder / f"{name}{rank}.pt")


def test_dtensors(cli, tmp_path):
    on_two_ranks(save_dtensors, tmp_path)
    assert [cli("check", tmp_path / f"sharded{rank}.pt").code for rank in (0, 1)] == [0, 1]
    refusal = cli.error("convert", tmp_path / "sharded0.pt", "-o", tmp_path / "out")
    assert "w (other ranks' slices), p (other ranks' slices)" in refusal
    assert cli("convert", tmp_path / "replicated0.pt", "-o", tmp_path / "out").code == 0
    expected = dict.fromkeys("wp", torch.tensor([1, 2, 3, NAN]))
    torch.testing.assert_close(load_file(tmp_path / "out"), expected, equal_nan=True)
