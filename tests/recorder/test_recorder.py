import json
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from gradtool import Recorder, load_grads, save_grads
from tests.support import INF, NAN, ROOT, close, files_in, l2, write

JOURNAL = "gradtool-journal.jsonl"
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


class Awkward(nn.Module):
    """Sparse, channels_last, tied and unused parameters, in an order that is not alphabetical."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 4, sparse=True)
        self.module = nn.Conv2d(4, 4, 2).to(memory_format=torch.channels_last)
        self.first, self.tied, self.unused = (nn.Linear(4, 4, bias=False) for _ in range(3))
        self.tied.weight = self.first.weight

    def forward(self, tokens):
        return (
            self.tied(self.first(self.module(self.words(tokens).permute(0, 3, 1, 2)).flatten(1)))
            .square()
            .sum()
        )


def test_save_grads(cli, device, tmp_path):
    model, path = Awkward().to(device), tmp_path / "new" / "g.safetensors"
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    scaler.scale(model(torch.tensor([[[1, 1], [1, 5]]], device=device))).backward()
    right = {
        name: parameter.grad.to_dense().cpu()
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    save_grads(torch.compile(nn.DataParallel(model)), path, step=7, scaler=scaler)
    assert list(load_grads(path)) == ["words.weight", "module.weight", "module.bias", "first.weight"]
    for loaded in (load_grads(path), load_file(path)):
        torch.testing.assert_close(loaded, right, rtol=0, atol=0)
    assert [row["name"] for row in cli.dump("norm", path)["tensors"]] == list(right)
    assert cli.json("timeline", path)["steps"][0]["step"] == 7
    norm = l2(*(gradient.numpy() for gradient in right.values()))
    assert close(cli.total(path), norm / 1024)
    assert close(cli.total(path, "--loss-scale", 1), norm)
    assert os.stat(path).st_mode & 0o777 == write(tmp_path / "usual", {}).stat().st_mode & 0o777
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    save_grads(model, path, scaler=scaler)
    assert close(cli.total(path), norm / 1024)


def record(folder, norms, start=0, scaler=None, **options):
    model = nn.Linear(1000, 1, bias=False)
    with Recorder(model, folder, **options) as recorder:
        for step, norm in enumerate(norms, start):
            model.weight.grad = torch.zeros(1, 1000).index_fill_(1, torch.tensor(999), norm)
            recorder.record(step, torch.tensor(step / 2), scaler)


def dumped(folder):
    return sorted(int(path.stem.removeprefix("step_")) for path in folder.glob("step_*"))


def steps_of(cli, path):
    return [(row["step"], row["total"]["norms"]["2"]) for row in cli.json("timeline", path)["steps"]]


def test_the_journal_reads_as_the_dumps_do(cli, device, tmp_path):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1)).to(device)
    with Recorder(model, tmp_path, every=1) as recorder:
        for step in range(3):
            (loss := model(torch.randn(5, 4, device=device)).sum()).backward()
            model[0].bias.grad[0] = NAN if step == 2 else 0
            recorder.record(step, loss, scaler=8, lr=0.1)
    for flags in ([], ["--include", "1.*"]):
        flags = [*flags, "-p", 2, "-p", 1, "-p", 0, "-p", "inf"]
        journal, dumps = (
            cli.json("timeline", *paths, *flags)["steps"]
            for paths in ([tmp_path / JOURNAL], tmp_path.glob("step_*"))
        )
        for ours, theirs in zip(journal, dumps, strict=True):
            assert ours["total"].pop("finite_norms") == pytest.approx(
                theirs["total"].pop("finite_norms"), rel=1e-14
            )
            norms = [list(map(float, record["total"].pop("norms").values())) for record in (ours, theirs)]
            assert norms[0] == pytest.approx(norms[1], rel=1e-14, nan_ok=True)
            assert (ours["total"], ours["loss_scale"], ours["lr"]) == (theirs["total"], 8, 0.1)
    assert journal[-1]["loss"] == loss.item()
    assert len(steps_of(cli, tmp_path)) == 3


def test_when_it_dumps(tmp_path):
    norms = (
        dict.fromkeys(range(40), 1.0)
        | {12: 9, 13: 9, 14: NAN, 15: NAN, 23: 9}
        | dict.fromkeys(range(31, 40), NAN)
    )
    record(tmp_path, norms.values(), every=10, cooldown=5)
    assert dumped(tmp_path) == [0, 10, 12, 14, 20, 30, 31]  # the spike of 23 has made room for 31


def test_the_budget_keeps_the_first_bad_dump_across_a_resume(tmp_path):
    foreign = write(tmp_path / "step_1.safetensors", {"w": [1]}).read_bytes()
    with pytest.warns(RuntimeWarning, match="not written by the recorder"):
        record(tmp_path, [1, 1, 1, NAN, 1, 1, 1, 1], every=1, budget_bytes=13_000)
    assert dumped(tmp_path) == [1, 3, 6, 7]
    with pytest.warns(RuntimeWarning, match="was not dumped again"):
        record(tmp_path, [1] * 9, start=2, every=1, budget_bytes=13_000)
    assert dumped(tmp_path) == [1, 3, 9, 10]
    assert load_grads(tmp_path / "step_3.safetensors")["weight"].isnan().any()
    assert (tmp_path / "step_1.safetensors").read_bytes() == foreign
    record(tmp_path / "no_room", [1, NAN], budget_bytes=0)
    assert dumped(tmp_path / "no_room") == [1]


def test_a_scaler_s_overflow_does_not_cost_the_real_nan_its_dump(tmp_path):
    norms = dict.fromkeys(range(100), 1.0) | {0: INF, 15: NAN, 40: 9, 65: 9, 90: 9}
    record(tmp_path, norms.values(), scaler=np.float32(1024), budget_bytes=13_000)
    assert dumped(tmp_path) == [0, 15, 40]


def test_after_a_resume_the_dead_attempt_s_dumps_are_the_oldest(tmp_path):
    record(tmp_path, [1] * 11, every=1, budget_bytes=13_000)
    record(tmp_path, [1] * 2, start=3, every=1, budget_bytes=13_000)
    assert dumped(tmp_path) == [3, 4, 10]


def test_a_failed_dump_is_tried_again(tmp_path):
    (tmp_path / "step_1.safetensors").mkdir()
    with pytest.warns(RuntimeWarning):
        record(tmp_path, [1] + [NAN] * 20, cooldown=5)
    assert dumped(tmp_path) == [1, 7]


def test_two_optimizers_on_one_scaler(cli, tmp_path):
    pair, scaler = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(2)), torch.amp.GradScaler("cpu")
    scaler.scale(3 * pair[0].weight.sum() + 4 * pair[1].weight.sum()).backward()
    scaler.unscale_(optimizer := torch.optim.SGD(pair[0].parameters()))
    for model, right in ((pair[0], 3), (pair[1], 4), (pair, 5)):
        save_grads(model, tmp_path / "g", scaler=scaler)
        assert cli.total(tmp_path / "g") == right
    del optimizer


def test_a_cut_line_is_all_that_a_kill_loses(cli, tmp_path):
    record(tmp_path, [1, 2, 3])
    os.truncate(tmp_path / JOURNAL, (tmp_path / JOURNAL).stat().st_size - 9)
    assert steps_of(cli, tmp_path) == [(0, 1), (1, 2)]
    record(tmp_path, [5, 6], start=1)
    assert steps_of(cli, tmp_path) == [(0, 1), (1, 5), (2, 6)]
    assert all(words in cli("timeline", tmp_path).err for words in ("line 4", "resume"))


FULL_DISK = """
import resource, signal, sys
from tests.recorder.test_recorder import record
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
record(sys.argv[1], [1] * 50, every=1)
"""


def test_a_full_disk_warns_and_training_goes_on(cli, tmp_path):
    done = subprocess.run(
        [sys.executable, "-B", "-c", FULL_DISK, tmp_path],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stderr.count("training goes on") == 2  # once for the dumps, once for the journal
    assert list(files_in(tmp_path)) == [JOURNAL]
    assert 3 < len(steps_of(cli, tmp_path)) < 50


def test_it_finds_the_layer_from_the_journal_alone(cli, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential()
    for name in ("zeta", "alpha", "omega", "beta"):
        model.add_module(name, nn.Linear(6, 6))
    with warnings.catch_warnings(), Recorder(model, tmp_path) as recorder:
        warnings.simplefilter("ignore")
        for step in range(16):
            if step == 15:
                model.omega.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * NAN,))
            model.zero_grad()
            model(torch.randn(32, 6)).square().mean().backward()
            recorder.record(step)
    verdict = cli.json("diagnose", tmp_path / JOURNAL, code=1)["verdict"]
    assert (verdict["kind"], verdict["step"], verdict["tensor"].split(".")[0]) == (
        "nan_backward",
        15,
        "alpha",
    )


def test_a_later_version_is_refused(cli, tmp_path):
    (tmp_path / JOURNAL).write_text(json.dumps({"gradtool_journal": 99}) + "\n")
    assert "upgrade gradtool" in cli.error("timeline", tmp_path)
    assert "upgrade gradtool" in cli.error(
        "norm", write(tmp_path / "d", {"w": [1]}, {"gradtool": '{"version": 99}'})
    )


@pytest.mark.parametrize(
    ("scaler", "said"),
    [(None, False), (1, False), (torch.amp.GradScaler("cpu", enabled=False), False), (512, 512)],
)
def test_the_journal_says_whether_there_is_a_scaler(tmp_path, scaler, said):
    record(tmp_path, [1], scaler=scaler)
    assert repr(json.loads((tmp_path / JOURNAL).read_text().splitlines()[-1])["scaler"]) == repr(
        said and 512.0
    )


def test_the_id_of_a_collected_optimizer_is_not_taken_for_one(cli, tmp_path):
    model, scaler, heir = nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu", init_scale=8), []
    scaler.scale(model(torch.ones(1))).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    scaler._per_optimizer_states[id(heir)] = scaler._per_optimizer_states.popitem()[1]
    save_grads(model, tmp_path / "dump", scaler=scaler)
    assert cli.total(tmp_path / "dump") == 1
