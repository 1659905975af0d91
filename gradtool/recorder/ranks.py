"""Exchanges small values between ranks through the job's key-value store. It never starts a collective."""

from __future__ import annotations

import math
import os
import time
import zlib
from collections.abc import Collection, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from gradtool.recorder.fingerprints.step import StepSums
from gradtool.recorder.stability.step import RankSpike
from gradtool.recorder.stage_names import RankChecksums
from gradtool.training.gradient_stats import GradientStats
from gradtool.training.rank_group import RankGroup
from gradtool.training.store_all_gather import StoreAllGather

Value = TypeVar("Value")


class Timeouts:
    """Timeouts in seconds. A rank that misses one is not waited for again until it has caught up."""

    brief = 2.0  # at a nonfinite step, and at the end
    to_dump = 5.0  # between a sharded model's ranks, which have just left backward together
    to_intervene = 30.0  # with `skip` or `stop`, which all ranks must do alike
    for_a_replay = 300.0  # for another rank's replay, with `skip` or `stop`; under NCCL's 10 minutes


class StepReport(NamedTuple):
    """What each rank posts about each step."""

    rank_group: int  # the first rank of this rank's rank group
    loss: float | None
    has_bad_gradients: bool
    nonfinite_copy: GradientStats | None  # its replica's statistics, if nonfinite and another rank journals
    checksums: RankChecksums | None  # at the first step
    sums: StepSums | None
    spike: RankSpike | None


class Shard(NamedTuple):
    """What each rank of a sharded model posts about each measurement."""

    figures: GradientStats
    is_bad: bool  # its gradients or its loss are nonfinite


class AllRanksResult(NamedTuple):
    reports: dict[int, StepReport]  # by rank, of those that reported in time

    @property
    def loss(self) -> float | None:
        """The mean over ranks. If all have the same loss, as after an all-reduce, it is returned exactly."""
        losses = [report.loss for report in self.reports.values() if report.loss is not None]
        return (
            sum(loss / len(losses) for loss in losses) if len(set(losses)) > 1 else next(iter(losses), None)
        )

    @property
    def is_bad(self) -> bool:
        return bool(self.bad_loss_ranks or self.bad_gradient_ranks)

    @property
    def bad_loss_ranks(self) -> list[int]:
        return [rank for rank, report in self.reports.items() if not math.isfinite(report.loss or 0)]

    @property
    def bad_gradient_ranks(self) -> list[int]:
        return [rank for rank, report in self.reports.items() if report.has_bad_gradients]


class PostedValues(Generic[Value]):
    """One topic's values from several ranks. Creating it posts this rank's value, and does not wait."""

    def __init__(
        self, store: StoreAllGather | None, topic: Hashable, rank: int, ranks: Collection[int], value: Value
    ) -> None:
        self._store, self.topic, self.ranks = store, topic, ranks
        self._values, self._time = {rank: value}, time.monotonic()
        if store:
            store.post(topic, value)

    @property
    def age(self) -> float:
        return time.monotonic() - self._time

    @property
    def is_complete(self) -> bool:
        return len(self._values) == len(self.ranks)

    def is_ready(self) -> bool:
        return self.is_complete or not self._store or self._store.is_ready(self.topic, self.ranks)

    def collect(
        self, timeout: float, ranks: Collection[int] | None = None, *, are_due: bool = True
    ) -> dict[int, Value]:
        """Waits up to `timeout` seconds for the missing ranks. Returns the values so far, sorted by rank."""
        if self._store and not self.is_complete:
            missing = [rank for rank in ranks or self.ranks if rank not in self._values]
            self._values |= self._store.collect(self.topic, missing, timeout, are_due=are_due)
        return dict(sorted(self._values.items()))


class RankSync:
    """Connects the recorders of one job that write to one folder. In a single process it does nothing."""

    def __init__(self, folder: str, rank_group: RankGroup) -> None:
        self.rank_group, self.rank = rank_group, rank_group.rank or 0
        name = f"folder/{zlib.crc32(os.fsencode(folder))}"
        self._store = StoreAllGather(name, self.rank) if rank_group.world > 1 else None

    @property
    def is_cut_off(self) -> bool:
        """Whether the store has failed, so that no other rank can be reached."""
        return bool(self._store and self._store.has_failed)

    def post(
        self, topic: Hashable, value: Value, ranks: Collection[int] | None = None
    ) -> PostedValues[Value]:
        """Posts this rank's value. `ranks` are those that post to this topic: by default, all."""
        return PostedValues(self._store, topic, self.rank, ranks or range(self.rank_group.world), value)

    def decide(self, topic: Hashable, proposal: Value, timeout: float = 0) -> Value:
        """Returns the first proposal that any rank made. This rank waits `timeout` seconds before it proposes."""
        return self._store.decide(topic, proposal, timeout) if self._store else proposal

    def agree(self, topic: Hashable, ranks: Collection[int], timeout: float | None) -> bool:
        """A barrier that returns whether all ranks arrived in time, the same on each. `timeout=None` makes it fail."""
        return self._store.agree(topic, len(ranks), timeout) if self._store else timeout is not None

    def decision_on(self, topic: Hashable) -> Any:
        """The proposal that won on this topic, or None if no rank has proposed yet. It does not wait."""
        return self._store.decision_on(topic) if self._store else None

    def is_first_to(self, topic: Hashable) -> bool:
        """Whether this rank is the first to claim the topic."""
        return self.decide(topic, self.rank) == self.rank
