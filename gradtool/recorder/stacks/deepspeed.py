"""The adapter for DeepSpeed. Its optimizer holds flat master weights, of which ZeRO gives each rank a range.

The engine reduces the gradients after backward, and then unscales, clips and frees them inside its step. So they are
measured as that step begins. Its pipelines, tensor parallel, mixtures of experts and Muon are untested.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pkgutil import resolve_name
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradtool.errors import UsageError
from gradtool.recorder.hooks import events
from gradtool.recorder.hooks.patches import Patch
from gradtool.recorder.hooks.private import parameters_of
from gradtool.recorder.hooks.steps import StepHooks
from gradtool.recorder.stacks.pieces import Piece, PieceStack, boxes_of_range
from gradtool.recorder.trace.unsharded import Cast, Slot, WholeWeight
from gradtool.recorder.trace.variables import instances_of
from gradtool.training.modules import MODEL_WEIGHTS, register_master_weights, weights_of
from gradtool.training.rank_group import RankGroup, ranks_in

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_MODEL_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")  # the name differs between its optimizers


def _link(engine: Any) -> Optimizer:
    """Links the engine's optimizer to the model's weights, and returns it."""
    optimizer: Optimizer = engine.basic_optimizer
    if id(optimizer) not in MODEL_WEIGHTS:
        groups = next(filter(None, map(vars(engine.optimizer).get, _MODEL_GROUPS)), None)
        weights = chain.from_iterable(groups) if groups else weights_of([optimizer]).values()
        register_master_weights(optimizer, weights)
    return optimizer


def _engines() -> list[Any]:
    """The live engines that train. An engine may also just run a frozen model."""
    found = (engine for engine in instances_of(resolve_name(_ENGINE)) if not vars(engine).get("_destroyed"))
    return [engine for engine in found if isinstance(vars(engine).get("basic_optimizer"), Optimizer)]


def _engine_of(model: nn.Module) -> Any:
    weights = set(map(id, model.parameters()))
    engines = (engine for engine in _engines() if engine.optimizer is not None)
    return next((engine for engine in engines if not weights.isdisjoint(weights_of([_link(engine)]))), None)


class DeepSpeedStack(PieceStack):
    library, owns_update = "deepspeed.runtime.engine", True

    def __init__(self, model: nn.Module, rank_group: RankGroup) -> None:
        engine = _engine_of(model)
        self._engine, self._zero = weakref.ref(engine), engine.optimizer
        self._optimized = weights_of([engine.basic_optimizer])
        self._measured: dict[int, Tensor] = {}  # by weight id, from the measurement until the update
        self._partition_gradients: dict[int, list[Tensor]] = {}  # by parameter group
        if getattr(self._zero, "swap_optimizer", False):
            raise UsageError("this model is not recorded: DeepSpeed's NVMe offload is not supported")
        self._is_offloaded = any(map(vars(self._zero).get, ("cpu_offload", "offload_optimizer")))
        group = engine.seq_data_parallel_group
        is_sharded = hasattr(self._zero, "averaged_gradients")
        super().__init__(model, rank_group.spanning([ranks_in(group)], is_sharded=is_sharded))
        self.is_data_parallel = (
            len(self.rank_group.ranks) == rank_group.world and engine.sequence_parallel_size == 1
        )
        self.can_replay = not engine.pipeline_parallelism

    @staticmethod
    def fits(model: nn.Module, rank_group: RankGroup) -> bool:
        return DeepSpeedStack.is_imported() and _engine_of(model) is not None

    @staticmethod
    def link_master_weights() -> Iterator[Optimizer]:
        for engine in _engines():
            if engine.optimizer is None:
                yield engine.basic_optimizer
            else:
                _link(engine)

    @staticmethod
    def patches(hooks: StepHooks) -> list[Patch]:
        def on_step(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
            return hooks.as_update(partial(_link, engine), partial(original, engine, *args, **kwargs))

        def on_destroy(original: Any, engine: Any) -> Any:
            """Reports the optimizer's end. The recorded weights keep it alive, so no finalizer would run."""
            if id(optimizer := vars(engine).get("basic_optimizer")) in MODEL_WEIGHTS:
                hooks.emit(events.OptimizerDestroyed(optimizer))
                del MODEL_WEIGHTS[id(optimizer)]
            return original(engine)

        return [Patch(f"{_ENGINE}._take_model_step", on_step), Patch(f"{_ENGINE}.destroy", on_destroy)]

    def _find_pieces(self) -> dict[str, Piece]:
        zero = self._zero
        partitioned = (weight for weight in self.weights.values() if hasattr(weight, "ds_id"))
        found = {id(weight): self._stage_3_piece(weight) for weight in partitioned}
        for group in range(len(getattr(zero, "bit16_groups", ()))):
            found |= self._stage_1_or_2_pieces(group)
        # BF16_Optimizer sums whole gradients in float32.
        sums = zip(getattr(zero, "bf16_groups", ()), getattr(zero, "fp32_groups_gradients", ()), strict=True)
        for weight, gradient in (pair for groups in sums for pair in zip(*groups, strict=True)):
            found[id(weight)] = self._whole(weight)._replace(gradient=gradient.detach)
        return {name: found[id(weight)] for name, weight in self.weights.items() if id(weight) in found}

    def _stage_1_or_2_pieces(self, group: int) -> dict[int, Piece]:
        """This rank's parts of a group's weights, by id. Avoids `_hp_mapping`, wrong with `round_robin_gradients`."""

        def gradient(index: int | None) -> Tensor | None:
            if group not in self._partition_gradients:
                by_group = zero.offload_gradient_dict if self._is_offloaded else zero.averaged_gradients
                listed = by_group.get(group) or []
                unpadded = [part for part in listed if not hasattr(part, "_zero_padding")]
                self._partition_gradients[group] = unpadded or listed
            if not (parts := self._partition_gradients[group]):  # within an accumulation
                return None
            return parts[0].new_empty(0) if index is None else parts[index]

        zero, ranks = self._zero, self._zero.real_dp_process_group[group]
        holder, rank = min(ranks_in(ranks)), dist.get_rank(ranks)
        found = {
            id(weight): Piece(tuple(weight.shape), (), holder, partial(gradient, None))
            for weight in zero.bit16_groups[group]
        }
        for index, weight in enumerate(zero.params_in_partition[group]):
            start = 0 if index else int(zero.first_offset[group])
            offset = zero.grad_partition_insertion_offset[group][rank][zero.get_param_id(weight)]
            room = zero.partition_size[group] - offset
            boxes = boxes_of_range(weight.shape, start, min(weight.numel(), start + int(room)))
            found[id(weight)] = Piece(tuple(weight.shape), tuple(boxes), holder, partial(gradient, index))
        return found

    def _stage_3_piece(self, weight: Any) -> Piece:
        def gradient() -> Tensor | None:
            if id(weight) not in self._optimized:
                return None
            values: Tensor = self._zero._get_fp32_grad_state_partition(weight, False)[0]
            return values[: stop - start]

        start, stop = _range_of(weight)
        boxes = tuple(boxes_of_range(weight.ds_shape, start, stop))
        return Piece(tuple(weight.ds_shape), boxes, min(ranks_in(weight.ds_process_group)), gradient)

    def updates_of(self, optimizer: Optimizer) -> int:
        return int(getattr(self._engine(), "global_steps", 0))

    def scaler(self, seen: Any) -> Any:
        zero, engine = self._zero, self._engine()
        config = getattr(zero, "loss_scale_config", zero)
        has_own_scale = engine and engine.fp16_enabled()
        return getattr(zero, "external_loss_scale", None) or config.cur_scale if has_own_scale else seen

    def gradients(self) -> dict[str, Tensor]:
        self._partition_gradients = {}
        # The engine waits for its copies to the host only within its step.
        if self._is_offloaded and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        gradients = super().gradients()
        self._measured = {id(self.weights[name]): gradient for name, gradient in gradients.items()}
        return gradients

    def gradient_of(self, weight: Tensor) -> Tensor | None:
        return self._measured.get(id(weight)) if id(weight) in self._optimized else weight.grad

    def release_gradients(self) -> None:
        self._measured, self._partition_gradients = {}, {}

    def values_of(self, weight: Any) -> Tensor:
        if not hasattr(weight, "ds_id"):
            return super().values_of(weight)
        start, stop = _range_of(weight)
        values: Tensor = weight.ds_tensor[: stop - start]
        return values

    def whole_weights(self) -> Iterator[WholeWeight]:
        slots: dict[int, list[Slot]] = {}
        for _, module in self.modules:
            for name, weight in parameters_of(module).items():
                slots.setdefault(id(weight), []).append((module, name))
        for weight in list[Any](self.weights.values()):
            if hasattr(weight, "ds_id"):
                part, group = weight.ds_tensor.detach().to(weight.device), weight.ds_process_group
                whole = part.new_empty(len(part) * dist.get_world_size(group))
                dist.all_gather_into_tensor(whole, part, group)
                values = whole[: weight.ds_numel].view(weight.ds_shape)
                yield WholeWeight(slots[id(weight)], values, weight.requires_grad, weight.device)

    def input_casts(self) -> dict[int, Cast]:
        engine = self._engine()
        return {id(engine.module): Cast(None, torch.float16)} if engine and engine.fp16_auto_cast() else {}

    def gathered_bytes(self) -> int:
        return sum(getattr(weight, "ds_numel", 0) * weight.element_size() for weight in self.weights.values())


def _range_of(weight: Any) -> tuple[int, int]:
    """This rank's range of a flattened weight under ZeRO 3, without the padding that ends the last partitions."""
    size = weight.ds_tensor.ds_numel
    start = min(size * dist.get_rank(weight.ds_process_group), weight.ds_numel)
    return start, min(start + size, weight.ds_numel)
