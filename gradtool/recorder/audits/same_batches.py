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

_UPDATES = 8  # in a row, before a report


class SameBatches(Audit):
    """Ranks, DataLoader workers, shuffled epochs or successive steps get the same batches. Usually a
    `DistributedSampler` or `set_epoch` is missing, or the loop uses an old variable. It is only a finding if each
    step rebuilds the same tensors, as to overfit one batch.

    A batch that the loop keeps and reuses is taken as intended, as for several epochs over a rollout. Tensor and
    pipeline parallel ranks share their batch by design.
    """

    cause = "same_batches"
    keeps_state, at_every_step = True, ("before_backward",)  # an epoch may begin at any step

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._peer: Peer[tuple[str, str | None]] = Peer(model, self.cause)
        self._shared_with_peer: list[str] = []  # checksums of the latest batches that the peer had too
        self._batch: str | None = None
        self._repeated: str | None = None  # the checksum of the last update's batch
        self._repeats = self._rebuilt = 0  # updates with that batch; those with new tensors for it
        self._batches_before = self._epochs_before = 0  # the loaders' counts when it first came
        self._inputs: list[weakref.ref[Tensor]] = []
        self._is_iterator_dropped = False

    def before_backward(self) -> Report | None:
        epoch, earlier = self.model.loaders.epoch, self.model.loaders.previous_epoch
        if not epoch or epoch.position not in epoch.checksums:
            return None
        self._is_iterator_dropped = epoch.iterator() is None
        runs = [len(list(run)) for _, run in groupby(epoch.checksums.values())][1:-1]
        # A sampler from outside torch may repeat on purpose, as GRPO's does.
        is_repeated = epoch.workers > 1 and len(runs) > 1 and set(runs) == {epoch.workers}
        if is_repeated and type(epoch.sampler).__module__.startswith("torch."):
            return Report(
                f"the DataLoader's {epoch.workers} workers give the same batches",
                f"Each batch comes {epoch.workers} times in a row.",
                "Split an IterableDataset by get_worker_info(), and seed its random generators in each worker.",
                epoch.site,
            )
        if earlier and min(len(epoch.trained), len(earlier.trained)) > 1:
            return self._compare_epochs(epoch, earlier)
        return None

    def _compare_epochs(self, epoch: Epoch, earlier: Epoch) -> Report | None:
        positions = epoch.checksums.keys() & earlier.checksums.keys()
        pairs = {(epoch.checksums[at], earlier.checksums[at]) for at in positions}
        if len(pairs) < 2 or any(now != before for now, before in pairs) or not epoch.is_shuffled:
            return None
        return Report(
            "each epoch has the same batches in the same order",
            "The DataLoader is set to shuffle, but gives the same order each time.",
            "Call sampler.set_epoch(epoch) on a DistributedSampler, and set a seed only once, before the loop.",
            epoch.site,
        )

    def on_measurement(self, measurement: Measurement) -> None:
        self._batch = measurement.batch

    def before_update(self, update: Update) -> Report | None:
        batch, self._batch = self._batch, None
        if not batch:
            return None
        if self.model.stack.rank_group.world > 1:
            self._peer.post((batch, self._replica_key(update)))
        return self._compare_ranks(is_last=False) or self._compare_steps(batch)

    def at_end(self, is_complete: bool) -> Report | None:
        return self._compare_ranks(is_last=True)

    def _replica_key(self, update: Update) -> str | None:
        """A value that is equal on two ranks only if they are data parallel replicas."""
        stack, weights = self.model.stack, list(update.trained.values())
        if stack.is_sharded:
            return "sharded" if stack.is_data_parallel else None
        return checksum_of(weights[:: len(weights) // 8 + 1])

    def _compare_ranks(self, *, is_last: bool) -> Report | None:
        for local, remote in self._peer.pairs(is_last=is_last):
            batch, replica_key = local
            is_shared = local == remote and replica_key
            shared = self._shared_with_peer
            shared[:] = [*shared, batch][-_UPDATES:] if is_shared else []
            if len(shared) == _UPDATES and len(set(shared)) > 1:
                epoch, ranks = self.model.loaders.epoch, sorted([self.model.ranks.rank, self._peer.rank])
                return Report(
                    f"ranks {ranks[0]} and {ranks[1]} train on the same batches",
                    f"Their inputs were equal at {_UPDATES} updates in a row, so more ranks add no data.",
                    "Use a DistributedSampler or accelerator.prepare, or split or seed the data by rank.",
                    epoch.site if epoch else self.model.site_of_forward(),
                )
        return None

    def _compare_steps(self, batch: str) -> Report | None:
        loaders, inputs = self.model.loaders, self.model.inputs()
        if batch != self._repeated:
            self._repeated, self._repeats, self._rebuilt = batch, 0, 0
            self._batches_before, self._epochs_before = loaders.batches, loaders.epochs
        self._repeats += 1
        self._rebuilt += not any(earlier() is tensor for earlier in self._inputs for tensor in inputs)
        self._inputs = [weakref.ref(tensor) for tensor in inputs]
        if self._repeats != _UPDATES:
            return None
        summary, epoch = f"{_UPDATES} updates in a row have had the same batch", loaders.epoch
        new_epochs, new_batches = loaders.epochs - self._epochs_before, loaders.batches - self._batches_before
        if epoch and new_epochs >= _UPDATES - 2 and self._is_iterator_dropped and epoch.length != 1:
            detail = "Each step restarts the DataLoader, and takes its first batch."
            return Report(summary, detail, "Create the iterator once, outside the loop.", epoch.site)
        is_loading = epoch and new_batches >= _UPDATES - 2 and len(set(epoch.checksums.values())) > 1
        if epoch and is_loading and any(tensor.shape in epoch.shapes for tensor in inputs):
            detail = "The DataLoader yields new batches, but they do not reach the model."
            advice = "Check that the model gets the loop's batch, not a variable set before the loop."
            return Report(summary, detail, advice, self.model.site_of_forward())
        if self._rebuilt < _UPDATES:
            return None
        advice = "Unless you mean to train on one batch, look for a fixed seed or index in the loop."
        detail = "The batch's tensors are rebuilt at each step, with the same values."
        return Report(summary, detail, advice, self.model.site_of_forward(), is_certain=False)
