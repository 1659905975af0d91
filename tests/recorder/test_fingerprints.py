"""What the journal keeps for `compare`, against the tensors themselves."""

import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from gradtool.recorder.automatic import Fit
from gradtool.recorder.fingerprints.batch import launch_batch_sums, merge_batch_sums
from gradtool.runs.fingerprints import fingerprints_in
from gradtool.training import live
from gradtool.training.slices import indices_within
from tests.recorder.devices import DEVICE
from tests.recorder.loops import lines_in, recording

pytestmark = pytest.mark.usefixtures("nothing_compiled")


def hashes(*passes):
    return merge_batch_sums(launch_batch_sums(inputs)() for inputs in passes).as_record()["hashes"]


def images(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        "x": torch.randn(8, 3, 9, 9, generator=generator),
        "y": torch.randint(5, (8,), generator=generator),
    }


def test_a_batch_s_hash_does_not_depend_on_order_split_layout_or_a_cast():
    whole, order = images(), torch.tensor([3, 1, 7, 0, 2, 6, 5, 4])
    parts = [{name: one[part] for name, one in whole.items()} for part in order.split([3, 5])]
    other_form = whole | {"x": whole["x"].to(torch.bfloat16, memory_format=torch.channels_last)}
    assert hashes(whole) == hashes(*parts) == hashes(whole, whole) == hashes(other_form)


def test_it_depends_on_the_values_and_on_which_label_is_whose():
    whole = images()
    assert hashes(whole)["x"] != hashes(whole | {"x": whole["x"].flip(3)})["x"]
    swapped = hashes(whole | {"y": whole["y"].roll(1)})
    assert swapped["x"] == hashes(whole)["x"] and swapped["y"] != hashes(whole)["y"]
    # So the hash of a label says nothing to someone who tries each label.
    assert hashes(whole | {"x": images(1)["x"]})["y"] != hashes(whole)["y"]


@pytest.mark.parametrize("padding", [(0, 3), (3, 0)])
def test_padding_is_left_out_by_the_attention_mask(padding):
    bare = {"input_ids": torch.tensor([[5, 6, 7]]), "attention_mask": torch.ones(1, 3, dtype=torch.long)}
    padded = {
        name: nn.functional.pad(one, padding, value=9 * (name == "input_ids")) for name, one in bare.items()
    }
    assert hashes(bare)["input_ids"][1] == hashes(padded)["input_ids"][1]


def test_where_a_whole_tensor_s_entries_are_in_a_part():
    whole = np.arange(60).reshape(3, 4, 5)
    kept = [np.array([2]), np.array([0, 1, 3]), np.arange(5)]
    part = whole[np.ix_(*kept)].ravel().tolist()
    expected = [part.index(at) if at in part else -1 for at in range(60)]
    assert indices_within(np.arange(60), whole.shape, kept).tolist() == expected


def test_the_weights_updates_and_outputs(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(200, 100), nn.ReLU(inplace=True), nn.Linear(100, 2)).to(DEVICE)
    model[0].bias.requires_grad_(False)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, weights, outputs = torch.optim.Adam(trained), [], []
    with recording(tmp_path, optimizer):
        for _ in range(34):
            weights.append([weight.detach().double().cpu() for weight in trained])
            with torch.no_grad():  # an evaluation is not counted
                outputs.append(
                    model[0](x := torch.randn(6, 200).to(DEVICE)).double().square().mean().sqrt().item()
                )
            for part in x.chunk(2):
                model(part).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    lines = [fingerprints_in(line, 3) for line in lines_in(tmp_path, "figures")]
    assert [bool(line.outputs) for line in lines] == [True] * 32 + [False] * 2
    assert [line.outputs["0"] for line in lines[:2]] == [
        ("Linear", 600, pytest.approx(one)) for one in outputs[:2]
    ]
    names, figures = lines[0].start
    assert len(names) == 4 and figures[0, names.index("0.weight")] == pytest.approx(
        weights[0][0].norm().item()
    )
    assert np.isnan(lines[0].weights[2]).all() and not lines[1].start
    for step in (1, 33):
        updates = [
            (now - before).norm().item() for now, before in zip(weights[step], weights[step - 1], strict=True)
        ]
        assert lines[step].weights[2, 1:] == pytest.approx(updates[1:])  # all their entries are followed
        assert lines[step].weights[2, 0] == pytest.approx(updates[0], rel=0.15)


def test_a_weight_that_shrinks_is_sampled_anew(tmp_path):
    model = nn.Linear(4, 500, bias=False).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recording(tmp_path, optimizer):
        for rows in (500, 500, 100, 100):
            model.weight.data = model.weight.data[:rows].clone()
            model(torch.ones(2, 4).to(DEVICE)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    updates = [fingerprints_in(line, 1).weights[2, 0] for line in lines_in(tmp_path, "figures")]
    assert updates == pytest.approx([np.nan, 0.2 * 2000**0.5, np.nan, 0.2 * 400**0.5], nan_ok=True, rel=1e-5)


def padded(*rows):
    return torch.tensor([[*row, *[0] * (40 - len(row))] for row in rows])


@pytest.mark.parametrize(
    "micro_batches,is_hashed",
    [
        ([torch.arange(1)], False),
        ([torch.arange(8)], True),
        ([padded([5, 6, 7, 8, 9])], False),
        ([padded(*[[5, 6, 7]] * 8)], False),
        ([padded([5, 6, 7]), padded(range(1, 40))], False),  # the checksum may cover only the first
        ([padded(range(1, 20))], True),
        ([padded([1, 2] * 10)], True),
        ([padded(*([5, 6, token] for token in range(10, 18)))], True),
    ],
)
def test_a_batch_that_could_be_guessed_has_no_hash(tmp_path, micro_batches, is_hashed):
    model = nn.Embedding(100, 2).to(DEVICE)
    with recording(tmp_path, optimizer := torch.optim.SGD(model.parameters(), 0.1)):
        for tokens in micro_batches:
            model(tokens.to(DEVICE)).sum().backward()
        optimizer.step()
    (line,) = lines_in(tmp_path, "figures")
    assert ("batch" in line, "inputs" in line) == (is_hashed, is_hashed)
    assert line["settings"]["batch_size"] == sum(map(len, micro_batches))


@pytest.mark.parametrize("length", [3, 20])
def test_masked_tokens_do_not_make_a_batch_harder_to_guess(length):
    inputs = {"attention_mask": padded([1] * length), "input_ids": torch.arange(40)[None]}
    assert launch_batch_sums(inputs)().is_guessable == (length == 3)


def test_the_hash_is_the_one_that_stored_journals_have():
    assert hashes({"input_ids": padded(range(1, 20)), "attention_mask": padded([1] * 19)}) == {
        "input_ids": ["34d0bb38", "34d0bb38"],
        "attention_mask": ["0d01d7c1", "0d01d7c1"],
    }


def test_backward_passes_with_no_update_keep_no_batches(tmp_path, monkeypatch):
    copies, host_copy = [], live.host_copy
    monkeypatch.setattr(
        live, "host_copy", lambda tensor: (copy := host_copy(tensor), copies.append(weakref.ref(copy)))[0]
    )
    model = nn.Linear(4, 1).to(DEVICE)
    with recording(tmp_path, optimizer := torch.optim.SGD(model.parameters(), 0.1)):
        for _ in range(50):
            model(torch.ones(2, 4).to(DEVICE)).sum().backward()
        assert len(copies) >= 50 > 5 * sum(copy() is not None for copy in copies)
        optimizer.step()


LATE_COMPILES = """
import torch
from torch import nn
torch._dynamo.config.error_on_recompile = True
model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
evaluate = torch.compile(model, backend="eager")
for step in range(40):
    {change}
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    "change",
    [
        "step % 10 == 3 and evaluate(torch.ones(4, 8)).detach()",
        "if step == 10: model[0] = torch.compile(model[0], backend='eager')",
        "if step == 10: model[0].compile(backend='eager')",
    ],
)
def test_what_is_first_compiled_at_a_measured_step_is_compiled_once(tmp_path, change):
    command = [sys.executable, "-c", LATE_COMPILES.format(change=change)]
    done = subprocess.run(
        [sys.executable, "-m", "gradtool", "run", "-o", tmp_path, "--", *command], capture_output=True
    )
    assert done.returncode == 0, done.stderr[-2000:]


def test_a_weight_whose_storage_is_freed_is_not_read(tmp_path):
    model, flat = nn.ModuleList([nn.Linear(4, 1), nn.Linear(64, 64).requires_grad_(False)]), torch.ones(8192)
    model[1].weight.data = flat[4096:].view(64, 64)
    flat.untyped_storage().resize_(0)
    with recording(tmp_path, optimizer := torch.optim.SGD(model[0].parameters(), 0.1)) as recorder:
        recorder.begin_fit(Fit(model, [optimizer], lambda: 0, dict))
        model[0](torch.ones(2, 4)).sum().backward()
        optimizer.step()
    assert "1.weight" not in lines_in(tmp_path, "start")[0]["start"]["names"]
