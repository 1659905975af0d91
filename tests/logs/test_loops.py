"""The lines that hand-written training loops print. Each run has 3 epochs of 40 batches."""

import json

import pytest

import gradtool
from tests.logs.support import NAN, read_text


def loss_at(step):
    return round(4 - step / 40, 4)


def run(batch="", before="", after="", first=1):
    """`before` and `after` are an epoch's lines, and `batch` is printed for every tenth batch."""
    lines = ["Namespace(batch_size=64, epochs=3, lr=0.1, loss='ce', warmup_steps=5)", "Training for 3 epochs"]
    for done in range(3):
        names = {"e": done + first, "loss": loss_at(40 * done + 40)}
        lines.append(before.format(**names))
        for b in range(10, 41, 10):
            step = 40 * done + b
            lines.append(batch.format(**names | {"b": b, "s": step, "loss": loss_at(step)}))
        lines.append(after.format(**names))
    return "".join(line + "\n" for line in [*lines, "Test loss: 9.5, accuracy 0.5"] if line)


BY_STEP = [
    ["Epoch [{e}/3], Step [{b}/40], Loss: {loss}"],
    ["Epoch {e}/3 Batch {b}/40 Loss {loss}", "", "Epoch {e} finished, average loss 9.1"],
    [
        "Train Epoch: {e} [{b}/40 (25%)]\tLoss: {loss}",
        "",
        "Test set: Average loss: 9.1, Accuracy: 97/100 (97%)",
    ],
    ["[{e}, {b:5}] loss: {loss}"],
    ["[{e}/3][{b}/40]\tlr 0.01\tloss {loss}"],
    ["Train: [{e}/3][{b}/40]\tloss {loss}", "", "Val: [{e}/3][5/5]\tloss 9.1"],
    [
        "Epoch: [{e}][{b}/40]\tTime 0.1 (0.2)\tLoss {loss} (9.1)\tAcc@1 50.0",
        "",
        "Test: [0/9]\tLoss 9.1 (9.1)",
    ],
    ["Train: {e} [{b:4}/40 ( 25%)]  Loss: {loss} (9.1)  Time: 0.5s, 99.0/s  LR: 1.0e-02"],
    ["loss: {loss}  [{b:5}/   40]", "Epoch {e}\n-------", "Test Error: \n Accuracy: 50.0%, Avg loss: 9.1 "],
    ["  batch {b} loss: {loss}", "EPOCH {e}:", "LOSS train 9.1 valid 9.2"],
    ["| epoch {e:3} | {b:5}/   40 batches | lr 20.00 | ms/batch 9.1 | loss {loss} | ppl 9.1"],
    ["2024-01-02 10:00:00,123 - INFO - epoch:{e},step:{b},loss:{loss}"],
    ["2024/01/02 10:00:00 [INFO] Epoch: {e}, Iter: {s}, train_loss={loss}", "", "val_loss=9.1"],
    ["epoch {e} iter {b} loss {loss}", "", "epoch {e} loss 9.1"],
    ["step {b}, loss = {loss} (120.5 examples/sec; 0.3 sec/batch)", "", "epoch {e} done"],
    [
        "Epoch {e}: 25%|##  | {b}/40 [00:01<00:03, 9.1it/s, loss={loss}]",
        "",
        "100%|#| 7/7 [00:01<00:00, loss=9.1]",
    ],
    ["Training:  25%|##  | {b}/40 [00:01<00:03, 9.1it/s, loss={loss}]", "", "Epoch {e}/3, Train Loss: 9.1"],
    ["loss {loss}:  25%|##  | {b}/40 [00:01<00:03, 9.1it/s]"],
    ["Iter {s:06d} | Loss {loss} | Time 0.1", "", "Saving checkpoint at iter 10, loss 9.1"],
    ["[Iter {s}/120] loss_cls: 0.5 loss_box: 0.25 loss: {loss}"],
    ["[Epoch {e}/3] [Batch {b}/40] [loss: {loss}]"],
    ["(epoch: {e}, iters: {b}, time: 0.1, data: 0.2) loss: {loss}"],
    ["Step: {s} | Train Loss: {loss} | Val Loss: 9.1"],
    ["step={s} train/loss={loss} train/lr=0.1", "", "step={e} val/loss=9.1"],
    ["global_step={s}, epoch={e}, step={b}, loss=tensor({loss}, grad_fn=<MeanBackward0>)"],
    ["Iteration {s}, loss = {loss}\n    Train net output #0: loss = {loss} (* 1 = {loss} loss)"],
    ["Iteration: {s}\nLoss: {loss}"],
    ["step {s}: train/val loss {loss}/9.1"],
    ["Step {s} Loss->{loss}"],
    ["#{s} loss: {loss}"],
    ["<epoch: {e}, iter: {s}, lr:(2.000e-04,)> l_pix: {loss}"],
    ["step {s}: loss on training batch is {loss}."],
    ["step {s} \u635f\u5931: {loss}"],
    ["epoch: {e} step: {b}, loss is {loss}"],
    ["INFO:tensorflow:loss = {loss}, step = {s} (9.1 sec)"],
    ["{e}epoch:train:1-{b}batch: iter_time=0.1, loss_ctc=9.1, loss={loss}"],
    ["[{s}/120] total: 3 | Total Loss: {loss} | CE Loss: 9.1"],
    ["{s} train {loss}", "", "{e} val 9.1"],
    ["E{e} B{b} loss={loss}"],
    ["[step {s}] avg_loss={loss} aux_loss=9.1"],
    ["| {s} | {loss} | 9.1 |", "| Step | Training Loss | Validation Loss |\n|---|---|---|"],
    ["{s:6}  {loss:8}  0.5", "  step      loss  acc"],
    ["---------\n| time/    |   |\n|    total_timesteps | {s} |\n| train/   |   |\n|    loss  | {loss} |"],
]
BY_EPOCH = [
    ["", "", "Epoch {e}/3, Loss: {loss}"],
    [
        "",
        "",
        "Epoch [{e}/3] train_loss: {loss} val_loss: 9.1\nValidation loss decreased (9.2 --> 9.1). Saving",
    ],
    ["", "Epoch {e}/3\n----------", "train Loss: {loss} Acc: 0.5\nval Loss: 9.1 Acc: 0.5"],
    ["", "", "Epoch: {e:02} | Time: 0m 5s\n\tTrain Loss: {loss} | Train PPL: 9.1\n\t Val. Loss: 9.1"],
    ["", "", "Epoch {e}: Train - Loss: {loss}, Acc: 0.5 | Test - Loss: 9.1, Acc: 0.5"],
    ["", "", "====> Epoch: {e} Average loss: {loss}\n====> Test set loss: 9.1"],
    ["", "======== Epoch {e} / 3 ========", "  Average training loss: {loss}\n  Validation Loss: 9.1"],
    ["  Batch {b} of 40.", "Epoch {e} / 3", "  Average training loss: {loss}"],
    ["", "", "Epoch: {e:04d} loss_train: {loss} acc_train: 0.5 loss_val: 9.1 time: 0.1s"],
    ["", "", "Epoch: {e:04d} cost = {loss}"],
    ["", "", "Training loss at epoch {e}: {loss}"],
    ["", "", "Epoch {e}: 100%|####| 40/40 [00:04<00:00, 9.1it/s, loss={loss}]"],
    ["", "", " 33%|#   | {e}/3 [00:04<00:09, 9.1s/it]Epoch {e} loss {loss}"],
    ["", "", "Epoch {e} loss (train): {loss} loss (val): 9.1"],
    ["", "", "Epoch {e} | Loss (Train/Val): {loss}/9.1"],
    ["", "", "epoch{e} trainloss{loss} testloss9.1"],
    ["", "", "Epoch {e} loss: {loss}\nValidation:\nloss: 9.1"],
    ["", "Epoch {e}", "Training...\nLoss: {loss}\nValidating...\nLoss: 9.1"],
    ["", "", "Epoch {e}, Loss: {loss}, Accuracy: 0.5\nEpoch {e}, Loss: {loss}, Accuracy: 0.5"],
    ["", "epoch  train_loss  valid_loss  time", "{e}      {loss}    9.1    00:05"],
    [
        "",
        "",
        '{{"train_lr": 0.1, "train_loss": {loss}, "train_loss_ce": 9.1, "test_loss": 9.1, "epoch": {e}}}',
    ],
]


@pytest.mark.parametrize("lines", BY_STEP, ids=lambda lines: lines[0])
def test_a_loop_that_prints_its_batches(tmp_path, lines):
    found = read_text(tmp_path, run(*lines))
    assert (found.only(), found.log.unit) == ({s: loss_at(s) for s in range(10, 121, 10)}, "step")


@pytest.mark.parametrize("lines", BY_EPOCH, ids=lambda lines: lines[2])
def test_a_loop_that_prints_its_epochs(tmp_path, lines):
    found = read_text(tmp_path, run(*lines))
    assert (found.only(), found.log.unit) == ({1: 3, 2: 2, 3: 1}, "epoch")


def test_epochs_may_count_from_0(tmp_path):
    found = read_text(tmp_path, run("Train: [{e}/3][{b}/40] loss {loss}", first=0))
    assert list(found.only()) == list(range(10, 121, 10))


@pytest.mark.parametrize(
    ("warning", "quantity"),
    [
        ("WARNING: grad norm is nan, update skipped", "grad_norm"),
        ("The grad norm is inf. Skipping updating the model.", "grad_norm"),
        ("Found NaN in gradients", "grad_norm"),
        ("NaN loss detected at step 21, skipping", "loss"),
        ("Warning: loss is not finite, batch skipped", "loss"),
    ],
)
def test_a_warning_of_a_nan_is_a_value(tmp_path, warning, quantity):
    rows = [f"step {step} loss 1.5 grad_norm 1.5" for step in (10, 20, 30)]
    found = read_text(tmp_path, "\n".join([*rows[:2], warning, rows[2], warning, warning, ""]))
    assert found.only(quantity) == {10: 1.5, 20: 1.5, 21: NAN, 30: 1.5, 31: NAN, 32: NAN}
    assert list(found.only("loss" if quantity == "grad_norm" else "grad_norm")) == [10, 20, 30]


@pytest.mark.parametrize(
    "line", ["No NaN found in gradients", 'print("loss is nan")', "skip the step if the loss is nan: True"]
)
def test_other_mentions_of_a_nan_are_none(tmp_path, line):
    found = read_text(tmp_path, f"step 10 loss 2.5\n{line}\nstep 20 loss 1.5\n{line}\n")
    assert (found.attempts(), found.attempts("grad_norm")) == ([{10: 2.5, 20: 1.5}], [])
    assert found.log.ending is None


def test_the_summary_that_wandb_prints_is_no_row(tmp_path):
    rows = "".join(f"step: {step} loss: {3 - step / 10:.4f} grad_norm: 1.0 tps: 5\n" for step in range(1, 9))
    (tmp_path / "out.log").write_text(
        rows + "wandb: loss_metrics/global_avg_loss 0.2\n[rank3]:wandb:  loss 9.9\n"
    )
    assert gradtool.load_run(tmp_path / "out.log").steps()["loss"] == [
        round(3 - step / 10, 4) for step in range(1, 9)
    ]


@pytest.mark.filterwarnings("ignore")
def test_rewards_on_rows_of_their_own_take_the_step_before_them(tmp_path):
    rows = [
        row
        for step in range(1, 9)
        for row in (
            {"optimizer_step": step, "loss": 0.01 * (-1) ** step},
            {"rollout": step, "reward": step / 8},
        )
    ]
    (tmp_path / "log.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert gradtool.load_run(tmp_path / "log.jsonl").steps()["reward"] == [step / 8 for step in range(1, 9)]
