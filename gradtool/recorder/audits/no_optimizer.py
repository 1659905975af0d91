"""The `no_optimizer` audit."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from gradtool.names import counted
from gradtool.recorder.audits.audit import Audit, Report, Update, at, tensors_that
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.samples import Sample, samples_of
from gradtool.recorder.hooks import events, setup
from gradtool.recorder.hooks.frames import Site, site_of_caller
from gradtool.recorder.trace.graph import LossGraph
from gradtool.training.modules import weights_of

_FEW_UPDATES, _UPDATES, _ROUNDS, _LATE = 2, 8, 16, 128
_MOST_LEFT_OUT = 2  # times the trained entries; around a prompt or an adapter there are far more


class NoOptimizer(Audit):
    """Weights get gradients but never change: a layer was replaced or unfrozen after the optimizer was created,
    layers are in a plain list, or `optimizer.step()` is never called. A backbone that is left out of the optimizer is
    not reported.

    Leaving out a backbone, a teacher or a perceptual loss is a usual way to freeze it. So a report needs a second
    sign: the optimizer holds weights that are no longer used, or never steps; the script has unfrozen the weights; or
    they are a small part, in training mode, that runs after the trained weights.
    """

    cause = "no_optimizer"
    is_kept = True  # to remember what was frozen, held or stepped
    at_every_step = ("after_backward", "at_end")

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._was_frozen: set[int] = set()
        self._was_held: set[int] = set()
        self._stepped: set[int] = set()  # the weights of the optimizers that have stepped
        self._rounds: Counter[int] = Counter()  # of gradients that each other optimizer has cleared unread
        self._waiting: tuple[dict[int, Tensor], str, Site, int] | None = None  # for one to step at last
        self._backward = Site()
        self._forget()

    def _forget(self) -> None:
        self._leaves: dict[int, Tensor] = {}  # of the latest graph, which no optimizer holds
        self._downstream: set[int] = set()
        self._first: dict[int, Sample] = {}  # of those that get gradients
        self._first_gradients: dict[int, Sample] = {}
        self._idle_updates = 0  # since a graph was seen
        self._updates: Counter[int] = Counter()  # that each has had a gradient at

    def on_graph(self, graph: LossGraph) -> None:
        held = self.model.held_by_any()
        leaves = {key: one for key, one in graph.parameters.items() if key not in held}
        if leaves.keys() - self._leaves.keys():
            self._downstream |= graph.downstream_of(self.model.held)
        self._leaves, self._idle_updates = leaves, 0

    def after_backward(self, event: events.BackwardFinished) -> None:
        if not self._stepped:
            self._backward = site_of_caller()

    def on_read(self, event: events.GradientsRead) -> Report | None:
        """Beside an optimizer that does step, as in a critic's warm-up, it is certain only later."""
        optimizer = event.owner
        if (
            not (isinstance(optimizer, Optimizer) and optimizer in self.model.optimizers)
            or self.model.was_read
        ):
            return None
        weights = weights_of([optimizer])
        if not (self._stepped.isdisjoint(weights) and self.model.has_gradient(weights.values())):
            return None
        self._rounds[id(optimizer)] += 1
        if self._rounds[id(optimizer)] == _ROUNDS:
            self._waiting = weights, f"has cleared them {_ROUNDS} times", site_of_caller(), self.model.step
        is_certain = not self._stepped or self.model.updates >= _LATE
        return self._never_stepped(*self._waiting) if self._waiting and is_certain else None

    def after_update(self, optimizer: Optimizer, has_run: bool) -> None:
        self._stepped |= weights_of([optimizer]).keys()

    def after_stretch(self) -> None:
        self._forget()

    def at_end(self, is_complete: bool) -> Report | None:
        if self._waiting:
            report = self._never_stepped(*self._waiting)
            return report and replace(report, is_certain=is_complete)
        is_training = any(model.training for model in self.model.models)
        if not (is_complete and is_training and self.model.passes >= _ROUNDS and not self._stepped):
            return None
        return self._never_stepped(
            self.model.held, f"saw {self.model.passes:,} backward passes", self._backward, None
        )

    def _never_stepped(
        self, weights: dict[int, Tensor], what: str, site: Site, step: int | None
    ) -> Report | None:
        if not (weights and self.model.are_as_at_the_start(weights)):
            return None
        advice = "Call optimizer.step(), with its parentheses, after backward. Check any condition around it."
        report = self._report(weights, f"Their optimizer {what}, and has never stepped.", advice, site)
        return replace(report, step=step)

    def before_update(self, update: Update) -> Report | None:
        self._was_held |= self.model.held_by_any()
        candidates = self.model.called_weights() | self._leaves
        self._idle_updates += 1
        if self._idle_updates > _UPDATES // 2:  # the script may want their memory back
            self._leaves = {}
        self._was_frozen |= {key for key, weight in candidates.items() if not weight.requires_grad}
        gradient_of = self.model.stack.gradient_of
        left_out = {
            key: weight
            for key, weight in candidates.items()
            if key not in self._was_held and weight.requires_grad and gradient_of(weight) is not None
        }
        self._updates.update(left_out.keys())
        due = {key: one for key, one in left_out.items() if self._updates[key] in (1, _FEW_UPDATES, _UPDATES)}
        samples = self.model.samples_of(due)
        self._first = samples | self._first
        still = {key: due[key] for key, now in samples.items() if np.array_equal(now, self._first[key])}
        gradients = samples_of({key: gradient_of(weight) for key, weight in still.items()})
        self._first_gradients = gradients | self._first_gradients
        count = max((self._updates[key] for key in still), default=0)
        # Weights that are no longer used keep their last gradient.
        is_unused = all(np.array_equal(now, self._first_gradients[key]) for key, now in gradients.items())
        if count < _FEW_UPDATES or (count == _UPDATES and is_unused):
            return None
        return self._judge(still, update, is_long=count == _UPDATES)

    def _judge(self, still: dict[int, Tensor], update: Update, *, is_long: bool) -> Report | None:
        site, model = setup.optimizers.site_of(update.optimizer), self.model
        made = "No optimizer holds them. " + (
            f"It was made{at(site)}" if at(site) else "The one in use was made earlier"
        )
        if unused := self._unused(is_long=is_long):
            detail = f"{made}, and holds {counted(unused, 'tensor')} that the model no longer uses."
            advice = (
                "Make the optimizer last: after any layer is replaced, and the model is copied or sharded."
            )
            return self._report(still, detail, advice, site)
        if not is_long:
            return None
        if unfrozen := {key: one for key, one in still.items() if key in self._was_frozen}:
            advice = "Add them with optimizer.add_param_group when they are unfrozen."
            return self._report(
                unfrozen, f"{made}, without them, and they were unfrozen later.", advice, site
            )
        owners = model.owners(still.values())
        is_training = any(owners[key].training for key in update.trained if key in owners)
        # What was loaded by itself, or trained earlier, is a fixed part of the loss.
        loaded = ({*map(id, module.parameters())} for module in setup.loads)
        fixed = setup.once_held.union(*(keys for keys in loaded if keys.isdisjoint(update.weights)))
        downstream = self._downstream - fixed
        late = {
            key: weight
            for key, weight in still.items()
            if key in downstream and not (is_training and key in owners and not owners[key].training)
        }
        trained = sum(weight.numel() for weight in model.with_gradient(model.held.values()))
        is_small = sum(weight.numel() for weight in late.values()) <= _MOST_LEFT_OUT * trained
        if not (late and is_small) or model.copies_among(late):
            return None
        advice = (
            "Give them to the optimizer. Layers in a plain list or dict need nn.ModuleList or nn.ModuleDict, and a "
            "lazily made one must exist first. If they are meant to be frozen, set requires_grad to False."
        )
        return self._report(late, f"{made}, without them.", advice, site)

    def _unused(self, *, is_long: bool) -> int:
        """How many weights the optimizers hold that are in no model, or in one that gets no gradient."""
        model, owners = self.model, self.model.owners()
        idle = {
            key
            for key, weight in model.held.items()
            if weight.requires_grad and model.stack.gradient_of(weight) is None
        }
        if len(idle) == sum(weight.requires_grad for weight in model.held.values()):
            return len(idle)
        unused = {key for key in idle if key not in owners}
        for one in model.models if is_long else ():
            weights = {id(weight) for weight in one.parameters() if weight.requires_grad}
            unused |= weights if weights <= idle else set()
        return len(unused)

    def _report(self, weights: dict[int, Tensor], detail: str, advice: str, site: Site) -> Report:
        names = self.model.names_of(weights.values())
        summary = tensors_that(
            names, "get gradients but are never updated", "gets gradients but is never updated"
        )
        return Report(summary, detail, advice, site, names)
