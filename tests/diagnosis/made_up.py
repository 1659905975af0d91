"""Builds snapshots of a made-up run, whose gradients a test can change before they are summarized."""

from dataclasses import replace

import numpy as np

from gradtool.examination import examine
from gradtool.logs.log import Log
from gradtool.report.diagnosis import build_diagnosis
from gradtool.runs.assembly import assemble
from gradtool.runs.snapshot import SNAPSHOT_ORDERS, Layout, snapshot_of
from gradtool.signals import Signal
from gradtool.summary import Summary

# In forward order.
SHAPES = {
    "wte.weight": (64, 8),
    **{
        f"h.{block}.{name}": shape
        for block in (0, 1, 2)
        for name, shape in {
            "ln_1.weight": (8,),
            "attn.c_proj.weight": (8, 8),
            "mlp.c_fc.weight": (16, 8),
            "mlp.c_fc.bias": (16,),
            "mlp.c_proj.weight": (8, 16),
        }.items()
    },
    "ln_f.weight": (8,),
    "lm_head.weight": (64, 8),
}
UNUSED_TOKENS = slice(48, None)


def summary_of(values):
    sizes = np.abs(values[np.isfinite(values)])
    counts = map(np.count_nonzero, (np.isnan(values), values == np.inf, values == -np.inf, values == 0))
    sums = (1.0, float(np.square(sizes).sum()), 1.0, float(sizes.sum()))
    return Summary(values.size, *counts, float(sizes.max(initial=0)), SNAPSHOT_ORDERS, sums)


def snapshot(step, gradients, dtype="F32", ordered=False, **known):
    names = tuple(gradients if ordered else sorted(gradients))
    layout = Layout(names, (dtype,) * len(names), tuple(gradients[name].shape for name in names), ordered)
    summaries = [summary_of(gradients[name]) for name in names]
    return replace(snapshot_of(step, f"step_{step}", layout, summaries), **known)


def gradients_of(size=1.0, seed=0):
    """The largest entries are about `size` / 10, and the joint norm is about 1.4 x `size`."""
    chance = np.random.default_rng(seed)
    gradients = {name: chance.normal(0, size / 32, shape) for name, shape in SHAPES.items()}
    gradients["wte.weight"][UNUSED_TOKENS] = 0
    return gradients


def spoil_from(gradients, name, value=np.nan):
    """As one bad element in the output gradient of that layer does: a row of it, and all before it."""
    for earlier in list(gradients)[: list(gradients).index(name)]:
        gradients[earlier][gradients[earlier] != 0] = np.nan
    gradients[name][0] = value


def spoil_forward(gradients):
    for values in gradients.values():
        values[values != 0] = np.nan


def spoil_all(gradients):
    for values in gradients.values():
        values[:] = np.nan


class MadeUp(list):
    """The gradients of each step."""

    def __init__(self, sizes, every=1):
        super().__init__(gradients_of(size, seed) for seed, size in enumerate(sizes))
        self.every = every
        self.reads = 0

    def row_norms(self, snapshot, name):
        self.reads += 1
        return np.linalg.norm(self[snapshot.step // self.every][name], axis=1)

    def snapshots(self, dtype="F32", **columns):
        return [
            snapshot(
                at * self.every, gradients, dtype, **{key: values[at] for key, values in columns.items()}
            )
            for at, gradients in enumerate(self)
        ]

    def diagnose(self, dtype="F32", partial=None, thresholds=None, **columns):
        """The columns are as from a log."""
        snapshots = self.snapshots(dtype, partial=partial or [False] * len(self))
        log = log_of(every=self.every, **columns) if columns else None
        return diagnose(snapshots, log, thresholds=thresholds, row_norms=self.row_norms)


def log_of(first=0, every=1, is_trainer=False, **columns):
    """None leaves a step out."""

    def signal(values):
        rows = [row for row, value in enumerate(values) if value is not None]
        return Signal(
            first + every * np.array(rows, np.int64), np.array([values[row] for row in rows], float), "log"
        )

    return Log(("log",), ({name: signal(values) for name, values in columns.items()},), is_trainer)


def diagnose(snapshots=(), log=None, order=None, thresholds=None, row_norms=None):
    run = assemble((), snapshots, log, order)
    if row_norms:
        run = replace(run, row_norms=row_norms, dumped_steps={snapshot.step for snapshot in snapshots})
    return build_diagnosis(run, examine(run, thresholds))


def noisy(*parts, noise=0.03, seed=0):
    """Numbers, and lists of them, as one list with a few percent of noise."""
    values = np.concatenate([np.atleast_1d(np.asarray(part, float)) for part in parts])
    return (values * np.exp(np.random.default_rng(seed).normal(0, noise, len(values)))).tolist()


def shows_no_fault(diagnosis):
    """It is healthy, or lacks only the fall of a loss that would show that."""
    verdict = diagnosis.verdict
    return verdict.kind == "healthy" or verdict.figures.get("doubt") in ("no_loss", "too_short", "flat")


def verdict_of(diagnosis):
    return diagnosis.verdict.kind, diagnosis.verdict.step


def findings_of(diagnosis):
    return [(finding.kind, finding.step) for finding in diagnosis.findings]
