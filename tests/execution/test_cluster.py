"""Real jobs through submitit's local executor. tests/slurm does the same through a real Slurm."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from gradtool.execution.cluster import split_by_bytes
from gradtool.summary import SPAN
from tests.support import GRADTOOL, NAN, array, run_process, write, write_slices

LOCAL = ["--cluster", "local"]
# Loaded by every Python process of a job. It strikes when one opens the dump that SABOTAGE names.
SABOTEUR = """
import os, sys, time
def strike(event, arguments):
    if event == "open" and "SUBMITIT_LOCAL_JOB_ID" not in os.environ and "SLURM_JOB_ID" not in os.environ:
        return
    if event == "open" and str(arguments[0]).endswith("step_2.safetensors"):
        mode, folder = os.environ["SABOTAGE"].split(":")
        if (mode == "once" and os.listdir(folder)) or str(os.getpid()) in os.listdir(folder):
            return
        os.mkdir(os.path.join(folder, str(os.getpid())))
        if mode == "hog":
            memory = b"x" * (1500 << 20)
            return time.sleep(4)
        time.sleep(600) if mode == "hang" else os.kill(os.getpid(), 9)
sys.addaudithook(strike)
"""
# Gives a job its own view of the folder `run`: a mount of `copy`, whose inodes and ctimes are others.
OTHER_MOUNT = """
import ctypes, os
if "SUBMITIT_LOCAL_JOB_ID" in os.environ or "SLURM_JOB_ID" in os.environ:
    libc, here = ctypes.CDLL(None), os.fsencode(os.path.dirname(__file__))
    NEW_NAMESPACE, RECURSIVELY_PRIVATE, BIND = 0x20000, 0x44000, 0x1000
    if (
        libc.unshare(NEW_NAMESPACE)
        or libc.mount(None, b"/", None, RECURSIVELY_PRIVATE, None)
        or libc.mount(here + b"/copy", here + b"/run", None, BIND, None)
    ):
        os._exit(1)
"""


def make_run(folder):
    rng = np.random.default_rng(0)
    for step in range(3):
        tensors = {
            "a": array(rng.normal(size=(3, SPAN // 2))),
            "b": array(rng.normal(size=(40, 9)), "BF16"),
            "e": array([]),
        }
        tensors["b"][3] = NAN if step == 2 else 1
        write(folder / f"step_{step}.safetensors", tensors)
    write_slices(folder / "step_3", tensors, [{"a": np.s_[:, :99], "b": np.s_[:, :]}, {"a": np.s_[:, 99:]}])
    return folder


def customized(folder, code):
    """An environment in which every Python process begins with that code."""
    (folder / "sitecustomize.py").write_text(code)
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    return os.environ | {"PYTHONPATH": path}


def sabotage(folder, mode):
    """The environment for it, and the folder in which each victim leaves its process id."""
    (folder / "victims").mkdir(exist_ok=True)
    return customized(folder, SABOTEUR) | {"SABOTAGE": f"{mode}:{folder / 'victims'}"}, folder / "victims"


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def is_alive(pid):
    state = subprocess.run(
        ["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True, check=False
    ).stdout
    return bool(state.strip()) and not state.startswith("Z")


def check_a_killed_worker_is_retried(folder, flags):
    environment, victims = sabotage(folder, "once")
    run = make_run(folder / "run")
    done = run_process("norm", run, "--total", *flags, "--jobs", 3, env=environment)
    assert (done.returncode, done.stdout) == (0, run_process("norm", run, "--total").stdout), done.stderr
    assert len(os.listdir(victims)) == 1
    assert b"resubmitting" in done.stderr


def check_nodes_need_not_agree_on_inodes(folder, flags):
    run = make_run(folder / "run")
    shutil.copytree(run, folder / "copy")
    environment = customized(folder, OTHER_MOUNT)
    if subprocess.run([sys.executable, "-c", ""], env=environment | {"SLURM_JOB_ID": "1"}).returncode:
        pytest.skip("needs the right to mount")
    arguments = ["norm", run, "--total", *flags, "--jobs", 1]
    done = run_process(*arguments, "--work-dir", folder / "same", env=environment)
    assert (done.returncode, done.stdout) == (0, run_process("norm", run, "--total").stdout), done.stderr
    os.utime(folder / "copy" / "step_0.safetensors")
    assert b"differs on this node" in run_process(*arguments, env=environment).stderr


def check_ctrl_c_cancels_the_jobs(folder, flags):
    environment, victims = sabotage(folder, "hang")
    with subprocess.Popen(
        [*GRADTOOL, "norm", make_run(folder / "run"), *flags],
        env=environment,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            wait_for(lambda: os.listdir(victims))
        finally:
            os.killpg(process.pid, signal.SIGINT)  # as a terminal sends it
        assert process.wait(60) == 130
        assert b"Traceback" not in process.stderr.read()
    wait_for(lambda: not is_alive(os.listdir(victims)[0]))


@pytest.mark.parametrize(
    "command",
    [
        ["norm", "-p", 2, "-p", 2.5],
        ["check"],
        ["stats"],
        ["timeline", "--no-cache"],
        ["diagnose", "--no-cache"],
    ],
)
def test_the_result_is_that_of_one_machine(cli, tmp_path, command):
    arguments = [*command, make_run(tmp_path), "--format", "json"]
    alone = cli(*arguments)
    assert alone.code < 2
    assert cli(*arguments, *LOCAL, "--jobs", 3)[:2] == alone[:2]


@pytest.mark.cuda
def test_jobs_on_the_gpu(cli, tmp_path):
    pytest.importorskip("submitit")
    arguments = ["norm", make_run(tmp_path), "--format", "json", "--device", "cuda"]
    assert cli(*arguments, *LOCAL)[:2] == cli(*arguments)[:2]


def test_a_killed_worker_is_retried(tmp_path):
    check_a_killed_worker_is_retried(tmp_path, LOCAL)


def test_ctrl_c_cancels_the_jobs(tmp_path):
    check_ctrl_c_cancels_the_jobs(tmp_path, LOCAL)


def test_sigterm_cancels_the_jobs_where_sigint_is_ignored(tmp_path):
    environment, victims = sabotage(tmp_path, "hang")
    with subprocess.Popen(
        [*GRADTOOL, "norm", make_run(tmp_path / "run"), *LOCAL],
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
    ) as process:
        try:
            wait_for(lambda: os.listdir(victims))
        finally:
            process.terminate()
    assert process.returncode == 143
    wait_for(lambda: not is_alive(os.listdir(victims)[0]))


def test_nodes_need_not_agree_on_inodes(tmp_path):
    check_nodes_need_not_agree_on_inodes(tmp_path, LOCAL)


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("-q", "long name"),
        ("comment=a\nb", "long name"),
        ("array=0-9", "could not track"),
        ("clusters=a,b", "one Slurm"),
    ],
)
def test_sbatch_options_that_cannot_work_are_refused(cli, tmp_path, option, words):
    assert words in cli.error("norm", tmp_path, "--cluster", "slurm", "--sbatch", option)
    assert "needs --cluster" in cli.error("norm", tmp_path, "--sbatch", option)


def test_a_job_that_keeps_failing_is_reported_and_a_second_try_does_the_rest(tmp_path):
    run = make_run(tmp_path / "run")
    failed = run_process("norm", run, *LOCAL, env=sabotage(tmp_path, "always")[0])
    error = next(line for line in failed.stderr.decode().splitlines() if "step_2.safetensors" in line)
    assert failed.returncode == 2
    assert os.path.isfile(error.rpartition("see ")[2])
    assert b"step_0" in failed.stdout
    assert b"step_2" not in failed.stdout
    second = run_process("norm", run, *LOCAL, "--jobs", 1)
    assert second.stdout == run_process("norm", run).stdout
    assert b"reusing" in second.stderr
    write(run / "step_0.safetensors", {"a": [3, 4]})
    assert run_process("norm", run, *LOCAL, "--total").stdout.split()[0] == b"5.0"


def test_no_slurm_and_no_submitit(cli, tmp_path, monkeypatch):
    run = make_run(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "sbatch" in cli.error("norm", run, "--cluster", "slurm")
    cli.json("timeline", run)
    assert "sbatch" in cli.error("timeline", run, "--cluster", "slurm")
    monkeypatch.setitem(sys.modules, "submitit", None)
    assert "gradtool[cluster]" in cli.error("norm", run, *LOCAL)


def test_jobs_import_nothing_from_the_current_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(make_run(tmp_path))
    (tmp_path / "logging.py").write_text("raise SystemExit")
    assert cli.total("step_0.safetensors", *LOCAL) == cli.total("step_0.safetensors")


@pytest.mark.parametrize("mode", [0o770, 0o1777])
def test_a_work_dir_that_others_can_write_to_is_refused(cli, tmp_path, mode):
    (work := tmp_path / "work").mkdir()
    work.chmod(mode)
    dump = write(tmp_path / "a.safetensors", {"w": [3, 4]})
    assert "others can write" in cli.error("norm", dump, *LOCAL, "--work-dir", work)
    assert os.listdir(work) == []


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_result_that_another_user_can_have_written_is_not_loaded(cli, tmp_path):
    dump = write(tmp_path / "a.safetensors", {"w": [3, 4]})
    arguments = ["norm", dump, *LOCAL, "--jobs", 1, "--work-dir", tmp_path / "work"]
    umask = os.umask(0)
    try:
        assert cli(*arguments).code == 0
    finally:
        os.umask(umask)
    (result,) = tmp_path.glob("work/results/*/*.pickle")
    result.write_bytes(pickle.dumps(MakesFolder(str(tmp_path / "ran"))))
    result.chmod(0o664)
    assert "others can write" in cli.error(*arguments)
    if os.geteuid() == 0:
        result.chmod(0o644)
        os.chown(result, 4711, -1)
        assert "others can write" in cli.error(*arguments)
    assert not (tmp_path / "ran").exists()


def test_work_is_split_by_bytes():
    assert split_by_bytes([6, 1, 1, 2, 2], 2) == [0, 1, 1, 1, 1]
    assert split_by_bytes([1] * 6, 3) == [0, 0, 1, 1, 2, 2]
    assert split_by_bytes([0, 0], 4) == [0, 0]
