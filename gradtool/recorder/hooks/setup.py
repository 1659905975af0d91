"""Remembers how the script set up its optimizers, schedulers and tied weights, before a recording begins."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from gradtool.recorder.hooks.frames import Site, site_of_caller
from gradtool.recorder.hooks.patches import Patch
from gradtool.recorder.hooks.private import parameters_of
from gradtool.training.callers import Owner, owner_of


class CallSites:
    """Maps objects, weakly and by identity, to the Site of the latest call that involved them."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Site]] = {}

    def note(self, thing: Any, site: Site | None = None) -> None:
        reference = weakref.ref(thing, partial(self._entries.pop, id(thing)))
        self._entries[id(thing)] = reference, site or site_of_caller()

    def __contains__(self, thing: Any) -> bool:
        return id(thing) in self._entries

    def __iter__(self) -> Iterator[Any]:
        things = (reference() for reference, _ in list(self._entries.values()))
        return (thing for thing in things if thing is not None)

    def site_of(self, thing: Any) -> Site:
        return self._entries[id(thing)][1] if thing in self else Site()


class Slot(NamedTuple):
    """A module's attribute that holds a parameter."""

    module: weakref.ref[nn.Module]
    name: str

    @property
    def weight(self) -> Tensor | None:
        module = self.module()
        return None if module is None else parameters_of(module).get(self.name)


class Tie(NamedTuple):
    """Two attributes that were given the same parameter, and the line that did it."""

    first: Slot
    second: Slot
    site: Site


optimizers, schedulers = CallSites(), CallSites()  # where each was made
evals, loads = CallSites(), CallSites()  # where a module's `eval` and `load_state_dict` were called
once_held: set[int] = set()  # the ids of the weights that optimizers were made with
ties: list[Tie] = []
undone_ties: list[Tie] = []  # ties that an assignment outside torch has broken
_slots: dict[int, Slot] = {}  # where each weight was first registered, by its id


def watch_model_setup() -> None:
    def noted(sites: CallSites, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        sites.note(module)
        return original(module, *args, **kwargs)

    Patch("torch.nn:Module.eval", partial(noted, evals)).switch(True)
    Patch("torch.nn:Module.load_state_dict", partial(noted, loads)).switch(True)
    register_module_parameter_registration_hook(_on_weight)


def _on_weight(module: nn.Module, name: str, weight: Tensor) -> None:
    """Torch's parameter registration hook: notes the ties that an assignment makes or breaks."""

    def is_here(slot: Slot) -> bool:
        return slot.module() is module and slot.name == name

    if parameters_of(module).get(name) is weight:
        return
    if name in parameters_of(module) and ties and _is_assigned_outside_torch():
        undone_ties.extend(tie for tie in ties if is_here(tie.first) or is_here(tie.second))
        ties[:] = [tie for tie in ties if not (is_here(tie.first) or is_here(tie.second))]
    key, earlier = id(weight), _slots.get(id(weight))
    if earlier and earlier.weight is weight:
        ties[:] = [tie for tie in ties if tie.first.module() is not None]
        ties.append(Tie(earlier, Slot(weakref.ref(module), name), site_of_caller()))
    else:
        _slots[key] = Slot(weakref.ref(module, partial(_slots.pop, key)), name)


def _is_assigned_outside_torch() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name in ("register_parameter", "__setattr__"):
        frame = frame.f_back
    return owner_of(frame.f_code.co_filename) is not Owner.INTERNAL
