"""A miswired step through the Recorder and the callbacks, and in each form of the diagnosis."""

import json

import pytest
import torch
from torch import nn

import gradtool
from gradtool.names import abridged
from gradtool.report.page.diagnosis import render_page
from tests.recorder.loops import bits, recording
from tests.recorder.wirings import Net, batch, loss_of, pair, train
from tests.support import run_process


def never_cleared(folder, steps=30, rate=0.02, **options):
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with gradtool.Recorder(model, folder, **options) as recorder:
        for step in range(steps):
            (loss := loss_of(model) if rate < 1 else model(batch()[0]).square().mean()).backward()
            recorder.record(step, loss)
            optimizer.step()


def test_a_recorder_stops_at_a_fault_if_asked_to(tmp_path, capsys):
    with pytest.raises(gradtool.TrainingFaultError, match="step 1: 6 tensors are updated with old gradients"):
        never_cleared(tmp_path, on_fault="stop")
    assert capsys.readouterr().err.endswith("gradtool: stopping the training because of the fault above\n")
    with pytest.raises(gradtool.GradtoolError, match="on_fault must be 'warn' or 'stop'"):
        never_cleared(tmp_path, on_fault="skip")


def test_the_json_and_the_page_show_it(tmp_path):
    never_cleared(tmp_path)
    done = run_process("diagnose", tmp_path, "--format", "json")
    code, verdict = done.returncode, json.loads(done.stdout)["verdict"]
    assert (code, verdict["kind"], verdict["step"], verdict["tensor"]) == (1, "miswired", 1, "body.0.weight")
    assert (verdict["figures"]["cause"], verdict["figures"]["file"]) == ("not_cleared", __file__)
    page = render_page("run", gradtool.load_run(tmp_path), gradtool.diagnose(tmp_path))
    assert (
        "The training step is miswired" in page
        and f":{verdict['figures']['line']}  (loss := " in page.replace("<wbr>", "")
    )


def test_it_outranks_the_divergence_that_it_caused(tmp_path):
    never_cleared(tmp_path, rate=1.0, steps=9)
    journal = tmp_path / "gradtool-journal.jsonl"
    diagnosis = gradtool.diagnose(tmp_path)
    assert diagnosis.verdict.kind == "miswired" and "diverged" in [one.kind for one in diagnosis.findings]
    lines = [line for line in journal.read_text().splitlines(True) if "fault" not in json.loads(line)]
    journal.write_text("".join(lines))
    assert gradtool.diagnose(tmp_path).verdict.kind == "diverged"


def test_a_damaged_fault_is_skipped(tmp_path):
    never_cleared(tmp_path)
    journal = tmp_path / "gradtool-journal.jsonl"
    journal.write_text(journal.read_text().replace('"fault":"not_cleared"', '"fault":3'))
    with pytest.warns(UserWarning, match="skipped 1 cut or damaged line"):
        assert gradtool.diagnose(tmp_path).verdict.kind != "miswired"


def test_the_lightning_callback_stops_too(tmp_path):
    import lightning

    class Fitted(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(dropout=0.1).eval()

        def training_step(self, *_):
            return loss_of(self.net)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    callbacks = [gradtool.LightningRecorder(tmp_path, on_fault="stop")]
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=30, callbacks=callbacks, logger=False, enable_checkpointing=False
    )
    with pytest.raises(gradtool.TrainingFaultError, match="Net is trained in eval mode"):
        trainer.fit(Fitted(), torch.utils.data.DataLoader(range(30)))
    assert gradtool.diagnose(tmp_path).verdict.figures["cause"] == "eval_mode"


def test_audits_change_no_bit_and_run_no_forward_pass(tmp_path):
    def trained(folder):
        torch.manual_seed(0)
        calls = []
        model, optimizer = pair(middle=lambda net, x: calls.append(0) or net.body(x), dropout=0.2)
        model.head.weight.register_hook(lambda gradient: gradient * torch.tensor([[0], [1], [1]]))
        model.unused = nn.Linear(2, 2)
        if folder:
            with recording(folder, optimizer):
                train(model, optimizer, 70)
        else:
            train(model, optimizer, 70)
        return bits(model, optimizer), len(calls)

    assert trained(tmp_path) == trained(None)
    assert gradtool.diagnose(tmp_path).verdict.figures["cause"] == "frozen_moves"


@pytest.mark.parametrize(
    ("names", "text"),
    [
        (["head.weight", "head.bias"], "head.weight, head.bias"),
        ([f"h.{at}.ln.weight" for at in range(12)], "h.0-11.ln.weight"),
        ([f"h.{at}.weight" for at in (0, 2)], "h.{0,2}.weight"),
        (
            ["wte.weight", *(f"h.{at}.{part}.weight" for at in range(3) for part in "qkvo")],
            "wte.weight, h.0-2.*",
        ),
    ],
)
def test_names_are_grouped(names, text):
    assert abridged(names) == text
