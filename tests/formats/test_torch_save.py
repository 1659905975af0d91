"""Files that torch wrote, read in place and held to torch's own loader."""

import argparse
import collections
import os
import pickle
import random
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

import gradtool
from gradtool.formats import views
from gradtool.formats.torch_tensors import STORED_TYPES, as_bytes
from tests.formats.long_fuzz import run_quietly
from tests.formats.pickle_fuzzing import (
    checkpoint,
    judge_pickle,
    mutated,
    random_pickle,
    sample_archives,
    sample_distributed,
)
from tests.support import NAN, run_process

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EITHER_FORMAT = pytest.mark.parametrize("zipped", [True, False])


def save(content, path, zipped=True, **options):
    torch.save(content, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def assert_as_torch_sees_it(path):
    expected, found = torch.load(path, weights_only=False), gradtool.load_grads(path)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert not tensor.numel() or torch.equal(as_bytes(found[name]), as_bytes(tensor)), name


def random_view(rng, storage):
    tensor = storage[rng.randrange(9) :][:720].view(
        rng.choice([(720,), (24, 30), (6, 10, 12), (2, 3, 4, 5, 6)])
    )
    for _ in range(rng.randrange(4)):
        axis = rng.randrange(tensor.ndim)
        tensor = rng.choice(
            [
                tensor.permute(rng.sample(range(tensor.ndim), tensor.ndim)),
                tensor[(slice(None),) * axis + (slice(rng.randrange(3), None, rng.randint(1, 3)),)],
                tensor.unsqueeze(axis).expand(*tensor.shape[:axis], rng.randint(1, 3), *tensor.shape[axis:]),
            ]
        )
    return tensor


@EITHER_FORMAT
@pytest.mark.parametrize("block_bytes", [16, 200, 1 << 20])
def test_views(tmp_path, monkeypatch, zipped, block_bytes):
    monkeypatch.setattr(views, "_BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(views, "_WINDOW_BYTES", block_bytes)
    rng = random.Random(block_bytes)
    storages = [torch.randn(800).to(dtype) for dtype in (torch.float64, torch.bfloat16, torch.complex64)]
    assert_as_torch_sees_it(
        save({str(at): random_view(rng, rng.choice(storages)) for at in range(30)}, tmp_path / "a.pt", zipped)
    )


def test_a_view_with_wide_gaps(tmp_path):
    wide = torch.randn(40, 9000)
    assert_as_torch_sees_it(save({"column": wide[:, 5], "turned": wide[:, 7:20].t()}, tmp_path / "a.pt"))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_every_dtype_and_kind_of_tensor(tmp_path, protocol):
    tagged, waves = torch.ones(2), torch.tensor([1 + 2j, 3 - 4j])
    tagged.note = "an attribute"
    unsavable = (torch.uint16, torch.uint32, torch.uint64) if torch.__version__ < "2.5" else ()
    dtypes = [dtype for dtype in STORED_TYPES if dtype not in unsavable]
    content = {str(dtype): torch.ones(2, 48, dtype=torch.uint8).view(dtype).t() for dtype in dtypes}
    content |= {
        "parameter": torch.nn.Parameter(torch.tensor(2.0)),
        "tagged": tagged,
        "empty": torch.zeros(0, 3),
        "conjugate": waves.conj(),
        "negated": waves.clone().conj().imag,
        "coo": torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, NAN], (4,)),
        "csr": torch.eye(3).to_sparse_csr(),
        "bsc": torch.eye(4).to_sparse_bsc((2, 2)),
        "quantized": torch.quantize_per_tensor(torch.randn(3, 2), 0.1, 3, torch.quint8),
        "by_channel": torch.quantize_per_channel(
            torch.randn(2, 3), torch.tensor([0.1, 0.2]), torch.tensor([1, 2]), 0, torch.qint8
        ),
    }
    assert_as_torch_sees_it(save(content, tmp_path / "a.pt", pickle_protocol=protocol))


def repack(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED, zip64=False):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(change(name.partition("/")[2], data))
    return path


def test_archives_from_other_writers(cli, tmp_path, monkeypatch):
    def big_endian(name, data):
        return {"byteorder": b"big", "data/0": data[3::-1] + data[:3:-1]}.get(name, data)

    path = tmp_path / "a.pt"
    assert cli.total(repack(save({"w": torch.tensor([3.0, 4])}, path), big_endian)) == 5
    assert "compressed" in cli.error("norm", repack(path, compression=zipfile.ZIP_DEFLATED))
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 5)  # as in a file of over 4 GB
    assert cli.total(repack(path, zip64=True)) == 5


@EITHER_FORMAT
def test_every_command_gives_the_bits_of_safetensors(cli, tmp_path, backend, zipped):
    tensors = {
        "b.weight": torch.randn(700, 500).t(),
        "a": torch.randn(300_000).bfloat16(),
        "n": torch.arange(3),
    }
    pickled, plain = save(tensors, tmp_path / "g.pt", zipped), tmp_path / "g.safetensors"
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, plain)
    for command in (["norm", "-p", 2, "-p", 2.5], ["check"], ["stats"]):
        ours, theirs = (cli.dump(*command, path, *backend) | {"path": 0} for path in (pickled, plain))
        assert ours == theirs
    assert cli.json("diff", pickled, plain, *backend)["identical"]
    for command in (["clip", "--max-norm", 1], ["combine", "--scale", 3]):
        for path in (pickled, plain):
            assert cli(*command, path, "-o", f"{path}.out", "--force", *backend).code == 0
        torch.testing.assert_close(load_file(f"{pickled}.out"), load_file(f"{plain}.out"), rtol=0, atol=0)


def test_it_is_never_rewritten(cli, tmp_path):
    path = save({"w": torch.ones(4)}, tmp_path / "step_1.pt")
    before = path.read_bytes()
    assert "use -o" in cli.error("clip", path, "--max-norm", 1, "--in-place")
    for command in (["clip", "--max-norm", 1], ["combine", "--scale", 2]):
        assert "would lose all but its tensors" in cli.error(*command, path, "-o", path, "--force")
    assert path.read_bytes() == before
    save({"w": torch.ones(9)}, tmp_path / "step_2.pt")
    assert cli("clip", tmp_path, "--max-norm", 1, "-o", tmp_path / "out").code == 0
    assert sorted(os.listdir(tmp_path / "out")) == ["step_1.safetensors", "step_2.safetensors"]


@EITHER_FORMAT
def test_objects_are_inert(cli, tmp_path, zipped):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    loop = [torch.tensor([4.0])]
    loop.append(loop)
    content = {"args": argparse.Namespace(a=1), "loss": torch.nn.NLLLoss(), "x": Payload()}
    content |= {"by_key": collections.defaultdict(list, {(1, "a"): torch.tensor([3.0])}), "loop": loop}
    outcome = cli("norm", save(content, tmp_path / "a.ckpt", zipped), "--total")
    assert (outcome.out, outcome.err) == ("5.0\n", "")
    assert not (tmp_path / "ran").exists()
    assert "holds no tensors" in cli.error("norm", save(Payload(), tmp_path / "whole.pt"))


def test_a_model_that_was_pickled_whole(tmp_path):
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 2, bias=False), torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    )
    torch.testing.assert_close(gradtool.load_grads(save(model, tmp_path / "a.pt")), dict(model.state_dict()))


def test_neither_torch_nor_numpy_is_imported(tmp_path):
    path = save({"w": torch.ones(4)}, tmp_path / "a.pt")
    code = f"from gradtool.cli.main import run, sys; run(['norm', {str(path)!r}, '--total'])"
    code += "; print(sys.modules.keys() & {'torch', 'numpy'})"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"2.0\nset()\n"
    assert run_process("norm", "-", "--total", input=path.read_bytes()).stdout == b"2.0\n"


@EITHER_FORMAT
def test_a_cut_file_gives_its_whole_tensors_or_says_that_there_are_none(cli, tmp_path, zipped):
    tensors = {f"t{at}": torch.full((300,), at + 1.0) for at in range(3)}
    whole, path = save(tensors, tmp_path / "whole.pt", zipped).read_bytes(), tmp_path / "cut.pt"
    for size in range(70, len(whole), 97):
        path.write_bytes(whole[:size])
        assert "cut short" in cli.error("norm", path)
        kept = {name for name, tensor in tensors.items() if tensor.numpy().tobytes() in whole[:size]}
        if not kept:
            assert "nothing to salvage" in cli.error("norm", path, "--salvage")
            continue
        dump = cli.dump("norm", path, "--salvage", "-p", "inf")
        assert {row["name"]: row["norms"]["inf"] for row in dump["tensors"]} == {
            name: tensors[name][0] for name in kept
        }
        assert (dump["partial"], set(dump["lost"])) == (True, tensors.keys() - kept)


def test_an_end_that_was_never_written(cli, tmp_path):
    path = save({"a": torch.ones(900), "b": torch.ones(900)}, tmp_path / "a.pt")
    whole = path.read_bytes()
    path.write_bytes(whole[:-2500].ljust(len(whole), b"\0"))
    assert cli.dump("norm", path, "--salvage")["lost"] == ["b"]


def test_a_cut_just_after_an_archive_that_is_data(cli, tmp_path):
    inner = save({"inner": torch.ones(1)}, tmp_path / "inner.pt").read_bytes()
    path = save(
        {"a": torch.ones(4), "b": torch.tensor(list(inner + bytes(99)), dtype=torch.uint8)}, tmp_path / "a.pt"
    )
    os.truncate(path, path.read_bytes().index(inner) + len(inner))
    assert cli.dump("norm", path, "--salvage")["lost"] == ["b"]


def laughs():
    value = [0]
    for _ in range(60):
        value = [value, value]
    return pickle.dumps(value, 2)


@pytest.mark.parametrize(
    ("pickled", "cause"),
    [
        (laughs(), "expands"),
        (b"\x80\x02" + b"(" * 10**6, "nested"),
        (b"\x80\x02)" + b"\x85" * 10**5 + b".", "nested"),
        (b"\x80\x04\x8e" + b"\xff" * 8 + b".", "cut short"),
        (b"\x80\x02" + b"N" * 33 * 10**6, "over 32,000,000 bytes"),
        (b"\x80\x02Nr\xff\xff\xff\xff.", "no tensors"),
    ],
    ids=["laughs", "marks", "tuples", "length", "size", "memo"],
)
def test_limits(cli, tmp_path, pickled, cause):
    path = repack(save({}, tmp_path / "a.pt"), lambda name, data: pickled if name == "data.pkl" else data)
    assert cause in cli.error("norm", path)


def test_views_cannot_expand_without_end_or_reach_past_their_storage(cli, tmp_path):
    assert "expand to" in cli.error("norm", save(torch.ones(1).expand(2**50), tmp_path / "a.pt"))
    path = repack(
        save(torch.ones(77), tmp_path / "a.pt"), lambda name, data: data.replace(b"KM\x85", b"KN\x85")
    )
    assert "past its storage" in cli.error("norm", path)


def test_sharded_bin_files(cli, tmp_path):
    from huggingface_hub import save_torch_state_dict

    tensors = {f"w{at}": torch.full((100,), 1.0) for at in range(4)}
    save_torch_state_dict(tensors, tmp_path, max_shard_size=900, safe_serialization=False)
    assert cli.total(tmp_path) == cli.total(tmp_path / "pytorch_model.bin.index.json") == 20
    next(tmp_path.glob("*00002-of*")).unlink()
    assert "missing 1 shard" in cli.error("norm", tmp_path)
    assert cli.dump("norm", tmp_path, "--salvage")["lost"] == ["w2", "w3"]


def test_roles_are_reported_apart(cli, tmp_path):
    content = checkpoint() | {
        "grads": {"0.weight": torch.tensor([3.0, 4])},
        "best_loss": torch.tensor(float("inf")),
    }
    path = save(content, tmp_path / "a.pt")
    dumps = {dump["role"]: dump for dump in cli.json("check", path)["dumps"]}
    assert list(dumps) == ["gradients", "weights", "optimizer"]
    assert dumps["gradients"]["total"]["norms"]["2"] == 5
    assert [row["name"] for row in dumps["optimizer"]["tensors"]][:2] == [
        "model.0.bias.exp_avg",
        "model.0.bias.exp_avg_sq",
    ]
    assert "cannot be clipped together" in cli.error("clip", path, "--max-norm", 1)
    assert cli.dump("clip", path, "--max-norm", 1, "--include", "grads.*")["original_norm"] == 5


def test_a_folder_with_safetensors_gives_what_it_gave(cli, tmp_path):
    save_file({"w": torch.tensor([3.0, 4])}, tmp_path / "model.safetensors")
    save(
        {"state": {0: {"exp_avg": torch.tensor([NAN, 0])}}, "param_groups": [{"params": [0]}]},
        tmp_path / "optimizer.pt",
    )
    save(argparse.Namespace(), tmp_path / "training_args.bin")
    (tmp_path / "tokens.bin").write_bytes(bytes(range(200)))
    outcome = cli("norm", tmp_path, "--total")
    assert (outcome.out, outcome.err.endswith(": optimizer.pt\n")) == ("5.0\n", True)
    outcome = cli("check", tmp_path)
    assert (outcome.code, outcome.out.endswith("  w.exp_avg\n")) == (1, True)


def test_random_pickles_and_damage(tmp_path):
    archives, distributed = sample_archives(), sample_distributed(tmp_path / "distributed")
    for seed in range(200):
        rng = random.Random(seed)
        judge_pickle(random_pickle(rng))
        (tmp_path / "a.pt").write_bytes(mutated(rng, rng.choice(archives)))
        run_quietly("check", tmp_path / "a.pt", "--salvage")
        spoiled = rng.choice(list(distributed))
        spoiled.write_bytes(mutated(rng, distributed[spoiled]))
        run_quietly("check", spoiled.parent)
        spoiled.write_bytes(distributed[spoiled])
