"""Runs a function on real ranks, over the loopback interface."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist

from tests.support import ROOT


def on_ranks(world, function, folder):
    """Calls `function(rank, folder)` in each process."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    arguments = [function.__module__, function.__name__, str(folder), str(world)]
    command = [sys.executable, "-m", "tests.gloo", *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as launcher:
        try:
            assert launcher.wait(280) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
    return folder


def be_patient():
    """For more ranks than cores, where one may be seconds late through no fault of the script's."""
    from gradtool.recorder import ranks

    ranks.Timeouts.brief = ranks.Timeouts.to_dump = 100


def on_two_ranks(function, folder):
    return on_ranks(2, function, folder)


def _rank(function, folder, world, rank):
    dist.init_process_group("gloo", f"file://{folder}/.store", timedelta(seconds=120), world, rank)
    function(rank, Path(folder))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    module, name, folder, world = sys.argv[1:]
    job = getattr(import_module(module), name), folder, int(world)
    # Forked, so that torch is imported once.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    ranks = [context.Process(target=_rank, args=(*job, rank)) for rank in range(int(world))]
    for process in ranks:
        process.start()
    running = {process.sentinel: process for process in ranks}
    while running:
        ended = running.pop(wait(running)[0])
        ended.join()
        if ended.exitcode:
            os._exit(1)  # the others may be waiting for it; `on_ranks` ends them
