"""Chooses which gradient dumps to keep, among those that a recorder wrote.

An alarm is any trigger but the periodic one. The first dump of each alarm is always kept, even beyond the budget.
Otherwise the oldest dumps are deleted first, and periodic ones before alarms.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gradtool.errors import DumpError
from gradtool.formats.header import read_header
from gradtool.formats.provenance import read_provenance
from gradtool.recorder.triggers import NONFINITE, OVERFLOW, PERIODIC, SPIKE

FIRST = "first "  # prefixes the stored trigger of an alarm's first dump
MOST_ALARM_DUMPS = 3


class Admission(NamedTuple):
    """Permission to write a dump."""

    trigger: str  # as stored in the dump's metadata
    evicted: list[int]  # the steps whose dumps must be deleted first


class DumpRetention:
    def __init__(self, folder: str, path_of: Callable[[int], str]) -> None:
        steps = {
            int(match[1]) for name in os.listdir(folder) if (match := re.match(r"step_(-?[0-9]+)", name))
        }
        found = []
        for step in steps:
            with suppress(DumpError, OSError):
                if trigger := read_provenance(read_header(path_of(step))[0]).trigger:
                    found.append((os.stat(path_of(step)).st_mtime_ns, step, trigger))
        # Each dump's trigger by step, in the order written. After a resume that need not be the order of the steps.
        self.triggers = {step: trigger for _, step, trigger in sorted(found)}

    def is_protected(self, step: int, trigger: str) -> bool:
        """Whether an earlier attempt's dump of this step matters more than the new one, and so must be kept."""
        earlier = self.triggers.get(step, PERIODIC)
        return earlier.startswith(FIRST) or trigger == PERIODIC != earlier

    def steps_of(self, *triggers: str) -> list[int]:
        """The steps of the dumps with these triggers: in the order of the triggers, and then oldest first."""
        return [step for trigger in triggers for step, stored in self.triggers.items() if stored == trigger]

    def admit(self, step: int, trigger: str, capacity: float) -> Admission | str:
        """Admits a dump, given room for `capacity` dumps, or returns the limit that refuses it: "count" or "budget"."""
        is_first = trigger != PERIODIC and FIRST + trigger not in self.triggers.values()
        others = {old: stored for old, stored in self.triggers.items() if old != step}
        alarms = (OVERFLOW, SPIKE, NONFINITE) if trigger == NONFINITE else (OVERFLOW, SPIKE)
        evicted: list[int] = []
        if trigger != PERIODIC and sum(stored != PERIODIC for stored in others.values()) >= MOST_ALARM_DUMPS:
            evicted = [old for old in self.steps_of(*alarms) if old != step][:1]
            if not (evicted or is_first):
                return "count"
        expendable = self.steps_of(PERIODIC, *(() if trigger == PERIODIC else alarms))
        spare = [old for old in expendable if old != step and old not in evicted]
        excess = max(len(others) - len(evicted) + 1 - int(min(capacity, 1 << 62)), 0)
        if excess > len(spare) and not is_first:
            return "budget"
        return Admission(FIRST * is_first + trigger, evicted + spare[:excess])
