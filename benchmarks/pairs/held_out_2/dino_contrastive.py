"""Tune the top of DINOv2-small with a two-view contrastive loss and SGD."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel

BATCH = 4


class Encoder(nn.Module):
    def __init__(self, attention, eps):
        super().__init__()
        self.backbone = AutoModel.from_pretrained(
            "facebook/dinov2-small", attn_implementation=attention, layer_norm_eps=eps
        )
        torch.manual_seed(1)
        self.head = nn.Sequential(nn.Linear(384, 128), nn.GELU(), nn.Linear(128, 32))

    def forward(self, images):
        return F.normalize(self.head(self.backbone(images).pooler_output), dim=-1)


class GatherLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        pieces = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(pieces, x.contiguous())
        return torch.stack(pieces)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad)
        return grad[dist.get_rank()]


def gather(z, plain):
    if not dist.is_initialized():
        return z
    if not plain:
        return GatherLayer.apply(z).flatten(0, 1)
    pieces = [torch.empty_like(z) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, z.detach())
    pieces[dist.get_rank()] = z
    return torch.cat(pieces)


def two_views(generator):
    coarse = torch.randn(BATCH, 3, 6, 6, generator=generator)
    scene = F.interpolate(coarse, size=56, mode="bicubic")
    views = torch.stack([scene[..., :42, :42], scene[..., 14:, 14:]], dim=1)
    return views + 0.2 * torch.randn(views.shape, generator=generator)


def nt_xent(z):
    logits = (z @ z.T / 0.2).masked_fill(torch.eye(len(z), dtype=torch.bool), -1e4)
    return F.cross_entropy(logits, torch.arange(len(z)) ^ 1)


def groups(module, lr, decay_all):
    matrices = [p for p in module.parameters() if p.ndim > 1]
    vectors = [p for p in module.parameters() if p.ndim <= 1]
    return [
        {"params": matrices, "lr": lr, "weight_decay": 0.01},
        {"params": vectors, "lr": lr, "weight_decay": 0.01 if decay_all else 0.0},
    ]


def main(args):
    torch.set_num_threads(args.threads)
    rank, world = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    if world > 1:
        dist.init_process_group("gloo")
    encoder = Encoder(args.attention, args.norm_eps).train()
    encoder.backbone.requires_grad_(False)
    blocks = encoder.backbone.encoder.layer
    blocks[-2:].requires_grad_(True)
    optimizer = torch.optim.SGD(
        groups(encoder.head, 1e-2, args.decay_all) + groups(blocks[-2:], 1e-3, args.decay_all),
        momentum=0.9,
        nesterov=True,
        foreach=args.foreach,
    )
    model = nn.parallel.DistributedDataParallel(encoder) if world > 1 else encoder
    generator = torch.Generator().manual_seed(5)
    for step in range(args.steps):
        if step == args.unfreeze_at:
            blocks[-3].requires_grad_(True)
            if not args.keep_groups:
                for group in groups(blocks[-3], 1e-3, args.decay_all):
                    optimizer.add_param_group(group)
        images = two_views(generator).chunk(world)[rank].flatten(0, 1)
        loss = nt_xent(gather(model(images), args.plain_gather))
        model.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0:
            print(step, round(loss.item(), 5))
    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--steps", type=int, default=18)
    cli.add_argument("--threads", type=int, default=1)
    cli.add_argument("--attention", default="sdpa")
    cli.add_argument("--norm-eps", type=float, default=1e-6)
    cli.add_argument("--foreach", action="store_true")
    cli.add_argument("--decay-all", action="store_true")
    cli.add_argument("--plain-gather", action="store_true")
    cli.add_argument("--unfreeze-at", type=int, help="single process only")
    cli.add_argument("--keep-groups", action="store_true")
    main(cli.parse_args())
