"""Classify noisy gratings with a small residual conv net, validating after each epoch."""

import argparse
import math

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--channels-last", action="store_true")
parser.add_argument("--pixel-max", type=float, default=255.0)
parser.add_argument("--train-mode-once", action="store_true")
parser.add_argument("--same-shuffle", action="store_true")
parser.add_argument("--save")
parser.add_argument("--load")
parser.add_argument("--skip-optimizer", action="store_true")
parser.add_argument("--skip-keys", help="prefix of checkpoint keys to leave out")
args = parser.parse_args()
torch.set_num_threads(args.threads)
torch.manual_seed(5)


def gratings(n):
    labels = torch.randint(6, (n,))
    angle = (labels * math.pi / 6).view(n, 1, 1, 1)
    y, x = torch.meshgrid(torch.arange(20.0), torch.arange(20.0), indexing="ij")
    wave = torch.sin(0.9 * (x * angle.cos() + y * angle.sin()) + 6.28 * torch.rand(n, 3, 1, 1))
    pixels = (128 + 35 * wave + 50 * torch.randn(n, 3, 20, 20)).clamp(0, 255).to(torch.uint8)
    return TensorDataset((pixels / args.pixel_max - 0.45) / 0.225, labels)


def conv_bn(cin, cout, stride=1):
    return nn.Sequential(nn.Conv2d(cin, cout, 3, stride, 1, bias=False), nn.BatchNorm2d(cout))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = conv_bn(3, 16)
        self.down = conv_bn(16, 32, 2)
        self.res = nn.Sequential(conv_bn(32, 32), nn.ReLU(inplace=True), conv_bn(32, 32))
        self.drop = nn.Dropout(0.2)
        self.fc = nn.Linear(32, 6)

    def forward(self, x):
        x = self.down(self.stem(x).relu()).relu()
        x = (x + self.res(x)).relu()
        return self.fc(self.drop(x.mean((2, 3))))


train_set, val_set = gratings(184), gratings(64)
layout = torch.channels_last if args.channels_last else torch.contiguous_format
net = Net().to(memory_format=layout)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(net.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)
shuffle = torch.Generator()
loader = DataLoader(train_set, batch_size=32, shuffle=True, generator=shuffle)

first_epoch = 0
if args.load:
    ckpt = torch.load(args.load)
    kept = {k: v for k, v in ckpt["net"].items() if not (args.skip_keys and k.startswith(args.skip_keys))}
    net.load_state_dict(kept, strict=False)
    if not args.skip_optimizer:
        optimizer.load_state_dict(ckpt["optimizer"])
    torch.set_rng_state(ckpt["rng"])
    first_epoch = ckpt["epoch"]

for epoch in range(first_epoch, args.epochs):
    if epoch == first_epoch or not args.train_mode_once:
        net.train()
    shuffle.manual_seed(0 if args.same_shuffle else epoch)
    for images, labels in loader:
        optimizer.zero_grad()
        loss = criterion(net(images.contiguous(memory_format=layout)), labels)
        loss.backward()
        optimizer.step()
    net.eval()
    with torch.no_grad():
        images, labels = val_set.tensors
        accuracy = (net(images).argmax(1) == labels).float().mean()
    print(f"epoch {epoch}: loss {loss.item():.6f}, validation accuracy {accuracy:.3f}")

if args.save:
    ckpt = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
    torch.save({**ckpt, "epoch": args.epochs}, args.save)
