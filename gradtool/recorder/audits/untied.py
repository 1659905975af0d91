"""The `untied` audit."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np
from torch import Tensor, nn

from gradtool.recorder.audits.audit import Audit, Report, Update
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.audits.samples import is_distinctive, sample_of
from gradtool.recorder.hooks import setup
from gradtool.recorder.hooks.frames import Site
from gradtool.training import live

_ADVICE = (
    "Tie them again with model.tie_weights() or head.weight = embedding.weight: after to_empty, loading or "
    "resizing, and before you create the optimizer. Under FSDP, shard them in one group."
)


def _trained_at(model: nn.Module, path: str) -> Tensor | None:
    """The trained weight of this name. PEFT nests the copy that it trains inside the named module."""
    owner, _, leaf = path.rpartition(".")
    module = dict(model.named_modules(remove_duplicate=False)).get(owner)
    weights = module.named_parameters() if module is not None else ()
    trained = [weight for name, weight in weights if weight.requires_grad and name.rpartition(".")[2] == leaf]
    return trained[0] if len(trained) == 1 else None


class Untied(Audit):
    """Two weights that were tied, or that the model's config ties, are trained separately. Usually `to_empty` or
    `load_state_dict(assign=True)` has separated a head from its embedding. It is only a finding if the head merely
    starts as a copy of the embedding.
    """

    cause = "untied"

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._seen: set[int] = set()  # optimizer ids

    def before_update(self, update: Update) -> Report | None:
        if id(update.optimizer) in self._seen:
            return None
        self._seen.add(id(update.optimizer))
        optimized = self.model.optimized_weights
        for first, second, detail, site, is_certain in self._ties():
            if first is None or second is None or update.trained.keys().isdisjoint((id(first), id(second))):
                continue
            pair = first, second
            addresses = {live.local(self.model.stack.values_of(weight)).data_ptr() for weight in pair}
            if len(addresses) > 1 and all(
                id(weight) in optimized and weight.requires_grad for weight in pair
            ):
                site = site if site.user else setup.optimizers.site_of(update.optimizer)
                names = self.model.names_of(pair)
                return Report(
                    "2 tied weights are trained separately", detail, _ADVICE, site, names, is_certain
                )
        return None

    def _ties(self) -> Iterator[tuple[Tensor | None, Tensor | None, str, Site, bool]]:
        """Yields each two weights that should be tied, with the evidence, its line, and whether the tie is certain."""
        modules = [module for _, module in self.model.stack.modules]
        for module in modules:
            if getattr(vars(module).get("config"), "tie_word_embeddings", False):
                for first, second in vars(module).get("all_tied_weights_keys", {}).items():
                    detail = "The model's config ties them, but they are two tensors."
                    yield _trained_at(module, first), _trained_at(module, second), detail, Site(), True
        for tie in setup.ties:
            detail = "They were one tensor when the model was built, and are two now."
            yield tie.first.weight, tie.second.weight, detail, tie.site, True
        untied_on_purpose = {id(slot.weight) for tie in setup.undone_ties for slot in tie[:2]}
        tables, heads = (
            [weight for module in modules if isinstance(module, kind) for weight in module.parameters(False)]
            for kind in (nn.Embedding, nn.Linear)
        )
        for table, head in product(tables, heads):
            if table.shape == head.shape and id(head) not in untied_on_purpose and _is_copy(table, head):
                detail = "They start with the same values, as if meant to be tied, but are two tensors."
                yield table, head, detail, Site(), False


def _is_copy(first: Tensor, second: Tensor) -> bool:
    values, others = sample_of(first), sample_of(second)
    if values is None or others is None:
        return False
    return is_distinctive(values) and np.array_equal(values, others)
