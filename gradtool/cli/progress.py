"""The progress bar. It is drawn on stderr if that is a terminal, and only once the work has taken a while."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_DELAY = 0.4  # seconds


class ProgressBar:
    def __init__(self) -> None:
        self.line_is_free = True  # whether the cursor is at the start of a line
        self._enabled = sys.stderr.isatty()
        self._quiet_since = time.monotonic()
        self._progress: Progress | None = None
        self._visible = False
        self._label = ""
        self._begun = self._count = 1  # dumps
        self._expected = self._done = 0  # bytes

    def at_dump(self, path: str, done: int, count: int) -> None:
        self._begun, self._count = done + 1, count
        self._label = (f"{done + 1}/{count} " if count > 1 else "") + (
            path if len(path) <= 30 else "..." + path[-27:]
        )

    def expect(self, nbytes: int) -> None:
        self._expected += nbytes

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if not (self._enabled and self.line_is_free and time.monotonic() - self._quiet_since > _DELAY):
            return
        self._progress = self._progress or _new_progress()
        # Assume that the remaining dumps are as large as those so far.
        total = self._expected * self._count // self._begun
        self._progress.update(
            self._progress.task_ids[0], description=self._label, total=total, completed=self._done
        )
        if not self._visible:
            self._visible = True
            self._progress.start()

    def hide(self) -> None:
        if self._progress and self._visible:
            self._visible = False
            self._progress.stop()
            self._quiet_since = time.monotonic()


def _new_progress() -> Progress:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("")
    return bar
