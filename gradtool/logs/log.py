"""The contents of a training log, in the same form for every format and writer."""

from __future__ import annotations

from dataclasses import dataclass

from gradtool.logs.endings import Ending
from gradtool.signals import Signal


@dataclass(frozen=True)
class Log:
    """A log's signals. `runs.run.Logging` describes the fields that have no comment here."""

    paths: tuple[str, ...]  # the files that were read
    attempts: tuple[dict[str, Signal], ...]  # in the order written, keyed by `columns.SIGNALS`
    hides_nan_loss: bool = False
    unit: str = "step"
    blank_from: int | None = None
    ending: Ending | None = None
    counts_batches: bool = False
    has_rival_losses: bool = False
    columns: tuple[str, ...] = ()
    resumed_at: tuple[int, ...] = ()  # the first step after each restart, even if no step went back
    epochs: tuple[float, float] | None = None  # the epochs of the first and last rows
    has_unfinished_line: bool = False  # the last line has no newline, so its last number may be cut
    notices: tuple[str, ...] = ()  # each begins with a path
