"""The data of a page's line charts, as values that strict JSON can hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from gradtool.messages import printable
from gradtool.runs.gradients import Gradients
from gradtool.runs.run import Run
from gradtool.series import stretches
from gradtool.signals import Flags, Signal, Steps

MOST_POINTS = 20_000  # of one line, besides those near a marked step
NEAR_POINTS = 200  # on each side of a marked step, none is left out

Data = dict[str, Any]
# "auto" is logarithmic while the values in view span two decades; "zero" is linear from 0.
Scale = Literal["log", "auto", "zero"]

_STABILITY_TITLES = {
    "update_norm": "norm of the update",
    "update_ratio": "largest ratio of a matrix's update to its weights",
    "moment_ratio": "largest RMS of gradient / sqrt(Adam's second moment)",
    "attention_logit": "largest attention logit",
    "logsumexp": "mean log-sum-exp of the output logits",
}


def line(
    name: str, signal: Signal | None, style: str, marked: Sequence[int], most: int = MOST_POINTS
) -> Data:
    """A signal's finite points. A long one keeps the extremes of each stretch, and all points near a marked step."""
    data: Data = {"name": printable(name), "style": style, "x": [], "y": [], "isThinned": False}
    if not (signal := signal and signal.where(np.isfinite(signal.values))):
        return data
    kept = np.full(len(signal), len(signal) <= most)
    if not kept.all():
        for part in np.array_split(np.arange(len(signal)), most // 2):
            kept[part[[signal.values[part].argmin(), signal.values[part].argmax()]]] = True
        for at in [0, len(signal), *np.searchsorted(signal.steps, marked)]:
            kept[max(at - NEAR_POINTS, 0) : at + NEAR_POINTS + 1] = True
    values = [float(f"{value:.6g}") for value in signal.values[kept]]
    return data | {"x": signal.steps[kept].tolist(), "y": values, "isThinned": not kept.all()}


def chart(
    title: str, lines: list[Data], scale: Scale = "auto", *, is_tall: bool = False, bands: Sequence[Data] = ()
) -> Iterator[Data]:
    """Yields the chart, unless it has nothing to show."""
    lines, bands = [data for data in lines if data["x"]], [data for data in bands if data["spans"]]
    if lines or bands:
        yield {"title": title, "scale": scale, "isTall": is_tall, "lines": lines, "bands": bands}


def charts_of_run(run: Run, marked: Sequence[int]) -> Iterator[Data]:
    """A chart for each signal that the run has. `marked` are the steps of its verdict and findings."""
    loss, norm, gradients = run.loss, run.norm, run.gradients
    loss_bands, norm_bands = [], []
    if loss:
        loss_bands.append(band("nonfinite", "NaN or Inf", loss.steps, ~np.isfinite(loss.values)))
    if norm:
        norm_bands.append(band("nonfinite", "NaN or Inf", norm.steps, ~np.isfinite(norm.values)))
        norm_bands.append(band("zero", "all zero", norm.steps, norm.values == 0))
    if gradients:
        partial = [snapshot.step for snapshot in gradients.snapshots if snapshot.partial]
        norm_bands.append(band("partial", "partial dump", gradients.steps, np.isin(gradients.steps, partial)))
    norms = [
        line("largest of one rank", _largest_rank_norm(gradients) if gradients else None, "other", marked),
        line("all tensors", norm, "series-0", marked),
    ]
    yield from chart("loss", [line("loss", loss, "series-2", marked)], is_tall=True, bands=loss_bands)
    yield from chart("reward", [line("reward", run.reward, "series-6", marked)], is_tall=True)
    yield from chart("gradient norm (L2)", norms, "log", is_tall=True, bands=norm_bands)
    yield from chart("learning rate", [line("learning rate", run.lr, "series-7", marked)], "zero")
    yield from chart("loss scale", [line("loss scale", run.loss_scale, "series-7", marked)])
    for name, signal in run.stability.signals.items():
        yield from chart(_STABILITY_TITLES[name], [line(name, signal, "series-1", marked)])


def _largest_rank_norm(gradients: Gradients) -> Signal:
    norms = {
        row.witness.step: np.max([peer.norm for peer in row.peers]) for row in gradients.rows if row.peers
    }
    return Signal(np.array(list(norms), np.int64), np.array(list(norms.values()), np.float64), "")


def band(style: str, name: str, steps: Steps, flags: Flags) -> Data:
    """Shading from the first to the last step of each stretch of flagged steps."""
    spans = [(int(steps[span[0]]), int(steps[span[-1]])) for span in stretches(flags)]
    gap = int(np.median(np.diff(steps))) if len(steps) > 1 else 1  # between logged steps
    return {"style": style, "name": printable(name), "spans": spans, "gap": max(gap, 1)}
