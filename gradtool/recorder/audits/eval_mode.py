"""The `eval_mode` audit."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import dropwhile

from torch import nn

from gradtool.names import abridged, counted
from gradtool.recorder.audits.audit import Audit, Report, Update
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.hooks import setup
from gradtool.recorder.hooks.frames import Site
from gradtool.recorder.hooks.private import BatchNorm, Dropout

_UPDATES = 10


def _has_dropout(module: nn.Module) -> bool:
    if isinstance(module, Dropout):
        return module.p > 0
    rates = (value for name, value in vars(module).items() if "dropout" in name)
    return any(type(rate) is float and rate > 0 for rate in rates)


class EvalMode(Audit):
    """A module with dropout or batch norm is trained in eval mode, usually because `model.train()` is missing after
    `from_pretrained` or an evaluation. It is only a finding if the script itself puts one part with dropout in eval
    mode.

    Only layers at or after trained weights count. If the script puts one part in eval mode, that part's batch norm is
    taken to be frozen on purpose.
    """

    cause = "eval_mode"

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._since: dict[int, int] = {}  # for each module, the update from which it has been in eval mode
        self._judged: set[object] = set()

    def before_backward(self) -> None:
        modules, updates = self.model.stack.modules, self.model.updates
        self._since = {id(one): self._since.get(id(one), updates) for _, one in modules if not one.training}

    def before_update(self, update: Update) -> Report | None:
        idle = frozenset(key for key, since in self._since.items() if self.model.updates - since >= _UPDATES)
        if not idle or (case := (idle, frozenset(update.trained))) in self._judged:
            return None
        self._judged.add(case)
        reports = (
            self._judge(part, model, update) for model in self.model.models for part in _parts(model, idle)
        )
        return next(filter(None, reports), None)

    def _judge(self, part: nn.Module, model: nn.Module, update: Update) -> Report | None:
        sites = (setup.evals.site_of(module) for module in (part, *model.modules()) if module in setup.evals)
        site = next(sites, Site())
        weights = {id(one): set(map(id, self.model.stack.weights_in(one))) for one in model.modules()}
        matrices = self.model.matrices() & update.trained.keys()
        layers = list(dropwhile(lambda module: matrices.isdisjoint(weights[id(module)]), part.modules()))
        dropouts = [module for module in layers if _has_dropout(module)]
        norms = [one for one in layers if isinstance(one, BatchNorm) and one.track_running_stats]
        norms = [one for one in norms if not one.affine or weights[id(one)] & update.trained.keys()]
        is_whole = not any(module.training for module in model.modules() if weights[id(module)])
        if not (is_whole or (part in setup.evals and site.library)):
            norms = []
        if any(module.training for module in (*dropouts, *norms)) or not (dropouts or norms):
            return None
        wanted = set(map(id, (*dropouts, *norms)))
        names = [name for name, module in self.model.stack.modules if id(module) in wanted]
        effects = ["dropout is off"] * bool(dropouts) + ["batch norm keeps its old statistics"] * bool(norms)
        return Report(
            f"{type(part).__name__} is trained in eval mode",
            f"For {_UPDATES} updates in a row, {' and '.join(effects)} in {counted(len(names), 'module')}: "
            f"{abridged(names)}.",
            "Call model.train() before training, and again after each evaluation. from_pretrained gives a model in "
            "eval mode. To train without dropout, set its rate to 0.",
            site if site != Site() else self.model.site_of_forward(),
            is_certain=is_whole or part not in setup.evals or bool(site.library),
        )


def _parts(module: nn.Module, idle: frozenset[int]) -> Iterator[nn.Module]:
    """The outermost modules that are in eval mode."""
    if id(module) in idle:
        yield module
    else:
        for child in module.children():
            yield from _parts(child, idle)
