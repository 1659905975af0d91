import json

import pytest

import gradtool
from gradtool.errors import DumpError
from tests.logs.support import NAN, as_dict, read_paths, read_text, table, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # load_run gives its notices as warnings


@pytest.mark.parametrize(
    ("quantity", "name", "is_guess"),
    [
        *[
            ("loss", name, False)
            for name in ("loss/train", "Loss/train", "lm loss", "loss_metrics/global_avg_loss")
        ],
        *[("loss", name, True) for name in ("train_mse_loss", "train/nll", "CELoss")],
        *[
            ("grad_norm", name, False)
            for name in ("grad-norm", "gnorm", "grad_2.0_norm_total", "train/grad_norm")
        ],
        ("grad_norm", "debug/grad_norm_before_clip", True),
    ],
)
def test_one_witness_is_enough_under_any_of_its_names(tmp_path, quantity, name, is_guess):
    decoys = "val_loss,ValLoss,loss_weight,max_grad_norm,params norm,lm loss vs samples"
    found = read_text(tmp_path, table([(1, 9, 9, 9, 9, 9, 9, 2.5)], f"step,{decoys},{name}"))
    assert list(found.log.attempts[0]) == [quantity]
    assert found.only(quantity) == {1: 2.5}
    assert found.has_notice("is used as") == is_guess


def test_settings_beside_each_step_are_not_guessed_to_be_figures(tmp_path):
    rows = [(step, 1 / step, "cosine", 1.0, "mse") for step in (1, 2, 4)]
    found = read_text(tmp_path, table(rows, "step,task_loss,lr_schedule,grad_clip_norm,loss_mode"))
    assert list(found.log.attempts[0]) == ["loss"]
    assert found.only() == {1: 1, 2: 0.5, 4: 0.25}


@pytest.mark.parametrize(
    ("names", "are_rivals"),
    [
        (("box_loss", "cls_loss"), False),
        (("loss1", "loss2"), False),
        (("Discriminator Loss", "Generator Loss"), True),
        (("Loss_D", "Loss_G"), True),
        (("errD", "errG"), True),
        (("critic_loss", "actor_loss"), True),
    ],
)
@pytest.mark.parametrize("line", ["step {0} {1}: {2} {3}: {4}\n", "step {0}\n{1}={2}\n{3}={4}\n"])
def test_parts_with_no_total_are_added_up(tmp_path, names, are_rivals, line):
    lines = [line.format(step, names[0], 1 / step, names[1], 4 * step) for step in (1, 2, 4)]
    log = read_text(tmp_path, "".join(lines)).log
    assert as_dict(log.attempts[0]["loss"]) == {1: 5, 2: 8.5, 4: 16.25}
    assert log.attempts[0]["loss"].derivation == f"the sum of {names[0]} and {names[1]}"
    assert log.has_rival_losses == are_rivals


def test_one_part_can_be_asked_for(tmp_path):
    text = table([(1, 0.5, 4), (2, 0.25, 5)], "step,d loss,g loss")
    assert read_text(tmp_path, text, loss="g loss").only() == {1: 4, 2: 5}
    with pytest.raises(
        DumpError, match="the loss column 'g' does not exist; the log has 'step', 'd loss', 'g loss'"
    ):
        read_text(tmp_path, text, loss="g")


def test_any_names_can_be_asked_for(tmp_path):
    for text in (
        "t,l1,l2\n5,0.5,9\n6,0.25,9\n",
        '{"t": 5, "l1": 0.5}\n{"t": 5, "l2": 9}\n{"t": 6, "l1": 0.25}\n',
    ):
        assert read_text(tmp_path, text, step="t", loss="l1").only() == {5: 0.5, 6: 0.25}
    assert read_text(tmp_path, "t=5 l1=0.5\nt=5 l2=9\nt=6 l1=0.25\n", step="t", loss="l1").only() == {
        5: 0.5,
        6: 0.25,
    }


def test_a_loss_that_is_measured_only_at_evaluations_is_no_rival(tmp_path):
    rows = [(0, 3, "", ""), (1, "", 8, 9), (2, 2, "", "")]
    assert read_text(tmp_path, table(rows, "step,loss,train/loss,validation/loss")).only() == {0: 3, 2: 2}


def test_an_epochs_mean_is_used_only_when_nothing_else_is_there(tmp_path):
    found = read_text(tmp_path, table([(9, 3), (19, 2)], "step,train_loss_epoch"))
    assert found.only() == {9: 3, 19: 2}
    assert found.log.attempts[0]["loss"].averaged and found.has_notice("a mean")
    found = read_text(tmp_path, table([(9, 3, 1), (19, 2, 4)], "step,train_loss_epoch,train_loss_step"))
    assert found.only() == {9: 1, 19: 4}
    assert not found.log.attempts[0]["loss"].averaged


def test_many_epochs_show_more_than_a_few_steps(tmp_path):
    rows = [(step, 9 if step % 7 == 0 else "", 1 / step) for step in range(1, 22)]
    assert len(read_text(tmp_path, table(rows, "step,train_loss_step,train_loss_epoch")).only()) == 21


@pytest.mark.parametrize(
    ("extra", "reward"),
    [
        ({"reward": 0.5}, 0.5),
        ({"rollout/ep_rew_mean": 0.5}, 0.5),
        ({"rewards/total_mean": 0.5, "rewards/total_std": 9}, 0.5),
        ({"reward": None}, None),
        ({"eval_reward": 0.5}, None),
        ({"reward_weight": 0.5}, None),
        ({"rewards/chosen": 0.5, "rewards/margins": 0.5}, None),
    ],
)
def test_only_a_training_reward_makes_reinforcement_learning(tmp_path, extra, reward):
    path = tmp_path / "log.jsonl"
    path.write_text("".join(json.dumps({"step": s, "loss": 1, "kl": 2} | extra) + "\n" for s in (1, 2, 3)))
    run = gradtool.load_run(path)
    assert run.logging.has_rewards == bool(reward)
    assert [signal and signal.at(3) for signal in (run.reward, run.kl)] == [reward, reward and 2]


def test_a_reward_can_be_named_and_episodes_are_counted(tmp_path):
    (path,) = write(
        tmp_path, {"log.csv": table([(3, 7, ""), (4, 8, 2), (5, 9, "nan")], "episode,score,loss")}
    )
    run = gradtool.load_run(path, columns={"reward": "score"})
    assert (as_dict(run.reward), as_dict(run.loss)) == ({3: 7, 4: 8, 5: 9}, {4: 2, 5: NAN})
    assert run.logging.has_rewards and run.logging.unit == "episode"


@pytest.mark.parametrize("text", ["step,acc,val_loss\n1,2,3\n2,3,4\n", "step 1 acc 2 val_loss 3\n" * 2])
def test_a_log_with_no_loss_gives_its_columns(tmp_path, text):
    (path,) = write(tmp_path, {"train.log": text})
    for named in (path, tmp_path):
        run = gradtool.load_run(named)
        assert (run.logging.columns, run.loss, run.is_empty) == (("step", "acc", "val_loss"), None, False)


@pytest.mark.parametrize("closing", ["", ', "train_runtime": 3.0'])
def test_the_closing_summary_is_no_step(tmp_path, closing):
    summary = f'{{"step": 2, "train_loss": 8.0{closing}}}'
    assert read_text(tmp_path, f'{{"step": 1, "loss": 3.0}}\n{summary}\n').only() == {1: 3}
    with pytest.raises(DumpError, match="found no training loss"):
        read_text(tmp_path, f'{{"log_history": [{summary}]}}')


@pytest.mark.parametrize(
    ("header", "rows", "expected"),
    [
        ("loss,eval_loss", ["1,3,nan", "1,nan,9", "2,nan,nan", "2,nan,9"], {1: 3, 2: NAN}),
        ("loss,lr,eval_loss", ["1,3,.1,9", "2,nan,nan,nan", "3,nan,.1,nan"], {1: 3, 3: NAN}),
        (
            "loss,lr",
            ["1,nan,.1", "1,3,nan", "2,nan,.1", "2,2,nan", "3,nan,.1", "3,nan,nan"],
            {1: 3, 2: 2, 3: NAN},
        ),
        ("loss,val_loss", ["1,3,9", "2,nan,9"], {1: 3, 2: NAN}),
        (
            "loss",
            [f"{s},{s if s in (0, 3, 6, 9) else 'nan'}" for s in range(13)],
            {0: 0, 3: 3, 6: 6, 9: 9, 12: NAN},
        ),
    ],
)
def test_nan_for_an_empty_cell_is_told_from_a_nan_loss(tmp_path, header, rows, expected):
    assert read_text(tmp_path, "\n".join([f"step,{header}", *rows, ""])).only() == expected


def test_null_is_missing_and_a_lasting_one_is_pointed_out(tmp_path):
    cells = ["3", '"NaN"', "2", "null", "null", "null"]
    found = read_text(tmp_path, "".join(f'{{"step": {s}, "loss": {cell}}}\n' for s, cell in enumerate(cells)))
    assert found.only() == {0: 3, 1: NAN, 2: 2}
    assert found.log.blank_from == 3 and found.has_notice("'loss' is empty from line 4 to the end")


def test_a_bad_norm_does_not_spoil_the_loss(tmp_path):
    found = read_text(tmp_path, table([(1, 3, "inf"), (2, 2, "skipped")], "step,loss,grad_norm"))
    assert (found.only(), found.only("grad_norm")) == ({1: 3, 2: 2}, {1: float("inf")})
    assert found.has_notice("line 3: 'skipped' under 'grad_norm'")


def test_one_run_of_a_wandb_export_brings_its_own_columns(tmp_path):
    names = [
        f'"{run} - train/{key}{band}"'
        for run in "ab"
        for key in ("loss", "grad_norm")
        for band in ("", "__MIN")
    ]
    text = table([[f'"{cell}"' for cell in (0, 1, 1, 2, 2, 3, 3, 4, 4)]], ",".join(['"Step"', *names]))
    with pytest.raises(DumpError, match="--column 'loss=a - train/loss'"):
        read_text(tmp_path, text)
    found = read_text(tmp_path, text, loss="b - train/loss")
    assert (found.only(), found.only("grad_norm")) == ({0: 3}, {0: 4})
    assert found.log.hides_nan_loss and found.has_notice("W&B's count of calls")


def exported(steps, values):
    return table(
        [(1.7e9 + at, *row) for at, row in enumerate(zip(steps, values, strict=True))], "Wall time,Step,Value"
    )


def test_tensorboards_exports_are_named_by_their_files(tmp_path):
    files = {
        "run-a-tag-train_loss (1).csv": exported([1, 2, 3, 2], [4, 3, "NaN", 2]),
        "run-a-tag-train_grad_norm.csv": exported([1, 2, 3, 2], [5, 6, 7, 8]),
        "run-a-tag-eval_loss.csv": exported([2], [9]),
    }
    found = read_paths(write(tmp_path, files))
    assert found.attempts() == [{1: 4, 2: 3, 3: NAN}, {2: 2}]
    assert found.attempts("grad_norm") == [{1: 5, 2: 6, 3: 7}, {2: 8}]
    assert found.log.attempts[1]["grad_norm"].source.endswith("grad_norm.csv") and found.log.hides_nan_loss


def test_an_export_named_after_its_run_needs_to_be_told_its_quantity(tmp_path):
    paths = write(tmp_path, {"lr_0.01.csv": exported([1, 2], [4, 3])})
    with pytest.raises(DumpError, match="--column loss=Value or --column grad_norm=Value"):
        read_paths(paths)
    assert read_paths(paths, grad_norm="Value").only("grad_norm") == {1: 4, 2: 3}


def test_mlflows_export_has_a_row_for_each_value(tmp_path):
    header = '"Run","Run ID","metric","step","timestamp","value"'
    rows = [
        ("a", "f0", "loss", 1, 5, '"\'-2.5"'),
        ("a", "f0", "val_loss", 1, 6, 9),
        ("a", "f0", "lr", 1, 5, 0.5),
    ]
    found = read_text(tmp_path, table(rows, header))
    assert (found.only(), found.only("lr")) == ({1: -2.5}, {1: 0.5})
    two_runs = table([*rows, ("b", "f1", "loss", 1, 7, 4)], header)
    with pytest.raises(DumpError, match="'a - loss' and 'b - loss' could each"):
        read_text(tmp_path, two_runs)
    assert read_text(tmp_path, two_runs, loss="b - loss").only() == {1: 4}


@pytest.mark.parametrize("divisor", [1, 2])
def test_the_sum_or_mean_of_the_parts_is_the_loss(tmp_path, divisor):
    rows = [(step, 1 / step, 3 + step, (1 / step + 3 + step) / divisor) for step in (1, 2, 4)]
    found = read_text(tmp_path, table(rows, "step,pde_loss,edge_loss,mean_loss"))
    assert found.only() == {row[0]: row[3] for row in rows}
    assert found.log.attempts[0]["loss"].derivation is None
