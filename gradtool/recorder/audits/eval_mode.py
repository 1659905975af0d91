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

_UPDATES = 10  # in a row in eval mode, before a report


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
        self._eval_since: dict[int, int] = {}  # by module id, the update at which it entered eval mode
        self._checked: set[object] = set()  # combinations of modules in eval mode and trained weights

    def before_backward(self) -> None:
        in_eval = (id(module) for _, module in self.model.stack.modules if not module.training)
        self._eval_since = {key: self._eval_since.get(key, self.model.updates) for key in in_eval}

    def before_update(self, update: Update) -> Report | None:
        latest = self.model.updates - _UPDATES
        in_eval = frozenset(key for key, since in self._eval_since.items() if since <= latest)
        if not in_eval or (case := (in_eval, frozenset(update.trained))) in self._checked:
            return None
        self._checked.add(case)
        parts = ((part, model) for model in self.model.models for part in _outermost(model, in_eval))
        return next(filter(None, (self._check_part(part, model, update) for part, model in parts)), None)

    def _check_part(self, part: nn.Module, model: nn.Module, update: Update) -> Report | None:
        sites = (setup.evals.site_of(module) for module in (part, *model.modules()) if module in setup.evals)
        site = next(sites, Site())
        weights = {id(layer): set(map(id, self.model.stack.weights_in(layer))) for layer in model.modules()}
        matrices = self.model.matrices() & update.trained.keys()
        layers = list(dropwhile(lambda layer: matrices.isdisjoint(weights[id(layer)]), part.modules()))
        dropouts = [layer for layer in layers if _has_dropout(layer)]
        norms = [layer for layer in layers if isinstance(layer, BatchNorm) and layer.track_running_stats]
        norms = [norm for norm in norms if not norm.affine or weights[id(norm)] & update.trained.keys()]
        is_whole_model = not any(layer.training for layer in model.modules() if weights[id(layer)])
        if not (is_whole_model or (part in setup.evals and site.library)):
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
            is_certain=is_whole_model or part not in setup.evals or bool(site.library),
        )


def _outermost(module: nn.Module, in_eval: frozenset[int]) -> Iterator[nn.Module]:
    """Yields the outermost modules whose ids are in `in_eval`."""
    if id(module) in in_eval:
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, in_eval)
