"""Measures the RMS of each module's output at audited steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradtool.recorder.fingerprints.smoothness import is_smooth
from gradtool.recorder.hooks import private
from gradtool.recorder.hooks.calls import CallHooks
from gradtool.recorder.trace.nests import tensors_in
from gradtool.recorder.trace.operands import is_plain
from gradtool.training import live

_LONGEST_ROW = 4096
_MOST_CALLS = 20_000  # before one backward pass


class ModuleCall(NamedTuple):
    """The sum of squares of one module call's output, still on its device."""

    module: int  # its id
    dtype: torch.dtype
    numel: int
    squares: Tensor


class OutputSums(NamedTuple):
    module_type: str
    numel: int
    squares: float

    def as_record(self) -> list[Any]:
        """The journal's record: the module's class, its outputs' number of entries, and their RMS if finite."""
        size = math.sqrt(self.squares / self.numel)
        return [self.module_type, self.numel, float(f"{size:.9g}") if math.isfinite(size) else None]


def merge_output_sums(parts: Iterable[Mapping[str, OutputSums]]) -> dict[str, OutputSums]:
    joined: dict[str, OutputSums] = {}
    for part in parts:
        for name, sums in part.items():
            _, numel, squares = joined.get(name, ("", 0, 0.0))
            joined[name] = OutputSums(sums.module_type, numel + sums.numel, squares + sums.squares)
    return joined


class OutputWatcher:
    """Measures module outputs. It is per process, since a recording begins only after the first backward pass."""

    def __init__(self, hooks: CallHooks, is_training: Callable[[], bool]) -> None:
        self._hooks, self._is_training = hooks, is_training
        self._requesters: set[int] = set()
        self.calls: list[ModuleCall] = []  # since the last backward pass
        self.is_smooth = False  # whether the latest backward pass's graph is known to be smooth

    def switch(self, requester: object, is_on: bool) -> None:
        """Turns measuring on or off for one requester. Outputs are measured while any requester wants them."""
        (self._requesters.add if is_on else self._requesters.discard)(id(requester))
        self._hooks.switch_watcher(self._measure, bool(self._requesters))

    def before_backward(self, roots: Any) -> None:
        self.is_smooth = False
        with suppress(Exception):
            self.is_smooth = bool(self.calls) and is_smooth(roots)

    def _measure(self, module: nn.Module, args: Any, result: Any) -> None:
        is_recomputed = private.graph_task() != -1  # by activation checkpointing
        if (
            is_recomputed
            or len(self.calls) > _MOST_CALLS
            or not self._is_training()
            or private.is_capturing()
        ):
            return
        with suppress(Exception):  # a module that returns no float tensor is skipped
            output = next(
                tensor for tensor in tensors_in(result) if tensor.ndim and tensor.is_floating_point()
            ).detach()
            if is_plain(output) and output.numel():
                # Row by row, since torch's norm of a whole tensor rounds too much, and would depend on the batch's
                # split.
                wide = torch.promote_types(output.dtype, torch.float32)
                if (
                    output.ndim > 3
                    and output.is_contiguous()
                    and math.prod(output.shape[-2:]) <= _LONGEST_ROW
                ):
                    output = output.flatten(-2)  # short rows, as in an image, are several times slower
                squares = torch.linalg.vector_norm(output, dim=-1, dtype=wide).square_().sum()
                self.calls.append(ModuleCall(id(module), output.dtype, output.numel(), squares))


def output_sums(
    calls: Iterable[ModuleCall], modules: Iterable[tuple[str, nn.Module]]
) -> dict[str, OutputSums]:
    """The outputs' sums of squares by module name, in order of return. Of nested wrappers, the innermost counts."""
    known = {id(module): (name, type(module).__name__) for name, module in reversed(list(modules))}
    chosen: dict[str, int] = {}
    kept = [
        call
        for call in calls
        if call.module in known and chosen.setdefault(known[call.module][0], call.module) == call.module
    ]
    values = np.zeros(len(kept))
    for device in {call.squares.device for call in kept}:
        places = [at for at, call in enumerate(kept) if call.squares.device == device]
        values[places] = live.host_copy(torch.stack([kept[at].squares for at in places]))().numpy()
    return merge_output_sums(
        {known[call.module][0]: OutputSums(known[call.module][1], call.numel, squares)}
        for call, squares in zip(kept, values.tolist(), strict=True)
    )
