"""The records on the tape: calls, with a placeholder for each tensor among their arguments."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradtool.recorder.hooks.calls import Kind
from gradtool.recorder.hooks.frames import Site
from gradtool.recorder.hooks.private import local_part, version_of
from gradtool.recorder.trace.nests import Leaf, leaves
from gradtool.recorder.trace.rng import CallState

_INPUTS = 4  # the first inputs of a forward pass, which represent its batch


def _deleted(*_: Any, **__: Any) -> None:
    raise ReferenceError("the script has deleted a module that the step called")


@dataclass(eq=False, slots=True)
class Call:
    """One top-level call of the training loop: a module, a torch function or a backward pass."""

    kind: Kind
    target: Any  # what was called, or a weak reference to it
    state: CallState
    site: Site
    oldest: int  # the number of the earliest optimizer step that it depends on
    is_training: bool | None  # the module's mode; None for a function
    args: Any = ()
    kwargs: Any = None
    nbytes: int = 0
    has_backward: bool = False

    @property
    def function(self) -> Any:
        function = self.target() if type(self.target) is weakref.ref else self.target
        return _deleted if function is None else function

    def leaves(self) -> Iterator[Any]:
        return (leaf for _, leaf in leaves((self.args, self.kwargs)))

    def externals(self) -> Iterator[ExternalTensor]:
        return (leaf for leaf in self.leaves() if isinstance(leaf, ExternalTensor))

    def producers(self) -> Iterator[Call]:
        """The earlier calls whose results are among the arguments."""
        return (leaf.call for leaf in self.leaves() if isinstance(leaf, CallOutput))


@dataclass(eq=False, slots=True)
class CallOutput(Leaf):
    """The placeholder for a result of an earlier call."""

    call: Call
    position: int
    tensor: weakref.ref[Tensor]
    requires_grad: bool
    is_leaf: bool


@dataclass(eq=False, slots=True)
class ExternalTensor(Leaf):
    """The placeholder for a tensor that no taped call produced, such as the batch."""

    tensor: Tensor
    version: int
    node: str | None  # the name of its grad_fn, as when a module has left it in an attribute
    copy: Tensor | None

    def original_values(self) -> Tensor | None:
        """The tensor as it was at the call. None if it has been overwritten, and was too large to copy."""
        tensor, copy = self.tensor, self.copy
        if copy is None:
            return tensor if tensor.requires_grad or version_of(tensor) == self.version else None
        copy = copy.to(tensor.device)
        # Compare values, since numpy and `.data` write without a new version. Local parts avoid a collective.
        now, then = local_part(tensor), local_part(copy)
        if (now.shape, now.dtype) != (then.shape, then.dtype):
            return copy
        return tensor if ((now == then) | ((now != now) & (then != then))).all() else copy


@dataclass(frozen=True, slots=True)
class GeneratorState(Leaf):
    device: torch.device
    state: Tensor


@dataclass(slots=True)
class Preparation:
    """A call that only prepares data. Its arguments are kept, to trace a NaN in the batch back to its line."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor
    site: Site
    nbytes: int


@dataclass(eq=False)
class Segment:
    """The calls that were recorded between two optimizer steps."""

    calls: list[Call] = field(default_factory=list)
    preparations: deque[Preparation] = field(default_factory=deque)
    gap: str | None = None  # why the calls are incomplete: a key of `report.causes.OBSTACLES`
    bad_loss: Call | None = None  # the script's check of a nonfinite loss, until a backward pass
    shared: dict[Any, Any] = field(default_factory=dict)  # results that this process's recorders share


def backward_ends(calls: list[Call]) -> list[int]:
    """For each backward pass, the index just after its call."""
    return [index + 1 for index, call in enumerate(calls) if call.has_backward]


def last_pass(calls: list[Call]) -> list[Call]:
    """The calls of the latest micro-batch: those that follow the previous backward pass."""
    earlier = (index for index in range(len(calls) - 1, 0, -1) if calls[index - 1].has_backward)
    return calls[next(earlier, 0) :]


def forward_inputs(calls: Iterable[Call], most: int = _INPUTS) -> dict[str, Tensor]:
    """The first data tensors that went into a forward pass, by keyword. A positional one is named `input N`."""
    found: dict[str, Tensor] = {}
    for call in calls:
        for (*_, key), leaf in leaves((call.args, call.kwargs)) if call.state.wants_gradients else ():
            if not isinstance(leaf, ExternalTensor) or leaf.node or leaf.tensor.requires_grad:
                continue
            if leaf.tensor.ndim:
                is_keyword = type(key) is str and key.isidentifier() and key not in found
                found[key if is_keyword else f"input {len(found) + 1}"] = leaf.tensor
                if len(found) == most:
                    return found
    return found


def with_ancestors(calls: list[Call]) -> list[Call]:
    """The calls, preceded by all earlier calls whose results they use, as a GAN's generator step does."""
    given, known, earlier = set(calls), set(calls), []
    stack = [(call, call.producers()) for call in reversed(calls)]  # a long loop is too deep to recurse
    while stack:
        producer = next((candidate for candidate in stack[-1][1] if candidate not in known), None)
        if producer:
            known.add(producer)
            stack.append((producer, producer.producers()))
        elif (call := stack.pop()[0]) not in given:
            earlier.append(call)
    return [*earlier, *calls]
