"""Lists of tensors in one call: the C kernels, and the operations that a GPU queues, which run on the CPU too."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradtool import GlobalNorm, TensorGradientClipper, clip_grad_norm_, clip_grad_value_, get_total_norm
from gradtool.engines import _kernels, torch_lists
from gradtool.engines.base import Request
from gradtool.engines.native import NativeEngine
from gradtool.engines.torch_engine import TorchEngine
from gradtool.strategies import Scale
from gradtool.summary import SPAN
from gradtool.training import live, summaries
from gradtool.training.editing import scale_
from gradtool.training.summaries import summarize
from tests.conftest import CUDA, INTERPRETER, NO_TRITON, interpreted_kernels
from tests.support import INF, NAN, close
from tests.training.test_clipping import with_gradients
from tests.training.test_norms import dense

NARROW = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(params=[*_kernels.instruction_sets(), "queued", INTERPRETER, CUDA, NO_TRITON])
def way(request, monkeypatch):
    """The device, with each way that tensors on it can take."""
    if request.param not in _kernels.instruction_sets():
        if request.param != "cuda":
            kernels = interpreted_kernels() if request.param == "triton" else None
            monkeypatch.setattr(live, "triton_kernels", lambda device: kernels)
        monkeypatch.setattr(live, "is_queued", lambda device: True)
        monkeypatch.setattr(torch_lists, "_SCALE_BATCH", 50_000)
        monkeypatch.setattr(torch_lists, "_MAX_COUNT", 70_000)
    else:
        monkeypatch.setattr(live, "native_engine", lambda device: NativeEngine(3, request.param))
    return "cuda" if request.param.startswith("cuda") else "cpu"


def exact_norm(arrays, p):
    magnitudes = np.abs(np.concatenate([array.reshape(-1) for array in arrays])).astype(np.longdouble)
    return float(magnitudes.max(initial=0) if p == INF else (magnitudes**p).sum() ** (1 / np.longdouble(p)))


def codes_of(tensor):
    return tensor.cpu().view({8: torch.int64, 4: torch.int32, 2: torch.int16}[tensor.element_size()])


def every_kind_of_value(dtype):
    """All codes of a 16-bit type. They are in order, so that subnormals and NaNs keep to their own strips."""
    codes = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)
    if dtype.itemsize == 2:
        return codes.view(dtype)
    low_bits = torch.randint(
        1 << 16, codes.shape, generator=torch.Generator().manual_seed(0), dtype=torch.int32
    )
    round_ones = codes.view(torch.bfloat16).float()
    return torch.cat([round_ones, (round_ones.view(torch.int32) | low_bits).view(torch.float32)]).to(dtype)


def toward_zero(values, limit, norm):
    """By numpy's float64, and a search among the two neighbours."""
    exact = np.abs(dense(values)) * limit / norm
    nearest = torch.from_numpy(exact).to(values.dtype)
    below = (codes_of(nearest) - 1).view(values.dtype)
    return torch.where(torch.from_numpy(dense(nearest) > exact), below, nearest).copysign(values)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_scaling_truncates_the_quotient(way, dtype):
    values = every_kind_of_value(dtype)
    values = values[values.isfinite()][3:]
    chosen = [
        (1, 2),
        (1, 49),
        (1, 3),
        (7, 10),
        (1, 1 + 2**-52),
        (1 - 2**-30, 4),
        (1e-35, 1),
        (1e-25, 3),
        (0, 1),
    ]
    for limit, norm in [*chosen, *np.sort(np.random.default_rng(0).random((12, 2))).tolist()]:
        scaled = values.to(way, copy=True)
        scale_([scaled], Scale(limit, norm))
        assert torch.equal(codes_of(scaled), codes_of(toward_zero(values, limit, norm))), (limit, norm)


@pytest.mark.parametrize("dtype", [*NARROW, torch.float64], ids=str)
@pytest.mark.parametrize("bound", [0.0, 3e-7, 0.1, 1e38, INF])
def test_clamping_every_kind_of_value(way, dtype, bound):
    values = every_kind_of_value(dtype)
    (parameter,) = with_gradients([values.to(way, copy=True)])
    clip_grad_value_(parameter, bound)
    inside = bound if dtype == torch.float64 else torch.finfo(dtype).max
    if bound < inside:
        inside = toward_zero(torch.ones(1, dtype=dtype), bound, 1).item()
    np.testing.assert_equal(
        dense(parameter.grad), dense(values).clip(*[-inside, inside] if bound < INF else [-INF, INF])
    )


def mixed(device):
    torch.manual_seed(0)
    sizes = [1, 0, 17, 2 * SPAN + 5, 600, SPAN, 3]
    flat = [torch.randn(size).relu().to(device, NARROW[at % 3]) for at, size in enumerate(sizes)]
    return [*flat, torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)]


@pytest.mark.parametrize("p", [2, 1, INF, 2.5])
def test_norm_and_clip_of_a_mixed_list(way, p):
    before, gradients = mixed("cpu"), [tensor.to(way) for tensor in mixed("cpu")]
    assert close(get_total_norm(gradients, p), exact_norm(map(dense, before), p))
    norm = clip_grad_norm_(with_gradients(gradients), 0.3, p).item()
    assert close(norm, exact_norm(map(dense, before), p))
    for old, new in zip(before, gradients, strict=True):
        assert torch.equal(new.cpu(), toward_zero(old, 0.3, norm))


@pytest.mark.parametrize(("entry", "limit"), [(1.0, 1e9), (1.0, INF), (NAN, 1), (-INF, 1)])
def test_what_is_not_clipped_keeps_every_bit(way, entry, limit):
    gradients = mixed(way)
    gradients[3][9] = entry
    codes_of(gradients[3])[9] += entry != entry  # a payload
    before = [codes_of(tensor).clone() for tensor in gradients]
    clip_grad_norm_(with_gradients(gradients), limit)
    assert all(map(torch.equal, map(codes_of, gradients), before))


def test_summaries_of_a_list_with_a_few_bad_tensors(way):
    tensors = mixed(way)
    tensors[3][[5, SPAN + 1]], tensors[4][7] = NAN, -INF
    for tensor, summary in zip(tensors, summarize(tensors, Request((2.0, 1.0))), strict=True):
        values = dense(tensor)
        counts = values.size, *(mask(values).sum() for mask in (np.isnan, np.isposinf, np.isneginf))
        assert summary[:5] == (*counts, (values == 0).sum())
        for p in (2, 1, INF):
            assert close(summary.finite_norm(p), exact_norm([values[np.isfinite(values)]], p))


def test_the_general_path_of_a_gpu_keeps_each_tensor_with_its_summary(monkeypatch):
    """Tensors that no list takes: the contiguous ones are launched together, and the others one at a time."""
    torch.manual_seed(0)
    complex_values = torch.randn(SPAN + 9, dtype=torch.complex64)
    tensors = [torch.randn(40)[::2], complex_values, torch.randn(9, 9)[:, 1:], torch.eye(5).to_sparse() * NAN]
    tensors += [torch.randn(7, dtype=torch.complex128), torch.arange(7)]
    request = Request((2.0, 3.0), portable=True)
    expected = list(summarize(tensors, request))
    monkeypatch.setattr(summaries, "_on_cpu", summaries._on_gpu)
    monkeypatch.setattr(summaries, "_gpu_engine", lambda _: TorchEngine(1, torch.device("cpu"), 16 << 20))
    assert list(summarize(tensors, request._replace(portable=False))) == expected


def test_the_same_bits_on_any_number_of_threads(monkeypatch):
    tensors, norms = [torch.randn(size) for size in (7 * SPAN + 1, 5, 3 * SPAN)], set()
    for threads in (1, 2, 5):
        monkeypatch.setattr(live, "native_engine", lambda device, threads=threads: NativeEngine(threads))
        norms.add(get_total_norm(tensors).item())
    assert len(norms) == 1


def test_shared_memory_is_scaled_once_and_its_neighbours_not_at_all(way):
    bucket = torch.full((1000,), 2.0, device=way)
    TensorGradientClipper(GlobalNorm(0.5)).clip([bucket[100:612], bucket[100:612].detach()])
    assert bucket.tolist() == [2] * 100 + [1 / 64] * 512 + [2] * 388


def test_overlapping_memory_is_scaled_once():
    bucket = torch.full((3 * SPAN,), 2.0)
    scale_([bucket[5:-1], bucket[1 : 2 * SPAN], bucket[7:9]], Scale(1, 4))
    assert bucket.tolist() == [2] + [0.5] * (3 * SPAN - 2) + [2]


def test_a_norm_at_its_limit_is_not_over_it(way, request):
    for limit in range(2, 4 if request.node.callspec.id == "triton" else 9):
        for first in range(1, limit**2):
            gradients = list(torch.ones(limit**2, dtype=torch.bfloat16, device=way).tensor_split([first]))
            assert clip_grad_norm_(with_gradients(gradients), limit) == limit
            TensorGradientClipper(GlobalNorm(limit)).clip(gradients)
            assert (torch.cat(gradients) == 1).all()
    for value in (1 + torch.rand(20, generator=torch.Generator().manual_seed(0))).tolist():
        gradient = torch.full((16**4,), value, device=way)
        clip_grad_norm_(with_gradients([gradient]), 16 * value, 4)
        assert gradient[0] == value


def test_autograd_sees_a_clip_that_failed_halfway():
    parameters = with_gradients([torch.ones(4), torch.ones(1).expand(4)])
    product = (parameters[0] * parameters[0].grad).sum()
    with pytest.raises(RuntimeError, match="single memory location"):
        clip_grad_norm_(parameters, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
def test_autograd_sees_the_change(way, clip):
    (parameter,) = with_gradients([torch.ones(3, device=way)])
    product = (parameter * parameter.grad).sum()
    clip(parameter, 0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_tensors_whose_values_are_not_at_their_address(way):
    negated = torch.tensor(3 + 4j, device=way).conj().imag
    assert negated.is_neg()
    clip_grad_value_(with_gradients([negated]), 1)
    assert negated == -1


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        self.count += isinstance(result, int | float) or "nonzero" in str(function)
        return result


def test_a_queued_clip_reads_nothing_back(monkeypatch):
    monkeypatch.setattr(live, "is_queued", lambda device: True)
    monkeypatch.setattr(torch.Tensor, "numpy", None, raising=False)
    parameters = with_gradients(mixed("cpu"))
    with HostReads() as reads:
        norm = clip_grad_norm_(parameters, 1)
        after = get_total_norm(parameter.grad for parameter in parameters)
        assert reads.count == 0
        assert 0.99 < after.item() <= 1 < norm.item()
        assert reads.count == 2


def test_without_triton_a_clip_of_a_large_model_writes_only_if_it_must(monkeypatch):
    monkeypatch.setattr(live, "is_queued", lambda device: True)
    monkeypatch.setattr(torch_lists, "_SYNC_ABOVE", 10)
    (parameter,) = with_gradients([torch.ones(16)])
    with monkeypatch.context() as patch:
        patch.setattr(torch_lists, "truncated", None)
        clip_grad_norm_(parameter, 4)
    clip_grad_norm_(parameter, 2)
    assert parameter.grad.tolist() == [0.5] * 16
