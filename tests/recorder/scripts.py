"""Scripts for `gradtool run`: `python -m tests.recorder.scripts NAME ARGUMENT...`."""

import atexit
import itertools
import multiprocessing
import os
import socket
import sys

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.recorder import loops
from tests.recorder.loops import BAD_STEP, STEPS, Net, adam, batch, log_of_zero, root_of_zero


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def exits():
    def loss_of(model, step):
        loss = loops.plain_loss(model, step)
        return loss if loss.isfinite() else sys.exit(7)

    model = Net(log_of_zero)
    loops.train(model, adam(model), loss_of)


def by_hand():
    model = Net(log_of_zero)
    for step in range(STEPS):
        model.zero_grad()
        loops.plain_loss(model, step).backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad


def parts():
    """The model itself is never called."""
    model = Net(log_of_zero)
    loops.train(model, adam(model), lambda model, step: loops.plain_loss(model.forward, step))


def forks():
    model = Net(log_of_zero)
    worker = multiprocessing.get_context("fork").Process(target=loops.train, args=(model, adam(model)))
    worker.start()
    worker.join()


def survives():
    """It skips the bad batch, and has a handler that reads what its forward pass changes."""
    calls, write = itertools.count(), sys.stdout.write
    model = Net(lambda hidden, is_bad: log_of_zero(hidden + 0 * next(calls) * write("."), is_bad))
    atexit.register(lambda: print("calls:", next(calls)))
    optimizer = adam(model)
    for step in range(STEPS):
        if (loss := loops.plain_loss(model, step)).isfinite():
            optimizer.zero_grad(), loss.backward(), optimizer.step()


def saves(folder):
    """A spiky run, whose checkpoint takes 12 MB and whose gradients take 4 MB."""
    model = nn.Linear(1000, 1000)
    optimizer = adam(model)
    loops.train(
        model,
        optimizer,
        lambda _, step: model(torch.ones(1000)).sum() * (1 + 50 * (step % 25 == 24)),
        steps=80,
    )
    torch.save([model.state_dict(), optimizer.state_dict()], os.path.join(folder, "checkpoint.pt"))


def ddp(middle, wrapper="ddp"):
    torch.distributed.init_process_group("gloo")
    rank, net = torch.distributed.get_rank(), Net(getattr(loops, middle))
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(net)
    else:
        from torch.distributed._composable.fsdp import fully_shard

        model = fully_shard(net, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    loops.train(model, adam(model), lambda model, step: loops.plain_loss(model, step + 100 * (1 - rank)))
    print(f"weights{sum(weight.sum().item() for weight in model.parameters())}", flush=True)
    torch.distributed.destroy_process_group()


def trainer(folder):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    class Root(nn.Module):
        def forward(self, hidden):
            size = (hidden.square() + 1) * (fitter.state.global_step != 2)
            return size.sqrt()  # born

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.transformer.h[1].mlp.act = Root()
    settings = {
        "max_steps": 4,
        "logging_steps": 1,
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": True,
    }
    arguments = TrainingArguments(folder, report_to=[], save_strategy="no", use_cpu=True, **settings)
    fitter = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))],
    )
    fitter.train()
    fitter.save_state()


def lightning(folder, mode):
    import lightning
    from lightning.pytorch.loggers import CSVLogger

    class Fitted(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(root_of_zero)
            self.automatic_optimization = mode in ("automatic", "ddp")

        def training_step(self, _, index):
            x, is_bad, labels = batch(index)
            updates = mode != "accumulating" or index % 2 == BAD_STEP % 2
            self.log("updates", float(updates))
            if self.automatic_optimization:
                loss = cross_entropy(self.net(x, is_bad), labels)
                self.log("loss", loss, sync_dist=True)
                return loss
            for optimizer in self.optimizers() if mode == "two_optimizers" else [self.optimizers()]:
                self.manual_backward(cross_entropy(self.net(x, is_bad), labels))
                if updates:
                    optimizer.step()
                    self.zero_grad()
            return None

        def configure_optimizers(self):
            return [adam(self.net.last), adam(self.net.first)] if mode == "two_optimizers" else adam(self)

    os.environ.setdefault("MASTER_PORT", str(free_port()))
    lightning.Trainer(
        accelerator="cpu",
        devices=1 + (mode == "ddp"),
        strategy="ddp" if mode == "ddp" else "auto",
        max_epochs=1,
        limit_train_batches=STEPS,
        logger=CSVLogger(folder),
        log_every_n_steps=1,
        enable_checkpointing=False,
    ).fit(Fitted(), torch.utils.data.DataLoader(range(4 * STEPS)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
