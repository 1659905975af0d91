"""The `state_lost` audit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import fmean, pstdev
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradtool.recorder.audits.audit import Audit, Report, Update
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.samples import sample_of
from gradtool.recorder.events import Measurement
from gradtool.recorder.hooks import setup
from gradtool.recorder.hooks.frames import Site
from gradtool.recorder.trace.operands import is_plain
from gradtool.runs.earlier_steps import Line
from gradtool.runs.journal import BATCH, WEIGHTS_AFTER
from gradtool.training.modules import weights_of

_STEPS = 3  # the first of the resumed attempt, which are compared with the journal
_RECENT = 8  # steps before the resume, which give the baseline of the loss


def _has_moments(optimizer: Optimizer) -> bool:
    values = (value for state in optimizer.state.values() for value in getattr(state, "values", tuple)())
    moments = (value for value in values if isinstance(value, Tensor) and value.ndim)
    return any((sample := sample_of(moment)) is None or sample.any() for moment in moments)


def _column(lines: list[Line], key: str) -> list[Any]:
    """The values of one key in the journal's lines. Empty if any is missing, or is NaN or Inf (stored as strings)."""
    values = [line.get(key) for line in lines]
    return values if all(isinstance(value, str if key == BATCH else float) for value in values) else []


class StateLost(Audit):
    """A resume did not restore the weights, the optimizer's moments, the learning rate schedule or the position in
    the data, judged against the journal. It is only a finding if a fine-tune or a new stage of training could start
    that way.

    Weights are lost if they are not the journal's and the loss is more than halfway back to its start. Moments are
    lost if the optimizer's state is empty. The schedule is lost if it starts again; any other new learning rate is
    taken as intended. The data position is lost if the first three batches were seen before, and not whole epochs
    ago.
    """

    cause = "state_lost"
    keeps_state = True

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._is_done = bool(model.ranks.rank) or not model.count.is_fresh
        self._fingerprint: str | None = None  # of the weights that this attempt began with
        self._first_step = 0  # in this attempt's own numbering
        self._resume_step: int | None = None  # in the journal's numbering; None if this is no resume
        self._steps: dict[int, dict[str, Any]] = {}  # this attempt's first steps, as journal lines
        self._was_empty: dict[int, bool] = {}  # by optimizer id, before its first update
        self._site = Site()

    def on_measurement(self, measurement: Measurement) -> None:
        if not self._is_done and not self._was_empty:  # a dry run may precede the load
            weights, self._steps = self.model.stack.fingerprint()(), {}
            if (weights, self.model.first_step) != (self._fingerprint, self._first_step):
                self._fingerprint, self._first_step = weights, self.model.first_step
                self._resume_step = self._find_resume_step()
        if self._resume_step is not None and len(self._steps) < _STEPS and not measurement.turn:
            self._steps.setdefault(measurement.step, {"loss": measurement.loss, BATCH: measurement.batch})

    def _find_resume_step(self) -> int | None:
        """The journal's step that this attempt continues with, found by the weights or else by the step count.

        Equal weights prove nothing within one process: a fine-tune after a linear probe has them too.
        """
        model, earlier, first = self.model, self.model.journal.earlier, self._first_step
        if not earlier.is_of_this_process and (line := self._line_with_weights()):
            return int(line["step"] + 1)
        is_counted = model.count.is_given or not earlier.is_of_this_process or model.is_manual
        return first if is_counted and first > 1 and earlier.lines(first - 1, 1) else None

    def _line_with_weights(self) -> Line | None:
        """The journal's line for the step that produced the weights with which this attempt began."""
        return self.model.journal.earlier.line_with(WEIGHTS_AFTER, self._fingerprint or "")

    def before_update(self, update: Update) -> Report | None:
        if self._is_done:
            return None
        if id(update.optimizer) not in self._was_empty:
            self._was_empty[id(update.optimizer)] = not _has_moments(update.optimizer)
            self._site = setup.optimizers.site_of(update.optimizer)
        if self._resume_step is None or not self._steps:
            return None
        self._steps[max(self._steps)].setdefault("lr", update.learning_rates[0])
        if len(self._steps) < _STEPS:
            return None
        resumed, self._resume_step, self._is_done = self._resume_step, None, True
        return min(self._compare(resumed), key=lambda report: not report.is_certain, default=None)

    def after_update(self, optimizer: Optimizer, has_run: bool) -> Report | None:
        if self._is_done or not (has_run and self._was_empty.get(id(optimizer))):
            return None
        self._was_empty[id(optimizer)] = False
        if not _has_moments(optimizer):  # this optimizer keeps no moments
            return None
        advice = (
            "Save optimizer.state_dict() with the weights, and load it into this optimizer. dcp.load fills only the "
            "keys that it is given: use get_state_dict and set_state_dict."
        )
        if self._resume_step is not None:
            detail = f"The run resumes after step {self._resume_step - 1}, but with an empty optimizer state."
            is_certain = not self._is_new_stage()
            return self._report("the optimizer's moments", detail, advice, is_certain=is_certain)
        optimized = weights_of([optimizer]).keys()
        loads = [module for module in setup.loads if optimized <= set(map(id, module.parameters()))]
        if not loads:
            return None
        summary = "the weights were loaded, but no optimizer state"
        detail = "That is right for a fine-tune, but wrong for a resume."
        return Report(summary, detail, advice, setup.loads.site_of(loads[0]), is_certain=False)

    def _is_new_stage(self) -> bool:
        """Whether the learning rate differs from the journal's first and last, as when a fine-tune starts."""
        earlier, rate = self.model.journal.earlier, self._steps[min(self._steps)].get("lr")
        lines = [*earlier.lines(earlier.first_step or 0, 1), *earlier.lines((self._resume_step or 0) - 1, 1)]
        if rate is None or not (old_rates := _column(lines, "lr")):
            return False
        return not any(math.isclose(rate, old, rel_tol=0.25) for old in old_rates)

    def after_window(self) -> None:
        self._is_done = True

    def _report(self, what: str, detail: str, advice: str, *, is_certain: bool = True) -> Report:
        summary = f"the resume did not restore {what}"
        return Report(summary, detail, advice, self._site, is_certain=is_certain, step=self._first_step)

    def _compare(self, resumed: int) -> Iterator[Report]:
        """Compares this attempt's first steps (`now`) with three parts of the journal.

        `start` are its first steps, `recent` those just before the resume point, and `later` any just after it.
        """
        earlier, now = self.model.journal.earlier, list(self._steps.values())
        first = earlier.first_step or 0
        start, later = earlier.lines(first, _STEPS), earlier.lines(resumed, _STEPS)
        recent = earlier.lines(since := max(first, resumed - _RECENT), resumed - since)
        if resumed - first > _STEPS and len(start) == _STEPS and len(recent) == resumed - since:
            yield from self._check_weights(start, recent, now)
            yield from self._check_schedule(*(_column(lines, "lr") for lines in (start, recent, later, now)))
            yield from self._check_data(resumed, *(_column(lines, BATCH) for lines in (recent, later, now)))

    def _check_weights(self, start: list[Line], recent: list[Line], now: list[Line]) -> Iterator[Report]:
        """Reports weights that differ from the journal's. They may be rounded, so it is certain only if loss rose."""
        if not recent[-1].get(WEIGHTS_AFTER) or self._line_with_weights():
            return
        first, before, after = (_column(lines, "loss") for lines in (start, recent, now))
        detail, is_certain = f"The weights differ from those after step {recent[-1]['step']}.", False
        if first and before and after:
            baseline, noise = fmean(before[-_STEPS:]), pstdev(before[-_STEPS - 1 :])
            is_certain = fmean(after) - baseline > max((fmean(first) - baseline) / 2, 2 * noise)
            detail += f" The loss was {baseline:.3g} then, and is {fmean(after):.3g} now."
        advice = "Load with strict=True, and look for a prefix such as module. or _orig_mod. in the names."
        yield self._report("the weights", detail, advice, is_certain=is_certain)

    def _check_schedule(
        self, start: list[float], recent: list[float], later: list[float], now: list[float]
    ) -> Iterator[Report]:
        """Reports a schedule that has started again. The first learning rate is skipped: it may be the loaded one."""
        max_fresh_count = _STEPS * self.model.stack.rank_group.world
        is_loaded = any(scheduler.last_epoch > max_fresh_count for scheduler in setup.schedulers)
        if is_loaded or not (start and recent and now):
            return
        expected = later[1] if len(later) > 1 else recent[-1]
        is_restarted = all(map(math.isclose, now[1:], start[1:]))
        # A multiplicative schedule continues from the loaded learning rate, but with its first factors.
        is_rephased = len(later) > 1 and now[0] == later[0] and start[1] != start[2]
        is_rephased = is_rephased and math.isclose(now[2] * start[1], now[1] * start[2])
        if (is_restarted or is_rephased) and not math.isclose(now[1], expected, rel_tol=1e-6):
            detail = f"The schedule has started again: the learning rate is {now[1]:.3g}, not {expected:.3g}."
            advice = "Save and load scheduler.state_dict() too."
            yield self._report("the learning rate schedule", detail, advice)

    def _check_data(
        self, resumed: int, recent: list[str], later: list[str], now: list[str]
    ) -> Iterator[Report]:
        """Reports batches that the run has had before, unless a fixed order of the data makes them the next ones."""
        earlier, epoch = self.model.journal.earlier, self.model.loaders.epoch
        line = earlier.line_with(BATCH, now[0]) if len(set(now)) == _STEPS and later[:1] != now[:1] else None
        if not (line and recent) or _column(earlier.lines(step := line["step"], _STEPS), BATCH) != now:
            return
        is_epoch_over = self._are_whole_epochs(resumed - step)
        is_in_order = _column(earlier.lines(step - 1, 1), BATCH) == recent[-1:]
        is_in_order |= is_epoch_over and not (later or (epoch and epoch.is_shuffled))
        if step < resumed and not is_in_order:
            detail = f"The run resumes at step {resumed}, but repeats the batches from step {step} on."
            advice = "Save the position in the data and the sampler's RNG state, and skip the batches seen."
            yield self._report("the position in the data", detail, advice, is_certain=not is_epoch_over)

    def _are_whole_epochs(self, steps: int) -> bool:
        """Whether so many steps make whole epochs, of the DataLoader or of the tensor that batches are cut from."""
        if epoch := self.model.loaders.epoch:
            lengths = [(epoch.length or 0) / max(1, epoch.position // _STEPS)]
        else:
            batch = (tensor for tensor in self.model.inputs() if is_plain(tensor) and tensor.numel())
            lengths = [tensor.untyped_storage().nbytes() / tensor.nbytes for tensor in batch]
        rounded = {rounding(length) for length in lengths for rounding in (math.floor, math.ceil)}
        return any(steps % length == 0 for length in rounded if length > 2)
