"""The events that the StepMachine sends to its listeners, in the order of a step."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from gradtool.recorder.fingerprints.step import StepSums
from gradtool.recorder.hooks.events import Event
from gradtool.recorder.ranks import AllRanksResult, PostedValues, Shard, StepReport
from gradtool.recorder.stability.step import RankSpike
from gradtool.runs.settings import Setting
from gradtool.runs.stability import StepStability
from gradtool.training.gradient_stats import GradientStats


@dataclass(eq=False)
class WillMeasure(Event):
    """Asks the listeners whether the gradients on a GPU can be measured late, without waiting for the device.

    Unless a listener sets `is_needed_now`, the step's Measured, Committed and StepEnded come only when the next
    forward pass starts or the script ends. Until then the measurement holds the previous step's statistics.
    """

    step: int
    is_needed_now: bool = False
    spike_above: float = math.inf  # the gradients are copied if their norm exceeds this
    weights: dict[int, Tensor] = field(default_factory=dict)  # those that a replay needs, by id


@dataclass(eq=False)
class Measurement:
    """The statistics of this rank's gradients before any clipping. It holds no gradient tensor."""

    step: int
    turn: int  # how many optimizers have already stepped in this step
    figures: GradientStats
    shards: PostedValues[Shard] | None  # the statistics of every rank of a sharded model
    unreduced: GradientStats | None  # before DDP's all-reduce, with `per_rank`
    losses: list[Tensor]  # as passed to backward, with any loss scale
    loss: float | None
    loss_scale: float | None  # the scale that is not yet divided out of `figures`
    scaler_scale: float | None  # the scaler's current scale; None if there is no scaler
    was_edited: bool  # the script had read the gradients before it called `record`
    # The DumpWriter sets these four, after it has received the other shards' statistics.
    is_spike: bool = False
    norm: float | None = None  # of the whole model, unscaled
    is_bad_on_other_rank: bool = False
    whole: GradientStats | None = None  # all shards combined, on the rank group's first rank
    batch: str | None = None  # the batch's checksum, set by the Auditor
    sums: StepSums | None = None  # this rank's part of the fingerprints for `compare`
    stability: StepStability = StepStability()  # noqa: RUF009 (a tuple)
    spike: RankSpike | None = None
    settings: Mapping[str, Setting] | None = None  # the run's settings, at its first step
    is_late: bool = False  # it is read back from the GPU after the update
    is_pending: bool = False  # it is late, and has not been read back yet
    # For a late, bad step: each weight and its copy from before the update, by id.
    earlier_weights: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def is_bad(self) -> bool:
        return (
            not math.isfinite(self.loss or 0) or self.figures.total.nonfinite > 0 or self.is_bad_on_other_rank
        )


@dataclass(frozen=True)
class Measured(Event):
    """The gradients have been measured. It is sent again if another backward pass adds to them."""

    measurement: Measurement
    gradients: Mapping[str, Tensor]
    is_on_every_rank: bool  # false for a bare read of `.grad`, which other ranks may not do


class AllRanksWillRead(Event):
    """Every rank is about to use the measured gradients: in a clip, an `unscale_` or an update."""


@dataclass(frozen=True)
class Committed(Event):
    """The measurement is final, and counts as the step's. The optimizer has not changed the weights yet."""

    measurement: Measurement
    lr: float | None
    post: Callable[[], PostedValues[StepReport]]  # posts this rank's report, on the first call only
    updated: frozenset[str]  # the weights that earlier optimizers have updated in this step
    is_open: bool  # an update may still add to the step's journal line
    is_last: bool  # the script is ending

    @property
    def reports(self) -> PostedValues[StepReport]:
        return self.post()

    def result(self, timeout: float) -> AllRanksResult:
        """Waits up to `timeout` seconds for the ranks' reports of this step, and returns those that arrived."""
        return AllRanksResult(self.reports.collect(timeout))


@dataclass(frozen=True)
class WeightsWillChange(Event):
    """An optimizer is about to run."""

    optimizer: Optimizer  # under DeepSpeed or Megatron, the inner one that holds the master weights
    commit: Committed | None  # None for a step that was not recorded


@dataclass(frozen=True)
class Updated(Event):
    """An update has ended, or a loss scaler has skipped it."""

    optimizer: Optimizer
    commit: Committed | None


class GradientsDiscarded(Event):
    """The gradients were cleared without an update."""


@dataclass(frozen=True)
class StepEnded(Event):
    """Every optimizer has had its turn, or the loop has called `record`."""

    # Returns the weights' fingerprint, or None if the step did not change them. Absent if the loop calls `record`.
    weights: Callable[[], str | None] | None = None
    is_queued: bool = False  # calling `weights` now would wait for the GPU


@dataclass(frozen=True)
class Observed(Event):
    """Wraps a hook's event with the current step's number. It is sent after the StepMachine has handled the event."""

    event: Event
    step: int
