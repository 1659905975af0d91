"""Writes the full gradients at periodic steps, spikes and nonfinite steps."""

from __future__ import annotations

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from gradtool.errors import WriteError
from gradtool.formats.provenance import Provenance
from gradtool.recorder import events
from gradtool.recorder.batches import batch_bytes
from gradtool.recorder.dump_retention import FIRST, Admission, DumpRetention
from gradtool.recorder.folder import OutputFolder
from gradtool.recorder.hooks import events as hooks
from gradtool.recorder.hooks.frames import site_of_caller
from gradtool.recorder.ranks import RankSync, Timeouts
from gradtool.recorder.settings import Settings
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.triggers import OVERFLOW, SPIKE, Triggers
from gradtool.recorder.warn_once import WarnOnce
from gradtool.training.gradient_stats import GradientStats, combined
from gradtool.training.saving import rank_file, write_gradients

_HEADER_BYTES = 160  # per tensor, not counting its name


class _Plan(NamedTuple):
    """Whether to dump a step. The rank group's first rank decides, and every rank of a sharded model follows."""

    trigger: str | None
    admission: Admission | None = None
    holders: Mapping[str, int] = {}  # the rank whose copy of each tensor is written
    is_bad: bool = False  # on any rank
    norm: float | None = None


class DumpWriter:
    """Listens for measurements, marks those that are spikes, and dumps their gradients if a trigger fires."""

    def __init__(
        self, stack: PlainStack, folder: OutputFolder, ranks: RankSync, settings: Settings, warn: WarnOnce
    ) -> None:
        self._stack, self._rank_group, self._ranks = stack, stack.rank_group, ranks
        self._folder, self._settings, self._warn = folder, settings, warn
        # By the optimizer's turn in the step, since each has its own history of norms.
        self._triggers: dict[int, Triggers] = defaultdict(partial(Triggers, settings))
        self._retentions: dict[str, DumpRetention] = {}
        self._expendable: list[int] = []  # the steps of this run's spike and overflow dumps
        self._postponed: tuple[events.Measured, Mapping[int, Hashable]] | None = None
        self._reads_alone = False  # this rank has read `.grad` where the other ranks did not
        folder.make_room = self._free_space

    def handle(self, event: hooks.Event) -> None:
        match event:
            case events.Observed(hooks.BackwardStarted(), step) if self._settings.every:
                self._stack.set_dump_due(step % self._settings.every == 0)
            case events.WillMeasure(step):
                event.is_needed_now |= bool(self._settings.every and step % self._settings.every == 0)
                event.spike_above = self._triggers[0].spike_above(step)
            case events.Measured() if self._reads_alone and not event.is_on_every_rank:
                self._postponed = event, self._stack.stamps()
            case events.Measured():
                self._postponed = None
                self._decide(event)
            case events.AllRanksWillRead() if self._postponed:
                (measured, stamps), self._postponed = self._postponed, None
                self._decide(
                    replace(measured, is_on_every_rank=True), is_intact=stamps == self._stack.stamps()
                )

    def _decide(self, event: events.Measured, *, is_intact: bool = True) -> None:
        """Agrees with the other ranks whether to dump, and acts on it. `is_intact` is false if gradients changed."""
        measurement, gradients = event.measurement, event.gradients
        if not (shards := measurement.shards):
            plan: _Plan | None = self._plan(measurement, measurement.figures, gradients)
        else:
            proposal, leader = None, self._rank_group.first
            timeout = Timeouts.to_dump if event.is_on_every_rank else Timeouts.brief
            awaited = None if self._rank_group.is_first else [leader]
            received = shards.collect(timeout, awaited, are_due=event.is_on_every_rank)
            if self._rank_group.is_first and shards.is_complete and is_intact:
                measurement.whole = combined([shard.figures for shard in received.values()])
                proposal = self._plan(measurement, measurement.whole, gradients)
                proposal = proposal._replace(is_bad=any(shard.is_bad for shard in received.values()))
            # A rank that times out proposes no plan, so that either all ranks write their shards or none does.
            waits = is_intact and leader in received and not self._rank_group.is_first
            plan = self._ranks.decide((shards.topic, leader), proposal, timeout * waits)
            self._reads_alone |= plan is None and not event.is_on_every_rank
        if plan is None or not is_intact:
            return
        measurement.is_spike, measurement.is_bad_on_other_rank = plan.trigger == SPIKE, plan.is_bad
        measurement.norm = plan.norm
        if plan.trigger and plan.admission and self._may_start_collectives(event):
            self._write(measurement, gradients, plan, plan.admission)

    def _may_start_collectives(self, event: events.Measured) -> bool:
        """Whether all ranks are at the same line. If not, a collective could pair up with one of the script's."""
        if not (event.measurement.shards and self._stack.dump_needs_collective(event.gradients)):
            return True
        topic = event.measurement.shards.topic, self._rank_group.first
        sites = self._ranks.post(("line", topic), site_of_caller(), self._rank_group.ranks)
        lines = {site.user and site.user[1] for site in sites.collect(Timeouts.to_dump).values()}
        return self._ranks.decide(("go", topic), sites.is_complete and len(lines) == 1)

    def _plan(
        self, measurement: events.Measurement, whole: GradientStats, gradients: Mapping[str, Tensor]
    ) -> _Plan:
        step, norm = measurement.step, whole.total.norm(2) / (measurement.loss_scale or 1)
        trigger = self._triggers[measurement.turn].reason(
            step, whole.total, norm, measurement.scaler_scale is not None
        )
        if trigger and gradients and self._rank_group.is_first:
            with self._folder.writing():
                holders = dict(zip(whole.layout.names, whole.holders, strict=True))
                shapes = zip(gradients.items(), measurement.figures.layout.shapes, strict=True)
                size = sum(
                    math.prod(shape) * gradient.element_size() + _HEADER_BYTES + 2 * len(name)
                    for (name, gradient), shape in shapes
                )
                return _Plan(trigger, self._admission(step, trigger, size), holders, norm=norm)
        return _Plan(trigger, norm=norm)

    def _admission(self, step: int, trigger: str, size: int) -> Admission | None:
        retention, path = self._retention(), self._path(step)
        if step not in retention.triggers and os.path.lexists(path):
            raise WriteError(path, "exists and was not written by the recorder, so this step is not dumped")
        if retention.is_protected(step, trigger):
            self._warn("a step was not dumped again, to keep an earlier run's dump of it")
            return None
        budget = max(self._settings.budget_bytes - batch_bytes(self._folder.path), 0)
        admission = retention.admit(step, trigger, budget / size)
        if admission == "budget":
            self._warn(f"some {trigger} dumps are not written, since they would exceed budget_bytes")
        if isinstance(admission, str):
            return None
        return admission if self._folder.has_room(size * (not admission.evicted)) else None

    def _retention(self) -> DumpRetention:
        folder = self._folder.path
        return self._retentions.get(folder) or self._retentions.setdefault(
            folder, DumpRetention(folder, self._path)
        )

    def _path(self, step: int) -> str:
        label = "" if self._rank_group.label is None else f".rank{self._rank_group.label}"
        stem = os.path.join(self._folder.path, f"step_{step}{label}")
        return rank_file(stem, self._rank_group) if self._stack.is_sharded else f"{stem}.safetensors"

    def _write(
        self,
        measurement: events.Measurement,
        gradients: Mapping[str, Tensor],
        plan: _Plan,
        admission: Admission,
    ) -> None:
        step = measurement.step
        record = Provenance(
            step=step,
            loss_scale=measurement.loss_scale,
            rank=self._rank_group.label,
            trigger=admission.trigger,
        )
        if part := self._stack.dumped_part(gradients, record, plan.holders):
            with self._folder.writing():
                for old in admission.evicted:
                    self._delete(old)
                write_gradients(part[0], self._path(step), part[1])
                triggers = self._retention().triggers
                triggers.pop(step, None)
                triggers[step] = admission.trigger
                if self._rank_group.is_first:
                    self._triggers[measurement.turn].dumped(admission.trigger.removeprefix(FIRST))
                    self._expendable += [step] * (plan.trigger in (SPIKE, OVERFLOW))

    def _delete(self, step: int) -> None:
        self._retention().triggers.pop(step, None)
        with suppress(OSError):
            os.unlink(self._path(step))
            if self._stack.is_sharded:  # succeeds on the last rank to delete its file
                os.rmdir(os.path.dirname(self._path(step)))

    def _free_space(self) -> bool:
        """Deletes the oldest spike or overflow dump, when the disk is full. Returns False if there is none."""
        if not self._expendable:
            return False
        step = self._expendable.pop(0)
        if self._stack.is_sharded:
            shutil.rmtree(os.path.dirname(self._path(step)), ignore_errors=True)
        self._delete(step)
        return True
