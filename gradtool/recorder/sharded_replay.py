"""Lets the ranks of a sharded model replay a step together.

The ranks all-gather the whole weights, and each replays its own batch with the sharding hooks off. Tensor parallel
keeps its slices. Before the gather, and before each collective inside the step, the ranks confirm through the
key-value store that all are present. If one is not, none starts the collective.
"""

from __future__ import annotations

import os
from collections.abc import Hashable
from itertools import count

import torch

from gradtool.recorder.ranks import RankSync, Timeouts
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.trace.sandbox import Obstacle
from gradtool.recorder.trace.unsharded import Unsharded


class ShardedReplay:
    def __init__(self, stack: PlainStack, ranks: RankSync, topic: Hashable, obstacle_if_absent: str) -> None:
        """Every rank must pass the same `topic` for the same step."""
        self._stack, self._ranks, self._topic, self._obstacle_if_absent = (
            stack,
            ranks,
            topic,
            obstacle_if_absent,
        )
        self.obstacle: str | None = None  # why the replay cannot go on
        self._barriers = count()
        self.unsharded: Unsharded | None = None
        self.is_waiting = False

    @property
    def nbytes(self) -> int:
        """The size of the weights that `gather` returns."""
        return self._stack.gathered_bytes()

    def _all_ready(self, timeout: float, *, is_ready: bool = True, collective: str = "") -> bool:
        """A barrier on the store: whether every rank arrives in time, ready to start the same collective."""
        if not self._stack.is_sharded:  # one rank replays alone
            return is_ready
        topic, ranks = (self._topic, self._stack.rank_group.first, next(self._barriers)), self._ranks
        self.is_waiting = True
        try:
            is_ready = is_ready and ranks.decide(("doing", topic), collective) == collective
            return ranks.agree(("replay", topic), self._stack.rank_group.ranks, timeout if is_ready else None)
        finally:
            self.is_waiting = False

    def gather(self, *, to_host: bool = False) -> Unsharded:
        """All-gathers the whole weights, once. Raises Obstacle if they do not fit twice, or a rank is missing."""
        stack = self._stack
        if self.unsharded is None:
            if self.nbytes:
                fits = 2 * self.nbytes < _free_bytes()
                if self.obstacle or not self._all_ready(Timeouts.to_dump, is_ready=fits):
                    self.obstacle = self.obstacle or (self._obstacle_if_absent if fits else "too_large")
                    raise Obstacle(self.obstacle)
            with torch.no_grad():
                weights = [
                    whole._replace(values=whole.values.cpu()) if to_host else whole
                    for whole in stack.whole_weights()
                ]
            self.unsharded = Unsharded([module for _, module in stack.modules], weights, stack.input_casts())
        return self.unsharded

    def before_collective(self, name: str) -> None:
        if not self._stack.is_sharded and self._stack.rank_group.world > 1:  # the others are not replaying
            raise Obstacle("collective")
        if self.obstacle or not self._all_ready(Timeouts.to_intervene, collective=name):
            self.obstacle = self._obstacle_if_absent
            raise Obstacle(self.obstacle)

    def leave(self) -> None:
        """Tells the ranks that are still replaying not to wait for this one."""
        self.unsharded = None
        self._all_ready(0, is_ready=False)


def _free_bytes() -> int:
    """The GPU's free memory. With no GPU, this rank's share of a quarter of the host's."""
    if torch.cuda.is_initialized():  # the weights may be offloaded, but the step runs there
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    pages = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return pages // 4 // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
