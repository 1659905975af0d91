"""A model of DTensors, of which each rank has slices: FSDP2, HSDP and tensor parallel."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor, nn

from gradtool.errors import UsageError
from gradtool.formats.provenance import Provenance
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.training import live
from gradtool.training.saving import own_slices
from gradtool.training.slices import is_strided
from gradtool.training.team import Team


class DTensorStack(PlainStack):
    is_sharded = True

    @staticmethod
    def fits(model: nn.Module, team: Team) -> bool:
        return team.is_sharded

    def watch_own_gradients(self) -> None:
        raise UsageError("per_rank is for DDP; a sharded model has no whole gradient on any rank")

    def dump_needs_collective(self, gradients: Mapping[str, Tensor]) -> bool:
        return any(live.is_partial(gradient) or is_strided(gradient) for gradient in gradients.values())

    def dumped_part(
        self, gradients: Mapping[str, Tensor], record: Provenance, holders: Mapping[str, int]
    ) -> tuple[Mapping[str, Tensor], Provenance]:
        return own_slices(gradients, record, self.team, holders)
