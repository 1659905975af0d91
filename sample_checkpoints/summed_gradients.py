"""A loop that shares its gradients by hand, with a common slip: it sums them over the ranks, and never divides."""

import os

import torch
import torch.distributed as dist
from torch import nn

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

for _ in range(10_000):
    x = torch.randn(64, 8)[rank::world]
    loss = nn.functional.cross_entropy(model(x), (x[:, 0] > 0).long())
    optimizer.zero_grad()
    loss.backward()
    if world > 1:
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
    optimizer.step()
