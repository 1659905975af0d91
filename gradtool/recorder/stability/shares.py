"""Estimates each sample's gradient norm from the step's own backward pass, so that nothing runs twice.

A sample's gradient of a linear layer is the sum, over its positions, of the output's gradient times the input. That
is computed for up to 8 layers, on 32 random projections of each side. Each layer stands for the layers near it,
weighted by their gradient norms. Up to 32 MB of tensors are only kept, and projected if the step is a spike.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gradtool.recorder.hooks import private
from gradtool.recorder.stacks.plain import PlainStack
from gradtool.recorder.trace.nests import tensors_in
from gradtool.recorder.trace.operands import is_plain
from gradtool.signals import Floats

_LAYERS, _PROJECTIONS, _GROUPS = 8, 32, 256
_WIDEST = 8192  # more features than this, as a vocabulary has, are summed in groups and not projected
_CALLS = 4  # per layer and pass; the first that gets a gradient counts
_PIXELS = 256  # sampled from each image
_KEPT_INPUT_BYTES, _KEPT_BYTES = 4 << 20, 32 << 20
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


class Squares(NamedTuple):
    """One layer's squared gradient norm for each sample of one backward pass."""

    samples: Tensor
    positions: Tensor | None  # by sample and position; each row sums to its sample's value


class BatchShape(NamedTuple):
    samples: int
    length: int | None  # the sequence length, if the input is token ids
    sample_dim: int  # 1 if the sequence comes first


class Pass(NamedTuple):
    """One backward pass, with a function for each watched layer that computes its Squares."""

    form: BatchShape
    layers: dict[int, Callable[[], Squares | None]]  # by the module's id


class SampleSquares(NamedTuple):
    """The per-sample squared gradient norms of one rank's step."""

    squares: Floats  # by layer and sample
    weights: Floats  # for each layer: the squared gradient norm of the layers that it stands for
    positions: Sequence[Floats | None]  # for each sample, each position's share of it


@np.errstate(all="ignore")
def shares_of(squares: Floats, weights: Floats) -> Floats | None:
    """Each sample's share of the sum of all samples' squared gradient norms."""
    shares = np.nansum(weights[:, None] * squares / squares.sum(axis=1, keepdims=True), axis=0)
    return np.asarray(shares / shares.sum()) if shares.sum() > 0 else None


class SampleGradients:
    """Hooks the chosen layers, to capture each one's input and the gradient of its output."""

    def __init__(self, stack: PlainStack) -> None:
        self._stack = stack
        self.layers: dict[int, list[str]] = {}  # by each chosen module's id, the weights that it stands for
        self._calls: Counter[int] = Counter()
        self._running: Pass | None = None
        self.passes: list[Pass] = []  # since the last update
        self._kept = 0  # bytes
        self._sequence_first: list[int] = []  # the id of a module with `batch_first=False`, if any
        self._second_dim: int | None = None  # the batch size that its input shows

    @property
    def watched(self) -> list[int]:
        return [*self.layers, *self._sequence_first]

    def choose(self, called: Iterable[int], norms: Mapping[str, float]) -> None:
        """Chooses layers from the first to the last, more densely where the gradients are large.

        `called` has the ids of a forward pass's modules, in the order in which they returned.
        """
        stack, shapes = self._stack, self._stack.whole_shapes()
        names = {id(weight): name for name, weight in stack.weights.items() if name in norms}
        modules = {id(module): module for _, module in stack.modules}
        order = [key for key in dict.fromkeys(called) if key in modules]
        self._sequence_first = [key for key in order if vars(modules[key]).get("batch_first") is False][:1]
        # A tied weight counts for its last module, since most of its gradient comes from the output layer.
        places = {
            names[id(weight)]: at
            for at, key in enumerate(order)
            for weight in stack.weights_in(modules[key])
            if id(weight) in names
        }
        owned: list[list[str]] = [[] for _ in order]
        for name, at in places.items():
            owned[at].append(name)
        matrix_shapes = [[shapes[name] for name in own_names if len(shapes[name]) > 1] for own_names in owned]
        # Of a compiled model, only the outermost call is seen.
        usable = [at for at, layer_shapes in enumerate(matrix_shapes) if layer_shapes] or list(
            range(len(order))
        )[-1:]
        chosen = usable
        if len(usable) > _LAYERS:
            squares = np.array([_squared_norm(owned[at], norms) for at in usable])
            sums = np.cumsum(squares + squares.mean() / 2 + np.finfo(float).tiny)
            marks = np.searchsorted(sums, (np.arange(_LAYERS - 2) + 0.5) / (_LAYERS - 2) * sums[-1])
            chosen = [usable[at] for at in np.unique([0, *marks, len(usable) - 1])]
        self.layers = {order[at]: [] for at in chosen}
        for at, own_names in enumerate(owned):
            nearest = min(
                chosen, key=lambda place: (matrix_shapes[place] != matrix_shapes[at], abs(place - at))
            )
            self.layers[order[nearest]] += own_names

    def after_module(self, module: nn.Module, args: Any, result: Any) -> None:
        """Keeps a watched layer's input, and registers a hook for its output's gradient."""
        key = id(module)
        if self._calls[key] >= _CALLS or not torch.is_grad_enabled() or private.is_capturing():
            return
        self._calls[key] += 1
        with suppress(Exception):  # a layer with unusual inputs or outputs is skipped
            if key in self._sequence_first and isinstance(args[0], Tensor) and args[0].ndim == 3:
                self._second_dim = args[0].shape[1]
            if key not in self.layers:
                return
            output = next(
                tensor for tensor in tensors_in(result) if tensor.ndim and tensor.grad_fn and is_plain(tensor)
            )
            given = args[0].detach() if args and isinstance(args[0], Tensor) and is_plain(args[0]) else None
            is_convolution = isinstance(module, _CONVOLUTIONS)
            read = partial(
                _inputs, given, given is not None and private.version_of(given), output.shape, is_convolution
            )
            # A view keeps its whole base alive.
            size = 0 if given is None else given.untyped_storage().nbytes()
            # The hook empties this list, since a script may keep the graph of every loss.
            inputs, size = ([read], size) if size <= _KEPT_INPUT_BYTES else ([partial(_identity, read())], 0)
            hook = partial(self._on_gradient, key, inputs, size, output.output_nr, is_convolution)
            output.grad_fn.register_prehook(hook)  # type: ignore[union-attr]

    def _on_gradient(
        self, key: int, inputs: list[Any], size: int, position: int, is_convolution: bool, gradients: Any
    ) -> None:
        if is_dynamo_compiling() or not (inputs and self._running) or gradients[position] is None:
            return
        with suppress(Exception):
            gradient = gradients[position].detach()
            # Avoid a reference to the Pass, which would make a cycle.
            read = partial(_squares, inputs.pop(), gradient, is_convolution, self._running.form)
            self._kept += size + gradient.untyped_storage().nbytes()
            self._running.layers[key] = read if self._kept <= _KEPT_BYTES else partial(_identity, read())

    def before_backward(self, first_input: Tensor | None) -> None:
        """Starts collecting a backward pass. Samples lie along dimension 0, unless a module has `batch_first=False`."""
        self._running = None
        if first_input is not None and is_plain(first_input):
            shape = first_input.shape
            dim = int(shape[0] != self._second_dim and shape[1:2] == (self._second_dim,))
            has_tokens = len(shape) == 2 and not first_input.is_floating_point()
            self._running = Pass(BatchShape(shape[dim], shape[1 - dim] if has_tokens else None, dim), {})
            self.passes.append(self._running)

    def after_backward(self) -> None:
        self._running = self._second_dim = None
        self._calls.clear()

    def clear(self) -> None:
        self.passes, self._kept = [], 0

    @np.errstate(all="ignore")
    def read(self, passes: Sequence[Pass], norms: Mapping[str, float]) -> SampleSquares | None:
        """Computes the per-sample norms, and waits for the GPU. `norms` has each weight's gradient norm."""
        found = [
            {key: _read_or_none(read) for key, read in micro_batch.layers.items()} for micro_batch in passes
        ]
        if not any(any(layers.values()) for layers in found):
            return None
        keys = list(self.layers)
        weights = np.array([_squared_norm(self.layers[key], norms) for key in keys])
        weights = weights / (weights.sum() or 1) + 1e-6  # a rank may hold no gradient of these layers
        squares = np.hstack(
            [
                [
                    _to_numpy(layer.samples)
                    if (layer := layers.get(key))
                    else np.zeros(micro_batch.form.samples)
                    for key in keys
                ]
                for micro_batch, layers in zip(passes, found, strict=True)
            ]
        )
        positions: list[Floats | None] = []
        for micro_batch, layers in zip(passes, found, strict=True):
            parts = [
                weight * _to_numpy(layer.positions) / total
                for key, weight, total in zip(keys, weights, squares.sum(axis=1), strict=True)
                if (layer := layers.get(key)) and layer.positions is not None and 0 < total < math.inf
            ]
            summed = np.sum(parts, axis=0)
            positions += (
                list(summed / summed.sum(axis=1, keepdims=True))
                if parts
                else [None] * micro_batch.form.samples
            )
        return SampleSquares(squares, weights, positions)


def _squared_norm(names: Iterable[str], norms: Mapping[str, float]) -> float:
    return sum(norms.get(name, 0) ** 2 for name in names)


def _identity(value: Any) -> Any:
    return value


def _read_or_none(read: Callable[[], Squares | None]) -> Squares | None:
    with suppress(RuntimeError):  # the module's input and output do not have a layer's shapes
        return read()
    return None


def _to_numpy(tensor: Tensor) -> Floats:
    return np.asarray(tensor.cpu().double().numpy())


@lru_cache(maxsize=64)
def _signs(features: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A random projection matrix. It does not touch the script's random generators."""
    signs = np.random.default_rng(features).choice([-1.0, 1.0], (features, _PROJECTIONS))
    return torch.from_numpy(signs / math.sqrt(features)).to(device, dtype, non_blocking=True)


def _projected(values: Tensor) -> Tensor:
    """Reduces the last dimension by a random projection, or by sums over groups if it is very wide."""
    features = values.shape[-1]
    if features > _WIDEST:
        rest = features % _GROUPS
        values, last = (
            values[..., : features - rest].unflatten(-1, (-1, _GROUPS)).sum(-2),
            values[..., features - rest :],
        )
        values[..., :rest] += last
    elif features > _PROJECTIONS:
        values = values @ _signs(features, values.dtype, values.device)
    return values.to(torch.float32, copy=True)


def _pixels(images: Tensor, output: Sequence[int]) -> Tensor:
    """One pixel for each point of a grid over the convolution's output, by sample, pixel and channel."""
    stride = math.ceil((math.prod(output[2:]) / _PIXELS) ** (1 / len(output[2:])))
    steps = [
        max((given - 1) // max(size - 1, 1), 1)
        for given, size in zip(images.shape[2:], output[2:], strict=True)
    ]
    grid = (slice(0, size * step, stride * step) for size, step in zip(output[2:], steps, strict=True))
    index: Any = (..., *grid)
    return images[index].movedim(1, -1).contiguous().flatten(1, -2)


def _inputs(given: Tensor | None, version: int, output: torch.Size, is_convolution: bool) -> Tensor | None:
    """A layer's input after random projection, or None if unknown. A token id is projected as a one-hot vector."""
    if given is None or private.version_of(given) != version:
        return None
    if is_convolution:
        return _projected(_pixels(given, output))
    if not given.is_floating_point():
        return (
            _signs(_WIDEST - 1, torch.float32, given.device)[given % (_WIDEST - 1)]
            if given.shape == output[:-1]
            else None
        )
    return _projected(given) if given.shape[:-1] == output[:-1] else None


def _squares(
    read_inputs: Callable[[], Tensor | None], gradient: Tensor, is_convolution: bool, form: BatchShape
) -> Squares | None:
    gradient = gradient[:, None] if gradient.ndim == 1 else gradient
    projected, given = (
        _projected(_pixels(gradient, gradient.shape) if is_convolution else gradient),
        read_inputs(),
    )
    given = projected.new_ones(*projected.shape[:-1], 1) if given is None else given
    inputs, outputs = _by_sample(given, form), _by_sample(projected, form)
    if inputs is None or outputs is None:
        return None
    sample_gradients = outputs.transpose(1, 2) @ inputs
    positions = ((outputs @ sample_gradients) * inputs).sum(2) if outputs.shape[1] == form.length else None
    return Squares(sample_gradients.square().sum((1, 2)), positions)


def _by_sample(values: Tensor, form: BatchShape) -> Tensor | None:
    """Reshapes to (sample, position, feature). None if the rows are not the batch's, as for an expert's tokens."""
    samples, length, sample_dim = form
    if length and length > 1 and values.ndim == 2 and len(values) == samples * length:
        values = values.unflatten(0, (length, samples) if sample_dim else (samples, length))
    if len(values) != samples and values.ndim > 2 and values.shape[1] == samples:
        values = values.transpose(0, 1)
    return values.reshape(samples, -1, values.shape[-1]) if len(values) == samples else None
