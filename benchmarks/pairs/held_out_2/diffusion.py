"""Train a small DDPM on waveforms, with min-SNR weights, an EMA and optional fp16."""

import argparse
import copy
import math

import torch
from torch import nn

T, LENGTH, WIDTH, BATCH, STEPS = 100, 32, 96, 32, 60

p = argparse.ArgumentParser(description=__doc__)
p.add_argument("--threads", type=int, default=1)
p.add_argument("--fp16", action="store_true")
p.add_argument("--fused", action="store_true")
p.add_argument("--chunks", type=int, default=1)
p.add_argument("--no-unscale", action="store_true")
p.add_argument("--snr-shift", type=int, default=0)
p.add_argument("--until", type=int, default=STEPS)
p.add_argument("--resume", action="store_true")
p.add_argument("--weights-key", choices=["model", "ema"], default="model")
p.add_argument("--fresh-scheduler", action="store_true")
cfg = p.parse_args()
torch.set_num_threads(cfg.threads)
torch.manual_seed(7)


class FiLMBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.film = nn.Linear(WIDTH, 2 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, h, emb):
        scale, shift = self.film(emb).chunk(2, dim=-1)
        return h + self.mlp(self.norm(h) * (1 + scale) + shift)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("freqs", torch.logspace(0, -3, 16))
        self.time = nn.Sequential(nn.Linear(32, WIDTH), nn.SiLU())
        self.inp = nn.Linear(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(FiLMBlock() for _ in range(3))
        self.out = nn.Linear(WIDTH, LENGTH)

    def forward(self, x, t):
        angles = t[:, None] * self.freqs
        emb = self.time(torch.cat([angles.sin(), angles.cos()], dim=-1))
        h = self.inp(x)
        for block in self.blocks:
            h = block(h, emb)
        return self.out(h)


alpha_bar = (1 - torch.linspace(1e-3, 0.1, T)).cumprod(0)
snr = alpha_bar / (1 - alpha_bar)
snr_weight = snr.clamp(max=5.0) / snr
grid = torch.linspace(0, 2 * math.pi, LENGTH)
waves = torch.sin(torch.randint(1, 4, (512, 1)) * grid + 6.28 * torch.rand(512, 1))

net = Denoiser()
ema = copy.deepcopy(net).requires_grad_(False)
opt = torch.optim.AdamW(net.parameters(), lr=2e-3, fused=cfg.fused or None)
sched = torch.optim.lr_scheduler.StepLR(opt, step_size=25, gamma=0.5)
scaler = torch.amp.GradScaler("cpu", init_scale=4096.0, growth_interval=24, enabled=cfg.fp16)

first = 0
if cfg.resume:
    state = torch.load("last.pt")
    net.load_state_dict(state[cfg.weights_key])
    ema.load_state_dict(state["ema"])
    opt.load_state_dict(state["opt"])
    scaler.load_state_dict(state["scaler"])
    if not cfg.fresh_scheduler:
        sched.load_state_dict(state["sched"])
    torch.set_rng_state(state["rng"])
    first = state["step"]

for step in range(first, cfg.until):
    x0 = waves[torch.randint(len(waves), (BATCH,))]
    times = torch.randint(T, (BATCH,))
    noises = torch.randn_like(x0)
    a = alpha_bar[times, None]
    noisy = a.sqrt() * x0 + (1 - a).sqrt() * noises
    total = 0.0
    for x, t, noise in zip(*(v.chunk(cfg.chunks) for v in (noisy, times, noises)), strict=True):
        with torch.autocast("cpu", dtype=torch.float16, enabled=cfg.fp16):
            pred = net(x, t)
        weight = snr_weight[(t + cfg.snr_shift).clamp(0, T - 1)]
        loss = (weight * (pred.float() - noise).square().mean(1)).mean() / cfg.chunks
        scaler.scale(loss).backward()
        total += loss.item()
    if not cfg.no_unscale:
        scaler.unscale_(opt)
    nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    scaler.step(opt)
    scaler.update()
    opt.zero_grad()
    sched.step()
    with torch.no_grad():
        for slow, fast in zip(ema.parameters(), net.parameters(), strict=True):
            slow.lerp_(fast, 0.2)
    print(f"{step:3d} loss={total:.5f} scale={scaler.get_scale():g}")

parts = {"model": net, "ema": ema, "opt": opt, "sched": sched, "scaler": scaler}
state = {name: part.state_dict() for name, part in parts.items()}
torch.save({**state, "rng": torch.get_rng_state(), "step": cfg.until}, "last.pt")
