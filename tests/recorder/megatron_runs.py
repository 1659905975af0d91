"""Megatron Core's GPT, DDP, optimizers and schedules on CPU ranks. Only its calls to CUDA are stood in for.

    python -m tests.recorder.megatron_runs FOLDER LAYOUT/CASE...

Each rank also saves the norms that Megatron's optimizer gave, and its model's state as the checkpoints name it.
"""

import json
import sys
from contextlib import nullcontext
from functools import partial, wraps
from pathlib import Path

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils

from tests.recorder.stacked import on_ranks

STEPS = 14
LAYOUTS = {  # the world, and what differs from one rank in float32
    "one": (1, {}),
    "data": (2, {}),
    "tensor": (2, {"tensor": 2}),
    "stages": (2, {"stages": 2}),
    "distributed": (2, {"is_distributed": True}),
    "bf16": (2, {"tensor": 2, "dtype": torch.bfloat16}),
    "fp16": (2, {"is_distributed": True, "dtype": torch.float16}),
    "tensor_distributed": (4, {"tensor": 2, "is_distributed": True}),
    "experts": (2, {"experts": 2, "is_distributed": True}),
}


def stand_in_for_cuda():
    def on_cpu(make):
        return wraps(make)(lambda *args, **options: make(*args, **options | {"device": "cpu"}))

    for name in ("tensor", "zeros", "empty", "ones", "arange"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    kinds = {torch.float32: "Float", torch.float16: "Half", torch.bfloat16: "BFloat16"}
    torch.Tensor.type = lambda self, to=None: self.to(to) if to else f"torch.cuda.{kinds[self.dtype]}Tensor"
    torch.Tensor.cuda = lambda self, *_, **__: self
    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda *_: None
    torch.cuda.current_stream = lambda *_: torch.cpu.current_stream()
    moe_utils.te_general_gemm = None  # it is not defined without Transformer Engine
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: nullcontext()


def train(folder, case, rank, tensor=1, stages=1, experts=1, is_distributed=False, dtype=torch.float32):
    stand_in_for_cuda()
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    parallel_state.initialize_model_parallel(tensor, stages, expert_model_parallel_size=experts)
    precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "params_dtype": dtype}
    config = TransformerConfig(
        **precision,
        num_layers=2,
        hidden_size=16,
        num_attention_heads=2,
        ffn_hidden_size=24,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=experts == 1,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=stages,
        expert_model_parallel_size=experts,
        num_moe_experts=4 if experts > 1 else None,
        pipeline_dtype=dtype,
        deallocate_pipeline_outputs=True,
        batch_p2p_comm=False,
        finalize_model_grads_func=finalize_model_grads,
    )
    torch.manual_seed(0)
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    model = GPTModel(config, spec, 32, 8, share_embeddings_and_output_weights=True, **ends)
    model = model if dtype == torch.float32 else Float16Module(config, model)
    reduction = DistributedDataParallelConfig(use_distributed_optimizer=is_distributed)
    model = DistributedDataParallel(config, reduction, model)
    settings = OptimizerConfig(
        **precision,
        lr=0.01,
        clip_grad=0.5,
        use_distributed_optimizer=is_distributed,
        initial_loss_scale=1024,
        min_loss_scale=1,
    )
    optimizer = get_megatron_optimizer(settings, [model])
    config.grad_scale_func = optimizer.scale_loss
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())

    def forward(_, model):
        tokens = torch.randint(32, (4, 8), generator=generator)
        mask = torch.ones(1, 1, 8, 8).triu(1).bool()
        losses = model(tokens, torch.arange(8).expand(4, 8), mask, labels=(tokens + 1) % 32)
        return losses, lambda losses: (losses.mean(), {})

    norms = []
    for _ in range(STEPS):
        if "not_cleared" not in case:
            model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=None,
            model=model,
            num_microbatches=2,
            seq_length=8,
            micro_batch_size=4,
        )
        norms.append(optimizer.step()[1])
    (folder / f"norms{rank}.json").write_text(json.dumps(norms))
    return model.parameters()


if __name__ == "__main__":
    for job in sys.argv[2:]:
        (world, layout), case, folder = LAYOUTS[job.split("/")[0]], job.split("/")[1], Path(sys.argv[1], job)
        on_ranks(folder, world, case.split("+"), partial(train, folder, case, **layout))
