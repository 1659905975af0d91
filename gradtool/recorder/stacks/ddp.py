"""The adapter for DistributedDataParallel: each rank has the whole model, and the same gradients after backward."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradtool.engines.summary_table import SummaryTable
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.training.gradient_stats import REQUEST, GradientStats, layout_of
from gradtool.training.rank_group import RankGroup
from gradtool.training.summaries import DeferredSummaries


class DDPStack(PlainStack):
    def __init__(self, model: nn.Module, rank_group: RankGroup) -> None:
        super().__init__(model, rank_group)
        self._unreduced = DeferredSummaries[str](REQUEST)
        self._hooks: list[RemovableHandle] = []

    @staticmethod
    def fits(model: nn.Module, rank_group: RankGroup) -> bool:
        return len(rank_group.ranks) > 1

    def watch_unreduced_gradients(self) -> None:
        # These run once the gradient is accumulated, and before DDP's own hook hands it to the all-reduce.
        self._hooks = [
            weight.register_post_accumulate_grad_hook(partial(self._measure_unreduced, name))
            for name, weight in self.weights.items()
            if weight.requires_grad
        ]

    def _measure_unreduced(self, name: str, weight: Any) -> None:
        self._unreduced.add(name, weight.grad)

    def unreduced_figures(
        self, gradients: Mapping[str, Tensor], reduced: GradientStats
    ) -> GradientStats | None:
        summaries = self._unreduced.take()
        if not summaries or not (names := [name for name in gradients if name in summaries]):
            return None
        table = SummaryTable.empty(len(names), REQUEST.orders)
        table.put(list(range(len(names))), map(summaries.__getitem__, names))
        layout = layout_of({name: gradients[name] for name in names})
        return GradientStats(layout, table, reduced.holders[: len(names)])

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
