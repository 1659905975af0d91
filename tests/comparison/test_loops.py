"""Pairs of less usual loops."""

import pytest
import torch
from torch import nn

import gradtool
from tests.recorder.loops import recording

pytestmark = pytest.mark.usefixtures("nothing_compiled")


def perceptron(width=16):
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 2))


def fit(
    folder,
    build=perceptron,
    loss_of=lambda model, x: model(x).square().mean(),
    steps=range(8),
    size=16,
    load=None,
):
    torch.manual_seed(0)
    model = build()
    model.load_state_dict(load or {}, strict=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recording(folder, optimizer):
        for step in steps:
            loss_of(model, torch.randn(size, 8, generator=torch.Generator().manual_seed(step))).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def compared(folder, first={}, **second):  # noqa: B006
    fit(folder / "a", **first)
    fit(folder / "b", **first | second)
    return gradtool.compare(folder / "a", folder / "b")


def test_a_batch_that_is_cast_to_f16(tmp_path):
    def in_f16(model, x):
        with torch.autocast("cpu", torch.float16):
            return model(x.half()).float().square().mean()

    assert "only by f16 rounding" in compared(tmp_path, loss_of=in_f16).headline


def test_a_loss_with_the_wrong_sign(tmp_path):
    assert compared(tmp_path, loss_of=lambda model, x: -model(x).square().mean()).parting[:2] == (0, "loss")


def test_a_batch_that_was_not_hashed_is_not_said_to_agree(tmp_path):
    comparison = compared(tmp_path, {"size": 5000}, loss_of=lambda model, x: model(x + 1).square().mean())
    assert comparison.headline.endswith("The weights agree.")


def test_a_batch_whose_first_dimension_is_time(tmp_path):
    def loss_in(parts):
        def loss_of(model, x):
            *others, last = x.view(4, 4, 8).chunk(parts, dim=1)
            for part in others:
                model(part).square().mean().backward()
            return model(last).square().mean()

        return loss_of

    parting = compared(tmp_path, {"loss_of": loss_in(1)}, loss_of=loss_in(2)).parting
    assert (parting.what, parting.factor) == ("loss", pytest.approx(2))


def test_another_width(tmp_path):
    assert (
        "0.weight has the shape 16x8 in run a and 32x8 in run b"
        in compared(tmp_path, build=lambda: perceptron(32)).headline
    )


def test_a_rewritten_model_with_a_detach(tmp_path):
    class Rewritten(nn.Module):
        def __init__(self):
            super().__init__()
            body, _, head = perceptron()
            self.head, self.body = head, body

        def forward(self, x):
            return self.head(self.body(x).tanh().detach())

    assert compared(tmp_path, build=Rewritten).parting[:3] == (0, "gradient", "0.bias")


def test_a_partly_loaded_checkpoint_in_a_new_folder(tmp_path):
    state = fit(tmp_path / "start", steps=range(4))
    body = {name: one for name, one in state.items() if name.startswith("0.")}
    assert compared(tmp_path, steps=range(4, 8), load=body).parting[:3] == (4, "weights", "2.weight")


def test_a_resume_from_other_weights_is_placed_by_its_batches(tmp_path):
    averaged = {name: 0.9 * weight for name, weight in fit(tmp_path / "start", steps=range(4)).items()}
    comparison = compared(tmp_path, steps=range(4, 8), load=averaged)
    assert comparison.parting[:2] == (4, "weights") and "b was resumed" in comparison.parting.message


def test_a_resume_is_placed_in_its_own_epoch(tmp_path):
    rounded = {
        name: weight.bfloat16() for name, weight in fit(tmp_path / "start", steps=[0, 1, 2, 3] * 2).items()
    }
    comparison = compared(tmp_path, {"steps": [0, 1, 2, 3] * 4}, steps=range(4), load=rounded)
    assert comparison.parting[:2] == (8, "weights")


@pytest.mark.parametrize(("activation", "is_found"), [(nn.GELU, True), (nn.ReLU, False)])
def test_a_small_error_of_a_gradient_passes_for_rounding_only_with_a_relu(tmp_path, activation, is_found):
    def build():
        return nn.Sequential(nn.Linear(8, 16), activation(), nn.LayerNorm(16), nn.Linear(16, 2))

    def with_an_error(model, x):
        hidden = model[0](x) * (1 + 1e-6)  # as if it were rounded otherwise
        hidden.register_hook(lambda gradient: 1.005 * gradient)
        return model[3](model[2](model[1](hidden))).square().mean()

    parting = compared(tmp_path, {"build": build, "steps": range(1)}, loss_of=with_an_error).parting
    assert (parting and parting[:3]) == ((0, "gradient", "0.bias") if is_found else None)


def test_a_step_that_a_scaler_skips(tmp_path):
    for name, scale in (("a", 1.0), ("b", 2.0**30)):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := perceptron()).parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", scale)
        with recording(tmp_path / name, optimizer):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(16, 8)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
    parting = gradtool.compare(tmp_path / "a", tmp_path / "b").parting
    assert "b has a loss scaler, which skips" in parting.message and "init_scale" in parting.advice


def test_other_draws_under_another_torch_are_said_to_be_usual(tmp_path):
    compared(tmp_path, steps=range(100, 108))
    journal = tmp_path / "b" / "gradtool-journal.jsonl"
    journal.write_text(journal.read_text().replace(torch.__version__, "1.0"))
    parting = gradtool.compare(tmp_path / "a", tmp_path / "b").parting
    assert parting.what == "batch" and "1.0 in run b. Two versions can draw" in parting.message


def test_accelerate_s_clip_is_a_difference_of_the_update(tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    for name, limit in (("a", 1000.0), ("b", 0.01)):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := perceptron()).parameters(), 0.1)
        with recording(tmp_path / name, optimizer):
            for _ in range(4):
                model(torch.randn(16, 8)).square().mean().backward()
                accelerator.clip_grad_norm_(model.parameters(), limit)
                optimizer.step()
                optimizer.zero_grad()
    parting = gradtool.compare(tmp_path / "a", tmp_path / "b").parting
    assert parting[:2] == (0, "update") and "clip is 1000.0 in run a and 0.01 in run b" in parting.message


def test_a_recorder_that_is_called_at_some_steps(tmp_path):
    fit(tmp_path / "a")
    torch.manual_seed(0)
    model = perceptron()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradtool.Recorder(model, tmp_path / "b") as recorder:
        for step in range(8):
            (
                loss := model(torch.randn(16, 8, generator=torch.Generator().manual_seed(step)))
                .square()
                .mean()
            ).backward()
            if step % 3 == 0:
                recorder.record(step, loss)
            optimizer.step()
            optimizer.zero_grad()
    assert gradtool.compare(tmp_path / "a", tmp_path / "b").parting is None


def test_a_gan_whose_discriminator_has_another_rate(tmp_path):
    for name, rate in (("a", 0.01), ("b", 0.02)):
        torch.manual_seed(0)
        models = nn.ModuleDict({"generator": nn.Linear(8, 8), "discriminator": perceptron()})
        generator, discriminator = models.values()
        first, second = (
            torch.optim.Adam(generator.parameters(), 0.01),
            torch.optim.Adam(discriminator.parameters(), rate),
        )
        with recording(tmp_path / name, first, second):
            for _ in range(4):
                fake = generator(torch.randn(16, 8))
                second.zero_grad()
                (
                    discriminator(fake.detach()).mean() - discriminator(torch.randn(16, 8) + 1).mean()
                ).exp().backward()
                second.step()
                first.zero_grad()
                discriminator(fake).square().mean().backward()
                first.step()
    parting = gradtool.compare(tmp_path / "a", tmp_path / "b").parting
    assert (parting.step, parting.what, parting.factor) == (0, "update", pytest.approx(2, rel=0.01))


def test_a_small_change_shows_in_bf16_once_the_runs_have_been_equal(tmp_path):
    def loss_with(change):
        changes = iter([0] * 10 + [change] * 2)

        def loss_of(model, x):
            with torch.autocast("cpu", torch.bfloat16):
                return (model(x).float() - next(changes)).square().mean()

        return loss_of

    parting = compared(
        tmp_path, {"loss_of": loss_with(0), "steps": range(12)}, loss_of=loss_with(0.002)
    ).parting
    assert parting[:2] == (10, "loss")


def test_an_input_that_leaves_the_loss_as_it_is_is_not_blamed(tmp_path):
    def loss_with(scale):
        def loss_of(model, x):
            loss = (model(x) + torch.full((16, 1), scale)).var()
            return scale * loss - (scale - 1) * loss.detach()

        return loss_of

    parting = compared(tmp_path, {"loss_of": loss_with(1.0)}, loss_of=loss_with(2.0)).parting
    assert (parting.what, parting.factor) == ("gradient", pytest.approx(2))
