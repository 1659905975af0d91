import pytest

from tests.logs.support import NAN, read_paths, read_text, table, write


@pytest.mark.parametrize(
    ("steps", "spans", "resumed_at"),
    [
        ([*range(200), *range(50, 104)], [(0, 199), (50, 103)], (50,)),
        ([*range(20), *range(10)], [(0, 19), (0, 9)], ()),
        ([*range(10), 8, 9, 10], [(0, 9), (8, 10)], (8,)),
        ([1, 2, 3, 1, 2, 3], [(1, 3), (1, 3)], ()),
        ([1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 4, 4, 5, 5], [(1, 6), (4, 5)], (4,)),
        ([1, 1, 2, 2, 3, 3], [(1, 3)], ()),  # ranks
        ([1, 2, 1, 2, 3, 4, 3, 4, 5, 5], [(1, 5)], ()),  # and a little out of order
        ([1, 3, 2, 4, 5], [(1, 5)], ()),
        ([5, 4, 3, 2, 1], [(1, 5)], ()),
        ([12, 11, 10, *range(20, 0, -1)], [(1, 20), (10, 12)], (10,)),  # newest first, with a resume
        (sorted(range(1, 60), key=str), [(1, 59)], ()),
    ],
)
def test_an_attempt_begins_only_where_the_run_started_again(tmp_path, steps, spans, resumed_at):
    found = read_text(tmp_path, table((step, 1.5) for step in steps))
    assert (found.spans(), found.log.resumed_at) == (spans, resumed_at)


def test_of_rows_that_share_a_step_a_nonfinite_one_counts_or_else_the_last(tmp_path):
    found = read_text(tmp_path, table([(1, 3), (1, 4), (2, "nan"), (2, 5)]))
    assert found.only() == {1: 4, 2: NAN}
    assert found.has_notice("steps repeat on 2 rows")


def test_signals_on_rows_of_their_own_stay_with_their_attempt(tmp_path):
    rows = [row for step in (1, 2, 3, 2) for row in ((step, "", step / 8), (step, step, ""))]
    found = read_text(tmp_path, table(rows, "step,loss,lr"))
    assert found.attempts() == [{1: 1, 2: 2, 3: 3}, {2: 2}]
    assert found.attempts("lr") == [{1: 0.125, 2: 0.25, 3: 0.375}, {2: 0.25}]


@pytest.mark.parametrize("prefix", ["[rank{}]: ", "{}: ", "[default{}]:"])
def test_labelled_ranks_may_be_far_out_of_order(tmp_path, prefix):
    lumps = [(0, 0), (1, 0), (1, 10), (0, 10), (0, 5), (1, 5)]
    lines = [
        f"{prefix.format(rank)}step {step} loss 1.5\n" for rank, at in lumps for step in range(at, at + 10)
    ]
    lines[12] = lines[12].replace("1.5", "nan")
    found = read_text(tmp_path, "".join(lines))
    assert found.spans() == [(0, 19), (5, 14)]
    assert found.attempts()[0][2] == NAN


def test_a_counter_that_starts_again_each_epoch_is_added_up(tmp_path):
    rows = [(epoch, step, 1.5) for epoch in (1, 2, 3, 2) for step in (10, 20, 30)]
    found = read_text(tmp_path, table(rows, "epoch,step,loss"))
    assert [list(attempt) for attempt in found.attempts()] == [list(range(10, 100, 10)), [40, 50, 60]]
    assert found.has_notice("starts again each epoch")


@pytest.mark.parametrize(
    ("starts", "spans"),
    [
        ((0, 20), [(1, 40)]),
        ((0, 20, 40), [(1, 60)]),
        ((0, 0), [(1, 20), (1, 20)]),  # the loss is back at its first value
    ],
)
def test_with_no_epoch_the_loss_tells_a_new_epoch_from_a_restart(tmp_path, starts, spans):
    rows = [(step, 1 + 4 * 0.95 ** (done + step)) for done in starts for step in range(1, 21)]
    assert read_text(tmp_path, table(rows)).spans() == spans


def test_epochs_are_the_steps_if_nothing_else_is_counted(tmp_path):
    found = read_text(tmp_path, table([(0, 3, 9), (1, 2, 9)], "epoch,loss,val_loss"))
    assert (found.only(), found.log.unit) == ({0: 3, 1: 2}, "epoch")
    assert found.log.attempts[0]["loss"].averaged


@pytest.mark.parametrize(
    "text", ["loss\n3\nnan\n2\n", "step,loss\n0,3\n0,nan\n0,2\n", "loss: 3\nloss: nan\nloss: 2\n"]
)
def test_rows_with_no_step_are_numbered(tmp_path, text):
    found = read_text(tmp_path, text)
    assert found.only() == {1: 3, 2: NAN, 3: 2}
    assert found.log.unit == "row" and found.has_notice("numbered from 1")


def printed(steps, loss=1.5):
    return "".join(f"step {step} loss {loss}\n" for step in steps)


def test_the_files_of_a_resumed_job_are_put_in_order(tmp_path):
    files = {
        "slurm-10.out": printed(range(5, 8), 2.5),
        "slurm-11.out": "",
        "slurm-12.out": "srun: error: out of memory\n",
        "slurm-13.out": printed(range(8, 10), 3.5),
        "slurm-9.out": printed(range(10)),
    }
    found = read_paths(write(tmp_path, files))
    assert (found.spans(), found.log.resumed_at) == ([(0, 9), (5, 9)], (5, 8))
    assert found.log.attempts[1]["loss"].source.endswith("slurm-13.out")


def test_a_file_for_each_rank_is_one_run(tmp_path):
    steps = [*range(10), 2, 3]
    found = read_paths(write(tmp_path, {"rank0.log": printed(steps, "nan"), "rank1.log": printed(steps)}))
    assert found.spans() == [(0, 9), (2, 3)]
    assert found.attempts()[1] == {2: NAN, 3: NAN}


def test_the_last_attempt_is_read_though_it_names_its_loss_otherwise(tmp_path):
    first, second = table([(s, 1) for s in range(9)], "step,loss_step"), table([(s, 2) for s in range(4)])
    assert read_paths(write(tmp_path, {"1.csv": first, "2.csv": second})).attempts()[-1] == dict.fromkeys(
        range(4), 2
    )
