"""Small trainings for the audits. `python -m tests.recorder.wirings FOLDER NAME...` records each in its own process.

A faulty training takes `bug`, and is correct if that is False. The line that its report must name ends in `# named`.
"""

import contextlib
import copy
import json
import multiprocessing
import os
import sys
import weakref
from pathlib import Path

import torch
import torch._dynamo  # once, before the forks
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from gradtool.recorder.launch import start

FAULTS, SOUND, STEPS = {}, [], 24


def fault(cause, *tensors):
    def register(function):
        FAULTS[function.__name__] = cause, tensors
        return function

    return register


def sound(function):
    SOUND.append(function.__name__)
    return function


class Net(nn.Module):
    def __init__(self, middle=lambda net, x: net.body(x), dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Dropout(dropout))
        self.head, self.middle = nn.Linear(16, 3), middle

    def forward(self, x):
        return self.head(self.middle(self, x))


BODY = "body.0.weight", "body.0.bias", "body.1.weight", "body.1.bias"
HEAD = "head.weight", "head.bias"


def batch(size=32):
    x = torch.randn(size, 8)
    return x, x[:, :3].argmax(1)


def loss_of(model, data=None):
    x, labels = data or batch()
    return F.cross_entropy(model(x), labels)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(model, optimizer=None, steps=STEPS, loss=loss_of):
    optimizer = optimizer or AdamW(model.parameters(), 0.02)
    for _ in range(steps):
        step(optimizer, loss(model))


def pair(**options):
    model = Net(**options)
    return model, AdamW(model.parameters(), 0.02)


def loader(size=256, **options):
    return DataLoader(TensorDataset(*batch(size)), 32, **options)


@fault("no_gradient", *BODY)
def detached(bug):
    def middle(net, x):
        hidden = net.body(x)  # named
        return hidden.detach() if bug else hidden

    train(Net(middle))


@fault("no_gradient", *BODY)
def rounded_without_a_straight_through(bug):
    def middle(net, x):
        hidden = net.body(x)  # named
        return hidden.sign() if bug else hidden + (hidden.sign() - hidden).detach()

    train(Net(middle))


@fault("no_gradient", *BODY)
def detached_and_compiled(bug):
    model = Net(lambda net, x: net.body(x).detach() if bug else net.body(x))
    compiled = torch.compile(model, backend="aot_eager")
    train(model, loss=lambda _: F.cross_entropy(compiled((data := batch())[0]), data[1]))  # named


@fault("no_gradient", *BODY)
def reentrant_checkpoint(bug):
    train(Net(lambda net, x: checkpoint(net.body, x, use_reentrant=bug)))  # named


@fault("no_gradient", *BODY, *HEAD)
def loss_made_anew(bug):
    model, optimizer = pair()
    for _ in range(STEPS):
        loss = loss_of(model)
        optimizer.zero_grad()
        (torch.tensor(loss.item(), requires_grad=True) if bug else loss).backward()  # named
        optimizer.step()


@fault("no_optimizer", *HEAD)
def head_replaced(bug):
    model = Net()
    optimizer = AdamW(model.parameters(), 0.02)  # named
    model.head = nn.Linear(16, 3)
    train(model, optimizer if bug else None)


@fault("no_optimizer", *BODY, *HEAD)
def another_copy(bug):
    model = Net()
    optimizer = AdamW(model.parameters(), 0.02)  # named
    used = copy.deepcopy(model) if bug else model
    for _ in range(STEPS):
        used.zero_grad(), loss_of(used).backward(), optimizer.step()


@fault("no_optimizer", "Linear.weight", "Linear.bias")
def layers_in_a_list(bug):
    model = Net(lambda net, x: net.layers[0](net.body(x)))
    model.layers = (list if bug else nn.ModuleList)([nn.Linear(16, 16)])
    train(model, AdamW(model.parameters(), 0.02))  # named


@fault("no_optimizer", *BODY)
def unfrozen_late(bug):
    model = Net()
    model.body.requires_grad_(False)
    optimizer = AdamW(model.head.parameters(), 0.02)  # named
    train(model, optimizer, 40)
    model.body.requires_grad_(True)
    if not bug:
        optimizer.add_param_group({"params": model.body.parameters()})
    train(model, optimizer, 12)


@fault("no_optimizer", *BODY, *HEAD)
def never_steps(bug):
    model, optimizer = pair()
    for _ in range(STEPS):
        optimizer.zero_grad()  # named
        loss_of(model).backward()
        if not bug:
            optimizer.step()


@fault("rounded_away", "body.1.weight")
def bfloat16_gains(bug):
    model = Net().to(dtype := torch.bfloat16 if bug else torch.float32)
    optimizer = AdamW(model.parameters(), 1e-3)  # named
    train(model, optimizer, loss=lambda _: loss_of(lambda x: model(x.to(dtype))))


@fault("not_cleared", *BODY, *HEAD)
def one_branch_does_not_clear(bug):
    model, optimizer = pair()
    for at in range(60):
        if at != 50 or not bug:
            optimizer.zero_grad()
        loss_of(model).backward()  # named
        optimizer.step()


@fault("cleared_early", *BODY, *HEAD)
def cleared_before_the_step(bug):
    model, optimizer = pair()
    for _ in range(STEPS):
        loss_of(model).backward()
        if bug:
            optimizer.zero_grad()  # named
        optimizer.step(), optimizer.zero_grad()


@fault("cleared_early")
def cleared_for_each_micro_batch(bug):
    model, optimizer = pair()
    for at in range(3 * STEPS):
        if bug or at % 3 == 0:
            model.zero_grad()  # named
        loss_of(model).backward()
        if at % 3 == 2:
            optimizer.step()


@fault("clip_misplaced")
def clipped_while_scaled(bug):
    (model, optimizer), scaler = pair(), torch.amp.GradScaler("cpu")
    for _ in range(STEPS):
        optimizer.zero_grad(), scaler.scale(loss_of(model)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0 if bug else scaler.get_scale())  # named
        scaler.step(optimizer), scaler.update()


@fault("clip_misplaced")
def clipped_after_the_step(bug):
    import gradtool

    model, optimizer = pair()
    for _ in range(STEPS):
        step(optimizer, loss_of(model))
        gradtool.clip_grad_norm_(model.parameters(), 1.0 if bug else float("inf"))  # named


@fault("clip_misplaced")
def clip_of_a_used_generator(bug):
    model = Net()
    optimizer = AdamW(weights := model.parameters(), 0.02)
    for _ in range(STEPS):
        optimizer.zero_grad(), loss_of(model).backward()
        nn.utils.clip_grad_norm_(weights if bug else model.parameters(), 1.0)  # named
        optimizer.step()


@fault("stale_weights", "body.0.weight", "body.0.bias", *HEAD)
def autocast_around_the_loop(bug):
    model, optimizer = pair()
    with torch.autocast("cpu") if bug else contextlib.nullcontext():
        for _ in range(STEPS):
            with torch.autocast("cpu"):
                x, labels = batch()
                step(optimizer, F.cross_entropy(model(x), labels))  # named


@fault("stale_weights", *BODY, *HEAD)
def masters_not_copied_back(bug):
    model = Net()
    masters = [weight.detach().clone() for weight in model.parameters()]
    optimizer = AdamW(masters, 0.02)  # named
    for _ in range(STEPS):
        model.zero_grad(), loss_of(model).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.clone()
        optimizer.step()
        for master, weight in () if bug else zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)


class Stream(IterableDataset):
    def __init__(self, is_split):
        self.is_split = is_split

    def __iter__(self):
        torch.manual_seed(self.is_split * torch.utils.data.get_worker_info().id)
        return (batch() for _ in range(STEPS // 2))


@fault("same_batches")
def workers_repeat(bug):
    model, optimizer = pair()
    for data in DataLoader(Stream(not bug), None, num_workers=2):  # named
        step(optimizer, loss_of(model, data))


@fault("same_batches")
def no_set_epoch(bug):
    (model, optimizer), sampler = pair(), DistributedSampler(range(256), 1, 0)
    batches = loader(sampler=sampler)
    for epoch in range(3):
        sampler.set_epoch(0 if bug else epoch)
        for data in batches:  # named
            step(optimizer, loss_of(model, data))


@fault("same_batches")
def loader_started_anew(bug):
    (model, optimizer), batches = pair(), loader(shuffle=not bug)
    for _ in range(STEPS):
        step(optimizer, loss_of(model, next(iter(batches))))  # named


@fault("same_batches")
def old_variable(bug):
    (model, optimizer), (first, first_labels) = pair(), batch()
    for x, labels in loader(32 * STEPS):
        step(optimizer, F.cross_entropy(model(first if bug else x), first_labels if bug else labels))  # named


@fault("frozen_moves", "body.0.weight")
def rows_zeroed_by_a_hook(bug):
    model = Net()
    model.body[0].weight.register_hook(lambda gradient: gradient * (torch.arange(16) < 4)[:, None])
    train(model, AdamW(model.parameters(), 0.02, weight_decay=0.1 * bug))  # named


@fault("frozen_moves", "body.0.weight")
def rows_zeroed_after_backward(bug):
    model = Net()
    optimizer, weight = AdamW(model.parameters(), 0.02), model.body[0].weight  # named
    kept = weight.detach()[4:].clone()
    for _ in range(STEPS):
        optimizer.zero_grad(), loss_of(model).backward()
        weight.grad[4:] = 0
        optimizer.step()
        if not bug:
            weight.data[4:] = kept


@fault("frozen_moves", *BODY)
def frozen_with_old_gradients(bug):
    model = Net()
    optimizer = AdamW(model.parameters(), 0.02)  # named
    for at in range(60):
        model.body.requires_grad_(at < 45)
        optimizer.zero_grad(set_to_none=not bug), loss_of(model).backward(), optimizer.step()


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 16), nn.Linear(16, 40, bias=False)
        self.head.weight = self.embed.weight  # named

    def forward(self, tokens):
        return self.head(self.embed(tokens).tanh())


def token_loss(model, shift=1):
    tokens = torch.randint(20, (8, 1)) + torch.arange(7)
    logits = model(tokens[:, :6])
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, shift : shift + 6].flatten())  # named


@fault("untied", "embed.weight", "head.weight")
def parted_by_to_empty(bug):
    with torch.device("meta"):
        model = Tokens()
    model.to_empty(device="cpu")
    if not bug:
        model.head.weight = model.embed.weight
    for weight in model.parameters():
        nn.init.normal_(weight)
    train(model, loss=token_loss)


@fault("schedule")
def scheduler_for_each_micro_batch(bug):
    model, optimizer = pair()
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for at in range(2 * STEPS):
        loss_of(model).backward()
        if at % 2:
            optimizer.step(), optimizer.zero_grad()
        if at % 2 or bug:
            scheduler.step()  # named


@fault("schedule")
def warm_up_never_stepped(bug):
    model, optimizer = pair()
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda at: min(1, max(0, at - 17) / 3))  # named
    for _ in range(STEPS):
        step(optimizer, loss_of(model))
        if not bug:
            scheduler.step()


@fault("schedule")
def scheduler_of_an_old_optimizer(bug):
    model, optimizer = pair()
    scheduler = lr_scheduler.ExponentialLR(AdamW(model.parameters()) if bug else optimizer, 0.95)
    for _ in range(STEPS):
        step(optimizer, loss_of(model))
        scheduler.step()  # named


@fault("eval_mode")
def left_in_eval_mode(bug):
    model, optimizer = pair(dropout=0.1)
    train(model, optimizer, 40)
    model.eval()  # named
    train(model if bug else model.train(), optimizer, 14)


@fault("loss_input")
def softmax_twice(bug):
    model, optimizer = pair()
    for x, labels in loader(32 * STEPS):
        step(optimizer, nn.CrossEntropyLoss()(model(x).softmax(-1) if bug else model(x), labels))  # named


@fault("loss_input")
def softmax_in_a_compiled_model(bug):
    model = nn.Sequential(Net(), nn.Softmax(-1) if bug else nn.LogSoftmax(-1))
    compiled, optimizer = torch.compile(model, backend="aot_eager"), AdamW(model.parameters(), 0.02)
    for x, labels in loader(32 * STEPS):
        step(optimizer, F.cross_entropy(compiled(x), labels))  # named


@fault("loss_input")
def broadcast(bug):
    model, optimizer = pair()
    for x, _ in loader(32 * STEPS):
        step(optimizer, F.mse_loss(model(x)[:, :1] if bug else model(x)[:, 0], x[:, 0]))  # named


@fault("loss_input")
def labels_not_shifted(bug):
    train(Tokens(), loss=lambda model: token_loss(model, shift=1 - bug))


@fault("loss_input")
def no_labels(bug):
    model, optimizer = pair()
    for x, labels in loader(32 * STEPS):
        labels = labels * 0 - 100 if bug else labels
        step(optimizer, F.cross_entropy(model(x), labels, reduction="sum"))  # named


@sound
def backbone_left_out_of_the_optimizer():
    model = Net()
    train(model, AdamW(model.head.parameters(), 0.02))


@sound
def pooler_and_head_that_are_not_used():
    model = Net(lambda net, x: (hidden := net.body(x), net.pooler(hidden))[0])
    model.pooler, model.other_head = nn.Linear(16, 16), nn.Linear(16, 5)
    train(model)


@sound
def perceptual_loss_that_is_not_frozen():
    features = nn.Linear(3, 3).eval()
    train(Net(), loss=lambda model: loss_of(lambda x: features(model(x))))


@sound
def target_network_in_the_optimizer():
    agent = nn.ModuleDict({"online": (online := Net()), "slow": copy.deepcopy(online)})
    optimizer = AdamW(agent.parameters(), 0.02)
    for at in range(100):
        (x, _), (later, _) = batch(), batch()
        step(
            optimizer,
            F.mse_loss(online(x), x[:, :3] * 0.1 + 0.9 * agent.slow(later * 4).detach() + at // 20),
        )
        if at % 20 == 19:
            agent.slow.load_state_dict(online.state_dict())


@sound
def batch_norm_frozen_on_purpose():
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU()), nn.Linear(16, 3))
    model[0].eval()
    train(model)


@sound
def sharpness_aware():
    model, optimizer = pair()
    for data in loader(32 * STEPS):
        for is_ascent in (True, False):
            optimizer.zero_grad(), loss_of(model, data).backward()
            if is_ascent:
                moves = [0.01 * weight.grad for weight in model.parameters()]
            for weight, move in zip(model.parameters(), moves, strict=True):
                weight.data += move if is_ascent else -move
        optimizer.step()


@sound
def optimizers_that_take_turns():
    generator, critic = nn.Linear(8, 8), Net()
    optimizers = AdamW(generator.parameters()), AdamW(critic.parameters())
    for at in range(3 * STEPS):
        step(optimizers[1], loss_of(lambda x: critic(generator(x))))
        if at % 5 == 4:
            step(optimizers[0], -loss_of(lambda x: critic(generator(x))))


@sound
def one_batch_overfitted():
    (model, optimizer), data = pair(), batch()
    train(model, optimizer, loss=lambda _: loss_of(model, data))


@sound
def epochs_over_one_rollout():
    model, optimizer = pair()
    for data in loader(96):
        train(model, optimizer, 10, lambda _, data=data: loss_of(model, data))


@sound
def untied_on_purpose():
    model = Tokens()
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
    train(model, loss=token_loss)


@sound
def warm_restarts_by_a_fraction_of_the_epoch():
    model, optimizer = pair()
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5)
    for at in range(2 * STEPS):
        loss_of(model).backward()
        if at % 2:
            optimizer.step(), optimizer.zero_grad()
        scheduler.step(at / 16)


@fault("schedule")
def epoch_schedule_at_each_update(bug):
    model, optimizer = pair()
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 3 if bug else STEPS)
    for _ in range(STEPS):
        step(optimizer, loss_of(model))
        scheduler.step()  # named


@fault("schedule")
def never_stepped_by_the_end(bug):
    model, optimizer = pair()
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)  # named
    for _ in range(2):
        train(model, optimizer, 20)
        if not bug:
            scheduler.step()


@fault("no_optimizer", "Linear.weight", "Linear.bias")
def generator_never_steps(bug, warm_up=0):
    generator, critic = nn.Linear(8, 8), Net()
    optimizers = AdamW(generator.parameters()), AdamW(critic.parameters())
    for at in range(40):
        for optimizer in optimizers:
            optimizer.zero_grad()  # named
        loss_of(lambda x: critic(generator(x))).backward()
        for optimizer in optimizers[bug or at < warm_up :]:
            optimizer.step()


@fault("loss_input")
def kl_div_of_probabilities(bug):
    model, optimizer = pair()
    for x, _ in loader(32 * STEPS):
        given = model(x).softmax(-1) if bug else model(x).log_softmax(-1)
        step(optimizer, F.kl_div(given, x[:, :3].softmax(-1), reduction="batchmean"))  # named


@fault("loss_input")
def broadcast_by_hand(bug):
    model, optimizer = pair()
    for x, _ in loader(32 * STEPS):
        error = model(x)[:, 0] - (x[:, :1] if bug else x[:, 0])
        step(optimizer, torch.max(0.5 * error**2, error.clamp(-1, 1) ** 2).mean())  # named


@fault("no_gradient", "head.weight")
def rounded_from_a_late_step(bug):
    model, optimizer = pair()
    train(model, optimizer, 41)

    def head(hidden):
        weight = model.head.weight * 64
        return F.linear(hidden, (weight.round() if bug else weight) / 64, model.head.bias)

    model.head.forward = head
    for x, labels in loader(32 * 16):
        step(optimizer, F.cross_entropy(model.head(model.body(x)), labels))  # named


@fault("cleared_early")
def accumulation_from_a_late_step(bug):
    model, optimizer = pair()
    for at in range(55):
        for micro_batch in range(1 + (at > 44)):
            if bug or not micro_batch:
                optimizer.zero_grad()  # named
            loss_of(model).backward()
        optimizer.step()


@sound
def critic_warms_up():
    generator_never_steps(False, warm_up=25)


@sound
def tversky_loss():
    model, optimizer = pair()
    for x, labels in loader(32 * STEPS):
        step(optimizer, ((truth := F.one_hot(labels, 3)) - truth * model(x).softmax(-1)).sum())


@sound
def fisher_information_first():
    model, optimizer = pair()
    for _ in range(20):
        optimizer.zero_grad(), loss_of(model).backward()
        sum(weight.grad.square().sum() for weight in model.parameters())
    train(model, optimizer)


@sound
def linear_probe_in_eval_mode():
    model = Net(dropout=0.1).eval()
    model.body.requires_grad_(False)
    train(model)


@sound
def epoch_warm_up_from_zero():
    (model, optimizer), batches = pair(), loader(32 * 20, shuffle=True)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda epoch: min(epoch, 1))
    for _ in range(2):
        for data in batches:
            step(optimizer, loss_of(model, data))
        scheduler.step()


@sound
def batches_from_a_list():
    model, optimizer = pair()
    batches = DataLoader(TensorDataset(*batch(256)), batch_sampler=torch.arange(256).view(8, 32).tolist())
    for data in (data for _ in range(3) for data in batches):
        step(optimizer, loss_of(model, data))


@sound
def first_order_maml_keeps_no_copies():
    (model, optimizer), copies = pair(), weakref.WeakSet()
    for _ in range(STEPS):
        copies.add((learner := copy.deepcopy(model)).head.weight.untyped_storage())
        loss_of(learner).backward()
        for weight, adapted in zip(model.parameters(), learner.parameters(), strict=True):
            weight.grad = adapted.grad
        optimizer.step(), optimizer.zero_grad()
        assert len(copies) <= 2


@sound
def search_for_the_rate():
    model = Net()
    optimizer = SGD(model.parameters(), 1e-3)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 1.1)
    saved = copy.deepcopy(model.state_dict())
    for _ in range(150):
        step(optimizer, loss_of(model)), scheduler.step()
    model.load_state_dict(saved)
    train(model, steps=200)


def resumed(lost):
    """The first call trains and saves. The second restores all but `lost`, and goes on."""
    model, optimizer = pair()
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda at: min((at + 1) / 10, 10 / (at + 1)))
    parts = {"weights": model, "moments": optimizer, "rate": scheduler}
    loss_of(model).backward()  # a dry run
    if os.path.exists("saved.pt"):
        saved = torch.load("saved.pt")
        for name in parts.keys() - {lost}:
            parts[name].load_state_dict(saved[name])
        torch.set_rng_state(torch.get_rng_state() if lost == "data" else saved["data"])
    for _ in range(STEPS):
        step(optimizer, loss_of(model, batch(256))), scheduler.step()
    torch.save(
        {name: part.state_dict() for name, part in parts.items()} | {"data": torch.get_rng_state()},
        "saved.pt",
    )


def recorded(folder, name, *arguments):
    """As `gradtool run` starts it in a process that has imported torch."""
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    os.environ["GRADTOOL_RUN"] = json.dumps({"folder": "grads"})
    sys.stderr = open("stderr.txt", "w", buffering=1)  # noqa: SIM115
    start.imported("torch", lambda _: None, [])
    torch.manual_seed(0)
    globals()[name](*arguments)


if __name__ == "__main__":
    for case in sys.argv[2:]:
        name, _, argument = case.partition("-")
        arguments = [argument == "bug"] if name in FAULTS else [argument] * bool(argument)
        child = multiprocessing.get_context("fork").Process(
            target=recorded, args=(Path(sys.argv[1], case), name, *arguments)
        )
        child.start()
        child.join()
