"""The C extension. Everything else is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

# The buffer protocol joined the stable ABI in 3.11, so 3.10 gets a build of its own.
ABI3 = sys.version_info >= (3, 11)

kernels = Extension(
    "gradtool.engines._kernels",
    sources=["gradtool/engines/c/module.c"],
    depends=sorted(glob("gradtool/engines/c/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if ABI3 else [],
    py_limited_api=ABI3,
    # No fused multiply-add, so that every CPU rounds alike. The last two flags change no result:
    # they let the compiler vectorise selects and square roots.
    extra_compile_args=["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"],
    optional=True,  # with no compiler, the torch engine does the work
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}} if ABI3 else {})
