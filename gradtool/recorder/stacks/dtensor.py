"""The adapter for DTensors, of which each rank holds slices: FSDP2, HSDP and tensor parallel."""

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
from gradtool.training.rank_group import RankGroup
from gradtool.training.saving import shards_to_write
from gradtool.training.slices import is_strided


class DTensorStack(PlainStack):
    moves_gradients = True

    def __init__(self, model: nn.Module, rank_group: RankGroup) -> None:
        super().__init__(model, rank_group)
        meshes = (getattr(weight, "device_mesh", None) for weight in self.weights.values())
        self.is_data_parallel = bool(self._fsdp_states()) and all(
            mesh.ndim == 1 for mesh in filter(None, meshes)
        )

    @staticmethod
    def fits(model: nn.Module, rank_group: RankGroup) -> bool:
        """Whether the model has DTensors, even on a single rank, as when a script is debugged on one GPU."""
        is_alone = len(rank_group.ranks) == 1
        return rank_group.is_sharded or (is_alone and bool(live.dtensor_positions(list(model.parameters()))))

    def watch_unreduced_gradients(self) -> None:
        if self.is_sharded:
            raise UsageError("per_rank needs DDP: no rank of a sharded model has a whole gradient")

    def dump_needs_collective(self, gradients: Mapping[str, Tensor]) -> bool:
        tensors = gradients.values()
        return self.is_sharded and any(live.is_partial(tensor) or is_strided(tensor) for tensor in tensors)

    def dumped_part(
        self, gradients: Mapping[str, Tensor], record: Provenance, holders: Mapping[str, int]
    ) -> tuple[Mapping[str, Tensor], Provenance] | None:
        if not self.is_sharded:
            return super().dumped_part(gradients, record, holders)
        return shards_to_write(gradients, record, self.rank_group, holders)

    def _fsdp_states(self) -> dict[int, Any]:
        """The FSDP2 state of each module that it wraps, by module id."""
        return {
            id(module): module._get_fsdp_state()
            for _, module in list[Any](self.modules)
            if hasattr(type(module), "_get_fsdp_state")
        }

    def _fsdp_params(self) -> list[Any]:
        """The FSDPParam of each sharded weight."""
        states = dict.fromkeys(self._fsdp_states().values())  # modules that were sharded together share one
        return [param for state in states for param in fsdp_weights(state)]

    def weights_in(self, holder: nn.Module | Tensor) -> Iterable[Tensor]:
        """Maps FSDP2's gathered copies, which replace the shards during a step, back to the shards."""
        return (self._shards.get(id(weight), weight) for weight in super().weights_in(holder))

    @cached_property
    def _shards(self) -> dict[int, Tensor]:
        return sharded_by_gathered(self._fsdp_params())

    def gathered_bytes(self) -> int:
        return sum(
            param._orig_size.numel() * (param.param_dtype or param.sharded_param.dtype).itemsize
            for param in self._fsdp_params()
        )

    def whole_weights(self) -> Iterator[WholeWeight]:
        for param in self._fsdp_params():
            weight, info, dim = param.sharded_param, param._module_info, param.fsdp_placement.dim
            part = param._sharded_param_data.detach().view(param.padded_sharded_param_size)
            parts = [part := part.to(param.device, param.param_dtype)]
            if group := getattr(param.mesh_info, "shard_process_group", None):
                parts = [torch.empty_like(part) for _ in range(group.size())]
                dist.all_gather(parts, part, group)
            values = torch.cat(parts, dim).narrow(dim, 0, param._orig_size[dim]).contiguous()
            # Tensor parallel slices are not gathered, since the forward pass uses them as they are.
            if spec := getattr(param, "_unsharded_dtensor_spec", None) or getattr(param, "_tp_spec", None):
                values = type(weight).from_local(
                    values, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride
                )
            tied = zip(info.shared_modules, info.shared_param_names, strict=True)
            slots = [(info.module, info.param_name), *tied]
            yield WholeWeight(slots, values, weight.requires_grad, param.device)

    def input_casts(self) -> dict[int, Cast]:
        casts = {}
        for key, state in self._fsdp_states().items():
            dtype = state._mp_policy.param_dtype if state._mp_policy.cast_forward_inputs else None
            casts[key] = Cast(state._device if state._is_root else None, dtype)
        return casts
