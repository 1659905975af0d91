"""`python -m tests.engines.compile_triton`: builds each launch of the kernels for GPUs that need not be here."""

import json
import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gradtool.dtypes import DTYPES
from gradtool.engines import triton_lists
from gradtool.engines.base import Request
from gradtool.engines.span_table import SpanTable

TARGETS = GPUTarget("cuda", 80, 32), GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)
POINTERS = {torch.int64: "*i64", torch.float64: "*fp64"}
built = {}


def build(kernel, programs, *arguments, num_warps, **constants):
    types = {
        name: POINTERS[value.dtype] if torch.is_tensor(value) else "i64" if "bits" in name else "i32"
        for name, value in zip(kernel.arg_names, arguments, strict=False)
    }
    source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
    for target in TARGETS:
        if (key := f"{kernel.__name__} {target.arch} {constants}") not in built:
            code = triton.compile(source, target, {"num_warps": num_warps, **triton_lists.OPTIONS}).asm
            # The instructions, where they are NVIDIA's.
            built[key] = sorted(
                set(re.findall(r"^\s+(?:@\S+ )?([a-z][\w.]+)", code.get("ptx", ""), re.MULTILINE))
            )


if __name__ == "__main__":
    triton_lists._launch = build
    for name in ("F32", "F16", "BF16"):
        for p in (2.0, 2.5):
            kernels = triton_lists.TritonList(
                torch.device("cpu"), SpanTable.of(DTYPES[name], [16], [1]), Request((p,))
            )
            kernels.clip_(1.0, kernels.joint_norm([kernels], p), nearest=p != 2)
    print(json.dumps(built))
