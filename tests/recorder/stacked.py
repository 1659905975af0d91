"""One training under each stack, on real ranks, recorded as `gradtool run` does it.

    python -m tests.recorder.stacked FOLDER STACK/CASE...

Each leaves its recording, each rank's stderr and its last weights in FOLDER/STACK/CASE.
"""

import faulthandler
import gc
import json
import multiprocessing
import os
import sys
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
import torch._dynamo  # once, before the ranks are forked
import torch.distributed as dist
import torch.distributed.fsdp.sharded_grad_scaler
import torch.distributed.tensor.parallel
from torch import nn
from torch.distributed import fsdp

import gradtool
from gradtool.recorder import exit_replays, ranks
from gradtool.recorder.hooks import in_backward
from gradtool.recorder.launch import start
from gradtool.recorder.sharded_replay import ShardedReplay
from gradtool.recorder.trace.sandbox import Obstacle

HANG_SECONDS = 120
STEPS, BAD_STEP, BAD_RANK, WORLD, CLIP = 20, 4, 1, 2, 0.5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 10), nn.Linear(10, 6)

    def forward(self, hidden, is_bad, case):
        inner = self.up(self.norm(hidden))
        if "nan_forward" in case:
            inner = (inner.sigmoid() * ~is_bad).log()  # born forward
        elif "nan_on_one_shard" in case:
            inner = (inner.sigmoid() * ~(is_bad & (dist.get_rank() == BAD_RANK))).log()  # born on one shard
        elif "nan_backward" in case:
            inner = ((inner.square() + 1) * ~is_bad).sqrt()  # born backward
        return hidden + self.down(inner.tanh() if "nan" not in case else inner)


class Model(nn.Module):
    """Its sizes are odd, so that the ranks' shards end in the middle of rows."""

    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        self.case, self.embed, self.mix = case, nn.Embedding(11, 6), nn.Conv1d(6, 6, 3, padding=1)
        self.blocks, self.drop = nn.ModuleList([Block(), Block()]), nn.Dropout(0.1 * ("eval_mode" in case))
        self.head = nn.Linear(6, 11)
        if "no_gradient" not in case:
            self.head.weight = self.embed.weight

    def forward(self, tokens, is_bad):
        hidden = self.blocks[0](self.mix(self.embed(tokens).mT).mT, is_bad, "")
        hidden = hidden.detach() if "no_gradient" in self.case else hidden
        return self.head(self.drop(self.blocks[1](hidden, is_bad, self.case)))


def loss_of(model, step, rank, micro=0, bad_rank=BAD_RANK):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro + rank)
    tokens = torch.randint(11, (4, 5), generator=generator)
    is_bad = (torch.arange(4) == 2)[:, None, None] & (step == BAD_STEP and rank == bad_rank)
    logits = model(tokens, is_bad).float()
    return nn.functional.cross_entropy(logits.flatten(0, 1), (tokens.flatten() + 1) % 11)


def adamw(model):
    """An optimizer with two parameter groups, and so two flat buffers."""
    weights = list(model.parameters())
    groups = [{"params": weights[::2]}, {"params": weights[1::2]}]
    return torch.optim.AdamW([group for group in groups if group["params"]], 0.02)


class Plain:
    """Unsharded training: the reference, when it is given every rank's batches."""

    shares_batch, clips = False, True

    def __init__(self, model, micros=1):
        self.model = self.wrap(model)
        self.optimizer, self.micros = adamw(self.model), micros

    def wrap(self, model):
        return model

    def backward(self, loss_of, micro):
        loss = loss_of(self.model) / self.micros
        if "dropped" in getattr(self.model, "case", ""):
            dist.all_reduce(is_bad := (~loss.isfinite()).int())
            if is_bad:
                return
        loss.backward()

    def clip(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)

    def record(self):
        """Marks the point at which a loop with a Recorder calls `record`."""

    def step(self):
        self.record()
        if self.clips:
            self.clip()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self):
        return [getattr(weight, "_local_tensor", weight) for weight in self.model.parameters()]


class FSDP1(Plain):
    def __init__(self, model, micros, scaler=False, **options):
        self.options, self.scaler = (
            options,
            fsdp.sharded_grad_scaler.ShardedGradScaler("cpu", 256.0, enabled=scaler),
        )
        super().__init__(model, micros)

    def wrap(self, model):
        policy = fsdp.wrap.ModuleWrapPolicy([Block])
        return fsdp.FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **self.options
        )

    def backward(self, loss_of, micro):
        with self.model.no_sync() if micro + 1 < self.micros else nullcontext():
            self.scaler.scale(loss_of(self.model) / self.micros).backward()

    def step(self):
        self.record()
        self.scaler.unscale_(self.optimizer)
        self.model.clip_grad_norm_(CLIP)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class FSDP2(Plain):
    def __init__(self, model, micros, **options):
        self.options = options
        super().__init__(model, micros)

    def wrap(self, model):
        for module in (*model.blocks, model):
            fsdp.fully_shard(module, **self.options)
        return model


class TensorParallel(Plain):
    shares_batch, clips = True, False  # torch cannot clip tensors of several meshes together

    def wrap(self, model):
        from torch.distributed.tensor import parallel

        world = dist.get_world_size()
        mesh = dist.init_device_mesh(
            "cpu", (-(-world // WORLD), min(world, WORLD)), mesh_dim_names=("dp", "tp")
        )
        for block in model.blocks:
            parallel.parallelize_module(
                block, mesh["tp"], {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            )
        for module in (*model.blocks, model) if mesh["dp"].size() > 1 else ():
            fsdp.fully_shard(module, mesh=mesh["dp"])
        return model


class LossParallel(TensorParallel):
    def wrap(self, model):
        from torch.distributed.tensor import parallel

        model.head, mesh = nn.Linear(6, 12), dist.init_device_mesh("cpu", (dist.get_world_size(),))
        return parallel.parallelize_module(
            model, mesh, {"head": parallel.ColwiseParallel(use_local_output=False)}
        )

    def backward(self, loss_of, micro):
        with torch.distributed.tensor.parallel.loss_parallel():
            super().backward(loss_of, micro)


class InBackward(Plain):
    clips = False

    def __init__(self, model, micros, sharded=False):
        self.model, self.micros = FSDP2(model, 1).model if sharded else model, 1
        optimizers = {weight: torch.optim.AdamW([weight], 0.02) for weight in model.parameters()}

        def update(weight):
            optimizers[weight].step()
            optimizers[weight].zero_grad()

        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(update)

    def step(self):
        pass


class MainGrad(Plain):
    """A hook sums each gradient into a buffer, as Megatron's does."""

    mark = "main_grad"

    def wrap(self, model):
        def take(weight):
            getattr(weight, self.mark).add_(weight.grad)
            weight.grad = None

        for weight in model.parameters():
            setattr(weight, self.mark, torch.zeros_like(weight))
            weight.register_post_accumulate_grad_hook(take)
        return model

    def step(self):
        for weight in self.model.parameters():
            weight.grad = getattr(weight, self.mark).clone()
        super().step()
        for weight in self.model.parameters():
            getattr(weight, self.mark).zero_()


class Unknown(MainGrad):
    mark = "summed"


class UnknownMasters(Unknown):
    def __init__(self, model, micros):
        self.model, self.micros = self.wrap(model), micros
        self.masters = nn.utils.parameters_to_vector(model.parameters()).detach().requires_grad_()
        self.optimizer = torch.optim.AdamW([self.masters])

    def step(self):
        self.masters.grad = nn.utils.parameters_to_vector(one.summed for one in self.model.parameters())
        self.optimizer.step()


class DeepSpeed(Plain):
    def __init__(self, model, micros, stage, zero=None, **config):
        import deepspeed

        config |= {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": micros,
            "gradient_clipping": CLIP,
            "zero_optimization": {
                "stage": stage,
                "stage3_param_persistence_threshold": 8,
                "reduce_bucket_size": 1000,
                **(zero or {}),
            },
            "zero_force_ds_cpu_optimizer": False,
        }
        self.model, self.optimizer, *_ = deepspeed.initialize(
            model=model, optimizer=adamw(model), config=config
        )
        self.micros = micros

    def backward(self, loss_of, micro):
        self.model.backward(loss_of(self.model))
        if self.model.is_gradient_accumulation_boundary():
            self.record()
        self.model.step()

    def step(self):
        pass

    def weights(self):
        return [getattr(weight, "ds_tensor", weight) for weight in self.model.parameters()]


BF16, FP16 = (
    {"bf16": {"enabled": True}},
    {"fp16": {"enabled": True, "initial_scale_power": 18, "hysteresis": 1}},
)
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
STACKS = {
    "plain": Plain,
    "fsdp1": FSDP1,
    "fsdp1_orig": partial(FSDP1, use_orig_params=True),
    "fsdp1_no_shard": partial(FSDP1, sharding_strategy=fsdp.ShardingStrategy.NO_SHARD),
    "fsdp1_scaler": partial(
        FSDP1, scaler=True, use_orig_params=True, sharding_strategy=fsdp.ShardingStrategy.SHARD_GRAD_OP
    ),
    "fsdp1_bf16": partial(FSDP1, mixed_precision=fsdp.MixedPrecision(torch.bfloat16, torch.float32)),
    "fsdp2": FSDP2,
    "fsdp2_bf16": lambda *args: FSDP2(*args, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16)),
    "tensor": TensorParallel,
    "fsdp2_tensor": TensorParallel,
    "tensor_loss": LossParallel,
    "in_backward": InBackward,
    "fsdp2_in_backward": partial(InBackward, sharded=True),
    "main_grad": MainGrad,
    "unknown": Unknown,
    "unknown_masters": UnknownMasters,
    **{f"zero{stage}": partial(DeepSpeed, stage=stage) for stage in range(4)},
    **{f"zero{stage}_bf16": partial(DeepSpeed, stage=stage, **BF16) for stage in range(4)},
    **{f"zero{stage}_fp16": partial(DeepSpeed, stage=stage, **FP16) for stage in range(4)},
    **{f"zero{stage}_offload": partial(DeepSpeed, stage=stage, zero=OFFLOAD) for stage in (2, 3)},
    "zero1_bf16_fp32_sums": partial(DeepSpeed, stage=1, data_types={"grad_accum_dtype": "fp32"}, **BF16),
    "zero2_round_robin": partial(DeepSpeed, stage=2, zero={"round_robin_gradients": True}),
    "zero2_bf16_fp32_sums": partial(DeepSpeed, stage=2, data_types={"grad_accum_dtype": "fp32"}, **BF16),
    "zero3_sub_groups": partial(DeepSpeed, stage=3, zero={"sub_group_size": 40}),
}
WORLDS = {"plain": 1, "in_backward": 1, "main_grad": 1, "unknown": 1, "unknown_masters": 1, "fsdp2_tensor": 4}
OPTIONS = {"skip": {"on_nonfinite": "skip"}, "always": {"replay": "always"}, "dumps": {"every": 2}}


def world_of(stack, case):
    return 1 if "one_rank" in case else WORLDS.get(stack, WORLD)


def train(stack, case, folder, rank):
    """A case is words with + between them."""
    micros = 2 if "accumulated" in case else 1
    model = Model(case)
    model.train("eval_mode" not in case)
    early = adamw(model) if "no_optimizer" in case else None  # before the model is sharded
    run = STACKS[stack](model, micros)
    run.optimizer = early or getattr(run, "optimizer", None)
    if "frozen_gc" in case:
        gc.freeze()
    if "schedule" in case:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(
            getattr(run.optimizer, "optimizer", run.optimizer), 0.99
        )
        run.model.lr_scheduler = scheduler  # DeepSpeed steps it
    rank = 0 if "same_batches" in case else rank // WORLD if run.shares_batch else rank
    bad_rank = 0 if run.shares_batch or world_of(stack, case) == 1 else BAD_RANK
    recorder = gradtool.Recorder(run.model, folder / "grads", every=2) if "manual" in case else None
    for step in range(STEPS):
        if recorder:
            run.record = partial(recorder.record, step)
        if "repeated" in case and step % 2:  # on each rank in turn
            step, bad_rank = BAD_STEP, step // 2 % WORLD
        for micro in range(micros):
            run.backward(partial(loss_of, step=step, rank=rank, micro=micro, bad_rank=bad_rank), micro)
        if "logs_norm" in case:
            norm = run.model.embed.weight.grad.norm().full_tensor()
            if "guarded" in case and not norm.isfinite():
                run.optimizer.zero_grad()
                continue
        if "not_cleared" in case:
            run.optimizer.zero_grad = lambda: None
        if "clip_misplaced" in case:
            run.clip()
        run.step()
        if "schedule" in case:
            scheduler.step()
        if "schedule" in case and not stack.startswith("zero"):
            scheduler.step()
    if recorder:
        recorder.close()
    if stack == "tensor":
        run.model.cpu()  # as Lightning does at the end; it swaps each DTensor for a new one
    return run.weights()


def under_the_trainer(stack, folder, rank):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    config = {
        "zero_optimization": {"stage": int(stack[-1]), "reduce_bucket_size": 1000},
        **dict.fromkeys(
            ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
        ),
    }
    arguments = TrainingArguments(
        folder / "out",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=STEPS,
        learning_rate=0.02,
        logging_steps=1,
        save_steps=STEPS // 2,
        optim="adamw_torch",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        deepspeed=config,
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=23, **sizes))
    rows = [{"input_ids": (row := (torch.arange(8) + at) % 23), "labels": row} for at in range(200)]
    Trainer(model, arguments, train_dataset=rows).train()
    return []


def stay_away(*_, **__):
    raise Obstacle("absent")


def on_rank(folder, rank, world, words, work, address=None):
    os.dup2(os.open(folder / f"stderr{rank}.txt", os.O_WRONLY | os.O_CREAT), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    faulthandler.enable(2)
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1")
    if "impatient" not in words:  # the cores may be busy
        ranks.Timeouts.brief = ranks.Timeouts.to_dump = 100
    if "absent" in words:
        ranks.Timeouts.to_dump = 5
        ShardedReplay.gather = ShardedReplay.gather if rank == 0 else stay_away
    if "large" in words:
        exit_replays.MOST_BYTES = in_backward._MOST_GRADIENT_BYTES = 0
    if not {"bare", "manual"} & set(words):
        options = {key: value for word in words for key, value in OPTIONS.get(word, {}).items()}
        os.environ["GRADTOOL_RUN"] = json.dumps({"folder": str(folder / "grads"), **options})
        for module in ("torch", "transformers.trainer_callback"):
            if module in sys.modules:
                start.imported(module, lambda _: None, [])
    if world > 1 or "one_rank" in words:
        dist.init_process_group(
            "gloo", address or f"file://{folder}/.store", timedelta(seconds=120), world, rank
        )
    torch.save([weight.detach().clone() for weight in work(rank)], folder / f"weights{rank}.pt")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def on_ranks(folder, world, words, work):
    folder.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=on_rank, args=(folder, rank, world, words, work)) for rank in range(world)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # it takes minutes to compile
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch runs fp16 on any CPU, slowly


if __name__ == "__main__":
    if any(job.startswith("zero") for job in sys.argv[2:]):
        import_deepspeed()
    for job in sys.argv[2:]:
        stack, case = job.split("/")
        folder = Path(sys.argv[1], job)
        work = (
            partial(under_the_trainer, stack, folder)
            if "trainer" in case
            else partial(train, stack, case, folder)
        )
        if "trainer" in case:
            import_module("transformers.trainer")
        on_ranks(folder, world_of(stack, case), case.split("+"), work)
