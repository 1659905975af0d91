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
from gradtool.signals import Flags

_UPDATES, _COPY_UPDATES = 2, 8  # before a report of a reused result, and of a stale copy
# A copy is stale once this share of the optimizer's entries has changed by more than bfloat16 could round away.
_MOVED_SHARE, _VISIBLE_CHANGE = 0.05, 2.0**-6


class StaleWeights(Audit):
    """The forward pass does not see the updates. It uses a result that was computed from the old weights, as with one
    `autocast` around the whole loop, or the optimizer's master weights are never copied back into the model.
    """

    cause = "stale_weights"

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._newest_node: dict[int, int] = {}  # by weight id, the newest autograd node that used it
        self._reused: dict[int, str] = {}  # by weight id, the operation of a node that came again
        self._fresh: set[int] = set()  # ids of the weights that a new node used since their update
        self._stale_updates: Counter[int] = Counter()
        self._first_values: dict[int, Sample] = {}
        self._copy: dict[int, Tensor] | None = None  # the graph's weights, if no optimizer has them
        self._first_copy_values: dict[int, Sample] = {}
        self._copy_updates = 0

    def on_graph(self, graph: LossGraph) -> None:
        for key in graph.leaves:
            node = max(graph.users_of(key), key=node_number)
            if self._newest_node.get(key) == node_number(node) and not is_view(node):
                self._reused[key] = operation_of(node)
            else:
                self._newest_node[key] = node_number(node)
                self._fresh.add(key)
        leaves = graph.parameters
        if self._copy is None:
            self._copy = leaves if leaves.keys().isdisjoint(self.model.optimized_weights) else {}
            self._first_copy_values = samples_of(self._copy)
        elif leaves.keys().isdisjoint(self._copy):  # each step makes its own copy
            self._copy, self._first_copy_values = {}, {}

    def before_update(self, update: Update) -> Report | None:
        reused = {key: self._reused.pop(key) for key in update.trained if key in self._reused}
        stale = [key for key in reused if key not in self._fresh]
        self._fresh -= update.trained.keys()
        self._copy_updates += bool(self._first_copy_values)
        if not self._first_values or stale:
            self._first_values = update.values | self._first_values
        sampled = (key for key in stale if key in update.values)
        self._stale_updates.update(key for key in sampled if self._moved_entries(key, update, 0).any())
        if names := self.model.names_by_id([key for key in stale if self._stale_updates[key] >= _UPDATES]):
            if "ToCopy" in reused.values():
                detail = "The forward pass uses the casts that autocast cached at an earlier step."
                advice = "Enter autocast in each step, around only the forward pass and the loss."
            else:
                detail = "The loss reuses a result that was computed from these weights at an earlier step."
                advice = "Compute that result again in each step."
            summary = tensors_that(names, "are used with stale values", "is used with stale values")
            return Report(summary, detail, advice, self.model.site_of_forward(), names)
        is_due = self._copy_updates == _COPY_UPDATES and self._first_copy_values
        return self._check_copy(update) if is_due else None

    def _moved_entries(self, key: int, update: Update, tolerance: float) -> Flags:
        """Which sampled entries of a weight have changed by more than this share of their first value."""
        first, now = self._first_values[key], update.values[key]
        if now.shape != first.shape:
            return np.zeros(1, bool)
        return np.abs(now - first) > tolerance * np.abs(first)

    def _check_copy(self, update: Update) -> Report | None:
        """Reports the forward pass's weights if they have stayed the same while the optimizer's have moved."""
        first, leaves = self._first_copy_values, self._copy or {}
        self._first_copy_values, self._copy = {}, {}
        shapes = {weight.shape for weight in update.trained.values()}
        sampled = update.values.keys() & self._first_values.keys()
        moved = [self._moved_entries(key, update, _VISIBLE_CHANGE) for key in sampled]
        now = samples_of(leaves)
        if not (moved and np.concatenate(moved).mean() > _MOVED_SHARE and now.keys() == first.keys()):
            return None
        if any(weight.shape not in shapes for weight in leaves.values()):
            return None
        if not all(np.array_equal(values, first[key]) for key, values in now.items()):
            return None
        names = self.model.names_of(leaves.values())
        return Report(
            tensors_that(names, "of the model never get the updates", "of the model never gets the updates"),
            "The optimizer updates a separate copy, such as master weights, which is never copied back.",
            "Copy the optimizer's weights into the model's after each step.",
            setup.optimizers.site_of(update.optimizer),
            names,
        )
