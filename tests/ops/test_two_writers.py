"""Real commands that change one dump at once."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from gradtool.storage.temporaries import INTENT_LOG_NAME
from tests.storage.processes import on_another_node, python_process, without_locks
from tests.support import files_in, read, run_process, write, write_indexed

# The real command, which waits for a line just before its Nth call of a function of `os`.
PAUSING = """
from gradtool.cli.main import main
import gradtool.cli.clip
name, countdown = sys.argv.pop(1), int(sys.argv.pop(1))
function = getattr(os, name)
def pausing(*arguments):
    global countdown
    if not (countdown := countdown - 1):
        print("paused")
        input()
    return function(*arguments)
setattr(os, name, pausing)
if not countdown:
    print("paused")
    input()
main()
"""
AT_THE_START, WHILE_WRITING, BETWEEN_RENAMES = ("fsync", 0), ("fsync", 1), ("replace", 2)


@contextmanager
def paused(where, *arguments, **options):
    with python_process(PAUSING, *where, *arguments, stderr=subprocess.PIPE, **options) as process:
        assert process.stdout.readline() == "paused\n"
        yield process


def go_on(process):
    print(file=process.stdin, flush=True)


def clip(dump, limit):
    return "clip", dump, "--max-value", limit, "--in-place"


def shards(folder):
    return write_indexed(folder, [{"a": [9]}, {"b": [9]}, {"c": np.full(5000, 9, np.float32)}])


def values_in(folder):
    """Of a folder that holds the dump and nothing else."""
    assert len(os.listdir(folder)) == 4
    tensors = [tensor for path in folder.glob("*.safetensors") for tensor in read(path).values()]
    return set(np.concatenate(tensors).tolist())


@pytest.mark.parametrize("where", [WHILE_WRITING, BETWEEN_RENAMES])
@pytest.mark.parametrize("is_killed", [False, True])
def test_the_second_clip_waits_and_then_reads_what_the_first_left(tmp_path, where, is_killed):
    with (
        paused(where, *clip(shards(tmp_path), 1)) as first,
        paused(AT_THE_START, *clip(tmp_path, 2)) as second,
    ):
        go_on(second)
        assert f"waiting for process {first.pid} on" in second.stderr.readline()
        first.kill() if is_killed else go_on(first)
        assert (first.wait(), second.wait()) == (-9 * is_killed, 0)
    assert values_in(tmp_path) == {2 if is_killed and where == WHILE_WRITING else 1}


def test_ctrl_c_ends_the_wait_and_leaves_the_lock_to_its_holder(tmp_path):
    with (
        paused(WHILE_WRITING, *clip(shards(tmp_path), 2)) as first,
        paused(AT_THE_START, *clip(tmp_path, 1)) as second,
    ):
        before = files_in(tmp_path)
        go_on(second)
        assert "waiting" in second.stderr.readline()
        second.send_signal(2)
        assert (second.wait(), files_in(tmp_path)) == (130, before)
        go_on(first)
        assert first.wait() == 0
    assert values_in(tmp_path) == {2}


def test_another_dump_in_the_folder_is_not_held_up(cli, tmp_path):
    one, other = (write(tmp_path / f"step_{step}.safetensors", {"w": [9]}) for step in (1, 2))
    with paused(WHILE_WRITING, *clip(one, 1)) as first:
        assert cli(*clip(other, 2)).code == 0
        go_on(first)
        assert first.wait() == 0
    assert {name: read(data)["w"].item() for name, data in files_in(tmp_path).items()} == {
        one.name: 1,
        other.name: 2,
    }


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_writer_that_no_lock_held_back_does_not_undo_the_other(tmp_path, tmp_path_factory, has_locks):
    env = None if has_locks else without_locks(tmp_path_factory)
    shards(tmp_path)
    # One shard by name is another dump than the folder, so it has another lock.
    rival = tmp_path / "model-00002-of-00003.safetensors" if has_locks else tmp_path
    with paused(("fsync", 3), *clip(tmp_path, 2), "--force", env=env) as first:
        done = run_process(*clip(rival, 1), "--force", env=env)
        assert (done.returncode, done.stderr.count(b"cannot be locked")) == (0, not has_locks)
        go_on(first)
        assert first.wait() == 2
        assert "changed or was replaced" in first.stderr.read()
    assert values_in(tmp_path) == ({1, 9} if has_locks else {1})


@pytest.mark.parametrize("is_first_done", [False, True])
def test_two_nodes_that_both_found_their_input_unchanged(tmp_path, tmp_path_factory, is_first_done):
    env = on_another_node(tmp_path_factory)
    # The fourth fsync is of the intent log's draft, which comes after the check of the input.
    with (
        paused(("fsync", 4), *clip(shards(tmp_path), 2), env=env) as second,
        paused(BETWEEN_RENAMES, *clip(tmp_path, 1), env=other_host(env, tmp_path_factory)) as first,
    ):
        if is_first_done:
            go_on(first)
            first.wait()
        go_on(second)
        assert (second.wait(), "try again" in second.stderr.read()) == (2, True)
        if not is_first_done:
            assert (tmp_path / INTENT_LOG_NAME).exists()
            go_on(first)
        assert first.wait() == 0
    assert values_in(tmp_path) == {1}


def other_host(env, tmp_path_factory):
    """Gives the process another host name, so that it spares the temporary files of this host's writers."""
    folder = tmp_path_factory.mktemp("host")
    (folder / "sitecustomize.py").write_text(
        "import os\nname = os.uname()\nos.uname = lambda: os.uname_result((name[0], 'other', *name[2:]))"
    )
    return env | {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [env.get("PYTHONPATH")])])}


def test_another_node_completes_a_swap_whose_writer_is_alive(tmp_path, tmp_path_factory):
    with paused(BETWEEN_RENAMES, *clip(shards(tmp_path), 1)) as writer:
        assert run_process("recover", tmp_path, env=on_another_node(tmp_path_factory)).returncode == 0
        go_on(writer)
        assert writer.wait() == 0
    assert values_in(tmp_path) == {1}


def test_shards_are_not_clipped_in_place_without_a_lock(tmp_path, tmp_path_factory):
    env, before = without_locks(tmp_path_factory), files_in(shards(tmp_path))
    done = run_process(*clip(tmp_path, 1), env=env)
    assert (done.returncode, b"--force" in done.stderr, files_in(tmp_path)) == (2, True, before)
    assert run_process(*clip(tmp_path / "model-00002-of-00003.safetensors", 1), env=env).returncode == 0


def test_recover_spares_a_write_in_progress(cli, tmp_path):
    with paused(("fsync", 3), *clip(shards(tmp_path), 1)) as writer:
        assert "removed 0 temporary files" in cli("recover", tmp_path).err
        go_on(writer)
        assert writer.wait() == 0
    assert values_in(tmp_path) == {1}


def test_live_renames_are_not_taken_for_interrupted_ones(cli, tmp_path):
    with (
        paused(BETWEEN_RENAMES, *clip(shards(tmp_path), 1)) as writer,
        paused(AT_THE_START, "recover", tmp_path) as recover,
    ):
        assert f"process {writer.pid} on {os.uname().nodename} is replacing" in cli.error("norm", tmp_path)
        go_on(recover)
        assert "waiting" in recover.stderr.readline()
        go_on(writer)
        assert (writer.wait(), recover.wait()) == (0, 0)
    assert values_in(tmp_path) == {1}


@pytest.mark.parametrize("where", [("link", 2), ("replace", 1), ("replace", 2)])
def test_a_killed_write_to_two_folders_ends_all_old_or_all_new(cli, tmp_path, where):
    files = [write(tmp_path / name / "g.safetensors", {name: [9]}) for name in "ab"]
    with paused(where, "clip", *files, "--shards", "--max-value", 1, "--in-place"):
        pass
    assert [cli("recover", tmp_path / name).code for name in "ba"] == [0, 0]
    # The links create the folders' intent logs.
    assert {name: read(data)[name[0]].item() for name, data in files_in(tmp_path).items()} == dict.fromkeys(
        ["a/g.safetensors", "b/g.safetensors"], 9 if where == ("link", 2) else 1
    )


@pytest.mark.parametrize("race", range(5))
def test_a_free_race(tmp_path, race):
    commands = [clip(shards(tmp_path), limit) for limit in (1, 2, 3)] + [("recover", tmp_path)]
    with ExitStack() as stack:
        racers = [stack.enter_context(paused(AT_THE_START, *command)) for command in commands]
        for racer in racers[race % 4 :] + racers[: race % 4]:
            go_on(racer)
        assert [racer.wait() for racer in racers] == [0] * 4, [racer.stderr.read() for racer in racers]
    assert values_in(tmp_path) == {1}
