import gzip
import json
import os
import pickle
import zipfile

import pytest

from gradtool.errors import DumpError
from gradtool.logs.formats.cells import TableBuilder
from gradtool.logs.formats.detection import is_log
from gradtool.logs.search import log_of_files
from tests.logs.support import NAN, find, table, write


def curve(steps, shift=0):
    return {step: 1 + shift + step % 7 / 2 + step / 64 for step in steps}


def state(losses):
    history = [
        {"epoch": s / 100, "learning_rate": 0.5, "loss": loss, "step": s} for s, loss in losses.items()
    ]
    return json.dumps({"global_step": max(losses, default=0), "log_history": history}, indent=2)


def dicts(losses):
    return "".join(
        f"{{'loss': {loss:.4g}, 'learning_rate': 0.5, 'epoch': {s / 100}}}\n" for s, loss in losses.items()
    )


def lines(losses):
    return "".join(f"step {step} loss {loss:.4f}\n" for step, loss in losses.items())


NO_LOGS = {
    "config.json": '{\n  "learning_rate": 0.1,\n  "loss": 1\n}\n',
    "train_results.json": '{"epoch": 3.0, "train_loss": 0.5, "train_runtime": 9}',
    "eval_log.csv": table([(1, 9), (2, 9)]),
    "vocab.txt": "step\nloss\n1\n2\n",
    "README.md": "| step | loss |\n| 1 | 9 |\n",
    "notes.txt": "Try lr=0.1 next. The final loss: 0.4\n",
    "sweep.csv": "lr,loss\n0.1,3\n0.2,4\n0.3,5\n",
    "data/train.jsonl": '{"text": "step 1 loss 9"}\n' * 50_000,
    "data/train.csv": "id,loss\n" + "1,9\n" * 300_000,
    "grads/gradtool-journal.jsonl": '{"gradtool_journal":1}\n{"step":1,"loss":9}\n',
    "timeline.csv": "step,numel,nan,loss,partial\n1,5,0,9,false\n",
    "steps.jsonl": '{"step": 1, "numel": 5, "loss": 9, "partial": false}\n',
    "empty.log": "",
}


def test_files_that_are_no_logs_are_passed_over_in_silence(tmp_path):
    write(tmp_path, NO_LOGS)
    assert find(tmp_path) == (None, [])
    write(tmp_path, {"logs/log.csv": table(curve(range(5)).items())})
    found = find(tmp_path)
    assert (found.only(), found.notices) == (curve(range(5)), [])


@pytest.mark.parametrize(
    ("name", "header", "is_log"),
    [
        ("claims.csv", "id,loss", False),
        ("train_data.csv", "id,loss", False),
        ("prices.csv", "step,value", False),
        ("run.csv", "step,loss", True),
        ("metrics.csv", "lr,loss", True),
    ],
)
def test_only_the_start_of_a_large_data_set_is_read(tmp_path, monkeypatch, name, header, is_log):
    rows = table(((row, 2.5) for row in range(150_000)), header)
    write(tmp_path, {name: rows})
    converted = []
    add = TableBuilder.add
    monkeypatch.setattr(
        TableBuilder, "add", lambda self, row, *rest: converted.append(row) or add(self, row, *rest)
    )
    assert bool(find(tmp_path).log) == is_log
    assert max(converted) == (150_001 if is_log else 10_000)


def test_checkpoints_of_one_attempt_are_one_history(tmp_path):
    files = {f"checkpoint-{n}/trainer_state.json": state(curve(range(10, n + 1, 10))) for n in (5, 20, 100)}
    write(tmp_path, files)
    found = find(tmp_path)
    assert (found.only(), found.notices) == (curve(range(10, 101, 10)), [])
    assert found.log.paths == (str(tmp_path / "checkpoint-100/trainer_state.json"),)


@pytest.mark.parametrize(
    ("times", "spans"),
    [
        ((100, 200, 300), [(10, 100), (30, 60)]),
        ((100, 100, 100), [(10, 100), (30, 60)]),
        ((1, 300, 200), [(10, 60), (30, 100)]),
    ],
)
def test_an_abandoned_attempt_may_have_left_higher_checkpoints(tmp_path, times, spans):
    histories = {
        20: curve([10, 20]),
        100: curve(range(10, 101, 10)),
        60: curve([10, 20]) | curve(range(30, 61, 10), 5),
    }
    paths = write(
        tmp_path, {f"checkpoint-{n}/trainer_state.json": state(losses) for n, losses in histories.items()}
    )
    for path, time in zip(paths, times, strict=True):
        os.utime(path, (time, time))
    found = find(tmp_path)
    assert (found.spans(), found.log.resumed_at) == (spans, (30,))
    assert found.has_notice("do not show their order") == (times[1] == times[2])


def test_a_finished_run_that_was_trained_further_is_one_history(tmp_path):
    final = json.loads(state(curve([10, 20])))
    final["log_history"].append({"step": 20, "train_loss": 9, "train_runtime": 5})
    further = curve(range(10, 51, 10))
    write(
        tmp_path,
        {"trainer_state.json": json.dumps(final), "checkpoint-50/trainer_state.json": state(further)},
    )
    found = find(tmp_path)
    assert (found.only(), found.notices) == (further, [])


@pytest.mark.parametrize("first_printed", [10, 30, 50])
def test_the_trainers_output_goes_on_past_its_last_checkpoint(tmp_path, first_printed):
    printed = dicts(curve(range(first_printed, 71, 10)))
    write(
        tmp_path,
        {"checkpoint-40/trainer_state.json": state(curve(range(10, 41, 10))), "slurm-7.out": printed},
    )
    found = find(tmp_path)
    assert found.only() == pytest.approx(curve(range(10, 71, 10)), rel=1e-3)
    assert found.log.hides_nan_loss and found.log.unit == "step" and not found.has_notice("numbered")


def test_output_from_long_after_the_last_checkpoint_is_not_given_its_next_steps(tmp_path):
    saved, printed = curve(range(10, 41, 10)), curve(range(200, 250, 10), 5)
    write(tmp_path, {"checkpoint-40/trainer_state.json": state(saved), "out.log": dicts(printed)})
    found = find(tmp_path)
    assert found.only() == saved and found.has_notice("not used: out.log")


def test_printed_output_is_used_only_if_it_shows_more(tmp_path):
    rows = table([(*row, 0.5) for row in curve(range(20)).items()], "step,loss,grad_norm")
    counted_from_one = {step + 1: loss for step, loss in curve(range(20)).items()}
    write(tmp_path, {"log.csv": rows, "stdout.log": lines(counted_from_one)})
    found = find(tmp_path)
    assert found.only() == curve(range(20))
    assert found.notices == [f"{tmp_path}: the log is read from log.csv; not used: stdout.log"]
    write(tmp_path, {"stdout.log": lines(counted_from_one | {21: float("nan")})})
    found = find(tmp_path)
    assert found.only()[21] == NAN


def test_a_bar_that_counts_micro_batches_does_not_reach_further(tmp_path):
    bars = "".join(
        f"\r5%|  | {n}/40 [00:01<00:01, loss={loss}]" for n, loss in curve(range(1, 41), 3).items()
    )
    write(
        tmp_path,
        {"lightning_logs/version_0/metrics.csv": table(curve(range(20)).items()), "stdout.log": bars},
    )
    assert find(tmp_path).only() == curve(range(20))


def test_nor_do_lines_that_count_them(tmp_path):
    write(tmp_path, {"log.csv": table(curve(range(20)).items()), "stdout.log": lines(curve(range(40), 3))})
    assert find(tmp_path).only() == curve(range(20))


def test_lightnings_versions_are_resumes_and_restarts(tmp_path):
    versions = {8: range(30), 9: range(20, 40), 10: range(5)}
    write(
        tmp_path,
        {f"lightning_logs/version_{n}/metrics.csv": table(curve(s).items()) for n, s in versions.items()},
    )
    found = find(tmp_path)
    assert (found.spans(), found.log.resumed_at) == ([(0, 29), (20, 39), (0, 4)], (20,))


def test_a_file_for_each_quantity_is_one_log(tmp_path):
    write(
        tmp_path / "b", {"loss.csv": table([(1, 3), (2, 2)]), "norms.csv": table([(1, 5)], "step,grad_norm")}
    )
    found = find(tmp_path / "b")
    assert (found.only(), found.only("grad_norm")) == ({1: 3, 2: 2}, {1: 5})


@pytest.mark.parametrize(
    ("pattern", "text", "choices"),
    [
        ("sweep/lr{}/checkpoint-9/trainer_state.json", state, "sweep/lr1, sweep/lr2"),
        ("seed{}/lightning_logs/version_0/metrics.csv", lambda losses: table(losses.items()), "seed1, seed2"),
        ("run_{}.csv", lambda losses: table(losses.items()), "run_1.csv, run_2.csv"),
        ("slurm-123456_{}.out", lines, "slurm-123456_1.out, slurm-123456_2.out"),
    ],
)
def test_a_sweep_is_refused_with_its_runs(tmp_path, pattern, text, choices):
    write(tmp_path, {pattern.format(run): text(curve(range(1, 10), run)) for run in (1, 2)})
    with pytest.raises(DumpError, match=f"several runs: {choices}; name one"):
        find(tmp_path)


def test_copies_and_an_epochs_summary_are_no_other_runs(tmp_path):
    losses = curve(range(1, 10))
    summary = table([(1, 3), (2, 2), (3, 1)], "epoch,loss")
    write(
        tmp_path,
        {"log.csv": table(losses.items()), "backup/log.csv": table(losses.items()), "history.csv": summary},
    )
    assert find(tmp_path).log.paths == (str(tmp_path / "log.csv"),)


def test_a_link_to_itself_is_passed_over(tmp_path):
    write(tmp_path, {"log.csv": table([(1, 3)])})
    (tmp_path / "latest").symlink_to("latest")
    assert find(tmp_path).only() == {1: 3}


@pytest.mark.parametrize("stem", ["slurm-1.{}", "slurm-1234567.{}", "std{}.log", "job.{0[0]}77"])
@pytest.mark.parametrize("rows_in", ["out", "err"])
def test_a_job_s_two_streams_are_one_log(tmp_path, stem, rows_in):
    other = {"out": "err", "err": "out"}[rows_in]
    files = {stem.format(rows_in): lines(curve(range(9))), stem.format(other): "loading\nLoss is nan\n"}
    paths = list(map(str, write(tmp_path, files)))
    for log in (find(tmp_path).log, log_of_files(paths, [], {}), log_of_files(paths[::-1], [], {})):
        assert [len(attempt["loss"]) for attempt in log.attempts] == [9]
        assert log.ending == ("nonfinite", "Loss is nan", f"{paths[1]}, line 2")


def test_an_earlier_job_s_error_is_no_ending(tmp_path):
    files = {"slurm-9.out": lines(curve(range(9))), "slurm-9.err": "RuntimeError: no memory\n"}
    write(tmp_path, files | {"slurm-10.out": lines(curve(range(6, 20))), "slurm-10.err": "loading\n"})
    found = find(tmp_path)
    assert (found.spans(), found.log.ending) == ([(0, 8), (6, 19)], None)


TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 3, in f\n    g()\nOSError: no disk\n'
BAR = " 5%|  | {}/9 [00:01<00:09]\n"


@pytest.mark.parametrize(
    ("text", "is_ending"),
    [
        ("OSError: no disk\nUsing the cached copy\n", False),
        (TRACEBACK + "2025-01-01 10:00:00 INFO loaded the data\n", False),
        (TRACEBACK + BAR.format(1) + BAR.format(2), False),
        ("WARNING:root:could not save a sample\n" + TRACEBACK, False),
        ("Exception ignored in: <function Pool.__del__>\n" + TRACEBACK, False),
        ("OSError: no disk\nsrun: error: n1: task 0: Exited with exit code 1\n", True),
        (TRACEBACK + "See the manual for more.\n", True),
        (TRACEBACK + BAR.format(8) + "wandb: Synced 5 files\n[INFO] Killing subprocess 7\n", True),
        ("WARNING:root:this option is deprecated\n" + TRACEBACK, True),
        ("Exception ignored in: <f>\n" + TRACEBACK.replace("OSError", "queue.Empty") + TRACEBACK, True),
        ("KeyError: 3\nUsing the default\n" + TRACEBACK, True),
    ],
)
def test_an_error_that_the_job_outlived_is_no_ending(tmp_path, text, is_ending):
    write(tmp_path, {"slurm-1.out": lines(curve(range(9))), "slurm-1.err": text})
    ending = find(tmp_path).log.ending
    assert (ending and ending.text) == ("OSError: no disk" if is_ending else None)


@pytest.mark.parametrize(("seconds", "is_ending"), [(-600, True), (30, True), (600, False)])
def test_an_error_is_no_ending_if_the_job_printed_rows_long_after_it(tmp_path, seconds, is_ending):
    out, err = write(tmp_path, {"slurm-1.out": lines(curve(range(9))), "slurm-1.err": TRACEBACK})
    os.utime(out, (0, err.stat().st_mtime + seconds))
    assert (find(tmp_path).log.ending is not None) == is_ending


def test_a_nan_is_an_ending_whatever_surrounds_it(tmp_path):
    text = "WARNING: upload failed\n" + TRACEBACK.replace("no disk", "NaN loss") + "Saving the batch\n"
    write(tmp_path, {"slurm-1.out": lines(curve(range(9))), "slurm-1.err": text})
    assert find(tmp_path).log.ending.kind == "nonfinite"


def test_secrets_in_quoted_text_are_hidden(tmp_path):
    error = "OSError: https://me:hunter2@host/a?X-Amz-Signature=abc123 failed\n"
    write(tmp_path, {"a/out.log": lines(curve(range(9))) + error, "b/out.log": error})
    with pytest.raises(DumpError) as refusal:
        log_of_files([str(tmp_path / "b/out.log")], [], {})
    for text in (find(tmp_path / "a").log.ending.text, str(refusal.value)):
        assert "OSError" in text and "hunter2" not in text and "abc123" not in text


def test_a_column_that_is_not_there_is_not_passed_over(tmp_path):
    write(tmp_path, NO_LOGS | {"log.csv": table([(1, 3, 4)], "step,d_loss,g_loss")})
    with pytest.raises(DumpError, match="the log has 'step', 'd_loss', 'g_loss'"):
        find(tmp_path, loss="g")
    assert find(tmp_path, loss="g_loss").only() == {1: 4}


def test_text_is_told_from_tensors_by_its_first_bytes(tmp_path):
    text = b"step,loss\n1,2\n"
    logs = [text, text.decode().encode("utf-16"), gzip.compress(text), b"\x1b[31mloss\x08\x08\x08\x08\x08\r"]
    header = b'{"w":{"dtype":"F32","shape":[99],"data_offsets":[0,396]}}'
    others = [len(header).to_bytes(8, "little") + header + bytes(396), pickle.dumps("a"), b"", bytes(99)]
    for content in logs + others:
        (tmp_path / "file").write_bytes(content)
        assert is_log(str(tmp_path / "file")) == (content in logs)
    with zipfile.ZipFile(tmp_path / "file", "w") as archive:
        archive.writestr("log.csv", text)
    assert not any(is_log(str(tmp_path / name)) for name in ("file", ".", "missing"))
