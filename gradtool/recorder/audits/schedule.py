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

_UPDATES, _IDLE_UPDATES = 3, 16
_COLLAPSED = 1e-4  # of the first rate
_OVERRUN = 1.25
_DECAYS = lr_scheduler.StepLR, lr_scheduler.MultiStepLR, lr_scheduler.ExponentialLR


@dataclass
class _Calls:
    """Of one scheduler, since the last update of any optimizer."""

    first_count: int  # its own
    sites: list[Site] = field(default_factory=list)


class _Unstepped(NamedTuple):
    kind: str
    site: Site
    counts_updates: bool  # and not epochs


def _counts_updates(scheduler: Any) -> bool:
    """As OneCycleLR and the schedules of transformers do."""
    options = (getattr(one, "keywords", {}) for one in getattr(scheduler, "lr_lambdas", ()))
    return hasattr(scheduler, "total_steps") or any("num_warmup_steps" in one for one in options)


class Schedule(Audit):
    """The scheduler is stepped several times per update, runs out within a few updates, belongs to
    another optimizer, or is never stepped. It is only a finding if that may be intended: two epochs at a constant
    rate, or several steps per backward pass.

    A scheduler that is never stepped looks like one that is stepped each epoch. It is reported after 16 updates if it
    counts updates (OneCycleLR, transformers), after one epoch if it holds the learning rate at 0, after two in a
    warm-up or under a framework, and otherwise when the script ends.
    """

    cause = "schedule"
    is_kept, at_every_step = True, ("before_update", "on_scheduler", "at_end")

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._calls: dict[int, _Calls] = {}
        self._excess: list[Site] = []  # the calls of a scheduler that has advanced more than once
        self._hurried = 0  # updates in a row
        self._rates: dict[int, list[float]] = {}  # the first, by optimizer
        self._updated: set[int] = set()  # weights
        self._has_changed = self._has_stepped = False  # a rate that is in use; a scheduler
        self._stray_steps = 0
        self._unstepped: _Unstepped | None = None  # the scheduler may be gone by the script's end

    def on_scheduler(self, scheduler: Any) -> Report | None:
        model = self.model
        if not model.is_audited:
            self._has_stepped = True
            return self._overrun_by_ranks(scheduler)
        weights = weights_of([scheduler.optimizer])
        if weights.keys().isdisjoint(map(id, model.stack.weights.values())):
            return None
        self._has_stepped = True
        calls = self._calls.setdefault(id(scheduler), _Calls(scheduler.last_epoch))
        calls.sites.append(site := site_of_caller())
        # Accelerate steps it once for each rank. A script that passes the epoch may call it as often as it likes.
        allowed = model.stack.team.world if "accelerate.scheduler" in sys.modules else 1
        if scheduler.last_epoch - calls.first_count >= allowed:
            self._excess = calls.sites
        group = scheduler.optimizer.param_groups[0]
        share = float(group["lr"]) / float(group.get("initial_lr") or 1)
        if share != 1 and not self._has_changed and not self._updated.isdisjoint(weights):
            self._stray_steps += len(calls.sites) == 1 and id(scheduler.optimizer) not in self._rates
        if self._stray_steps > _UPDATES:
            detail = "It belongs to another optimizer than the one that makes the updates."
            advice = "Make the scheduler after the optimizer, and again whenever that is made anew."
            return Report("the scheduler does not change the learning rate", detail, advice, site)
        is_at_each_update = abs(scheduler.last_epoch - model.updates) <= 1
        return (
            self._overrun(scheduler, share, site) if is_at_each_update else self._overrun_by_ranks(scheduler)
        )

    def _overrun_by_ranks(self, scheduler: Any) -> Report | None:
        """A script may have allowed for Accelerate's steps. It has not if they take a cosine well past its end."""
        world, count = self.model.stack.team.world, scheduler.last_epoch
        if world == 1 or type(scheduler) is not lr_scheduler.CosineAnnealingLR:
            return None
        if abs(count - world * self.model.updates) > world or count <= _OVERRUN * scheduler.T_max:
            return None
        return Report(
            f"the scheduler is stepped {world} times for each update, once for each rank",
            f"It is past its T_max of {scheduler.T_max}, so the learning rate is rising again.",
            "Multiply its length by accelerator.num_processes, or pass step_scheduler_with_optimizer=False.",
            site_of_caller(),
        )

    @staticmethod
    def _overrun(scheduler: Any, share: float, site: Site) -> Report | None:
        count = scheduler.last_epoch
        if type(scheduler) is lr_scheduler.CosineAnnealingLR and count > 2 * scheduler.T_max + _UPDATES:
            detail = (
                f"After {count} updates it is far past its T_max of {scheduler.T_max}, so the rate cycles."
            )
        elif type(scheduler) in _DECAYS and 0 < share < _COLLAPSED and count <= 2 * _IDLE_UPDATES:
            detail = f"After {count} updates the learning rate is down to {share:.1g} of its first value."
        else:
            return None
        summary = (
            f"{type(scheduler).__name__} is stepped at each update, but its length looks like one in epochs"
        )
        return Report(summary, detail, "Step it once an epoch, or give its length in updates.", site)

    def before_update(self, update: Update) -> Report | None:
        model = self.model
        if not model.is_audited and (self._has_stepped or self._has_changed or not self._unstepped):
            return None
        if id(update.optimizer) not in self._rates:
            self._note_optimizer(update)
        self._has_changed |= self._rates[id(update.optimizer)] != update.rates
        self._hurried = (self._hurried + 1) * bool(self._excess)
        if self._hurried >= _UPDATES and self._has_changed:
            calls = len(self._excess)
            return Report(
                f"the scheduler is stepped {calls} times for each update",
                f"So its schedule runs {calls} times as fast as the optimizer's steps.",
                "Call scheduler.step() only where optimizer.step() is called, and give its length in updates.",
                self._excess[-1],
                is_certain=model.passes > 1
                or len(set(self._excess)) > 1,  # else it may count an agent's steps
            )
        epoch, epochs = model.loaders.epoch, model.loaders.epochs
        if self._unstepped and self._unstepped.counts_updates:
            return self._never_stepped()
        if not any(update.rates) and (epochs or not epoch):
            return self._never_stepped()
        if epochs == 2 and epoch and len(epoch.trained) == 1:
            is_held_down = any(
                group["lr"] < group.get("initial_lr", 0) for group in update.optimizer.param_groups
            )
            return self._never_stepped(is_certain=is_held_down or model.count.is_given)
        return None

    def _note_optimizer(self, update: Update) -> None:
        self._rates[id(update.optimizer)] = update.rates
        self._updated |= update.weights.keys()
        for one in setup.schedulers:
            if one.optimizer is update.optimizer and not isinstance(
                one, SWALR
            ):  # which is meant to begin late
                self._unstepped = _Unstepped(
                    type(one).__name__, setup.schedulers.site_of(one), _counts_updates(one)
                )

    def after_update(self, optimizer: Optimizer, has_run: bool) -> None:
        self._calls, self._excess = {}, []

    def at_end(self, is_complete: bool) -> Report | None:
        if not self._unstepped or self._has_stepped:
            return None
        epoch = self.model.loaders.epoch
        has_ended_an_epoch = not epoch or self.model.loaders.epochs or epoch.position == epoch.length
        is_at_zero = not any(map(any, self._rates.values()))
        return self._never_stepped() if is_at_zero or (is_complete and has_ended_an_epoch) else None

    def _never_stepped(self, *, is_certain: bool = True) -> Report | None:
        if (
            not self._unstepped
            or self._has_stepped
            or self._has_changed
            or self.model.updates < _IDLE_UPDATES
        ):
            return None
        rate = max(map(max, self._rates.values()))
        return Report(
            f"{self._unstepped.kind} is never stepped",
            f"The learning rate has stayed at {rate:.3g} for {counted(self.model.updates, 'update')}.",
            "Call scheduler.step() after each optimizer step, or after each epoch if that is its unit.",
            self._unstepped.site,
            is_certain=is_certain,
            step=self.model.first_step,
        )
