"""Runs a function on two real ranks, over the loopback interface."""

import os
import subprocess
import sys
from datetime import timedelta
from importlib import import_module
from pathlib import Path

from tests.support import ROOT

WORLD = 2


def on_two_ranks(function, folder):
    """Calls `function(rank, folder)` in each process."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "tests.gloo", function.__module__, function.__name__, str(folder)]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=ROOT, env=environment) for rank in range(WORLD)]
    try:
        assert [process.wait(300) for process in ranks] == [0] * WORLD
    finally:
        for process in ranks:
            process.kill()
    return folder


if __name__ == "__main__":
    import torch.distributed as dist

    module, name, folder, rank = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{folder}/.store", timedelta(seconds=120), WORLD, int(rank))
    getattr(import_module(module), name)(int(rank), Path(folder))
    dist.barrier()
    dist.destroy_process_group()
