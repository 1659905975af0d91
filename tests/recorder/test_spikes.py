"""The recorder's evidence about spikes, against oracles, and what a live run says of it."""

import copy
import gc
import math
import os
import re
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention.bias import causal_lower_right
from torch.utils.data import DataLoader

import gradtool
from gradtool.recorder.stability import shares
from gradtool.recorder.stability.moments import SecondMoments
from tests.gloo import be_patient, on_two_ranks
from tests.recorder.devices import DEVICE, cpu_only
from tests.recorder.language_model import LENGTH, SAMPLES, LanguageModel, loss_of, rows_of, train
from tests.recorder.loops import bits, recording
from tests.training.layouts import FSDP_RUNS

pytestmark = pytest.mark.usefixtures("nothing_compiled")
BAD = 70


def adam(model, lr=3e-3, **options):
    return torch.optim.AdamW(model.parameters(), lr, **options)


def recorded(folder, model, steps, optimizer=None, options={}, **training):  # noqa: B006
    optimizer = optimizer or adam(model)
    with recording(folder, optimizer, **options):
        train(model, optimizer, steps, **training)
    return gradtool.load_run(folder).stability


def findings(folder, kind):
    return [finding for finding in gradtool.diagnose(folder).findings if finding.kind == kind]


def with_junk(step, positions=slice(None)):
    return rows_of(step, 5 if step == BAD else None, positions)


def true_shares(model, losses):
    squares = [
        sum(one.square().sum().item() for one in torch.autograd.grad(loss, list(model.parameters())))
        for loss in losses
    ]
    return [one / sum(squares) for one in squares]


@pytest.mark.parametrize(
    "passes,reentrant,kept", [(1, None, 1e9), (2, None, 0), (1, False, 1e9), (4, True, 1e9)]
)
def test_the_shares_are_those_of_true_per_sample_gradients(tmp_path, monkeypatch, passes, reentrant, kept):
    monkeypatch.setattr(shares, "_KEPT_BYTES", kept)
    monkeypatch.setattr(shares, "_KEPT_INPUT_BYTES", kept)
    model, twin = LanguageModel(reentrant=reentrant), LanguageModel()

    def before(step):
        if step == BAD:
            twin.load_state_dict(model.state_dict())

    record = recorded(tmp_path, model, BAD + 1, rows_at=with_junk, passes=passes, before=before).spikes[BAD]
    truth = true_shares(twin, (loss_of(twin, row[None]) for row in with_junk(BAD)))
    assert record.samples == SAMPLES and record.largest[0].sample == 5 and truth[5] > 0.7
    assert [share for *_, share in sorted(record.largest)] == pytest.approx(truth, abs=0.06)


def test_the_positions_that_carry_a_spike_are_named(tmp_path):
    recorded(tmp_path, LanguageModel(), BAD + 3, rows_at=lambda step: with_junk(step, slice(10, 22)))
    first, last = findings(tmp_path, "spike")[0].figures["positions"]
    assert 9 <= first < last <= 21


def test_a_bad_sample_is_announced_and_found(tmp_path, capfd, cli):
    recorded(tmp_path, LanguageModel(), BAD + 10, rows_at=with_junk)
    head, evidence, read = capfd.readouterr().err.splitlines()
    assert re.fullmatch(rf"gradtool: step {BAD}: the loss is [\d.]+, where [\d.]+ is usual", head)
    assert "Sample 5 of 8 gives" in evidence and "The optimizer and attention look normal." in evidence
    (spike,) = findings(tmp_path, "spike")
    figures = spike.figures
    assert (figures["blame"], figures["samples"], figures["steps"]) == ("data", (5,), (BAD,))
    assert "clipped to a norm of 1" in spike.evidence and figures["loss_outcome"] == "unharmed"
    assert read == f"  Inspect the batch: gradtool batch {figures['batch']}"
    first = cli.json("batch", figures["batch"])["samples"][0]
    assert (first["index"], first["commonest_token"], first["positions"][0]["token"]) == (
        5,
        ord("~"),
        ord("~"),
    )
    assert first["share"] == figures["share"]
    os.unlink(figures["batch"])
    assert findings(tmp_path, "spike")[0].figures["batch"] is None


@pytest.mark.skipif(DEVICE == "standin", reason="it has no convolution")
def test_a_corrupt_image_is_blamed(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(True), nn.Conv2d(8, 40, 3), nn.ReLU(True)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, 4)),
    ).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with recording(tmp_path, optimizer):
        for step in range(33):
            x, y = torch.randn(6, 3, 80, 80).to(DEVICE), torch.randint(4, (6,)).to(DEVICE)
            if step == 30:
                x[2] = x[2] * 60 + 120
                with torch.no_grad():
                    y[2] = model(x).argmin(1)[2]
                twin, images, labels = copy.deepcopy(model), x, y
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    truth = true_shares(
        twin, (F.cross_entropy(twin(x[None]), y[None]) for x, y in zip(images, labels, strict=True))
    )
    figures = findings(tmp_path, "spike")[0].figures
    assert figures["samples"] == (2,) and figures["share"] == pytest.approx(truth[2], abs=0.03)
    assert figures["positions"] is None


@cpu_only
def test_spikes_that_come_back_are_one_finding_that_says_what_they_share(tmp_path, capfd):
    data = torch.cat([rows_of(step, slice(2, 5) if step == 44 else None) for step in range(50)])
    loader = DataLoader(data, SAMPLES)
    model = LanguageModel()
    optimizer = adam(model, 1e-3)
    with recording(tmp_path, optimizer):
        for _ in range(4):
            batches = iter(loader)
            train(model, optimizer, len(loader), lambda _, batches=batches: next(batches))
    (spike,) = findings(tmp_path, "spike")
    assert spike.figures["steps"] == (44, 94, 144, 194)
    assert (
        "at the same batch of each epoch, every 50 steps, and always from the same sample." in spike.evidence
    )
    assert (
        len(
            re.findall(
                r"gradtool: step \d+: the gradient norm is [\d.]+ times its usual", capfd.readouterr().err
            )
        )
        == 2
    )


def on_ranks_with_junk(rank, folder):
    be_patient()
    wrappers = {"ddp": nn.parallel.DistributedDataParallel}
    if FSDP_RUNS:
        wrappers["fsdp"] = lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    for name, wrap in wrappers.items():
        model = wrap(LanguageModel())
        optimizer = adam(model)
        with recording(folder / name, optimizer):
            train(
                model,
                optimizer,
                BAD + 4,
                lambda step: rows_of(2 * step + rank, slice(5, 8) if (step, rank) == (BAD, 1) else None),
                2,
            )


@cpu_only
def test_a_sample_of_another_rank_is_blamed(tmp_path, cli):
    on_two_ranks(on_ranks_with_junk, tmp_path)
    for name in ["ddp", "fsdp"][: 1 + FSDP_RUNS]:
        (spike,) = findings(tmp_path / name, "spike")
        assert (spike.step, spike.rank, spike.figures["samples"], spike.figures["batch_size"]) == (
            BAD,
            1,
            (5, 6, 7),
            16,
        )
        shown = cli.json("batch", spike.figures["batch"])
        assert (shown["rank"], shown["samples"][0]["index"], shown["samples"][0]["distinct_tokens"]) == (
            1,
            5,
            1,
        )
        assert len(gradtool.load_run(tmp_path / name).stability.moment_ratio) > BAD


def test_the_moment_ratio_is_that_of_the_clipped_gradients(tmp_path):
    torch.manual_seed(0)
    model = nn.Linear(16, 8, bias=False).to(DEVICE)  # 128 entries, so that all are read
    optimizer, truth, updates = adam(model, betas=(0.9, 0.99)), [], []
    with recording(tmp_path, optimizer):
        for step in range(40):
            optimizer.zero_grad()
            (model(torch.randn(4, 16).to(DEVICE)).square().mean() * (100 if step > 30 else 1)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 3.0)
            before = model.weight.detach().clone()
            optimizer.step()
            moment = optimizer.state[model.weight]["exp_avg_sq"] / (1 - 0.99 ** (step + 1))
            truth.append((model.weight.grad.square() / moment).mean().sqrt().item())
            updates.append((model.weight - before).norm().item())
    steps = gradtool.load_run(tmp_path).steps()
    assert max(truth) > 2.3 and steps["moment_ratio"][1:-1] == pytest.approx(truth[1:-1], rel=2e-3)
    assert steps["update_norm"][:-1] == pytest.approx(updates[:-1], rel=2e-3)


def test_a_stale_second_moment_is_blamed(tmp_path):
    model = LanguageModel()
    optimizer = adam(model)

    def before(step):
        for weight in model.blocks[1].mlp.parameters() if step == 60 else ():
            optimizer.state[weight]["exp_avg_sq"].mul_(1e-6)

    recorded(tmp_path, model, 120, optimizer, before=before)
    (spike,) = findings(tmp_path, "spike")
    assert spike.figures["blame"] == "optimizer" and 60 <= spike.step <= 68
    assert (
        all(name.startswith("blocks.1.mlp.") for name in spike.figures["tensors"])
        and spike.figures["tensors"]
    )
    assert "beta2" in spike.advice


def test_a_jump_of_the_rate_is_blamed(tmp_path, capfd):
    model = LanguageModel()
    optimizer = adam(model)
    recorded(
        tmp_path,
        model,
        120,
        optimizer,
        before=lambda step: optimizer.param_groups[0].update(lr=0.2 if step == 60 else 3e-3),
    )
    (spike,) = findings(tmp_path, "spike")
    assert (spike.figures["blame"], spike.figures["jump_step"], spike.step) == ("optimizer", 60, 61)
    assert spike.figures["loss_outcome"] == "recovered" and spike.figures["loss_recovered_at"] > 62
    assert "The learning rate had jumped from 0.003 to 0.2 at step 60." in capfd.readouterr().err


KINDS = ["causal", "masked", "method", "functional", "function"] + ["grouped"] * (torch.__version__ >= "2.5")


@pytest.mark.parametrize(
    "kind,reentrant", [*((kind, None) for kind in KINDS), ("causal", False), ("causal", True)]
)
def test_the_logits_are_those_of_the_model(tmp_path, kind, reentrant):
    model = LanguageModel(kind, reentrant)
    stability = recorded(tmp_path, model, 11)
    assert stability.attention_logit.steps.tolist() == [1, 2, 3, 10]
    found = {name: logits.at(10) for name, logits in stability.attention_logits.items()}
    assert found == pytest.approx(
        {f"blocks.{at}.attention": one.attention.largest for at, one in enumerate(model.blocks)}, rel=1e-3
    )
    assert stability.logsumexp.at(10) == pytest.approx(model.logits.logsumexp(-1).mean().item(), rel=0.03)
    assert stability.outputs[10].logsumexp_in == "head.weight"
    assert "softmax" not in vars(torch.Tensor) and not hasattr(F.scaled_dot_product_attention, "__wrapped__")


@cpu_only
def test_torchs_own_encoder_layer_has_its_logits_and_shares(tmp_path):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, norm_first=True, batch_first=True)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with recording(tmp_path, optimizer):
        for step in range(11):
            x = torch.randn(4, 10, 16)
            x[1] *= 30 if step == 10 else 1
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    attention, stability = model.self_attn, gradtool.load_run(tmp_path).stability
    q, k, _ = (
        F.linear(model.norm1(x), attention.in_proj_weight).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    )
    assert stability.attention_logits["self_attn"].at(10) == pytest.approx(
        (q @ k.mT).max().item() / 8**0.5, rel=1e-3
    )
    assert stability.spikes[10].largest[0].sample == 1


@pytest.mark.parametrize("grows", [True, False])
def test_logits_that_grow_get_one_warning_and_large_ones_get_none(tmp_path, capfd, grows):
    model = LanguageModel()

    def before(step):
        size = 1.04 ** (step if grows else 200)
        model.blocks[1].attention.gain, model.shift = size, -size

    recorded(tmp_path, model, 200, adam(model, 1e-4), before=before)
    said, growth, drift = (
        capfd.readouterr().err,
        *(findings(tmp_path, kind) for kind in ("attention_growth", "logit_drift")),
    )
    assert (
        said.count("the attention logits are growing")
        == said.count("the output logits are drifting")
        == grows
    )
    assert [one.tensor for one in growth + drift] == ["blocks.1.attention", "head.weight"] * grows
    assert all(f"gradtool: step {one.step}: " in said and one.advice in said for one in growth + drift)


def test_large_updates_get_one_warning(tmp_path, capfd):
    model = LanguageModel()
    optimizer = torch.optim.AdamW(
        [
            {"params": [one for one in model.parameters() if one is not model.head.weight]},
            {"params": [model.head.weight], "lr": 0.03, "weight_decay": 2.0, "betas": (0.0, 0.99)},
        ],
        1e-4,
    )
    recorded(tmp_path, model, 120, optimizer)
    assert capfd.readouterr().err.count("the updates are large relative to the weights") == 1
    assert [one.tensor for one in findings(tmp_path, "large_update")] == ["head.weight"]


@pytest.mark.parametrize("kind,reentrant", [("causal", None), ("method", False), ("masked", True)])
def test_the_weights_are_those_of_a_run_that_is_not_recorded(tmp_path, kind, reentrant):
    model = LanguageModel(kind, reentrant)
    train(model, bare := adam(model), BAD + 3, with_junk, 2)
    expected = bits(model, bare)
    model = LanguageModel(kind, reentrant)
    assert (
        BAD
        in recorded(tmp_path, model, BAD + 3, optimizer := adam(model), rows_at=with_junk, passes=2).spikes
    )
    assert bits(model, optimizer) == expected


def test_a_script_that_keeps_its_losses_keeps_no_activation(tmp_path):
    model, losses, storages = LanguageModel(), [], []
    model.head.register_forward_pre_hook(
        lambda _, args: storages.append(weakref.ref(args[0].untyped_storage()))
    )
    optimizer = adam(model)
    with recording(tmp_path, optimizer):
        for step in range(8):
            losses.append(loss_of(model, rows_of(step)))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        assert [one() for one in storages] == [None] * 8


def record_spikes(folder, steps, sizes):
    """Returns the steps whose batches are on disk."""
    model = nn.Linear(LENGTH, 1, bias=False).to(DEVICE)
    with gradtool.Recorder(model, folder) as recorder:
        for step in steps:
            model.zero_grad()
            model(torch.ones(2, LENGTH, device=DEVICE) * sizes.get(step, 1)).sum().backward()
            recorder.record(step)
    return {int(path.name.split(".")[0][5:]) for path in Path(folder).glob("gradtool-batches/*.safetensors")}


def test_the_largest_spikes_keep_their_batches(tmp_path):
    sizes = dict(zip(range(30, 300, 25), [5, 90, 6, 80, 7, 70, 60, 50, 8, 9, 10], strict=True))
    kept = record_spikes(tmp_path, range(300), sizes)
    assert sorted(map(sizes.get, kept)) == [5, 9, 10, 50, 60, 70, 80, 90]


def test_an_announced_batch_stays_and_so_do_those_of_an_earlier_attempt(tmp_path, capfd):
    sizes = dict(zip(range(30, 600, 25), [20, 21, *range(30, 40), *range(50, 61)], strict=True))
    kept = record_spikes(tmp_path, range(300), sizes)
    announced = re.findall(r"step_(\d+)\.spike", capfd.readouterr().err)
    assert announced == ["30", "55"] and sorted(map(sizes.get, kept)) == [20, 21, *range(32, 39)]
    assert record_spikes(tmp_path, range(300, 600), sizes) > kept


def test_every_announced_nonfinite_batch_stays(tmp_path, capfd):
    model = nn.Linear(4, 1).to(DEVICE)
    with recording(tmp_path, optimizer := adam(model), on_nonfinite="skip"):
        for step in range(10):
            optimizer.zero_grad()
            loss = model(torch.randn(2, 4).to(DEVICE)).sum()
            bad_loss, bad_gradients = loss * math.nan, (loss * 0).sqrt()
            (loss if step % 2 else bad_loss if step < 5 else bad_gradients).backward()
            optimizer.step()
    announced = set(re.findall(r"step_\d+\.nonfinite\.safetensors", capfd.readouterr().err))
    assert len(announced) == 5 and announced == set(os.listdir(tmp_path / "gradtool-batches"))


@pytest.mark.parametrize("drops_the_loss", [False, True])
def test_an_evaluation_before_a_nan_is_not_in_its_batch(tmp_path, cli, drops_the_loss):
    model = nn.Linear(4, 1).to(DEVICE)
    with recording(tmp_path, optimizer := adam(model)):
        for step in range(4):
            with torch.no_grad():
                model(torch.randn(7, 4).to(DEVICE))
            x = torch.randn(2, 3, 4)
            x[1, 2, 0] = math.nan if step == 2 else 0
            optimizer.zero_grad()
            for micro_batch in x:
                loss = model(micro_batch.to(DEVICE)).sum()
                if not (drops_the_loss and loss.isnan()):
                    loss.backward()
            optimizer.step()
    samples = cli.json("batch", tmp_path / "gradtool-batches" / "step_2.nonfinite.safetensors")["samples"]
    assert (len(samples), samples[0]["index"], samples[0]["nonfinite"]) == (6, 5, 1)


def test_an_evaluation_that_overflows_batch_norm_is_the_saved_batch(tmp_path, cli):
    model = nn.BatchNorm1d(4).to(DEVICE)
    with recording(tmp_path, optimizer := adam(model)):
        for step in range(4):
            x = torch.randn(7, 4)
            x[6] *= 1e25 if step == 2 else 1
            with torch.no_grad():
                model(x.to(DEVICE))
            optimizer.zero_grad()
            model(torch.randn(3, 4).to(DEVICE)).square().sum().backward()
            optimizer.step()
    (finding,) = findings(tmp_path, "bad_state")
    samples = cli.json("batch", tmp_path / "gradtool-batches" / "step_2.nonfinite.safetensors")["samples"]
    assert (finding.origin.samples, len(samples)) == ((6,), 7)


def test_a_resumed_run_compares_its_logits_with_the_start_of_the_run(tmp_path, capfd):
    model = LanguageModel()
    optimizer = adam(model, 1e-4)
    for first, gain in ((0, 1), (30, 2000)):
        model.blocks[1].attention.gain = gain
        with recording(tmp_path, optimizer):
            train(model, optimizer, 30, lambda step, first=first: rows_of(first + step))
    assert "attention logits" in capfd.readouterr().err


def test_a_mask_that_is_a_subclass_keeps_its_meaning(tmp_path):
    class Model(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return F.scaled_dot_product_attention(x[:, :, :4], x, x, attn_mask=causal_lower_right(4, 6))

    def trained(context):
        torch.manual_seed(0)
        model = Model(8, 8).to(DEVICE)
        optimizer = adam(model)
        with context(optimizer):
            for _ in range(4):
                model(torch.randn(2, 1, 6, 8).to(DEVICE)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return bits(model)

    assert trained(partial(recording, tmp_path)) == trained(nullcontext)


def test_the_script_never_finds_a_function_patched(tmp_path):
    def functions():
        return torch.softmax, torch.Tensor.log_softmax, F.scaled_dot_product_attention

    model, plain = LanguageModel(), functions()
    with recording(tmp_path, optimizer := adam(model)):
        train(model, optimizer, 10)
        loss_of(model, rows_of(0))
        assert functions() == plain


def test_the_logits_of_a_loss_outside_the_model_are_measured(tmp_path):
    model = nn.Linear(4, 6).to(DEVICE)
    with recording(tmp_path, optimizer := adam(model)):
        for _ in range(3):
            logits = model(torch.randn(3, 4).to(DEVICE))
            F.cross_entropy(logits, torch.tensor([2, 5, 1]).to(DEVICE), ignore_index=5).backward()
            optimizer.step()
            optimizer.zero_grad()
    expected = logits.logsumexp(1).tolist()
    assert gradtool.load_run(tmp_path).stability.logsumexp.at(2) == pytest.approx(
        (expected[0] + expected[2]) / 2, rel=1e-3
    )


def test_an_evaluation_before_a_spike_is_not_in_its_batch(tmp_path, cli):
    model = LanguageModel()
    evaluate = torch.no_grad()(lambda step: loss_of(model, rows_of(1000 + step)[:3]))
    recorded(tmp_path, model, BAD + 3, rows_at=with_junk, passes=2, before=evaluate)
    samples = cli.json("batch", findings(tmp_path, "spike")[0].figures["batch"])["samples"]
    assert (len(samples), samples[0]["index"], samples[0]["distinct_tokens"]) == (SAMPLES, 5, 1)


def test_a_view_does_not_keep_its_base(tmp_path, monkeypatch):
    monkeypatch.setattr(shares, "_KEPT_INPUT_BYTES", 1000)
    model, storages = nn.Linear(4, 2).to(DEVICE), []
    with recording(tmp_path, optimizer := adam(model)):
        for _ in range(3):
            for _ in range(3):
                hidden = torch.randn(2, 500, 4).to(DEVICE).requires_grad_() * 2
                storages.append(weakref.ref(hidden.untyped_storage()))
                model(hidden[:, 0]).sum().backward()
            del hidden
            assert not any(one() for one in storages)
            optimizer.step()
            optimizer.zero_grad()


@cpu_only
def test_a_model_that_takes_the_sequence_first(tmp_path, cli):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Embedding(256, 16), nn.LSTM(16, 32), nn.Linear(32, 256)])
    with recording(tmp_path, optimizer := adam(model, 0.02)):
        for step in range(BAD + 3):
            rows = with_junk(step).T.contiguous()
            optimizer.zero_grad()
            hidden, _ = model[1](model[0](rows[:-1]))
            F.cross_entropy(model[2](hidden.flatten(0, 1)), rows[1:].flatten()).backward()
            optimizer.step()
    figures = findings(tmp_path, "spike")[0].figures
    first = cli.json("batch", figures["batch"])["samples"][0]
    assert (figures["samples"], figures["batch_size"]) == ((5,), SAMPLES)
    assert (first["index"], first["tokens"], first["distinct_tokens"]) == (5, LENGTH, 1)


def test_a_second_moment_that_is_nan_has_no_ratio():
    weight, moments = torch.nn.Parameter(torch.ones(256)), SecondMoments()
    optimizer, ratios = torch.optim.Adam([weight]), []
    for value in (1, 1, float("nan")):
        weight.grad = torch.full((256,), float(value))
        optimizer.step()
        ratios.append(list(moments.launch([optimizer])().values()))
        moments.end_step()
    assert ratios == [[], [pytest.approx(1, rel=1e-3)], []]
