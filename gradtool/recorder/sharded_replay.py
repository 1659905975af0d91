"""Lets the ranks of a sharded model replay a step together.

They gather the whole weights, and then each replays its own batch. Before the gather, and before any collective
within the step, they agree through the store that all are there. If one is not, none starts it.
"""

from __future__ import annotations

import os
from collections.abc import Hashable
from itertools import count

import torch

from gradtool.recorder.ranks import Patience, RankSync
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.trace.sandbox import Obstacle
from gradtool.recorder.trace.unsharded import Unsharded


class ShardedReplay:
    def __init__(self, stack: PlainStack, ranks: RankSync, topic: Hashable, absence: str) -> None:
        """Each rank gives the same `topic` for the same step. `absence` is the obstacle if one does not come."""
        self._stack, self._ranks, self._topic, self._absence = stack, ranks, topic, absence
        self.obstacle: str | None = None  # that it has met
        self._meetings = count()
        self.unsharded: Unsharded | None = None
        self.is_waiting = False

    @property
    def nbytes(self) -> int:
        """Of the weights that `gather` brings."""
        return self._stack.gathered_bytes()

    def _meet(self, patience: float, *, is_able: bool = True, doing: str = "") -> bool:
        if not self._stack.is_sharded:  # then one rank replays alone, and needs nothing of the others
            return is_able
        topic, ranks = (self._topic, self._stack.team.first, next(self._meetings)), self._ranks
        self.is_waiting = True
        try:
            is_able = is_able and ranks.decide(("doing", topic), doing) == doing
            return ranks.agree(("replay", topic), self._stack.team.ranks, patience if is_able else None)
        finally:
            self.is_waiting = False

    def gather(self, *, to_host: bool = False) -> Unsharded:
        """Raises Obstacle if that is not possible."""
        stack = self._stack
        if self.unsharded is None:
            if self.nbytes:
                fits = 2 * self.nbytes < _free_bytes()
                if self.obstacle or not self._meet(Patience.to_dump, is_able=fits):
                    self.obstacle = self.obstacle or (self._absence if fits else "too_large")
                    raise Obstacle(self.obstacle)
            with torch.no_grad():
                weights = [
                    one._replace(values=one.values.cpu()) if to_host else one for one in stack.whole_weights()
                ]
            self.unsharded = Unsharded([module for _, module in stack.modules], weights, stack.input_casts())
        return self.unsharded

    def before_collective(self, name: str) -> None:
        if not self._stack.is_sharded and self._stack.team.world > 1:  # the others are not replaying
            raise Obstacle("collective")
        if self.obstacle or not self._meet(Patience.to_intervene, doing=name):
            self.obstacle = self._absence
            raise Obstacle(self.obstacle)

    def leave(self) -> None:
        """Tells the ranks that are still replaying not to wait for this one."""
        self.unsharded = None
        self._meet(0, is_able=False)


def _free_bytes() -> int:
    """The GPU's free memory. With no GPU, this rank's share of a quarter of the host's."""
    if torch.cuda.is_initialized():  # the weights may be offloaded, but the step runs there
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    pages = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return pages // 4 // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
