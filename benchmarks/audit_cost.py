"""`python -m benchmarks.audit_cost [MODEL...]`: the first 1,000 steps under `gradtool run`, with audits and without.

The second process has the auditor, the live diagnosis, the check for a moving target and what `compare` takes at
audited steps taken out. The two take turns step by step. Their difference is noisy, so the time within those parts is
also taken by a clock around them.
"""

import resource
import sys
import tempfile
import time

from benchmarks.overhead import MODELS, start, take_turns, training_step
from benchmarks.timing import GRADTOOL

STEPS = 1000


def step_on_request(name, mode):
    step = training_step(name)
    from gradtool.recorder.audits.auditor import Auditor
    from gradtool.recorder.fingerprints.outputs import OutputWatcher
    from gradtool.recorder.live_diagnosis import LiveDiagnosis
    from gradtool.recorder.moving_target import MovingTarget
    from gradtool.recorder.step_fingerprints import FingerprintListener

    within = [0.0]

    def timed(method):
        def call(*arguments):
            begin = time.perf_counter()
            method(*arguments)
            within[0] += time.perf_counter() - begin

        return call

    methods = (
        (Auditor, "handle"),
        (Auditor, "_after_module"),
        (LiveDiagnosis, "add"),
        (MovingTarget, "handle"),
        (OutputWatcher, "_measure"),
        (FingerprintListener, "_note_edits"),
    )
    for owner, method in methods:
        setattr(owner, method, timed(getattr(owner, method)) if mode == "with" else lambda *_: None)
    for _ in sys.stdin:
        print(step(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3, within[0], flush=True)


def compare(name, folder):
    script = [sys.executable, "-m", "benchmarks.audit_cost", "--step", name]
    modes = "without", "with"
    processes = [start([*GRADTOOL, "run", "-o", f"{folder}/{mode}", "--", *script, mode]) for mode in modes]
    without, audited = take_turns(processes, range(STEPS))
    total = sum(step[0] for step in without)
    added = sum(step[0] for step in audited) - total
    print(
        f"{name:12} steps of {total / STEPS * 1e3:4.0f} ms: {audited[-1][2] / total:.2%} by the clock, "
        f"{added / total:+.1%} by difference; "
        f"peak {without[-1][1]:5.0f} MB {audited[-1][1] / without[-1][1] - 1:+.1%}",
        flush=True,
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--step"]:
        step_on_request(*sys.argv[2:])
    else:
        for model in sys.argv[1:] or list(MODELS)[:3]:
            with tempfile.TemporaryDirectory() as scratch:
                compare(model, scratch)
