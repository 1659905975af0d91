"""Where a job's notices and progress go."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class Listener:
    """Receives a job's notices and progress, and ignores them. Subclasses show or keep them."""

    def __init__(self) -> None:
        self._said_once: set[str] = set()
        self._recorded: list[str] | None = None

    def notify(self, message: str) -> None:
        """Passes on a one-line notice for the user."""
        if self._recorded is not None:
            self._recorded.append(message)
        self.show(message)

    def notify_once(self, message: str) -> None:
        """Passes on a notice, unless the same one has been passed on before."""
        if message not in self._said_once:
            self._said_once.add(message)
            self.show(message)

    @contextmanager
    def recording(self, notices: list[str]) -> Iterator[list[str]]:
        """Collects the notices, so that a cached result can give them again."""
        self._recorded = notices
        try:
            yield notices
        finally:
            self._recorded = None

    def show(self, message: str) -> None: ...

    def at_dump(self, path: str, done: int, count: int) -> None:
        """Called when work on a dump starts, with `done` of `count` dumps finished."""

    def expect(self, nbytes: int) -> None:
        """Adds to the number of bytes that are to be read."""

    def advance(self, nbytes: int) -> None:
        """Adds to the number of bytes that have been read."""


class Notices(Listener):
    """Keeps the notices in `messages`."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def show(self, message: str) -> None:
        self.messages.append(message)
