"""The `same_batches` audit."""

from __future__ import annotations

import weakref
from itertools import groupby

from torch import Tensor

from gradtool.recorder.audits.audit import Audit, Report, Update
from gradtool.recorder.audits.loaders import Epoch
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.peers import Peer
from gradtool.recorder.audits.samples import checksum_of
from gradtool.recorder.events import Measurement

_UPDATES = 8


class SameBatches(Audit):
    """Ranks, DataLoader workers, shuffled epochs or successive steps get the same batches. Usually a
    `DistributedSampler` or `set_epoch` is missing, or the loop uses an old variable. It is only a finding if each
    step rebuilds the same tensors, as to overfit one batch.

    A batch that the loop keeps and reuses is taken as intended, as for several epochs over a rollout. Tensor and
    pipeline parallel ranks share their batch by design.
    """

    cause = "same_batches"
    is_kept, at_every_step = True, ("before_backward",)  # an epoch may begin at any

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._peer: Peer[tuple[str | None, str | None]] = Peer(model, self.cause)
        self._shared: list[str] = []  # the batches in a row that the peer had too
        self._batch: str | None = None
        self._repeated: str | None = None  # the last update's
        self._repeats = self._remade = self._loaded = self._epochs = 0  # since it first came
        self._inputs: list[weakref.ref[Tensor]] = []
        self._is_dropped = False

    def before_backward(self) -> Report | None:
        epoch, earlier = self.model.loaders.epoch, self.model.loaders.earlier
        if not epoch or epoch.position not in epoch.batches:
            return None
        self._is_dropped = epoch.iterator() is None
        runs = [len(list(run)) for _, run in groupby(epoch.batches.values())][1:-1]
        # Another sampler than torch's may repeat on purpose, as GRPO's does.
        is_repeated = epoch.workers > 1 and len(runs) > 1 and set(runs) == {epoch.workers}
        if is_repeated and type(epoch.sampler).__module__.startswith("torch."):
            return Report(
                f"the DataLoader's {epoch.workers} workers give the same batches",
                f"Each batch comes {epoch.workers} times in a row.",
                "Split an IterableDataset by get_worker_info(), and seed any generator of its own in each worker.",
                epoch.site,
            )
        return (
            self._of_epochs(epoch, earlier)
            if earlier and min(len(epoch.trained), len(earlier.trained)) > 1
            else None
        )

    def _of_epochs(self, epoch: Epoch, earlier: Epoch) -> Report | None:
        both = [(batch, earlier.batches[at]) for at, batch in epoch.batches.items() if at in earlier.batches]
        if len(set(both)) < 2 or any(one != other for one, other in both) or not epoch.is_shuffled:
            return None
        return Report(
            "each epoch has the same batches in the same order",
            "The DataLoader is set to shuffle, but it shuffles alike each time.",
            "Call sampler.set_epoch(epoch) on a DistributedSampler, and set a seed only once, before the loop.",
            epoch.site,
        )

    def on_measurement(self, measurement: Measurement) -> None:
        self._batch = measurement.batch

    def before_update(self, update: Update) -> Report | None:
        batch, self._batch = self._batch, None
        if not batch:
            return None
        if self.model.stack.team.world > 1:
            self._peer.post((batch, self._replica(update)))
        return self._of_ranks(is_last=False) or self._of_steps(batch)

    def at_end(self, is_complete: bool) -> Report | None:
        return self._of_ranks(is_last=True)

    def _replica(self, update: Update) -> str | None:
        """What is the same on two ranks only if they are data parallel."""
        stack, weights = self.model.stack, list(update.trained.values())
        if stack.is_sharded:
            return "sharded" if stack.is_data_parallel else None
        return checksum_of(weights[:: len(weights) // 8 + 1])

    def _of_ranks(self, *, is_last: bool) -> Report | None:
        for own, theirs in self._peer.pairs(is_last=is_last):
            self._shared = [*self._shared, str(own[0])][-_UPDATES:] if own == theirs and own[1] else []
            if len(self._shared) == _UPDATES and len(set(self._shared)) > 1:
                epoch, ranks = self.model.loaders.epoch, sorted([self.model.ranks.rank, self._peer.rank])
                return Report(
                    f"ranks {ranks[0]} and {ranks[1]} train on the same batches",
                    f"Their inputs were equal at {_UPDATES} updates in a row, so more ranks add no data.",
                    "Use a DistributedSampler or a prepared DataLoader, or split the data or its seed by rank.",
                    epoch.site if epoch else self.model.site_of_forward(),
                )
        return None

    def _of_steps(self, batch: str) -> Report | None:
        loaders, inputs = self.model.loaders, self.model.inputs()
        if batch != self._repeated:
            self._repeated, self._repeats, self._remade = batch, 0, 0
            self._loaded, self._epochs = loaders.batches, loaders.epochs
        self._repeats += 1
        self._remade += not any(earlier() is one for earlier in self._inputs for one in inputs)
        self._inputs = [weakref.ref(tensor) for tensor in inputs]
        if self._repeats != _UPDATES:
            return None
        summary, epoch = f"{_UPDATES} updates in a row have had the same batch", loaders.epoch
        if epoch and loaders.epochs - self._epochs >= _UPDATES - 2 and self._is_dropped and epoch.length != 1:
            detail = "Each step starts the DataLoader anew, and takes its first batch."
            return Report(summary, detail, "Make the iterator once, outside the loop.", epoch.site)
        is_loading = (
            epoch and loaders.batches - self._loaded >= _UPDATES - 2 and len(set(epoch.batches.values())) > 1
        )
        if epoch and is_loading and any(tensor.shape in epoch.shapes for tensor in inputs):
            detail = "The DataLoader gives new batches, but the model is not given them."
            advice = "Check that the loop passes on its own batch, and not a variable that was set before it."
            return Report(summary, detail, advice, self.model.site_of_forward())
        if self._remade < _UPDATES:
            return None
        advice = "Unless you mean to train on one batch, look in the loop for a seed or an index that stays."
        detail = "Its tensors are made anew at each step, with the same values."
        return Report(summary, detail, advice, self.model.site_of_forward(), is_certain=False)
