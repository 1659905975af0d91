"""Writes the gradients in full when a step calls for it."""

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
from gradtool.recorder.ranks import Patience, RankSync
from gradtool.recorder.settings import Settings
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.triggers import OVERFLOW, SPIKE, Triggers
from gradtool.recorder.warn_once import WarnOnce
from gradtool.training.figures import Figures, combined
from gradtool.training.saving import rank_file, write_gradients

_HEADER_BYTES = 160  # for each tensor, beside its name


class _Plan(NamedTuple):
    """The team's first rank makes it, and every rank of a sharded model follows it."""

    trigger: str | None
    admission: Admission | None = None
    holders: Mapping[str, int] = {}
    is_bad: bool = False  # on some rank
    norm: float | None = None


class DumpWriter:
    def __init__(
        self, stack: PlainStack, folder: OutputFolder, ranks: RankSync, settings: Settings, warn: WarnOnce
    ) -> None:
        self._stack, self._team, self._ranks = stack, stack.team, ranks
        self._folder, self._settings, self._warn = folder, settings, warn
        # By turn, since each optimizer's norm has a history of its own.
        self._triggers: dict[int, Triggers] = defaultdict(partial(Triggers, settings))
        self._retentions: dict[str, DumpRetention] = {}
        self._written: list[int] = []  # the steps of this run's dumps of spikes and overflows
        self._postponed: tuple[events.Measured, Mapping[int, Hashable]] | None = None
        self._reads_alone = False  # this rank has read a `.grad` where the others did not
        folder.make_room = self._delete_one

    def handle(self, event: hooks.Event) -> None:
        match event:
            case events.Observed(hooks.BackwardStarted(), step) if self._settings.every:
                self._stack.will_be_dumped(step % self._settings.every == 0)
            case events.WillMeasure(step):
                event.is_needed_now |= bool(self._settings.every and step % self._settings.every == 0)
                event.spike_above = self._triggers[0].spike_above(step)
            case events.Measured() if self._reads_alone and not event.is_on_every_rank:
                self._postponed = event, self._stack.stamps()
            case events.Measured():
                self._postponed = None
                self._consider(event)
            case events.EveryRankReads() if self._postponed:
                (measured, stamps), self._postponed = self._postponed, None
                self._consider(
                    replace(measured, is_on_every_rank=True), is_intact=stamps == self._stack.stamps()
                )

    def _consider(self, event: events.Measured, *, is_intact: bool = True) -> None:
        measurement, gradients = event.measurement, event.gradients
        if not (shards := measurement.shards):
            plan: _Plan | None = self._plan(measurement, measurement.figures, gradients)
        else:
            proposal, leader = None, self._team.first
            patience = Patience.to_dump if event.is_on_every_rank else Patience.brief
            awaited = None if self._team.is_first else [leader]
            heard = shards.collect(patience, awaited, are_due=event.is_on_every_rank)
            if self._team.is_first and shards.is_complete and is_intact:
                measurement.whole = combined([shard.figures for shard in heard.values()])
                proposal = self._plan(measurement, measurement.whole, gradients)
                proposal = proposal._replace(is_bad=any(shard.is_bad for shard in heard.values()))
            # A rank that gives up proposes no plan, so that either all write their slices or none does.
            waits = is_intact and leader in heard and not self._team.is_first
            plan = self._ranks.decide((shards.topic, leader), proposal, patience * waits)
            self._reads_alone |= plan is None and not event.is_on_every_rank
        if plan is None or not is_intact:
            return
        measurement.is_spike, measurement.is_bad_elsewhere = plan.trigger == SPIKE, plan.is_bad
        measurement.norm = plan.norm
        if plan.trigger and plan.admission and self._may_start_collectives(event):
            self._write(measurement, gradients, plan, plan.admission)

    def _may_start_collectives(self, event: events.Measured) -> bool:
        """Only if all ranks are waiting at the same line, since the script may have collectives of its own."""
        if not (event.measurement.shards and self._stack.dump_needs_collective(event.gradients)):
            return True
        topic = event.measurement.shards.topic, self._team.first
        sites = self._ranks.post(("line", topic), site_of_caller(), self._team.ranks)
        lines = {site.user and site.user[1] for site in sites.collect(Patience.to_dump).values()}
        return self._ranks.decide(("go", topic), sites.is_complete and len(lines) == 1)

    def _plan(
        self, measurement: events.Measurement, whole: Figures, gradients: Mapping[str, Tensor]
    ) -> _Plan:
        step, norm = measurement.step, whole.total.norm(2) / (measurement.loss_scale or 1)
        trigger = self._triggers[measurement.turn].reason(
            step, whole.total, norm, measurement.scaler_scale is not None
        )
        if trigger and gradients and self._team.is_first:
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
            raise WriteError(path, "exists and is not the recorder's, so it is left as it is")
        if retention.is_protected(step, trigger):
            self._warn("an earlier attempt's dump of the same step is kept, in place of a new one")
            return None
        budget = max(self._settings.budget_bytes - batch_bytes(self._folder.path), 0)
        admission = retention.admit(step, trigger, budget / size)
        if admission == "budget":
            self._warn(f"some {trigger} dumps are left out, to keep earlier evidence within budget_bytes")
        if isinstance(admission, str):
            return None
        return admission if self._folder.has_room(size * (not admission.evicted)) else None

    def _retention(self) -> DumpRetention:
        folder = self._folder.path
        return self._retentions.get(folder) or self._retentions.setdefault(
            folder, DumpRetention(folder, self._path)
        )

    def _path(self, step: int) -> str:
        label = "" if self._team.label is None else f".rank{self._team.label}"
        stem = os.path.join(self._folder.path, f"step_{step}{label}")
        return rank_file(stem, self._team) if self._stack.is_sharded else f"{stem}.safetensors"

    def _write(
        self,
        measurement: events.Measurement,
        gradients: Mapping[str, Tensor],
        plan: _Plan,
        admission: Admission,
    ) -> None:
        step = measurement.step
        record = Provenance(
            step=step, loss_scale=measurement.loss_scale, rank=self._team.label, trigger=admission.trigger
        )
        if part := self._stack.dumped_part(gradients, record, plan.holders):
            with self._folder.writing():
                for old in admission.evicted:
                    self._delete(old)
                write_gradients(part[0], self._path(step), part[1])
                triggers = self._retention().triggers
                triggers.pop(step, None)
                triggers[step] = admission.trigger
                if self._team.is_first:
                    self._triggers[measurement.turn].dumped(admission.trigger.removeprefix(FIRST))
                    self._written += [step] * (plan.trigger in (SPIKE, OVERFLOW))

    def _delete(self, step: int) -> None:
        self._retention().triggers.pop(step, None)
        with suppress(OSError):
            os.unlink(self._path(step))
            if self._stack.is_sharded:  # the last rank to leave succeeds
                os.rmdir(os.path.dirname(self._path(step)))

    def _delete_one(self) -> bool:
        """Gives back the room of a dump that nobody asked for, once the script's own files have filled the disk."""
        if not self._written:
            return False
        step = self._written.pop(0)
        if self._stack.is_sharded:
            shutil.rmtree(os.path.dirname(self._path(step)), ignore_errors=True)
        self._delete(step)
        return True
