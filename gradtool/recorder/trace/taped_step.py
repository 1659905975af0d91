"""One recorded step, with what is needed to replay it after the script has moved on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import InitVar, dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from gradtool.recorder.hooks.calls import Kind
from gradtool.recorder.trace.calls import Call, ExternalTensor, Segment, backward_ends, with_ancestors
from gradtool.recorder.trace.nests import tensors_in
from gradtool.recorder.trace.sandbox import Obstacle
from gradtool.recorder.trace.trace import named_arguments
from gradtool.recorder.trace.unsharded import Unsharded
from gradtool.recorder.trace.variables import Variables
from gradtool.training.ranks import rank_and_world


class ReplayGroup(Protocol):
    """The ranks that replay a step together. `gather` and `before_collective` raise Obstacle if a rank is missing."""

    unsharded: Unsharded | None
    obstacle: str | None
    is_waiting: bool

    @property
    def nbytes(self) -> int: ...

    def gather(self, *, to_host: bool = False) -> Unsharded: ...

    def before_collective(self, name: str) -> None: ...

    def leave(self) -> None: ...


@dataclass(eq=False)
class TapedStep:
    segment: InitVar[Segment]
    models: Sequence[nn.Module]
    losses: list[Tensor] | None  # as passed to backward; None if the step did not get that far
    loss_scale: float = 1.0
    was_edited: bool = False  # the script accessed the gradients before they were measured
    variables: Variables | None = None
    copies: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by id, each tensor and its copy
    has_later_weights: bool = False  # the weights have since been updated, and there are no copies
    rank_group: ReplayGroup | None = None  # of a sharded model
    obstacle: str | None = None  # why it cannot be replayed

    def __post_init__(self, segment: Segment) -> None:
        self.calls = with_ancestors(segment.calls)
        self._functions = [call.function for call in self.calls]  # keeps the modules alive
        self.preparations, self.gap = list(segment.preparations), segment.gap
        # Two recorders of one model share one replay, and one message.
        self.shared: dict[str, Any] = segment.shared.setdefault(next(reversed(self.calls), None), {})

    def _roots(self) -> list[object]:
        arguments = (part for call in self.calls for part in (*call.args, call.kwargs))
        return [*self.models, *self._functions, *arguments]

    def tensors(self) -> list[Tensor]:
        """The weights and buffers of the step's modules, and its inputs."""
        modules = dict.fromkeys(root for root in self._roots() if isinstance(root, nn.Module))
        found = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
        found += [leaf.tensor for call in self.calls for leaf in call.externals()]
        return list({id(tensor): tensor for tensor in found}.values())

    def save_variables(self) -> None:
        self.variables = Variables()
        for root in self._roots():
            self.variables.add(root)

    def save_tensors(self, most_bytes: int) -> None:
        """Copies the step's tensors to the host, if they fit in `most_bytes`. Frozen weights need no copy."""
        changing = [
            tensor
            for tensor in self.tensors()
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
        ]
        if max(nbytes_of(changing), self.rank_group.nbytes if self.rank_group else 0) > most_bytes:
            return
        if self.rank_group:
            with suppress(Obstacle):
                self.rank_group.gather(to_host=True)
        copies = {id(tensor): (tensor, tensor.detach().to("cpu", copy=True)) for tensor in changing}
        self.copies = copies | self.copies
        for leaf in (leaf for call in self.calls for leaf in call.externals()):
            if leaf.copy is None and id(leaf.tensor) in self.copies and leaf.original_values() is not None:
                leaf.copy = None if leaf.tensor.requires_grad else self.copies[id(leaf.tensor)][1]

    @property
    def copied_bytes(self) -> int:
        gathered = self.rank_group.nbytes if self.rank_group and self.rank_group.unsharded else 0
        return gathered + nbytes_of([copy for _, copy in self.copies.values()])

    def drop_copies(self) -> None:
        self.copies = {}
        if self.rank_group:
            self.rank_group.unsharded = None

    def training_calls(self) -> list[Call]:
        """The step's calls, without any evaluation that ran just before it."""
        used = with_ancestors([call for call in self.calls if call.has_backward])
        # If a module left a result in an attribute, the call that produced it cannot be traced back.
        if not used or self.gap or any(leaf.node for call in used for leaf in call.externals()):
            used = with_ancestors([call for call in self.calls if call.state.wants_gradients])
        chosen = set(used)
        return [call for call in self.calls if call in chosen]

    def inputs(self, calls: Sequence[Call] | None = None) -> Iterator[tuple[str, Call, Tensor]]:
        """Yields the name, the call and the original values of each data tensor passed to these calls, or to any."""
        seen = set()
        # On several ranks, a step with no update also holds the next forward pass, which is cut off here.
        ends = backward_ends(self.calls) if self.losses else []
        wanted = set(self.calls if calls is None else calls)
        for call in filter(wanted.__contains__, self.calls[: max(ends, default=None)]):
            is_module = call.is_training is not None
            prefix = "" if is_module else f"{getattr(call.function, '__name__', 'function')}."
            for name, leaf in named_arguments(call.function, call.args, call.kwargs):
                if not isinstance(leaf, ExternalTensor) or leaf.node or isinstance(leaf.tensor, nn.Parameter):
                    continue
                if id(leaf.tensor) not in seen and (tensor := leaf.original_values()) is not None:
                    seen.add(id(leaf.tensor))
                    yield prefix + name, call, tensor


def nbytes_of(tensors: object) -> int:
    materialised = (tensor for tensor in tensors_in(tensors) if not nn.parameter.is_lazy(tensor))
    return sum(tensor.numel() * tensor.element_size() for tensor in materialised)


def may_be_received(call: Call, tensor: Tensor) -> bool:
    """Whether the tensor may be an activation or a gradient from another pipeline stage, rather than data."""
    is_activation = tensor.requires_grad and not isinstance(tensor, nn.Parameter)
    return (rank_and_world()[1] or 1) > 1 and (is_activation or call.kind is Kind.BACKWARD)
