"""Scripts that are made from parts give the same bits with `gradtool run` as without it."""

import os
import re
import subprocess
import sys

import pytest

from tests.recorder.made_scripts import parts_of
from tests.support import GRADTOOL, ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.parametrize(("ranks", "scripts"), [(1, 24), (2, 16)])
def test_no_bit_changes(tmp_path, ranks, scripts):
    command = [sys.executable, "-m", "tests.recorder.made_scripts", "0", str(scripts), str(ranks)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    bare, recorded = (
        subprocess.run(
            [*before, *command], capture_output=True, text=True, cwd=ROOT, env=environment, check=True
        )
        for before in ([], [*GRADTOOL, "run", "-o", tmp_path, "--"])
    )
    assert bare.stdout.count(f"exits {[0] * ranks}") == scripts, bare.stderr
    assert sorted(recorded.stdout.splitlines()) == sorted(bare.stdout.splitlines())
    assert "internal error" not in recorded.stderr and "not recording in step" not in recorded.stderr
    for seed, said in enumerate(re.split(r"ended \d+\n", recorded.stderr)[:scripts]):
        parts = parts_of(seed, ranks)
        if parts["fault"] is None:
            assert "gradtool: step" not in said, parts
        elif (parts["guard"], parts["fault"]) != ("scaler", "backward"):
            assert "gradtool: step" in said, parts
            assert "size.log()" in said or "size.sqrt()" in said or parts["wrapper"] == "fsdp", (parts, said)
