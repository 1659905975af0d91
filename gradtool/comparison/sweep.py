"""The settings that differ within a sweep, and those that separate its healthy runs from its failed ones."""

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

_IDENTIFIER_NAME = re.compile(
    r"seed|(?<![a-z])(id|port|pid|time|timestamp|date|index|idx|trial)$", re.IGNORECASE
)


class DifferingSetting(NamedTuple):
    """A setting whose value is not the same in all runs."""

    name: str
    values: tuple[Setting, ...]  # one for each run; None if the run lacks the setting


class DividingSetting(NamedTuple):
    """A setting whose values in healthy runs (`living`) and in failed runs (`dead`) do not overlap."""

    name: str
    living: tuple[Setting, ...]
    dead: tuple[Setting, ...]


def final_value(signal: Signal | None) -> float | None:
    """Returns the median of the last tenth of the rows, at most 50. A last value of NaN or Inf is returned as it is."""
    if not signal or not math.isfinite(last := float(signal.values[-1])):
        return last if signal else None
    curve = Curve(signal.where(np.isfinite(signal.values)), "loss", Thresholds())
    return curve.logged(curve.last(curve.span))


def differing_settings(runs: Sequence[Mapping[str, Setting]]) -> list[DifferingSetting]:
    """Lists the settings that differ between runs. A run with no `config.*` at all, say, is ignored for those."""
    sources = [set(map(_source_of, settings)) for settings in runs]
    found = []
    for name in dict.fromkeys(name for settings in runs for name in settings):
        values, source = tuple(settings.get(name) for settings in runs), _source_of(name)
        if len({value for value, known in zip(values, sources, strict=True) if source in known}) > 1:
            found.append(DifferingSetting(name, values))
    return found


def _source_of(name: str) -> str:
    start = name.partition(".")[0]
    return start if start in ("args", "hparams", "config") else "recorder"


def is_number(value: Setting) -> bool:
    return type(value) in (int, float)


def divisions(
    settings: Sequence[DifferingSetting], are_healthy: Sequence[bool | None]
) -> list[DividingSetting]:
    """Lists the settings that separate healthy from failed runs, those with the fewest values first.

    `are_healthy` is None for a run whose outcome is unknown. Seeds, ids and ports are ignored.
    """
    found = []
    for name, values in settings:
        # A missing number is unknown, but a missing flag is a value: off.
        is_numeric = all(is_number(value) for value in values if value is not None)
        known = [
            pair for pair in zip(values, are_healthy, strict=True) if pair[0] is not None or not is_numeric
        ]
        living, dead = (
            [value for value, is_healthy in known if is_healthy is side] for side in (True, False)
        )
        if not (living and dead) or set(living) & set(dead) or _IDENTIFIER_NAME.search(name):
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
        elif len({*living, *dead}) < len(living + dead):  # a text that is unique to each run is just its name
            found.append(DividingSetting(name, tuple(dict.fromkeys(living)), tuple(dict.fromkeys(dead))))
    return sorted(found, key=lambda setting: len(setting.living + setting.dead))
