"""A recorder's options, shared by `gradtool run`, `Recorder` and the callbacks. Recorder documents them."""

from __future__ import annotations

import os
from dataclasses import dataclass

from gradtool.errors import UsageError
from gradtool.recorder.curves import OnNorms
from gradtool.storage.urls import without_secrets
from gradtool.storage.writer import refuse_url


@dataclass
class Settings:
    folder: str | os.PathLike[str]
    every: int | None = None
    cooldown: int = 20
    spike_factor: float = 3.0
    budget_bytes: float = 50e9
    per_rank: bool = False
    on_nonfinite: str = "warn"
    save_batch: bool = True
    on_norms: OnNorms | None = None
    replay: str | bool = "auto"
    on_fault: str = "warn"
    steps: int | None = None  # `gradtool run --steps`
    command: str | None = None  # an id that is unique to each `gradtool run`

    def __post_init__(self) -> None:
        if (
            (self.every or 0) < 0
            or self.cooldown < 0
            or not (self.spike_factor > 1 and self.budget_bytes >= 0)
        ):
            raise UsageError(
                "every, cooldown and budget_bytes cannot be negative, and spike_factor must be above 1"
            )
        if self.on_nonfinite not in ("warn", "skip", "stop"):
            raise UsageError(f"on_nonfinite must be 'warn', 'skip' or 'stop', not {self.on_nonfinite!r}")
        if self.on_fault not in ("warn", "stop"):
            raise UsageError(f"on_fault must be 'warn' or 'stop', not {self.on_fault!r}")
        self.replay = "never" if self.replay is False else self.replay
        if self.replay not in ("auto", "always", "never"):
            raise UsageError(f"replay must be 'auto', 'always', 'never' or False, not {self.replay!r}")
        if not (self.on_norms is None or callable(self.on_norms)):
            raise UsageError("on_norms must be a callable that takes a dict of norms and the step")
        refuse_url(without_secrets(os.fspath(self.folder)))
        self.folder = os.path.abspath(self.folder)

    @property
    def intervenes(self) -> bool:
        """Whether the user has asked for a nonfinite step to be skipped, or to stop the run."""
        return self.on_nonfinite != "warn"

    @property
    def replays_at_once(self) -> bool:
        return self.replay == "always" or (self.replay == "auto" and self.intervenes)
