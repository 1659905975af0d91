"""Fine-tune all the weights of a shortened DistilGPT2 with the Hugging Face Trainer."""

import argparse
import os
import random
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

NAME = "distilbert/distilgpt2"


class StopAfter(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            control.should_save = True
            control.should_training_stop = True


def build_dataset(tokenizer, size):
    rng = random.Random(11)
    words = [w for w in topics["specialnames"].split() if w.isalpha()]
    rows = []
    for _ in range(size):
        start = rng.randrange(len(words) - 20)
        text = " ".join(words[start : start + rng.randint(3, 14)])
        ids = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
        rows.append({"input_ids": ids, "attention_mask": [1] * len(ids)})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--accum", type=int, default=1)
    parser.add_argument("--attention", default="sdpa")
    parser.add_argument("--collator", choices=["seq2seq", "lm"], default="seq2seq")
    parser.add_argument("--adam-epsilon", type=float, default=1e-8)
    parser.add_argument("--local-token-count", action="store_true")
    parser.add_argument("--stop-after", type=int)
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--ignore-data-skip", action="store_true")
    cli = parser.parse_args()

    set_seed(42)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(
        NAME,
        n_layer=2,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        use_cache=False,
        attn_implementation=cli.attention,
    )
    dataset = build_dataset(tokenizer, 96)
    if cli.collator == "lm":
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    else:
        dataset = [{**row, "labels": row["input_ids"]} for row in dataset]
        collator = DataCollatorForSeq2Seq(tokenizer)

    world = int(os.environ.get("WORLD_SIZE", "1"))
    args = TrainingArguments(
        output_dir="out",
        use_cpu=True,
        max_steps=cli.steps,
        per_device_train_batch_size=4 // (world * cli.accum),
        gradient_accumulation_steps=cli.accum,
        learning_rate=1e-4,
        warmup_steps=3,
        weight_decay=0.01,
        adam_epsilon=cli.adam_epsilon,
        average_tokens_across_devices=not cli.local_token_count,
        ignore_data_skip=cli.ignore_data_skip,
        ddp_backend="gloo" if world > 1 else None,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(
        model=model,
        args=args,
        train_dataset=dataset,
        data_collator=collator,
        callbacks=[StopAfter(cli.stop_after)],
    )
    torch.set_num_threads(cli.threads)
    trainer.train(resume_from_checkpoint=cli.resume or None)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
