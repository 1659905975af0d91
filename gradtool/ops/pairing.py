"""Matches the tensors of several dumps by name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from gradtool.dumps.dump import Tensor
from gradtool.names import unwrapped


def by_shared_name(*sides: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    """Each dump's tensors by name, without DDP and torch.compile prefixes unless that makes two names collide."""
    bare = [[unwrapped(tensor.name) for tensor in side] for side in sides]
    ambiguous = {name for names in bare for name, count in Counter(names).items() if count > 1}
    return [
        {tensor.name if name in ambiguous else name: tensor for name, tensor in zip(names, side, strict=True)}
        for names, side in zip(bare, sides, strict=True)
    ]
