"""Names an optimizer's state by its parameters: `layers.4.mlp.up_proj.weight.exp_avg_sq` for `state.31.exp_avg_sq`.

Where shapes and order leave a doubt, another checkpoint settles it: a parameter has moved the way its moments point.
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
from gradtool.dumps.slots import Slot, alike, certain_names, parameters_in, slots_of
from gradtool.engines.choice import EngineChoice, open_engine
from gradtool.errors import DumpError
from gradtool.formats.header import Shape
from gradtool.inventory import file_names
from gradtool.layers.registration import of_unsure_place
from gradtool.names import natural_key
from gradtool.storage import stores

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SAMPLE = 8192  # entries of each tensor
_MOST_TESTED = 12
_LEAST_SIGMAS = 5.0  # of a cosine, over that of unrelated entries
_LEAST_LEAD = 2.0  # over the next best


def with_named_moments(dump: Dump, *, headers_only: bool = False) -> Dump:
    state = dump.state
    if state is None or not (slots := [slot for slot in slots_of(state) if slot.key.isdecimal()]):
        return dump
    weights = _weights_of(dump)
    parameters = parameters_in(weights or replace(dump, tensors=[]))
    unsure = of_unsure_place(parameters.shapes)
    names = {
        slot: name
        for slot, name in certain_names(slots, parameters).items()
        if slot.name or name not in unsure
    }
    if (
        weights
        and not headers_only
        and not all(slot.name for slot in slots)
        and (pair := _pair_with(dump, weights))
    ):
        names = _checked(names, slots, parameters.shapes, pair)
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


def _opened(path: str) -> Dump | None:
    try:
        return open_dump(discover([path])[0], lambda _: None)
    except DumpError:
        return None


def _weights_of(dump: Dump) -> Dump | None:
    """In the same file, or else in the one file of weights that lies beside it."""
    if any(dump.role_of(tensor) is Role.WEIGHTS for tensor in dump.tensors):
        return None if dump.partial else dump
    if len(dump.files) != 1 or not stores.is_file(dump.path):
        return None
    folder, own = os.path.split(dump.path)
    beside = [
        os.path.join(folder, name)
        for name in stores.readable_names(folder)
        if file_names.holds_tensors(name)
        and not file_names.part_of(name)
        and _numbers_in(name) == _numbers_in(own)
    ]
    paths = [
        path
        for path in beside
        if role_of_file(path) is Role.WEIGHTS or file_names.title(path).startswith("model")
    ]
    return _opened(paths[0]) if len(paths) == 1 else None


def _numbers_in(name: str) -> list[str]:
    return re.findall(r"[0-9]+", name)


def _other_checkpoints(path: str) -> Iterator[str]:
    """The same file at other steps, oldest first: those are likeliest to be sound."""
    path, below = stores.absolute(path), list[str]()
    for _ in range(2):
        path, own = os.path.split(path)
        if _numbers_in(own):
            pattern = re.sub(r"[0-9.]*[0-9]", "0", own)
            names = (
                name
                for name in stores.readable_names(path)
                if name != own and re.sub(r"[0-9.]*[0-9]", "0", name) == pattern
            )
            yield from (os.path.join(path, name, *below) for name in sorted(names, key=natural_key))
        below.insert(0, own)


def _pair_with(dump: Dump, weights: Dump) -> list[_Samples]:
    """Two checkpoints of its run, the earlier first. Empty if it has no other."""
    pair = []
    for other in filter(None, map(_opened, _other_checkpoints(dump.path))):
        if (
            other.state
            and dump.state
            and other.state.moments == dump.state.moments
            and (its := _weights_of(other))
        ):
            pair.append(_Samples(other, its))
        if len(pair) == 2:
            break
    return (
        sorted([*pair, _Samples(dump, weights)][:2], key=lambda samples: natural_key(samples.path))
        if pair
        else []
    )


def _checked(
    names: dict[Slot, str], slots: list[Slot], shapes: dict[str, Shape], pair: list[_Samples]
) -> dict[Slot, str]:
    """A script can hand its parameters over in any order, so a few of the names are put to the test first."""
    everything = alike(slots, shapes)
    doubtful = [slot for alikes, rivals in everything if len(rivals) > 1 for slot in alikes if slot in names]
    tested = doubtful[:: len(doubtful) // _MOST_TESTED + 1]
    found = _by_motion(
        alike(tested, {names[slot]: shapes[names[slot]] for slot in tested if names[slot] in shapes}), pair
    )
    if 2 * sum(names[slot] == name for slot, name in found.items()) < len(tested):
        found = _by_motion(everything, pair)
    if any(names.get(slot, name) != name for slot, name in found.items()):
        return _by_motion(everything, pair)
    taken = set(names.values())
    left = {name: shape for name, shape in shapes.items() if name not in taken}
    return names | _by_motion(alike((slot for slot in slots if slot not in names), left), pair)


def _by_motion(classes: list[tuple[list[Slot], list[str]]], pair: list[_Samples]) -> dict[Slot, str]:
    import numpy as np

    found = {}
    with np.errstate(all="ignore"):
        for slots, names in classes:
            pushes = _unit([sum(_unit([one.push(slot)])[0] for one in pair) for slot in slots])
            moves = _unit([pair[0].weight(name, slots[0]) - pair[1].weight(name, slots[0]) for name in names])
            cosines = pushes @ moves.T
            for at, slot in enumerate(slots):
                best = int(cosines[at].argmax())
                rivals = np.append(np.delete(cosines[at], best), np.delete(cosines[:, best], at))
                if cosines[at, best] > max(
                    _LEAST_SIGMAS / pushes.shape[1] ** 0.5, _LEAST_LEAD * rivals.max(initial=0)
                ):
                    found[slot] = names[best]
    return found


def _unit(rows: list[Any]) -> NDArray[Any]:
    """What is not finite counts as 0."""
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

    def push(self, slot: Slot) -> Any:
        """The way in which the optimizer is moving it, times -1."""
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
