"""Runs each script with its model sharded over two CPU ranks, and scores the line of its NaN against labels.json.

    python -m benchmarks.causes.sharded fsdp2|tensor|zero2|zero3 [NAME...]

The scripts know nothing of this: the layers that an optimizer is given are sharded as it is made, and both ranks
train on the same data. A script counts if, so sharded and with no gradtool, it still meets a NaN, or if it is sound,
still ends well. ZeRO needs `make test-stacks`, and its libraries on PYTHONPATH.
"""

import json
import multiprocessing
import os
import re
import runpy
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Replicate, parallel
from torch.distributed.tensor.experimental import implicit_replication

import gradtool
from benchmarks.causes import fingerprint
from benchmarks.causes.score import HERE, LABELS, names_its_line
from gradtool.recorder.launch import start

SECONDS = 100
NAN_SEEN, SHARDED = "a NaN was seen", "a layer was sharded"
modules, engines = {}, []


def owners_of(weights):
    wanted = set(map(id, weights))
    return [one for one in modules.values() if wanted & set(map(id, one.parameters(False)))]


def layers_of(weights, kinds):
    """Those that are called, and whose weights no other module has."""
    owners = owners_of(weights)
    uses = Counter(id(weight) for owner in owners for weight in owner.parameters(False))
    inner = {id(one.out_proj) for one in owners if isinstance(one, nn.MultiheadAttention)}
    own = (one for one in owners if all(uses[id(weight)] == 1 for weight in one.parameters(False)))
    return [one for one in own if type(one) in kinds and id(one) not in inner]


def shard_layers(layout, groups):
    kinds = (nn.Linear,) if layout == "tensor" else (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Embedding)
    mesh, swapped = dist.init_device_mesh("cpu", (2,)), {}
    for layer in layers_of([weight for group in groups for weight in group["params"]], kinds):
        before = list(layer.parameters())
        if layout == "fsdp2":
            fsdp.fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        elif layer.out_features % 2 == 0:
            parallel.parallelize_module(layer, mesh, parallel.ColwiseParallel(output_layouts=Replicate()))
        swapped |= {id(old): new for old, new in zip(before, layer.parameters(), strict=True)}
    if any(isinstance(weight, DTensor) for weight in swapped.values()):
        print(SHARDED, flush=True)
    for group in groups:
        group["params"] = [swapped.get(id(weight), weight) for weight in group["params"]]


def give_to_deepspeed(layout, optimizer, rank):
    """The script's `backward` and `step` become the engine's."""
    import deepspeed

    def backward(loss, *_, **options):
        torch.Tensor.backward = plain_backward
        engine._backward_prologue()  # a hook on the engine's output would, but the script calls its own model
        engine.backward(loss, retain_graph=options.get("retain_graph", False))
        torch.Tensor.backward = backward

    class Stepped(type(optimizer)):
        is_running = False

        def step(self, closure=None):
            if self.is_running:
                return super().step()
            loss, self.is_running = closure and closure(), True
            engine.step()
            self.is_running = False
            return loss

    weights = {id(one): one for group in optimizer.param_groups for one in group["params"]}
    whole = [one for one in modules.values() if weights.keys() <= set(map(id, one.parameters()))]
    model = (
        min(whole, key=lambda one: len(list(one.modules())))
        if whole
        else nn.ModuleList(owners_of(weights.values()))
    )
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": int(layout[-1]), "reduce_bucket_size": 100_000},
    }
    os.environ["LOCAL_RANK"] = str(rank)
    engine, plain_backward = (
        deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0],
        torch.Tensor.backward,
    )
    engines.append(engine)
    print(SHARDED, flush=True)
    optimizer.__class__, torch.Tensor.backward = Stepped, backward


def shard_as_optimizers_are_made(layout, rank):
    def make(optimizer, weights, *args, **kwargs):
        groups = list(weights)
        groups = (
            [{**one, "params": list(one["params"])} for one in groups]
            if isinstance(groups[0], dict)
            else [{"params": groups}]
        )
        if not layout.startswith("zero"):
            shard_layers(layout, groups)
        plain(optimizer, groups, *args, **kwargs)
        if layout.startswith("zero") and not engines:
            give_to_deepspeed(layout, optimizer, rank)

    def note(module, *_):
        modules[id(module)] = module

    plain, torch.optim.Optimizer.__init__ = torch.optim.Optimizer.__init__, make
    nn.modules.module.register_module_parameter_registration_hook(note)
    nn.modules.module.register_module_module_registration_hook(note)


def watch_for_nan():
    """In the run with no gradtool."""

    def backward(tensors, *args, **kwargs):
        plain(tensors, *args, **kwargs)
        look([tensors] if isinstance(tensors, torch.Tensor) else tensors)
        look(weight.grad for module in modules.values() for weight in module.parameters(False))

    def look(tensors):
        if any(one is not None and not local(one).isfinite().all() for one in tensors):
            print(NAN_SEEN, flush=True)

    plain, torch.autograd.backward = torch.autograd.backward, backward


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)


def print_weights(*models):
    holder = nn.Module()
    for at, tensor in enumerate(one for model in models for one in (*model.parameters(), *model.buffers())):
        holder.register_buffer(f"tensor_{at}", local(tensor).detach())
    plain_print_weights(holder)


def on_rank(layout, script, folder, rank, is_recorded):
    for descriptor in (1, 2):
        os.dup2(os.open(folder / f"{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if is_recorded:
        os.environ["GRADTOOL_RUN"] = json.dumps({"folder": str(folder / "grads")})
        for module in ("torch", "transformers.trainer_callback", "lightning.pytorch.loops.fit_loop"):
            start.imported(module, lambda _: None, [])
    else:
        watch_for_nan()
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    shard_as_optimizers_are_made(layout, rank)
    os.chdir(folder)
    sys.argv = [str(script)]
    try:
        with implicit_replication():
            runpy.run_path(str(script), run_name="__main__")
    except Exception as error:
        sys.last_value = error  # as Python sets it
        raise


def run(layout, script, folder, is_recorded):
    """What the ranks printed, and their exit codes."""
    folder.mkdir()
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=on_rank, args=(layout, script, folder, rank, is_recorded)) for rank in range(2)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(SECONDS)
        process.kill()
    return "".join((folder / f"{rank}.txt").read_text() for rank in range(2)), [one.exitcode for one in ranks]


def marks_of(layout, script, folder):
    label = LABELS[script.name] if script.parent.name == "faulty" else None
    (printed, codes), origins = run(layout, script, folder / "recorded", True), []
    if SHARDED not in printed:
        return {}, "does not count: it could not be sharded"
    for journal in sorted(folder.rglob("gradtool-journal.jsonl")) or sorted(folder.rglob("*.jsonl"))[:1]:
        with suppress(gradtool.errors.GradtoolError):
            report = gradtool.diagnose(journal.parent)
            origins += [asdict(one.origin) for one in (report.verdict, *report.findings) if one.origin]
    if label and origins and names_its_line(label, origins[0]):
        return {"line": True}, ""
    bare, bare_codes = run(layout, script, folder / "bare", False)
    last = (re.findall(r"^\S*(?:Error|Exception)\b.*", bare.replace("[rank0]: ", ""), re.MULTILINE) or [""])[
        0
    ]
    if label and (origins or NAN_SEEN in bare or re.search(r"(?i)\bnan\b|invalid values", last)):
        return {"line": False}, str(
            origins and {key: origins[0][key] for key in ("code", "obstacle", "error")}
        )
    if not label and bare_codes == [0, 0]:
        endings = [re.findall(r"weights (\w+)", text) for text in (printed, bare)]
        return {"same weights": bool(endings[0]) and (endings[0], codes) == (endings[1], bare_codes)}, ""
    return {}, f"does not count: {last or 'no NaN'}"


def main(layout, names):
    for module in ("lightning.pytorch", "transformers.trainer", "peft"):
        import_module(module)
    if layout.startswith("zero"):
        os.environ["DS_ACCELERATOR"] = "cpu"
        import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # it takes minutes to compile
    sys.modules["fingerprint"], fingerprint.print_weights = fingerprint, print_weights
    right, tried = Counter(), Counter()
    for script in [*sorted(HERE.resolve().glob("faulty/*.py")), *sorted(HERE.resolve().glob("sound/*.py"))]:
        if not names or script.stem in names:
            with tempfile.TemporaryDirectory() as folder:
                marks, remark = marks_of(layout, script, Path(folder))
            tried.update(marks.keys())
            right.update(what for what, mark in marks.items() if mark)
            print(f"{script.stem:28} {marks or ''} {remark[:200]}", flush=True)
    for what in sorted(tried):
        print(f"{layout}: {what:14} {right[what]:3} of {tried[what]}")


plain_print_weights = fingerprint.print_weights
if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
