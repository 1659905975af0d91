"""Placements that no usual layout makes: strided shards, meshes that leave ranks out, and false copies."""

import json
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.distributed._tensor import DeviceMesh, DTensor, Replicate, Shard
from torch.testing import assert_close

import gradtool as gt
from gradtool.training.slices import indices_of
from tests.gloo import on_ranks
from tests.support import NAN, close, l2

Strided = getattr(sys.modules[Shard.__module__], "_StridedShard", None)
needs_strides = pytest.mark.skipif(Strided is None, reason="this torch has no strided shards")
SHAPES = {"packed": (16, 3), "uneven": (10, 3), "columns": (3, 8), "vector": (8,), "nested": (16, 2)}


def wholes(shapes=SHAPES, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def placed(part, whole, mesh, *placements):
    return DTensor.from_local(
        part.clone(), mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
    )


def chunk(tensor, parts, at, dim=0):
    chunks = tensor.chunk(parts, dim) if tensor.shape[dim] else ()
    return chunks[at] if at < len(chunks) else tensor.narrow(dim, 0, 0)


def packed(tensor, parts, at, dim=0):
    """A rank's part of the gate projection, and then its part of the up projection."""
    return torch.cat([chunk(half, parts, at, dim) for half in tensor.chunk(2, dim)], dim)


def strided(tensors, rank, line, grid):
    spread = {}
    for name, whole in tensors.items():
        dim = int(name == "columns")
        if name == "nested":
            part = packed(chunk(whole, 2, rank // 2), 2, rank % 2)
            spread[name] = placed(part, whole, grid, Shard(0), Strided(0, split_factor=2))
        else:
            spread[name] = placed(packed(whole, 4, rank, dim), whole, line, Strided(dim, split_factor=2))
    return spread


def model_with(gradients):
    model = nn.ParameterDict(
        {name: nn.Parameter(torch.zeros_like(value)) for name, value in gradients.items()}
    )
    for name, gradient in gradients.items():
        model[name].grad = gradient
    return model


def record_and_save(model, folder):
    with gt.Recorder(model, folder / "run", every=1) as recorder:
        recorder.record(0)
    gt.save_grads(model, f"{folder}/slices/")
    gt.save_grads(model, folder / "gathered.safetensors")


def with_strides(rank, folder, line, grid):
    record_and_save(model_with(strided(wholes(), rank, line, grid)), folder / "strided")
    ours, plain = strided(wholes(), rank, line, grid), wholes()
    weights = wholes(seed=1)
    gt.TensorGradientClipper(gt.AGC(0.8)).clip(ours, weights=strided(weights, rank, line, grid))
    gt.TensorGradientClipper(gt.AGC(0.8)).clip(plain, weights=weights)
    pairs = zip(ours.values(), strided(plain, rank, line, grid).values(), strict=True)
    torch.save([(one.to_local(), other.to_local()) for one, other in pairs], folder / f"clipped{rank}.pt")
    found = []
    for rows in range(1, 12):  # as FSDP2 cuts what tensor parallel has cut
        part = chunk(chunk(whole := torch.arange(rows), 2, rank % 2), 2, rank // 2)
        tensor = placed(part, whole, grid, Strided(0, split_factor=2), Shard(0))
        found.append([indices_of(tensor)[0].tolist(), part.tolist()])
    (folder / f"indices{rank}.json").write_text(json.dumps(found))


APART = {"left": (4, 2), "right": (5, 2), "shared": (6,)}


def on_meshes_apart(rank, folder, line):
    meshes = {"left": DeviceMesh("cpu", [0, 1]), "right": DeviceMesh("cpu", [2, 3]), "shared": line}

    def spread(tensors):
        parts = {
            name: chunk(whole, meshes[name].size(), place[0]) if place else torch.empty(0)
            for name, whole in tensors.items()
            for place in [meshes[name].get_coordinate()]
        }
        return {name: placed(part, tensors[name], meshes[name], Shard(0)) for name, part in parts.items()}

    record_and_save(model_with(spread(wholes(APART))), folder / "apart")
    spoiled = wholes(APART)
    spoiled["right"][4, 1] = NAN
    record_and_save(model_with(spread(spoiled)), folder / "apart_spoiled")


def place_all(rank, folder):
    warnings.filterwarnings("error", "gradtool")
    line, grid = DeviceMesh("cpu", [0, 1, 2, 3]), DeviceMesh("cpu", [[0, 1], [2, 3]])
    if Strided:
        with_strides(rank, folder, line, grid)
    on_meshes_apart(rank, folder, line)
    whole, said = torch.ones(8), {}
    lopsided = placed(torch.ones(3 if rank % 2 else 1), whole, line, Shard(0))
    with pytest.raises(ValueError, match="local shape") as refusal:
        gt.Recorder(nn.ParameterDict({"lopsided": nn.Parameter(lopsided)}), folder / "refused")
    said["refusal"] = str(refusal.value)
    model = model_with({"sharded": placed(torch.ones(2), whole, line, Shard(0)), "expert": torch.ones(3)})
    model["expert"].data += rank
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gt.Recorder(model, folder / "experts").record(0)
        (folder / "blocked").mkdir(exist_ok=True)
        (folder / "blocked" / "step_0").touch()
        replicated = model_with({"w": placed(whole, whole, grid, Replicate(), Replicate())})
        with gt.Recorder(replicated, folder / "blocked", every=1) as recorder:
            recorder.record(0)
            recorder.record(1)
    said["warnings"] = [str(warning.message) for warning in caught]
    (folder / f"said{rank}.json").write_text(json.dumps(said))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return on_ranks(4, place_all, tmp_path_factory.mktemp("ranks"))


def dumps_in(folder):
    return [gt.load_grads(folder / name) for name in ("run/step_0", "slices", "gathered.safetensors")]


@pytest.mark.parametrize(
    ("name", "shapes"), [pytest.param("strided", SHAPES, marks=needs_strides), ("apart", APART)]
)
def test_dumps_and_journal_are_whole(folder, name, shapes):
    right = wholes(shapes)
    for dump in dumps_in(folder / name):
        assert_close(dump, right, rtol=0, atol=0)
    (norm,) = gt.load_run(folder / name / "run").steps()["grad_norm"]
    assert close(norm, l2(*(tensor.numpy() for tensor in right.values())))


def test_a_nan_on_a_mesh_without_the_first_rank_is_found(folder):
    assert gt.diagnose(folder / "apart_spoiled" / "run").verdict.tensor == "right"
    for dump in dumps_in(folder / "apart_spoiled"):
        assert dump["right"].isnan().nonzero().tolist() == [[4, 1]]


@needs_strides
def test_agc_clips_the_right_rows_of_strided_shards(folder):
    before, after = wholes(), wholes()
    gt.TensorGradientClipper(gt.AGC(0.8)).clip(after, weights=wholes(seed=1))
    assert {torch.equal(*rows) for rows in zip(before["packed"], after["packed"], strict=True)} == {
        True,
        False,
    }
    for rank in range(4):
        for ours, right in torch.load(folder / f"clipped{rank}.pt", weights_only=True):
            assert_close(ours, right)


@needs_strides
def test_uneven_rows_under_fsdp_and_tensor_parallel(folder):
    for rank in range(4):
        for found, right in json.loads((folder / f"indices{rank}.json").read_text()):
            assert found == right


def said_by(folder, rank):
    return json.loads((folder / f"said{rank}.json").read_text())


def test_slices_that_cannot_be_placed_are_refused_at_the_start(folder):
    assert said_by(folder, 1)["refusal"] == "lopsided has a local shape of [3], but its placements imply [2]"
    assert not (folder / "refused").exists()


def test_tensors_that_only_pass_for_copies_are_named(folder):
    assert "'expert' differs between ranks" in said_by(folder, 0)["warnings"][0]


def test_a_failed_write_of_slices_only_warns(folder):
    for rank in range(4):
        assert "step_0" in said_by(folder, rank)["warnings"][-1]
    assert gt.load_grads(folder / "blocked" / "step_1")["w"].tolist() == [1] * 8
