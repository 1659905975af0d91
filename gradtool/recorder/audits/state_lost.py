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

_STEPS, _RECENT = 3, 8  # that are compared, of the new attempt; and that give the level of the loss before it


def _has_moments(optimizer: Optimizer) -> bool:
    values = (value for state in optimizer.state.values() for value in getattr(state, "values", tuple)())
    moments = (value for value in values if isinstance(value, Tensor) and value.ndim)
    return any((sample := sample_of(moment)) is None or sample.any() for moment in moments)


def _column(lines: list[Line], key: str) -> list[Any]:
    """Empty unless each has a value. NaN and Inf are strings."""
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
    is_kept = True

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._is_over = bool(model.ranks.rank) or not model.count.is_fresh
        self._weights: str | None = None  # that this attempt began with
        self._first_step = 0  # as this attempt counts
        self._resumed: int | None = None  # the journal's step that it goes on with
        self._steps: dict[int, dict[str, Any]] = {}  # its first ones, as the journal has them
        self._was_empty: dict[int, bool] = {}  # by optimizer, before its first update
        self._site = Site()

    def on_measurement(self, measurement: Measurement) -> None:
        if not self._is_over and not self._was_empty:  # a dry run may come before the checkpoint is loaded
            weights, self._steps = self.model.stack.fingerprint()(), {}
            if (weights, self.model.first_step) != (self._weights, self._first_step):
                self._weights, self._first_step = weights, self.model.first_step
                self._resumed = self._resumed_step()
        if self._resumed is not None and len(self._steps) < _STEPS and not measurement.turn:
            self._steps.setdefault(measurement.step, {"loss": measurement.loss, BATCH: measurement.batch})

    def _resumed_step(self) -> int | None:
        """A second training in one process, as a fine-tune after a probe, takes the first one's weights too."""
        earlier = self.model.journal.earlier
        if not earlier.is_of_this_process and (line := earlier.line_with(WEIGHTS_AFTER, self._weights or "")):
            return int(line["step"] + 1)
        is_counted = self.model.count.is_given or not earlier.is_of_this_process or self.model.is_manual
        return (
            self._first_step
            if is_counted and self._first_step > 1 and earlier.lines(self._first_step - 1, 1)
            else None
        )

    def before_update(self, update: Update) -> Report | None:
        if self._is_over:
            return None
        if id(update.optimizer) not in self._was_empty:
            self._was_empty[id(update.optimizer)] = not _has_moments(update.optimizer)
            self._site = setup.optimizers.site_of(update.optimizer)
        if self._resumed is None or not self._steps:
            return None
        self._steps[max(self._steps)].setdefault("lr", update.rates[0])
        if len(self._steps) < _STEPS:
            return None
        resumed, self._resumed, self._is_over = self._resumed, None, True
        return min(self._compare(resumed), key=lambda report: not report.is_certain, default=None)

    def after_update(self, optimizer: Optimizer, has_run: bool) -> Report | None:
        if self._is_over or not (has_run and self._was_empty.get(id(optimizer))):
            return None
        self._was_empty[id(optimizer)] = False
        if not _has_moments(optimizer):  # it keeps none
            return None
        advice = (
            "Save optimizer.state_dict() with the weights, and load it into this optimizer. dcp.load fills only the "
            "keys that it is given: use get_state_dict and set_state_dict."
        )
        if self._resumed is not None:
            detail = (
                f"The run goes on from step {self._resumed - 1} of its journal, but with an empty optimizer."
            )
            return self._report(
                "the optimizer's moments", detail, advice, is_certain=not self._is_new_stage()
            )
        held = weights_of([optimizer]).keys()
        loads = [module for module in setup.loads if held <= set(map(id, module.parameters()))]
        if not loads:
            return None
        summary, detail = (
            "the weights were loaded, but no optimizer state",
            "A fine-tune starts so. A resume must not.",
        )
        return Report(summary, detail, advice, setup.loads.site_of(loads[0]), is_certain=False)

    def _is_new_stage(self) -> bool:
        """Whether it has another rate than the journal's first or last, as a fine-tune after a pretraining has."""
        earlier, rate = self.model.journal.earlier, self._steps[min(self._steps)].get("lr")
        lines = [*earlier.lines(earlier.first_step or 0, 1), *earlier.lines((self._resumed or 0) - 1, 1)]
        rates = _column(lines, "lr")
        return (
            rate is not None
            and bool(rates)
            and not any(math.isclose(rate, one, rel_tol=0.25) for one in rates)
        )

    def after_stretch(self) -> None:
        self._is_over = True

    def _report(self, what: str, detail: str, advice: str, *, is_certain: bool = True) -> Report:
        summary = f"the resume did not restore {what}"
        return Report(summary, detail, advice, self._site, is_certain=is_certain, step=self._first_step)

    def _compare(self, resumed: int) -> Iterator[Report]:
        earlier, now = self.model.journal.earlier, list(self._steps.values())
        first = earlier.first_step or 0
        start, later = earlier.lines(first, _STEPS), earlier.lines(resumed, _STEPS)
        recent = earlier.lines(since := max(first, resumed - _RECENT), resumed - since)
        if resumed - first > _STEPS and len(start) == _STEPS and len(recent) == resumed - since:
            yield from self._of_weights(start, recent, now)
            yield from self._of_rate(*(_column(lines, "lr") for lines in (start, recent, later, now)))
            yield from self._of_data(resumed, *(_column(lines, BATCH) for lines in (recent, later, now)))

    def _of_weights(self, start: list[Line], recent: list[Line], now: list[Line]) -> Iterator[Report]:
        """Other weights than the journal's may be a rounded or averaged copy, unless the loss is back up."""
        if not recent[-1].get(WEIGHTS_AFTER) or self.model.journal.earlier.line_with(
            WEIGHTS_AFTER, self._weights or ""
        ):
            return
        first, before, after = (_column(lines, "loss") for lines in (start, recent, now))
        detail, is_certain = f"They are not those that step {recent[-1]['step']} left.", False
        if first and before and after:
            level = fmean(before[-_STEPS:])
            is_certain = fmean(after) - level > max(
                (fmean(first) - level) / 2, 2 * pstdev(before[-_STEPS - 1 :])
            )
            detail += f" The loss was {level:.3g} then, and is {fmean(after):.3g} now."
        advice = (
            "Load them with strict=True, and look for a prefix such as module. or _orig_mod. in their names."
        )
        yield self._report("the weights", detail, advice, is_certain=is_certain)

    def _of_rate(
        self, start: list[float], recent: list[float], later: list[float], now: list[float]
    ) -> Iterator[Report]:
        """The first rate may be the loaded optimizer's. Any other change than a new start is taken to be meant."""
        is_loaded = any(one.last_epoch > _STEPS * self.model.stack.team.world for one in setup.schedulers)
        if is_loaded or not (start and recent and now):
            return
        expected = later[1] if len(later) > 1 else recent[-1]
        is_restarted = all(map(math.isclose, now[1:], start[1:]))
        # A schedule that multiplies the last rate goes on from the loaded one, by the factors of its start.
        is_rephased = len(later) > 1 and now[0] == later[0] and start[1] != start[2]
        is_rephased = is_rephased and math.isclose(now[2] * start[1], now[1] * start[2])
        if (is_restarted or is_rephased) and not math.isclose(now[1], expected, rel_tol=1e-6):
            detail = (
                f"The schedule has started again: the learning rate is {now[1]:.3g}, and not {expected:.3g}."
            )
            yield self._report(
                "the learning rate's schedule", detail, "Save and load scheduler.state_dict() too."
            )

    def _of_data(self, resumed: int, recent: list[str], later: list[str], now: list[str]) -> Iterator[Report]:
        """The batches are those of an earlier place, and did not follow the last one there, as in a fixed order."""
        earlier, epoch = self.model.journal.earlier, self.model.loaders.epoch
        line = earlier.line_with(BATCH, now[0]) if len(set(now)) == _STEPS and later[:1] != now[:1] else None
        if not (line and recent) or _column(earlier.lines(step := line["step"], _STEPS), BATCH) != now:
            return
        is_epoch_over = self._is_loader_done(resumed - step)
        is_in_order = _column(earlier.lines(step - 1, 1), BATCH) == recent[-1:]
        is_in_order |= is_epoch_over and not (later or (epoch and epoch.is_shuffled))
        if step < resumed and not is_in_order:
            detail = (
                f"It goes on from step {resumed}, but with the batches that the run had from step {step}."
            )
            advice = (
                "Save the place in the data and the sampler's RNG state, and skip the batches that were seen."
            )
            yield self._report("the place in the data", detail, advice, is_certain=not is_epoch_over)

    def _is_loader_done(self, done: int) -> bool:
        """Whether so many steps are whole epochs: of the DataLoader, or of the tensor that a batch is a slice of."""
        if epoch := self.model.loaders.epoch:
            lengths = [(epoch.length or 0) / max(1, epoch.position // _STEPS)]
        else:
            lengths = [
                one.untyped_storage().nbytes() / one.nbytes
                for one in self.model.inputs()
                if is_plain(one) and one.numel()
            ]
        return any(
            done % steps == 0 for one in lengths for steps in {math.floor(one), math.ceil(one)} if steps > 2
        )
