"""What sets the runs of a sweep apart: their settings, and which of those divide the living from the dead."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradtool.diagnosis.curve import Curve
from gradtool.diagnosis.thresholds import Thresholds
from gradtool.runs.settings import Setting
from gradtool.signals import Signal

_ONLY_A_LABEL = re.compile(
    r"seed|(?<![a-z])(id|port|pid|time|timestamp|date|index|idx|trial)$", re.IGNORECASE
)


class DifferingSetting(NamedTuple):
    name: str
    values: tuple[Setting, ...]  # for each run; None where it has none


class DividingSetting(NamedTuple):
    """A setting whose values in the healthy runs are apart from those in the dead ones. Numbers are sorted."""

    name: str
    living: tuple[Setting, ...]
    dead: tuple[Setting, ...]


def final_value(signal: Signal | None) -> float | None:
    """The median of the last rows, as the diagnosis takes a level, since one alone is noise. NaN if the last is."""
    if not signal or not math.isfinite(last := float(signal.values[-1])):
        return last if signal else None
    curve = Curve(signal.where(np.isfinite(signal.values)), "loss", Thresholds())
    return curve.logged(curve.last(curve.span))


def differing_settings(runs: Sequence[Mapping[str, Setting]]) -> list[DifferingSetting]:
    """A run that has no settings of one origin, such as a log's beside a journal's, does not differ in them."""
    origins = [set(map(_origin, settings)) for settings in runs]
    found = []
    for name in dict.fromkeys(name for settings in runs for name in settings):
        values, origin = tuple(settings.get(name) for settings in runs), _origin(name)
        if len({value for value, known in zip(values, origins, strict=True) if origin in known}) > 1:
            found.append(DifferingSetting(name, values))
    return found


def _origin(name: str) -> str:
    start = name.partition(".")[0]
    return start if start in ("args", "hparams", "config") else "recorder"


def is_number(value: Setting) -> bool:
    return type(value) in (int, float)


def divisions(
    settings: Sequence[DifferingSetting], are_alive: Sequence[bool | None]
) -> list[DividingSetting]:
    """`are_alive` is None for a run that is not known to be either. Those with the fewest values come first."""
    found = []
    for name, values in settings:
        # A run with no number for a setting says nothing of it. A flag that is not set does.
        is_numeric = all(is_number(value) for value in values if value is not None)
        known = [
            pair for pair in zip(values, are_alive, strict=True) if pair[0] is not None or not is_numeric
        ]
        living, dead = ([value for value, is_alive in known if is_alive is side] for side in (True, False))
        if not (living and dead) or set(living) & set(dead) or _ONLY_A_LABEL.search(name):
            continue
        if is_numeric:
            low, high = np.sort(np.array(living))[[0, -1]]
            is_on_one_side = all(np.array(dead) < low) or all(np.array(dead) > high)
            is_around = low < high and not any((low < np.array(dead)) & (np.array(dead) < high))
            if is_on_one_side or is_around:
                found.append(
                    DividingSetting(
                        name, *(tuple(np.unique(np.array(side)).tolist()) for side in (living, dead))
                    )
                )
        elif len({*living, *dead}) < len(living + dead):  # else it names the run
            found.append(DividingSetting(name, tuple(dict.fromkeys(living)), tuple(dict.fromkeys(dead))))
    return sorted(found, key=lambda one: len(one.living + one.dead))
