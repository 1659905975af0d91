"""What only a real process shows: imports, pipes, signals and terminals."""

import gzip
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

import gradtool
from gradtool.cli.main import COMMANDS
from tests.support import GRADTOOL, SAMPLES, run_process, write

HEALTHY = SAMPLES / "healthy_f32.safetensors"


def shell(line):
    return subprocess.run(
        ["bash", "-c", line.replace("gradtool", shlex.join(GRADTOOL))],
        capture_output=True,
        text=True,
        check=False,
    )


def test_version():
    assert run_process("--version").stdout.decode() == f"gradtool {gradtool.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(cli, command):
    assert f"  gradtool {command} " in cli(command, "--help").out


def test_shell_completion():
    request = {"_GRADTOOL_COMPLETE": "complete_bash", "COMP_WORDS": "gradtool norm --fa", "COMP_CWORD": "2"}
    assert run_process(env=os.environ | request).stdout.split() == [b"--fail-above"]


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["norm", HEALTHY, "--p", "inf", "--sort", "name"], {"torch", "numpy", "rich", "pydantic"}),
        (["diff", HEALTHY, HEALTHY], {"torch", "numpy"}),
        (["check", HEALTHY], {"torch", "numpy"}),
        (["timeline", SAMPLES / "diverged_run"], {"torch"}),
        (["clip", HEALTHY, "--max-norm", 1, "-o", os.devnull], {"torch", "numpy"}),
        (["diff", HEALTHY, HEALTHY], {"torch"}),
        (["combine", HEALTHY, "--mean", "-o", os.devnull], {"torch"}),
        (["stats", HEALTHY], {"torch"}),
        (["diagnose", HEALTHY], {"torch"}),
    ],
)
def test_the_cpu_path_imports_nothing_heavy(arguments, unwanted):
    done = run_process(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert done.returncode == 0
    assert "typer" in imported
    assert not imported & unwanted


def test_pipes_give_the_bits_of_the_file(tmp_path):
    rng = np.random.default_rng(0)
    path = write(
        tmp_path / "d", {"skip": np.arange(300_000), "a": rng.random(700_000, np.float32), "z": np.arange(9)}
    )
    (tmp_path / "d.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    expected = shell(f"gradtool norm {path} --total").stdout
    assert float(expected) > 0
    for line in (
        f"zcat {path}.gz | gradtool norm -",
        f"gradtool norm <(zcat {path}.gz)",
        f"gradtool norm - < {path}",
    ):
        assert shell(f"{line} --total").stdout == expected
    assert shell(f"gradtool diff <(cat {path}) <(zcat {path}.gz)").returncode == 0
    clipped = shell(f"cat {path} | gradtool clip - --max-norm 1 -o - | gradtool norm - --total")
    assert 0.9999 < float(clipped.stdout) <= 1
    assert "clipped 1 of 1" in clipped.stderr


def test_damage_in_a_pipe(tmp_path):
    raw = write(tmp_path / "d", {"a": [3, 4], "b": [1, 1], "n": np.arange(4)}).read_bytes()
    for data, message in (
        (raw[:-36], "36 of"),
        (raw[:-2], "2 of"),
        (raw + b"abc", "3 trailing"),
        (b"", "empty"),
        (gzip.compress(raw), "zcat"),
    ):
        done = run_process("norm", "-", input=data)
        assert (done.returncode, done.stdout) == (2, b"")
        assert message in done.stderr.decode()
    (dump,) = json.loads(run_process("norm", "-", "--salvage", "--format", "json", input=raw[:-36]).stdout)[
        "dumps"
    ]
    assert (dump["total"]["norms"]["2"], dump["lost"]) == (5, ["b", "n"])
    assert "all-zero" in run_process("norm", "-", input=raw[:-40] + bytes(40)).stderr.decode()


def test_a_closed_pipe_ends_quietly(tmp_path):
    path = write(tmp_path / "d", {f"tensor.{at}": [1] for at in range(5000)})
    done = shell(f"gradtool norm {path} | head -1; echo ${{PIPESTATUS[0]}}")
    assert (done.stdout.split(), done.stderr) == ([str(path), "141"], "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_stdout_is_an_error():
    done = shell(f"gradtool norm {HEALTHY} --total > /dev/full")
    assert (done.returncode, done.stderr) == (
        2,
        "gradtool: error: standard output: no space left on device\n",
    )


def test_closed_streams_and_the_order_of_pipes():
    assert shell(f"gradtool check {HEALTHY} 2>&-").returncode == 0
    assert "closed" in shell(f"gradtool check {HEALTHY} >&-").stderr
    totals = shell(
        f"gradtool norm <(cat {HEALTHY}) <(cat {SAMPLES}/nan_backward.safetensors) --total"
    ).stdout.split()
    assert [total == "NaN" for total in totals] == [False, True]


def test_ctrl_c_ends_quietly(tmp_path):
    raw = write(tmp_path / "d", {"w": np.ones(2_000_000, np.float32)}).read_bytes()
    with subprocess.Popen([*GRADTOOL, "norm", "-"], stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(raw[:-100])  # more than a pipe holds, so it returns once the scan is under way
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (130, b"")


def test_tracebacks_only_with_debug(tmp_path):
    arguments = ["diff", tmp_path / "absent", HEALTHY]
    assert len(run_process(*arguments).stderr.splitlines()) == 1
    assert b"Traceback" in run_process(*arguments, "--debug").stderr
    assert b"Traceback" in run_process("--debug", *arguments).stderr


def test_a_terminal_gets_a_progress_bar_and_a_ruled_table(tmp_path):
    raw = write(tmp_path / "d", {"[blink]w": np.ones(4_000_000, np.float32)}).read_bytes()
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen(
        [*GRADTOOL, "norm", "-"], stdin=subprocess.PIPE, stdout=theirs, stderr=theirs, env=environment
    )
    os.close(theirs)

    def feed():
        for start in range(0, len(raw), 2_000_000):
            process.stdin.write(raw[start : start + 2_000_000])
            time.sleep(0.15)
        process.stdin.close()

    threading.Thread(target=feed).start()
    shown = b""
    with suppress(OSError):
        while block := os.read(ours, 65536):
            shown += block
    os.close(ours)
    assert process.wait() == 0
    assert all(part in shown.decode() for part in ("/16.0 MB", "B/s", "──", "[blink]w", "2000"))
