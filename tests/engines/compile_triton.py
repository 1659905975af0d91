"""`python -m tests.engines.compile_triton`: builds each launch of the kernels for GPUs that need not be here."""

import json
import re
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from gradtool.dtypes import DTYPES
from gradtool.engines import triton_lists
from gradtool.engines.base import Request
from gradtool.engines.span_table import SpanTable

TARGETS = [GPUTarget("cuda", 80, 32), GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)]
built = {}


def build(kernel, programs, *arguments, **options):
    """As a launch does, up to loading the binary: Triton types and specializes the arguments itself."""
    for index, target in enumerate(TARGETS):
        driver = SimpleNamespace(
            get_current_device=lambda index=index: index,
            get_current_stream=lambda device: 0,
            get_current_target=lambda target=target: target,
        )
        triton.runtime.driver.set_active(driver)
        code = kernel.warmup(*arguments, grid=(programs,), **options, **triton_lists.OPTIONS).asm
        # The instructions, where they are NVIDIA's.
        instructions = re.findall(r"^\s+(?:@\S+ )?([a-z][\w.]+)", code.get("ptx", ""), re.MULTILINE)
        built[f"{kernel.__name__} {target.arch} {options}"] = sorted(set(instructions))


if __name__ == "__main__":
    triton_lists._launch = build
    for name in ("F32", "F16", "BF16"):
        for p in (2.0, 2.5):
            kernels = triton_lists.TritonList(
                torch.device("cpu"), SpanTable.of(DTYPES[name], [16], [1]), Request((p,))
            )
            kernels.clip_(1.0, kernels.joint_norm([kernels], p), nearest=p != 2)
    kernels.copy_if_over([32], 1.0, kernels.joint_norm([kernels], 2.0))
    print(json.dumps(built))
