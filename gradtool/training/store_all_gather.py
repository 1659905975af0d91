"""All-gathers small values through the job's key-value store, and not through its process groups.

If one rank skips a collective, training hangs or the wrong collectives pair up. Here a rank posts without waiting,
and a rank that collects carries on after a timeout without the missing ranks.
"""

from __future__ import annotations

import pickle
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")

_MAX_BYTES = 7 << 20  # a TCPStore drops a client that sends it 8 MB
_KEPT_KEYS = 128  # per rank; older keys are deleted

# For each name, the ranks that timed out, with the key that each last missed. They are skipped until they post it.
_absent: dict[str, dict[int, str]] = {}


def job_store() -> Any:
    """The default process group's store. Not cached, since that would keep its server alive after the group ends."""
    return dist.PrefixStore("gradtool", dist.distributed_c10d._get_default_store())  # type: ignore[attr-defined]


class StoreAllGather:
    """Exchanges picklable values between ranks, under topics that the caller chooses.

    The nth instance with a given name on one rank talks to the nth with that name on the others. If the store fails,
    no method raises; each behaves as if the other ranks were absent.
    """

    def __init__(self, name: str, rank: int) -> None:
        self._rank, self._absent = rank, _absent.setdefault(name, {})
        self._keys: deque[str] = deque()
        self.has_failed = False  # set when the store is unreachable, as after its host has exited
        # Instances are counted in the store, because it outlives the workers when torchrun restarts them.
        self._prefix = f"{name}/{self._try(lambda store: store.add(f'{name}/of/{rank}', 1), 0)}"

    def _try(self, call: Callable[[Any], Value], default: Value) -> Value:
        """Calls `call` with the store. Returns `default` if the store fails, or has failed before."""
        try:
            return default if self.has_failed else call(job_store())
        except (RuntimeError, ValueError, OSError):
            self.has_failed = True
            return default

    def _key(self, topic: Hashable, rank: int | None) -> str:
        return f"{self._prefix}/{topic}/{rank}"

    def _has(self, *keys: str) -> bool:
        return not keys or self._try(lambda store: store.check(list(keys)), False)

    def _wait(self, keys: Collection[str], timeout: float) -> None:
        """Polls for the keys. The store's own `wait` logs an error on a timeout, and blocks torch's other threads."""
        start = time.monotonic()
        while (waited := time.monotonic() - start) < timeout and not (self._has(*keys) or self.has_failed):
            time.sleep(max(2.5e-5 * len(keys), min(waited / 16, 0.02)))

    def _expire(self, key: str) -> None:
        """Remembers a key for later deletion, and deletes the oldest one."""
        self._keys.append(key)
        if len(self._keys) > _KEPT_KEYS:
            self._try(lambda store: store.delete_key(self._keys.popleft()), None)

    def post(self, topic: Hashable, value: Any) -> None:
        """Publishes this rank's value without waiting. A value that is too large for the store is dropped."""
        key, data = self._key(topic, self._rank), pickle.dumps(value)
        if len(data) <= _MAX_BYTES:
            self._try(lambda store: store.set(key, data), None)
            self._expire(key)

    def _awaited_keys(self, topic: Hashable, ranks: Collection[int]) -> list[str]:
        """The keys of the other ranks, except for absent ranks that have not caught up."""
        others = [rank for rank in ranks if rank != self._rank]
        return [
            self._key(topic, rank)
            for rank in others
            if rank not in self._absent or self._has(self._absent[rank])
        ]

    def is_ready(self, topic: Hashable, ranks: Collection[int]) -> bool:
        """Whether `collect` would return without waiting."""
        return self._has(*self._awaited_keys(topic, ranks)) or self.has_failed

    def collect(
        self, topic: Hashable, ranks: Collection[int], timeout: float, *, are_due: bool = True
    ) -> dict[int, Any]:
        """The values that the other ranks post within `timeout` seconds, by rank.

        With `are_due`, a rank that times out is marked absent, and is not waited for again until it catches up.
        """
        self._wait(self._awaited_keys(topic, ranks), timeout)
        keys = {rank: self._key(topic, rank) for rank in ranks if rank != self._rank}
        posted = (
            keys if self._has(*keys.values()) else {rank: key for rank, key in keys.items() if self._has(key)}
        )
        for rank, key in keys.items():
            if rank in posted:
                self._absent.pop(rank, None)
            elif timeout and are_due:
                self._absent[rank] = key
        posts: list[bytes] = (
            self._try(lambda store: store.multi_get(list(posted.values())), []) if posted else []
        )
        return dict(zip(posted, map(pickle.loads, posts), strict=False))

    def decide(self, topic: Hashable, proposal: Value, timeout: float = 0) -> Value:
        """Returns the first proposal of any rank. Waits up to `timeout` seconds for one before making its own."""
        key, data = self._key(topic, None), pickle.dumps(proposal)
        self._wait([key], timeout)
        decision: Value = pickle.loads(self._try(lambda store: store.compare_set(key, "", data), data))
        self._expire(key)
        return decision

    def agree(self, topic: Hashable, ranks: int, timeout: float | None) -> bool:
        """A barrier for `ranks` ranks: whether all arrive in time, the same on each. `timeout=None` makes it fail."""
        key = self._key(("came", topic), None)
        is_last = timeout is not None and self._try(lambda store: store.add(key, 1), 0) == ranks
        self._expire(key)
        return self.decide(topic, is_last, 0 if is_last else timeout or 0) and not self.has_failed

    def decision_on(self, topic: Hashable) -> Any:
        """The proposal that won on this topic, or None if no rank has proposed yet. It does not wait."""
        return self.decide(topic, None) if self._has(self._key(topic, None)) else None
