"""An all-gather of small values through the job's key-value store, in place of its process groups.

A collective that one rank omits hangs the training, or pairs with the wrong one. Here a rank posts without waiting,
and whoever collects goes on without the ranks that are not there.
"""

from __future__ import annotations

import pickle
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")

MOST_BYTES = 7 << 20  # a TCPStore drops a client that sends it 8 MB
_KEPT_KEYS = 128  # of each rank; older ones are deleted

# By name, each rank that did not come, with the key that it last missed. It is not waited for until it has caught up.
_absent: dict[str, dict[int, str]] = {}


def job_store() -> Any:
    """Fetched for each use: to keep it would keep its server alive after `destroy_process_group`."""
    return dist.PrefixStore("gradtool", dist.distributed_c10d._get_default_store())  # type: ignore[attr-defined]


class StoreAllGather:
    """The nth of a name on one rank meets the nth of that name on the others. It never raises for a failed store."""

    def __init__(self, name: str, rank: int) -> None:
        self._rank, self._absent = rank, _absent.setdefault(name, {})
        self._keys: deque[str] = deque()
        self.has_failed = False  # as when the store's host has ended
        # The count is in the store, which outlives the workers when torchrun restarts them.
        self._prefix = f"{name}/{self._use(lambda store: store.add(f'{name}/of/{rank}', 1), 0)}"

    def _use(self, call: Callable[[Any], Value], otherwise: Value) -> Value:
        try:
            return otherwise if self.has_failed else call(job_store())
        except (RuntimeError, ValueError, OSError):
            self.has_failed = True
            return otherwise

    def _key(self, topic: Hashable, rank: int | None) -> str:
        return f"{self._prefix}/{topic}/{rank}"

    def _has(self, *keys: str) -> bool:
        return not keys or self._use(lambda store: store.check(list(keys)), False)

    def _wait(self, keys: Collection[str], patience: float) -> None:
        """Polls, since the store's own wait logs an error when it times out, and locks out torch's other threads."""
        start = time.monotonic()
        while (waited := time.monotonic() - start) < patience and not (self._has(*keys) or self.has_failed):
            time.sleep(max(2.5e-5 * len(keys), min(waited / 16, 0.02)))

    def _expire(self, key: str) -> None:
        self._keys.append(key)
        if len(self._keys) > _KEPT_KEYS:
            self._use(lambda store: store.delete_key(self._keys.popleft()), None)

    def post(self, topic: Hashable, value: Any) -> None:
        key, data = self._key(topic, self._rank), pickle.dumps(value)
        if len(data) <= MOST_BYTES:
            self._use(lambda store: store.set(key, data), None)
            self._expire(key)

    def _awaited(self, topic: Hashable, ranks: Collection[int]) -> list[str]:
        others = [rank for rank in ranks if rank != self._rank]
        return [
            self._key(topic, rank)
            for rank in others
            if rank not in self._absent or self._has(self._absent[rank])
        ]

    def is_ready(self, topic: Hashable, ranks: Collection[int]) -> bool:
        """Whether `collect` would not wait."""
        return self._has(*self._awaited(topic, ranks)) or self.has_failed

    def collect(
        self, topic: Hashable, ranks: Collection[int], patience: float, *, are_due: bool = True
    ) -> dict[int, Any]:
        """What the others have posted within `patience` seconds. If they `are_due`, the rest count as absent."""
        self._wait(self._awaited(topic, ranks), patience)
        keys = {rank: self._key(topic, rank) for rank in ranks if rank != self._rank}
        came = (
            keys if self._has(*keys.values()) else {rank: key for rank, key in keys.items() if self._has(key)}
        )
        for rank, key in keys.items():
            if rank in came:
                self._absent.pop(rank, None)
            elif patience and are_due:
                self._absent[rank] = key
        posts: list[bytes] = self._use(lambda store: store.multi_get(list(came.values())), []) if came else []
        return dict(zip(came, map(pickle.loads, posts), strict=False))

    def decide(self, topic: Hashable, proposal: Value, patience: float = 0) -> Value:
        """Gives every rank the first proposal that was made. It makes its own after `patience` seconds."""
        key, data = self._key(topic, None), pickle.dumps(proposal)
        self._wait([key], patience)
        decision: Value = pickle.loads(self._use(lambda store: store.compare_set(key, "", data), data))
        self._expire(key)
        return decision

    def agree(self, topic: Hashable, ranks: int, patience: float | None) -> bool:
        """Whether so many ranks have all come in time. Each gets the same answer. With None, this one refuses."""
        key = self._key(("came", topic), None)
        is_last = patience is not None and self._use(lambda store: store.add(key, 1), 0) == ranks
        self._expire(key)
        return self.decide(topic, is_last, 0 if is_last else patience or 0) and not self.has_failed

    def decision_on(self, topic: Hashable) -> Any:
        return self.decide(topic, None) if self._has(self._key(topic, None)) else None
