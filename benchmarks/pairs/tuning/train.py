"""Trains one of several models. Each word after the model's name switches on a variant."""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("variants", nargs="*")
for flag, default in {
    "steps": 20,
    "accum": 1,
    "threads": 1,
    "seed": 0,
    "stop": 0,
    "eps": 1e-8,
    "decay": 0.01,
}.items():
    parser.add_argument(f"--{flag}", type=type(default), default=default)
args = parser.parse_args()
has = args.variants.__contains__
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.set_num_threads(args.threads)
torch.manual_seed(args.seed)
TEXT = torch.tensor(list(" ".join(topics.values()).encode("ascii", "ignore")))


def transformer():
    import transformers as hf

    attention = {"attn_implementation": "eager" if has("eager") else "sdpa"}
    if args.model == "distilgpt2":
        model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **attention)
    elif args.model == "t5":
        model = hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small", dropout_rate=0.0)
    elif args.model == "minilm":
        model = hf.AutoModelForMaskedLM.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", **attention)
    elif args.model == "llama":
        sizes = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 3,
            "num_attention_heads": 4,
        }
        config = hf.LlamaConfig(vocab_size=128, rms_norm_eps=1e-5 if has("norm_eps") else 1e-6, **sizes)
        model = hf.AutoModelForCausalLM.from_config(config, **attention)
    else:
        activation = "gelu" if has("exact_gelu") else "gelu_new"
        config = hf.GPT2Config(vocab_size=128, n_embd=64, n_layer=3, n_head=4, activation_function=activation)
        model = hf.AutoModelForCausalLM.from_config(config, **attention)
    if has("untied"):
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    if has("checkpoint"):
        model.gradient_checkpointing_enable({"use_reentrant": has("reentrant")})
    return model


def convnet():
    if args.model == "resnet":
        from transformers import AutoModelForImageClassification

        return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    norm = nn.BatchNorm2d if args.model == "cnn" else lambda width: nn.GroupNorm(4, width)
    layers = [
        one for a, b in [(3, 16), (16, 32), (32, 32)] for one in (nn.Conv2d(a, b, 3), norm(b), nn.ReLU(True))
    ]
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(800, 10))


def mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(768, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)
    )


is_text = args.model not in ("cnn", "groupnorm", "resnet", "mlp")
is_pretrained = args.model in ("distilgpt2", "t5", "minilm", "resnet")
bare = model = (transformer if is_text else mlp if args.model == "mlp" else convnet)().train()
for module in () if has("dropout") else model.modules():
    if isinstance(module, nn.Dropout):
        module.p = 0.0
if has("pure_bf16"):
    model.to(torch.bfloat16)
if has("channels_last"):
    model.to(memory_format=torch.channels_last)
if has("frozen"):
    next(model.parameters()).requires_grad_(False)
if has("compile"):
    model = torch.compile(model)
if has("fsdp"):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model)
elif world > 1 and not has("by_hand"):
    model = nn.parallel.DistributedDataParallel(model)
rate = 3e-5 if is_pretrained else 3e-3
if has("sgd"):
    optimizer = torch.optim.SGD(model.parameters(), 0.03, 0.9, nesterov=has("nesterov"))
else:
    options = {"eps": args.eps, "weight_decay": args.decay, "fused": has("fused") or None}
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95 if has("beta2") else 0.999), **options)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
scaler = torch.amp.GradScaler("cpu", 1024, enabled=has("scaler"))


def batch_at(step):
    generator = torch.Generator().manual_seed(1000 * args.seed + step + has("data_shift") * (step >= 7))
    size = 4 if is_pretrained else 16
    if not is_text:
        labels, side = torch.randint(10, (size,), generator=generator), 64 if is_pretrained else 16
        images = torch.randn(size, 3, side, side, generator=generator) + labels[:, None, None, None] / 5
        return images.flip(3) if has("flipped") else images, labels.roll(has("swapped_labels") * 1)
    starts, lengths = (
        torch.randint(*span, (size, 1), generator=generator) for span in [(len(TEXT) - 32,), (8, 33)]
    )
    tokens = TEXT[starts + torch.arange(32)].masked_fill(torch.arange(32) >= lengths, 1)
    return tokens, tokens.masked_fill(torch.arange(32) >= lengths, -100)


def loss_of(inputs, labels, whole):
    """This part's share of the whole batch's mean."""
    if not is_text:
        result = model(inputs.to(torch.bfloat16) if has("pure_bf16") else inputs)
        logits = getattr(result, "logits", result).float()
        return (
            F.cross_entropy(logits, labels, label_smoothing=0.02 * has("smoothing"))
            * len(labels)
            / len(whole)
        )
    mask = (labels != -100).long()
    if has("trimmed"):
        inputs, labels, mask = (one[:, : mask.sum(1).max()] for one in (inputs, labels, mask))
    more = {"decoder_input_ids": inputs} if args.model == "t5" else {}
    logits = model(input_ids=inputs, attention_mask=None if has("no_mask") else mask, **more).logits
    total = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten(), reduction="sum")
    if has("mean_of_means"):
        return total / (labels[:, 1:] != -100).sum() * len(labels) / len(whole)
    return total / (whole[:, 1:] != -100).sum()


first = 0
if has("resume"):
    state = torch.load("state.pt")
    first = state["step"]
    for name, part in {"model": bare, "optimizer": optimizer, "scheduler": scheduler}.items():
        if not has(f"lose_{name}"):
            part.load_state_dict(state[name])
for step in range(first, args.stop or args.steps):
    inputs, labels = batch_at(step - first * has("lose_data"))
    if has("eval_left_on") and step == 9:
        model.eval()
    for part in torch.arange(len(labels))[rank::world].chunk(args.accum):
        with torch.autocast(
            "cpu", torch.float16 if has("f16") else torch.bfloat16, has("bf16") or has("f16")
        ):
            loss = loss_of(inputs[part], labels[part], labels) * world
        scaler.scale(loss * args.accum if has("undivided") or has("divide_after") else loss).backward()
    for weight in model.parameters() if has("by_hand") or has("divide_after") else ():
        if world > 1:
            dist.all_reduce(weight.grad)
        weight.grad /= args.accum if has("divide_after") else 1 if has("summed") else world
    if not has("no_unscale"):
        scaler.unscale_(optimizer)
    if has("clip"):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step() if has("no_unscale") else scaler.step(optimizer)
    scaler.update(1024.0)
    if not has("not_cleared"):
        optimizer.zero_grad()
    if not has("no_scheduler"):
        scheduler.step()
    if has("clamped") and step >= 5:
        with torch.no_grad():
            list(model.parameters())[-2].clamp_(-0.1, 0.1)
if args.stop:
    parts = {"model": bare, "optimizer": optimizer, "scheduler": scheduler}
    torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": args.stop}, "state.pt")
if world > 1:
    dist.destroy_process_group()
