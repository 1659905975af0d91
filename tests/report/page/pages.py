"""Made-up runs, and their pages."""

import json
import math
import re
from dataclasses import replace

from gradtool.examination import examine
from gradtool.report.diagnosis import Finding, build_diagnosis
from gradtool.report.page.diagnosis import render_page
from gradtool.runs.assembly import assemble
from gradtool.runs.snapshot import SNAPSHOT_ORDERS, Layout, snapshot_of
from gradtool.summary import Summary
from tests.diagnosis.made_up import log_of

NAMES = ("embed.weight", "block.0.weight", "block.1.weight", "head.weight")
HEALTHY = Finding("healthy", evidence="Nothing stands out.")


def summary(norm):
    """Of four entries, one of which is `norm` and the others zero."""
    size = norm if math.isfinite(norm) else 0.0
    sums = (size or 1.0, float(size > 0)) * 2
    return Summary(
        4, int(math.isnan(norm)), int(math.isinf(norm)), 0, 3 + (norm == 0), size, SNAPSHOT_ORDERS, sums
    )


def snapshot(step, norms, **fields):
    layout = Layout(tuple(norms), ("F32",) * len(norms), ((2, 2),) * len(norms))
    return replace(snapshot_of(step, f"step_{step}", layout, [summary(n) for n in norms.values()]), **fields)


def steady(step, changes=(), names=NAMES, **fields):
    return snapshot(step, dict.fromkeys(sorted(names), 1.0) | dict(changes), **fields)


def page_of(snapshots, verdict=HEALTHY, findings=(), order=NAMES, title="run"):
    names = {name for one in snapshots for name in one.layout.names}
    run = assemble((), snapshots, None, order if names & set(order) else None)
    diagnosis = replace(
        build_diagnosis(run, examine(run)), verdict=verdict, findings=tuple(findings), conclusive=True
    )
    return render_page(title, run, diagnosis)


def charts_in(page):
    return json.loads(re.search(r'<script id="charts"[^>]*>(.*?)</script>', page)[1])


def page_of_log(**columns):
    run = assemble(log=log_of(**columns))
    return render_page("log", run, build_diagnosis(run, examine(run)))
