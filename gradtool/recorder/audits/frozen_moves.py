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

_UPDATES = 4  # before a report
_ENTRIES, _EMBEDDING_ENTRIES = 256, 1 << 15  # a batch reaches few rows of an embedding


@dataclass
class _MaskHistory:
    """Which sampled entries of one weight have had their gradient zeroed, and which have kept it."""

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
        self._embeddings = {id(weight) for name, weight in model.stack.weights.items() if is_table(name)}
        self._had_gradient: dict[int, Flags] = {}  # by weight, the entries that backward gave a gradient
        self._awaits_read = False  # the script has yet to read the inspected pass's gradients
        self._masks: dict[int, _MaskHistory] = {}
        self._previous: dict[int, tuple[Sample, Sample]] = {}  # each frozen weight and its gradient
        self._updates_moved: Counter[int] = Counter()

    def _sample(self, key: int, tensor: Tensor | None) -> Sample | None:
        return samples_of({key: tensor}, _EMBEDDING_ENTRIES if key in self._embeddings else _ENTRIES).get(key)

    def _note_gradient(self, key: int, gradient: Tensor | None) -> None:
        if (sample := self._sample(key, gradient)) is not None:
            self._had_gradient[key] = sample != 0

    def on_graph(self, graph: LossGraph) -> None:
        """Reads each hooked weight's gradient at the node that computes it, before the script's hook can zero it."""
        self._awaits_read = True
        if self.model.stack.is_sharded:  # a shard's sample has other entries than the full gradient's
            return
        for key, weight in graph.leaves.items():
            for node in graph.users_of(key)[:1] if private.gradient_hooks(weight) else ():
                sources = (getattr(source, "variable", None) for source, _ in node.next_functions)
                position = next(at for at, source in enumerate(sources) if source is weight)
                node.register_hook(partial(self._on_node, key, position))

    def _on_node(self, key: int, position: int, gradients: Any, _: Any) -> None:
        self._note_gradient(key, gradients[position])

    def on_read(self, event: events.GradientsRead) -> None:
        if event.by == "script" and self._awaits_read:
            self._awaits_read = False
            for key, weight in self.model.optimized_weights.items():
                if not private.gradient_hooks(weight):
                    self._note_gradient(key, self.model.stack.gradient_of(weight))

    def before_update(self, update: Update) -> Report | None:
        self._awaits_read = False
        site = setup.optimizers.site_of(update.optimizer)
        if names := self.model.names_by_id(self._moved_entries(update)):
            verbs = "change where their gradient is zeroed", "changes where its gradient is zeroed"
            detail = "A gradient of 0 does not stop weight decay or momentum from changing those entries."
            advice = (
                "Put the tensors in a parameter group with weight_decay=0 and no earlier momentum, or restore the "
                "entries after each step. To freeze a whole tensor, set its .grad to None."
            )
        elif names := self.model.names_by_id(self._moved_weights(update)):
            verbs = "are frozen, but keep changing", "is frozen, but keeps changing"
            detail = "An old gradient is still set, so the optimizer applies its momentum and weight decay."
            advice = "Set .grad to None when you freeze a weight, or use zero_grad(set_to_none=True)."
        elif (names := self.model.names_by_id(self._wrongly_frozen(update))) and any(update.learning_rates):
            verbs = "are trained, though marked as frozen", "is trained, though marked as frozen"
            detail = "requires_grad = False is set on the module, where it has no effect."
            advice = "Call module.requires_grad_(False)."
        else:
            return None
        return Report(tensors_that(names, *verbs), detail, advice, site, names)

    def _wrongly_frozen(self, update: Update) -> set[int]:
        """The ids of the trained weights under a module on which the script has set `requires_grad = False`."""
        modules = (module for _, module in self.model.stack.modules)
        marked = (module for module in modules if vars(module).get("requires_grad") is False)
        weights = (weight for module in marked for weight in self.model.weights_under(module))
        return {id(weight) for weight in weights if weight.requires_grad} & update.trained.keys()

    def _moved_entries(self, update: Update) -> list[int]:
        """The ids of weights that move where their gradient is zeroed. A changing mask is dropout, so is ignored."""
        moved = []
        before = {key: self._had_gradient.pop(key) for key in update.trained if key in self._had_gradient}
        for key in before if before and self.model.has_gradient(update.trained.values()) else ():
            weight, stack = update.trained[key], self.model.stack
            values = self._sample(key, stack.values_of(weight))
            gradient = self._sample(key, stack.gradient_of(weight))
            if values is None or gradient is None or not values.shape == gradient.shape == before[key].shape:
                continue
            mask = self._masks.setdefault(key, _MaskHistory(values, *np.zeros((2, len(values)), bool)))
            mask.was_zeroed |= before[key] & (gradient == 0)
            mask.was_kept |= gradient != 0
            mask.updates += bool(mask.was_zeroed.any())
            is_steady = mask.updates >= _UPDATES and not (mask.was_zeroed & mask.was_kept).any()
            # An entry that became 0 was pruned, not moved.
            if is_steady and (mask.was_zeroed & (values != mask.first) & (values != 0)).any():
                moved.append(key)
        return moved

    def _moved_weights(self, update: Update) -> list[int]:
        """The ids of frozen weights that move on a zero or stale gradient. That leaves out master weights."""
        frozen = [key for key, weight in update.trained.items() if not weight.requires_grad]
        for key in frozen:
            if key in update.values and key in update.gradients:
                values, gradient = now = update.values[key], update.gradients[key]
                last, self._previous[key] = self._previous.get(key, now), now
                is_old = not gradient.any() or np.array_equal(gradient, last[1])
                self._updates_moved[key] = (self._updates_moved[key] + 1) * (
                    is_old and not np.array_equal(values, last[0])
                )
        moved = [key for key in frozen if self._updates_moved[key] >= _UPDATES]
        owners = self.model.owners() if moved else {}
        return [key for key in moved if key in owners]
