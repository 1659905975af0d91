"""Tiny models, each with a synthetic task that it can learn."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 64
RARE_TOKENS = range(56, VOCABULARY)  # never in ordinary text
CONTEXT = 16
CLASSES = 6
IMAGE = (3, 6, 6)

Batch = tuple[Tensor, Tensor]


class Task(Protocol):
    def batch(self) -> Batch: ...


class Text:
    """A Markov chain whose tokens follow Zipf's law."""

    def __init__(self) -> None:
        self.frequency = 1 / torch.arange(1.0, RARE_TOKENS.start + 1)
        self.successor = torch.multinomial(self.frequency, RARE_TOKENS.start, replacement=True)

    def batch(self) -> Batch:
        tokens = torch.multinomial(self.frequency, 8 * (CONTEXT + 1), replacement=True).view(8, -1)
        follows = torch.rand(8, CONTEXT // 2) < 0.8
        tokens[:, 1::2] = torch.where(follows, self.successor[tokens[:, :-1:2]], tokens[:, 1::2])
        return tokens[:, :-1].clone(), tokens[:, 1:].clone()


class Images:
    """One pattern for each class, under noise."""

    def __init__(self) -> None:
        self.patterns = torch.randn(CLASSES, *IMAGE)

    def batch(self) -> Batch:
        labels = torch.randint(CLASSES, (32,))
        return 0.4 * self.patterns[labels] + torch.randn(32, *IMAGE), labels


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c_attn = nn.Linear(width, 3 * width)
        self.c_proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.c_attn(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.attn = Attention(width)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            OrderedDict(c_fc=nn.Linear(width, 2 * width), act=nn.GELU(), c_proj=nn.Linear(2 * width, width))
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Transformer(nn.Module):
    """GPT-2's design and names."""

    def __init__(self, width: int = 16, depth: int = 4) -> None:
        super().__init__()
        self.wte = nn.Embedding(VOCABULARY, width)
        self.wpe = nn.Embedding(CONTEXT, width)
        self.h = nn.Sequential(*(TransformerBlock(width) for _ in range(depth)))
        self.ln_f = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)
        for embedding in (self.wte, self.wpe):
            nn.init.normal_(embedding.weight, std=0.2)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.wte(tokens) + self.wpe(torch.arange(tokens.shape[1]))
        return self.lm_head(self.ln_f(self.h(x)))


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))).relu()


class ResNet(nn.Module):
    """torchvision's design and names."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(IMAGE[0], width, 3, stride=2, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.layer1 = nn.Sequential(ResidualBlock(width), ResidualBlock(width))
        self.layer2 = nn.Sequential(ResidualBlock(width))
        self.fc = nn.Linear(9 * width, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.layer2(self.layer1(self.bn1(self.conv1(images)).relu())).flatten(1))


class Recurrent(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.fc1 = nn.Linear(width, width)
        self.fc2 = nn.Linear(width, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):  # not every CPU has an fp16 LSTM
            states, _ = self.lstm(self.embedding(tokens))
        return self.fc2(self.fc1(states).relu())


def perceptron(width: int = 24) -> nn.Module:
    hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU())]
    first = nn.Linear(torch.Size(IMAGE).numel(), width)
    model = nn.Sequential(nn.Flatten(), first, nn.ReLU(), *hidden, nn.Linear(width, CLASSES))
    for layer in model[:-1]:
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    return model


ARCHITECTURES: dict[str, tuple[Callable[[], nn.Module], Callable[[], Task]]] = {
    "transformer": (Transformer, Text),
    "resnet": (ResNet, Images),
    "lstm": (Recurrent, Text),
    "mlp": (perceptron, Images),
}


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = batch
    return functional.cross_entropy(model(inputs).flatten(0, -2).float(), targets.flatten())
