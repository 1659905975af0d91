"""`gradtool batch`, on batches that the recorder saved."""

import csv
import io
import json
import math
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn

import gradtool
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("nothing_compiled")
HOSTILE = "=x\x1b[2J\x07\u202e\nz"
TEXTS = ["a plain row", "one more", "a plain row", HOSTILE]
STEP = 12


def byte_tokenizer(*added, reverse=False):
    vocabulary = {
        char: at for at, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse))
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_tokens(list(added))
    return tokenizer


def saved(tokenizer, folder):
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(256, 4)

    def forward(self, attention_mask, input_ids, labels, weights):
        return (self.table(input_ids).sum(2) * attention_mask * weights[:, None]).sum()


@pytest.fixture
def batch(tmp_path):
    """Two micro-batches of two padded samples. The last sample makes the spike."""
    model, tokenizer = Model(), byte_tokenizer()
    tokenizer.enable_padding(length=14)
    rows = tokenizer.encode_batch(TEXTS)
    ids, mask = (torch.tensor([getattr(row, part) for row in rows]) for part in ("ids", "attention_mask"))
    with gradtool.Recorder(model, tmp_path / "work" / "grads") as recorder:
        for step in range(STEP + 1):
            model.zero_grad()
            weights = torch.tensor([1, 2, 0.5, 50 if step == STEP else 1], dtype=torch.bfloat16)
            for part in (slice(2), slice(2, 4)):
                labels = ids[part].masked_fill(mask[part] == 0, -100)
                model(
                    attention_mask=mask[part], input_ids=ids[part], labels=labels, weights=weights[part]
                ).backward()
            recorder.record(step)
    return tmp_path / "work" / "grads" / "gradtool-batches" / f"step_{STEP}.spike.safetensors"


def test_the_samples_come_in_the_order_of_their_blame(cli, batch, tmp_path):
    report = cli.json("batch", batch, "--tokenizer", saved(byte_tokenizer(), tmp_path / "given"))
    samples = report["samples"]
    assert (report["schema"], report["step"], [one["index"] for one in samples]) == (1, STEP, [3, 1, 0, 2])
    assert [one["text"] for one in samples] == [TEXTS[at] for at in (3, 1, 0, 2)]
    assert samples[0]["share"] > 0.99 and sum(one["share"] for one in samples) == pytest.approx(1, abs=1e-3)
    assert [(one["padding"], one["ignored_labels"], one["same_as"]) for one in samples[1:]] == [
        (6, 6, None),
        (3, 3, None),
        (3, 3, 0),
    ]
    weights = [(one["dtype"], one["min"], one["max"]) for one in report["inputs"] if one["name"] == "weights"]
    assert weights == [("BF16", 1, 2), ("BF16", 0.5, 50)]
    assert [one["index"] for one in cli.json("batch", batch, "--top", 1)["samples"]] == [3]


def test_text_stays_text(cli, batch, tmp_path):
    arguments = "batch", batch, "--tokenizer", saved(byte_tokenizer(), tmp_path / "given")
    for shown in (cli(*arguments).out, "\n".join(cli.terminal(*arguments))):
        assert r"=x\x1b[2J\x07\u202e\nz" in shown and all(line.isprintable() for line in shown.splitlines())
    first = next(csv.DictReader(io.StringIO(cli(*arguments, "--format", "csv").out)))
    assert first["text"] == r"'=x\x1b[2J\x07\u202e\nz"


def test_the_runs_own_tokenizer_is_found_unless_there_are_two(cli, batch, tmp_path):
    saved(byte_tokenizer("too many"), tmp_path / "work" / "larger" / "checkpoint-10")
    assert cli.json("batch", batch)["samples"][0]["text"] is None
    saved(byte_tokenizer(), tmp_path / "work" / "out" / "checkpoint-10")
    saved(byte_tokenizer(), tmp_path / "work" / "out" / "checkpoint-20")
    assert cli.json("batch", batch)["samples"][0]["text"] == HOSTILE
    saved(byte_tokenizer(reverse=True), tmp_path / "work" / "other" / "checkpoint-10")
    outcome = cli("batch", batch, "--format", "json")
    assert outcome.json["samples"][0]["text"] is None and "choose one with --tokenizer" in outcome.err


def test_it_imports_no_torch_and_runs_no_code_of_the_tokenizer(batch, tmp_path):
    folder = saved(byte_tokenizer(), tmp_path / "given")
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"auto_map": {"AutoTokenizer": ["own.Own", None]}})
    )
    command = [sys.executable, "-X", "importtime", "-m", "gradtool", "batch", batch, "--tokenizer", folder]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert (
        "a plain row" in done.stdout
        and "tokenizers" in imported
        and not imported & {"torch", "transformers", "own"}
    )


def test_ids_that_the_tokenizer_lacks_are_spelled_out(cli, batch, tmp_path):
    folder = saved(Tokenizer(models.WordLevel({"?": 0}, "?")), tmp_path / "small")
    outcome = cli("batch", batch, "--tokenizer", folder / "tokenizer.json", "--top", 1)
    assert (
        f"<id {byte_tokenizer().token_to_id('x')}>" in outcome.out
        and "may be the wrong tokenizer" in outcome.err
    )


def test_a_sample_with_a_nan_comes_first(cli, tmp_path):
    images = torch.rand(3, 2, 4, 4)
    images[2, 0, 0, :2] = math.nan
    notes = {"gradtool_batch": json.dumps({"version": 1, "step": 7, "rank": None})}
    save_file(
        {"x": images, "cross_entropy.target": torch.tensor([4, 5, 6])}, tmp_path / "batch.safetensors", notes
    )
    first = cli.json("batch", tmp_path / "batch.safetensors")["samples"][0]
    assert (first["index"], first["nonfinite"], first["label"], first["share"]) == (2, 2, 6, None)
    assert first["max"] == images[2].nan_to_num().max().item()
    assert "NaN or Inf" in cli("batch", tmp_path / "batch.safetensors").out


def test_a_batch_of_version_1_is_shown(cli):
    paths = list((ROOT / "tests" / "stored" / "v1").glob("*/gradtool-batches/*.safetensors"))
    assert paths and all(cli.json("batch", path)["samples"] for path in paths)


def test_bad_input_is_named(cli, batch, tmp_path):
    assert "is not a batch that gradtool saved" in cli.error(
        "batch", batch.parent.parent / f"step_{STEP}.safetensors"
    )
    assert "holds no tokenizer.json" in cli.error("batch", batch, "--tokenizer", batch.parent)
    assert "is not a tokenizer.json" in cli.error("batch", batch, "--tokenizer", batch)
    assert "is not a folder" in cli.error("batch", batch, "--tokenizer", tmp_path / "not" / "there")
    for record, cause in [
        ({"version": 2}, "upgrade gradtool"),
        ({"version": 1, "step": "x"}, "damaged metadata"),
    ]:
        save_file({"x": torch.ones(1)}, tmp_path / "odd.safetensors", {"gradtool_batch": json.dumps(record)})
        assert cause in cli.error("batch", tmp_path / "odd.safetensors")
    assert cli("batch", batch, "-o", batch, "--force").code == 2
