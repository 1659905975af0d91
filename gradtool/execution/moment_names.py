"""Names optimizer state after its parameter: `state.31.exp_avg_sq` becomes `layers.4.mlp.up_proj.weight.exp_avg_sq`.

Shapes and order are tried first. Where they are ambiguous, two checkpoints of the run are compared: a weight's change
between them correlates with the update direction that its own moments give.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gradtool.dumps.discovery import discover
from gradtool.dumps.dump import Dump, SlicedTensor, Tensor
from gradtool.dumps.gather import read_elements
from gradtool.dumps.opening import open_dump
from gradtool.dumps.roles import Role, role_of_file
from gradtool.dumps.slots import Slot, certain_names, grouped_by_shape, parameters_in, slots_of
from gradtool.engines.choice import EngineChoice, open_engine
from gradtool.errors import DumpError
from gradtool.formats.header import Shape
from gradtool.inventory import file_names
from gradtool.layers.registration import with_uncertain_order
from gradtool.names import natural_key
from gradtool.storage import stores

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SAMPLE = 8192  # entries of each tensor
_MAX_TESTED = 12
_MIN_SIGMAS = 5.0  # a match's cosine must be this many standard deviations above chance
_MIN_LEAD = 2.0  # and this many times the next best cosine


def with_named_moments(dump: Dump, *, headers_only: bool = False) -> Dump:
    """The dump with its optimizer state renamed where possible. `headers_only` reads no tensor data."""
    state = dump.state
    if state is None or not (slots := [slot for slot in slots_of(state) if slot.key.isdecimal()]):
        return dump
    weights = _weights_of(dump)
    parameters = parameters_in(weights or replace(dump, tensors=[]))
    unsure = with_uncertain_order(parameters.shapes)
    names = {
        slot: name
        for slot, name in certain_names(slots, parameters).items()
        if slot.name or name not in unsure
    }
    if (
        weights
        and not headers_only
        and not all(slot.name for slot in slots)
        and (pair := _checkpoint_pair(dump, weights))
    ):
        names = _verified_names(names, slots, parameters.shapes, pair)
    by_key = {(slot.optimizer, slot.key): name for slot, name in names.items()}
    renamed = {
        old: f"{by_key[moment[:2]]}.{moment.kind}"
        for old, moment in state.moments.items()
        if moment[:2] in by_key
    }
    # Two optimizers may hold the same parameter.
    uses = Counter([*renamed.values(), *state.shapes])
    return _renamed(dump, {old: new for old, new in renamed.items() if uses[new] == 1})


def _renamed(dump: Dump, names: dict[str, str]) -> Dump:
    state = dump.state
    if not state or not names:
        return dump
    tensors = [
        SlicedTensor(new, *tensor[1:3], tuple(piece._replace(name=new) for piece in tensor.slices))
        if (new := names.get(tensor.name))
        else tensor
        for tensor in dump.tensors
    ]
    state = replace(
        state,
        shapes={names.get(name, name): shape for name, shape in state.shapes.items()},
        roles={names.get(name, name): role for name, role in state.roles.items()},
        moments={names.get(name, name): moment for name, moment in state.moments.items()},
        bookkeeping=frozenset(names.get(name, name) for name in state.bookkeeping),
    )
    lost = tuple(names.get(name, name) for name in dump.lost)
    return replace(
        dump, tensors=sorted(tensors, key=lambda tensor: natural_key(tensor.name)), state=state, lost=lost
    )


def _try_open(path: str) -> Dump | None:
    try:
        return open_dump(discover([path])[0], lambda _: None)
    except DumpError:
        return None


def _weights_of(dump: Dump) -> Dump | None:
    """The weights for an optimizer's state: the dump itself, or else the only weights file beside it."""
    if any(dump.role_of(tensor) is Role.WEIGHTS for tensor in dump.tensors):
        return None if dump.partial else dump
    if len(dump.files) != 1 or not stores.is_file(dump.path):
        return None
    folder, basename = os.path.split(dump.path)
    beside = [
        os.path.join(folder, name)
        for name in stores.readable_names(folder)
        if file_names.holds_tensors(name)
        and not file_names.part_of(name)
        and _numbers_in(name) == _numbers_in(basename)
    ]
    paths = [
        path
        for path in beside
        if role_of_file(path) is Role.WEIGHTS or file_names.title(path).startswith("model")
    ]
    return _try_open(paths[0]) if len(paths) == 1 else None


def _numbers_in(name: str) -> list[str]:
    return re.findall(r"[0-9]+", name)


def _other_checkpoints(path: str) -> Iterator[str]:
    """Yields the same file's path at other steps, oldest first, since those are least likely to have diverged."""
    path, below = stores.absolute(path), list[str]()
    for _ in range(2):
        path, basename = os.path.split(path)
        if _numbers_in(basename):
            pattern = file_names.series(basename)
            names = (
                name
                for name in stores.readable_names(path)
                if name != basename and file_names.series(name) == pattern
            )
            yield from (os.path.join(path, name, *below) for name in sorted(names, key=natural_key))
        below.insert(0, basename)


def _checkpoint_pair(dump: Dump, weights: Dump) -> list[_Samples]:
    """Samples of two checkpoints of the dump's run, the earlier first. Empty if the run has no other checkpoint."""
    pair = []
    for other in filter(None, map(_try_open, _other_checkpoints(dump.path))):
        if (
            other.state
            and dump.state
            and other.state.moments == dump.state.moments
            and (other_weights := _weights_of(other))
        ):
            pair.append(_Samples(other, other_weights))
        if len(pair) == 2:
            break
    return (
        sorted([*pair, _Samples(dump, weights)][:2], key=lambda samples: natural_key(samples.path))
        if pair
        else []
    )


def _verified_names(
    names: dict[Slot, str], slots: list[Slot], shapes: dict[str, Shape], pair: list[_Samples]
) -> dict[Slot, str]:
    """Verifies a sample of the inferred names against the weights' changes, and names the remaining parameters.

    A script can pass parameters to its optimizer in any order, so if the sample disagrees, all are matched again.
    """
    all_groups = grouped_by_shape(slots, shapes)
    doubtful = [
        slot
        for same_shape, candidates in all_groups
        if len(candidates) > 1
        for slot in same_shape
        if slot in names
    ]
    tested = doubtful[:: len(doubtful) // _MAX_TESTED + 1]
    found = _match_by_updates(
        grouped_by_shape(
            tested, {names[slot]: shapes[names[slot]] for slot in tested if names[slot] in shapes}
        ),
        pair,
    )
    if 2 * sum(names[slot] == name for slot, name in found.items()) < len(tested):
        found = _match_by_updates(all_groups, pair)
    if any(names.get(slot, name) != name for slot, name in found.items()):
        return _match_by_updates(all_groups, pair)
    taken = set(names.values())
    left = {name: shape for name, shape in shapes.items() if name not in taken}
    return names | _match_by_updates(
        grouped_by_shape((slot for slot in slots if slot not in names), left), pair
    )


def _match_by_updates(classes: list[tuple[list[Slot], list[str]]], pair: list[_Samples]) -> dict[Slot, str]:
    """Names an optimizer's parameters by the cosine between their update direction and each weight's change."""
    import numpy as np

    found = {}
    with np.errstate(all="ignore"):
        for slots, names in classes:
            directions = _normalized(
                [sum(_normalized([samples.direction(slot)])[0] for samples in pair) for slot in slots]
            )
            changes = _normalized(
                [pair[0].weight(name, slots[0]) - pair[1].weight(name, slots[0]) for name in names]
            )
            cosines = directions @ changes.T
            for at, slot in enumerate(slots):
                best = int(cosines[at].argmax())
                candidates = np.append(np.delete(cosines[at], best), np.delete(cosines[:, best], at))
                if cosines[at, best] > max(
                    _MIN_SIGMAS / directions.shape[1] ** 0.5, _MIN_LEAD * candidates.max(initial=0)
                ):
                    found[slot] = names[best]
    return found


def _normalized(rows: list[Any]) -> NDArray[Any]:
    """Scales each row to unit length. NaN and Inf count as 0."""
    import numpy as np

    matrix = np.nan_to_num(np.array(rows), posinf=0, neginf=0)
    return np.asarray(np.nan_to_num(matrix / np.linalg.norm(matrix, axis=1, keepdims=True)))


class _Samples:
    """The first entries of one checkpoint's tensors."""

    def __init__(self, optimizer: Dump, weights: Dump) -> None:
        self.path, self._engine = stores.absolute(optimizer.path), open_engine(EngineChoice(), lambda _: None)
        moments = optimizer.state.moments if optimizer.state else {}
        self._moments = {
            moments[tensor.name]: tensor for tensor in optimizer.tensors if tensor.name in moments
        }
        self._weights = {tensor.name: tensor for tensor in weights.tensors}

    def direction(self, slot: Slot) -> Any:
        """One parameter's update direction, from its Adam moments or its SGD momentum."""
        first, second, momentum = (
            self._read(self._moments.get((slot.optimizer, slot.key, kind)), slot)  # type: ignore[call-overload]
            for kind in ("exp_avg", "exp_avg_sq", "momentum_buffer")
        )
        return momentum + first / (second**0.5 + 1e-30)

    def weight(self, name: str, slot: Slot) -> Any:
        return self._read(self._weights.get(name), slot)

    def _read(self, tensor: Tensor | None, slot: Slot) -> Any:
        import numpy as np

        count = min(int(np.prod(slot.shape or ())), _SAMPLE)
        if (
            tensor is None
            or tensor.shape != slot.shape
            or tensor.dtype.kind != "float"
            or tensor.dtype.bits < 8
            or not count
        ):
            return np.zeros(max(count, 1))
        buffer = self._engine.buffer(tensor.dtype.nbytes(count))
        read_elements(tensor, 0, buffer)
        return self._engine.to_host([self._engine.decode(self._engine.upload(buffer), tensor.dtype)])[0]
