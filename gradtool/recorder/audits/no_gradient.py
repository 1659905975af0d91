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
from gradtool.recorder.hooks.frames import Site, is_in_cut_checkpoint, site_of_caller
from gradtool.recorder.trace.graph import LossGraph, leaves_under, operation_of
from gradtool.recorder.trace.nests import tensors_in

# In a row. A gradient of 0 needs more, since it passes a layer that starts at 0 only once that has moved.
_UPDATES, _ZERO_UPDATES, _EMPTY_UPDATES = 8, 12, 3
_ROUNDINGS = {"Sign", "Sgn", "Round", "Floor", "Ceil", "Trunc"}
_USUAL = re.compile(r"(?i)pooler|target|teacher|(?<![a-z])ema(?![a-z])")  # they are meant to get none
_DETACH_FIX = (
    "Look for .detach(), .data, .item(), torch.tensor(), numpy or an argmax between them and the loss."
)
_WORDS = {  # by how the module ran, the most certain first
    "checkpoint": (
        "They run in a reentrant checkpoint none of whose inputs requires a gradient, so backward skips it.",
        "Pass use_reentrant=False, or call model.enable_input_require_grads().",
    ),
    "rounded": (
        "They reach the loss only through round, sign or floor, whose gradient is 0.",
        "Use a straight-through estimator, as in x + (x.round() - x).detach().",
    ),
    "cut": ("They are run, but no gradient comes back to them or to anything before them.", _DETACH_FIX),
    "no_grad": (
        "They are run under no_grad.",
        "Remove the no_grad. If they are meant to be frozen, set requires_grad to False.",
    ),
    "beside": ("They are run, but the loss does not depend on their result through autograd.", _DETACH_FIX),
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
        self._live: set[int] = set()  # the weights that have had a gradient since their last miss
        self._zero: set[int] = set()  # whose gradient was measured as 0
        self._misses: Counter[int] = Counter()  # updates in a row
        self._runs: dict[int, tuple[str, Site]] = {}  # how and where each that missed was last run
        self._cut_nodes: set[Any] = set()  # of this forward pass
        self._unfollowed: set[int] = set()  # those of them after which no trained module has run
        self._reached: set[int] = set()  # by a graph, where a library gives the others zeros
        self._first_values: dict[int, Sample] = {}
        self._got: set[int] = set()  # a gradient, since their last update
        self._backward: Site | None = None  # the last, if it left no weight at all a gradient
        self._empty_updates = 0

    def after_module(self, module: nn.Module, args: Any, result: Any) -> None:
        keys = list(map(id, self.model.stack.weights_in(module)))
        if self._cut_nodes and not self._live.isdisjoint(keys):
            self._unfollowed = set()
        own = [key for key in keys if key in self._misses]
        outputs = tensors_in(result) if own else []
        if not any(output.numel() for output in outputs) or not (module.training or torch.is_grad_enabled()):
            return
        if not torch.is_grad_enabled():
            how = "checkpoint" if is_in_cut_checkpoint() else "no_grad"
        else:
            seen = set(self._cut_nodes)
            leaves = (leaf for output in outputs for leaf in leaves_under(output.grad_fn, seen))
            weights = (weight for leaf in leaves for weight in self.model.stack.weights_in(leaf))
            how = "beside" if any(id(weight) in self._live for weight in weights) else "cut"
            self._cut_nodes = seen if how == "cut" else self._cut_nodes
            self._unfollowed.update(own)
        self._runs |= dict.fromkeys(own, (how, site_of_caller()))

    def on_graph(self, graph: LossGraph) -> None:
        """Of a compiled function, only the weights that it takes are known. They are cut off if they come first."""
        self._cut_nodes, stack = set(), self.model.stack
        if stack.takes_gradients:
            self._reached |= {
                id(weight) for leaf in graph.leaves.values() for weight in stack.weights_in(leaf)
            }
        if self._misses and (roundings := {node for node in graph.nodes if operation_of(node) in _ROUNDINGS}):
            reached = {id(leaf) for root in graph.roots for leaf in leaves_under(root, roundings)}
            for key in graph.leaves.keys() & self._misses.keys() - reached:
                self._runs[key] = (
                    "rounded",
                    self._runs[key][1] if key in self._runs else self.model.site_of_forward(),
                )
        for key in (id(weight) for weight in self.model.stack.weights.values() if weight.requires_grad):
            if key not in self._misses:
                return
            if any(operation_of(node) == "CompiledFunction" for node in graph.users_of(key)):
                self._runs[key] = "cut", self.model.site_of_forward()

    def after_backward(self, event: events.BackwardFinished) -> None:
        model = self.model
        is_empty = not (
            model.with_gradient(model.stack.weights.values())
            or model.with_gradient(model.called_weights().values())
        )
        self._backward = site_of_caller() if is_empty and not model.stack.owns_update else None

    def on_measurement(self, measurement: Measurement) -> None:
        figures, stack = measurement.whole or measurement.figures, self.model.stack
        zeros, sizes = figures.table.rows[:, ZEROS], figures.table.rows[:, NUMEL]
        # With no gradient anywhere there may be nothing to learn from the batch, and one shard says little.
        is_zero = (zeros == sizes) & (zeros < sizes).any() & bool(measurement.whole or not stack.is_sharded)
        for name, flag in zip(figures.layout.names, is_zero, strict=True):
            if (weight := stack.weights.get(name)) is None:
                continue
            is_dead = flag and not (is_in_an_expert(name) or private.gradient_hooks(weight))
            (self._zero if is_dead else self._got).add(id(weight))

    def before_update(self, update: Update) -> Report | None:
        weights = {key: weight for key, weight in update.weights.items() if weight.requires_grad}
        got = self._got | (update.trained.keys() - self._zero)
        self._got, self._zero = self._got - weights.keys(), self._zero - weights.keys()
        self._live |= got
        for key, weight in weights.items():
            if key in got:
                self._misses.pop(key, None)
            elif self._has_none(weight) or all(update.rates):
                self._live.discard(key)
                self._misses[key] += 1
        if new := {key: weight for key, weight in weights.items() if key not in self._first_values}:
            self._first_values |= dict.fromkeys(new, np.zeros(0)) | self.model.samples_of(new)
        self._empty_updates = (self._empty_updates + 1) * bool(
            self._backward and weights and not update.trained
        )
        if self._backward and self._empty_updates >= _EMPTY_UPDATES and not self._runs_in_checkpoint():
            detail = "The loss is not connected to any weight, so the optimizer's steps change nothing."
            return self._report(list(weights.values()), (detail, _DETACH_FIX), self._backward)
        dead = {
            key: weight
            for key, weight in weights.items()
            if key in self._runs
            and self._misses[key] == (_UPDATES if self._has_none(weight) else _ZERO_UPDATES)
        }
        return self._judge(dead) if dead else None

    def _has_none(self, weight: Tensor) -> bool:
        """Of one that got no gradient, or one of 0."""
        return self.model.stack.gradient_of(weight) is None or bool(
            self._reached and id(weight) not in self._reached
        )

    def _runs_in_checkpoint(self) -> bool:
        return any(how == "checkpoint" for how, _ in self._runs.values())

    def _judge(self, dead: dict[int, Tensor]) -> Report | None:
        owners, first = self.model.owners(), self._first_values
        is_training = any(owners[key].training for key in self._live if key in owners) or not self._live
        copies, matrices = self.model.copies_among(dead), self.model.matrices()
        names = {id(weight): name for name, weight in self.model.stack.weights.items()}
        kept = [
            key
            for key, values in self.model.samples_of(dead).items()
            if np.array_equal(values, first[key]) or self.model.stack.gradient_of(dead[key]) is not None
            if key in owners and (owners[key].training or not is_training)
            if not (_USUAL.search(names.get(key, "")) or is_in_an_expert(names.get(key, "")))
        ]
        for how, words in _WORDS.items():
            keys = [key for key in kept if self._runs[key][0] == how]
            if any(key in matrices and key not in copies for key in keys):
                is_zero = not any(self._has_none(dead[key]) for key in keys)
                if is_zero and how != "rounded" and self.model.updates > _ZERO_UPDATES:
                    return None  # their units have died
                is_followed = not self._live or not self._unfollowed.issuperset(keys)
                is_certain = how in ("checkpoint", "rounded") or (
                    how == "cut" and is_followed and not is_zero
                )
                return self._report([dead[key] for key in keys], words, self._runs[keys[-1]][1], is_certain)
        return None

    def _report(
        self, weights: list[Tensor], words: tuple[str, str], site: Site, is_certain: bool = True
    ) -> Report:
        names = self.model.names_of(weights)
        summary = tensors_that(names, "in the optimizer get no gradient", "in the optimizer gets no gradient")
        return Report(summary, *words, site, names, is_certain)
