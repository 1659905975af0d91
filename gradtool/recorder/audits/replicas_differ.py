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
from gradtool.recorder.audits.samples import Sample, is_distinctive
from gradtool.recorder.events import Measurement
from gradtool.recorder.models import known_modules
from gradtool.training import live
from gradtool.training.gradients import as_distributed
from gradtool.training.modules import PARALLEL

_UPDATES = 12  # in a row with different values, before a report
_LOCAL_SGD_UPDATES = 512  # after which ranks that never agreed are not taken for local SGD
_SENT_ENTRIES = 16  # of each sample
_DRIFT = 0.01  # of a weight's total change; nondeterministic kernels differ by less


class _Replica(NamedTuple):
    """What a rank sends of one weight."""

    shard: object  # equal on two ranks that hold the same part of the weight
    is_dtensor: bool
    values: Sample
    gradient: Sample


def _replica_of(weight: Tensor, shard: object, update: Update) -> _Replica:
    samples = update.values[id(weight)], update.gradients[id(weight)]
    values, gradient = (sample[:: len(sample) // _SENT_ENTRIES + 1] for sample in samples)
    return _Replica(shard, live.is_distributed(as_distributed(weight, weight)), values, gradient)


class ReplicasDiffer(Audit):
    """Two ranks' copies of a weight stay different: the loop calls `ddp.module`, or the ranks load or step
    differently. Without DDP it may be local SGD, so it is only a finding until the script ends or 512 updates have
    passed.

    Two weights count as copies if the ranks' models were equal at first, if they are replicas of a DTensor, or if
    their gradients are equal. That leaves out pipeline stages and local experts.
    """

    cause = "replicas_differ"
    keeps_state = True  # to remember which weights are copies

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._peer: Peer[tuple[bool, dict[str, _Replica]]] = Peer(model, self.cause)
        self._has_loss = self._is_same_model = self._has_synced = self._has_rejoined = False
        self._pending: Report | None = None
        self._first_values: dict[str, Sample] = {}
        self._copies: set[str] = set()
        self._started_equal: set[str] = set()
        self._updates_apart: Counter[str] = Counter()

    def on_measurement(self, measurement: Measurement) -> None:
        self._has_loss = measurement.loss is not None

    def before_update(self, update: Update) -> Report | None:
        if self.model.stack.rank_group.world == 1:
            return None
        replicas = {
            name: _replica_of(weight, self.model.stack.place_of(name), update)
            for name, weight in self.model.stack.weights.items()
            if (key := id(weight)) in update.values and key in update.gradients and not is_in_an_expert(name)
        }
        self._peer.post((self._has_loss, replicas))
        return self._compare(is_last=False)

    def at_end(self, is_complete: bool) -> Report | None:
        return self._compare(is_last=True)

    def _compare(self, *, is_last: bool) -> Report | None:
        for (has_loss, local), (peer_has_loss, remote) in self._peer.pairs(is_last=is_last):
            pairs = {
                name: (replica, remote[name])
                for name, replica in local.items()
                if name in remote and replica.shard is not None and replica.shard == remote[name].shard
            }
            self._compare_update(pairs, have_losses=has_loss and peer_has_loss)
        if not self._pending or self._has_rejoined:
            return None
        is_wrapped = len(self.model.stack.rank_group.ranks) > 1
        is_wrapped = is_wrapped or any(isinstance(module, PARALLEL) for module in known_modules([]))
        is_certain = self._has_synced or is_wrapped or is_last or self.model.updates >= _LOCAL_SGD_UPDATES
        return replace(self._pending, is_certain=is_certain)

    def _compare_update(self, pairs: dict[str, tuple[_Replica, _Replica]], *, have_losses: bool) -> None:
        equal = {name for name, (ours, peers) in pairs.items() if np.array_equal(ours.values, peers.values)}
        if not self._first_values and have_losses:  # a pipeline's earlier stages have no loss
            distinctive = {name for name, (ours, _) in pairs.items() if is_distinctive(ours.values)}
            self._is_same_model = bool(distinctive) and distinctive <= equal
        if self._is_same_model:
            self._started_equal |= equal - self._first_values.keys()
        synced = set()
        for name, (ours, peers) in pairs.items():
            if ours.gradient.any() and np.array_equal(ours.gradient, peers.gradient):
                synced.add(name)
            if name in synced or name in self._started_equal or ours.is_dtensor:
                self._copies.add(name)
            change = np.abs(ours.values - self._first_values.setdefault(name, ours.values)).sum()
            is_apart = name in self._copies and np.abs(ours.values - peers.values).sum() > _DRIFT * change
            self._updates_apart[name] = self._updates_apart[name] + 1 if is_apart else 0
        self._has_synced |= bool(synced)
        self._has_rejoined |= bool(self._pending and not any(self._updates_apart.values()))
        if not self._pending and max(self._updates_apart.values(), default=0) >= _UPDATES:
            self._pending = self._report(
                [name for name, count in self._updates_apart.items() if count], synced
            )

    def _report(self, names: list[str], synced: set[str]) -> Report:
        ranks = f"ranks {' and '.join(map(str, sorted([self.model.ranks.rank, self._peer.rank])))}"
        if self.model.stack.is_sharded and not synced.issuperset(names):
            detail = f"They are not sharded, and their gradients have differed for {_UPDATES} updates."
            advice = "Give tensor parallel ranks the same batch. Under FSDP, shard every trained layer."
        elif not synced.issuperset(names):
            detail = f"Their gradients are not all-reduced, so they have differed for {_UPDATES} updates."
            advice = (
                "Call the DDP wrapper itself, not its .module or one of that module's methods. Wrap it after every "
                "layer is added or unfrozen, and make the last backward pass of each step outside no_sync."
            )
        elif self._started_equal.issuperset(names):
            detail = "Their gradients agree, so the ranks' optimizers, learning rates or steps differ."
            advice = "Step the optimizer and the scheduler on every rank, and load their state on each."
        else:
            detail = "Their gradients agree, but they began with different values."
            advice = "Load or initialise the same weights on every rank, or broadcast them from rank 0."
        summary = tensors_that(names, f"differ between {ranks}", f"differs between {ranks}")
        return Report(summary, detail, advice, self.model.site_of_forward(), names, step=self.model.step)
