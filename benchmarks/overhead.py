"""`python -m benchmarks.overhead [MODEL...]`: a healthy step under `gradtool run`, beside the bare one.

The two processes take turns step by step, so that a noisy spell hits both.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import count, takewhile

from benchmarks.timing import GRADTOOL

FEWEST_STEPS, WARM_UP, SECONDS = 40, 5, float(os.environ.get("GRADTOOL_BENCH_SECONDS", "180"))


def encoder():
    import torch

    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    return model, lambda: model(torch.randn(24, 64, 128)).mean(1).square().mean()


def cell():
    """A loop that calls a small module 100 times in each step."""
    import torch

    model = torch.nn.ModuleList([torch.nn.GRUCell(32, 64), torch.nn.Linear(64, 1)])

    def loss():
        hidden = torch.zeros(16, 64)
        for x in torch.randn(100, 16, 32):
            hidden = model[0](x, hidden)
        return model[1](hidden).square().mean()

    return model, loss


def language_model(*, lora=False):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(fan_in_fan_out=True))
    tokens = torch.randint(50_000, (2, 128))
    return model, lambda: model(input_ids=tokens, labels=tokens).loss


def resnet():
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train()
    return model, lambda: model(torch.randn(8, 3, 128, 128), labels=torch.arange(8)).loss


def gpt2_on_gpu(batch, length):
    """With random weights, in bf16 autocast."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        model, tokens = GPT2LMHeadModel(GPT2Config()).train(), torch.randint(50_000, (batch, length))

    def loss():
        with torch.autocast("cuda", torch.bfloat16):
            return model(input_ids=tokens, labels=tokens).loss

    return model, loss


MODELS = {
    "encoder": encoder,
    "cell": cell,
    "distilgpt2": language_model,
    "distilgpt2-lora": lambda: language_model(lora=True),
    "resnet-50": resnet,
}
GPU_MODELS = {"gpt2-cuda": lambda: gpt2_on_gpu(16, 1024), "gpt2-cuda-small": lambda: gpt2_on_gpu(4, 256)}
# The host queues a GPU's work ahead of it, and a wait after each step would hide what losing that lead costs.
GPU_STEPS_IN_A_TURN = 8


def step_on_request(name):
    import resource

    import torch

    torch.manual_seed(0)
    model, loss = (MODELS | GPU_MODELS)[name]()
    steps = GPU_STEPS_IN_A_TURN if name in GPU_MODELS else 1
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        if name in GPU_MODELS:
            torch.cuda.synchronize()
        seconds = (time.perf_counter() - start) / steps
        print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3, flush=True)


def compare(name, folder):
    script = [sys.executable, "-m", "benchmarks.overhead", "--step", name]
    # Else glibc moves its threshold as it goes, and the peak differs by several percent between two bare runs.
    environment = os.environ | {
        "MALLOC_MMAP_THRESHOLD_": str(4 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    processes = [
        subprocess.Popen(command, text=True, env=environment, **pipes)
        for command in (script, [*GRADTOOL, "run", "-o", folder, "--", *script])
    ]
    steps = {process: [] for process in processes}
    end = time.monotonic() + SECONDS
    for turn in takewhile(lambda turn: turn < WARM_UP + FEWEST_STEPS or time.monotonic() < end, count()):
        for process in processes[:: 1 if turn % 2 else -1]:
            print(file=process.stdin, flush=True)
            steps[process].append([float(word) for word in process.stdout.readline().split()])
    for process in processes:
        process.communicate()
    bare, recorded = (steps[process][WARM_UP:] for process in processes)
    ratios = [ours[0] / theirs[0] for ours, theirs in zip(recorded, bare, strict=True)]
    low, middle, high = (ratio - 1 for ratio in statistics.quantiles(ratios))
    step = statistics.median(seconds for seconds, _ in bare)
    print(
        f"{name:16} {len(ratios):4} steps of {step * 1e3:5.0f} ms {middle:+6.1%} "
        f"(quartiles {low:+.1%}, {high:+.1%}); peak {bare[-1][1]:5.0f} MB {recorded[-1][1] / bare[-1][1] - 1:+6.1%}",
        flush=True,
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--step"]:
        step_on_request(sys.argv[2])
    else:
        for model in sys.argv[1:] or MODELS:
            with tempfile.TemporaryDirectory() as scratch:
                compare(model, scratch)
