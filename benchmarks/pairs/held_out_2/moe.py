"""Train a byte-level mixture-of-experts model, with hand-written data parallelism."""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

DIM, HEADS, EXPERTS, SEQ, BATCH = 48, 4, 4, 24, 8


class Attention(nn.Module):
    def __init__(self, eager):
        super().__init__()
        self.eager = eager
        self.qkv = nn.Linear(DIM, 3 * DIM, bias=False)
        self.proj = nn.Linear(DIM, DIM, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.eager:
            future = torch.ones(SEQ, SEQ, dtype=torch.bool).triu(1)
            scores = q @ k.mT * q.shape[-1] ** -0.5
            y = scores.masked_fill(future, -torch.inf).softmax(-1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.proj(y.transpose(1, 2).flatten(2))


class SparseMLP(nn.Module):
    def __init__(self, renormalize, jitter):
        super().__init__()
        self.renormalize, self.jitter = renormalize, jitter
        self.router = nn.Linear(DIM, EXPERTS, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(DIM, 2 * DIM), nn.GELU(), nn.Linear(2 * DIM, DIM)) for _ in range(EXPERTS)
        )

    def forward(self, x):
        tokens = routed = x.flatten(0, 1)
        if self.training and self.jitter:
            routed = tokens * torch.empty_like(tokens).uniform_(1 - self.jitter, 1 + self.jitter)
        logits = self.router(routed).float()
        gates, chosen = logits.softmax(-1).topk(2)
        if self.renormalize:
            gates = gates / gates.sum(-1, keepdim=True)
        out = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            row, slot = torch.where(chosen == index)
            out.index_add_(0, row, expert(tokens[row]) * gates[row, slot, None].to(x.dtype))
        return out.view_as(x), logits.logsumexp(-1).square().mean()


class Block(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(DIM, eps=1e-6), nn.RMSNorm(DIM, eps=1e-6)
        self.attn = Attention(args.eager)
        self.moe = SparseMLP(not args.raw_gates, args.jitter)

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        y, z_loss = self.moe(self.norm2(x))
        return x + y, z_loss


class Model(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.recompute = args.recompute
        self.embed = nn.Embedding(128, DIM)
        self.pos = nn.Parameter(0.02 * torch.randn(SEQ, DIM))
        self.blocks = nn.ModuleList(Block(args) for _ in range(2))
        self.norm = nn.RMSNorm(DIM, eps=1e-6)
        self.head = nn.Linear(DIM, 128, bias=False)
        nn.init.normal_(self.embed.weight, std=0.05)
        tied = self.embed.weight
        self.head.weight = nn.Parameter(tied.detach().clone()) if args.clone_head else tied

    def forward(self, ids):
        x, z_total = self.embed(ids) + self.pos, 0.0
        for block in self.blocks:
            x, z = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
            z_total = z_total + z
        return self.head(self.norm(x)), z_total


def losses(model, rows):
    logits, z_loss = model(rows[:, :-1])
    return F.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].flatten()), z_loss


def train(args):
    torch.set_num_threads(args.threads)
    rank, world = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    if world > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(3)
    text = " ".join(topics["types"].split()).encode("ascii", "ignore")
    data = torch.tensor(list(text)).unfold(0, SEQ + 1, SEQ + 1)
    data = data[torch.randperm(len(data))]
    held_out, data = data[:16], data[16:]
    model = Model(args).to(torch.bfloat16 if args.bf16 else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))

    for step in range(48):
        rows = data[(step * BATCH + torch.arange(BATCH)) % len(data)].chunk(world)[rank]
        for micro in rows.chunk(args.accum):
            ce, z_loss = losses(model, micro)
            z_scale = 1e-3 if args.z_per_micro else 1e-3 / args.accum
            (ce / args.accum + z_scale * z_loss).backward()
        if world > 1:
            for param in model.parameters():
                dist.all_reduce(param.grad)
                if args.reduce == "mean":
                    param.grad /= world
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step + 1 in (36, 48):
            model.eval()
            with torch.no_grad():
                print(f"rank {rank} step {step} val {losses(model, held_out)[0]:.4f}")
            if not args.stay_in_eval:
                model.train()
    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    ap = argparse.ArgumentParser(description=__doc__)
    ap.add_argument("--threads", type=int, default=1)
    ap.add_argument("--accum", type=int, default=1)
    ap.add_argument("--jitter", type=float, default=0.0)
    ap.add_argument("--reduce", choices=["mean", "sum"], default="mean")
    ap.add_argument("--bf16", action="store_true")
    ap.add_argument("--eager", action="store_true")
    ap.add_argument("--recompute", action="store_true")
    ap.add_argument("--raw-gates", action="store_true")
    ap.add_argument("--clone-head", action="store_true")
    ap.add_argument("--z-per-micro", action="store_true")
    ap.add_argument("--stay-in-eval", action="store_true")
    train(ap.parse_args())
