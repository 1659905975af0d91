"""The `stale_weights` audit."""

from __future__ import annotations

from collections import Counter

import numpy as np
from torch import Tensor

from gradtool.recorder.audits.audit import Audit, Report, Update, tensors_that
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.samples import Sample, samples_of
from gradtool.recorder.hooks import setup
from gradtool.recorder.hooks.private import node_number
from gradtool.recorder.trace.graph import LossGraph, is_view, operation_of

_UPDATES, _UPDATES_OF_A_COPY = 2, 8
_MOVED, _MOVED_SHARE = 2.0**-6, 0.05  # so many of the entries have moved by more than bfloat16 could hide


class StaleWeights(Audit):
    """The forward pass does not see the updates. It uses a result that was computed from the old weights, as with one
    `autocast` around the whole loop, or the optimizer's master weights are never copied back into the model.
    """

    cause = "stale_weights"

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._newest: dict[int, int] = {}  # by weight, the number of the newest node that has taken it
        self._reused: dict[int, str] = {}  # by weight, the old node's operation, if no newer has taken it
        self._fresh: set[int] = set()
        self._counts: Counter[int] = Counter()
        self._first: dict[int, Sample] = {}
        self._leaves: dict[int, Tensor] | None = None  # of the first graph, if the optimizer holds none
        self._first_leaves: dict[int, Sample] = {}
        self._updates = 0

    def on_graph(self, graph: LossGraph) -> None:
        for key in graph.leaves:
            node = max(graph.users_of(key), key=node_number)
            if self._newest.get(key) == node_number(node) and not is_view(node):
                self._reused[key] = operation_of(node)
            else:
                self._newest[key] = node_number(node)
                self._fresh.add(key)
        leaves = graph.parameters
        if self._leaves is None:
            self._leaves = leaves if leaves.keys().isdisjoint(self.model.held) else {}
            self._first_leaves = samples_of(self._leaves)
        elif leaves.keys().isdisjoint(self._leaves):  # each step makes its own copy
            self._leaves, self._first_leaves = {}, {}

    def before_update(self, update: Update) -> Report | None:
        reused = {key: self._reused.pop(key) for key in update.trained if key in self._reused}
        stale = [key for key in reused if key not in self._fresh]
        self._fresh -= update.trained.keys()
        self._updates += bool(self._first_leaves)
        if not self._first or stale:
            self._first = update.values | self._first
        self._counts.update(
            key for key in stale if key in update.values and self._has_moved(key, update, 0).any()
        )
        if names := self.model.names_by_id([key for key in stale if self._counts[key] >= _UPDATES]):
            is_cast = "ToCopy" in reused.values()
            return Report(
                tensors_that(
                    names, "are used as they were before the updates", "is used as it was before the updates"
                ),
                "The forward pass takes the copies that autocast made of them at an earlier step."
                if is_cast
                else "The loss takes a result that was worked out from them once, at an earlier step.",
                "Enter autocast in each step, around the forward pass and the loss alone."
                if is_cast
                else "Work that result out again in each step.",
                self.model.site_of_forward(),
                names,
            )
        return self._of_a_copy(update) if self._updates == _UPDATES_OF_A_COPY and self._first_leaves else None

    def _has_moved(self, key: int, update: Update, share: float) -> Sample:
        first, now = self._first[key], update.values[key]
        return np.asarray(
            np.abs(now - first) > share * np.abs(first) if now.shape == first.shape else [False]
        )

    def _of_a_copy(self, update: Update) -> Report | None:
        first, leaves = self._first_leaves, self._leaves or {}
        self._first_leaves, self._leaves = {}, {}
        shapes = {weight.shape for weight in update.trained.values()}
        moved = [self._has_moved(key, update, _MOVED) for key in update.values if key in self._first]
        now = samples_of(leaves)
        if not (moved and np.concatenate(moved).mean() > _MOVED_SHARE and now.keys() == first.keys()):
            return None
        if any(weight.shape not in shapes for weight in leaves.values()):
            return None
        if not all(np.array_equal(values, first[key]) for key, values in now.items()):
            return None
        names = self.model.names_of(leaves.values())
        return Report(
            tensors_that(
                names, "of the forward pass never see the updates", "of the forward pass never sees them"
            ),
            "The optimizer updates another copy of them, such as master weights, and nothing copies that back.",
            "Copy the optimizer's weights into the model's after each step.",
            setup.optimizers.site_of(update.optimizer),
            names,
        )
