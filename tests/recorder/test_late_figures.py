"""On a GPU a plain step waits for nothing, and its recording is that of a step that waits."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import gradtool
from gradtool.recorder import late_figures
from gradtool.recorder.audits import auditor
from gradtool.training import live
from tests.conftest import CUDA, INTERPRETER, interpreted_kernels
from tests.recorder.loops import Net, assert_born, batch, lines_in, log_of_zero, recording, root_of_zero

AUDITED, ODD_STEP, STEPS = 4, 8, 12


@pytest.fixture(params=[INTERPRETER, CUDA])
def device(request, monkeypatch):
    monkeypatch.setattr(auditor, "_FIRST_WINDOW", AUDITED)
    monkeypatch.setattr(auditor, "_LATER_WINDOW", 0)
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setattr(live, "is_queued", lambda device: True)
    monkeypatch.setattr(live, "triton_kernels", lambda device: interpreted_kernels())
    return "cpu"


@pytest.fixture
def late_steps(monkeypatch):
    """Fills with an entry for each measurement that is read late."""
    launch, launched = late_figures.LateReader.launch, []

    def noted(*args):
        read = launch(*args)
        launched.extend([read] * bool(read))
        return read

    monkeypatch.setattr(late_figures.LateReader, "launch", noted)
    return launched


def huge(hidden, is_bad):
    return hidden * (1 - 1000 * is_bad)


def train(folder, device, middle, steps=STEPS, odd_loop=None, around=lambda step, work: work(), **options):
    model = Net(middle).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    batches = [[one.to(device) for one in batch(step, ODD_STEP)] for step in range(steps)]

    def work(x, is_bad, labels):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x, is_bad), labels)
        if odd_loop == "asserts":
            assert loss.isfinite()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=odd_loop == "raises")
        optimizer.step()

    with recording(folder, optimizer, **options):
        for step, tensors in enumerate(batches):
            optimizer.param_groups[0]["lr"] = (
                math.nan if odd_loop == "rate" and step >= ODD_STEP else 0.01 + step / 1000
            )
            around(step, lambda tensors=tensors: work(*tensors))


def both_ways(tmp_path, monkeypatch, *args, **options):
    """The folders of a run that reads late, and of one that waits."""
    for way in ("late", "waiting"):
        try:
            train(tmp_path / way, *args, **options)
        except (AssertionError, RuntimeError):
            assert options["odd_loop"] in ("asserts", "raises")
        monkeypatch.setattr(late_figures, "MOST_BYTES", 0)
    return tmp_path / "late", tmp_path / "waiting"


def steps_in(folder):
    return [{key: value for key, value in line.items() if key != "time"} for line in lines_in(folder, "norm")]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("middle", "steps"),
    [(lambda hidden, _: hidden, STEPS), (huge, STEPS), (root_of_zero, STEPS), (log_of_zero, ODD_STEP + 1)],
)
def test_the_journal_and_the_dumps_are_the_same(tmp_path, monkeypatch, device, late_steps, middle, steps):
    late, waiting = both_ways(tmp_path, monkeypatch, device, middle, steps)
    assert len(late_steps) > ODD_STEP - AUDITED
    assert steps_in(late) == steps_in(waiting)
    assert files_in(late) == files_in(waiting)
    assert (f"step_{ODD_STEP}.safetensors" in files_in(late)) == (middle.__name__ != "<lambda>")
    for path in late.glob("step_*"):
        assert_close(
            gradtool.load_grads(path),
            gradtool.load_grads(waiting / path.name),
            rtol=0,
            atol=0,
            equal_nan=True,
        )


@pytest.mark.parametrize(
    ("middle", "phase", "steps", "odd_loop"),
    [
        (root_of_zero, "backward", ODD_STEP + 1, None),
        (root_of_zero, "backward", STEPS, "asserts"),
        (root_of_zero, "backward", STEPS, "raises"),
        (log_of_zero, "forward", STEPS, None),
    ],
)
def test_a_nan_is_traced_with_the_weights_of_its_step(
    tmp_path, monkeypatch, device, late_steps, middle, phase, steps, odd_loop
):
    late, waiting = both_ways(tmp_path, monkeypatch, device, middle, steps, odd_loop=odd_loop)
    verdict = gradtool.diagnose(late).verdict
    assert late_steps and verdict.step == ODD_STEP
    assert_born(verdict.origin, phase)
    assert verdict.origin == gradtool.diagnose(waiting).verdict.origin
    assert len(lines_in(late, "incident")) == 1


@pytest.mark.parametrize("steps", [ODD_STEP + 1, STEPS])
def test_an_update_that_spoils_the_weights_is_to_blame(tmp_path, device, late_steps, steps):
    train(tmp_path, device, lambda hidden, _: hidden, steps, "rate")
    verdict = gradtool.diagnose(tmp_path).verdict
    assert late_steps and (verdict.kind, verdict.step, verdict.origin.cause) == (
        "nan_update",
        ODD_STEP,
        "rate",
    )
    assert len(lines_in(tmp_path, "incident")) == 1


@pytest.mark.parametrize("options", [{"on_nonfinite": "skip"}, {"on_nonfinite": "stop"}, {"every": 1}])
def test_a_step_waits_if_its_figures_are_needed_before_the_update(tmp_path, device, late_steps, options):
    train(tmp_path, device, lambda hidden, _: hidden, **options)
    assert (len(lines_in(tmp_path, "norm")), late_steps) == (STEPS, [])


def test_a_step_reads_nothing_that_it_has_queued(tmp_path, monkeypatch, device):
    host_copy, now, ages = live.host_copy, [0], []

    def dated(tensor):
        read, queued = host_copy(tensor), now[0]
        return lambda: (ages.append((now[0], now[0] - queued)), read())[1]

    def around(step, work):
        now[0] = step
        work()

    monkeypatch.setattr(live, "host_copy", dated)
    train(tmp_path, device, lambda hidden, _: hidden, around=around)
    assert {step for step, age in ages if age == 0 and step < STEPS - 1} == set(range(AUDITED))


@pytest.mark.cuda
def test_the_host_runs_ahead_of_the_gpu(tmp_path, monkeypatch):
    def around(step, work):
        torch.cuda.synchronize()
        torch.cuda._sleep(1 << 29)
        slept = torch.cuda.current_stream().record_event()
        work()
        has_waited.append(slept.query())

    has_waited = []
    monkeypatch.setattr(auditor, "_FIRST_WINDOW", AUDITED)
    monkeypatch.setattr(auditor, "_LATER_WINDOW", 0)
    train(tmp_path, "cuda", lambda hidden, _: hidden, around=around)
    assert has_waited[:AUDITED] == [True] * AUDITED
    assert not any(has_waited[AUDITED + 2 :])  # the first late ones build kernels and pin memory


def test_a_step_waits_if_no_memory_can_be_pinned(tmp_path, monkeypatch, device, late_steps):
    def empty(*sizes, pin_memory=None, **options):
        if pin_memory is not None and options["dtype"] == torch.uint8:
            raise RuntimeError("CUDA error: out of memory")
        return plain(*sizes, **options)

    plain = torch.empty
    monkeypatch.setattr(torch, "empty", empty)
    train(tmp_path, device, root_of_zero)
    assert_born(gradtool.diagnose(tmp_path).verdict.origin, "backward")
    assert (len(lines_in(tmp_path, "norm")), late_steps) == (STEPS, [])


def test_a_wrapper_of_a_tensor_is_not_copied_by_its_address(device):
    inner = torch.ones(4, device=device)
    assert late_figures.LateReader().launch({"weight": inner}, [inner], [], 0.0)().weights
    assert (
        late_figures.LateReader().launch({"weight": inner}, [TwoTensor(inner, inner.clone())], [], 0.0)
        is None
    )


def test_a_replay_has_the_teacher_from_before_it_took_the_nan(tmp_path, device, late_steps):
    model, teacher = Net(root_of_zero).to(device), Net().to(device).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with recording(tmp_path, optimizer):
        for step in range(STEPS):
            x, is_bad, _ = (one.to(device) for one in batch(step, ODD_STEP))
            (model(x, is_bad) - teacher(x, is_bad)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            for average, weight in zip(teacher.parameters(), model.parameters(), strict=True):
                average.data.lerp_(weight.data, 0.1)
    assert late_steps
    assert_born(gradtool.diagnose(tmp_path).verdict.origin, "backward")
