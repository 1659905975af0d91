"""Training scripts that a seed makes from parts: `python -m tests.recorder.made_scripts FIRST LAST [RANKS]`.

Each runs in processes of its own, survives its NaNs, and prints a digest of all that it computed.
"""

import hashlib
import multiprocessing
import queue
import random
import sys
import tempfile
from contextlib import nullcontext
from datetime import timedelta

import numpy as np
import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = 8
KEPT = []  # gloo can deadlock in its destructor, if that comes with the model's


def parts_of(seed, ranks):
    pick = random.Random(seed).choice
    parts = {
        "state": pick(["array", "iterator", "queue", "generator", "global_rng"]),
        "fault": pick([None, "forward", "forward", "backward", "backward"]),
        "guard": pick(["loss", "norm", "clean", "scaler", "optimizer"]),
        "micro_batches": pick([1, 1, 3]),
        "checkpoint": pick([None, None, False, True]),
        "compile": pick([None] * 6 + ["module", "function"]),
        "workers": pick([0, 0, 1]),
        "evaluates": pick([False, True]),
        "wrapper": pick(["ddp", "fsdp", "by_hand"] if torch.__version__ >= "2.6" else ["ddp", "by_hand"]),
        "alone": pick(
            [None, "reads", "clips_a_copy", "evaluates", "leaves_first"]
        ),  # what only one rank does
    }
    if ranks == 1:
        return parts | {"wrapper": None, "alone": None}
    is_sharded = parts["wrapper"] == "fsdp"
    guard = "clean" if is_sharded and parts["guard"] in ("scaler", "optimizer") else parts["guard"]
    # Python can deadlock in a fork while one of gloo's threads is taking the GIL.
    parts["workers"] = 0
    return parts | {"compile": None, "guard": guard, "checkpoint": parts["checkpoint"] and None}


def source_of(state):
    """Gives another number at each call."""
    array, numbers, waiting, generator = (
        np.zeros(1),
        iter(range(10_000)),
        queue.SimpleQueue(),
        np.random.default_rng(0),
    )
    [waiting.put(number) for number in range(10_000)]
    return {
        "array": lambda: np.add(array, 1, out=array).item(),
        "iterator": lambda: next(numbers),
        "queue": waiting.get,
        "generator": generator.random,
        "global_rng": lambda: random.random() + np.random.rand(),
    }[state]


class Model(nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.parts, self.draw = parts, torch.compiler.disable(source_of(parts["state"]))
        self.first, self.last = (
            nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2)),
            nn.Linear(8, 1),
        )

    def middle(self, hidden, is_bad):
        size = (hidden.square() + 1) * ~is_bad[:, None]
        return {None: hidden, "forward": size.log() * 0 + hidden, "backward": size.sqrt()}[
            self.parts["fault"]
        ]

    def forward(self, x, is_bad):
        hidden = self.first(x + torch.tensor(self.draw() % 7 / 7))
        if (is_reentrant := self.parts["checkpoint"]) is None:
            return self.last(self.middle(hidden, is_bad))
        return self.last(checkpoint(self.middle, hidden, is_bad, use_reentrant=is_reentrant))


class Careful(torch.optim.AdamW):
    def step(self):
        if all(weight.grad.isfinite().all() for weight in self.param_groups[0]["params"]):
            super().step()


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def on_all_ranks(is_true):
    flag = torch.tensor(float(is_true))
    if dist.is_initialized():
        dist.all_reduce(flag, dist.ReduceOp.MIN)
    return bool(flag)


def train(seed, ranks, rank, store):
    parts = parts_of(seed, ranks)
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), ranks, rank)
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    model = bare = Model(parts)
    if parts["wrapper"] == "ddp":
        model = nn.parallel.DistributedDataParallel(bare)
    elif parts["wrapper"] == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(bare, mesh=dist.init_device_mesh("cpu", (ranks,)))
    model = torch.compile(model, backend="aot_eager") if parts["compile"] == "module" else model
    KEPT.extend([model, dist.group.WORLD])
    weights = list(bare.parameters())
    optimizer = (Careful if parts["guard"] == "optimizer" else torch.optim.AdamW)(weights, lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, enabled=parts["guard"] == "scaler")

    def loss_of(x, is_bad):
        with torch.autocast("cpu", torch.float16) if scaler.is_enabled() else nullcontext():
            return model(x, is_bad).float().square().mean()

    loss_of = torch.compile(loss_of, backend="aot_eager") if parts["compile"] == "function" else loss_of
    if parts["guard"] == "loss" and parts["fault"] == "backward":
        parts["guard"] = "norm"
    samples = 4 * STEPS * parts["micro_batches"]
    is_bad = (torch.arange(samples) % 13 == 12) & (torch.arange(samples) > samples // 3) & (rank == ranks - 1)
    data = torch.utils.data.TensorDataset(torch.randn(samples, 4) + rank, is_bad)
    context = "fork" if parts["workers"] else None
    seen, is_odd = [], rank == seed % ranks
    for step in range(STEPS):
        part = torch.utils.data.Subset(data, range(step * samples // STEPS, (step + 1) * samples // STEPS))
        optimizer.zero_grad()
        for x, is_bad in torch.utils.data.DataLoader(
            part, 4, True, num_workers=parts["workers"], multiprocessing_context=context
        ):
            loss = loss_of(x, is_bad)
            if parts["guard"] != "loss" or on_all_ranks(loss.isfinite()):
                scaler.scale(loss).backward()
        gradients = (
            []
            if parts["alone"] not in ("reads", "clips_a_copy") or not is_odd
            else [one.grad for one in weights]
        )
        copies = [local(gradient).clone() for gradient in gradients if gradient is not None]
        seen += [
            gradient.clamp_(-1, 1).sum().item() if parts["alone"] != "reads" else gradient.sum().item()
            for gradient in copies
        ]
        seen += [loss.item(), on_all_ranks(True)]
        for gradient in filter(torch.is_tensor, (weight.grad for weight in weights)):
            if parts["wrapper"] == "by_hand":
                dist.all_reduce(gradient)
            if parts["guard"] == "clean":
                local(gradient).nan_to_num_(0, 0, 0)
        if parts["guard"] != "norm" or on_all_ranks(local(nn.utils.clip_grad_norm_(weights, 1.0)).isfinite()):
            scaler.step(optimizer), scaler.update()
        if parts["evaluates"] or (parts["alone"] == "evaluates" and is_odd and parts["wrapper"] != "fsdp"):
            with torch.no_grad():
                seen.append(bare.eval()(x, is_bad & False).sum().item())
            bare.train()
    assert all(local(weight).isfinite().all() for weight in weights)
    tensors = [*map(local, bare.state_dict().values()), torch.get_rng_state()]
    state = repr(
        [seen, bare.draw(), random.random(), np.random.rand(), [tensor.tolist() for tensor in tensors]]
    )
    print(f"{seed} {rank} {hashlib.sha256(state.encode()).hexdigest()}\n", end="", flush=True)
    if ranks > 1 and not (parts["alone"] == "leaves_first" and is_odd):
        dist.destroy_process_group()


def main(first, last, ranks=1):
    for seed in range(first, last):
        with tempfile.TemporaryDirectory() as folder:
            jobs = [(seed, ranks, rank, f"{folder}/store") for rank in range(ranks)]
            processes = [multiprocessing.get_context("fork").Process(target=train, args=job) for job in jobs]
            [process.start() for process in processes], [process.join() for process in processes]
        print(seed, "exits", [process.exitcode for process in processes], flush=True)
        print(f"ended {seed}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
