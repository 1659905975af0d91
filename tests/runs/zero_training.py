"""Trains one small model under each of DeepSpeed's layouts, on real ranks, and with plain AdamW."""

import os
from importlib import import_module

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn

STEPS = (3, 6, 9)  # that are saved
LAYOUTS = {
    "stage1": {"zero_optimization": {"stage": 1}},
    "stage2": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "aligned": {
        "zero_optimization": {"stage": 2, "round_robin_gradients": True, "parameter_alignment": True}
    },
    "stage3": {"zero_optimization": {"stage": 3, "sub_group_size": 20}},
    "elastic": {"zero_optimization": {"stage": 2, "elastic_checkpoint": True}},
    "bf16": {
        "zero_optimization": {"stage": 1},
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
    },
}


class Model(nn.Module):
    """Its sizes are odd, so that every layout pads, and its blocks are alike, so that shapes tell nothing."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.frozen = nn.Linear(3, 5).requires_grad_(False)
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))
        self.head = nn.Linear(5, 1)

    def forward(self, step):
        x = torch.randn(8, 3, generator=torch.Generator().manual_seed(step))
        x = self.frozen(x.to(self.scale.dtype))
        for layer in self.layers:
            x = layer(x).tanh()
        return (self.scale * self.head(x) - 1).square().mean()


def adamw(model):
    trained = [one for one in model.parameters() if one.requires_grad]
    matrices, others = ([one for one in trained if (one.dim() == 2) == wanted] for wanted in (True, False))
    groups = [{"params": matrices}, {"params": others, "betas": (0.9, 0.95)}]
    return torch.optim.AdamW(groups, lr=0.01)


def train_plainly(folder):
    folder.mkdir()
    model = Model()
    optimizer, names = adamw(model), {one: name for name, one in model.named_parameters()}
    for group in optimizer.param_groups:
        group["param_names"] = [names[one] for one in group["params"]]
    for step in range(1, STEPS[-1] + 1):
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
        if step in STEPS:
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(saved, folder / f"step_{step}.pt")
    return by_name(model, torch.Tensor.detach, lambda parameter, kind: optimizer.state[parameter][kind])


def by_name(model, master, moment):
    found = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            found[f"{name}.fp32_param"] = master(parameter)
            found |= {f"{name}.{kind}": moment(parameter, kind) for kind in ("exp_avg", "exp_avg_sq")}
    return found


def train(rank, folder):
    """Every rank gets the same batch, so their mean gradient is the plain one."""
    world = torch.distributed.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # which would be compiled
    for layout, config in LAYOUTS.items():
        model = Model()
        config = config | {"train_micro_batch_size_per_gpu": 8, "gradient_clipping": 1e9}
        config["zero_optimization"] = config["zero_optimization"] | {"reduce_bucket_size": 1000}
        engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)
        for step in range(1, STEPS[-1] + 1):
            engine.backward(engine(step))
            engine.step()
            if step in STEPS:
                engine.save_checkpoint(folder / layout)
        if layout == "bf16":  # the plain run stands for the others
            expected = by_name(model, safe_get_full_fp32_param, safe_get_full_optimizer_state)
            torch.save(expected, folder / f"bf16-{rank}.expected")
