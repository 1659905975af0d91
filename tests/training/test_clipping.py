import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gradtool import (
    AGC,
    Adaptive,
    AutoClip,
    ClipperStats,
    GlobalNorm,
    GradientClipping,
    PerTensorNorm,
    TensorGradientClipper,
    ValueClip,
    ZClip,
    clip_grad_norm_,
    clip_grad_value_,
)
from tests.support import INF, NAN, close, l2
from tests.training.test_norms import assorted, dense

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def with_gradients(gradients):
    parameters = [
        torch.nn.Parameter(torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device))
        for tensor in gradients
    ]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return parameters


@pytest.mark.parametrize("p", [2, 1, INF])
def test_a_drop_in_for_torch(device, p):
    gradients = [torch.randn(300, 1000, device=device), torch.randn(7, device=device)]
    ours, theirs = (
        with_gradients([tensor.to(dtype, copy=True) for tensor in gradients])
        for dtype in (torch.float32, torch.float64)
    )
    unused = torch.nn.Parameter(torch.ones(1))
    assert close(
        clip_grad_norm_(iter([*ours, unused]), 0.5, p, foreach=False),
        torch.nn.utils.clip_grad_norm_(theirs, 0.5, p).item(),
    )
    clip_grad_value_(ours, 1e-3)
    torch.nn.utils.clip_grad_value_(theirs, 1e-3)
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine.grad.double(), other.grad, rtol=1e-6, atol=0)


def test_where_torch_goes_wrong(device):
    huge, ones, fine = (
        torch.full((100,), 1e20),
        torch.ones(100, dtype=torch.bfloat16),
        torch.tensor([3.0, 4.0]),
    )
    for gradient, limit, right in ((huge, 1, 0.1), (ones, 1, 0.099609375), (fine, 5, fine.clone())):
        (parameter,) = with_gradients([gradient.to(device)])
        clip_grad_norm_(parameter, limit)
        assert l2(dense(parameter.grad)) <= limit
        np.testing.assert_allclose(dense(parameter.grad), right, rtol=1e-7)


@pytest.mark.parametrize("bad", [INF, NAN])
def test_the_evidence_survives(device, bad):
    parameters = with_gradients([torch.tensor([bad, 1], device=device), torch.tensor([2.0], device=device)])
    assert not clip_grad_norm_(parameters, 1).isfinite()
    with pytest.raises(RuntimeError):
        clip_grad_norm_(parameters, 1, error_if_nonfinite=True)
    gradients = [parameter.grad for parameter in parameters]
    clipper = TensorGradientClipper(Adaptive())
    assert not any(result.was_clipped for result in clipper.clip(gradients))
    assert clipper.ema_norm == 0
    np.testing.assert_equal([tensor.tolist() for tensor in gradients], [[bad, 1], [2]])
    assert [result.was_clipped for result in TensorGradientClipper(PerTensorNorm(1)).clip(gradients)] == [
        False,
        True,
    ]


@pytest.mark.parametrize("strategy", [GlobalNorm(0.25), PerTensorNorm(0.5), AGC(0.1)], ids=repr)
def test_any_layout_is_clipped_in_place(device, strategy):
    for at in (0, 1, 2, 3, 5, 7, 8, 9, 10, 11, 12):
        tensor = assorted(device)[at]
        before, strides = dense(tensor).copy(), tensor.stride() if tensor.layout == torch.strided else None
        (result,) = TensorGradientClipper(strategy).clip(
            [tensor], weights=[torch.ones(tensor.shape, device=device)]
        )
        units = (
            before.reshape(len(before), -1)
            if isinstance(strategy, AGC) and before.ndim > 1 and before.size
            else before.reshape(1, -1)
        )
        limit = 0.1 * math.sqrt(units.shape[1]) if isinstance(strategy, AGC) else strategy.max_norm
        right = [unit * limit / max(l2(unit), limit) for unit in units]
        np.testing.assert_allclose(
            dense(tensor).reshape(units.shape), right, rtol=1e-2 if tensor.element_size() == 2 else 1e-6
        )
        assert (result.was_clipped, result.original_norm) == (before.size > 0, pytest.approx(l2(before)))
        assert close(result.clipped_norm, l2(dense(tensor)))
        assert strides is None or tensor.stride() == strides


def test_the_same_bytes_as_the_command_line(cli, device, tmp_path):
    tensors = {"a": torch.randn(400, 1000), "b": torch.randn(999).bfloat16()}
    save_file(tensors, tmp_path / "in")
    cli.dump("clip", tmp_path / "in", "--max-value", 1.7, "-o", tmp_path / "out")
    cli.dump("clip", tmp_path / "out", "--agc", 0.3, "--weights", tmp_path / "in", "--in-place")
    live = {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}
    assert [result.tensor_id for result in TensorGradientClipper(ValueClip(-1.7, 1.7)).clip(live)] == [
        "a",
        "b",
    ]
    TensorGradientClipper(AGC(0.3)).clip(live, weights=tensors)
    torch.testing.assert_close(live, load_file(tmp_path / "out"), rtol=0, atol=0, check_device=False)


def test_results_and_stats(device):
    clipper = TensorGradientClipper(PerTensorNorm(1))
    assert clipper.stats == ClipperStats(0, 0, 0, 1.0)
    twice = torch.tensor([4.0], device=device)
    results = clipper.clip([torch.tensor([0.5], device=device), None, torch.tensor([2.0], device=device)])
    assert [
        (result.tensor_id, result.original_norm, result.clipped_norm, result.was_clipped)
        for result in results
    ] == [
        (0, 0.5, 0.5, False),
        (2, 2, 1, True),
    ]
    clipper.clip([twice, twice])
    assert twice.item() == 1
    assert clipper.stats == ClipperStats(2, 4, 3, (0.5 + 0.25 + 0.25) / 3)


def test_values(device):
    tensors = [
        torch.tensor(values, device=device)
        for values in ([-3.0, 0.5, INF, NAN], [1.5, NAN], [-1.0000001, 0.0])
    ]
    results = TensorGradientClipper(ValueClip(-1, 2)).clip(tensors)
    assert [result.was_clipped for result in results] == [True, False, True]
    np.testing.assert_equal(tensors[0].tolist(), [-1, 0.5, 2, NAN])
    (sparse,) = with_gradients([torch.sparse_coo_tensor([[0, 0]], [0.75, 0.75], (2,), device=device)])
    clip_grad_value_(sparse, 1)
    assert sparse.grad.to_dense().tolist() == [1, 0]


def limits_of(clipper, norms):
    return [clipper.clip(torch.tensor([norm], dtype=torch.float64))[0].clipped_norm for norm in norms]


NORMS = np.exp(np.random.default_rng(0).normal(size=80) * 0.6).tolist()


def test_adaptive():
    clipper = TensorGradientClipper(Adaptive(momentum=0.75))
    assert limits_of(clipper, [2, 10]) == pytest.approx([2, 6])
    assert clipper.ema_norm == 4
    clipper.reset_stats()
    assert (clipper.ema_norm, clipper.stats) == (0, ClipperStats())
    assert limits_of(clipper, [10]) == [10]
    assert limits_of(TensorGradientClipper(Adaptive(target_norm=1)), [2]) == pytest.approx([1])


def test_autoclip_against_numpy():
    right = [min(norm, np.percentile(NORMS[: at + 1], 30)) for at, norm in enumerate(NORMS)]
    assert limits_of(TensorGradientClipper(AutoClip(30)), NORMS) == pytest.approx(right)


def test_zclip_against_its_definition():
    mean, variance, right = np.mean(NORMS[:25]), np.var(NORMS[:25]), NORMS[:25]
    for norm in NORMS[25:]:
        z = (norm - mean) / (variance**0.5 + 1e-6)
        right.append(mean + 2.5**2 * variance**0.5 / z if z > 2.5 else norm)
        mean = 0.97 * mean + 0.03 * right[-1]
        variance = 0.97 * variance + 0.03 * (right[-1] - mean) ** 2
    assert right != NORMS
    assert limits_of(TensorGradientClipper(ZClip(max_norm=None)), NORMS) == pytest.approx(right)
    assert limits_of(TensorGradientClipper(ZClip()), NORMS) == pytest.approx(np.minimum(right, 1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Adaptive(momentum=np.float32(0.5)),
        AutoClip,
        lambda: ZClip(max_norm=None),
        lambda: GlobalNorm(1),
    ],
)
@pytest.mark.parametrize("stop", [10, 40])
def test_a_resumed_run_goes_on_alike(make, stop):
    first, resumed = TensorGradientClipper(make()), TensorGradientClipper(make())
    limits_of(first, NORMS[:stop])
    state = first.state_dict()
    right = limits_of(first, NORMS[stop:])
    resumed.load_state_dict(json.loads(json.dumps(state)))
    assert (limits_of(resumed, NORMS[stop:]), resumed.stats) == (right, first.stats)
    with pytest.raises(ValueError, match="saved with the strategy"):
        TensorGradientClipper(AGC()).load_state_dict(state)


def test_one_tensor_into_a_new_one(device):
    tensor = torch.tensor([6.0, -8.0], device=device)
    assert GradientClipping.Value(7).clip_gradient(tensor).tolist() == [6, -7]
    assert GradientClipping.Norm(5).clip_gradient(tensor).tolist() == [3, -4]
    assert GradientClipping.Norm(50).clip_gradient(tensor).data_ptr() != tensor.data_ptr()
    assert tensor.tolist() == [6, -8]


@pytest.mark.parametrize(
    "make",
    [
        lambda: GlobalNorm(-1),
        lambda: GlobalNorm(NAN),
        lambda: GlobalNorm(1, 0),
        lambda: ValueClip(1, -1),
        lambda: GradientClipping.Value(-1),
        lambda: AutoClip(101),
        lambda: AGC(0),
    ],
)
def test_meaningless_limits_raise(make):
    with pytest.raises(ValueError, match=r"must be|above 0|empty"):
        make()
