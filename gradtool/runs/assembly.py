"""Joins the contents of journals, dumps and a log into one Run. It reads no files."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gradtool.attempts import Attempt
from gradtool.inventory.file_names import is_journal
from gradtool.logs.log import Log
from gradtool.runs.gradients import Gradients
from gradtool.runs.precision import precision_of, with_logged_scale
from gradtool.runs.records import Record, attempts_in, join_records, with_history
from gradtool.runs.run import Logging, Run
from gradtool.runs.snapshot import Snapshot
from gradtool.runs.stability import Stability, StepStability
from gradtool.series import median
from gradtool.signals import Signal

_SAME_NORM = 1.25  # logged and measured norms are one signal if they are within this factor
_ABANDONED_HISTORY = 1000  # an abandoned attempt is diagnosed with at least this many earlier steps


def assemble(
    journals: Sequence[Sequence[Snapshot]] = (),
    dumps: Sequence[Snapshot] = (),
    log: Log | None = None,
    order: Sequence[str] | None = None,
) -> Run:
    """Builds the Run of the last attempt, with the earlier attempts as `abandoned`.

    Each journal's snapshots are in the order written. No dump may repeat a step and rank that a journal has.
    """
    sources = [attempts_in(journal) for journal in journals if journal]
    sources += [[join_records([Record(dumps)])]] if dumps else []
    logging = Logging()
    if log:
        logged, logging = _log_attempts(log, join_records(map(with_history, sources)).snapshots)
        sources += [logged] if logged else []
    # Dumps show no attempts, nor does a log that each attempt overwrites. Use the source that shows the most.
    most_attempts = max(sources, key=len, default=[])
    extents = [attempt.extent or Attempt(0, 0) for attempt in most_attempts]
    reached = max((extent.last_step for extent in extents[:-1]), default=-math.inf)

    def current(source: list[Record]) -> Record:
        record = with_history(source)
        if len(source) < len(most_attempts) and (record.extent or extents[-1]).last_step <= reached:
            return record.between(-math.inf, extents[-1].last_step)
        return record

    def earlier(position: int) -> Run:
        left_at, last = extents[position + 1].first_step, extents[position].last_step
        behind = len(most_attempts) - position - 1
        record = join_records(
            with_history(source[:-behind]) for source in sources if len(source) == len(most_attempts)
        )
        record = record.between(left_at - max(_ABANDONED_HISTORY, last - left_at), last)
        return _run_of(record, replace(logging, ending=None, blank_from=None), order)

    run = _run_of(join_records(map(current, sources)), logging, order)
    if len(extents) == 1 and len(run.axis):
        extents = [Attempt(int(run.axis[0]), int(run.axis[-1]))]
    return replace(
        run,
        attempts=extents,
        resumed_at=[extent.first_step for extent in extents[1:]] + list(logging.resumed_at),
        abandoned=[(position, partial(earlier, position)) for position in range(len(most_attempts) - 1)],
    )


def _log_attempts(log: Log, snapshots: Sequence[Snapshot]) -> tuple[list[Record], Logging]:
    """The log's attempts as Records. Beside gradients, a log without steps needs a row for each gradient step."""
    attempts = [
        Record((), {name: signal for name, signal in signals.items() if len(signal)})
        for signals in log.attempts
    ]
    logging = Logging(**vars(log), has_rewards=any("reward" in attempt.logged for attempt in attempts))
    if log.unit == "step" or not snapshots:
        return attempts, logging
    logging = replace(logging, unit="step", blank_from=None)
    record, steps = with_history(attempts), np.unique([snapshot.step for snapshot in snapshots])
    rows = np.arange(1, record.extent.last_step + 1 if record.extent else 0)
    if log.unit != "row" or len(steps) != len(rows):
        return [], replace(logging, is_joined=False)
    stepped = {name: replace(signal, steps=steps[signal.steps - 1]) for name, signal in record.logged.items()}
    return [Record((), stepped)], logging


@np.errstate(all="ignore")
def _run_of(record: Record, logging: Logging, order: Sequence[str] | None) -> Run:
    logged = record.logged
    snapshots = with_logged_scale(record.snapshots, logged.get("loss_scale"))
    gradients = Gradients(snapshots, order) if snapshots else None

    def signal(name: str, recorded: Callable[[Snapshot], float | None]) -> Signal | None:
        return _overlaid(_recorded(gradients, recorded), logged.get(name))

    # A recorded scale of 1 may only mean that the gradients had been unscaled, so the log's scale wins.
    scale = _overlaid(
        signal("loss_scale", lambda snapshot: snapshot.scaler_scale),
        _recorded(gradients, lambda snapshot: snapshot.loss_scale),
    )
    source = next((snapshot.path for snapshot in snapshots if snapshot.stability), "")
    nothing = StepStability()
    noted = [(snapshot.step, snapshot.stability or nothing) for snapshot in snapshots] if source else []
    return Run(
        signal("loss", lambda snapshot: snapshot.loss),
        _norm(gradients, logged.get("grad_norm")),
        signal("lr", lambda snapshot: snapshot.lr),
        scale,
        gradients,
        precision_of(gradients, scale),
        logging,
        logged.get("reward"),
        logged.get("kl"),
        logged.get("entropy"),
        logged.get("equal_rewards"),
        Stability(noted, source),
    )


def _recorded(gradients: Gradients | None, value_of: Callable[[Snapshot], float | None]) -> Signal | None:
    """Builds a Signal from a value, such as the loss, that was recorded with each step's gradients."""
    known = [row.witness for row in gradients.rows if value_of(row.witness) is not None] if gradients else []
    if not known:
        return None
    steps = np.array([snapshot.step for snapshot in known], np.int64)
    return Signal(steps, np.array([value_of(snapshot) for snapshot in known], float), known[-1].path)


def _overlaid(better: Signal | None, other: Signal | None) -> Signal | None:
    """Merges two signals. At a step that both have, `better` wins."""
    if not (better and other):
        return better or other
    other = other.where(~np.isin(other.steps, better.steps))
    steps, values = np.concatenate([better.steps, other.steps]), np.concatenate([better.values, other.values])
    order = np.argsort(steps)
    return replace(better if len(better) >= len(other) else other, steps=steps[order], values=values[order])


def _norm(gradients: Gradients | None, logged: Signal | None) -> Signal | None:
    """The gradient norm at each step, computed from saved gradients or read from the log.

    The two sources are merged only if they agree. Saved gradients may be partial, clipped or scaled, and mixing
    norms that disagree would create false spikes.
    """
    if gradients is None:
        return logged
    values = gradients.stored_norms / gradients.divisors
    for row in np.flatnonzero(~gradients.finite).tolist():
        values[row] = math.nan if any(part.total.nan for part in gradients.rows[row].parts) else math.inf
    measured = Signal(gradients.steps, values, gradients.rows[-1].witness.path)
    measured = measured.where(gradients.whole | ~gradients.finite)
    if not (logged and measured):
        return logged or measured or None
    _, here, there = np.intersect1d(measured.steps, logged.steps, assume_unique=True, return_indices=True)
    if median(np.abs(np.log(measured.values[here] / logged.values[there]))) < math.log(_SAME_NORM):
        return _overlaid(measured, logged)
    # A journal has every tensor, before any clipping, so only a much longer log is preferred to it.
    weight = 2 if is_journal(measured.source) else 1
    return replace(measured if weight * len(measured) > len(logged) else logged, is_disputed=bool(len(here)))
