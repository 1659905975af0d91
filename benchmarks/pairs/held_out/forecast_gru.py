"""Forecast noisy oscillators with an encoder-decoder GRU and a hand-written gradient all-reduce."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

PAST, FUTURE = 24, 6


class Forecaster(nn.Module):
    def __init__(self, detach_feedback):
        super().__init__()
        self.detach_feedback = detach_feedback
        self.encoder = nn.GRU(2, 48, batch_first=True)
        self.decoder = nn.GRUCell(2, 48)
        self.readout = nn.Linear(48, 2)

    def forward(self, past):
        h = self.encoder(past)[1][0]
        y, outputs = past[:, -1], []
        for _ in range(FUTURE):
            h = self.decoder(y.detach() if self.detach_feedback else y, h)
            y = self.readout(h)
            outputs.append(y)
        return torch.stack(outputs, 1)


def series(steps, batch):
    g = torch.Generator().manual_seed(21)
    t = torch.arange(PAST + FUTURE).view(1, -1, 1)
    for step in range(steps):
        frequency = 0.1 + 0.3 * torch.rand(batch, 1, 2, generator=g)
        x = torch.sin(frequency * t + 6.28 * torch.rand(batch, 1, 2, generator=g))
        x += 0.05 * torch.randn(x.shape, generator=g)
        if step % 14 == 13:  # a stuck sensor now and then
            x[::4, PAST:] += 8
        yield x


def train(args):
    rank, world = 0, 1
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(2)
    model = Forecaster(args.detach_feedback)
    opt = torch.optim.RMSprop(model.parameters(), lr=1e-3, foreach=args.foreach)
    for step, x in enumerate(series(24, 32)):
        x = x.chunk(world)[rank]
        loss = nn.functional.mse_loss(model(x[:, :PAST]), x[:, PAST:])
        loss.backward()
        if world > 1:
            for p in model.parameters():
                dist.all_reduce(p.grad)
                if args.reduce == "mean":
                    p.grad /= world
        norm = nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        opt.step()
        # Whatever is not handed to zero_grad keeps its gradient.
        (model.encoder if args.clear == "encoder" else model).zero_grad()
        if rank == 0:
            print(f"{step:3d}  mse {loss.item():.6f}  norm {norm:.4f}")
    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    ap = argparse.ArgumentParser()
    ap.add_argument("--threads", type=int, default=1)
    ap.add_argument("--reduce", choices=["mean", "sum"], default="mean")
    ap.add_argument("--clip", type=float, default=50.0)
    ap.add_argument("--clear", choices=["all", "encoder"], default="all")
    ap.add_argument("--detach-feedback", action="store_true")
    ap.add_argument("--foreach", action="store_true")
    args = ap.parse_args()
    torch.set_num_threads(args.threads)
    train(args)
