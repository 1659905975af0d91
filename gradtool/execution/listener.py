"""Where a job's notices and progress go."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class Listener:
    """This one shows nothing."""

    def __init__(self) -> None:
        self._said_once: set[str] = set()
        self._recorded: list[str] | None = None

    def notify(self, message: str) -> None:
        """One line for the user."""
        if self._recorded is not None:
            self._recorded.append(message)
        self.show(message)

    def notify_once(self, message: str) -> None:
        """For what would otherwise be said of every dump."""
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
        """Work starts on this dump, after `done` of `count`."""

    def expect(self, nbytes: int) -> None:
        """This much more is about to be read."""

    def advance(self, nbytes: int) -> None:
        """This much has been."""


class Notices(Listener):
    """Keeps the notices, for the caller to give."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def show(self, message: str) -> None:
        self.messages.append(message)
