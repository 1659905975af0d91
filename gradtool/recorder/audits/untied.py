"""The `untied` audit."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np
from torch import Tensor, nn

from gradtool.recorder.audits.audit import Audit, Report, Update
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.samples import is_random_like, sample_of
from gradtool.recorder.hooks import setup
from gradtool.recorder.hooks.frames import Site
from gradtool.training import live

_Pair = tuple[Tensor | None, Tensor | None]


def _trained_at(model: nn.Module, path: str) -> Tensor | None:
    """PEFT puts the copy that it trains within the module of that name."""
    owner, _, leaf = path.rpartition(".")
    module = dict(model.named_modules(remove_duplicate=False)).get(owner)
    weights = module.named_parameters() if module is not None else ()
    trained = [one for name, one in weights if one.requires_grad and name.rpartition(".")[2] == leaf]
    return trained[0] if len(trained) == 1 else None


class Untied(Audit):
    """Two weights that were tied, or that the model's config ties, are trained separately. Usually `to_empty` or
    `load_state_dict(assign=True)` has separated a head from its embedding. It is only a finding if the head merely
    starts as a copy of the embedding.
    """

    cause = "untied"

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._seen: set[int] = set()  # the optimizers

    def before_update(self, update: Update) -> Report | None:
        if id(update.optimizer) in self._seen:
            return None
        self._seen.add(id(update.optimizer))
        held = self.model.held
        for (one, other), why, site, is_certain in self._ties():
            if one is None or other is None or not (id(one) in update.trained or id(other) in update.trained):
                continue
            parts = (live.local(self.model.stack.values_of(weight)) for weight in (one, other))
            is_apart = one is not other and len({part.data_ptr() for part in parts}) > 1
            if (
                is_apart
                and id(one) in held
                and id(other) in held
                and one.requires_grad
                and other.requires_grad
            ):
                names = self.model.names_of((one, other))
                advice = (
                    "Tie them again, by model.tie_weights() or head.weight = embedding.weight, after to_empty, "
                    "loading or resizing, and before the optimizer is made. Shard them in one group."
                )
                site = site if site.user else setup.optimizers.site_of(update.optimizer)
                return Report("2 tied weights are trained apart", why, advice, site, names, is_certain)
        return None

    def _ties(self) -> Iterator[tuple[_Pair, str, Site, bool]]:
        modules = [module for _, module in self.model.stack.modules]
        for module in modules:
            settings = vars(module)
            if getattr(settings.get("config"), "tie_word_embeddings", False):
                for paths in settings.get("all_tied_weights_keys", {}).items():
                    one, other = (_trained_at(module, path) for path in paths)
                    yield (
                        (one, other),
                        "The model's config ties them, but they are two tensors.",
                        Site(),
                        True,
                    )
        for tie in setup.ties:
            why = "They were one tensor when the model was built, and are two now."
            yield (tie.first.weight, tie.second.weight), why, tie.site, True
        undone = {id(slot.weight) for tie in setup.undone_ties for slot in tie[:2]}
        tables, heads = (
            [one for module in modules if isinstance(module, kind) for one in module.parameters(False)]
            for kind in (nn.Embedding, nn.Linear)
        )
        for table, head in product(tables, heads):
            if table.shape == head.shape and id(head) not in undone and _is_copy(table, head):
                why = (
                    "They begin with the same values, as if they were meant to be tied, but are two tensors."
                )
                yield (table, head), why, Site(), False


def _is_copy(one: Tensor, other: Tensor) -> bool:
    values, others = sample_of(one), sample_of(other)
    return (
        values is not None
        and others is not None
        and is_random_like(values)
        and np.array_equal(values, others)
    )
