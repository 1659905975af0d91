import numpy as np
import pytest
import torch

from gradtool.summary import SPAN
from tests.support import SAMPLES, array, write

HEALTHY = SAMPLES / "healthy_f32.safetensors"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("command", ["norm", "check", "stats", "timeline", "diagnose"])
def test_cuda_never_falls_back(cli, command):
    assert "--device cuda" in cli.error(command, HEALTHY, "--device", "cuda")
    assert cli(command, HEALTHY, "--device", "cuda").out == ""


def test_impossible_choices(cli):
    assert "cpu, cuda or cuda:N" in cli.error("norm", HEALTHY, "--device", "gpu")
    assert "CPU only" in cli.error("norm", HEALTHY, "--device", "cuda", "--engine", "native")


@pytest.mark.cuda
def test_a_gpu_that_is_not_there_or_too_small(cli):
    assert "the last GPU" in cli.error("norm", HEALTHY, "--device", "cuda:99")
    assert "MB free" in cli.error("norm", HEALTHY, "--device", "cuda:0", "--device-memory", 10**7)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    rng = np.random.default_rng(0)
    kinds = {"a": "BF16", "b": "F32", "c": "F64", "d": "F8_E4M3", "e": "C64"}
    tensors = {
        name: array(rng.standard_normal((24, SPAN + 2), np.float32), kind) for name, kind in kinds.items()
    }
    tensors["a"] = np.concatenate([tensors["a"] * scale for scale in array([1, 2, 3, 4, 5, 6], "BF16")])
    return write(tmp_path_factory.mktemp("large") / "large.safetensors", tensors)


@pytest.mark.cuda
@pytest.mark.parametrize("budget", [64, 512])
@pytest.mark.parametrize(
    "command",
    [
        ["norm"],
        ["norm", "-p", 2.5, "-p", -1],
        ["stats"],
        ["clip", "--max-norm", 1],
        ["clip", "--agc", 0.1, "--weights", None],
        ["diff", None],
    ],
)
def test_device_memory_stays_within_its_budget(cli, large, command, budget):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    outcome = cli(
        *(large if word is None else word for word in command),
        large,
        "--device",
        "cuda",
        "--device-memory",
        budget,
    )
    assert outcome.code == 0, outcome.err
    assert 0 < torch.cuda.max_memory_reserved() - before <= budget << 20


@pytest.mark.cuda
def test_no_buffer_is_refilled_while_its_copy_is_queued(cli, large, tmp_path, monkeypatch):
    """`combine` reads input after input into one buffer. A stalled stream would expose a missing wait."""
    from gradtool.engines.torch_engine import TorchEngine

    upload = TorchEngine.upload
    monkeypatch.setattr(
        TorchEngine, "upload", lambda *arguments: (torch.cuda._sleep(3_000_000), upload(*arguments))[1]
    )
    assert cli("combine", large, "--scale", 0.5, "-o", tmp_path / "half").code == 0
    for device in ("cpu", "cuda"):
        assert (
            cli(
                "combine", large, tmp_path / "half", "--mean", "--device", device, "-o", tmp_path / device
            ).code
            == 0
        )
    assert (tmp_path / "cpu").read_bytes() == (tmp_path / "cuda").read_bytes()
