"""A model whose gradients are summed in each weight's `main_grad`, as Megatron's are.

Megatron marks the weights that tensor parallel splits (`tensor_model_parallel`), the experts (`allreduce` false) and
the last stage's copy of the embedding (`shared`). Its distributed optimizer reduces only a run of each gradient.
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
from gradtool.recorder.stacks.pieces import Box, Piece, PieceStack, boxes_of_run, instances_of
from gradtool.training.gradients import named_parameters
from gradtool.training.modules import MODEL_WEIGHTS, is_wrapper, link_weights, named_modules, weights_of
from gradtool.training.team import Team, ranks_in

_OPTIMIZERS, _SCHEDULES = "megatron.core.optimizer.optimizer", "megatron.core.pipeline_parallel.schedules"


def _members(optimizer: Any) -> list[Any]:
    """Of a ChainedOptimizer, or the one itself. A stage with no weights has a stub."""
    chain = getattr(optimizer, "chained_optimizers", None)
    if chain is not None:
        return [member for one in chain for member in _members(one)]
    return [optimizer] * isinstance(getattr(optimizer, "optimizer", None), Optimizer)


def _weights_behind(member: Any) -> list[Tensor]:
    if hasattr(member, "buffers"):  # a distributed one
        return [weight for buffer in member.buffers for weight in buffer.params]
    groups = [*getattr(member, "float16_groups", ()), *getattr(member, "fp32_from_fp32_groups", ())]
    return [weight for group in groups for weight in group] or member.get_parameters()


def _link(members: list[Any]) -> Optimizer:
    """One step runs them all, so each stands for all their weights."""
    if id(members[0].optimizer) not in MODEL_WEIGHTS:
        weights = [weight for member in members for weight in _weights_behind(member)]
        for member in members:
            link_weights(member.optimizer, weights)
    optimizer: Optimizer = members[0].optimizer
    return optimizer


def _chains() -> list[list[Any]]:
    """The longest first, so that a chain is linked before its members."""
    found = instances_of(f"{_OPTIMIZERS}:MegatronOptimizer") if MainGradStack.is_imported() else []
    return sorted(filter(None, map(_members, found)), key=len, reverse=True)


class MainGradStack(PieceStack):
    library = _OPTIMIZERS

    def __init__(self, model: nn.Module, team: Team) -> None:
        own = set(map(id, model.parameters()))
        members: list[Any] = next(
            (one for one in _chains() if not own.isdisjoint(weights_of([_link(one)]))), []
        )
        self._loss_scaler = members[0].__dict__.get("grad_scaler") if members else None
        self._runs: dict[int, range] = {}  # that this rank reduces, under the distributed optimizer
        for member in (one for one in members if hasattr(one, "model_param_gbuf_map")):
            self._runs |= {id(weight): range(0) for weight in _weights_behind(member)}
            for weight in member.model_param_gbuf_map:
                run = member._get_model_param_range_map(weight)["param"]
                self._runs[id(weight)] = range(run.start, run.end)
        self._state: Any = sys.modules.get("megatron.core.parallel_state")
        is_split = any(getattr(weight, "tensor_model_parallel", False) for weight in model.parameters())
        if self._state and self._state.model_parallel_is_initialized():
            tensor = ranks_in(self._state.get_tensor_model_parallel_group())
            data = ranks_in(self._state.get_data_parallel_group(with_context_parallel=True))
            is_sharded = (
                len(tensor) > 1 or bool(self._runs) or self._state.get_expert_model_parallel_world_size() > 1
            )
            team, self.can_replay = team.spanning([tensor, data], is_sharded=is_sharded), False
            self.is_data_parallel = self._state.get_data_parallel_world_size() == team.world
        elif is_split and team.world > 1:
            raise UsageError(
                "Megatron Core's parallel_state does not say how this model is split, so it is not recorded"
            )
        else:
            self._state = None
        self.owns_update = bool(members)
        super().__init__(model, team)

    @staticmethod
    def fits(model: nn.Module, team: Team) -> bool:
        return any(hasattr(weight, "main_grad") for weight in model.parameters())

    @staticmethod
    def link_master_weights() -> Iterator[Optimizer]:
        for members in _chains():
            _link(members)
        yield from ()

    @staticmethod
    def patches(hooks: StepHooks) -> list[Patch]:
        def on_step(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            step = partial(original, optimizer, *args, **kwargs)
            return hooks.as_update(lambda: _link(members) if (members := _members(optimizer)) else None, step)

        def on_backward(original: Any, output: Tensor, gradient: Tensor | None) -> Any:
            """It calls autograd's engine itself. With a gradient, the output is no loss, and has been freed."""
            return hooks.on_backward(lambda _: original(output, gradient), output if gradient is None else ())

        def on_free(original: Any, output: Any, /, *args: Any, **kwargs: Any) -> None:
            """A pipeline swaps each stage's output for one unwritten entry. A loss is no larger, and is spared."""
            if not (isinstance(output, Tensor) and output.numel() == 1):
                original(output, *args, **kwargs)

        kinds = "MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer"
        return [
            *(Patch(f"{_OPTIMIZERS}:{kind}.step", on_step) for kind in kinds),
            Patch(f"{_SCHEDULES}:custom_backward", on_backward),
            Patch(f"{_SCHEDULES}:deallocate_output_tensor", on_free),
        ]

    def _named_weights(self) -> dict[str, Tensor]:
        """A stage numbers its layers from 0, but each knows its number in the whole model."""
        children = list(self.model.children())
        is_chunked = type(self.model) is nn.Module and all(map(is_wrapper, children))  # by virtual stages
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
        return {name: self._piece(one) for name, one in self.weights.items() if hasattr(one, "main_grad")}

    def _piece(self, weight: Any) -> Piece:
        def gradient() -> Tensor | None:
            values: Tensor = weight.main_grad.view(-1)[run.start : run.stop]
            return None if getattr(weight, "shared", False) else values

        run = self._runs.get(id(weight), range(weight.numel()))
        shape, boxes = list(weight.shape), list(boxes_of_run(weight.shape, run.start, run.stop))
        state, rank, groups = self._state, self.team.rank or 0, []
        is_expert = state and not getattr(weight, "allreduce", True)
        if state and getattr(weight, "tensor_model_parallel", False):
            group = (
                state.get_expert_tensor_parallel_group()
                if is_expert
                else state.get_tensor_model_parallel_group()
            )
            boxes = [part for box in boxes for part in _in_whole(box, weight, group)]
            shape[weight.partition_dim] *= group.size()
            groups.append(group)
        if is_expert:  # each rank names its own from 0, so they are stacked along a new first axis
            group = state.get_expert_model_parallel_group()
            boxes = [((dist.get_rank(group), *offsets), (1, *sizes)) for offsets, sizes in boxes]
            shape.insert(0, group.size())
            groups.append(group)
        if id(weight) in self._runs:
            data = partial(
                state.get_data_parallel_group, with_context_parallel=True, partial_data_parallel=True
            )
            groups.append(
                state.get_expert_data_parallel_group(partial_expert_data_parallel=True)
                if is_expert
                else data()
            )
        holder = rank - sum(rank - min(ranks_in(group)) for group in groups)  # the groups are axes of a grid
        return Piece(tuple(shape), tuple(boxes), holder, gradient)

    def scaler(self, seen: Any) -> Any:
        return self._loss_scaler.scale if self._loss_scaler else seen

    def gradient_of(self, weight: Tensor) -> Tensor | None:
        return getattr(weight, "main_grad", weight.grad)


def _in_whole(box: Box, weight: Any, group: Any) -> Iterator[Box]:
    """With a stride, as in a gated MLP, the whole is so many blocks, and each rank has a part of each."""
    dim, size = weight.partition_dim, weight.shape[weight.partition_dim] // weight.partition_stride
    (offsets, sizes), parts, own = box, group.size(), dist.get_rank(group)
    if weight.partition_stride > 1 and math.prod(weight.shape[:dim]) > 1:
        raise UsageError("a weight is split with a stride along an inner axis, so this model is not recorded")
    start, stop = offsets[dim], offsets[dim] + sizes[dim]
    while start < stop:
        block, within = divmod(start, size)
        count, at = min(size - within, stop - start), (block * parts + own) * size + within
        yield (*offsets[:dim], at, *offsets[dim + 1 :]), (*sizes[:dim], count, *sizes[dim + 1 :])
        start += count
