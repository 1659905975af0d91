"""Whatever the snapshots hold, there is a verdict, and it names only steps and tensors that exist."""

import math
import random

import numpy as np
import pytest

from gradtool.diagnosis.thresholds import Thresholds
from tests.diagnosis.made_up import diagnose, snapshot

SHAPES = {"wte.weight": (8, 2), "module.ln.weight": (2,), "fc.weight": (8, 2), "gain": (), "none": (0, 2)}
ODD = [None, 0.0, -3.0, 1e-300, 2.0, 65536.0, 1e300, math.inf, math.nan]


def odd_run(chance):
    shapes = dict(chance.sample(sorted(SHAPES.items()), chance.randint(1, len(SHAPES))))
    often, ranks = chance.choice([0.01, 0.1, 0.5]), chance.choice([[None], [None], [0, 1], [None, 0, 1, 2]])
    usual = {key: chance.choice([None, 2.0]) for key in ("loss", "lr", "loss_scale")}
    dtype, size, every = chance.choice(["F16", "F32"]), chance.choice([1, 1e4]), chance.choice([1, 10**6])
    for step in range(chance.choice([1, 2, 8, 30])):
        if chance.random() < often:
            size = chance.choice([0, 1e-100, 1, 30, 1e4, 1e100])
        for rank in ranks:
            gradients = {name: np.full(shape, size * chance.uniform(1, 2)) for name, shape in shapes.items()}
            for name in list(gradients):
                if chance.random() < often / 2:
                    gradients[name].flat[: chance.choice([1, 99])] = chance.choice([0, math.inf, math.nan])
                if chance.random() < often / 4 and step:
                    del gradients[name]
            known = {key: chance.choice(ODD) if chance.random() < often else usual[key] for key in usual}
            yield snapshot(
                step * every, gradients, dtype, rank=rank, partial=chance.random() < often, **known
            )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("limits", [Thresholds(), Thresholds(window=1, min_history=1, lasting_steps=1)])
def test_odd_runs_get_a_verdict(limits):
    for seed in range(300):
        snapshots = list(odd_run(random.Random(seed)))
        diagnosis = diagnose(snapshots, thresholds=limits, row_norms=lambda *_: np.arange(8.0) ** 4)
        assert (diagnosis.verdict.step is None) == (diagnosis.verdict.kind in ("healthy", "inconclusive"))
        for finding in (diagnosis.verdict, *diagnosis.findings):
            assert finding.step in {None, *(one.step for one in snapshots)}
            assert finding.tensor in {None, *SHAPES}
