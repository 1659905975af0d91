"""The `loss_input` audit."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradtool.recorder.audits.audit import Audit, Report, Update
from gradtool.recorder.audits.model import AuditedModel
from gradtool.recorder.hooks import private
from gradtool.recorder.hooks.frames import Site
from gradtool.recorder.hooks.private import node_number, saved_by, shape_of
from gradtool.recorder.trace.graph import LossGraph, is_view, operation_of, source_of
from gradtool.recorder.trace.nests import tensors_in

_UPDATES = 3
_ROWS, _LEAST_TOKENS = 8, 8
_OF_A_LOSS = re.compile(r".*Loss|LogSoftmax|BinaryCross|Sub|Mean|Sum")
_KL = re.compile(r"KL|KD|Distil+(ation)?Loss")
_Words = tuple[str, str, str]
_LOGITS = "Give it the logits, and apply the {} only to predict."


class LossInput(Audit):
    """The loss gets the wrong input: probabilities in place of logits, as with a softmax before `cross_entropy`;
    shapes that broadcast to N x N; only ignored labels; or labels that equal the input tokens. Compiled and fused
    losses are not checked.

    The audit reads the autograd graph, so it does not matter where the loss is called.
    """

    cause = "loss_input"

    def __init__(self, model: AuditedModel) -> None:
        super().__init__(model)
        self._tokens: list[Tensor] = []  # that this forward pass has embedded
        self._softmaxes: set[int] = set()  # the numbers of the compiled nodes whose results are probabilities
        self._rows: set[int] = set()  # that each of its linear layers was applied to
        self._has_kl_module = False
        self._found: list[set[_Words]] = []  # in each backward pass since the last update
        self._counts: Counter[_Words] = Counter()
        self._site = Site()

    def after_module(self, module: nn.Module, args: Any, result: Any) -> None:
        self._has_kl_module |= bool(_KL.search(type(module).__name__))
        if isinstance(module, nn.Linear) and type(result) is Tensor and not result.is_nested:
            self._rows.add(result.shape[:-1].numel())
        is_compiled = private.is_compiled(type(module))
        if (is_compiled or isinstance(module, nn.Embedding)) and torch.is_grad_enabled():
            given = tensors_in(args)[:1]
            self._tokens += [one for one in given if type(one) is Tensor and not one.is_floating_point()]
            del self._tokens[_ROWS:]
        for output in tensors_in(result)[:1] if is_compiled else ():
            if type(output) is Tensor and output.grad_fn and output.ndim > 1 and output.shape[-1] > 1:
                rows = output.detach()[:_ROWS].float()
                if rows.min() >= 0 and (rows.sum(-1) - 1).abs().max() < 0.01:
                    self._softmaxes.add(node_number(output.grad_fn))

    def on_graph(self, graph: LossGraph) -> None:
        kinds = {kind for kind in set(map(type, graph.nodes)) if _OF_A_LOSS.match(kind.__name__)}
        nodes = [node for node in graph.nodes if type(node) in kinds]
        found = {words for node in nodes for words in self._faults_of(node)}
        labels = [self._labels_of(node) for node in nodes if operation_of(node).startswith("NllLoss")]
        if labels and all(one and not one[1].any() for one in labels):
            summary = "every label is the ignore_index", "So the loss has nothing to learn from."
            found.add((*summary, "Look at the collator's mask, and at truncation that cuts off the answers."))
        elif any(one and self._are_inputs(*one) for one in labels):
            summary = (
                "the labels are the input tokens",
                "Each position is asked for the token that it was given.",
            )
            found.add(
                (*summary, "Shift the labels by one for next-token prediction, or mask the inputs of a copy.")
            )
        self._found.append(found)
        self._tokens, self._softmaxes, self._rows = [], set(), set()
        if found:
            call = self.model.last_call("loss", "entropy", "kl_div") or self.model.last_call("")
            self._site = call.site if call else Site()

    def before_update(self, update: Update) -> Report | None:
        found, self._found = set.intersection(*self._found) if self._found else set(), []
        self._counts.update(found)
        words = next((words for words in sorted(found) if self._counts[words] >= _UPDATES), None)
        return Report(*words, self._site) if words else None

    def _source(self, node: Any, position: int = 0) -> str:
        source = source_of(node, position)
        return (
            "Softmax"
            if self._softmaxes and source and node_number(source) in self._softmaxes
            else operation_of(source)
        )

    def _calls_kl_div(self) -> bool:
        """Its graph is that of any `a - b * p`."""
        return self._has_kl_module or self.model.last_call("kl_div") is not None

    def _faults_of(self, node: Any) -> Iterator[_Words]:
        operation = operation_of(node)
        if operation in ("LogSoftmax", "BinaryCrossEntropyWithLogits"):
            if (source := self._source(node)) in ("Softmax", "Sigmoid"):
                detail = f"It applies a {'softmax' if operation == 'LogSoftmax' else 'sigmoid'} of its own, after that "
                detail += f"{source.lower()}, which flattens its gradient."
                yield (
                    "the cross-entropy is given probabilities for logits",
                    detail,
                    _LOGITS.format(source.lower()),
                )
        elif operation.startswith("NllLoss") and saved_by(node, "reduction"):
            if (source := self._source(node)) in ("Softmax", "Addmm", "Mm"):
                given = "probabilities" if source == "Softmax" else "logits"
                detail = "It takes log-probabilities, and applies no log_softmax of its own."
                yield f"nll_loss is given {given}", detail, "Give the logits to cross_entropy."
        elif operation == "Sub" and operation_of(source_of(node)) in ("NoneType", "Xlogy"):
            product = source_of(node, 1)
            if (
                operation_of(product) == "Mul"
                and self._source(product, 1) == "Softmax"
                and self._calls_kl_div()
            ):
                detail = "It takes log-probabilities as its first argument."
                yield "kl_div is given probabilities", detail, "Give it log_softmax(logits)."
        elif operation in ("MseLoss", "SmoothL1Loss", "HuberLoss") and saved_by(node, "reduction"):
            yield from _broadcast(node, shape_of(node.next_functions[0][0] or node.next_functions[1][0]))
        elif operation in ("Mean", "Sum") and not shape_of(node):
            for difference in _errors_in(source_of(node)):
                yield from _broadcast(difference, shape_of(difference))

    @staticmethod
    def _labels_of(node: Any) -> tuple[Tensor, Tensor] | None:
        """Also which of them count. autograd gives a negative ignore_index as an unsigned number."""
        labels = saved_by(node, "target")
        if type(labels) is not Tensor:
            return None
        return labels.flatten(), (labels.flatten() >= 0) & (
            labels.flatten() != min(saved_by(node, "ignore_index"), 1 << 62)
        )

    def _are_inputs(self, labels: Tensor, counts: Tensor) -> bool:
        """Not in an autoencoder, whose decoder is given them shifted, or which has one vector for each sample."""
        given = [one for one in self._tokens if one.numel() == len(labels) and one.ndim == 2]
        if not given or counts.sum() < _LEAST_TOKENS or len(given[0]) in self._rows - {len(labels)}:
            return False
        given = [one.to(labels.device) for one in given]
        is_same = any(torch.equal(one.flatten()[counts], labels[counts]) for one in given)
        shifted = (one.roll(-1, dim).flatten() for one in given for dim in (0, 1) if one.shape[dim] > 1)
        return is_same and not any((one == labels)[counts].float().mean() > 0.5 for one in shifted)


def _errors_in(node: Any, depth: int = 4) -> Iterator[Any]:
    """The differences whose squares, maybe scaled or clipped, are these losses."""
    operation = operation_of(node)
    if not depth or operation not in ("Pow", "Abs", "Mul", "Div", "Add", "Maximum"):
        return
    sources = [source_of(node, at) for at in range(len(node.next_functions))]
    is_difference = operation_of(sources[0]) == "Sub"
    # l1_loss expands its input. By hand, the absolute differences of all pairs are an energy distance.
    is_l1 = is_difference and operation == "Abs" and operation_of(sources[0].next_functions[0][0]) == "Expand"
    if is_l1 or (
        is_difference and (operation == "Pow" or (operation == "Mul" and sources[0] is sources[-1]))
    ):
        yield sources[0]
    elif operation not in ("Pow", "Abs"):
        for source in sources:
            yield from _errors_in(source, depth - 1)


def _broadcast(node: Any, shape: torch.Size) -> Iterator[_Words]:
    """One side is N predictions, the other needs no gradient, and they have been paired in all N x N ways."""
    sources = [source for source, _ in node.next_functions if source is not None]
    if len(sources) == 1 and (is_view(sources[0]) or operation_of(node) == "Sub"):
        source = sources[0].next_functions[0][0] if operation_of(sources[0]) == "Expand" else sources[0]
        if (count := shape_of(source).numel()) > 1 and shape.numel() == count * count and max(shape) == count:
            yield (
                "the loss compares every prediction with every target",
                "Shapes such as [N, 1] and [N] broadcast to [N, N], so the model can learn only the mean.",
                "Give the predictions and the targets the same shape, as with squeeze(-1).",
            )
