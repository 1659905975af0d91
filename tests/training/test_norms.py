import doctest
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradtool
from gradtool import get_total_norm
from gradtool.summary import SPAN
from gradtool.training import clipping, groups, norms
from tests.support import INF, NAN, close, exact_norm, l2

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def dense(tensor):
    plain = tensor.detach().cpu().to_dense().resolve_conj()
    return (plain if plain.is_complex() else plain.double()).numpy()


def assorted(device):
    torch.manual_seed(0)
    base = torch.randn(2, 3, 4, 5, device=device)
    return [
        base,
        base.to(memory_format=torch.channels_last).half(),
        base[:, 1, ::2].bfloat16(),
        base[:, :, 1, 2],
        base[0, 0, 0, :1].expand(7),
        base.double()[0, 0].t(),
        base.to(torch.float8_e4m3fn),
        torch.randn(3, dtype=torch.complex64, device=device).conj(),
        torch.randn(3, dtype=torch.complex128, device=device),
        torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (4,), device=device),
        base[0, 0].relu().to_sparse_csr(),
        torch.tensor(2.0, device=device, requires_grad=True),
        torch.zeros(0, 3, device=device),
        torch.tensor([3, -4]),
    ]


@pytest.mark.parametrize("p", [2, 1, 0, 0.5, 2.5, -1, INF, -INF])
def test_any_tensors(device, p):
    tensors = assorted(device)
    for group in [*([tensor] for tensor in tensors), tensors]:
        assert close(get_total_norm(group, p), exact_norm(map(dense, group), p))


def test_long_and_strided_tensors(device):
    base = torch.randn(9, SPAN + 3, device=device)
    tensors = [base, base[:, ::2], base[:2].t(), base[:1, 1:], base.bfloat16()]
    assert close(get_total_norm(tensors), l2(*map(dense, tensors)))
    base[4, 6] = INF
    assert get_total_norm(tensors) == INF
    assert close(get_total_norm(tensors[2:], 1), sum(abs(dense(tensor)).sum() for tensor in tensors[2:]))


def test_the_interface(device):
    parameter = torch.nn.Parameter(torch.tensor([3.0, 4.0], device=device))
    parameter.grad = torch.ones_like(parameter)
    norm = get_total_norm(parameter, foreach=True)
    assert (norm.item(), norm.dtype, norm.shape, norm.device.type) == (5, torch.float64, (), device)
    assert get_total_norm((tensor for tensor in [None, parameter]), "inf") == 4
    assert get_total_norm([]) == 0
    bad = torch.tensor([NAN], device=device)
    assert get_total_norm(bad).isnan()
    with pytest.raises(RuntimeError, match="non-finite"):
        get_total_norm(bad, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="NaN"):
        get_total_norm(parameter, NAN)


class Transfers(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        from_gpu = any(isinstance(argument, torch.Tensor) and argument.is_cuda for argument in arguments)
        self.count += from_gpu and (
            result.is_cpu if isinstance(result, torch.Tensor) else isinstance(result, int | float)
        )
        return result


@pytest.mark.cuda
def test_at_most_one_transfer_for_each_dtype():
    model = torch.nn.ParameterList(
        torch.empty(size, device="cuda", dtype=dtype)
        for size in range(1, 40)
        for dtype in (torch.float32, torch.bfloat16)
    )
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    calls = [
        (0, lambda: get_total_norm(parameter.grad for parameter in model)),
        (
            0 if find_spec("triton") else 1,
            lambda: get_total_norm((parameter.grad for parameter in model), 2.5),
        ),
        (0, lambda: gradtool.clip_grad_norm_(model, 1)),
        (0, lambda: gradtool.clip_grad_value_(model, 1)),
        (2, lambda: gradtool.param_is_finite(parameter.grad for parameter in model)),
    ]
    for right, call in calls:
        call()  # the first use checks the kernels
        with Transfers() as transfers:
            call()
        assert transfers.count == right


def test_importing_is_lazy_and_every_export_exists():
    script = "import sys, gradtool; gradtool.AGC; assert 'torch' not in sys.modules; from gradtool import *"
    subprocess.run([sys.executable, "-c", script], check=True)
    with pytest.raises(AttributeError):
        _ = gradtool.nothing


@pytest.mark.parametrize("module", [clipping, groups, norms])
def test_docstring_examples(module):
    failed, tried = doctest.testmod(module)
    assert (failed, tried > 0) == (0, True)
