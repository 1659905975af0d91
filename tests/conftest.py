import io
import json
import os
import re
import signal
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

from gradtool.cli.main import run
from gradtool.engines import _kernels
from gradtool.engines.choice import EngineChoice, open_engine
from gradtool.engines.native import NativeEngine
from gradtool.engines.torch_engine import TorchEngine
from gradtool.engines.triton_check import TritonKernels

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
TRITON = tuple(map(int, import_module("triton").__version__.split(".")[:2])) if find_spec("triton") else ()
NO_TRITON = pytest.param("cuda without triton", marks=pytest.mark.cuda)
INTERPRETER = pytest.param(
    "triton",
    marks=pytest.mark.skipif(
        torch.cuda.is_available() or TRITON < (3, 2), reason="Triton is missing or old, or runs on the GPU"
    ),
)
# What a Slurm job, a launcher or a terminal may have set, and a test would then depend on.
INHERITED = ("SLURM", "SBATCH_", "SALLOC_", "SRUN_", "SQUEUE_", "SCANCEL_", "SINFO_", "SUBMITIT_")
INHERITED += ("RANK", "LOCAL_RANK", "WORLD_SIZE", "COLUMNS", "FORCE_COLOR", "NO_COLOR")


def pytest_configure():
    for name in [name for name in os.environ if name.startswith(INHERITED)]:
        del os.environ[name]
    # After `&` in a script it is ignored, and so it would be in every process that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_timeout_set_timer(settings):
    """Rings again and again, since a test that unwinds from `with Popen` waits for its child once more."""
    result = yield
    if settings.method == "signal" and signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.setitimer(signal.ITIMER_REAL, settings.timeout, min(settings.timeout, 30))
    return result


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("GRADTOOL_CACHE", str(folder))
    return folder


@pytest.fixture(scope="module")
def nothing_compiled():
    """Once a process has compiled anything, as an earlier test may have, the recorder sees no inner module."""
    torch.compiler.reset()


@cache
def interpreted_kernels():
    """With larger blocks, since the interpreter takes as long for a small one."""
    from gradtool.engines import triton_lists

    vars(triton_lists).update(_BLOCK_BYTES=1 << 15, _POWERS_BLOCK=1 << 15, _CLIP_BLOCK=1 << 14, _CLIP_PARTS=2)
    return TritonKernels(torch.device("cpu"), pytest.fail)


ENGINES = [*_kernels.instruction_sets(), "torch", CUDA]
# For the tests of what the Triton kernels do.
with_and_without_triton = pytest.mark.parametrize("engine", [*ENGINES, INTERPRETER, NO_TRITON], indirect=True)


@pytest.fixture(params=ENGINES, scope="session")
def engine(request):
    """Each instruction set of this CPU in turn, and torch on each device."""
    if request.param in ("torch", "cuda"):
        return open_engine(
            EngineChoice("torch", "cuda" if request.param == "cuda" else "cpu", 2), pytest.fail
        )
    if request.param == "triton":
        return TorchEngine(1, torch.device("cpu"), 16 << 20, interpreted_kernels())
    if request.param == "cuda without triton":
        return TorchEngine(2, torch.device("cuda", 0), 128 << 20)
    return NativeEngine(2, request.param)


@pytest.fixture(params=["native", "torch", CUDA])
def backend(request):
    """The flags for each engine and device."""
    return ["--device", "cuda"] if request.param == "cuda" else ["--engine", request.param]


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


def _refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=_refuse)


class _Terminal(io.StringIO):
    def isatty(self):
        return True


class Cli:
    """The command line, in this process."""

    def __init__(self, capture):
        self._capture = capture

    def __call__(self, *arguments):
        self._capture.readouterr()
        outcome = Outcome(run(list(map(str, arguments))), *self._capture.readouterr())
        assert "unexpected" not in outcome.err, outcome.err
        return outcome

    def terminal(self, *arguments, columns=80):
        """What a terminal of that width shows, without its colours."""
        stream = _Terminal()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("COLUMNS", str(columns))
            patch.setattr("sys.stdout", stream)
            self(*arguments)
        return re.sub(r"\x1b\[[\d;]*m", "", stream.getvalue()).splitlines()

    def json(self, *arguments, code=0):
        outcome = self(*arguments, "--format", "json")
        assert outcome.code == code, outcome.err
        return outcome.json

    def dump(self, *arguments, code=0):
        (only,) = self.json(*arguments, code=code)["dumps"]
        return only

    def total(self, *arguments):
        outcome = self("norm", *arguments, "--total")
        assert outcome.code == 0, outcome.err
        return float(outcome.out)

    def error(self, *arguments):
        """The one line of a failure."""
        outcome = self(*arguments)
        errors = [line for line in outcome.err.splitlines() if "error:" in line]
        assert (outcome.code, len(errors)) == (2, 1), outcome
        return errors[0]


@pytest.fixture
def cli(capfd):
    return Cli(capfd)
