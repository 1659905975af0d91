"""A model of DTensors, of which each rank has slices: FSDP2, HSDP and tensor parallel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradtool.errors import UsageError
from gradtool.formats.provenance import Provenance
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.trace.unsharded import Cast, WholeWeight
from gradtool.training import live
from gradtool.training.gradients import fsdp_weights, sharded_by_gathered
from gradtool.training.saving import own_slices
from gradtool.training.slices import is_strided
from gradtool.training.team import Team


class DTensorStack(PlainStack):
    takes_gradients = True

    def __init__(self, model: nn.Module, team: Team) -> None:
        super().__init__(model, team)
        meshes = (getattr(weight, "device_mesh", None) for weight in self.weights.values())
        self.is_data_parallel = bool(self._states()) and all(mesh.ndim == 1 for mesh in filter(None, meshes))

    @staticmethod
    def fits(model: nn.Module, team: Team) -> bool:
        """Also on a single rank, as when a script is debugged on one GPU."""
        is_alone = len(team.ranks) == 1
        return team.is_sharded or (is_alone and bool(live.distributed_among(list(model.parameters()))))

    def watch_own_gradients(self) -> None:
        if self.is_sharded:
            raise UsageError("per_rank is for DDP; a sharded model has no whole gradient on any rank")

    def dump_needs_collective(self, gradients: Mapping[str, Tensor]) -> bool:
        return self.is_sharded and any(live.is_partial(one) or is_strided(one) for one in gradients.values())

    def dumped_part(
        self, gradients: Mapping[str, Tensor], record: Provenance, holders: Mapping[str, int]
    ) -> tuple[Mapping[str, Tensor], Provenance] | None:
        if not self.is_sharded:
            return super().dumped_part(gradients, record, holders)
        return own_slices(gradients, record, self.team, holders)

    def _states(self) -> dict[int, Any]:
        """FSDP2's, by the id of each module that it wraps."""
        return {
            id(one): one._get_fsdp_state()
            for _, one in list[Any](self.modules)
            if hasattr(type(one), "_get_fsdp_state")
        }

    def _gathered(self) -> list[Any]:
        """FSDP2's record of each of its weights. Modules that were sharded together share a state."""
        return [one for state in dict.fromkeys(self._states().values()) for one in fsdp_weights(state)]

    def weights_in(self, holder: nn.Module | Tensor) -> Iterable[Tensor]:
        """Within a step, FSDP2's gathered copies take the place of its shards."""
        return (self._shards.get(id(weight), weight) for weight in super().weights_in(holder))

    @cached_property
    def _shards(self) -> dict[int, Tensor]:
        return sharded_by_gathered(self._gathered())

    def gathered_bytes(self) -> int:
        return sum(
            one._orig_size.numel() * (one.param_dtype or one.sharded_param.dtype).itemsize
            for one in self._gathered()
        )

    def whole_weights(self) -> Iterator[WholeWeight]:
        for one in self._gathered():
            weight, info, dim = one.sharded_param, one._module_info, one.fsdp_placement.dim
            part = one._sharded_param_data.detach().view(one.padded_sharded_param_size)
            parts = [part := part.to(one.device, one.param_dtype)]
            if group := getattr(one.mesh_info, "shard_process_group", None):
                parts = [torch.empty_like(part) for _ in range(group.size())]
                dist.all_gather(parts, part, group)
            values = torch.cat(parts, dim).narrow(dim, 0, one._orig_size[dim]).contiguous()
            # Tensor parallel's slices stay, since the forward pass works on those.
            if spec := getattr(one, "_unsharded_dtensor_spec", None) or getattr(one, "_tp_spec", None):
                values = type(weight).from_local(
                    values, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride
                )
            slots = [
                (info.module, info.param_name),
                *zip(info.shared_modules, info.shared_param_names, strict=True),
            ]
            yield WholeWeight(slots, values, weight.requires_grad, one.device)

    def input_casts(self) -> dict[int, Cast]:
        return {
            key: Cast(
                state._device if state._is_root else None,
                policy.param_dtype if policy.cast_forward_inputs else None,
            )
            for key, state in self._states().items()
            for policy in [state._mp_policy]
        }
