"""Builds a Comparison of runs: what `gradtool.compare` returns, and every output format is made from."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradtool.comparison.layers import TypicalLayer
from gradtool.comparison.pair import NotComparable, compare_pair
from gradtool.comparison.reading import ReadRun
from gradtool.comparison.sweep import (
    DifferingSetting,
    DividingSetting,
    differing_settings,
    divisions,
    final_value,
    is_number,
)
from gradtool.errors import FileError, UsageError
from gradtool.examination import examine
from gradtool.messages import printable
from gradtool.names import counted, some_of
from gradtool.report.diagnosis import Finding, build_diagnosis
from gradtool.report.text import number
from gradtool.report.wording.parting import PairWords
from gradtool.report.wording.parting_cause import PartingCause
from gradtool.report.wording.phrases import joined
from gradtool.runs.run import Run
from gradtool.runs.secrets import HIDDEN
from gradtool.runs.settings import Setting
from gradtool.signals import Signal

UNREADABLE = "unreadable"
_MOST_DIVISIONS = 3


@dataclass(frozen=True)
class ComparedRun:
    """One run's verdict and final numbers."""

    path: str
    verdict: Finding
    steps: int | None = None
    final_loss: float | None = None
    peak_lr: float | None = None
    final_reward: float | None = None
    last_step: int | None = None

    @property
    def has_crashed(self) -> bool:
        return self.verdict.figures.get("doubt") == "crashed"

    @property
    def is_healthy(self) -> bool | None:
        """True if the run is healthy, False if it failed or crashed, and None if that is unknown."""
        is_unknown = self.verdict.kind in ("inconclusive", UNREADABLE) and not self.has_crashed
        return None if is_unknown else self.verdict.kind == "healthy"


class PartingReport(NamedTuple):
    """Where two runs first differ. `what` is weights, batch, forward, loss, gradient or update."""

    step: int
    what: str
    name: str | None
    factor: float | None  # the second run's value over the first's
    message: str
    advice: str | None


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of comparing runs: for two, their first difference (`parting`); for a sweep, the decisive settings."""

    runs: tuple[ComparedRun, ...]
    best: str | None
    settings: tuple[DifferingSetting, ...]
    divides: tuple[DividingSetting, ...] = ()
    parting: PartingReport | None = None
    layers: tuple[TypicalLayer, ...] = ()
    headline: str = ""
    explanation: str = ""
    notes: tuple[str, ...] = ()
    error: str | None = None  # set if two runs were read but could not be compared
    _curves: tuple[Mapping[str, Signal | None], ...] = field(default=(), compare=False)
    _unit: str = "step"

    @cached_property
    def names(self) -> list[str]:
        """Short names for the runs: their paths, without the leading and trailing parts that all share."""
        parts = [os.path.normpath(run.path).split(os.sep) for run in self.runs]
        for end in (0, -1):
            while all(len(path) > 1 and path[end] == parts[0][end] for path in parts):
                parts = [path[1:] if end == 0 else path[:-1] for path in parts]
        return [os.sep.join(path) for path in parts]

    @property
    def message(self) -> str:
        return joined([self.headline, self.explanation, *self.notes])

    def __repr__(self) -> str:
        return "\n".join(map(printable, filter(None, [self.headline, self.explanation, *self.notes])))


def compared(found: Iterable[ReadRun]) -> Comparison:
    """Compares the runs as they are read. Of a sweep it keeps only each run's curves, to save memory."""
    rows, settings, curves, pair = [], [], [], list[Run]()
    for path, run, errors in found:
        rows.append(_row_of(path, run, errors))
        settings.append(run.settings if run else {})
        curves.append(_curves_of(run) if run else {})
        pair = [*pair, run] if run and len(rows) <= 2 else []
    if len(rows) < 2:
        fault = rows[0].verdict.evidence if rows[0].verdict.kind == UNREADABLE else "is one run"
        raise UsageError(f"{rows[0].path}: {fault}; give two or more runs, or a folder that holds them")
    differing, best = differing_settings(settings), _best_of(rows)
    comparison = Comparison(tuple(rows), best.path if best else None, tuple(differing), _curves=tuple(curves))
    hidden = sorted({name for of_run in settings for name, value in of_run.items() if value == HIDDEN})
    if hidden:
        note = f"These settings may be secrets, so their values are not compared: {some_of(hidden, 10)}."
        comparison = replace(comparison, notes=(note,))
    if len(pair) == 2:
        try:
            return _with_parting(comparison, pair)
        except NotComparable as error:
            return replace(
                comparison,
                headline=f"The runs cannot be compared: {error}.",
                error=f"cannot be compared: {error}",
            )
    are_healthy = [row.is_healthy for row in rows]
    divides = divisions(differing, are_healthy)
    if not any(re.search("lr$|rate$", setting.name) for setting in divides):
        divides += divisions([DifferingSetting("peak_lr", tuple(row.peak_lr for row in rows))], are_healthy)
    distinct = list({setting[1:]: setting for setting in divides}.values())  # `--lr` repeats `optimizer.lr`
    notes = _best_run_sentence(best), *map(_division_sentence, distinct[:_MOST_DIVISIONS])
    return replace(
        comparison, divides=tuple(divides), headline=_verdict_counts(rows), notes=notes + comparison.notes
    )


def _curves_of(run: Run) -> dict[str, Signal | None]:
    return {"loss": run.loss, "reward": run.reward, "grad_norm": run.norm, "lr": run.lr}


def _with_parting(comparison: Comparison, pair: Sequence[Run]) -> Comparison:
    result = compare_pair(
        *pair, has_one_failure=[row.is_healthy for row in comparison.runs].count(False) == 1
    )
    words = PairWords(comparison.names, pair, result)
    headline, (cause, advice) = words.headline(), PartingCause(comparison.names, pair, result).words()
    if found := result.parting:
        place = found.step, found.what.value, found.name, found.factor
        comparison = replace(comparison, parting=PartingReport(*place, joined([headline, cause]), advice))
    first, second = comparison._curves
    shifted = {
        name: replace(curve, steps=curve.steps + result.shift) for name, curve in second.items() if curve
    }
    return replace(
        comparison,
        layers=tuple(result.layers),
        headline=headline,
        explanation=joined([cause, advice and f"Try: {advice}"]),
        notes=(*words.notes(), *comparison.notes),
        _curves=(first, shifted),
        _unit=pair[0].logging.unit,
    )


def _row_of(path: str, run: Run | None, errors: Sequence[FileError]) -> ComparedRun:
    if run is None:
        return ComparedRun(path, Finding(UNREADABLE, evidence=errors[0].cause))
    verdict = build_diagnosis(run, examine(run), partial=bool(errors)).verdict
    peak = float(np.fmax.reduce(run.lr.values)) if run.lr else None
    last_step = int(run.axis[-1]) if len(run.axis) else None
    return ComparedRun(
        path, verdict, len(run.axis), final_value(run.loss), peak, final_value(run.reward), last_step
    )


def _best_of(rows: Sequence[ComparedRun]) -> ComparedRun | None:
    """Picks the healthy run with the highest final reward, or with the lowest final loss if none has a reward."""
    healthy = [row for row in rows if row.is_healthy]
    scores = [(-row.final_reward, at) for at, row in enumerate(healthy) if row.final_reward is not None]
    scores = scores or [(row.final_loss, at) for at, row in enumerate(healthy) if row.final_loss is not None]
    finite = [score for score in scores if math.isfinite(score[0])]
    return healthy[min(finite)[1]] if finite else None


def _verdict_counts(rows: Sequence[ComparedRun]) -> str:
    kinds = Counter(sorted((row.verdict.kind for row in rows), key="healthy".__ne__))
    return (
        f"Of {counted(len(rows), 'run')}: {', '.join(f'{count:,} {kind}' for kind, count in kinds.items())}."
    )


def _best_run_sentence(best: ComparedRun | None) -> str:
    if best is None:
        return "There is no best run, since no run is both healthy and has a final loss."
    name, value = ("loss", best.final_loss) if best.final_reward is None else ("reward", best.final_reward)
    return f"The best healthy run is {best.path}, with a final {name} of {number(value, 4)}."


def setting_text(value: Setting) -> str:
    return "-" if value is None else f"{value:.6g}" if type(value) is float else str(value)


def _division_sentence(division: DividingSetting) -> str:
    name, living, dead = division
    if not all(map(is_number, living + dead)):
        healthy, failed = (
            some_of(["unset" if value is None else setting_text(value) for value in side])
            for side in (living, dead)
        )
        return f"{name} separates the runs: it is {healthy} in the healthy ones, and {failed} in those that failed."
    healthy = " to ".join(dict.fromkeys(map(setting_text, (living[0], living[-1]))))
    below = int(np.searchsorted(np.array(dead), np.array(living[0])))
    edges = [f"{setting_text(dead[below - 1])} or less"] if below else []
    edges += [f"{setting_text(value)} or more" for value in dead[below : below + 1]]
    return (
        f"{name} separates the runs: they were healthy at {healthy}, and failed at {' and at '.join(edges)}."
    )
