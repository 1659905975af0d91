"""The adapter for Megatron Core, and for any model that accumulates gradients in each weight's `main_grad`.

Megatron marks the weights that tensor parallel splits (`tensor_model_parallel`), the experts (`allreduce` false) and
the last stage's copy of the embedding (`shared`). Its distributed optimizer reduces only a range of each gradient on
each rank. The total norm equals the one that Megatron logs.
"""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradtool.errors import UsageError
from gradtool.recorder.hooks.patches import Patch
from gradtool.recorder.hooks.steps import StepHooks
from gradtool.recorder.stacks.pieces import Box, Piece, PieceStack, boxes_of_range
from gradtool.recorder.trace.variables import instances_of
from gradtool.training.gradients import named_parameters
from gradtool.training.modules import (
    MODEL_WEIGHTS,
    is_wrapper,
    named_modules,
    register_master_weights,
    weights_of,
)
from gradtool.training.rank_group import RankGroup, ranks_in

_OPTIMIZERS, _SCHEDULES = "megatron.core.optimizer.optimizer", "megatron.core.pipeline_parallel.schedules"


def _optimizers_in(optimizer: Any) -> list[Any]:
    """The optimizers of a ChainedOptimizer, or the optimizer itself. Empty for the stub of a stage with no weights."""
    chain = getattr(optimizer, "chained_optimizers", None)
    if chain is not None:
        return [inner for child in chain for inner in _optimizers_in(child)]
    return [optimizer] if isinstance(getattr(optimizer, "optimizer", None), Optimizer) else []


def _model_weights_of(wrapper: Any) -> list[Tensor]:
    if hasattr(wrapper, "buffers"):  # DistributedOptimizer
        return [weight for buffer in wrapper.buffers for weight in buffer.params]
    groups = [*getattr(wrapper, "float16_groups", ()), *getattr(wrapper, "fp32_from_fp32_groups", ())]
    return [weight for group in groups for weight in group] or wrapper.get_parameters()


def _link(chain: list[Any]) -> Optimizer:
    """Links each torch optimizer of a chain to all the chain's weights, since one step runs them all."""
    if id(chain[0].optimizer) not in MODEL_WEIGHTS:
        weights = [weight for wrapper in chain for weight in _model_weights_of(wrapper)]
        for wrapper in chain:
            register_master_weights(wrapper.optimizer, weights)
    optimizer: Optimizer = chain[0].optimizer
    return optimizer


def _chains() -> list[list[Any]]:
    """Megatron's live optimizers, longest chain first, so that a chain is linked before its parts."""
    found = instances_of(sys.modules[_OPTIMIZERS].MegatronOptimizer) if MainGradStack.is_imported() else []
    return sorted(filter(None, map(_optimizers_in, found)), key=len, reverse=True)


class MainGradStack(PieceStack):
    library = _OPTIMIZERS

    def __init__(self, model: nn.Module, rank_group: RankGroup) -> None:
        weights = set(map(id, model.parameters()))
        chains = (chain for chain in _chains() if not weights.isdisjoint(weights_of([_link(chain)])))
        chain: list[Any] = next(chains, [])
        self._loss_scaler = vars(chain[0]).get("grad_scaler") if chain else None
        self._ranges: dict[int, range] = {}  # by weight id, what this rank's distributed optimizer reduces
        for wrapper in (wrapper for wrapper in chain if hasattr(wrapper, "model_param_gbuf_map")):
            self._ranges |= {id(weight): range(0) for weight in _model_weights_of(wrapper)}
            for weight in wrapper.model_param_gbuf_map:
                span = wrapper._get_model_param_range_map(weight)["param"]
                self._ranges[id(weight)] = range(span.start, span.end)
        self._state: Any = sys.modules.get("megatron.core.parallel_state")
        is_split = any(getattr(weight, "tensor_model_parallel", False) for weight in model.parameters())
        if self._state and self._state.model_parallel_is_initialized():
            tensor = ranks_in(self._state.get_tensor_model_parallel_group())
            data = ranks_in(self._state.get_data_parallel_group(with_context_parallel=True))
            has_split_experts = self._state.get_expert_model_parallel_world_size() > 1
            is_sharded = len(tensor) > 1 or bool(self._ranges) or has_split_experts
            rank_group, self.can_replay = rank_group.spanning([tensor, data], is_sharded=is_sharded), False
            self.is_data_parallel = self._state.get_data_parallel_world_size() == rank_group.world
        elif is_split and rank_group.world > 1:
            raise UsageError("this model is not recorded: it is split without Megatron Core's parallel_state")
        else:
            self._state = None
        self.owns_update = bool(chain)
        super().__init__(model, rank_group)

    @staticmethod
    def fits(model: nn.Module, rank_group: RankGroup) -> bool:
        return any(hasattr(weight, "main_grad") for weight in model.parameters())

    @staticmethod
    def link_master_weights() -> Iterator[Optimizer]:
        for chain in _chains():
            _link(chain)
        yield from ()

    @staticmethod
    def patches(hooks: StepHooks) -> list[Patch]:
        def on_step(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            step = partial(original, optimizer, *args, **kwargs)
            return hooks.as_update(
                lambda: _link(chain) if (chain := _optimizers_in(optimizer)) else None, step
            )

        def on_backward(original: Any, output: Tensor, gradient: Tensor | None) -> Any:
            """Reports Megatron's backward pass, which bypasses `backward`. Given a `gradient`, it has no loss."""
            return hooks.on_backward(lambda _: original(output, gradient), output if gradient is None else ())

        def on_free(original: Any, output: Any, /, *args: Any, **kwargs: Any) -> None:
            """Keeps a scalar loss readable. Megatron replaces each stage's output with one uninitialised entry."""
            if not (isinstance(output, Tensor) and output.numel() == 1):
                original(output, *args, **kwargs)

        kinds = "MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer"
        return [
            *(Patch(f"{_OPTIMIZERS}:{kind}.step", on_step) for kind in kinds),
            Patch(f"{_SCHEDULES}:custom_backward", on_backward),
            Patch(f"{_SCHEDULES}:deallocate_output_tensor", on_free),
        ]

    def _named_weights(self) -> dict[str, Tensor]:
        """Names the layers by their number in the whole model, where each pipeline stage counts from 0."""
        children = list(self.model.children())
        is_chunked = type(self.model) is nn.Module and all(map(is_wrapper, children))  # into virtual stages
        weights = {}
        for chunk in children if is_chunked else [self.model]:
            numbers = {
                name: vars(layer)["layer_number"] - 1
                for name, layer in named_modules(chunk)
                if "layer_number" in vars(layer) and re.search(r"layers\.[0-9]+$", name)
            }
            for name, weight in named_parameters(chunk).items():
                layer = re.match(r"(.*?layers\.)[0-9]+", name)
                if layer and layer[0] in numbers:
                    name = f"{layer[1]}{numbers[layer[0]]}{name[layer.end() :]}"
                weights[name] = weight
        return weights

    def _find_pieces(self) -> dict[str, Piece]:
        weights = self.weights.items()
        return {name: self._piece(weight) for name, weight in weights if hasattr(weight, "main_grad")}

    def _piece(self, weight: Any) -> Piece:
        def gradient() -> Tensor | None:
            values: Tensor = weight.main_grad.view(-1)[span.start : span.stop]
            return None if getattr(weight, "shared", False) else values

        span = self._ranges.get(id(weight), range(weight.numel()))
        shape, boxes = list(weight.shape), list(boxes_of_range(weight.shape, span.start, span.stop))
        state, rank, groups = self._state, self.rank_group.rank or 0, []
        is_expert = state and not getattr(weight, "allreduce", True)
        if state and getattr(weight, "tensor_model_parallel", False):
            group = (
                state.get_expert_tensor_parallel_group()
                if is_expert
                else state.get_tensor_model_parallel_group()
            )
            boxes = [part for box in boxes for part in _boxes_in_whole(box, weight, group)]
            shape[weight.partition_dim] *= group.size()
            groups.append(group)
        if is_expert:  # each rank numbers its experts from 0, so stack them along a new first axis
            group = state.get_expert_model_parallel_group()
            boxes = [((dist.get_rank(group), *offsets), (1, *sizes)) for offsets, sizes in boxes]
            shape.insert(0, group.size())
            groups.append(group)
        if id(weight) in self._ranges and is_expert:
            groups.append(state.get_expert_data_parallel_group(partial_expert_data_parallel=True))
        elif id(weight) in self._ranges:
            groups.append(
                state.get_data_parallel_group(with_context_parallel=True, partial_data_parallel=True)
            )
        holder = rank - sum(rank - min(ranks_in(group)) for group in groups)  # the groups are axes of a grid
        return Piece(tuple(shape), tuple(boxes), holder, gradient)

    def scaler(self, seen: Any) -> Any:
        return self._loss_scaler.scale if self._loss_scaler else seen

    def gradient_of(self, weight: Tensor) -> Tensor | None:
        return getattr(weight, "main_grad", weight.grad)


def _boxes_in_whole(box: Box, weight: Any, group: Any) -> Iterator[Box]:
    """Maps a box of this rank's tensor parallel slice to boxes of the whole weight.

    With a `partition_stride`, as in a gated MLP, the whole consists of that many blocks, and each rank has a part of
    each.
    """
    dim, size = weight.partition_dim, weight.shape[weight.partition_dim] // weight.partition_stride
    (offsets, sizes), parts, rank = box, group.size(), dist.get_rank(group)
    if weight.partition_stride > 1 and math.prod(weight.shape[:dim]) > 1:
        raise UsageError(
            "this model is not recorded: a tensor-parallel weight with partition_stride > 1 "
            "is supported only if it is split along its first dimension"
        )
    start, stop = offsets[dim], offsets[dim] + sizes[dim]
    while start < stop:
        block, within = divmod(start, size)
        count, offset = min(size - within, stop - start), (block * parts + rank) * size + within
        yield (*offsets[:dim], offset, *offsets[dim + 1 :]), (*sizes[:dim], count, *sizes[dim + 1 :])
        start += count
