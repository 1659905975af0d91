"""What a training log holds, whoever wrote it."""

from __future__ import annotations

from dataclasses import dataclass

from gradtool.logs.endings import Ending
from gradtool.signals import Signal


@dataclass(frozen=True)
class Log:
    """`Logging` in runs/run.py describes the fields that it shares with this."""

    paths: tuple[str, ...]  # the files that were read
    attempts: tuple[dict[str, Signal], ...]  # in the order written, by the names in `columns.SIGNALS`
    hides_nan_loss: bool = False
    unit: str = "step"
    blank_from: int | None = None
    ending: Ending | None = None
    counts_batches: bool = False
    has_rival_losses: bool = False
    columns: tuple[str, ...] = ()
    resumed_at: tuple[int, ...] = ()  # first steps after a restart that shows, even if no step went back
    epochs: tuple[float, float] | None = None  # of the first and last rows
    is_open_ended: bool = False  # its last line has no end, so its last number may lack digits
    notices: tuple[str, ...] = ()  # each begins with a path
