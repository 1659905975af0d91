"""`python -m benchmarks.causes.killed [RUNS]`: kills one of two ranks at a random moment, and times the other's end.

Each run trains the tests' model with `--replay always`, and has a NaN, so that its ranks replay a step together. Rank 0
hosts the store, and no launcher ends the survivor. ZeRO needs `make test-stacks`, and its libraries on PYTHONPATH.
"""

import multiprocessing
import random
import socket
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from gradtool.recorder.sharded_replay import ShardedReplay
from tests.recorder import stacked

STACKS, CASE = ("fsdp2", "tensor", "zero3", "fsdp1"), "nan_backward+always+impatient"
HANG_SECONDS, AT_ONCE = 90, 5  # a survivor mostly sleeps
FORK = multiprocessing.get_context("fork")


def on_rank(folder, rank, stack, address, signs):
    def noting(sign, method):
        return lambda *args, **kwargs: (setattr(signs[sign], "value", 1), method(*args, **kwargs))[1]

    ShardedReplay.gather = noting("replay", ShardedReplay.gather)
    ShardedReplay.leave = noting("replayed", ShardedReplay.leave)
    stacked.loss_of = noting("start", stacked.loss_of)
    stacked.on_rank(
        folder, rank, 2, CASE.split("+"), lambda rank: stacked.train(stack, CASE, folder, rank), address
    )


def one_run(seed):
    """Whether the kill fell within the replay, and the seconds until the survivor ended. None for a hang."""
    chance, signs = (
        random.Random(seed),
        {sign: FORK.RawValue("b") for sign in ("start", "replay", "replayed")},
    )
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address, stack = f"tcp://127.0.0.1:{probe.getsockname()[1]}", STACKS[seed % len(STACKS)]
        probe.close()
        ranks = [
            FORK.Process(target=on_rank, args=(Path(folder), rank, stack, address, signs))
            for rank in range(2)
        ]
        for process in ranks:
            process.start()
        is_aimed = chance.random() < 0.7  # at the replay
        while not signs["replay" if is_aimed else "start"].value:  # a killed rank might keep an Event's lock
            assert ranks[0].is_alive(), Path(folder, "stderr0.txt").read_text()
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 0.15 if is_aimed else 1))
        chance.shuffle(ranks)
        is_within = signs["replay"].value and not signs["replayed"].value
        ranks[0].kill()
        begin = time.monotonic()
        ranks[1].join(HANG_SECONDS)
        seconds = None if ranks[1].is_alive() else time.monotonic() - begin
        ranks[1].kill()
        return is_within, seconds


if __name__ == "__main__":
    stacked.import_deepspeed()
    with ProcessPoolExecutor(AT_ONCE, FORK) as pool:
        within, times = zip(*pool.map(one_run, range(int(sys.argv[1]) if sys.argv[1:] else 100)), strict=True)
    ended = sorted(seconds for seconds in times if seconds is not None)
    print(
        f"{len(times)} runs, {sum(within)} killed within the replay: {len(times) - len(ended)} hung; the survivor "
        f"ended after a median of {ended[len(ended) // 2]:.1f} s, and at most {ended[-1]:.1f} s"
    )
