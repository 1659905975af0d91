"""Exchanges an audit's values with another rank through the job's key-value store. Only the last exchange waits."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.ranks import PostedValues, Timeouts

Value = TypeVar("Value")
_MAX_PENDING = 8  # updates; the peer may never post one, if it did not audit that step


class Peer(Generic[Value]):
    """The rank to compare with: rank 1 for rank 0, and rank 0 for all others."""

    def __init__(self, model: AuditedModel, topic: str) -> None:
        self._model, self._topic = model, topic
        self.rank = int(model.ranks.rank == 0)
        self._pending: deque[tuple[Value, PostedValues[Value]]] = deque()

    def post(self, value: Value) -> None:
        ranks = self._model.ranks
        posted = ranks.post((self._topic, self._model.updates), value, (ranks.rank, self.rank))
        self._pending.append((value, posted))

    def pairs(self, *, is_last: bool = False) -> Iterator[tuple[Value, Value]]:
        """Yields (this rank's value, the peer's value) for each pending update that the peer has posted too."""
        while self._pending:
            local, posted = self._pending[0]
            timeout = Timeouts.brief / _MAX_PENDING * is_last
            remote = posted.collect(timeout, are_due=False).get(self.rank)
            if remote is None and not is_last and len(self._pending) <= _MAX_PENDING:
                return
            self._pending.popleft()
            if remote is not None:
                yield local, remote
