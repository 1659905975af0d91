"""The autograd graph of a loss, just before its backward pass."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from gradtool.recorder.hooks.private import node_number
from gradtool.recorder.trace.nests import tensors_in

_MAX_NODES = 100_000
_VIEW = re.compile(
    "T|Transpose|Permute|View|UnsafeView|ReshapeAlias|Slice|Select|Expand|AsStrided|Squeeze|Unsqueeze|Alias|Unbind|"
    "Split|SplitWithSizes"
)


def operation_of(node: Any) -> str:
    """The operation of an autograd node: `Softmax` for SoftmaxBackward0."""
    return type(node).__name__.partition("Backward")[0]


def is_view(node: Any) -> bool:
    return bool(_VIEW.fullmatch(operation_of(node)))


def keeps_values(node: Any) -> bool:
    """Whether the node only passes on its input's entries, as a view, a copy or a cast does."""
    return is_view(node) or operation_of(node) in ("ToCopy", "Clone", "Index")


def source_of(node: Any, position: int = 0) -> Any:
    """The node that computed one of this node's inputs, skipping views and casts. None if it needs no gradient."""
    source = node.next_functions[position][0]
    return source_of(source) if keeps_values(source) else source


def leaves_under(node: Any, seen: set[Any]) -> Iterator[Tensor]:
    """Yields the leaf tensors that the node depends on. It skips the nodes in `seen`, and adds those it visits."""
    stack = [node]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [source for source, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


class LossGraph:
    """The autograd nodes under a loss. A reentrant checkpoint or a compiled function is a single node."""

    def __init__(self, roots: Any) -> None:
        self.roots: list[Any] = [root.grad_fn for root in tensors_in(roots) if root.grad_fn]
        self.nodes = list(self.roots)
        # The nodes that use each node's result.
        self.users: dict[Any, list[Any]] = {node: [] for node in self.nodes}
        for node in self.nodes:  # breadth first: the list grows meanwhile
            for source, _ in node.next_functions if len(self.nodes) < _MAX_NODES else ():
                if source in self.users:
                    self.users[source].append(node)
                elif source is not None:
                    self.users[source] = [node]
                    self.nodes.append(source)
        self._leaf_nodes: dict[int, Any] = {
            id(node.variable): node for node in self.nodes if hasattr(node, "variable")
        }
        self.leaves: dict[int, Tensor] = {key: node.variable for key, node in self._leaf_nodes.items()}

    @property
    def parameters(self) -> dict[int, Tensor]:
        return {key: leaf for key, leaf in self.leaves.items() if isinstance(leaf, nn.Parameter)}

    def users_of(self, key: int) -> list[Any]:
        """The nodes that use the weight with this id."""
        return self.users.get(self._leaf_nodes.get(key), [])

    def downstream_of(self, keys: Collection[int]) -> set[int]:
        """The ids of the weights that are applied to a result of the weights with these ids."""
        reached = {node for key, node in self._leaf_nodes.items() if key in keys}
        # The nodes that depend on one weight and no data, such as its transpose, with that weight's id.
        weight_of = {node: key for key, node in self._leaf_nodes.items()}
        applied = set()
        for node in sorted(set(self.nodes) - weight_of.keys(), key=node_number):
            sources = [source for source, _ in node.next_functions]
            weights = {weight_of.get(source) for source in sources}
            if len(weights) == 1 and None not in weights and operation_of(node) != "Embedding":
                weight_of[node] = weight_of[sources[0]]
            if not reached.isdisjoint(sources):
                reached.add(node)
                applied |= {key for key in weights if key is not None}
        return applied
