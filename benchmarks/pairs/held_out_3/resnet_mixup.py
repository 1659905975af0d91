"""Train a small ResNet on striped images with mixup, a cosine schedule and an EMA copy."""

import argparse
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

STEPS_PER_EPOCH, BATCH_SIZE, EPOCHS, WARMUP = 8, 16, 4, 4


class Block(nn.Module):
    def __init__(self, cin, cout, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(cin, cout, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(cout)
        self.conv2 = nn.Conv2d(cout, cout, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(cout)
        self.shortcut = nn.Conv2d(cin, cout, 1, stride, bias=False)

    def forward(self, x):
        return F.silu(self.bn2(self.conv2(F.silu(self.bn1(self.conv1(x))))) + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.blocks = nn.ModuleList([Block(16, 24, 2), Block(24, 32, 2)])
        self.drop = nn.Dropout(0.1)
        self.fc = nn.Linear(32, 5)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.fc(self.drop(x.mean((2, 3))))


def stripes(n, seed, antialias):
    g = torch.Generator().manual_seed(seed)
    labels = torch.randint(5, (n,), generator=g)
    angle = labels.view(n, 1, 1, 1) * math.pi / 5
    axis = torch.arange(24.0)
    phase = 6 * torch.rand(n, 3, 1, 1, generator=g)
    images = torch.sin(0.7 * (angle.cos() * axis + angle.sin() * axis[:, None]) + phase)
    images += 0.7 * torch.randn(images.shape, generator=g)
    return F.interpolate(images, size=16, mode="bilinear", antialias=antialias), labels


def lr_factor(step):
    if step < WARMUP:
        return (step + 1) / WARMUP
    return 0.5 + 0.5 * math.cos(math.pi * (step - WARMUP) / (EPOCHS * STEPS_PER_EPOCH - WARMUP))


def parse_args():
    p = argparse.ArgumentParser(description=__doc__)
    p.add_argument("--threads", type=int, default=1)
    p.add_argument("--amp", action="store_true")
    p.add_argument("--foreach", action="store_true")
    p.add_argument("--channels-last", action="store_true")
    p.add_argument("--no-antialias", action="store_true")
    p.add_argument("--decay-all", action="store_true")
    p.add_argument("--validate-live-model", action="store_true")
    p.add_argument("--mixup-off-epoch", type=int, default=EPOCHS)
    p.add_argument("--stop-epoch", type=int, default=EPOCHS)
    p.add_argument("--resume")
    p.add_argument("--skip-restore", choices=["optimizer", "numpy"])
    p.add_argument("--resume-from-ema", action="store_true")
    return p.parse_args()


def main():
    args = parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(3)
    np.random.seed(3)
    random.seed(3)
    train_set = TensorDataset(*stripes(STEPS_PER_EPOCH * BATCH_SIZE, 0, not args.no_antialias))
    val_x, val_y = stripes(64, 1, not args.no_antialias)
    loader = DataLoader(train_set, BATCH_SIZE, shuffle=True)
    model = ResNet()
    if args.channels_last:
        model = model.to(memory_format=torch.channels_last)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True).eval()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 5e-4},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 5e-4 * args.decay_all},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9, foreach=args.foreach)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_factor)
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)

    start = 0
    if args.resume:
        state = torch.load(args.resume, weights_only=False)
        ema.load_state_dict(state["ema"])
        model.load_state_dict(ema.module.state_dict() if args.resume_from_ema else state["model"])
        fresh = {**state["optimizer"], "state": {}}
        optimizer.load_state_dict(fresh if args.skip_restore == "optimizer" else state["optimizer"])
        scheduler.load_state_dict(state["scheduler"])
        torch.set_rng_state(state["torch"])
        random.setstate(state["random"])
        if args.skip_restore != "numpy":
            np.random.set_state(state["numpy"])
        start = state["epoch"]

    model.train()
    for epoch in range(start, args.stop_epoch):
        for step, (x, y) in enumerate(loader, epoch * STEPS_PER_EPOCH):
            x = x.roll(random.randint(-2, 2), -1)
            lam = float(np.random.beta(0.8, 0.8)) if epoch < args.mixup_off_epoch else 1.0
            x = lam * x + (1 - lam) * x.flip(0)
            with torch.autocast("cpu", torch.bfloat16, enabled=args.amp):
                logits = model(x)
                loss = lam * criterion(logits, y) + (1 - lam) * criterion(logits, y.flip(0))
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
            scheduler.step()
            ema.update_parameters(model)
            print(f"step {step} loss {loss.item():.8f} grad_norm {norm:.8f}")
        evaluated = model if args.validate_live_model else ema
        evaluated.eval()
        with torch.no_grad():
            print(f"epoch {epoch} accuracy {(evaluated(val_x).argmax(1) == val_y).float().mean():.3f}")
        state = {
            "model": model.state_dict(),
            "ema": ema.state_dict(),
            "optimizer": optimizer.state_dict(),
            "scheduler": scheduler.state_dict(),
            "torch": torch.get_rng_state(),
            "numpy": np.random.get_state(),
            "random": random.getstate(),
            "epoch": epoch + 1,
        }
        torch.save(state, "last.pt")


if __name__ == "__main__":
    main()
