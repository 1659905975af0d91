"""What is particular to the Triton kernels. Their figures are tested with those of the other engines."""

import json
import math
import os
import subprocess
import sys
import warnings
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from gradtool import clip_grad_norm_, get_total_norm
from gradtool.engines.base import Request
from gradtool.engines.triton_check import TritonKernels
from gradtool.strategies import Scale
from gradtool.summary import SPAN
from gradtool.training import live
from gradtool.training.editing import scale_
from gradtool.training.summaries import summarize
from tests.conftest import CUDA, INTERPRETER, TRITON, interpreted_kernels
from tests.support import INF, NAN, ROOT, close
from tests.training.test_clipping import with_gradients
from tests.training.test_lists import NARROW, HostReads, exact_norm, mixed
from tests.training.test_norms import dense

pytest.importorskip("triton")
from gradtool.engines import triton_lists


@pytest.fixture(params=[INTERPRETER, CUDA])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setattr(live, "is_queued", lambda device: True)
    monkeypatch.setattr(live, "triton_kernels", lambda device: interpreted_kernels())
    return "cpu"


@pytest.mark.skipif(TRITON < (3, 6), reason="earlier versions need the linker of ROCm")
def test_they_compile_for_ampere_hopper_and_mi300(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.engines.compile_triton"]
    built = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    assert Counter(key.split()[1] for key in built) == {"80": 14, "90": 14, "gfx942": 14}
    for key, instructions in built.items():
        if instructions and not key.startswith("joint_norm"):
            assert not [
                one for one in instructions if one.startswith(("atom", "red.", "fma")) or "ftz" in one
            ]
            assert [one for one in instructions if one.startswith("ld.global.v")], key


def test_a_clip_is_three_launches_and_no_wait(device, monkeypatch):
    parameters = with_gradients([torch.ones(size, device=device) for size in range(1, 9)])
    for p in (2, INF, 2.5):
        get_total_norm([parameters[0].grad], p)  # the first use checks the kernels
        launched, launch = [], triton_lists._launch
        with monkeypatch.context() as patch, HostReads() as reads:
            patch.setattr(triton_lists, "_launch", lambda *a, **k: (launched.append(a[0]), launch(*a, **k)))  # noqa: B023
            clip_grad_norm_(parameters, 0.1, p)
        assert ([one.fn.__name__ for one in launched], reads.count) == (
            ["summarize", "joint_norm", "clip"],
            0,
        )


@pytest.mark.parametrize("device", [INTERPRETER], indirect=True)
@pytest.mark.parametrize(("limit", "bytes_for_each"), [(1, 12), (1e9, 4)])
def test_the_bytes_that_an_f32_clip_moves(device, monkeypatch, limit, bytes_for_each):
    from triton.runtime.interpreter import InterpreterBuilder

    (parameter,), moved = with_gradients([torch.randn(SPAN + 5)]), []
    get_total_norm([parameter.grad[:1]])

    def counted(original, builder, pointers, *arguments):
        mask = next(one for one in arguments if getattr(one, "data", np.zeros(0)).dtype == bool)
        moved.append(int(mask.data.sum()) * pointers.get_element_ty().primitive_bitwidth // 8)
        return original(builder, pointers, *arguments)

    for name in ("create_masked_load", "create_masked_store"):
        access = partial(counted, getattr(InterpreterBuilder, name))
        monkeypatch.setattr(InterpreterBuilder, name, lambda *a, access=access: access(*a))
    clip_grad_norm_(parameter, limit)
    assert bytes_for_each <= sum(moved) / parameter.numel() < bytes_for_each + 0.01


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_the_same_bits_at_any_address(device, dtype):
    values = (torch.randn(40_000, generator=torch.Generator().manual_seed(0)) ** 5).clamp(-6e4, 6e4).to(dtype)
    bucket, found = torch.empty(len(values) + 8, dtype=dtype, device=device), set()
    for start in (0, 1, 4, 8):
        found.update(summarize([bucket[start : start + len(values)].copy_(values)], Request((1.0, 2.0))))
    assert len(found) == 1


def test_overlapping_memory_is_scaled_once(device):
    bucket = torch.full((SPAN + 99,), 2.0, device=device)
    scale_([bucket[5:-1], bucket[1 : SPAN // 2], bucket[7:9]], Scale(1, 4))
    assert bucket.tolist() == [2] + [0.5] * (SPAN + 97) + [2]


@pytest.mark.parametrize("p", [1, 2, 1.5, 64, 1e12, INF])
def test_the_norm_that_stays_on_the_device(device, p):
    for entries in ([1e-45, 0], [3e38, 3e38, 1e-30], [3, -4], [0, 0]):
        tensors = [torch.tensor([entry], dtype=torch.float32, device=device) for entry in entries]
        magnitudes = [abs(one.item()) for one in tensors]
        largest = max(magnitudes)
        exact = largest and largest * math.fsum((one / largest) ** p for one in magnitudes) ** (1 / p)
        assert close(get_total_norm(tensors, p), exact)
    for entries, norm in (([1, -INF], INF), ([INF, NAN], NAN), ([0, NAN], NAN)):
        tensors = [torch.tensor([entry], dtype=torch.float32, device=device) for entry in entries]
        np.testing.assert_equal(get_total_norm(tensors, p).item(), norm)


def test_a_joint_norm_of_more_rows_than_one_block(device, monkeypatch):
    monkeypatch.setattr(triton_lists, "_JOINT_BLOCK", 4)
    tensors = list(torch.arange(11.0, device=device).split(1))
    for p in (2, 3, INF):
        assert close(get_total_norm(tensors, p), exact_norm(map(dense, tensors), p))


def fails_to_build(launch, *arguments, **options):
    raise RuntimeError("Failed to find C compiler.")


def wrong_sums(launch, *arguments, **options):
    launch(*arguments, **options | ({"MANTISSA": 5} if "PLAIN" in options else {}))


def wrong_norm(launch, kernel, programs, *arguments, **options):
    launch(kernel, programs, *arguments, **options)
    if kernel.fn.__name__ == "joint_norm":
        arguments[-1].mul_(1 + 1e-9)


def wrong_rounding(launch, *arguments, **options):
    launch(*arguments, **options | ({"NEAREST": True} if "NEAREST" in options else {}))


@pytest.mark.parametrize("fault", [fails_to_build, wrong_sums, wrong_norm, wrong_rounding])
def test_torch_takes_over_with_one_warning(device, monkeypatch, fault):
    gradients = mixed(device)
    kernels = TritonKernels(gradients[0].device, warnings.warn)
    monkeypatch.setattr(live, "triton_kernels", lambda device: kernels)
    monkeypatch.setattr(triton_lists, "_launch", partial(fault, triton_lists._launch))
    exact = exact_norm(map(dense, gradients), 2)
    with pytest.warns(UserWarning, match="Triton kernels failed") as caught:
        assert close(clip_grad_norm_(with_gradients(gradients), 1), exact)
        assert 0.99 < get_total_norm(gradients) <= 1
    assert [one.category for one in caught].count(UserWarning) == 1


@pytest.mark.cuda
@pytest.mark.parametrize("p", [2, 2.5])
def test_the_same_bits_from_run_to_run(p):
    tensors = [torch.randn(size, device="cuda") for size in (400 * SPAN + 1, 5, 3 * SPAN)]
    assert len({get_total_norm(tensors, p).item() for _ in range(50)}) == 1


@pytest.mark.cuda
def test_a_tensor_of_more_than_2_to_the_32_entries():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("it needs 20 GB")
    gradient = torch.ones(65537**2, dtype=torch.bfloat16, device="cuda")
    parameter = gradient.detach().requires_grad_()
    parameter.grad = gradient
    assert clip_grad_norm_(parameter, 65537 / 4) == 65537
    assert [one.item() for one in gradient.aminmax()] == [0.25, 0.25]


@pytest.mark.cuda
def test_a_clip_follows_the_current_stream_and_waits_for_nothing():
    parameters = with_gradients([torch.zeros(16, device="cuda") for _ in range(10_000)])
    clip_grad_norm_(parameters, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        gradients = [one.grad for one in parameters]
        torch._foreach_add_(gradients, 1.0)  # CUDA waits while it loads a kernel
        torch.cuda._sleep(1 << 31)
        slept = torch.cuda.current_stream().record_event()
        torch._foreach_add_(gradients, 1.0)
        norm = clip_grad_norm_(parameters, 200)
        assert not slept.query()
        assert norm == 800 and (torch.cat(gradients) == 0.5).all()


@pytest.mark.cuda
def test_a_clip_in_a_cuda_graph():
    parameters, graph = with_gradients([torch.ones(16, device="cuda")]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        norm = clip_grad_norm_(parameters, 2)
    for value, clipped in ((1.0, 0.5), (0.25, 0.25)):
        parameters[0].grad.fill_(value)
        graph.replay()
        assert norm == 4 * value and (parameters[0].grad == clipped).all()
