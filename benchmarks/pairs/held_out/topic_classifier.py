"""Fine-tune MiniLM in a plain loop to tell which documentation topic a line comes from."""

import argparse
import random
from pydoc_data.topics import topics

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ["formatstrings", "debugger", "import", "try"]
STEPS, BATCH, WIDTH = 14, 4, 32


class Classifier(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.pool_padding = args.pool_padding
        self.encoder = AutoModel.from_pretrained(
            CHECKPOINT,
            add_pooling_layer=False,
            hidden_dropout_prob=args.dropout,
            attention_probs_dropout_prob=args.dropout,
        )
        self.head = nn.Linear(self.encoder.config.hidden_size, len(TOPICS))

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        if self.pool_padding:
            return self.head(states.mean(1))
        mask = attention_mask.unsqueeze(-1)
        return self.head((states * mask).sum(1) / mask.sum(1))


def get_args():
    parser = argparse.ArgumentParser()
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--micro-batches", type=int, default=1)
    parser.add_argument("--no-loss-scaling", action="store_true")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--max-tokens", type=int, default=WIDTH)
    parser.add_argument("--pool-padding", action="store_true")
    parser.add_argument("--freeze-layer", type=int)
    parser.add_argument("--gradient-checkpointing", action="store_true")
    parser.add_argument("--fused", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    return parser.parse_args()


def main():
    args = get_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(4)
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    examples = [
        (line.strip(), label)
        for label, topic in enumerate(TOPICS)
        for line in topics[topic].splitlines()
        if len(line.split()) > 5
    ]
    examples = random.Random(9).sample(examples, STEPS * BATCH)
    examples.sort(key=lambda example: len(tokenizer.tokenize(example[0])))  # short ones first

    model = Classifier(args).train()
    if args.gradient_checkpointing:
        model.encoder.gradient_checkpointing_enable({"use_reentrant": False})
    if args.freeze_layer is not None:
        model.encoder.encoder.layer[args.freeze_layer].requires_grad_(False)
    groups = [{"params": model.encoder.parameters()}, {"params": model.head.parameters(), "lr": 1e-3}]
    optimizer = torch.optim.AdamW(groups, lr=3e-5, fused=args.fused)
    loss_fn = nn.CrossEntropyLoss()

    size = BATCH // args.micro_batches
    for step in range(STEPS):
        running = 0.0
        for i in range(step * BATCH, (step + 1) * BATCH, size):
            texts, labels = zip(*examples[i : i + size], strict=True)
            encoded = tokenizer(list(texts), truncation=True, max_length=args.max_tokens)
            batch = tokenizer.pad(encoded, padding="max_length", max_length=WIDTH, return_tensors="pt")
            with torch.autocast("cpu", dtype=torch.bfloat16, enabled=args.bf16):
                loss = loss_fn(model(batch["input_ids"], batch["attention_mask"]), torch.tensor(labels))
            if not args.no_loss_scaling:
                loss = loss / args.micro_batches
            loss.backward()
            running += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step={step} loss={running:.6f}")


if __name__ == "__main__":
    main()
