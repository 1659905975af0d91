"""Writing, under real limits and real signals."""

import os
import resource
import signal
import stat
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.support import GRADTOOL, files_in, read, run_process, write, write_indexed

CLIP = ["--max-norm", "1"]
# The real command, which sends itself a signal just before its Nth rename.
INTERRUPTED = """
import os, sys
from gradtool.cli.main import main
number, countdown = int(sys.argv.pop(1)), [int(sys.argv.pop(1))]
def counted(function):
    def call(*paths):
        countdown[0] -= 1
        if not countdown[0]:
            os.kill(os.getpid(), number)
        function(*paths)
    return call
os.replace, os.link = counted(os.replace), counted(os.link)
main()
"""


def shards(folder):
    return write_indexed(folder, [{"a": [3]}, {"b": [4]}, {"c": np.ones(5000, np.float32)}])


def test_output_is_not_overwritten_without_force(cli, tmp_path):
    source, other = write(tmp_path / "in", {"w": [3, 4]}), write(tmp_path / "other", {"v": [1]})
    before = files_in(tmp_path)
    for target in (other, source):
        assert "--force" in cli.error("clip", source, *CLIP, "-o", target)
    assert "--force" in cli.error("combine", source, "--mean", "-o", other)
    assert files_in(tmp_path) == before
    assert cli("clip", source, *CLIP, "-o", other, "--force").code == 0
    assert list(read(other)) == ["w"]


def test_two_inputs_of_one_name_do_not_collide(cli, tmp_path):
    sources = [write(tmp_path / folder / "g", {folder: [3]}) for folder in "ab"]
    cli.json("clip", *sources, *CLIP, "-o", tmp_path / "out", "--force")
    assert [list(read(tmp_path / "out" / folder / "g")) for folder in "ab"] == [["a"], ["b"]]


def test_mode_and_symlink_are_kept(cli, tmp_path):
    source = write(tmp_path / "in", {"w": [3, 4]})
    source.chmod(0o640)
    (tmp_path / "link").symlink_to(source)
    assert cli("clip", source, *CLIP, "-o", tmp_path / "out").code == 0
    assert cli("clip", tmp_path / "link", *CLIP, "--in-place").code == 0
    assert (tmp_path / "link").is_symlink()
    assert source.read_bytes() == (tmp_path / "out").read_bytes()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (source, tmp_path / "out")} == {0o640}


@pytest.mark.parametrize("where", [["--in-place"], ["-o", "new/deeper"]])
def test_a_full_disk_leaves_everything_as_it_was(tmp_path, where):
    before = files_in(shards(tmp_path / "in").parent)
    done = run_process(
        "clip",
        "in",
        *CLIP,
        *where,
        cwd=tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
    )
    assert done.returncode == 2
    assert "00003-of-00003.safetensors: could not be written" in done.stderr.decode()
    assert (files_in(tmp_path), os.listdir(tmp_path)) == (before, ["in"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_the_write(cli, tmp_path, number):
    source = write(tmp_path / "d.safetensors", {"w": np.ones(30_000_000, np.float16)})
    before = source.read_bytes()
    with subprocess.Popen(
        [*GRADTOOL, "clip", source, *CLIP, "--in-place"], stderr=subprocess.PIPE
    ) as process:
        while not any(tmp_path.glob(".*.gradtool-tmp")) and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(number)
        assert (process.wait(), process.stderr.read()) == (
            -9 if number == signal.SIGKILL else 128 + number,
            b"",
        )
    assert source.read_bytes() == before or cli.total(source) <= 1
    assert number == signal.SIGKILL or os.listdir(tmp_path) == [source.name]
    assert len(cli.json("info", tmp_path)["dumps"]) == 1


@pytest.mark.parametrize("rename", [1, 2, 3, 4])
@pytest.mark.parametrize("finisher", [["recover"], ["clip", *CLIP, "--in-place"]])
def test_a_swap_killed_at_any_rename_is_detected_and_completed(cli, tmp_path, rename, finisher):
    old = files_in(shards(tmp_path / "in"))
    assert cli("clip", tmp_path / "in", *CLIP, "-o", tmp_path / "right").code == 0
    command = [
        sys.executable,
        "-c",
        INTERRUPTED,
        "9",
        str(rename),
        "clip",
        tmp_path / "in",
        *CLIP,
        "--in-place",
    ]
    assert subprocess.run(command, check=False).returncode == -9
    folder = (tmp_path / "in").rename(tmp_path / "moved")
    if rename == 1:  # the note itself: nothing has changed yet
        assert old.items() <= files_in(folder).items()
        assert cli("norm", folder).code == 0
        assert "removed 4 temporary files" in cli("recover", folder).err
        return
    assert "gradtool recover" in cli.error("norm", folder)
    assert cli(*finisher, folder).code == 0
    assert files_in(folder) == files_in(tmp_path / "right")


def test_ctrl_c_does_not_split_a_swap(cli, tmp_path):
    command = [sys.executable, "-c", INTERRUPTED, "2", "3", "clip", shards(tmp_path), *CLIP, "--in-place"]
    assert subprocess.run(command, check=False).returncode == 130
    assert len(os.listdir(tmp_path)) == 4
    assert 0.9999 < cli.total(tmp_path) <= 1


def test_a_device_is_written_to_not_replaced(cli, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with subprocess.Popen(["cat", tmp_path / "fifo"], stdout=subprocess.PIPE) as reader:
        assert cli("clip", write(tmp_path / "in", {"w": [2]}), *CLIP, "-o", tmp_path / "fifo").code == 0
        assert read(reader.stdout.read())["w"].item() == 1
    assert (tmp_path / "fifo").is_fifo()


def test_no_output_lands_on_another_input(cli, tmp_path, monkeypatch):
    source, inner = (
        write(tmp_path / "a.safetensors", {"w": [3, 4]}),
        write(tmp_path / "out" / "a.safetensors", {"v": [0.5]}),
    )
    assert "is an input" in cli.error("clip", tmp_path, *CLIP, "-o", tmp_path / "out", "--force")
    (tmp_path / "link").symlink_to(source)
    assert "is an input" in cli.error("clip", source, *CLIP, "-o", tmp_path / "link", "--force")
    assert (list(read(inner)), read(source)["w"].tolist()) == (["v"], [3, 4])
    monkeypatch.chdir(tmp_path)
    assert "empty" in cli.error("clip", source, *CLIP, "-o", "")
    assert "names a folder" in cli.error("combine", source, "--mean", "-o", "new/")


@pytest.mark.parametrize("tamper", [lambda folder: next(folder.glob(".model-00003*")).unlink(), shards])
def test_recover_refuses_what_has_changed_since(cli, tmp_path, tamper):
    subprocess.run(
        [sys.executable, "-c", INTERRUPTED, "9", "3", "clip", shards(tmp_path), *CLIP, "--in-place"],
        check=False,
    )
    tamper(tmp_path)
    before = {name: data for name, data in files_in(tmp_path).items() if name != ".swap.gradtool-lock"}
    assert "cannot be completed" in cli.error("recover", tmp_path)
    assert files_in(tmp_path) == before
