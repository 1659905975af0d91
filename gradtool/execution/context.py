"""The settings that every job shares, built once from the command-line flags."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gradtool.dumps.dump import Dump, Tensor
from gradtool.dumps.opening import open_dump
from gradtool.dumps.selection import Selection
from gradtool.dumps.source import Source
from gradtool.engines.choice import EngineChoice, open_engine
from gradtool.execution.listener import Listener
from gradtool.execution.runner import Runner

DEFAULT_MINUTES = 60


class ClusterSettings(NamedTuple):
    kind: str  # slurm or local
    jobs: int
    partition: str | None = None
    account: str | None = None
    minutes: int | None = None
    work_folder: str | None = None
    megabytes: int | None = None
    sbatch: tuple[str, ...] = ()  # further options, such as qos=high


@dataclass(frozen=True)
class Context:
    listener: Listener = field(default_factory=Listener)
    engine: EngineChoice = field(default_factory=EngineChoice)
    selection: Selection = field(default_factory=Selection)
    salvage: bool = False
    loss_scale: float | None = None  # overrides the recorded one
    cluster: ClusterSettings | None = None

    @cached_property
    def runner(self) -> Runner:
        return Runner(open_engine(self.engine, self.listener.notify_once), self.listener)

    @cached_property
    def local_runner(self) -> Runner:
        """A runner for small jobs on this machine. With a cluster it uses the CPU, as the GPUs are remote."""
        return (
            Runner(open_engine(EngineChoice(), self.listener.notify_once), self.listener)
            if self.cluster
            else self.runner
        )

    def open(self, source: Source, *, seekable: bool = False) -> Dump:
        dump = open_dump(source, self.listener.notify, salvage=self.salvage, seekable=seekable)
        if (readers := max((file.readers for file in dump.files), default=1)) > 1 and not (
            self.engine.threads or self.cluster
        ):
            self.runner.use_threads(readers)
        return dump

    def open_named(self, source: Source, *, headers_only: bool = False) -> Dump:
        """Opens a dump, with optimizer state named after its parameters.

        This is for reports. Jobs that compare or write dumps use `open`, which keeps the saved names.
        """
        dump = self.open(source)
        if not (dump.state and dump.state.moments):
            return dump
        from gradtool.execution.moment_names import with_named_moments

        return with_named_moments(dump, headers_only=headers_only)

    def measurable(self, dump: Dump) -> list[Tensor]:
        return self.selection.measurable(dump, self.listener.notify)

    def loss_scale_of(self, dump: Dump) -> float:
        """The loss scale by which the dump's stored values must be divided."""
        if self.loss_scale is None and dump.loss_scale not in (None, 1):
            self.listener.notify_once(
                "values are divided by the recorded loss scale; --loss-scale 1 gives the stored values"
            )
        return self.loss_scale or dump.loss_scale or 1.0
