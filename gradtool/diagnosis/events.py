"""The events that rules report. They hold data only; report/wording turns them into sentences."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from enum import Enum
from typing import Any, ClassVar

from gradtool.runs.faults import Fault
from gradtool.runs.incidents import Incident


class SkipReason(Enum):
    """Why a rule could not run."""

    LOSS = "loss"
    NORM = "norm"
    RATE = "rate"
    TENSORS = "tensors"
    DUMPS = "dumps"
    RANKS = "ranks"
    STEPS = "steps"
    PROGRESS = "progress"  # this kind of loss does not measure progress


class CannotRun(Exception):
    """Raised by a rule when the run lacks the data that the rule needs."""

    def __init__(self, reason: SkipReason) -> None:
        self.reason = reason


@dataclass(frozen=True, kw_only=True)
class Event:
    """A verdict or finding. These fields locate it; the fields of a subclass are its `figures` in JSON."""

    kind: ClassVar[str]
    step: int | None = None
    tensor: str | None = None
    rank: int | None = None
    rows: tuple[int, ...] | None = None
    incident: Incident | None = None  # the recorder's report of the NaN or Inf

    @property
    def figures(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)[len(fields(Event)) :]}


@dataclass(frozen=True, kw_only=True)
class Cause(Event):
    """A failure of the run, such as a divergence or a NaN, and so a candidate for the verdict."""

    step: int
    step_before: int | None = None  # the previous logged step
    recovered_at: int | None = None  # the next finite step, if the run went on


@dataclass(frozen=True, kw_only=True)
class Blamed(Event):
    """The fields that say what caused a spike or a divergence. blame.py fills them in."""

    blame: str | None = None  # data, optimizer or attention
    usual: tuple[str, ...] = ()  # which of optimizer and attention were measured and normal
    batch: str | None = None  # the path of the saved batch
    batch_size: int | None = None  # samples with a measured share, over all ranks that saw the rise
    samples: tuple[int, ...] = ()  # indices in the batch of `rank`, the largest share first
    stands_out: bool = False  # whether `samples` are outliers; if not, it holds only the largest
    share: float | None = None  # of `samples` in the sum of all samples' squared gradient norms
    positions: tuple[int, int] | None = None  # the token range with most of the first sample's share
    positions_share: float | None = None
    jump_from: float | None = None  # jump_*: a jump of the learning rate
    jump_to: float | None = None
    jump_step: int | None = None
    moment_ratio: float | None = None  # the RMS of gradient / sqrt(second moment), in the first of `tensors`
    moment_step: int | None = None
    tensors: tuple[str, ...] = ()
    layer: str | None = None  # the layer with the largest attention logit
    first_logit: float | None = None
    logit: float | None = None


@dataclass(frozen=True, kw_only=True)
class Diverged(Cause, Blamed):
    kind = "diverged"
    witness: str  # the signal that showed the divergence: loss, reward, grad_norm or lr
    never_learned: bool = False  # the loss blew up early, and never fell below its first value
    first_loss: float | None = None
    loss_before: float | None = None
    peak_loss: float | None = None
    final_loss: float | None = None
    norm_before: float | None = None
    peak_norm: float | None = None
    peak_step: int | None = None
    final_norm: float | None = None
    zeros_before: float | None = None  # the share of zero gradients, given only if units died
    final_zeros: float | None = None
    lr: float | None = None  # at the onset
    lr_course: str | None = None  # jumped, warming, cold (at its peak from the start) or steady
    lr_before: float | None = None  # given only if it jumped
    lr_jump_step: int | None = None
    layers: tuple[str, ...] = ()  # whose gradients rose first
    layers_interval: tuple[int, int] | None = None  # two checkpoints' steps, if `layers` come from them
    layers_witness: str | None = None  # what was compared in the checkpoints: gradients or weights
    nonfinite_step: int | None = None
    # Reinforcement learning only:
    reward_before: float | None = None
    final_reward: float | None = None
    kl_before: float | None = None
    final_kl: float | None = None
    entropy_before: float | None = None
    final_entropy: float | None = None


@dataclass(frozen=True, kw_only=True)
class NanBackward(Cause):
    kind = "nan_backward"
    nan: int
    inf: int
    spoiled_tensors: int
    tensors: int
    wiped: bool  # all other entries are 0
    may_be_overflow: bool  # it is the last step, and the run may have a loss scaler


@dataclass(frozen=True, kw_only=True)
class NanForward(Cause):
    kind = "nan_forward"
    loss: float | None = None
    finite_gradients: bool = False


@dataclass(frozen=True, kw_only=True)
class NanEverywhere(Cause):
    kind = "nan_everywhere"
    loss: float | None = None


@dataclass(frozen=True, kw_only=True)
class NanUpdate(Cause):
    kind = "nan_update"
    checkpoint: str
    spoiled_tensors: int
    first_tensor: str  # by name


@dataclass(frozen=True, kw_only=True)
class RecordedNanUpdate(Cause):
    """The recorder saw an optimizer step make the weights nonfinite."""

    kind = "nan_update"


@dataclass(frozen=True, kw_only=True)
class EndedAtNanLoss(Cause):
    """The script or the recorder ended the run at a nonfinite loss, before the update."""

    kind = "nan_forward"


@dataclass(frozen=True, kw_only=True)
class EndedAtNanGradients(EndedAtNanLoss):
    """The script or the recorder ended the run at nonfinite gradients, before the update."""

    kind = "nan_backward"


@dataclass(frozen=True, kw_only=True)
class NonfiniteState(NanUpdate):
    """A checkpoint's weights are nonfinite, and no finite gradients of its step are on record."""

    kind = "nonfinite"


@dataclass(frozen=True, kw_only=True)
class Nonfinite(Cause):
    kind = "nonfinite"
    loss_step: int | None  # the first step of the lasting NaN or Inf
    norm_step: int | None
    loss_is_zero: bool  # as the Trainer logs a NaN
    last_step: int


@dataclass(frozen=True, kw_only=True)
class ReportedNan(Cause):
    """The job printed an error about a NaN, and stopped before it logged that step."""

    kind = "nonfinite"
    message: str
    place: str


@dataclass(frozen=True, kw_only=True)
class Stalled(Cause):
    kind = "stalled"
    reason: str  # rewards, lr, grad_norm, scaler or matrices
    last_step: int
    final_scale: float | None = None


@dataclass(frozen=True, kw_only=True)
class NeverLearned(Cause):
    kind = "stalled"
    reason: str = "loss"
    last_step: int
    first_loss: float
    final_loss: float
    classes: int | None  # given if the loss is at chance level for this many classes


@dataclass(frozen=True, kw_only=True)
class Healthy(Event):
    kind = "healthy"
    witness: str  # loss or reward: what `first_loss` and `final_loss` measure
    first_loss: float
    final_loss: float  # the median of the last `final_rows`
    final_rows: int
    skipped_steps: int  # steps with a nonfinite gradient norm


@dataclass(frozen=True, kw_only=True)
class Doubt(Event):
    """The record shows neither a failure nor learning.

    The exit code is 0, or 1 with `--strict`. `figures.doubt` says why.
    """

    kind = "inconclusive"
    doubt: str  # the reason: a name in ranking.RANKING
    before: float | None = None
    after: float | None = None


@dataclass(frozen=True, kw_only=True)
class Crash(Doubt):
    message: str
    place: str


@dataclass(frozen=True, kw_only=True)
class Repeated(Event):
    """One finding for several occurrences. `step` and `tensor` are those of the main occurrence."""

    count: int = 1
    steps: tuple[int, ...] = ()  # of the first MOST_LISTED occurrences


@dataclass(frozen=True, kw_only=True)
class Spike(Repeated, Blamed):
    """The largest of the spikes that share a cause. `steps` lists them all."""

    kind = "spike"
    signal: str  # grad_norm, loss or update_norm
    baseline: float
    peak: float
    peak_step: int
    last_step: int
    outcome: str  # passed, stayed or open
    clip: float | None = None  # the max_norm of gradient clipping; 0 for another kind of clipping
    grad_norm: float | None = None  # the largest during the spike
    update_factor: float | None = None  # the largest update's norm during the spike, over its baseline
    loss_outcome: str | None = None  # unharmed, recovered, stayed or open
    loss_recovered_at: int | None = None
    period: int | None = None  # in steps
    shared: tuple[str, ...] = ()  # what all the spikes have in common: epoch (position in it), rank, sample


@dataclass(frozen=True, kw_only=True)
class AttentionGrowth(Event):
    kind = "attention_growth"
    first_logit: float
    logit: float
    final_logit: float
    others: tuple[str, ...]  # layers whose logits grew too


@dataclass(frozen=True, kw_only=True)
class LogitDrift(Event):
    kind = "logit_drift"
    first_logsumexp: float
    logsumexp: float
    final_logsumexp: float


@dataclass(frozen=True, kw_only=True)
class LargeUpdate(Event):
    kind = "large_update"
    ratio: float  # the median of update norm / weight norm, from step `since` on
    since: int
    lr: float | None


@dataclass(frozen=True, kw_only=True)
class LossRise(Event):
    kind = "loss_rise"
    witness: str  # loss or reward
    before: float  # `before`, `peak` and `final` are rolling medians
    peak: float
    final: float


@dataclass(frozen=True, kw_only=True)
class RowSpike(Repeated):
    kind = "row_spike"
    share: float  # of the tensor's squared norm
    factor: float  # over the whole tensor's usual norm
    is_table: bool


@dataclass(frozen=True, kw_only=True)
class ScalerOverflow(Repeated):
    kind = "scaler_overflow"
    last_step: int
    recovered: bool


@dataclass(frozen=True, kw_only=True)
class NanLoss(Repeated):
    kind = "nan_loss"
    loss: float
    zero_gradients: bool


@dataclass(frozen=True, kw_only=True)
class Dead(Event):
    kind = "dead"
    state: str  # zero, stale or missing
    last_step: int
    others: tuple[str, ...]
    is_mean: bool = False  # over the interval between two checkpoints


@dataclass(frozen=True, kw_only=True)
class Vanishing(Event):
    kind = "vanishing"
    magnitude: float
    strongest: float
    last_step: int
    others: tuple[str, ...]
    is_mean: bool = False  # over the interval between two checkpoints


@dataclass(frozen=True, kw_only=True)
class BadRank(Repeated):
    kind = "bad_rank"
    factor: float | None  # over the median rank's norm; None if it was nonfinite
    other_ranks: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class BadState(Event):
    kind = "bad_state"
    checkpoint: str
    part: str  # weights, buffers or optimizer, which hold NaN or Inf; or underflowed
    spoiled_tensors: int


@dataclass(frozen=True, kw_only=True)
class RecordedBadState(Event):
    """The recorder saw a buffer or the optimizer's state turn nonfinite."""

    kind = "bad_state"


@dataclass(frozen=True, kw_only=True)
class Abandoned(Repeated):
    kind = "abandoned"
    attempt: int  # counted from 1
    verdict: str
    last_step: int
    resumed_at: int


@dataclass(frozen=True, kw_only=True)
class Audited(Event):
    """A fault that one of the recorder's audits found. Its kind is the fault's cause."""

    fault: Fault

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.fault.cause

    @property
    def figures(self) -> dict[str, Any]:
        fault = self.fault
        place = asdict(fault.place) if fault.place else dict.fromkeys(("file", "line", "code"))
        return {"cause": fault.cause, "tensors": fault.tensors, **place}


@dataclass(frozen=True, kw_only=True)
class Miswired(Audited):
    kind = "miswired"


@dataclass(frozen=True, kw_only=True)
class JumpAtRestart(Event):
    kind = "state_lost"
    cause: str = "state_lost"
    loss_before: float | None = None  # before and after are given only if that signal jumped
    loss_after: float | None = None
    lr_before: float | None = None
    lr_after: float | None = None


MOST_LISTED = 10


def repeats(steps: Any) -> dict[str, Any]:
    """Returns the `count` and `steps` fields of a Repeated, given all its steps in order."""
    return {"count": len(steps), "steps": tuple(map(int, steps[:MOST_LISTED]))}
