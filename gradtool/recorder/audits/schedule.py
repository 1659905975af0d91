"""The `schedule` audit."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.optim import Optimizer, lr_scheduler
from torch.optim.swa_utils import SWALR

from gradtool.names import counted
from gradtool.recorder.audits.audit import Audit, Report, Update
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.hooks import setup
from gradtool.recorder.hooks.frames import Site, site_of_caller
from gradtool.training.modules import weights_of

_UPDATES = 3  # in a row with extra scheduler steps, before a report
_IDLE_UPDATES = 16  # with no scheduler step, before a report
_COLLAPSED = 1e-4  # of the initial learning rate
_OVERRUN = 1.25  # times a cosine schedule's length
_DECAYS = lr_scheduler.StepLR, lr_scheduler.MultiStepLR, lr_scheduler.ExponentialLR


@dataclass
class _Calls:
    """The `step()` calls of one scheduler since the last update."""

    first_count: int  # its `last_epoch` after the first call
    sites: list[Site] = field(default_factory=list)


class _Unstepped(NamedTuple):
    """A scheduler that has been created, and may never be stepped."""

    kind: str
    site: Site
    counts_updates: bool  # rather than epochs


def _counts_updates(scheduler: Any) -> bool:
    """Whether the schedule's length is in updates, as for OneCycleLR and the schedules of transformers."""
    options = (getattr(function, "keywords", {}) for function in getattr(scheduler, "lr_lambdas", ()))
    return hasattr(scheduler, "total_steps") or any("num_warmup_steps" in keywords for keywords in options)


class Schedule(Audit):
    """The scheduler is stepped several times per update, runs out within a few updates, belongs to
    another optimizer, or is never stepped. It is only a finding if that may be intended: two epochs at a constant
    rate, or several steps per backward pass.

    A scheduler that is never stepped looks like one that is stepped each epoch. It is reported after 16 updates if it
    counts updates (OneCycleLR, transformers), after one epoch if it holds the learning rate at 0, after two in a
    warm-up or under a framework, and otherwise when the script ends.
    """

    cause = "schedule"
    keeps_state, at_every_step = True, ("before_update", "on_scheduler", "at_end")

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._calls: dict[int, _Calls] = {}
        self._extra_calls: list[Site] = []  # of a scheduler that advanced more than once
        self._updates_with_extra_calls = 0  # in a row
        self._first_rates: dict[int, list[float]] = {}  # by optimizer id
        self._updated: set[int] = set()  # weight ids
        self._has_rate_changed = self._has_stepped = False
        self._foreign_steps = 0  # of a scheduler whose optimizer never updates
        self._unstepped: _Unstepped | None = None  # the scheduler may be gone by the script's end

    def on_scheduler(self, scheduler: Any) -> Report | None:
        model = self.model
        if not model.is_audited:
            self._has_stepped = True
            return self._check_steps_per_rank(scheduler)
        weights = weights_of([scheduler.optimizer])
        if weights.keys().isdisjoint(map(id, model.stack.weights.values())):
            return None
        self._has_stepped = True
        calls = self._calls.setdefault(id(scheduler), _Calls(scheduler.last_epoch))
        calls.sites.append(site := site_of_caller())
        # Accelerate steps once per rank. Counting by `last_epoch` spares a script that passes the epoch.
        allowed = model.stack.rank_group.world if "accelerate.scheduler" in sys.modules else 1
        if scheduler.last_epoch - calls.first_count >= allowed:
            self._extra_calls = calls.sites
        group = scheduler.optimizer.param_groups[0]
        share = float(group["lr"]) / float(group.get("initial_lr") or 1)
        if share != 1 and not self._has_rate_changed and not self._updated.isdisjoint(weights):
            self._foreign_steps += len(calls.sites) == 1 and id(scheduler.optimizer) not in self._first_rates
        if self._foreign_steps > _UPDATES:
            detail = "The scheduler belongs to a different optimizer than the one that makes the updates."
            advice = "Create the scheduler after the optimizer, and again whenever you replace the optimizer."
            return Report("the scheduler does not change the learning rate", detail, advice, site)
        if abs(scheduler.last_epoch - model.updates) <= 1:
            return self._check_length(scheduler, share, site)
        return self._check_steps_per_rank(scheduler)

    def _check_steps_per_rank(self, scheduler: Any) -> Report | None:
        """Reports a cosine schedule that Accelerate's one step per rank has taken well past its end."""
        world, count = self.model.stack.rank_group.world, scheduler.last_epoch
        if world == 1 or type(scheduler) is not lr_scheduler.CosineAnnealingLR:
            return None
        if abs(count - world * self.model.updates) > world or count <= _OVERRUN * scheduler.T_max:
            return None
        return Report(
            f"the scheduler is stepped {world} times for each update, once for each rank",
            f"The scheduler is past its T_max of {scheduler.T_max}, so the learning rate is rising again.",
            "Multiply its length by accelerator.num_processes, or pass step_scheduler_with_optimizer=False.",
            site_of_caller(),
        )

    @staticmethod
    def _check_length(scheduler: Any, share: float, site: Site) -> Report | None:
        """Reports a schedule that runs out in a few updates. `share` is the learning rate over its initial value."""
        count, kind = scheduler.last_epoch, type(scheduler)
        if kind is lr_scheduler.CosineAnnealingLR and count > 2 * scheduler.T_max + _UPDATES:
            detail = f"Step {count} is far past its T_max of {scheduler.T_max}, so the learning rate cycles."
        elif kind in _DECAYS and 0 < share < _COLLAPSED and count <= 2 * _IDLE_UPDATES:
            detail = f"After {count} updates the learning rate is down to {share:.1g} of its first value."
        else:
            return None
        summary = f"{kind.__name__} is stepped at each update, but its length seems to be in epochs"
        return Report(summary, detail, "Step it once per epoch, or give its length in updates.", site)

    def before_update(self, update: Update) -> Report | None:
        model = self.model
        if not model.is_audited and (self._has_stepped or self._has_rate_changed or not self._unstepped):
            return None
        if id(update.optimizer) not in self._first_rates:
            self._note_optimizer(update)
        self._has_rate_changed |= self._first_rates[id(update.optimizer)] != update.learning_rates
        self._updates_with_extra_calls = (self._updates_with_extra_calls + 1) * bool(self._extra_calls)
        if self._updates_with_extra_calls >= _UPDATES and self._has_rate_changed:
            calls = len(self._extra_calls)
            return Report(
                f"the scheduler is stepped {calls} times for each update",
                f"So its schedule runs {calls} times as fast as the optimizer's steps.",
                "Call scheduler.step() only where optimizer.step() is called, and give its length in updates.",
                self._extra_calls[-1],
                # One line that steps several times per backward pass may count an RL agent's steps.
                is_certain=model.passes > 1 or len(set(self._extra_calls)) > 1,
            )
        epoch, epochs = model.loaders.epoch, model.loaders.epochs
        if self._unstepped and self._unstepped.counts_updates:
            return self._check_never_stepped()
        if not any(update.learning_rates) and (epochs or not epoch):
            return self._check_never_stepped()
        if epochs == 2 and epoch and len(epoch.trained) == 1:
            groups = update.optimizer.param_groups
            is_in_warmup = any(group["lr"] < group.get("initial_lr", 0) for group in groups)
            return self._check_never_stepped(is_certain=is_in_warmup or model.count.is_given)
        return None

    def _note_optimizer(self, update: Update) -> None:
        self._first_rates[id(update.optimizer)] = update.learning_rates
        self._updated |= update.weights.keys()
        for scheduler in setup.schedulers:
            # SWALR is meant to start late.
            if scheduler.optimizer is update.optimizer and not isinstance(scheduler, SWALR):
                site = setup.schedulers.site_of(scheduler)
                self._unstepped = _Unstepped(type(scheduler).__name__, site, _counts_updates(scheduler))

    def after_update(self, optimizer: Optimizer, has_run: bool) -> None:
        self._calls, self._extra_calls = {}, []

    def at_end(self, is_complete: bool) -> Report | None:
        if not self._unstepped or self._has_stepped:
            return None
        epoch = self.model.loaders.epoch
        has_ended_an_epoch = not epoch or self.model.loaders.epochs or epoch.position == epoch.length
        is_at_zero = not any(map(any, self._first_rates.values()))
        return self._check_never_stepped() if is_at_zero or (is_complete and has_ended_an_epoch) else None

    def _check_never_stepped(self, *, is_certain: bool = True) -> Report | None:
        is_working = self._has_stepped or self._has_rate_changed
        if not self._unstepped or is_working or self.model.updates < _IDLE_UPDATES:
            return None
        rate = max(map(max, self._first_rates.values()))
        return Report(
            f"{self._unstepped.kind} is never stepped",
            f"The learning rate has stayed at {rate:.3g} for {counted(self.model.updates, 'update')}.",
            "Call scheduler.step() after each optimizer step, or after each epoch if it counts epochs.",
            self._unstepped.site,
            is_certain=is_certain,
            step=self.model.first_step,
        )
