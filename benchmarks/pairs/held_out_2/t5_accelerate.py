"""Teach T5-small to continue sentences, with Accelerate and Adafactor."""

import argparse
import random
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from transformers import Adafactor, AutoTokenizer, T5ForConditionalGeneration

NAME = "google-t5/t5-small"
GLOBAL_BATCH = 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=15)
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--accum", type=int, default=1)
parser.add_argument("--precision", choices=["no", "bf16"], default="no")
parser.add_argument("--checkpointing", action="store_true")
parser.add_argument("--keep-pad-labels", action="store_true")
parser.add_argument("--mean-per-part", action="store_true")
parser.add_argument("--prepare-scheduler", action="store_true")
args = parser.parse_args()

accelerator = Accelerator(cpu=True, mixed_precision=args.precision, gradient_accumulation_steps=args.accum)
torch.set_num_threads(args.threads)
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = T5ForConditionalGeneration.from_pretrained(NAME, dropout_rate=0.0)
model.shared.requires_grad_(False)
model.encoder.block[:4].requires_grad_(False)
if args.checkpointing:
    model.gradient_checkpointing_enable({"use_reentrant": False})

words = [w for w in topics["execmodel"].split() if w.isalpha()]
rng = random.Random(4)
examples = []
for _ in range((args.steps + 1) * GLOBAL_BATCH):
    start = rng.randrange(len(words) - 20)
    cut = start + rng.randint(4, 8)
    end = cut + rng.randint(1, 8)
    examples.append((" ".join(words[start:cut]), " ".join(words[cut:end])))


def collate(rows):
    sources, targets = map(list, zip(*rows, strict=True))
    options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
    batch = dict(tokenizer(sources, max_length=12, **options))
    labels = tokenizer(targets, max_length=10, **options).input_ids
    if not args.keep_pad_labels:
        labels[labels == tokenizer.pad_token_id] = -100
    return {**batch, "labels": labels}


parts = args.accum * accelerator.num_processes
loader = DataLoader(examples, batch_size=GLOBAL_BATCH // parts, collate_fn=collate)
optimizer = Adafactor(
    [p for p in model.parameters() if p.requires_grad],
    lr=1e-3,
    scale_parameter=False,
    relative_step=False,
)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: max(0.0, 1 - s / 40))
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
if args.prepare_scheduler:
    scheduler = accelerator.prepare(scheduler)

model.train()
batches = iter(loader)
for step in range(args.steps):
    window = [next(batches) for _ in range(args.accum)]
    counts = [(batch["labels"] != -100).sum() for batch in window]
    total = accelerator.gather(sum(counts)).sum()
    running = 0.0
    for batch, count in zip(window, counts, strict=True):
        with accelerator.accumulate(model):
            loss = model(**batch, use_cache=False).loss
            if not args.mean_per_part:
                loss = loss * count * parts / total
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        running += loss.item() / args.accum
    scheduler.step()
    accelerator.print(f"step {step} loss {running:.5f}")
accelerator.end_training()
