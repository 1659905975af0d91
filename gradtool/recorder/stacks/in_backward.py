"""A model whose optimizers step within backward, each as soon as its gradient is there, and then clear it.

The hooks measure each gradient before its step, and report one update once the pass has ended. By then the weights
have changed, but for copies of those that a NaN has spoiled.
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
from gradtool.training.figures import REQUEST, Figures, local_figures
from gradtool.training.modules import weights_of
from gradtool.training.summaries import summarize
from gradtool.training.team import Team


class InBackwardStack(PlainStack):
    takes_gradients = updates_in_backward = True
    unaudited = ("schedule", "state_lost")  # they need the optimizer as it was before its update

    @staticmethod
    def fits(model: nn.Module, team: Team) -> bool:
        return not weights_of([backward_optimizers()]).keys().isdisjoint(map(id, model.parameters()))

    def updates_of(self, optimizer: Optimizer) -> int:
        if optimizer is not backward_optimizers():
            return super().updates_of(optimizer)
        return max(map(super().updates_of, backward_optimizers().members.values()), default=0) - 1

    def gradient_of(self, weight: Tensor) -> Tensor | None:
        return backward_optimizers().gradients.get(id(weight), weight.grad)

    def gradients(self) -> dict[str, Tensor]:
        found = {name: self.gradient_of(weight) for name, weight in self.weights.items()}
        return {name: one for name, one in found.items() if one is not None}

    def measure(self, gradients: Mapping[str, Tensor]) -> Figures:
        used, weights = backward_optimizers().summaries(), {name: self.weights[name] for name in gradients}
        rest = {
            id(weights[name]): live.local(one)
            for name, one in gradients.items()
            if id(weights[name]) not in used
        }
        summaries = used | dict(zip(rest, summarize(list(rest.values()), REQUEST), strict=True))
        table = SummaryTable.of_nothing(len(weights), REQUEST.orders)
        table.put(list(range(len(weights))), (summaries[id(weight)] for weight in weights.values()))
        return local_figures(weights, self.team.rank or 0, table)

    def values(self, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Until its update is reported, it leaves out those that a nonfinite gradient has just spoiled."""
        used = {} if backward_optimizers().skips_nonfinite else backward_optimizers().summaries()
        spoiled = {key for key, summary in used.items() if summary.nonfinite}
        return {name: one for name, one in super().values(names).items() if id(one) not in spoiled}

    def earlier_weights(self) -> dict[int, tuple[Tensor, Tensor]] | None:
        kept = backward_optimizers()
        spoiled = {key for key, summary in kept.summaries().items() if summary.nonfinite}
        return (
            dict(kept.earlier_weights)
            if kept.skips_nonfinite or spoiled <= kept.earlier_weights.keys()
            else None
        )

    def will_be_dumped(self, is_due: bool) -> None:
        backward_optimizers().keeps_all = is_due

    def dumped_part(
        self, gradients: Mapping[str, Tensor], record: Provenance, holders: Mapping[str, int]
    ) -> tuple[Mapping[str, Tensor], Provenance] | None:
        if not backward_optimizers().is_complete:
            raise UsageError(
                "these gradients are used up within backward, so only the dumps of --every are written"
            )
        return super().dumped_part(gradients, record, holders)


class ShardedInBackwardStack(InBackwardStack, DTensorStack):
    can_replay = False

    @staticmethod
    def fits(model: nn.Module, team: Team) -> bool:
        return DTensorStack.fits(model, team) and InBackwardStack.fits(model, team)
