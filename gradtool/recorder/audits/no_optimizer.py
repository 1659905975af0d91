"""The `no_optimizer` audit."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from gradtool.names import counted
from gradtool.recorder.audits.audit import Audit, Report, Update, tensors_that
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.samples import Sample, samples_of
from gradtool.recorder.hooks import events, setup
from gradtool.recorder.hooks.frames import Site, site_of_caller
from gradtool.recorder.trace.graph import LossGraph
from gradtool.report.origin import shown_path
from gradtool.training.modules import weights_of

# Updates that leave a weight unchanged before a report: if the optimizer holds unused weights, and otherwise.
_FEW_UPDATES, _UPDATES = 2, 8
_PASSES = 16  # backward passes whose gradients an optimizer never uses, before a report
_WARMUP_UPDATES = 128  # that one optimizer may wait for another, as in a critic's warm-up
_MAX_LEFT_OUT = 2  # times the trained entries; the frozen model around a prompt or an adapter has far more


class NoOptimizer(Audit):
    """Weights get gradients but never change: a layer was replaced or unfrozen after the optimizer was created,
    layers are in a plain list, or `optimizer.step()` is never called. A backbone that is left out of the optimizer is
    not reported.

    Leaving out a backbone, a teacher or a perceptual loss is a usual way to freeze it. So a report needs a second
    sign: the optimizer holds weights that are no longer used, or never steps; the script has unfrozen the weights; or
    they are a small part, in training mode, that runs after the trained weights.
    """

    cause = "no_optimizer"
    keeps_state = True  # to remember what was frozen, held or stepped
    at_every_step = ("after_backward", "at_end")

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._was_frozen: set[int] = set()
        self._was_optimized: set[int] = set()
        self._stepped: set[int] = set()  # ids of the weights whose optimizer has stepped
        self._unused_clears: Counter[int] = Counter()  # by optimizer id: zero_grad calls with no step so far
        # The arguments of `_never_stepped`.
        self._suspect: tuple[dict[int, Tensor], str, Site, int] | None = None
        self._backward_site = Site()
        self._reset_window()

    def _reset_window(self) -> None:
        self._leaves: dict[int, Tensor] = {}  # the latest graph's weights that no optimizer holds
        self._downstream: set[int] = set()  # ids of the weights that run after optimized ones
        self._first_values: dict[int, Sample] = {}
        self._first_gradients: dict[int, Sample] = {}
        self._updates_since_graph = 0
        self._updates_with_gradient: Counter[int] = Counter()  # by weight id

    def on_graph(self, graph: LossGraph) -> None:
        optimized = self.model.ids_in_any_optimizer()
        leaves = {key: weight for key, weight in graph.parameters.items() if key not in optimized}
        if leaves.keys() - self._leaves.keys():
            self._downstream |= graph.downstream_of(self.model.optimized_weights)
        self._leaves, self._updates_since_graph = leaves, 0

    def after_backward(self, event: events.BackwardFinished) -> None:
        if not self._stepped:
            self._backward_site = site_of_caller()

    def on_read(self, event: events.GradientsRead) -> Report | None:
        """Reports an optimizer that keeps clearing gradients and never steps."""
        optimizer = event.owner
        if not isinstance(optimizer, Optimizer) or optimizer not in self.model.optimizers:
            return None
        weights = weights_of([optimizer])
        is_unused = not self.model.script_read_gradients and self._stepped.isdisjoint(weights)
        if not (is_unused and self.model.has_gradient(weights.values())):
            return None
        self._unused_clears[id(optimizer)] += 1
        if self._unused_clears[id(optimizer)] == _PASSES:
            seen = f"has cleared the gradients {_PASSES} times"
            self._suspect = weights, seen, site_of_caller(), self.model.step
        is_certain = not self._stepped or self.model.updates >= _WARMUP_UPDATES
        return self._never_stepped(*self._suspect) if self._suspect and is_certain else None

    def after_update(self, optimizer: Optimizer, has_run: bool) -> None:
        self._stepped |= weights_of([optimizer]).keys()

    def after_window(self) -> None:
        self._reset_window()

    def at_end(self, is_complete: bool) -> Report | None:
        if self._suspect:
            report = self._never_stepped(*self._suspect)
            return report and replace(report, is_certain=is_complete)
        is_training = any(model.training for model in self.model.models)
        if not (is_complete and is_training and self.model.passes >= _PASSES and not self._stepped):
            return None
        seen = f"saw {self.model.passes:,} backward passes"
        return self._never_stepped(self.model.optimized_weights, seen, self._backward_site, None)

    def _never_stepped(
        self, weights: dict[int, Tensor], seen: str, site: Site, step: int | None
    ) -> Report | None:
        if not (weights and self.model.are_unchanged(weights)):
            return None
        advice = "Call optimizer.step(), with its parentheses, after backward. Check any condition around it."
        report = self._report(weights, f"Their optimizer {seen}, and has never stepped.", advice, site)
        return replace(report, step=step)

    def before_update(self, update: Update) -> Report | None:
        self._was_optimized |= self.model.ids_in_any_optimizer()
        candidates = self.model.called_weights() | self._leaves
        self._updates_since_graph += 1
        if self._updates_since_graph > _UPDATES // 2:  # do not keep a deleted model alive
            self._leaves = {}
        self._was_frozen |= {key for key, weight in candidates.items() if not weight.requires_grad}
        gradient_of = self.model.stack.gradient_of
        left_out = {
            key: weight
            for key, weight in candidates.items()
            if key not in self._was_optimized and weight.requires_grad and gradient_of(weight) is not None
        }
        counts = self._updates_with_gradient
        counts.update(left_out.keys())
        due = {key: weight for key, weight in left_out.items() if counts[key] in (1, _FEW_UPDATES, _UPDATES)}
        samples = self.model.samples_of(due)
        first = self._first_values = samples | self._first_values
        unchanged = {key: due[key] for key, now in samples.items() if np.array_equal(now, first[key])}
        gradients = samples_of({key: gradient_of(weight) for key, weight in unchanged.items()})
        self._first_gradients = gradients | self._first_gradients
        count = max((counts[key] for key in unchanged), default=0)
        # Weights that are no longer used keep their last gradient.
        is_unused = all(np.array_equal(now, self._first_gradients[key]) for key, now in gradients.items())
        if count < _FEW_UPDATES or (count == _UPDATES and is_unused):
            return None
        return self._explain(unchanged, update, is_long=count == _UPDATES)

    def _explain(self, unchanged: dict[int, Tensor], update: Update, *, is_long: bool) -> Report | None:
        """Reports weights that never change, if there is a second sign of a mistake. Some signs need `is_long`."""
        site, model = setup.optimizers.site_of(update.optimizer), self.model
        place = f"at {shown_path(site.line[0])}:{site.line[1]}" if site.line else "earlier"
        created = f"No optimizer holds them. The optimizer in use was created {place}"
        if unused := self._count_unused(is_long=is_long):
            detail = f"{created}, and holds {counted(unused, 'tensor')} that the model no longer uses."
            advice = "Create the optimizer last: after you replace layers, and copy or shard the model."
            return self._report(unchanged, detail, advice, site)
        if not is_long:
            return None
        if unfrozen := {key: weight for key, weight in unchanged.items() if key in self._was_frozen}:
            detail = f"{created}, without them, and they were unfrozen later."
            advice = "Add them with optimizer.add_param_group when you unfreeze them."
            return self._report(unfrozen, detail, advice, site)
        owners = model.owners(unchanged.values())
        is_training = any(owners[key].training for key in update.trained if key in owners)
        # A module that was loaded separately, or trained earlier, is a fixed part of the loss.
        loaded = ({*map(id, module.parameters())} for module in setup.loads)
        fixed = setup.once_held.union(*(keys for keys in loaded if keys.isdisjoint(update.weights)))
        downstream = self._downstream - fixed
        left_out = {
            key: weight
            for key, weight in unchanged.items()
            if key in downstream and not (is_training and key in owners and not owners[key].training)
        }
        trained = sum(weight.numel() for weight in model.with_gradient(model.optimized_weights.values()))
        is_small = sum(weight.numel() for weight in left_out.values()) <= _MAX_LEFT_OUT * trained
        if not (left_out and is_small) or model.copies_among(left_out):
            return None
        advice = (
            "Pass them to the optimizer. Layers in a plain list or dict need nn.ModuleList or nn.ModuleDict, and a "
            "lazy layer must be built before the optimizer. If they are meant to be frozen, set requires_grad to False."
        )
        return self._report(left_out, f"{created}, without them.", advice, site)

    def _count_unused(self, *, is_long: bool) -> int:
        """Counts the optimizers' weights that belong to no model, or to a model that gets no gradient."""
        owners, weights = self.model.owners(), self.model.optimized_weights
        trainable = {key for key, weight in weights.items() if weight.requires_grad}
        idle = {key for key in trainable if self.model.stack.gradient_of(weights[key]) is None}
        if idle == trainable:
            return len(idle)
        unused = idle - owners.keys()
        for model in self.model.models if is_long else ():
            keys = {id(weight) for weight in model.parameters() if weight.requires_grad}
            unused |= keys if keys <= idle else set()
        return len(unused)

    def _report(self, weights: dict[int, Tensor], detail: str, advice: str, site: Site) -> Report:
        names = self.model.names_of(weights.values())
        verbs = "get gradients but are never updated", "gets gradients but is never updated"
        return Report(tensors_that(names, *verbs), detail, advice, site, names)
