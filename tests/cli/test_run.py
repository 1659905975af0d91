"""`gradtool run` around real processes."""

import csv
import json
import os
import pty
import select
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest

import gradtool
from tests.recorder.loops import BAD_STEP, STEPS, assert_born, lines_in
from tests.support import GRADTOOL, ROOT, SAMPLES
from tests.training.layouts import FSDP_RUNS

PYTHON = sys.executable
SCRIPTS = "tests.recorder.scripts"
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def run(folder, *command, options=(), env=None, **settings):
    arguments = [*GRADTOOL, "run", "-o", folder, *options, "--", *command]
    environment = os.environ | ENVIRONMENT | (env or {})
    return subprocess.run(arguments, capture_output=True, text=True, cwd=ROOT, env=environment, **settings)


def test_a_script_is_explained_and_its_output_is_its_own(tmp_path):
    script = SAMPLES / "masked_attention.py"
    arguments = [*GRADTOOL, "run", "--every", "10", PYTHON, script]
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "final loss: nan\n")
    assert done.stderr.startswith("gradtool: step 23: NaN born in the forward pass, in softmax, in attn\n")
    assert (
        "The update makes the weights nonfinite." in done.stderr
        and "\nVerdict: nan_forward at step 23\n" in done.stderr
    )
    (folder,) = (tmp_path / "gradtool-runs").iterdir()
    assert {path.stem for path in folder.glob("step_*")} == {"step_0", "step_10", "step_20", "step_23"}


def test_a_stop_ends_the_script_with_code_1_and_no_batch_is_kept_if_so_asked(tmp_path):
    done = run(
        tmp_path, PYTHON, SAMPLES / "masked_attention.py", options=["--on-nonfinite", "stop", "--no-batch"]
    )
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (1, "", False)
    assert not (tmp_path / "gradtool-batches").exists()


@pytest.mark.parametrize("script", ["exits", "by_hand", "parts", "forks"])
def test_other_shapes_of_script(tmp_path, script):
    done = run(tmp_path, PYTHON, "-m", SCRIPTS, script)
    verdict = gradtool.diagnose(tmp_path).verdict
    assert (done.returncode, verdict.step, verdict.origin.module) == (
        7 * (script == "exits"),
        BAD_STEP,
        "middle",
    )
    assert_born(verdict.origin, "forward", "log")


@pytest.mark.parametrize(("replay", "calls"), [("auto", STEPS), ("always", STEPS + 1), ("never", STEPS)])
def test_a_script_that_survives_is_replayed_after_its_own_exit_handlers(tmp_path, replay, calls):
    done = run(tmp_path, PYTHON, "-m", SCRIPTS, "survives", options=["--replay", replay])
    assert (done.returncode, done.stdout) == (0, "." * calls + f"calls: {calls}\n")
    assert done.stderr.startswith(f"gradtool: step {BAD_STEP}: ")
    assert (f"gradtool: replayed step {BAD_STEP}: " in done.stderr) == (replay == "auto")
    assert ("share.log()" in done.stderr) == (replay != "never")


def with_own_mounts(script):
    """Runs a shell script whose mounts no other process sees."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("no mount namespace can be made")
    return subprocess.run(["unshare", "-rm", "sh", "-ec", script], capture_output=True, text=True, cwd=ROOT)


def test_the_script_s_checkpoint_still_fits_on_a_nearly_full_disk(tmp_path):
    command = shlex.join(
        [*GRADTOOL, "run", "-o", f"{tmp_path}/run", "--", PYTHON, "-m", SCRIPTS, "saves", str(tmp_path)]
    )
    done = with_own_mounts(
        f"mount -t tmpfs -o size=14m none {tmp_path}; {command}; grep -c figures {tmp_path}/run/*.jsonl"
    )
    assert done.returncode == 0 and done.stderr.count("keep room for the script's checkpoints") == 1, (
        done.stderr
    )
    assert int(done.stdout.split()[0]) == 80


def test_it_needs_no_writable_temporary_folder(tmp_path):
    start = "import runpy, tempfile; tempfile.tempdir = '/missing'; runpy.run_module('gradtool', run_name='__main__')"
    arguments = ["run", "-o", tmp_path / "run", "--", PYTHON, SAMPLES / "masked_attention.py"]
    done = subprocess.run([PYTHON, "-c", start, *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "Verdict: nan_forward at step 23" in done.stderr, done.stderr
    assert os.listdir(tmp_path) == ["run"]


def test_the_trainer_s_steps_are_those_of_its_log(tmp_path):
    done = run(tmp_path / "run", PYTHON, "-m", SCRIPTS, "trainer", tmp_path)
    assert done.returncode == 0, done.stderr
    logged = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"][:2]
    lines = lines_in(tmp_path / "run", "figures")[:2]
    assert [(line["step"], line["loss"], line["norm"]) for line in lines] == [
        (row["step"], pytest.approx(row["loss"], abs=1e-4), pytest.approx(row["grad_norm"], rel=1e-4))
        for row in logged
    ]
    verdict = gradtool.diagnose(tmp_path / "run").verdict
    assert (verdict.step, verdict.origin.module) == (3, "transformer.h.1.mlp.act")
    assert_born(verdict.origin, "backward", "sqrt")


@pytest.mark.parametrize("mode", ["automatic", "two_optimizers", "accumulating", "ddp"])
def test_lightning_s_steps_are_those_of_its_log(tmp_path, mode):
    done = run(tmp_path / "run", PYTHON, "-m", SCRIPTS, "lightning", tmp_path, mode)
    assert done.returncode == 0, done.stderr
    (log,) = tmp_path.rglob("metrics.csv")
    updates = [
        int(row["step"]) for row in csv.DictReader(log.read_text().splitlines()) if float(row["updates"])
    ]
    assert [line["step"] for line in lines_in(tmp_path / "run", "figures")] == updates
    verdict = gradtool.diagnose(tmp_path / "run").verdict
    assert (verdict.step, verdict.origin.module) == (BAD_STEP, "net.middle")
    assert_born(verdict.origin, "backward", "sqrt")


TORCHRUN = [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]


def on_two_ranks(folder, *arguments, options=()):
    from tests.recorder.scripts import free_port

    done = run(
        folder,
        *TORCHRUN,
        "--master-port",
        str(free_port()),
        "-m",
        SCRIPTS,
        "ddp",
        *arguments,
        options=options,
    )
    return done, done.stdout.replace("weights", " ").split()


@pytest.mark.parametrize(("middle", "phase"), [("root_of_zero", "backward"), ("log_of_zero", "forward")])
def test_under_torchrun_the_bad_rank_is_named_and_every_rank_skips(tmp_path, middle, phase):
    done, weights = on_two_ranks(tmp_path, middle, options=["--on-nonfinite", "skip"])
    assert done.returncode == 0 and done.stderr.count("gradtool: step 3, rank 1: ") == 1, done.stderr
    assert len(weights) == 2 and weights[0] == weights[1] != "nan"
    diagnosis = gradtool.diagnose(tmp_path)
    (found,) = [one for one in (diagnosis.verdict, *diagnosis.findings) if one.origin]
    assert (found.step, found.rank, len(lines_in(tmp_path, "figures"))) == (BAD_STEP, 1, STEPS)
    assert_born(found.origin, phase)
    assert [path.name for path in tmp_path.glob("gradtool-batches/*")] == [
        "step_3.nonfinite.rank1.safetensors"
    ]


@pytest.mark.skipif(not FSDP_RUNS, reason="FSDP2's passes need CUDA in this torch")
def test_a_sharded_model_is_stopped_with_its_line(tmp_path):
    done, _ = on_two_ranks(tmp_path, "log_of_zero", "fsdp", options=["--on-nonfinite", "stop"])
    verdict = gradtool.diagnose(tmp_path).verdict
    assert (done.returncode, verdict.kind, verdict.step, verdict.rank) == (1, "nan_forward", BAD_STEP, 1)
    assert verdict.origin.code.endswith("# born") and verdict.origin.code in done.stderr


def test_arguments_input_files_and_the_exit_code_are_the_command_s(tmp_path):
    script = "import os, sys; print(sys.argv[1:], input(), os.read(int(os.environ['FD']), 9)); sys.exit(5)"
    arguments = ["--debug", "-o", "https://user:secret@host/x?key=1", "--help"]
    reader, writer = os.pipe()
    os.write(writer, b"piped")
    done = run(
        tmp_path / "run",
        PYTHON,
        "-c",
        script,
        *arguments,
        input="typed\n",
        env={"FD": str(reader)},
        pass_fds=[reader],
    )
    os.close(reader), os.close(writer)
    assert (done.returncode, done.stdout) == (5, f"{arguments} typed b'piped'\n")
    assert (
        "none of the command's Python processes imported torch" in done.stderr
        and not (tmp_path / "run").exists()
    )


def test_it_says_why_nothing_was_recorded(tmp_path):
    assert "started no Python" in run(tmp_path, "true").stderr
    assert (
        "no backward pass left gradients"
        in run(tmp_path, PYTHON, "-c", "import torch; torch.nn.Linear(1, 1)(torch.ones(1))").stderr
    )
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    (tmp_path / "torch.py").touch()
    (tmp_path / "train.py").write_text("import torch; print('trained')")
    done = run(tmp_path, tmp_path / "other/bin/python", tmp_path / "train.py", env={"PYTHONPATH": ""})
    assert (done.returncode, done.stdout) == (
        0,
        "trained\n",
    ) and "other/bin/python lacks gradtool" in done.stderr


def test_the_user_s_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'mine'")
    script = (
        "import sitecustomize, sys; print(sitecustomize.mark, any('boot' in entry for entry in sys.path))"
    )
    assert (
        run(tmp_path, PYTHON, "-c", script, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"}).stdout == "mine False\n"
    )


def test_what_cannot_be_run_or_written(cli, tmp_path):
    (tmp_path / "train.py").touch()
    missing, plain = run(tmp_path, "no-such-program"), run(tmp_path, tmp_path / "train.py")
    assert (missing.returncode, plain.returncode) == (127, 126) and "python SCRIPT" in plain.stderr
    assert "is not a folder" in cli.error("run", "-o", tmp_path / "train.py" / "run", "--", "true")
    assert "COMMAND" in cli.error("run")


@pytest.mark.parametrize("command", ["HF_TOKEN=a1b2c3d4e5", "python train.py --token a1b2c3d4e5"])
def test_a_command_that_cannot_be_run_is_named_without_its_secret(tmp_path, command):
    assert f"cannot run {command.replace('a1b2c3d4e5', '***')}:" in run(tmp_path, command).stderr


COUNTER = """
import os, signal, time
count = []
for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
    signal.signal(number, lambda *_: count.append(1))
print(os.getpid(), flush=True)
while not count:
    time.sleep(0.01)
time.sleep(0.5)
print("got", len(count))
"""


def started(folder, script):
    arguments = [*GRADTOOL, "run", "-o", folder, "--", PYTHON, "-c", script]
    process = subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, start_new_session=True)
    return process, int(process.stdout.readline())


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_command_once(tmp_path, send, number):
    process, _ = started(tmp_path, COUNTER)
    send(process.pid, number)
    assert (process.communicate()[0], process.returncode) == ("got 1\n", 0)


def test_ctrl_c_in_a_terminal_reaches_the_command_once(tmp_path):
    terminal, own = pty.openpty()
    command = [PYTHON, "-c", "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"]
    if not hasattr(os, "login_tty"):
        pytest.skip("needs Python 3.11")
    with subprocess.Popen(
        [*command, *GRADTOOL, "run", "-o", tmp_path, PYTHON, "-c", COUNTER], stdin=own
    ) as process:
        os.read(terminal, 100)
        os.write(terminal, b"\x03")
        assert process.wait() == 0
    shown = b""
    while select.select([terminal], [], [], 0)[0]:
        shown += os.read(terminal, 1000)
    os.close(terminal), os.close(own)
    assert b"got 1" in shown


SLEEPER = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_it_ends_by_the_signal_that_ended_the_command(tmp_path, number):
    process, child = started(tmp_path, SLEEPER)
    os.kill(child, number)
    process.communicate()
    assert process.returncode == -number


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_a_kill_leaves_no_command_running(tmp_path):
    process, _ = started(tmp_path, SLEEPER)
    process.kill()
    began = time.monotonic()
    process.communicate()  # it ends when the last process has closed the pipe
    assert time.monotonic() - began < 30
