"""The `replicas_differ` audit."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gradtool.layers.grouping import is_in_an_expert
from gradtool.recorder.audits.audit import Audit, Report, Update, tensors_that
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.peers import Peer
from gradtool.recorder.audits.samples import Sample, is_random_like
from gradtool.recorder.events import Measurement
from gradtool.recorder.models import known_modules
from gradtool.training import live
from gradtool.training.gradients import as_distributed
from gradtool.training.modules import PARALLEL

_UPDATES, _LATE = 12, 512
_ENTRIES = 16  # that are sent, of each sample
_DRIFT = 0.01  # of a weight's movement; kernels that are not deterministic differ by less


class _Part(NamedTuple):
    place: object
    is_distributed: bool
    values: Sample
    gradient: Sample


def _part_of(weight: Tensor, place: object, update: Update) -> _Part:
    tensor, key = as_distributed(weight, weight), id(weight)
    return _Part(place, live.is_distributed(tensor), _few(update.values[key]), _few(update.gradients[key]))


def _few(sample: Sample) -> Sample:
    return sample[:: len(sample) // _ENTRIES + 1]


class ReplicasDiffer(Audit):
    """Two ranks' copies of a weight stay different: the loop calls `ddp.module`, or the ranks load or step
    differently. Without DDP it may be local SGD, so it is only a finding until the script ends or 512 updates have
    passed.

    Two weights count as copies if the ranks' models were equal at first, if they are replicas of a DTensor, or if
    their gradients are equal. That leaves out pipeline stages and local experts.
    """

    cause = "replicas_differ"
    is_kept = True  # to remember which weights are copies

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._peer: Peer[tuple[bool, dict[str, _Part]]] = Peer(model, self.cause)
        self._has_loss = self._is_same_model = self._has_synced = self._has_rejoined = False
        self._found: Report | None = None
        self._first: dict[str, Sample] = {}
        self._copies: set[str] = set()
        self._began_alike: set[str] = set()
        self._apart: Counter[str] = Counter()

    def on_measurement(self, measurement: Measurement) -> None:
        self._has_loss = measurement.loss is not None

    def before_update(self, update: Update) -> Report | None:
        if self.model.stack.team.world == 1:
            return None
        parts = {
            name: _part_of(weight, self.model.stack.place_of(name), update)
            for name, weight in self.model.stack.weights.items()
            if (key := id(weight)) in update.values and key in update.gradients and not is_in_an_expert(name)
        }
        self._peer.post((self._has_loss, parts))
        return self._compare(is_last=False)

    def at_end(self, is_complete: bool) -> Report | None:
        return self._compare(is_last=True)

    def _compare(self, *, is_last: bool) -> Report | None:
        for (has_loss, own), (has_theirs, theirs) in self._peer.pairs(is_last=is_last):
            pairs = {name: (one, theirs[name]) for name, one in own.items() if name in theirs}
            pairs = {name: pair for name, pair in pairs.items() if pair[0].place == pair[1].place is not None}
            alike = {name for name, (one, other) in pairs.items() if np.array_equal(one.values, other.values)}
            if not self._first and has_loss and has_theirs:
                random = {name for name, (one, _) in pairs.items() if is_random_like(one.values)}
                self._is_same_model = bool(random) and random <= alike
            self._began_alike |= alike - self._first.keys() if self._is_same_model else set()
            synced = {
                name
                for name, (one, other) in pairs.items()
                if one.gradient.any() and np.array_equal(one.gradient, other.gradient)
            }
            for name, (one, other) in pairs.items():
                first = self._first.setdefault(name, one.values)
                if name in synced or name in self._began_alike or one.is_distributed:
                    self._copies.add(name)
                is_apart = np.abs(one.values - other.values).sum() > _DRIFT * np.abs(one.values - first).sum()
                self._apart[name] = (self._apart[name] + 1) * bool(is_apart and name in self._copies)
            self._has_synced |= bool(synced)
            self._has_rejoined |= bool(self._found and not any(self._apart.values()))
            if not self._found and max(self._apart.values(), default=0) >= _UPDATES:
                self._found = self._report([name for name, count in self._apart.items() if count], synced)
        if not self._found or self._has_rejoined:
            return None
        is_wrapped = len(self.model.stack.team.ranks) > 1 or any(
            isinstance(one, PARALLEL) for one in known_modules([])
        )
        is_certain = self._has_synced or is_wrapped or is_last or self.model.updates >= _LATE
        return replace(self._found, is_certain=is_certain)

    def _report(self, names: list[str], synced: set[str]) -> Report:
        ranks = f"ranks {' and '.join(map(str, sorted([self.model.ranks.rank, self._peer.rank])))}"
        if self.model.stack.is_sharded and not synced.issuperset(names):
            detail = (
                f"They are not split, get other gradients on each rank, and differ for {_UPDATES} updates."
            )
            advice = "Give tensor parallel's ranks the same batch, and under FSDP shard each trained layer."
        elif not synced.issuperset(names):
            detail = (
                f"Their gradients are not averaged, so the copies have been apart for {_UPDATES} updates."
            )
            advice = (
                "Call the model through its DDP wrapper, and not its .module or a method of it. Wrap it after every "
                "layer is added or unfrozen, and make the last backward pass of each step outside no_sync."
            )
        elif self._began_alike.issuperset(names):
            detail = "Their gradients agree, so the ranks' optimizers, rates or steps differ."
            advice = "Step the optimizer and the scheduler alike on every rank, and load their state on each."
        else:
            detail = "Their gradients agree, but they began with different values."
            advice = "Load or initialise the weights on every rank alike, or broadcast them from rank 0."
        summary = tensors_that(names, f"differ between {ranks}", f"differs between {ranks}")
        return Report(summary, detail, advice, self.model.site_of_forward(), names, step=self.model.step)
