"""The `no_gradient` audit."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradtool.engines.summary_table import NUMEL, ZEROS
from gradtool.layers.grouping import is_in_an_expert
from gradtool.recorder.audits.audit import Audit, Report, Update, tensors_that
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.samples import Sample
from gradtool.recorder.events import Measurement
from gradtool.recorder.hooks import events, private
from gradtool.recorder.hooks.frames import Site, is_in_gradless_checkpoint, site_of_caller
from gradtool.recorder.trace.graph import LossGraph, leaves_under, operation_of
from gradtool.recorder.trace.nests import tensors_in

# Updates in a row before a report: with no gradient, with a gradient of 0, and with no gradient for any weight.
# A gradient of 0 needs more, since a zero-initialised layer blocks gradients until it has been updated.
_UPDATES, _ZERO_UPDATES, _EMPTY_UPDATES = 8, 12, 3
_ROUNDINGS = {"Sign", "Sgn", "Round", "Floor", "Ceil", "Trunc"}
_USUALLY_UNTRAINED = re.compile(r"(?i)pooler|target|teacher|(?<![a-z])ema(?![a-z])")
_DETACH_FIX = (
    "Look for .detach(), .data, .item(), torch.tensor(), numpy or an argmax between them and the loss."
)
_REASONS = {  # the detail and advice for each, the most certain first
    "checkpoint": (
        "They run in a reentrant checkpoint none of whose inputs requires a gradient, so backward skips it.",
        "Pass use_reentrant=False, or call model.enable_input_require_grads().",
    ),
    "rounded": (
        "They reach the loss only through round, sign or floor, whose gradient is 0.",
        "Use a straight-through estimator, as in x + (x.round() - x).detach().",
    ),
    "cut": (
        "They are used in the forward pass, but no gradient reaches them or any layer before them.",
        _DETACH_FIX,
    ),
    "no_grad": (
        "They are used under torch.no_grad().",
        "Remove the no_grad. If they are meant to be frozen, set requires_grad to False.",
    ),
    "unused": (
        "They are used in the forward pass, but autograd does not connect their result to the loss.",
        _DETACH_FIX,
    ),
}


class NoGradient(Audit):
    """Weights that an optimizer holds are run but get no gradient: after a `detach()`, behind `round` or `sign`, or
    in a reentrant checkpoint behind frozen layers. It is only a finding under `no_grad`, for an unused branch, or for
    other gradients of 0.

    It is certain if no earlier weight gets a gradient either, and trained modules run later. A module is ignored if
    it is never called, is in eval mode, or looks like a target network: a copy of a trained module, or changed by
    other means.
    """

    cause = "no_gradient"

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        # The sets and dicts hold weight ids.
        self._with_gradient: set[int] = set()  # have had one since they last missed one
        self._zero: set[int] = set()  # gradient measured as 0 since their last update
        self._nonzero: set[int] = set()
        self._missed_updates: Counter[int] = Counter()  # in a row
        self._last_run: dict[int, tuple[str, Site]] = {}  # a key of _REASONS, and the line that used them
        self._unfollowed: set[int] = set()  # no trained module has run after theirs
        self._in_graph: set[int] = set()  # used only where a framework fills missing gradients with zeros
        self._first_values: dict[int, Sample] = {}
        self._cut_nodes: set[Any] = set()  # autograd nodes of this forward pass with no trained weight below
        self._empty_backward: Site | None = None  # the last backward call, if it gave no weight a gradient
        self._empty_updates = 0

    def after_module(self, module: nn.Module, args: Any, result: Any) -> None:
        keys = list(map(id, self.model.stack.weights_in(module)))
        if self._cut_nodes and not self._with_gradient.isdisjoint(keys):
            self._unfollowed = set()
        missing = [key for key in keys if key in self._missed_updates]
        outputs = tensors_in(result) if missing else []
        if not any(output.numel() for output in outputs) or not (module.training or torch.is_grad_enabled()):
            return
        if not torch.is_grad_enabled():
            reason = "checkpoint" if is_in_gradless_checkpoint() else "no_grad"
        else:
            seen = set(self._cut_nodes)
            leaves = (leaf for output in outputs for leaf in leaves_under(output.grad_fn, seen))
            weights = (weight for leaf in leaves for weight in self.model.stack.weights_in(leaf))
            reason = "unused" if any(id(weight) in self._with_gradient for weight in weights) else "cut"
            self._cut_nodes = seen if reason == "cut" else self._cut_nodes
            self._unfollowed.update(missing)
        self._last_run |= dict.fromkeys(missing, (reason, site_of_caller()))

    def on_graph(self, graph: LossGraph) -> None:
        """Notes the weights behind a rounding operation, and the first weights of a compiled function.

        A compiled function is one node, so its weights count as cut off only if no earlier weight gets a gradient.
        """
        self._cut_nodes, stack = set(), self.model.stack
        if stack.moves_gradients:
            for leaf in graph.leaves.values():
                self._in_graph.update(map(id, stack.weights_in(leaf)))
        missing = self._missed_updates.keys()
        if missing and (roundings := {node for node in graph.nodes if operation_of(node) in _ROUNDINGS}):
            reached = {id(leaf) for root in graph.roots for leaf in leaves_under(root, roundings)}
            for key in graph.leaves.keys() & missing - reached:
                site = self._last_run[key][1] if key in self._last_run else self.model.site_of_forward()
                self._last_run[key] = "rounded", site
        for key in (id(weight) for weight in stack.weights.values() if weight.requires_grad):
            if key not in self._missed_updates:
                return
            if any(operation_of(node) == "CompiledFunction" for node in graph.users_of(key)):
                self._last_run[key] = "cut", self.model.site_of_forward()

    def after_backward(self, event: events.BackwardFinished) -> None:
        model = self.model
        is_empty = not (
            model.with_gradient(model.stack.weights.values())
            or model.with_gradient(model.called_weights().values())
        )
        self._empty_backward = site_of_caller() if is_empty and not model.stack.owns_update else None

    def on_measurement(self, measurement: Measurement) -> None:
        figures, stack = measurement.whole or measurement.figures, self.model.stack
        zeros, sizes = figures.table.rows[:, ZEROS], figures.table.rows[:, NUMEL]
        # If all are 0, the batch may just have nothing to learn. A single shard proves nothing.
        is_zero = (zeros == sizes) & (zeros < sizes).any() & bool(measurement.whole or not stack.is_sharded)
        for name, flag in zip(figures.layout.names, is_zero, strict=True):
            if (weight := stack.weights.get(name)) is None:
                continue
            is_dead = flag and not (is_in_an_expert(name) or private.gradient_hooks(weight))
            (self._zero if is_dead else self._nonzero).add(id(weight))

    def before_update(self, update: Update) -> Report | None:
        weights = {key: weight for key, weight in update.weights.items() if weight.requires_grad}
        got = self._nonzero | (update.trained.keys() - self._zero)
        self._nonzero, self._zero = self._nonzero - weights.keys(), self._zero - weights.keys()
        self._with_gradient |= got
        for key, weight in weights.items():
            if key in got:
                self._missed_updates.pop(key, None)
            elif self._is_disconnected(weight) or all(update.learning_rates):
                self._with_gradient.discard(key)
                self._missed_updates[key] += 1
        if new := {key: weight for key, weight in weights.items() if key not in self._first_values}:
            self._first_values |= dict.fromkeys(new, np.zeros(0)) | self.model.samples_of(new)
        backward = self._empty_backward
        self._empty_updates = self._empty_updates + 1 if backward and weights and not update.trained else 0
        if backward and self._empty_updates >= _EMPTY_UPDATES and not self._runs_in_checkpoint():
            detail = "The loss is not connected to any weight, so the optimizer's steps change nothing."
            return self._report(list(weights.values()), (detail, _DETACH_FIX), backward)
        missing = {
            key: weight
            for key, weight in weights.items()
            if key in self._last_run
            and self._missed_updates[key] == (_UPDATES if self._is_disconnected(weight) else _ZERO_UPDATES)
        }
        return self._explain(missing) if missing else None

    def _is_disconnected(self, weight: Tensor) -> bool:
        """Whether the weight got no gradient at all, as opposed to a gradient of 0."""
        is_filled_in = bool(self._in_graph) and id(weight) not in self._in_graph
        return is_filled_in or self.model.stack.gradient_of(weight) is None

    def _runs_in_checkpoint(self) -> bool:
        return any(reason == "checkpoint" for reason, _ in self._last_run.values())

    def _explain(self, missing: dict[int, Tensor]) -> Report | None:
        """Reports the weights that have missed their gradients, except those that are probably not meant to train."""
        owners, first = self.model.owners(), self._first_values
        trained = self._with_gradient
        is_training = not trained or any(owners[key].training for key in trained if key in owners)
        copies, matrices = self.model.copies_among(missing), self.model.matrices()
        names = {id(weight): name for name, weight in self.model.stack.weights.items()}
        suspects = [
            key
            for key, values in self.model.samples_of(missing).items()
            if np.array_equal(values, first[key]) or self.model.stack.gradient_of(missing[key]) is not None
            if key in owners and (owners[key].training or not is_training)
            if not (_USUALLY_UNTRAINED.search(names.get(key, "")) or is_in_an_expert(names.get(key, "")))
        ]
        for reason, message in _REASONS.items():
            keys = [key for key in suspects if self._last_run[key][0] == reason]
            if any(key in matrices and key not in copies for key in keys):
                is_zero = not any(self._is_disconnected(missing[key]) for key in keys)
                if is_zero and reason != "rounded" and self.model.updates > _ZERO_UPDATES:
                    return None  # dead units, not a wiring bug
                is_followed = not trained or not self._unfollowed.issuperset(keys)
                is_detached = reason == "cut" and is_followed and not is_zero
                is_certain = is_detached or reason in ("checkpoint", "rounded")
                _, site = self._last_run[keys[-1]]
                return self._report([missing[key] for key in keys], message, site, is_certain)
        return None

    def _report(
        self, weights: list[Tensor], message: tuple[str, str], site: Site, is_certain: bool = True
    ) -> Report:
        names = self.model.names_of(weights)
        summary = tensors_that(names, "in the optimizer get no gradient", "in the optimizer gets no gradient")
        return Report(summary, *message, site, names, is_certain)
