"""Writers that the tests cannot install, in the forms that their source gives."""

import json

import pytest

from tests.logs.support import NAN, as_dict, read_text, table

LOSSES = {10: 4.25, 20: 3.5, 30: NAN}
# Each writer's lines for one step, and whether its loss is a mean.
WRITERS = {
    "torchtitan's pipeline": (
        "[rank0]:[titan] - root - INFO - step: {s:2}  loss: -1.0000  grad_norm:  1.5000  tps: 1,234\n"
        "[rank7]:[titan] - root - INFO - step: {s:2}  loss: {loss:7.4f}  grad_norm:  1.5000  tps: 1,234",
        False,
    ),
    "mmcv by iteration": (
        "2021-01-01 10:00:00,123 - mmseg - INFO - Iter [{s}/800]\tlr: 1.000e-02, eta: 1 day, 1:02:03, time: 0.5, "
        "data_time: 0.1, memory: 900, decode.loss_ce: 9.0, decode.acc_seg: 50.0, loss: {loss}, grad_norm: 1.5",
        True,
    ),
    "mmengine": (
        "01/02 10:00:00 - mmengine - INFO - Epoch(train)  [1][{s:3}/100]  base_lr: 1.0e-03 lr: 1.0e-04  "
        "eta: 0:01:02  time: 0.5  data_time: 0.1  grad_norm: 1.5  loss: {loss}  loss_cls: 9.0\n"
        "01/02 10:00:00 - mmengine - INFO - Epoch(val)  [1][5/5]  loss: 9.0",
        True,
    ),
    "Detectron2": (
        "[01/02 10:00:00] d2.utils.events INFO:  eta: 0:01:02  iter: {s}  total_loss: {loss}  loss_cls: 9  "
        "loss_box_reg: 9  time: 0.5  data_time: 0.1  lr: 0.001  max_mem: 900M",
        True,
    ),
    "fairseq": (
        "2021-01-01 10:00:00 | INFO | train_inner | epoch 001:  7 / 90 loss={loss}, nll_loss=9, wps=900, "
        "num_updates={s}, lr=0.001, gnorm=1.5\n"
        "2021-01-01 10:00:00 | INFO | train | epoch 001 | loss 9 | wps 900 | num_updates {s} | gnorm 9",
        True,
    ),
    "fairseq's JSON": (
        '[2021-01-01 10:00:00,123][train_inner][INFO] - {{"epoch": 1, "update": 0.5, "loss": "{loss}", '
        '"wps": "900", "num_updates": "{s}", "gnorm": "1.5"}}\n'
        '[2021-01-01 10:00:00,123][train][INFO] - {{"epoch": 1, "train_loss": "9", "train_num_updates": "{s}"}}',
        True,
    ),
    "build-nanogpt": (
        "validation loss: 9.0\nstep {s:5} | loss: {loss} | lr 6.0e-04 | norm: 1.5 | dt: 9.1ms",
        False,
    ),
    "build-nanogpt's log.txt": ("{s} val 9.0\n{s} hella 0.25\n{s} train {loss}", False),
    "llm.c's main.log": ("s:{s} tel:9.0\ns:{s} trl:{loss} lr:0.0006 norm:1.5", False),
    "modded-nanogpt": (
        "step:{s}/90 train_loss:{loss} train_time:900ms step_avg:nanms\n"
        "step:{s}/90 val_loss:9.0 train_time:900ms step_avg:9.10ms",
        False,
    ),
    "nanochat": (
        "step {s:05}/00090 (1.50%) | loss: {loss} | grad norm: 1.5 | lrm: 1.00 | tok/sec: 1,234",
        True,
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_writer_s_losses_and_norms(tmp_path, writer):
    lines, is_mean = WRITERS[writer]
    found = read_text(
        tmp_path, "".join(lines.format(s=s, loss=float(loss)) + "\n" for s, loss in LOSSES.items())
    )
    assert found.only() == LOSSES
    assert found.attempts("grad_norm") == [dict.fromkeys(LOSSES, 1.5)] * ("norm" in lines)
    assert found.log.attempts[0]["loss"].averaged == is_mean


@pytest.mark.parametrize("writer", WRITERS)
def test_a_long_log_is_read_as_a_short_one_is(tmp_path, writer):
    losses = {step: 1 + step % 8 / 4 for step in range(1, 2500)}
    text = "".join(WRITERS[writer][0].format(s=s, loss=loss) + "\n" for s, loss in losses.items())
    assert read_text(tmp_path, text).only() == losses


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_detectron2_s_metrics(tmp_path):
    rows = [{"eta_seconds": 9, "iteration": s, "loss_cls": 9, "total_loss": 1 / s} for s in (2, 4)]
    found = read_text(tmp_path, json_lines([*rows, {"bbox/AP": 30.0, "iteration": 5}]))
    assert found.only() == {2: 0.5, 4: 0.25} and found.log.attempts[0]["loss"].averaged


@pytest.mark.parametrize(
    ("validated", "second_epoch"), [(130, [180, 230]), (17, [150, 200]), (500, [150, 200])]
)
def test_mmcv_s_validation_row_may_give_the_epoch_s_length(tmp_path, validated, second_epoch):
    rows = [{"env_info": "torch 1.9", "seed": 0}]
    for epoch in (1, 2):
        rows += [{"mode": "train", "epoch": epoch, "iter": at, "lr": 0.0, "loss": 2.5} for at in (50, 100)]
        rows += [{"mode": "val", "epoch": epoch, "iter": validated, "lr": 0.0, "loss": 9}]
    found = read_text(tmp_path, json_lines(rows))
    assert (found.only(), found.attempts("lr")) == (dict.fromkeys([50, 100, *second_epoch], 2.5), [])


@pytest.mark.parametrize(
    "bar",
    [
        "{n}/{total} [=====>....] - ETA: 0s - loss: {loss} - accuracy: 0.8",
        "\x1b[1m{n}/{total}\x1b[0m \x1b[32m\u2501\u2501\x1b[0m \x1b[1m1s\x1b[0m 5ms/step - acc: 0.8 - loss: {loss}",
        "{n}/{total} - 1s - loss: {loss} - 1s/epoch - 5ms/step",
    ],
)
def test_keras_s_epochs_end_before_evaluate(tmp_path, bar):
    text = ""
    for epoch in (1, 2, 3):
        text += f"Epoch {epoch}/3\n{bar.format(n=1, total=200, loss=7)}\r"
        text += f"{bar.format(n=200, total=200, loss=4 - epoch)} - val_loss: 9.0\n"
    found = read_text(tmp_path, text + bar.format(n=40, total=40, loss=9) + "\n")
    assert (found.only(), found.log.unit) == ({1: 3, 2: 2, 3: 1}, "epoch")


def test_ultralytics_parts_are_added_up_in_either_form(tmp_path):
    printed = ""
    for epoch in (1, 2):
        printed += "\n      Epoch    GPU_mem   box_loss   cls_loss   dfl_loss  Instances       Size\n"
        for batch, box in ((1, 9), (2, 1 / epoch)):
            printed += f"\r  {epoch}/2  2.1G  {box}  2  4  31  640: {50 * batch}%|##| {batch}/2 [00:01<00:01]"
        printed += "\n  Class  Images  Instances  Box(P  R  mAP50  mAP50-95): 100%|##| 1/1 [00:01<00:00]\n"
        printed += "  all  100  500  0.5  0.4  0.2  0.2\n"
    header = "epoch,train/box_loss,train/cls_loss,train/dfl_loss,val/box_loss,lr/pg0,lr/pg1"
    for text in (printed, table([(epoch, 1 / epoch, 2, 4, 9, 0.1, 0.2) for epoch in (1, 2)], header)):
        found = read_text(tmp_path, text)
        assert (found.only(), found.log.unit) == ({1: 7, 2: 6.5}, "epoch")
        assert found.log.attempts[0]["loss"].derivation.replace("train/", "") == (
            "the sum of box_loss, cls_loss and dfl_loss"
        )


def signals_in(found):
    return {name: list(as_dict(signal).values()) for name, signal in found.log.attempts[0].items()}


def test_verl_s_figures_are_the_actor_s(tmp_path):
    line = (
        "\x1b[36m(main_task pid=7)\x1b[0m step:{} - critic/vf_loss:9.000 - critic/grad_norm:9.000 - critic/lr:0.009"
        " - actor/entropy_loss:0.500 - actor/kl_loss:0.010 - actor/pg_loss:-0.250 - actor/ppo_kl:9.000"
        " - actor/grad_norm:1.500 - actor/lr:0.000 - critic/rewards/mean:0.750 - critic/rewards/max:9.000"
        " - critic/returns/mean:9.000 - timing_s/step:9.100\n"
    )
    found = read_text(tmp_path, line.format(1) + line.format(2))
    expected = {"loss": -0.25, "reward": 0.75, "grad_norm": 1.5, "kl": 0.01, "entropy": 0.5}
    assert signals_in(found) == {name: [value] * 2 for name, value in expected.items()}


@pytest.mark.parametrize(("extra", "shares"), [({}, [0, 1]), ({"frac_reward_zero_std": 0.25}, [0.25, 0.25])])
def test_trl_s_share_of_groups_with_equal_rewards(tmp_path, extra, shares):
    row = {"loss": 0.0, "learning_rate": 0.5, "rewards/format/mean": 9, "reward": 3.0, "kl": 0.25, **extra}
    found = read_text(
        tmp_path, "".join(f"{row | {'reward_std': std, 'epoch': 1 - std}}\n" for std in (0.5, 0.0))
    )
    expected = {
        "loss": [0, 0],
        "lr": [0.5, 0.5],
        "reward": [3, 3],
        "kl": [0.25, 0.25],
        "equal_rewards": shares,
    }
    assert signals_in(found) == expected
