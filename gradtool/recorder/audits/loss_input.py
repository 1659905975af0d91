"""The `loss_input` audit."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradtool.recorder.audits.audit import Audit, Report, Update
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.hooks import private
from gradtool.recorder.hooks.frames import Site
from gradtool.recorder.hooks.private import node_number, saved_by, shape_of
from gradtool.recorder.trace.graph import LossGraph, is_view, operation_of, source_of
from gradtool.recorder.trace.nests import tensors_in

_UPDATES = 3  # before a report
_CHECKED_ROWS, _MAX_TOKEN_TENSORS, _MIN_LABELS = 8, 8, 8
_LOSS_NODE = re.compile(r".*Loss|LogSoftmax|BinaryCross|Sub|Mean|Sum")
_KL_MODULE = re.compile(r"KL|KD|Distil+(ation)?Loss")

_Message = tuple[str, str, str]  # summary, detail and advice
_NO_LABELS = (
    "every label is the ignore_index",
    "So the loss has nothing to learn from.",
    "Check the collator's mask, and whether truncation cuts off the answers.",
)
_UNSHIFTED_LABELS = (
    "the labels are the input tokens",
    "Each position is trained to predict the token that it was given.",
    "Shift the labels by one for next-token prediction, or mask the inputs for masked prediction.",
)
_KL_OF_PROBABILITIES = (
    "kl_div is given probabilities",
    "It expects log-probabilities as its first argument.",
    "Pass log_softmax(logits).",
)
_BROADCAST = (
    "the loss compares every prediction with every target",
    "Shapes such as [N, 1] and [N] broadcast to [N, N], so the model can learn only the mean.",
    "Give the predictions and the targets the same shape, as with squeeze(-1).",
)


class LossInput(Audit):
    """The loss gets the wrong input: probabilities in place of logits, as with a softmax before `cross_entropy`;
    shapes that broadcast to N x N; only ignored labels; or labels that equal the input tokens. Compiled and fused
    losses are not checked.

    The audit reads the autograd graph, so it does not matter where the loss is called.
    """

    cause = "loss_input"

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._tokens: list[Tensor] = []  # embedded in this forward pass
        self._softmaxes: set[int] = set()  # numbers of the compiled nodes that return probabilities
        self._linear_rows: set[int] = set()  # the row counts of this forward pass's linear layers
        self._has_kl_module = False
        self._found: list[set[_Message]] = []  # in each backward pass since the last update
        self._counts: Counter[_Message] = Counter()
        self._site = Site()

    def after_module(self, module: nn.Module, args: Any, result: Any) -> None:
        self._has_kl_module |= bool(_KL_MODULE.search(type(module).__name__))
        if isinstance(module, nn.Linear) and type(result) is Tensor and not result.is_nested:
            self._linear_rows.add(result.shape[:-1].numel())
        is_compiled = private.is_compiled(type(module))
        if (is_compiled or isinstance(module, nn.Embedding)) and torch.is_grad_enabled():
            for given in tensors_in(args)[:1]:
                if type(given) is Tensor and not given.is_floating_point():
                    self._tokens.append(given)
            del self._tokens[_MAX_TOKEN_TENSORS:]
        for output in tensors_in(result)[:1] if is_compiled else ():
            if type(output) is Tensor and output.grad_fn and output.ndim > 1 and output.shape[-1] > 1:
                rows = output.detach()[:_CHECKED_ROWS].float()
                if rows.min() >= 0 and (rows.sum(-1) - 1).abs().max() < 0.01:
                    self._softmaxes.add(node_number(output.grad_fn))

    def on_graph(self, graph: LossGraph) -> None:
        kinds = {kind for kind in set(map(type, graph.nodes)) if _LOSS_NODE.match(kind.__name__)}
        nodes = [node for node in graph.nodes if type(node) in kinds]
        found = set(filter(None, map(self._fault_of, nodes)))
        targets = [_labels_of(node) for node in nodes if operation_of(node).startswith("NllLoss")]
        if targets and all(target and not target.is_counted.any() for target in targets):
            found.add(_NO_LABELS)
        elif any(target and self._are_inputs(*target) for target in targets):
            found.add(_UNSHIFTED_LABELS)
        self._found.append(found)
        self._tokens, self._softmaxes, self._linear_rows = [], set(), set()
        if found:
            call = self.model.last_call("loss", "entropy", "kl_div") or self.model.last_call("")
            self._site = call.site if call else Site()

    def before_update(self, update: Update) -> Report | None:
        found, self._found = set.intersection(*self._found) if self._found else set(), []
        self._counts.update(found)
        message = next((message for message in sorted(found) if self._counts[message] >= _UPDATES), None)
        return Report(*message, self._site) if message else None

    def _source_operation(self, node: Any, position: int = 0) -> str:
        """The operation that computed one of the node's inputs."""
        source = source_of(node, position)
        if self._softmaxes and source and node_number(source) in self._softmaxes:
            return "Softmax"
        return operation_of(source)

    def _calls_kl_div(self) -> bool:
        """Whether the step calls `kl_div`. The autograd graph cannot tell, since it looks like any `a - b * p`."""
        return self._has_kl_module or self.model.last_call("kl_div") is not None

    def _fault_of(self, node: Any) -> _Message | None:
        operation = operation_of(node)
        if operation in ("LogSoftmax", "BinaryCrossEntropyWithLogits"):
            if (source := self._source_operation(node).lower()) in ("softmax", "sigmoid"):
                builtin = "softmax" if operation == "LogSoftmax" else "sigmoid"
                return (
                    "the cross-entropy is given probabilities instead of logits",
                    f"The loss applies its own {builtin} after your {source}, which flattens the gradient.",
                    f"Pass the logits, and apply the {source} only to predict.",
                )
        elif operation.startswith("NllLoss") and saved_by(node, "reduction"):
            if (source := self._source_operation(node)) in ("Softmax", "Addmm", "Mm"):
                given = "probabilities" if source == "Softmax" else "logits"
                detail = "It expects log-probabilities, and does not apply log_softmax itself."
                return f"nll_loss is given {given}", detail, "Pass the logits to cross_entropy."
        elif operation == "Sub" and operation_of(source_of(node)) in ("NoneType", "Xlogy"):
            product = source_of(node, 1)
            has_softmax = operation_of(product) == "Mul" and self._source_operation(product, 1) == "Softmax"
            if has_softmax and self._calls_kl_div():
                return _KL_OF_PROBABILITIES
        elif operation in ("MseLoss", "SmoothL1Loss", "HuberLoss") and saved_by(node, "reduction"):
            if _is_broadcast(node, shape_of(node.next_functions[0][0] or node.next_functions[1][0])):
                return _BROADCAST
        elif operation in ("Mean", "Sum") and not shape_of(node):
            differences = _differences_in(source_of(node))
            if any(_is_broadcast(difference, shape_of(difference)) for difference in differences):
                return _BROADCAST
        return None

    def _are_inputs(self, labels: Tensor, is_counted: Tensor) -> bool:
        """Whether the labels equal the input tokens.

        An autoencoder is exempt: its decoder also gets the tokens shifted, or it has one vector for each sample.
        """
        count = len(labels)
        inputs = [ids.to(labels.device) for ids in self._tokens if ids.numel() == count and ids.ndim == 2]
        if not inputs or is_counted.sum() < _MIN_LABELS or len(inputs[0]) in self._linear_rows - {count}:
            return False
        is_same = any(torch.equal(ids.flatten()[is_counted], labels[is_counted]) for ids in inputs)
        shifted = (ids.roll(-1, dim).flatten() for ids in inputs for dim in (0, 1) if ids.shape[dim] > 1)
        return is_same and not any((ids == labels)[is_counted].float().mean() > 0.5 for ids in shifted)


class _Labels(NamedTuple):
    labels: Tensor  # flattened
    is_counted: Tensor  # False for the ignore_index


def _labels_of(node: Any) -> _Labels | None:
    labels = saved_by(node, "target")
    if type(labels) is not Tensor:
        return None
    ignored = min(saved_by(node, "ignore_index"), 1 << 62)  # autograd gives a negative one as unsigned
    labels = labels.flatten()
    return _Labels(labels, (labels >= 0) & (labels != ignored))


def _differences_in(node: Any, depth: int = 4) -> Iterator[Any]:
    """Yields the Sub nodes of a hand-written squared error, which may be scaled or clipped, or of `l1_loss`."""
    operation = operation_of(node)
    if not depth or operation not in ("Pow", "Abs", "Mul", "Div", "Add", "Maximum"):
        return
    sources = [source_of(node, position) for position in range(len(node.next_functions))]
    first = sources[0]
    is_difference = operation_of(first) == "Sub"
    is_square = operation == "Pow" or (operation == "Mul" and first is sources[-1])
    # l1_loss expands its input. Hand-written absolute differences of all pairs are an energy distance.
    is_l1 = is_difference and operation == "Abs" and operation_of(first.next_functions[0][0]) == "Expand"
    if is_l1 or (is_difference and is_square):
        yield first
    elif operation not in ("Pow", "Abs"):
        for source in sources:
            yield from _differences_in(source, depth - 1)


def _is_broadcast(node: Any, shape: torch.Size) -> bool:
    """Whether the node pairs N predictions with N constant targets in all N x N ways."""
    sources = [source for source, _ in node.next_functions if source is not None]
    if len(sources) != 1 or not (is_view(sources[0]) or operation_of(node) == "Sub"):
        return False
    predictions = sources[0].next_functions[0][0] if operation_of(sources[0]) == "Expand" else sources[0]
    count = shape_of(predictions).numel()
    return count > 1 and shape.numel() == count * count and max(shape) == count
