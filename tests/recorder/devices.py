"""The device that the recorder's tests train on: `$GRADTOOL_TEST_DEVICE`, which is cpu, cuda or standin."""

import os
import subprocess
import types
import zlib
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from tests.support import ROOT

DEVICE = os.environ.get("GRADTOOL_TEST_DEVICE", "cpu")
cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="it uses host memory, or other threads or processes")
_SOURCE = Path(__file__).with_name("stand_in.cpp")
_kept = []  # torch drops a library's kernels with it


def built_stand_in():
    library = ROOT / "build" / f"stand_in-{torch.__version__}-{zlib.crc32(_SOURCE.read_bytes())}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        home, draft = Path(torch.__file__).parent, library.with_suffix(f".{os.getpid()}")
        flags = [
            "-std=c++20",
            "-shared",
            "-fPIC",
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        ]
        paths = [f"-I{home}/include", f"-L{home}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run(["c++", *flags, _SOURCE, *paths, "-o", draft], check=True)
        draft.rename(library)
    return library


def load_stand_in():
    """Each of its two devices has a generator of its own, as GPUs do. A process cannot unload it."""
    torch.ops.load_library(built_stand_in())
    torch.utils.rename_privateuse1_backend("standin")
    generators = [torch.Generator(), torch.Generator()]

    def generator_of(device):
        return generators[device if isinstance(device, int) else torch.device(device).index or 0]

    module = types.ModuleType("standin")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: len(generators),
        current_device=lambda: 0,
        device=lambda _: nullcontext(),
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in generators],
        get_rng_state=lambda device=0: generator_of(device).get_state(),
        set_rng_state=lambda state, device=0: generator_of(device).set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    torch._register_device_module("standin", module)

    def dropout(x, p, train):
        kept = (torch.rand(x.shape, generator=generator_of(x.device), device="cpu") >= p).to(x.device)
        return x * kept / (1 - p), kept

    def autocast_linear(*tensors):
        dtype = torch.get_autocast_dtype("standin")
        with torch.autocast("standin", enabled=False):
            return torch.nn.functional.linear(*(None if one is None else one.to(dtype) for one in tensors))

    def batch_norm(*arguments):
        """Its schema does not say that it writes the running statistics, so the fallback would lose them."""
        on_host = [one.cpu() if isinstance(one, torch.Tensor) else one for one in arguments]
        results = torch.native_batch_norm(*on_host)
        for statistic, updated in zip(arguments[3:5], on_host[3:5], strict=True):
            if statistic is not None:
                statistic.data.copy_(updated)
        return tuple(result.to(arguments[0].device) for result in results)

    _kept.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("native_dropout", dropout, "PrivateUse1")
    library.impl("native_batch_norm", batch_norm, "PrivateUse1")
    library.impl("linear", autocast_linear, "AutocastPrivateUse1")


if DEVICE == "standin":
    load_stand_in()
if DEVICE != "cpu":
    torch.set_default_device(DEVICE)
