"""Train a click model with user and item embeddings, in one process or under torchrun."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

USERS, ITEMS, ROWS, GLOBAL_BATCH = 30, 40, 640, 64


class ClickModel(nn.Module):
    def __init__(self, dim=16):
        super().__init__()
        self.user = nn.Embedding(USERS, dim)
        self.item = nn.Embedding(ITEMS, dim)
        self.mlp = nn.Sequential(nn.Linear(3 * dim, 32), nn.GELU(), nn.Linear(32, 1))

    def forward(self, users, items):
        u, v = self.user(users), self.item(items)
        return self.mlp(torch.cat([u, v, u * v], -1)).squeeze(-1)


def clicks():
    g = torch.Generator().manual_seed(11)
    taste, traits = torch.randn(USERS, 2, generator=g), torch.randn(ITEMS, 2, generator=g)
    users, items = torch.randint(USERS, (ROWS,), generator=g), torch.randint(ITEMS, (ROWS,), generator=g)
    score = (taste[users] * traits[items]).sum(1) + 2 * traits[items, 0]
    return TensorDataset(users, items, (score > 0).float())


def main():
    p = argparse.ArgumentParser(description=__doc__)
    p.add_argument("--accum", type=int, default=1)
    p.add_argument("--fused", action="store_true")
    p.add_argument("--seed-per-process", action="store_true")
    p.add_argument("--no-set-epoch", action="store_true")
    p.add_argument("--no-loss-scaling", action="store_true")
    p.add_argument("--call-inner-module", action="store_true")
    p.add_argument("--schedule-per-process", action="store_true")
    p.add_argument("--zero-grad-per-micro-batch", action="store_true")
    args = p.parse_args()
    world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    if world > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(5 * world + rank if args.seed_per_process else 5)
    data = clicks()
    sampler = DistributedSampler(data, world, rank, seed=5)
    loader = DataLoader(data, GLOBAL_BATCH // world // args.accum, sampler=sampler)
    net = ClickModel()
    model = DistributedDataParallel(net) if world > 1 else net
    forward = net if args.call_inner_module else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=args.fused)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=14, gamma=0.5)

    step, running = 0, torch.zeros(())
    for epoch in range(3):
        if not args.no_set_epoch:
            sampler.set_epoch(epoch)
        for i, (users, items, clicked) in enumerate(loader, 1):
            if args.zero_grad_per_micro_batch:
                optimizer.zero_grad()
            loss = F.binary_cross_entropy_with_logits(forward(users, items), clicked)
            running += loss.detach() / args.accum / world
            (loss if args.no_loss_scaling else loss / args.accum).backward()
            if i % args.accum:
                continue
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            for _ in range(world if args.schedule_per_process else 1):
                scheduler.step()
            if world > 1:
                dist.all_reduce(running)
            if rank == 0:
                print(f"step {step} loss {running:.8f} grad_norm {norm:.8f}")
            running.zero_()
            step += 1
    if world > 1:
        dist.barrier()
        del model, forward  # Release the reducer while its process group is still alive.
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
