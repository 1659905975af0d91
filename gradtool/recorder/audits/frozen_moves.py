"""The `frozen_moves` audit."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from gradtool.layers.parts import is_table
from gradtool.recorder.audits.audit import Audit, Report, Update, tensors_that
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.samples import Sample, samples_of
from gradtool.recorder.hooks import events, private, setup
from gradtool.recorder.trace.graph import LossGraph
from gradtool.signals import Flags

_UPDATES = 4
_ENTRIES, _TABLE_ENTRIES = 256, 1 << 15  # a batch gives a gradient to few of a table's rows


@dataclass
class _Masked:
    first: Sample
    was_zeroed: Flags
    was_kept: Flags
    updates: int = 0


class FrozenMoves(Audit):
    """The optimizer changes frozen weights, or entries whose gradient the script zeroes. Usually weight decay or
    momentum moves them, as AdamW does old embedding rows, or `requires_grad = False` was set on a module in place of
    its weights.

    An entry counts as frozen only if backward gave it a gradient and the script zeroed that. So embedding rows with
    no tokens do not.
    """

    cause = "frozen_moves"

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._tables = {id(weight) for name, weight in model.stack.weights.items() if is_table(name)}
        self._given: dict[int, Flags] = {}  # the entries that backward gave a gradient
        self._is_unread = False  # the gradients of a pass whose graph was seen
        self._masked: dict[int, _Masked] = {}
        self._last: dict[int, tuple[Sample, Sample]] = {}  # each frozen weight, and its gradient
        self._moves: Counter[int] = Counter()

    def _sample(self, key: int, tensor: Tensor | None) -> Sample | None:
        return samples_of({key: tensor}, _TABLE_ENTRIES if key in self._tables else _ENTRIES).get(key)

    def _note_gradient(self, key: int, gradient: Tensor | None) -> None:
        if (sample := self._sample(key, gradient)) is not None:
            self._given[key] = sample != 0

    def on_graph(self, graph: LossGraph) -> None:
        """A hook on a weight may zero entries before its gradient can be read, so it is taken from the node before."""
        self._is_unread = True
        if self.model.stack.is_sharded:  # a sample of a rank's part has other entries
            return
        for key, weight in graph.leaves.items():
            for node in graph.users_of(key)[:1] if private.gradient_hooks(weight) else ():
                sources = (getattr(source, "variable", None) for source, _ in node.next_functions)
                position = next(at for at, source in enumerate(sources) if source is weight)
                node.register_hook(partial(self._on_node, key, position))

    def _on_node(self, key: int, position: int, gradients: Any, _: Any) -> None:
        self._note_gradient(key, gradients[position])

    def on_read(self, event: events.GradientsRead) -> None:
        if event.by == "script" and self._is_unread:
            self._is_unread = False
            for key, weight in self.model.held.items():
                if not private.gradient_hooks(weight):
                    self._note_gradient(key, self.model.stack.gradient_of(weight))

    def before_update(self, update: Update) -> Report | None:
        self._is_unread = False
        site = setup.optimizers.site_of(update.optimizer)
        if names := self.model.names_by_id(self._moved_entries(update)):
            return Report(
                tensors_that(
                    names, "change where their gradient is zeroed", "changes where its gradient is zeroed"
                ),
                "A gradient of 0 does not stop weight decay or momentum from moving those entries.",
                "Give them a group with weight_decay=0 and no earlier momentum, or put their values back after "
                "each step. To freeze a whole tensor, set its gradient to None.",
                site,
                names,
            )
        if names := self.model.names_by_id(self._moved_weights(update)):
            return Report(
                tensors_that(names, "are frozen, but go on changing", "is frozen, but goes on changing"),
                "They keep an old gradient, so the optimizer still applies its momentum and weight decay.",
                "Set their .grad to None when you freeze them, or use zero_grad(set_to_none=True).",
                site,
                names,
            )
        marked = [one for _, one in self.model.stack.modules if vars(one).get("requires_grad") is False]
        keys = {
            id(weight)
            for module in marked
            for weight in self.model.weights_under(module)
            if weight.requires_grad
        }
        if (names := self.model.names_by_id(keys & update.trained.keys())) and any(update.rates):
            return Report(
                tensors_that(
                    names, "are trained, though marked as frozen", "is trained, though marked as frozen"
                ),
                "requires_grad = False is set on their module, where it has no effect.",
                "Call module.requires_grad_(False).",
                site,
                names,
            )
        return None

    def _moved_entries(self, update: Update) -> list[int]:
        """The same entries must be zeroed each time: a mask that changes is gradient dropout, or the like."""
        moved = []
        given = {key: self._given.pop(key) for key in update.trained if key in self._given}
        for key in given if given and self.model.has_gradient(update.trained.values()) else ():
            weight, stack = update.trained[key], self.model.stack
            values, gradient = (
                self._sample(key, stack.values_of(weight)),
                self._sample(key, stack.gradient_of(weight)),
            )
            if values is None or gradient is None or not values.shape == gradient.shape == given[key].shape:
                continue
            masked = self._masked.setdefault(key, _Masked(values, values != values, values != values))
            masked.was_zeroed |= given[key] & (gradient == 0)
            masked.was_kept |= gradient != 0
            masked.updates += bool(masked.was_zeroed.any())
            is_steady = masked.updates >= _UPDATES and not (masked.was_zeroed & masked.was_kept).any()
            # Pruning sets its entries to 0, once.
            if is_steady and (masked.was_zeroed & (values != masked.first) & (values != 0)).any():
                moved.append(key)
        return moved

    def _moved_weights(self, update: Update) -> list[int]:
        """Master weights need no `requires_grad` either, but are given new gradients."""
        frozen = [key for key, weight in update.trained.items() if not weight.requires_grad]
        for key in frozen:
            if key in update.values and key in update.gradients:
                values, gradient = now = update.values[key], update.gradients[key]
                last, self._last[key] = self._last.get(key, now), now
                is_old = not gradient.any() or np.array_equal(gradient, last[1])
                self._moves[key] = (self._moves[key] + 1) * (is_old and not np.array_equal(values, last[0]))
        moved = [key for key in frozen if self._moves[key] >= _UPDATES]
        owners = self.model.owners() if moved else {}
        return [key for key in moved if key in owners]
