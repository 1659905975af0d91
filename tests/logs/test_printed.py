import pytest

from tests.logs.support import NAN, read_text

LOSSES = {10: 4.25, 20: 3.5, 30: NAN}
BEFORE = """learning_rate=5e-05,
  loss_scale ...................................... None
  initial_loss_scale .............................. 4294967296
{
  "max_steps": 100
}
UserWarning: step 1 of the scheduler came before the optimizer's
"""
AFTER = """Traceback (most recent call last):
  File "/data/test/train.py", line 7, in step
    loss = 0.5 * error
RuntimeError: stopped at step 31
"""
LINES = {
    "torchtitan": "[rank0]:[titan] 2025-03-04 10:00:00,123 - root - INFO - \x1b[31mstep: {step:2}  "
    "\x1b[32mloss: {loss:8.5f}  \x1b[38;2;180;60;0mgrad_norm:  1.5000  \x1b[34mtps: 12,345\x1b[39m\n"
    "[rank0]:[titan] 2025-03-04 10:00:01,123 - root - INFO - \x1b[33mvalidate step: {step:2}  \x1b[32mloss:  9.0000",
    "nanoGPT": "step {step}: train loss 8.0000, val loss 9.0000\niter {step}: loss {loss:.4f}, time 9.10ms, mfu 1.00%",
    "llm.c": "step {step:4}/100 | loss {loss} (+nanz)| norm 1.5 (+nanz)| lr 6.00e-04 | 300.1 ms",
    "a meter with its mean": "Epoch: [0]  [{step}/100]  eta: 0:01:02  loss: {loss} (6.1)  loss_ce: 0.3 (0.4)\n"
    "Test:  [{step}/50]  loss: 9.0 (9.0)",
    "a date and two counters": "2023/06/05 20:10:13 - INFO - Epoch(train)  [1][{step}/60]  loss: {loss}",
    "fairseq": "| INFO | train_inner | epoch 001:  7 / 90 loss={loss}, nll_loss=3, num_updates={step}, gnorm=1.5\n"
    "| INFO | valid | epoch 001 | loss 9.0 | num_updates {step} | best_loss 9.0",
    "the step above": "[step={step}/100]\n    optim/total_grad_norm=1.5\n    train/CrossEntropyLoss={loss}",
    "a bar": "\r 10%|\N{FULL BLOCK}   | {step}/90 [00:01<00:09, 1.0it/s, loss=7]"
    "\r 10%|\N{FULL BLOCK}   | {step}/90 [00:01<00:09, 1.0it/s, loss={loss}]",
    "a dict": "{{'step': {step}, 'loss': tensor({loss}, device='cuda:0', grad_fn=<Mean>), 'grad_norm': '1.5'}}",
    "json after a prefix": '12:00:01 INFO {{"step": {step}, "train": {{"loss": {loss}}}, "eval": {{"loss": 9}}}}',
    "a sentence": "Training loss after {step} steps: {loss}",
    "another": "Loss at step {step} is {loss}",
    "a bare count": "{step}: loss {loss}",
    "wide punctuation": "step\N{FULLWIDTH COLON}{step}\N{FULLWIDTH COMMA}loss\N{NO-BREAK SPACE}{loss}",
    "cells like a header": "step {step} | loss {loss}",
}


@pytest.mark.parametrize("form", LINES)
@pytest.mark.parametrize("around", [("", ""), (BEFORE, AFTER)])
def test_every_style_of_line_gives_the_same_losses(tmp_path, form, around):
    lines = [LINES[form].format(step=step, loss=float(loss)) + "\n" for step, loss in LOSSES.items()]
    found = read_text(tmp_path, "".join(lines).join(around))
    assert found.only() == LOSSES
    assert found.attempts("grad_norm") == ([dict.fromkeys(LOSSES, 1.5)] if "1.5" in LINES[form] else [])
    assert "loss_scale" not in found.log.attempts[0]
    assert not (found.log.hides_nan_loss or found.log.unit == "row")


def megatron(step, loss, norm, skipped=0, scale=65536):
    return (
        f"[default7]: [2025-03-04 10:00:00] iteration {step:8}/    1000 | consumed samples: {step * 8:12} |"
        " elapsed time per iteration (ms): 300.5 | learning rate: 1.000000E-04 | global batch size:     8 |"
        + ("" if loss is None else f" lm loss: {loss:.6E} |")
        + f" load_balancing_loss: 1.000000E+00 | loss scale: {scale:.1f} |"
        + ("" if norm is None else f" grad norm: {norm:.3f} |")
        + f" params norm: 700.000 | number of skipped iterations: {skipped:3} | number of nan iterations:   0 |\n"
    )


def test_megatron_prints_no_loss_for_a_skipped_iteration_nor_for_a_nan(tmp_path):
    lines = [
        megatron(2, None, None, skipped=2),
        megatron(4, 0.0, None, skipped=2, scale=32768),
        megatron(6, 10.5, 3.125),
        " validation loss at iteration 6 | lm loss value: 9.000000E+00 | lm loss PPL: 8.1E+03 |\n",
        megatron(8, 10.25, 3.0),
        megatron(10, None, float("nan")),
    ]
    found = read_text(tmp_path, BEFORE + "".join(lines))
    assert found.only() == {6: 10.5, 8: 10.25, 10: NAN}
    assert found.only("grad_norm") == {6: 3.125, 8: 3.0, 10: NAN}
    assert found.only("loss_scale") == {2: 65536, 4: 32768, 6: 65536, 8: 65536, 10: 65536}
    assert found.only("lr") == dict.fromkeys(range(2, 11, 2), 1e-4)
    assert found.log.attempts[0]["loss"].averaged


def trainer_dict(loss, epoch):
    return f"{{'loss': {loss}, 'grad_norm': 1.5, 'learning_rate': 5e-05, 'epoch': {epoch}}}\n"


def test_the_trainers_rows_go_back_with_the_epoch(tmp_path):
    rows = [(4, 0.25), (3, 0.5), (9, 0.75), (9, 1.0), (2, 0.75)]
    found = read_text(tmp_path, BEFORE + "".join(trainer_dict(*row) for row in rows) + AFTER)
    assert found.attempts() == [{1: 4, 2: 3, 3: 9, 4: 9}, {3: 2}]
    assert found.log.hides_nan_loss and found.log.unit == "row" and found.log.resumed_at == (3,)


@pytest.mark.parametrize(
    "line", ["step 3 | lr 3.0e-04 | loss 1.25E+01\n", trainer_dict(12.5, 0.75), megatron(3, 12.5, 1)]
)
def test_a_kill_at_any_byte_of_the_last_line_is_never_misread_in_silence(tmp_path, line):
    earlier = "".join(
        line.replace(" 3 ", f" {n} ").replace(" 3/", f" {n}/").replace("0.75", f"0.{n}") for n in (1, 2)
    )
    whole = read_text(tmp_path, earlier + line)
    for end in range(max(len(line) - 220, 0), len(line)):
        found = read_text(tmp_path, earlier + line[:end])
        for quantity in found.log.attempts[0]:
            assert found.only(quantity).items() <= whole.only(quantity).items(), line[:end]
