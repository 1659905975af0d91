"""Other processes that write, for a test to pause, race and kill."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

# Answers every request for a lock without asking the kernel.
NO_LOCKS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#define REFUSE(name) int name(int file, int command, void *argument) { \\
    if (command == 37) return ANSWER; \\
    return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, #name))(file, command, argument); }
REFUSE(fcntl)
REFUSE(fcntl64)
"""


@contextmanager
def python_process(script, *arguments, **options):
    """It speaks through print() and waits at input(). It is killed if it outlives the block."""
    command = [sys.executable, "-u", "-c", "import os, sys\n" + script, *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def without_locks(tmp_path_factory):
    """An environment in which the C library refuses every lock, as NFS does without its lock daemon."""
    return _answering(tmp_path_factory, "(errno = ENOLCK, -1)")


def on_another_node(tmp_path_factory):
    """An environment in which every lock is granted, as on a mount whose locks are local to each node."""
    return _answering(tmp_path_factory, "0")


def _answering(tmp_path_factory, answer):
    if sys.platform != "linux":
        pytest.skip("needs LD_PRELOAD")
    library = tmp_path_factory.mktemp("preload") / "no_locks.so"
    command = ["cc", "-shared", "-fPIC", f"-DANSWER={answer}", "-xc", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=NO_LOCKS, text=True, check=True)
    return {**os.environ, "LD_PRELOAD": str(library)}
