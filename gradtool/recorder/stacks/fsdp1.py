"""The adapter for `FullyShardedDataParallel`, which joins each unit's weights into a FlatParameter and shards that.

Without `use_orig_params`, a parameter has no tensor of its own, so all of a unit's names map to its FlatParameter.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradtool.errors import UsageError
from gradtool.recorder.hooks import events
from gradtool.recorder.hooks.patches import Patch
from gradtool.recorder.hooks.private import is_fsdp1, parameters_of
from gradtool.recorder.hooks.steps import StepHooks
from gradtool.recorder.stacks.pieces import Piece, PieceStack, boxes_of_range
from gradtool.recorder.trace.unsharded import Cast, WholeWeight
from gradtool.training.modules import dotted
from gradtool.training.rank_group import RankGroup, ranks_in

_SCALER = "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler"


def _units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_fsdp1(module)]


def _range_of(flat: Any, index: int) -> slice:
    """Where a parameter lies in this rank's shard of the FlatParameter."""
    info = flat._shard_param_infos[index]
    if not info.in_shard:
        return slice(0)
    return slice(info.offset_in_shard, info.offset_in_shard + info.numel_in_shard)


def _gradient(handle: Any, index: int) -> Tensor | None:
    flat, span = handle.flat_param, _range_of(handle.flat_param, index)
    gradient: Tensor | None = flat.grad
    # Inside `no_sync` the gradient is not reduced yet, and has the whole size.
    if gradient is None or gradient.shape != flat._local_shard.shape:
        return None
    if not flat._params:
        return gradient[span]
    # An optimizer clears only the views, and the flat gradient follows at the next forward pass.
    weight = flat._params[index]
    return weight.grad if span.stop or not weight.requires_grad else gradient[span]


class FSDP1Stack(PieceStack):
    library = "torch.distributed.fsdp"

    def __init__(self, model: nn.Module, rank_group: RankGroup) -> None:
        units = _units(model)
        self._handles = [unit._handle for unit in units if unit._handle]
        if any(hasattr(weight, "_in_backward_optimizers") for weight in model.parameters()):
            raise UsageError("this model is not recorded: FSDP1 with optimizers in backward is not supported")
        groups = [unit.process_group for unit in units] + [vars(unit).get("_inter_node_pg") for unit in units]
        is_sharded = any(handle.uses_sharded_strategy for handle in self._handles)
        super().__init__(
            model, rank_group.spanning(map(ranks_in, filter(None, groups)), is_sharded=is_sharded)
        )
        self.is_data_parallel = len(self.rank_group.ranks) == rank_group.world

    @staticmethod
    def fits(model: nn.Module, rank_group: RankGroup) -> bool:
        return bool(_units(model))

    @staticmethod
    def patches(hooks: StepHooks) -> list[Patch]:
        clip = partial(hooks.on_reader, events.GradientsRead("clip"))
        return [
            Patch("torch.distributed.fsdp:FullyShardedDataParallel.clip_grad_norm_", clip),
            Patch(f"{_SCALER}.scale", hooks.on_scale),
            Patch(f"{_SCALER}.unscale_", hooks.on_unscale),
        ]

    def _named_weights(self) -> dict[str, Tensor]:
        places: dict[int, dict[str, tuple[Any, int]]] = {}
        for handle in self._handles:
            for index, (name, module, _) in enumerate(handle.flat_param._param_infos):
                places.setdefault(id(module), {})[name] = handle, index
        shared = {
            (id(info.module), info.param_name)
            for handle in self._handles
            for info in handle.flat_param._shared_param_infos
        }
        self._places: dict[str, tuple[Any, int]] = {}  # by name, the unit's handle and the index in it
        self._by_module: dict[int, list[Tensor]] = {}
        weights: dict[str, Tensor] = {}
        for owner, module in self.modules:
            if id(module) in self._by_module:
                continue
            managed = places.get(id(module), {})
            self._places |= {dotted(owner, name): place for name, place in managed.items()}
            direct = {
                name: (handle.flat_param._params or {index: handle.flat_param})[index]
                for name, (handle, index) in managed.items()
            }
            for name, weight in parameters_of(module).items():  # those that FSDP ignores
                if weight is not None and name != "_flat_param" and (id(module), name) not in shared:
                    direct.setdefault(name, weight)
            self._by_module[id(module)] = list(direct.values())
            weights |= {dotted(owner, name): weight for name, weight in direct.items()}
        return weights

    def _find_pieces(self) -> dict[str, Piece]:
        found = {}
        for name, (handle, index) in self._places.items():
            shape, info = tuple(handle.flat_param._shapes[index]), handle.flat_param._shard_param_infos[index]
            span = (info.intra_param_start_idx, info.intra_param_end_idx + 1) if info.in_shard else (0, 0)
            holder = (
                min(ranks_in(handle.process_group)) if handle.uses_sharded_strategy else self.rank_group.rank
            )
            boxes = tuple(boxes_of_range(shape, *span))
            found[name] = Piece(shape, boxes, holder or 0, partial(_gradient, handle, index))
        self._views = {
            id(self.weights[name]): piece
            for name, piece in found.items()
            if self._places[name][0].flat_param._params
        }
        return found

    def gradient_of(self, weight: Tensor) -> Tensor | None:
        return piece.gradient() if (piece := self._views.get(id(weight))) else weight.grad

    def values_of(self, weight: Tensor) -> Tensor:
        shard: Tensor = getattr(weight, "_local_shard", weight)
        return shard

    def values(self, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        found = super().values(names)
        for name in found.keys() & self._places.keys():
            handle, index = self._places[name]
            found[name] = handle.flat_param._local_shard[_range_of(handle.flat_param, index)]
        return found

    def weights_in(self, holder: nn.Module | Tensor) -> Iterable[Tensor]:
        if isinstance(holder, nn.Module) and id(holder) in self._by_module:
            return self._by_module[id(holder)]
        return vars(holder).get("_params") or super().weights_in(holder)

    def whole_weights(self) -> Iterator[WholeWeight]:
        for handle in self._handles:
            flat, device = handle.flat_param, handle.device
            whole = shard = flat._local_shard.to(device, handle._fwd_bwd_param_dtype, copy=True)
            if handle.uses_sharded_strategy:
                whole = shard.new_empty(len(shard) * handle.world_size)
                dist.all_gather_into_tensor(whole, shard, handle.process_group)
            sizes = flat._numels_with_padding
            parts = zip(whole[: sum(sizes)].split(sizes), flat._is_padding_mask, strict=True)
            for index, part in enumerate(part for part, is_padding in parts if not is_padding):
                name, module, _ = flat._param_infos[index]
                slots = [(module, name)]
                for tied in flat._shared_param_infos:
                    if (tied.prim_module, tied.prim_param_name) == (module, name):
                        slots.append((tied.module, tied.param_name))
                is_trained = (flat._params[index] if flat._params else flat).requires_grad
                # Cloned, since the tracer tracks a NaN by its storage.
                yield WholeWeight(slots, part.view(flat._shapes[index]).clone(), is_trained, device)

    def gathered_bytes(self) -> int:
        return sum(
            sum(unit.flat_param._numels) * unit._fwd_bwd_param_dtype.itemsize for unit in self._handles
        )

    def input_casts(self) -> dict[int, Cast]:
        def dtype_of(unit: Any) -> torch.dtype | None:
            policy = unit.mixed_precision
            is_cast = policy.cast_forward_inputs or (unit._is_root and policy.cast_root_forward_inputs)
            return policy.param_dtype if is_cast else None

        return {
            id(unit): Cast(unit.compute_device if unit._is_root else None, dtype_of(unit))
            for unit in _units(self.model)
        }
