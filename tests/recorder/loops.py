"""Small trainings with a fault at one step. The line to blame ends in `# born`."""

import json
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

import gradtool
from gradtool.recorder import exit_replays
from gradtool.recorder.automatic import AutomaticRecorder
from gradtool.recorder.settings import Settings
from tests.recorder.devices import DEVICE

BAD_STEP, STEPS = 3, 6


class Net(nn.Module):
    """`middle(hidden, is_bad)` is where a test puts its fault; `is_bad` has a flag for each sample."""

    def __init__(self, middle=lambda hidden, is_bad: hidden):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.25))
        self.middle, self.last = Middle(middle), nn.Linear(8, 3)

    def forward(self, x, is_bad):
        return self.last(self.middle(self.first(x), is_bad))


class Middle(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, hidden, is_bad):
        return self.function(hidden, is_bad[:, None])


def root_of_zero(hidden, is_bad):
    distance = (hidden.square() + 1) * ~is_bad
    return distance.sqrt()  # born


def log_of_zero(hidden, is_bad):
    share = hidden.sigmoid() * ~is_bad
    return share.log()  # born


def batch(step, bad_step=BAD_STEP):
    """Sample 2 of one step is flagged."""
    on_host = {"generator": torch.Generator().manual_seed(step), "device": "cpu"}
    is_bad = (torch.arange(5) == 2) & (step == bad_step)
    return torch.randn(5, 4, **on_host).to(DEVICE), is_bad, torch.randint(3, (5,), **on_host).to(DEVICE)


def plain_loss(model, step):
    x, is_bad, labels = batch(step)
    return nn.functional.cross_entropy(model(x, is_bad), labels)


def train(model, optimizer, loss_of=plain_loss, record=lambda step, loss: None, steps=STEPS):
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model, step)
        loss.backward()
        record(step, loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=0.01, **options)


@contextmanager
def recording(folder, *optimizers, **options):
    """What `gradtool run` does in a script's process, up to its exit."""
    recorder = AutomaticRecorder(Settings(folder, **options))
    for optimizer in optimizers:
        recorder.note_optimizer(optimizer)
    del optimizers
    error = None
    try:
        yield recorder
    except Exception as raised:
        error = raised
        raise
    finally:
        recorder.close(error)
        exit_replays.run()


def lines_in(folder, key, name="gradtool-journal.jsonl"):
    records = map(json.loads, Path(folder, name).read_text().splitlines())
    return [record for record in records if key in record]


def verdict_of(folder, model, loss_of=plain_loss, **options):
    optimizer = adam(model)
    with recording(folder, optimizer, **options):
        train(model, optimizer, loss_of)
    return gradtool.diagnose(folder).verdict


def assert_born(origin, phase, op=None):
    source = Path(origin.file).read_text().splitlines()[origin.line - 1]
    assert source.endswith("# born") and source.strip() == origin.code, origin
    assert (origin.phase, origin.op if op else None, origin.reproduced) == (phase, op, True), origin


def bits(model, *optimizers):
    """All that a later step could depend on."""
    states = [value for one in optimizers for state in one.state.values() for value in state.values()]
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    tensors = [*model.state_dict().values(), *states, *gradients, torch.get_rng_state()]
    return [tensor.detach().cpu().reshape(-1).view(torch.uint8).tolist() for tensor in tensors]
