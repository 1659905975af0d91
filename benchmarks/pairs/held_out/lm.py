"""Train a small byte-level transformer on padded lines of the Python documentation."""

import argparse
import math
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

PAD, VOCAB, CONTEXT, WIDTH, HEADS, BATCH = 0, 128, 48, 64, 4, 16


class Block(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.sdpa = args.attention == "sdpa"
        self.ln1 = nn.LayerNorm(WIDTH, eps=args.ln_eps)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.proj = nn.Linear(WIDTH, WIDTH)
        self.ln2 = nn.LayerNorm(WIDTH, eps=args.ln_eps)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x, allowed):
        b, t, _ = x.shape
        q, k, v = self.qkv(self.ln1(x)).view(b, t, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        if self.sdpa:
            y = F.scaled_dot_product_attention(q, k, v, attn_mask=allowed)
        else:
            scores = q @ k.transpose(-1, -2) / math.sqrt(q.size(-1))
            y = scores.masked_fill(~allowed, -math.inf).softmax(-1) @ v
        x = x + self.proj(y.transpose(1, 2).reshape(b, t, WIDTH))
        return x + self.mlp(self.ln2(x))


class LM(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.recompute, self.window = args.recompute, args.window
        self.tok = nn.Embedding(VOCAB, WIDTH)
        self.pos = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block(args) for _ in range(3))
        self.norm = nn.LayerNorm(WIDTH, eps=args.ln_eps)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        nn.init.normal_(self.tok.weight, std=0.05)
        nn.init.normal_(self.pos.weight, std=0.05)
        self.head.weight = nn.Parameter(self.tok.weight.detach().clone()) if args.untie else self.tok.weight

    def forward(self, ids):
        at = torch.arange(ids.size(1))
        back = at[:, None] - at[None, :]
        allowed = (back >= 0) & (back < self.window) & ((ids != PAD)[:, None, None, :] | (back == 0))
        x = self.tok(ids) + self.pos(at)
        for block in self.blocks:
            x = checkpoint(block, x, allowed, use_reentrant=False) if self.recompute else block(x, allowed)
        return self.head(self.norm(x))


def load_lines():
    lines = {line.strip() for text in topics.values() for line in text.splitlines()}
    lines = sorted(line for line in lines if len(line) > 8 and line.isascii())
    order = torch.randperm(len(lines), generator=torch.Generator().manual_seed(3))[:512]
    rows = [list(lines[i].encode()[: CONTEXT + 1]) for i in order]
    return torch.tensor([row + [PAD] * (CONTEXT + 1 - len(row)) for row in rows])


def main():
    p = argparse.ArgumentParser()
    p.add_argument("--steps", type=int, default=20)
    p.add_argument("--threads", type=int, default=1)
    p.add_argument("--accum", type=int, default=1)
    p.add_argument("--average", choices=["tokens", "micro-batches"], default="tokens")
    p.add_argument("--parallel", choices=["ddp", "fsdp"], default="ddp")
    p.add_argument("--attention", choices=["eager", "sdpa"], default="eager")
    p.add_argument("--window", type=int, default=CONTEXT)
    p.add_argument("--ln-eps", type=float, default=1e-5)
    p.add_argument("--beta2", type=float, default=0.95)
    p.add_argument("--untie", action="store_true")
    p.add_argument("--score-padding", action="store_true")
    p.add_argument("--recompute", action="store_true")
    p.add_argument("--bf16", action="store_true")
    p.add_argument("--stop-after", type=int)
    p.add_argument("--resume", action="store_true")
    p.add_argument("--forget", choices=["scheduler", "data"])
    args = p.parse_args()
    torch.set_num_threads(args.threads)
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    torch.manual_seed(11)
    data, model = load_lines(), LM(args)
    if world > 1:
        dist.init_process_group("gloo")
        if args.parallel == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            from torch.distributed.fsdp import fully_shard

            mesh = dist.init_device_mesh("cpu", (world,))
            for module in [*model.blocks, model]:
                fully_shard(module, mesh=mesh)
    opt = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, args.beta2), weight_decay=0.1)
    sched = torch.optim.lr_scheduler.LambdaLR(opt, lambda s: min((s + 1) / 4, (4 / (s + 1)) ** 0.5))

    start = cursor = 0
    if args.resume:
        saved = torch.load("lm.pt")
        model.load_state_dict(saved["model"])
        opt.load_state_dict(saved["opt"])
        start = saved["step"]
        if args.forget != "scheduler":
            sched.load_state_dict(saved["sched"])
        if args.forget != "data":
            cursor = saved["cursor"]

    ignore = -100 if args.score_padding else PAD
    for step in range(start, args.stop_after or args.steps):
        batch = data[cursor : cursor + BATCH]
        cursor += BATCH
        tokens = (batch[:, 1:] != ignore).sum()
        total = 0.0
        for micro in batch[rank::world].chunk(args.accum):
            with torch.autocast("cpu", dtype=torch.bfloat16, enabled=args.bf16):
                logits = model(micro[:, :-1])
            logits, targets = logits.float().flatten(0, 1), micro[:, 1:].flatten()
            if args.average == "tokens":
                loss = F.cross_entropy(logits, targets, ignore_index=ignore, reduction="sum") * world / tokens
            else:
                loss = F.cross_entropy(logits, targets, ignore_index=ignore) / args.accum
            loss.backward()
            total += loss.item()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        sched.step()
        opt.zero_grad()
        if world > 1:
            mean = torch.tensor(total / world)
            dist.all_reduce(mean)
            total = mean.item()
        if rank == 0:
            print(f"step {step} loss {total:.6f}")

    if args.stop_after:
        state = {"model": model.state_dict(), "opt": opt.state_dict(), "sched": sched.state_dict()}
        torch.save({**state, "step": args.stop_after, "cursor": cursor}, "lm.pt")
    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
