"""Fine-tune MiniLM as a token classifier on made-up sentences with the Hugging Face Trainer."""

import random
from dataclasses import dataclass

from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = [
    ["the", "met", "in", "visited", "and", "left", "for", "today"],
    ["anna", "oyelaran", "peter", "krzysztof", "maria"],
    ["paris", "ouagadougou", "berlin", "tiruchirappalli", "lima"],
]


@dataclass
class Options:
    attn: str = "eager"
    layer_norm_eps: float = 1e-12
    label_all_tokens: bool = False
    no_attention_mask: bool = False
    bf16: bool = False
    gradient_checkpointing: bool = False
    max_grad_norm: float = 1.0
    lr_scheduler_type: str = "linear"


class PrintLogs(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **kwargs):
        if "loss" in logs:
            print(f"step {state.global_step} loss {logs['loss']:.8f} grad_norm {logs['grad_norm']:.8f}")


def sentences(tokenizer, label_all_tokens):
    rng = random.Random(2)
    rows = []
    for _ in range(48):
        tags = rng.choices(range(3), weights=[3, 1, 1], k=rng.randint(4, 8))
        encoded = tokenizer([rng.choice(WORDS[tag]) for tag in tags], is_split_into_words=True)
        labels, previous = [], None
        for word in encoded.word_ids():
            labelled = word is not None and (label_all_tokens or word != previous)
            labels.append(tags[word] if labelled else -100)
            previous = word
        rows.append({**encoded, "labels": labels})
    return rows


def main():
    (opts,) = HfArgumentParser(Options).parse_args_into_dataclasses()
    set_seed(7)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForTokenClassification.from_pretrained(
        MODEL,
        num_labels=3,
        attn_implementation=opts.attn,
        layer_norm_eps=opts.layer_norm_eps,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    pad = DataCollatorForTokenClassification(tokenizer)

    def collate(rows):
        batch = pad(rows)
        if opts.no_attention_mask:
            batch["attention_mask"].fill_(1)
        return batch

    args = TrainingArguments(
        output_dir="out",
        max_steps=12,
        per_device_train_batch_size=4,
        learning_rate=1e-4,
        warmup_steps=3,
        lr_scheduler_type=opts.lr_scheduler_type,
        max_grad_norm=opts.max_grad_norm,
        bf16=opts.bf16,
        gradient_checkpointing=opts.gradient_checkpointing,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        seed=7,
    )
    data = sentences(tokenizer, opts.label_all_tokens)
    Trainer(model, args, data_collator=collate, train_dataset=data, callbacks=[PrintLogs()]).train()


if __name__ == "__main__":
    main()
