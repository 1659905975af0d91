"""The adapter for optimizers that step inside backward, each as soon as its weight has a gradient.

Hooks measure each gradient before its step, and report one update when the pass ends. The weights have changed by
then, so the hooks keep copies of those that a NaN is about to enter.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from gradtool.engines.summary_table import SummaryTable
from gradtool.errors import UsageError
from gradtool.formats.provenance import Provenance
from gradtool.recorder.hooks.in_backward import backward_optimizers
from gradtool.recorder.stacks.dtensor import DTensorStack
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.training import live
from gradtool.training.gradient_stats import REQUEST, GradientStats, local_figures
from gradtool.training.modules import weights_of
from gradtool.training.rank_group import RankGroup
from gradtool.training.summaries import summarize


def _nonfinite_weights() -> set[int]:
    """The ids of the weights that this backward pass has updated with a nonfinite gradient."""
    summaries = {} if backward_optimizers().skips_nonfinite else backward_optimizers().summaries()
    return {key for key, summary in summaries.items() if summary.nonfinite}


class InBackwardStack(PlainStack):
    moves_gradients = updates_in_backward = True
    unaudited = ("schedule", "state_lost")  # they need the optimizer's state from before the update

    @staticmethod
    def fits(model: nn.Module, rank_group: RankGroup) -> bool:
        return not weights_of([backward_optimizers()]).keys().isdisjoint(map(id, model.parameters()))

    def updates_of(self, optimizer: Optimizer) -> int:
        if optimizer is not backward_optimizers():
            return super().updates_of(optimizer)
        return max(map(super().updates_of, backward_optimizers().members.values()), default=0) - 1

    def gradient_of(self, weight: Tensor) -> Tensor | None:
        return backward_optimizers().gradients.get(id(weight), weight.grad)

    def gradients(self) -> dict[str, Tensor]:
        found = {name: self.gradient_of(weight) for name, weight in self.weights.items()}
        return {name: gradient for name, gradient in found.items() if gradient is not None}

    def measure(self, gradients: Mapping[str, Tensor]) -> GradientStats:
        summaries = backward_optimizers().summaries()  # of the gradients that have been used up
        weights = {name: self.weights[name] for name in gradients}
        by_id = {id(weights[name]): gradient for name, gradient in gradients.items()}
        rest = {key: live.local(gradient) for key, gradient in by_id.items() if key not in summaries}
        summaries = summaries | dict(zip(rest, summarize(list(rest.values()), REQUEST), strict=True))
        table = SummaryTable.empty(len(weights), REQUEST.orders)
        table.put(list(range(len(weights))), (summaries[id(weight)] for weight in weights.values()))
        return local_figures(weights, self.rank_group.rank or 0, table)

    def values(self, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        """The weights by name, without those just updated with a nonfinite gradient, until that is reported."""
        nonfinite = _nonfinite_weights()
        return {name: weight for name, weight in super().values(names).items() if id(weight) not in nonfinite}

    def earlier_weights(self) -> dict[int, tuple[Tensor, Tensor]] | None:
        copies = backward_optimizers().earlier_weights
        return dict(copies) if _nonfinite_weights() <= copies.keys() else None

    def set_dump_due(self, is_due: bool) -> None:
        backward_optimizers().keeps_all = is_due

    def dumped_part(
        self, gradients: Mapping[str, Tensor], record: Provenance, holders: Mapping[str, int]
    ) -> tuple[Mapping[str, Tensor], Provenance] | None:
        if not backward_optimizers().is_complete:
            raise UsageError("the optimizers free the gradients in backward, so only --every can dump them")
        return super().dumped_part(gradients, record, holders)


class ShardedInBackwardStack(InBackwardStack, DTensorStack):
    can_replay = False

    @staticmethod
    def fits(model: nn.Module, rank_group: RankGroup) -> bool:
        return DTensorStack.fits(model, rank_group) and InBackwardStack.fits(model, rank_group)
