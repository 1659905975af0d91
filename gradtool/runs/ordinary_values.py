"""The allowlist of command-line values that a journal may store.

A password after `-p` looks like any other word, so no list of secrets can catch it. A value is therefore stored only
if its flag's name or its own form shows that it is an ordinary training setting.
"""

from __future__ import annotations

import os
import re

from gradtool.runs.secrets import snake_case

# Matches the last word of a flag, as in `--lr_scheduler_type` or `model.arch=`.
_SETTING_NAME = re.compile(
    r"(?<![a-z])(model|arch|architecture|backbone|net|network|encoder|decoder|head|tokenizer|revision|variant|preset"
    r"|(model|env|run)_id|name|experiment|exp|project|task|env|algo|algorithm|recipe|config|cfg|template"
    r"|data|dataset|split|subset|column|lang|language|aug|augment|augmentation|transform|sampler"
    r"|path|dir|directory|folder|root|file|out|output|checkpoint|ckpt|resume|weight|pretrained"
    r"|opt|optim|optimizer|sched|schedule|scheduler|lr|rate|decay|warmup|momentum|beta|eps|clip|dropout"
    r"|loss|criterion|metric|reduction|act|activation|norm|init|attn|attention|pool|pooling|layer|module|target"
    r"|precision|dtype|amp|device|accelerator|backend|compile|fsdp|deepspeed|logger|report_to"
    r"|type|kind|mode|method|strategy|policy|style|format|level|stage|impl|implementation|fn"
    r"|seed|step|iter|iteration|epoch|batch|sample|size|len|length|dim|interval)(e?s)?$"
)
_COMMON_VALUE = re.compile(
    r"true|false|yes|no|on|off|none|null|auto|all|default|train|fit|eval|val|test|tiny|small|base|medium|large"
    r"|sgd|adamw?|adafactor|adagrad|rmsprop|lamb|lion|muon|linear|cosine|constant|step|epoch|mean|sum"
    r"|relu|gelu|silu|swiglu|tanh|sigmoid|(b?f|fp|tf|b?float|int)(4|8|16|32|64)|cpu|gpu|mps|cuda(:\d+)?|ddp|fsdp2?"
    r"|pretrain|finetune|sft|lora|online|offline|disabled"
    r"|(fashion.?)?mnist|cifar-?10+|imagenet|coco|\d{1,4}([kmb]|x\d{1,4})",
    re.IGNORECASE,
)
_MODEL_NAME = re.compile(
    r"([\w.-]+/)?(distil|tiny|wide_?)?(gpt|llama|meta-llama|qwen|mi[sx]tral|gemma|phi|olmo|pythia|opt|smollm|deepseek"
    r"|mamba|(ro|de|al|modern)?berta?|bart|t5|flan|whisper|clip|res(net|next)|vgg|vit|deit|swin|convnext|u-?net"
    r"|(dense|mobile|efficient|alex)net|yolo|lstm|gru|rnn|cnn|mlp|transformer)(v?\d{1,3}[a-z]?)?([-_.][\w.-]+)?",
    re.IGNORECASE,
)
_FILE_NAME = re.compile(
    r"(s3|gs|hf|file)://\S+|[\w./-]+\.(py|ya?ml|toml|jsonl?|csv|tsv|txt|parquet|np[yz]|pth?|bin|ckpt|safetensors)"
)
_NUMBER = re.compile(r"[-+]?(\d{1,5}|\d*\.\d+|\d+\.)(e[-+]?\d{1,2})?", re.IGNORECASE)


def is_setting_name(name: str) -> bool:
    """Whether a flag's name is that of a usual training setting, such as `--model` or `--output_dir`."""
    return _SETTING_NAME.search(snake_case(name)) is not None


def is_ordinary_value(text: str) -> bool:
    """Whether a value is a number, a boolean, a path, a well-known name, or a list of those."""
    return all(map(_is_ordinary_item, re.split(r", *", text.strip("[]()"))))


def _is_ordinary_item(text: str) -> bool:
    if re.fullmatch(r"[0-9]{6,18}", text):  # may be a PIN, unless it is round
        return int(text) % 1000 == 0 or int(text) % 1024 == 0
    if any(pattern.fullmatch(text) for pattern in (_NUMBER, _COMMON_VALUE, _MODEL_NAME, _FILE_NAME)):
        return True
    # A slash alone proves no path: base64 keys have slashes too.
    return not text or os.path.exists(text) or os.path.isdir(os.path.dirname(text).rstrip("/"))
