"""Fine-tune distilgpt2 with LoRA on the Python documentation under the Hugging Face Trainer."""

import argparse
import random
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

NAME = "distilbert/distilgpt2"


class Preempt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--accum", type=int, default=1)
    parser.add_argument("--attn", default="sdpa")
    parser.add_argument("--alpha", type=int, default=16)
    parser.add_argument("--weight-decay", type=float, default=0.0)
    parser.add_argument("--schedule", default="linear")
    parser.add_argument("--preempt-at", type=int)
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    set_seed(7)

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    lines = sorted({s.strip() for t in topics.values() for s in t.splitlines() if len(s.split()) > 5})
    lines = random.Random(1).sample(lines, 64)
    dataset = [dict(tokenizer(s, truncation=True, padding="max_length", max_length=16)) for s in lines]

    model = AutoModelForCausalLM.from_pretrained(
        NAME, attn_implementation=args.attn, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=args.alpha, target_modules=["c_attn"], fan_in_fan_out=True
    )
    Trainer(
        model=get_peft_model(model, lora),
        args=TrainingArguments(
            output_dir="lora-out",
            max_steps=12,
            per_device_train_batch_size=4 // args.accum,
            gradient_accumulation_steps=args.accum,
            learning_rate=5e-4,
            warmup_steps=3,
            lr_scheduler_type=args.schedule,
            weight_decay=args.weight_decay,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
            seed=7,
        ),
        train_dataset=dataset,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        callbacks=[Preempt(args.preempt_at)],
    ).train(resume_from_checkpoint=args.resume or None)


if __name__ == "__main__":
    main()
