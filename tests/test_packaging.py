"""Real builds, installed and run away from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT, SAMPLES, run_process

HEALTHY = SAMPLES / "healthy_f32.safetensors"
OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-cache-dir"]


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True, **options
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(
        ROOT / "gradtool", folder / "gradtool", ignore=shutil.ignore_patterns("*.so", "__pycache__")
    )
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--sdist", "--no-isolation", "--outdir", folder, cwd=source)
    return next(folder.iterdir())


def installed(source, folder, **environment):
    """A function that runs the installed script."""
    python(
        "-m", "pip", "install", *OFFLINE, "--target", folder / "site", source, env=os.environ | environment
    )
    elsewhere = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder / "site")}}
    assert python("-c", "import gradtool; print(gradtool.__file__)", **elsewhere).stdout.startswith(
        str(folder)
    )
    return lambda *arguments: python(folder / "site" / "bin" / "gradtool", *arguments, **elsewhere)


def test_a_wheel_built_from_the_sdist(sdist, tmp_path):
    python("-m", "pip", "wheel", *OFFLINE, sdist, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert ("abi3" in wheel.name) == (sys.version_info >= (3, 11))
    gradtool = installed(wheel, tmp_path)
    done = gradtool("norm", HEALTHY, "--total", "--engine", "native")
    assert (done.stdout, done.stderr) == (run_process("norm", HEALTHY, "--total").stdout.decode(), "")
    check_run_diagnose_and_compare(gradtool, tmp_path)


def check_run_diagnose_and_compare(gradtool, folder):
    gradtool("run", "-o", "run", "--steps", 5, "--", sys.executable, SAMPLES / "masked_attention.py")
    shutil.copytree(folder / "run", folder / "again")
    gradtool("diagnose", "run", "--html", "run.html")
    gradtool("compare", "run", "again", "--html", "both.html")
    assert "5 steps from 0 to 4" in (folder / "run.html").read_text()
    assert 'id="verdict" class="plain"' in (folder / "both.html").read_text()
    assert (folder / "site" / "gradtool" / "py.typed").exists()


def test_installing_changes_no_package_of_this_environment(sdist):
    report = python(
        "-m",
        "pip",
        "install",
        "--quiet",
        "--dry-run",
        "--no-index",
        "--no-build-isolation",
        "--report",
        "-",
        sdist,
    )
    (only,) = json.loads(report.stdout)["install"]
    requirements = map(Requirement, only["metadata"]["requires_dist"])
    assert {bound.operator for requirement in requirements for bound in requirement.specifier} == {">="}


def test_a_git_url_with_no_compiler_uses_the_torch_engine(source, tmp_path):
    shutil.copy(ROOT / ".gitignore", source)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test commit -qm source"):
        subprocess.run(["git", *command.split()], cwd=source, check=True)
    gradtool = installed(f"git+{source.as_uri()}", tmp_path, CC="false")
    done = gradtool("norm", HEALTHY, "--total")
    assert float(done.stdout) == pytest.approx(
        float(run_process("norm", HEALTHY, "--total").stdout), rel=1e-12
    )
    (notice,) = done.stderr.splitlines()
    assert "torch engine" in notice
    check_run_diagnose_and_compare(gradtool, tmp_path)


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-gcc"), reason="no compiler for aarch64")
def test_the_kernels_compile_for_aarch64(tmp_path):
    (tmp_path / "kernels.c").write_text('#include "dispatch.h"\nconst void *sets = INSTRUCTION_SETS;\n')
    flags = [
        "-O3",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-fno-trapping-math",
        "-I",
        ROOT / "gradtool" / "engines" / "c",
    ]
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, "-S", "kernels.c"], cwd=tmp_path, check=True)
    assert ".2d" in (tmp_path / "kernels.s").read_text()  # NEON's pairs of doubles
