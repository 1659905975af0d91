"""Locks, and the temporary files that they vouch for, between real processes."""

import os
import shutil
import time

import pytest

from gradtool.storage.locks import Lock
from gradtool.storage.temporaries import INTENT_LOG_NAME, clear_abandoned
from gradtool.storage.writer import write_file
from tests.storage.processes import python_process, without_locks

HOLDER = """
from gradtool.storage.locks import Lock
lock = Lock(sys.argv[1])
print(lock.acquire(print))
input()
"""
WRITER = """
from gradtool.storage.writer import Transaction
with Transaction(overwrite=True) as transaction:
    for name in "ab":
        with transaction.create(os.path.join(sys.argv[1], name)) as output:
            output.write_at(0, b"new")
    print("written")
    input()
    transaction.commit()
"""
ELSEWHERE = "os.uname = lambda: os.uname_result(['Linux', 'another-node', '', '', ''])"


@pytest.mark.parametrize("end", ["exit", "kill"])
def test_a_rival_is_kept_out_until_the_holder_ends(tmp_path, end):
    lock = Lock(str(tmp_path / "journal"))
    with python_process(HOLDER, tmp_path / "journal") as holder:
        assert holder.stdout.readline() == "True\n"
        assert not lock.acquire()
        assert lock.holder() == f"process {holder.pid} on {os.uname().nodename}"
        if end == "kill":
            holder.kill()
        holder.communicate("\n")
    assert len(os.listdir(tmp_path)) == (end == "kill")
    assert lock.acquire() and lock.is_held
    lock.release()
    assert not os.listdir(tmp_path)


def test_rivals_in_one_process_and_a_copy_of_the_folder(tmp_path):
    (tmp_path / "run").mkdir()
    first, second = (Lock(str(tmp_path / "run" / "journal")) for _ in range(2))
    assert first.acquire()
    shutil.copytree(tmp_path / "run", tmp_path / "upload")
    assert not second.acquire()
    with python_process(HOLDER, tmp_path / "run" / "journal") as rival:
        assert rival.stdout.readline() == "False\n"
    del first
    assert second.acquire()


FORKING = """
from gradtool.storage.locks import Lock
lock = Lock(sys.argv[1])
lock.acquire()
if not os.fork():
    sys.exit()  # through Python's exit handlers, which must not release the parent's lock
os.wait()
if not os.fork():
    print("worker holds", lock.is_held)
    print("worker heard", input())
    os._exit(0)
os.wait()
"""


def test_a_forked_worker_neither_releases_nor_keeps_the_lock(tmp_path):
    lock = Lock(str(tmp_path / "journal"))
    with python_process(FORKING, tmp_path / "journal") as parent:
        assert parent.stdout.readline() == "worker holds False\n"
        assert not lock.acquire()
        parent.kill()
        parent.wait()
        assert lock.acquire()
        print("this", file=parent.stdin, flush=True)
        assert parent.stdout.readline() == "worker heard this\n"


COUNTER = """
from gradtool.storage.locks import Lock
print("ready")
input()
for _ in range(300):
    lock = Lock(sys.argv[1])
    while not lock.acquire():
        pass
    with open(sys.argv[1], "r+") as file:
        count = int(file.read())
        os.sched_yield()
        file.seek(0)
        file.write(str(count + 1))
    lock.release()
"""


def test_no_update_is_lost_in_a_race(tmp_path):
    count = tmp_path / "count"
    count.write_text("0")
    with (
        python_process(COUNTER, count) as a,
        python_process(COUNTER, count) as b,
        python_process(COUNTER, count) as c,
    ):
        assert [racer.stdout.readline() for racer in (a, b, c)] == ["ready\n"] * 3
        for racer in (a, b, c):
            print(file=racer.stdin, flush=True)
        assert [racer.wait() for racer in (a, b, c)] == [0] * 3
    assert (count.read_text(), os.listdir(tmp_path)) == ("900", ["count"])


def test_a_file_system_without_locks_gets_a_notice(tmp_path, tmp_path_factory):
    with python_process(HOLDER, tmp_path / "journal", env=without_locks(tmp_path_factory)) as holder:
        assert f"{tmp_path}: cannot be locked (no locks available)" in holder.stdout.readline()
        assert holder.stdout.readline() == "True\n"
        assert not os.listdir(tmp_path)


@pytest.mark.parametrize("has_locks", [True, False])
def test_only_a_killed_writers_files_are_cleared(tmp_path, tmp_path_factory, has_locks):
    env = None if has_locks else without_locks(tmp_path_factory)
    with python_process(WRITER, tmp_path, env=env) as live, python_process(WRITER, tmp_path, env=env) as dead:
        assert [writer.stdout.readline() for writer in (live, dead)] == ["written\n"] * 2
        dead.kill()
        dead.wait()
        assert clear_abandoned(str(tmp_path)) == 2
        live.communicate("\n")
    assert (live.returncode, sorted(os.listdir(tmp_path))) == (0, ["a", "b"])


def test_another_nodes_files_go_once_they_are_idle_and_unlocked(tmp_path):
    def aged(seconds):
        for path in tmp_path.iterdir():
            os.utime(path, (time.time() - seconds,) * 2)
        return clear_abandoned(str(tmp_path))

    with python_process(ELSEWHERE + WRITER, tmp_path) as writer:
        writer.stdout.readline()
        assert aged(86400) == 0
    assert (aged(60), aged(86400), os.listdir(tmp_path)) == (0, 2, [])


def test_a_reused_process_number_does_not_keep_files(tmp_path):
    with python_process("os.getpid = lambda: 1" + WRITER, tmp_path) as writer:
        writer.stdout.readline()
    assert (clear_abandoned(str(tmp_path)), os.listdir(tmp_path)) == (2, [])


def test_the_next_write_clears_the_folder_unless_a_swap_needs_it(tmp_path):
    with python_process(WRITER, tmp_path) as writer:
        writer.stdout.readline()
    (tmp_path / INTENT_LOG_NAME).touch()
    assert clear_abandoned(str(tmp_path)) == 0
    (tmp_path / INTENT_LOG_NAME).rename(tmp_path / ".gradtool-swap.json.tmp")
    (tmp_path / ".notes.tmp").touch()
    write_file(str(tmp_path / "c"), b"", overwrite=False)
    assert sorted(os.listdir(tmp_path)) == [".notes.tmp", "c"]
