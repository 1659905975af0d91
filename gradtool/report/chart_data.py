"""What the page's script draws, as plain values that strict JSON can hold."""

from __future__ import annotations

import bisect
import math
from typing import Any

import numpy as np

from gradtool.messages import printable
from gradtool.report.diagnosis import Diagnosis
from gradtool.report.heat_map import heat_map_of, levels_at
from gradtool.report.long_names import SharedEnds, elided, shared_ends
from gradtool.runs.gradients import Gradients, Levels
from gradtool.runs.run import Run
from gradtool.series import stretches
from gradtool.signals import Flags, Signal, Steps

MOST_POINTS = 20_000  # on one line
_LABEL_WIDTH = 64  # characters


def timeline_data(run: Run, diagnosis: Diagnosis) -> dict[str, Any]:
    norm, loss, gradients = run.norm, run.loss, run.gradients
    return {
        "unit": run.logging.unit,
        "extent": run.axis[[0, -1]].tolist(),
        "norm": line_data(norm, is_log=True),
        "rankNorm": line_data(_largest_rank_norm(gradients), is_log=True) if gradients else None,
        "loss": line_data(loss),
        "reward": line_data(run.reward),
        "lr": line_data(run.lr),
        "lossScale": line_data(run.loss_scale),
        "stability": {
            name: line_data(signal, is_log=name != "logsumexp")
            for name, signal in run.stability.signals.items()
        },
        "bands": {
            "nonfinite": _spans(norm.steps, ~np.isfinite(norm.values)) if norm else [],
            "zero": _spans(norm.steps, norm.values == 0) if norm else [],
            "partial": _spans(gradients.steps, _partial_rows(gradients)) if gradients else [],
            "badLoss": _spans(loss.steps, ~np.isfinite(loss.values)) if loss else [],
        },
        "verdict": {"step": diagnosis.verdict.step, "kind": printable(diagnosis.verdict.kind)},
        "findings": [
            {"step": step, "kind": printable(finding.kind), "tensor": printable(finding.tensor or "")}
            for finding in diagnosis.findings
            for step in dict.fromkeys((finding.step, *finding.figures.get("steps", ())))
            if step is not None
        ],
    }


def heat_data(gradients: Gradients, usual: Levels | None, focus: int | None) -> dict[str, Any]:
    heat = heat_map_of(gradients, usual, focus)
    levels = levels_at(gradients, (heat.step_index, heat.tensor_index)).tolist()
    shown = np.unique(heat.tensor_index)

    def column_of(row: int) -> int:
        return bisect.bisect_right(heat.column_starts, row) - 1

    return {
        **_row_labels(heat.row_ends),
        "columnSteps": gradients.steps[heat.column_starts].tolist(),
        "isBinned": len(heat.column_starts) < len(gradients),
        "levels": [[_cell(level) for level in row] for row in levels],
        "stepOffsets": (gradients.steps[heat.step_index] - gradients.steps[heat.column_starts]).tolist(),
        "tensors": np.searchsorted(shown, heat.tensor_index).tolist(),
        "names": [printable(gradients.tensors.names[at]) for at in shown],
        "usual": None if usual is None else [_cell(level) for level in usual[shown].tolist()],
        "partialColumns": sorted(
            {column_of(row) for row in np.flatnonzero(_partial_rows(gradients)).tolist()}
        ),
        "focusColumn": None if focus is None else column_of(focus),
    }


def _row_labels(row_ends: list[tuple[str, str]]) -> dict[str, Any]:
    rows = [list(dict.fromkeys(map(printable, ends))) for ends in row_ends]
    shared = shared_ends([name for row in rows for name in row])
    if not shared.is_long and all(len(" to ".join(row)) <= _LABEL_WIDTH for row in rows):
        shared = SharedEnds()
    labels = [
        " to ".join(elided(shared.short(name), _LABEL_WIDTH // len(row)) for name in row) for row in rows
    ]
    return {"rows": labels, "legend": shared.legend}


def _cell(level: float) -> float | str | None:
    if math.isinf(level):
        return "bad" if level > 0 else "zero"
    return None if math.isnan(level) else round(level, 3)


def _partial_rows(gradients: Gradients) -> Flags:
    return np.isin(gradients.steps, [snapshot.step for snapshot in gradients.snapshots if snapshot.partial])


def _largest_rank_norm(gradients: Gradients) -> Signal:
    norms: dict[int, float] = {}
    for row in gradients.rows:
        if row.peers:
            norms[row.witness.step] = float(np.max([peer.norm for peer in row.peers]))
    return Signal(np.array(list(norms), np.int64), np.array(list(norms.values())), "")


def line_data(
    signal: Signal | None, most: int = MOST_POINTS, *, is_log: bool = False
) -> dict[str, list[Any]] | None:
    """A long line keeps the lowest and the highest point of each of its parts, so that a spike survives."""
    signal = signal and signal.where(np.isfinite(signal.values) & ((signal.values > 0) | (not is_log)))
    if not signal:
        return None
    rows = np.arange(len(signal))
    if len(rows) > most:
        parts = np.array_split(rows, most // 2)
        rows = np.unique(
            [part[pick(signal.values[part])] for part in parts for pick in (np.argmin, np.argmax)]
        )
    return {"x": signal.steps[rows].tolist(), "y": [float(f"{value:.6g}") for value in signal.values[rows]]}


def _spans(steps: Steps, flags: Flags) -> list[tuple[int, int]]:
    """The first and last step of each unbroken run of flagged steps."""
    return [(int(steps[span[0]]), int(steps[span[-1]])) for span in stretches(flags)]
