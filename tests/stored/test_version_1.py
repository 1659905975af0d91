"""Files as version 1 of each format wrote them. They are never regenerated: every release must read them.

The model has gradients z = [[3], [0], [4]] and a = [12]. Under DDP the ranks multiply them by 1 and 3, and by a
loss scale of 8; at step 2 the second rank's are NaN.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradtool import Adaptive, AutoClip, TensorGradientClipper, ZClip, load_grads
from tests.support import ROOT

STORED = Path(__file__).parent / "v1"


def test_the_journals(cli):
    steps = cli.json("timeline", STORED / "ddp", "-p", 2, "-p", 1, "-p", "inf", "-p", 0)["steps"]
    assert [(row["step"], row["rank"]) for row in steps] == [
        (step, rank) for step in range(3) for rank in (None, 0, 1)
    ]
    assert [row["total"]["norms"]["2"] for row in steps[3:]] == [26, 13, 39, "NaN", 13, "NaN"]
    assert steps[3]["total"]["norms"] == {"2": 26, "1": 38, "inf": 24, "0": 3}
    assert (steps[3]["loss"], steps[3]["lr"], steps[3]["loss_scale"], steps[6]["total"]["nan"]) == (
        0.5,
        0.25,
        8,
        4,
    )


def test_a_journal_with_summaries(cli):
    """The gradients are multiplied by 1, 2 and 2, under a loss scale of 8."""
    steps = cli.json("timeline", STORED / "summarized", "-p", 2, "-p", 1, "-p", "inf", "-p", 0)["steps"]
    assert steps[1]["total"]["norms"] == {"2": 26, "1": 38, "inf": 24, "0": 3}
    assert steps[1]["moved_most"] == {"tensor": "a", "before": 12, "after": 24, "nonfinite": 0}
    assert steps[2]["moved_most"]["tensor"] is None


def test_a_dump(cli):
    path = STORED / "ddp" / "step_0.safetensors"
    info = cli.dump("info", path)
    assert (info["step"], info["loss_scale"], [row["name"] for row in info["tensors"]]) == (0, 8, ["z", "a"])
    assert cli.total(path) == 26


def test_slices(cli):
    loaded = load_grads(STORED / "fsdp" / "step_7")
    assert [(name, tensor.tolist()) for name, tensor in loaded.items()] == [
        ("z", [[3], [0], [4]]),
        ("a", [12]),
    ]
    assert cli.total(STORED / "fsdp") == 13


@pytest.mark.parametrize(
    ("strategy", "limit"),
    [
        (Adaptive(momentum=0.75), 1.5 * (0.75 * 1.5 + 0.25 * 12)),
        (AutoClip(50), 3),
        (ZClip(max_norm=None, warmup_steps=2), 2.625),
    ],
)
def test_clippers_that_have_seen_norms_of_1_and_3(strategy, limit):
    clipper = TensorGradientClipper(strategy)
    clipper.load_state_dict(json.loads((STORED / "clippers.json").read_text())[type(strategy).__name__])
    assert clipper.clip(torch.tensor([12.0]))[0].clipped_norm == pytest.approx(limit)
    assert clipper.stats.total_clip_calls == 3


def test_an_incident_and_its_batch(cli):
    """Of sample_checkpoints/masked_attention.py, with its update at step 23 skipped."""
    folder = STORED / "skipped"
    (finding,) = cli.json("diagnose", folder)["findings"]
    origin = finding["origin"]
    assert (finding["kind"], finding["step"], origin["op"], origin["line"]) == ("nan_loss", 23, "softmax", 17)
    assert (origin["cause"], origin["samples"], origin["inputs"][0]["shape"]) == (
        "all_masked",
        [3],
        [8, 6, 6],
    )
    batch = load_grads(folder / "gradtool-batches" / "step_23.nonfinite.safetensors")
    assert (set(batch), batch["tokens"][3].tolist()) == (
        {"tokens", "cross_entropy.target", "rng.cpu"},
        [0] * 6,
    )
    assert len(cli.json("timeline", folder)["steps"]) == 30
    assert cli("check", folder / "step_23.safetensors").code == 1


def test_a_fault_of_an_audit(cli):
    verdict = json.loads(cli("diagnose", STORED / "miswired", "--format", "json").out)["verdict"]
    assert (verdict["kind"], verdict["step"]) == ("miswired", 1)
    figures = [verdict["figures"][key] for key in ("cause", "tensors", "file", "line")]
    assert figures == ["no_optimizer", ["head.weight", "head.bias"], "train.py", 10]


def test_fingerprints_and_settings(cli):
    """Of sample_checkpoints/summed_gradients.py, on one rank and on two."""
    report = cli.json("compare", STORED / "fingerprinted", code=1)
    assert (report["parting"]["what"], report["parting"]["factor"]) == ("gradient", pytest.approx(2))
    assert (
        "The weights and the loss agree" in report["message"]
        and {"name": "ranks", "values": [1, 2]} in report["settings"]
    )


def test_a_new_recording_has_the_stored_fingerprints(cli, tmp_path):
    script = ROOT / "sample_checkpoints" / "summed_gradients.py"
    subprocess.run(
        [
            sys.executable,
            "-m",
            "gradtool",
            "run",
            "-o",
            tmp_path,
            "--steps",
            "3",
            "--",
            sys.executable,
            script,
        ],
        check=True,
    )
    lines = [
        (folder / "gradtool-journal.jsonl").read_text().splitlines()[1]
        for folder in (STORED / "fingerprinted/one", tmp_path)
    ]
    stored, new = (json.loads(line)["inputs"] for line in lines)
    assert stored == new and cli.json("compare", STORED / "fingerprinted/one", tmp_path)["parting"] is None


def test_a_spike_with_its_evidence_and_its_batch(cli):
    """Samples 5 to 8 of step 40 are all `=`."""
    (spike,) = cli.json("diagnose", STORED / "spiked")["findings"]
    figures = spike["figures"]
    assert (spike["step"], figures["blame"], sorted(figures["samples"]), figures["clip"]) == (
        40,
        "data",
        [5, 6, 7, 8],
        1,
    )
    first = cli.json("batch", figures["batch"])["samples"][0]
    assert (first["index"], first["commonest_token"], first["share"]) == (
        5,
        ord("="),
        pytest.approx(0.24, abs=0.01),
    )


def test_the_signals_of_stability(cli):
    steps = cli.json("timeline", STORED / "spiked")["steps"]
    assert [row["step"] for row in steps if row["attention_logit"] and row["logsumexp"]] == [
        1,
        2,
        3,
        10,
        20,
        30,
        40,
    ]
    assert (
        all(row["update_norm"] and row["update_ratio"] for row in steps[:-1])
        and steps[40]["moment_ratio"] > 1
    )
    shown = "\n".join(cli.terminal("timeline", STORED / "spiked"))
    assert all(
        title in shown for title in ("update norm", "update / weight", "g / sqrt(v)", "attention logit")
    )
    columns = cli("timeline", STORED / "spiked", "--group-by", "block", "--format", "csv").out.split("\n")[0]
    assert columns.endswith(",update_norm,update_ratio,moment_ratio,attention_logit,logsumexp")
