"""What torch.distributed.checkpoint really writes."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from tests.gloo import on_ranks, on_two_ranks
from tests.support import close, l2

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.9", reason="this torch cannot write safetensors slices"
)


def whole():
    generator = torch.Generator().manual_seed(0)
    shapes = {"uneven": (5, 4), "by_column": (3, 7), "one_row": (1, 6), "replicated": (4,), "plain": (2, 2)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def save_all(rank, folder):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    placements = {"uneven": Shard(0), "by_column": Shard(1), "one_row": Shard(0), "replicated": Replicate()}

    def save(name, tensors, **options):
        state = {
            key: distribute_tensor(tensor, mesh, [placements[key]]) if key in placements else tensor
            for key, tensor in tensors.items()
        }
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / name), **options))

    save("slices", whole(), save_distributed=True)
    save("consolidated", whole(), save_distributed=True, enable_consolidation=True)
    save(
        "two_files",
        whole(),
        save_distributed=True,
        fqn_to_index_mapping={name: 1 + (name == "plain") for name in whole()},
    )
    save("one_rank_survives", whole())
    poisoned = whole()
    poisoned["by_column"][2, 5] = poisoned["uneven"][4] = torch.nan
    save("poisoned", poisoned, save_distributed=True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return on_two_ranks(save_all, tmp_path_factory.mktemp("checkpoints"))


@pytest.mark.parametrize("name", ["slices", "consolidated", "consolidated/sharded", "two_files"])
def test_each_tensor_counts_once(cli, saved, tmp_path, name):
    dump = cli.dump("norm", saved / name)
    assert {row["name"]: tuple(row["shape"]) for row in dump["tensors"]} == {
        key: tensor.shape for key, tensor in whole().items()
    }
    assert close(dump["total"]["norms"]["2"], l2(*(tensor.numpy() for tensor in whole().values())))
    save_file(whole(), tmp_path / "whole")
    assert cli.json("diff", saved / name, tmp_path / "whole")["identical"]


def test_indices_are_global(cli, saved):
    rows = {row["name"]: row for row in cli.dump("check", saved / "poisoned", code=1)["tensors"]}
    assert (rows["by_column"]["indices"], rows["uneven"]["full_rows"]) == ([[2, 5]], [4])


def test_a_save_that_kept_one_rank_is_an_error(cli, saved):
    # Both ranks write the same file, so which kind of damage results is a race.
    assert "one_rank_survives" in cli.error("norm", saved / "one_rank_survives")


@pytest.mark.parametrize("rank", [1, 2])
def test_a_lost_rank_is_an_error(cli, saved, tmp_path, rank):
    folder = shutil.copytree(saved / "slices", tmp_path / "copy")
    next(folder.glob(f"shard-0000{rank}*")).unlink()
    assert "rank" in cli.error("norm", folder)
    salvaged = cli("norm", folder, "--salvage", "--format", "json").json
    assert all(
        tuple(row["shape"]) == whole()[row["name"]].shape
        for dump in salvaged["dumps"]
        for row in dump["tensors"]
    )
    assert salvaged["errors"] or salvaged["dumps"][0]["partial"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", ["slices", "consolidated"])
def test_torch_reads_what_clip_writes(cli, saved, tmp_path, name):
    report = cli.dump("clip", saved / name, "--max-norm", 1, "-o", tmp_path / "out")
    loaded = {key: torch.zeros_like(tensor) for key, tensor in whole().items()}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / "out")))
    torch.testing.assert_close(
        loaded, {key: tensor / report["original_norm"] for key, tensor in whole().items()}
    )


def save_without_the_middle_rank(rank, folder):
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    state = {"uneven": distribute_tensor(whole()["uneven"], DeviceMesh("cpu", [0, 2]), [Shard(0)])}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "save"), save_distributed=True))


def test_a_rank_with_nothing_to_write_is_not_lost(cli, tmp_path):
    folder = on_ranks(3, save_without_the_middle_rank, tmp_path) / "save"
    assert sorted(path.name[:11] for path in folder.glob("shard-*")) == ["shard-00001", "shard-00003"]
    outcome = cli("norm", folder, "--total")
    assert close(float(outcome.out), l2(whole()["uneven"].numpy()))
    assert "no shard 2" in outcome.err


def layers(rows=24):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(rows, 3, generator=generator) for name in "abcd"}


def save_on_four_ranks(rank, folder):
    from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

    four, three = DeviceMesh("cpu", [0, 1, 2, 3]), DeviceMesh("cpu", [0, 1, 2])
    hybrid = DeviceMesh("cpu", [[0, 1], [2, 3]])

    def save(name, mesh, tensors, **options):
        placements = [Replicate(), Shard(0)][-mesh.ndim :]
        state = {key: distribute_tensor(tensor, mesh, placements) for key, tensor in tensors.items()}
        writer = dcp.HuggingFaceStorageWriter(str(folder / name), save_distributed=True, **options)
        dcp.save(state, storage_writer=writer)

    save("plain", four, layers())
    save("consolidated", four, layers(), enable_consolidation=True)
    save("two_files", four, layers(), fqn_to_index_mapping={"a": 1, "b": 1, "c": 2, "d": 2})
    save("hybrid", hybrid, layers())
    save("short", four, layers() | {"b": layers(3)["b"], "c": layers(6)["c"]})
    for name, mesh in {"step_1": four, "step_2": four, "step_3": three}.items():
        save(f"run/{name}/model", mesh, layers())


@pytest.fixture(scope="module")
def saved_by_four(tmp_path_factory):
    return on_ranks(4, save_on_four_ranks, tmp_path_factory.mktemp("four"))


@pytest.fixture
def four(saved_by_four, tmp_path):
    return shutil.copytree(saved_by_four, tmp_path / "four")


@pytest.mark.parametrize(
    ("name", "lost", "evidence"),
    [
        ("consolidated/sharded", "shard-00004*", "as consolidated in"),
        ("run/step_2/model", "shard-00004*", "step_1/model has"),
        ("two_files", "shard-00004-model-00002*", "in 3 equal slices"),
        ("hybrid", "shard-00004*", "in 2 equal slices"),
    ],
)
def test_a_lost_last_rank_is_an_error(cli, four, name, lost, evidence):
    assert close(cli.total(four / name), l2(*(tensor.numpy() for tensor in layers().values())))
    next((four / name).glob(lost)).unlink()
    assert evidence in cli.error("norm", four / name)
    assert cli("norm", four / name, "--salvage").code == 2
    assert "does not record how many ranks" in cli("norm", four / name, "--shards").err


def test_complete_saves_are_not_mistaken_for_a_lost_rank(cli, four):
    totals = [dump["total"]["norms"]["2"] for dump in cli.json("norm", four / "run")["dumps"]]
    assert totals == pytest.approx([l2(*(tensor.numpy() for tensor in layers().values()))] * 3)
    assert [row["shape"][0] for row in cli.dump("norm", four / "short")["tensors"]] == [24, 3, 6, 24]
    assert not cli("norm", four / "consolidated" / "sharded", "--total").err


def test_a_loss_that_leaves_no_evidence_is_named_as_possible(cli, four):
    next((four / "plain").glob("shard-00004*")).unlink()
    assert "more than 3 ranks, 'a' may be larger than [18, 3]" in cli("norm", four / "plain", "--total").err
