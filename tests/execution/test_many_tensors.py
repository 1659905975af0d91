import numpy as np
import pytest

from gradtool.execution import measure
from tests.support import INF, NAN, array, close, l2, write


@pytest.fixture(scope="module")
def tensors():
    rng = np.random.default_rng(0)
    return {
        f"layers.{at // 7}.part{at % 7}": array(rng.normal(size=at % 5), ["F32", "F64", "BF16"][at % 3])
        for at in range(4200)
    }


def test_each_tensor_gets_its_own_norm(cli, tmp_path, tensors):
    dump = cli.dump("norm", write(tmp_path / "dump", tensors))
    assert [row["name"] for row in dump["tensors"]] == list(tensors)
    assert all(close(row["norms"]["2"], l2(tensors[row["name"]])) for row in dump["tensors"])
    assert close(dump["total"]["norms"]["2"], l2(*tensors.values()))


@pytest.mark.parametrize(
    "command",
    [
        ["norm", "-p", 2.5, "-p", -1, "-p", 0],
        ["norm", "--group-depth", 2],
        ["clip", "--max-norm", 1, "--nonfinite", "zero"],
    ],
)
def test_packing_the_summaries_changes_no_figure(cli, tmp_path, monkeypatch, tensors, command):
    path = write(tmp_path / "dump", {**tensors, "bad": [NAN, INF, -INF, -INF, 0]})
    packed = cli.json(*command, path)
    assert len(tensors) > measure._MAX_UNPACKED
    monkeypatch.setattr(measure, "_MAX_UNPACKED", 10**6)
    assert cli.json(*command, path) == packed
