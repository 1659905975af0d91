"""The API inside `torch.compile` gives what it gives outside, and meta tensors fare as in torch."""

import inspect
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradtool as gt
from tests.support import INF, ROOT

STRATEGIES = {
    "AGC": (0.01,),
    "Adaptive": (),
    "AutoClip": (),
    "GlobalNorm": (0.1,),
    "PerTensorNorm": (0.1,),
    "ValueClip": (-0.1, 0.1),
    "ZClip": (),
}


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


def on_groups(model, recorder, folder):
    a, b = grads(model), list(model.parameters())
    penalty = gt.param_norm(b, INF) + gt.param_norm(b) + gt.param_dot(b, b)
    penalty.backward()
    return [
        penalty,
        gt.param_add(a, b),
        gt.param_diff(a, b),
        gt.param_mult(a, b),
        gt.param_neg(a),
        gt.param_scalar_prod(2.0, a),
        gt.param_scaled_add(a, b, penalty),
        gt.param_zero_like(a),
        gt.param_copy(a),
        gt.param_transpose(a),
        gt.param_is_finite(a),
        gt.param_sizes(a),
        gt.param_numel(a),
        gt.param_reshape_like(gt.param_flatten(a), b),
    ]


def on_norms(model, recorder, folder):
    return [
        gt.get_total_norm(parameter.grad for parameter in model.parameters()),
        gt.clip_grad_norm_(model.parameters(), 0.5) * 2,
        gt.clip_grad_value_(model.parameters(), 0.1),
        gt.GradientClipping.Norm(0.01).clip_gradient(model.weight.grad),
        gt.GradientClipping.Value(0.01).clip_gradient(model.weight.grad),
    ]


def on_clippers(model, recorder, folder):
    found = []
    for name, arguments in STRATEGIES.items():
        clipper = gt.TensorGradientClipper(getattr(gt, name)(*arguments))
        results = clipper.clip(grads(model), weights=model.parameters())
        clipper.load_state_dict(clipper.state_dict())
        found.append([clipper.ema_norm, clipper.stats.total_clipped, results[0].clipped_norm])
        clipper.reset_stats()
    return found


def on_files(model, recorder, folder):
    gt.save_grads(model, f"{folder}/g.safetensors", step=1)
    recorder.record(0, model.weight.sum())
    norms = gt.load_run(f"{folder}/run").tensors()["norm"]
    verdicts = gt.diagnose(f"{folder}/run").conclusive, gt.compare(f"{folder}/run", f"{folder}/run").headline
    return [gt.load_grads(f"{folder}/g.safetensors"), norms, verdicts[0], "agree" in verdicts[1]]


USES = (on_groups, on_norms, on_clippers, on_files)


def trained(use, folder, wrap=lambda step: step):
    torch.manual_seed(0)
    model = nn.Linear(4, 3)

    def step(inputs):
        model(inputs).tanh().sum().backward()
        return use(model, recorder, folder)

    step = wrap(step)
    with gt.Recorder(model, f"{folder}/run", every=1, per_rank=True) as recorder:
        return [step(torch.randn(5, 4)) for _ in range(2)], grads(model)


@pytest.mark.parametrize("use", USES)
@pytest.mark.filterwarnings("error:Dynamo does not know", "ignore:a step is recorded twice")
def test_a_compiled_step_gives_the_same(use, tmp_path):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    compiled = trained(use, str(tmp_path / "a"), lambda step: torch.compile(step, backend=backend))
    assert_close(compiled, trained(use, str(tmp_path / "b")))
    assert backend.frame_count


def test_no_function_is_left_untried():
    tried = "".join(map(inspect.getsource, USES)) + "".join(f"gt.{name}" for name in STRATEGIES)
    untried = {name for name in gt.__all__ if f"gt.{name}" not in tried and name[0].islower()}
    assert untried <= {"explain"}  # it runs a step of its own


FIRST_USE = """
import torch, gradtool
model = torch.nn.Linear(2, 1)

@torch.compile(backend="aot_eager")
def step():
    for _ in range(1):  # a graph break in a loop, so that the name is looked up as it runs
        model(torch.ones(2)).backward()
        return gradtool.clip_grad_norm_(model.parameters(), 1.0)

print(step().item() ** 2, gradtool.get_total_norm([model.weight.grad, model.bias.grad]).item())
"""


def test_a_name_is_first_imported_inside_the_compiled_step():
    command = [sys.executable, "-W", "error::UserWarning", "-c", FIRST_USE]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert list(map(float, done.stdout.split())) == pytest.approx([3, 1]), done.stderr


def test_a_warning_points_at_the_caller():
    with pytest.warns(UserWarning, match="used-up") as caught:
        gt.clip_grad_norm_((tensor for tensor in ()), 1.0)
    assert caught[0].filename == __file__


def test_meta_tensors_fare_as_in_torch():
    model = nn.Linear(4, 3, device="meta")
    model(torch.empty(5, 4, device="meta")).sum().backward()
    weights = list(model.parameters())
    right = nn.utils.clip_grad_norm_(weights, 1.0)
    for norm in (
        gt.clip_grad_norm_(weights, 1.0),
        gt.get_total_norm(grads(model)),
        gt.param_norm(weights),
        gt.param_dot(weights, weights),
    ):
        assert (norm.device, norm.shape) == (right.device, right.shape)
    gt.clip_grad_value_(weights, 1.0)
    clipped = [
        rule(1).clip_gradient(weights[0]) for rule in (gt.GradientClipping.Norm, gt.GradientClipping.Value)
    ]
    derivatives = [torch.autograd.grad(gt.param_norm(weights, p), weights)[0] for p in (2, INF)]
    assert {(tensor.device.type, tensor.shape) for tensor in (*clipped, *derivatives)} == {("meta", (3, 4))}
    for clip in (nn.utils.clip_grad_norm_, gt.clip_grad_norm_):
        with pytest.raises(RuntimeError, match="meta tensor"):
            clip(weights, 1.0, error_if_nonfinite=True)
    with pytest.raises(RuntimeError, match="meta tensor"):
        gt.param_is_finite(weights)
