"""Classifies each part of a dotted name, such as `q_proj`, and orders sibling modules as the forward pass does."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import lru_cache

# In forward order. A part gets the first kind that matches it in full, in lower case, without its trailing number.
_KINDS = {
    "weight": r"weight|kernel|gamma|scale|in_proj_weight|(weight|bias)_[ih][hr]_l\d*(_reverse)?",
    "bias": r"bias|beta|in_proj_bias",
    "table": r"wte|shared|tok|(tok|token|word|src|tgt|input)s?_?emb\w*|emb|embed(ding)?s?|embed_(tokens|in)",
    "input": r"wpe|pos|\w*emb(?!ed_out)\w*|\w*(cls|class|mask)_token|stem|conv_proj|inp(ut)?(_layer|_proj)?",
    "first_norm": r"(input|pre|attn|attention)_?(layer_?)?norm|layernorm_before|ln_(pre|attn)|pre_layrnorm",
    "query": r"q|wq|query|q_(proj|lin)|to_q|(to_)?qkv(_proj)?|c_attn|query_key_value|in_proj|attn_in|self",
    "key": r"k|wk|key|k_(proj|lin)|to_k",
    "value": r"v|wv|value|v_(proj|lin)|to_v",
    "inner_norm": r"[qk]_(layer)?norm",
    "position_bias": r"rel(ative)?_\w*bias\w*",
    "attention": r"(self_?)?att(n|ention)?|mha|sa|mixer",
    "second_norm": r"post_attention_layernorm|layernorm_after|(ffn?|mlp)_norm|(self_attn|sa)_layer_norm",
    "cross_attention": r"cross_?att\w*|encdecattention|encoder_attn|multihead_attn",
    "conv": r"conv|features|backbone",
    "encoder": r"enc(oder)?",
    "body": r"h|(res)?blocks?|layers?|stages?|model|transformer|bert|roberta|vit|net|body|trunk|lstm|gru|rnn",
    "decoder": r"dec(oder)?",
    "gate": r"gate(_proj)?|router",
    "expand": r"c_fc|up(_proj)?|wi|dense_h_to_4h|intermediate|(fc|linear|ffn?|mlp)_in",
    "mlp": r"mlp|ffn?|ffwd|feed_?forward|densereludense|experts|hidden",
    "dense": r"fc|linear|lin|dense|l|w",
    "contract": r"c_proj|o|wo|(o|out|down)_(proj|lin)|down|proj|to_out|dense_4h_to_h|downsample|shortcut",
    "norm": r"(final_|output_)?((layer|batch|rms|group)_?)?norm(_f)?|ln(_?f|_final|_post)?|[bg]?n|final_ln",
    "pooler": r"pooler|pre_classifier",
    "head": r"\w*heads?|classifier|cls|score|logits|readout|out(put)?(_layer)?|\w+_out(puts)?",
}
_ATTENTION_OUTPUT = re.compile(r"w?o|(attn?_|o_|out_)?proj|(attn?_)?out")
_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _KINDS.items()}
_POSITIONS = {kind: float(place) for place, kind in enumerate(_KINDS)}
_NUMBERED = re.compile(r"(.*?)_?(\d{0,9})(?:_reverse)?", re.DOTALL)


@lru_cache(maxsize=4096)
def kind_of(part: str) -> tuple[str | None, int]:
    """The part's kind, or None if the name is not a common one, and its trailing number, or -1."""
    match = _NUMBERED.fullmatch(part.lower())
    assert match is not None
    stem, number = match[1], int(match[2] or -1)
    if not stem:
        return "body", number
    if stem.startswith("unemb"):
        return "head", number
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.fullmatch(stem)), None), number


def places(siblings: Collection[str]) -> dict[str, tuple[float, int, int]]:
    """A sort key for each child of one module, which puts the children in the order of the forward pass."""
    kinds = {part: kind_of(part) for part in siblings}
    present = {kind for kind, _ in kinds.values()}
    numbered = set(kinds.values())
    keys = {}
    for part, (kind, number) in kinds.items():
        if kind == "norm":
            keys[part] = _norm_key(number, present, numbered, post_norm="linear1" in siblings)
        elif "query" in present and _ATTENTION_OUTPUT.fullmatch(part):
            keys[part] = (_POSITIONS["attention"], number, 0)
        elif kind == "expand" and part.endswith("_in") and "body" in present:
            keys[part] = (_POSITIONS["input"], number, 0)
        elif kind == "dense" and number < 0 and "body" in present:
            keys[part] = (_POSITIONS["head"], number, 0)
        else:
            keys[part] = (_POSITIONS[kind or "body"], number, 0)
    return keys


def _norm_key(
    number: int, present: set[str | None], numbered: set[tuple[str | None, int]], post_norm: bool
) -> tuple[float, int, int]:
    """The sort key of a norm layer. Its name does not show its position, so its siblings decide."""
    usual = ("query" if "query" in present else "attention", "cross_attention")
    sublayers: list[str] = [kind for kind in usual if kind in present]
    if sublayers and number > 0:
        if post_norm:  # nn.TransformerEncoderLayer: by default each norm follows its sublayer
            return _POSITIONS[[*sublayers, "dense"][min(number - 1, len(sublayers))]] + 0.5, number, 0
        return _POSITIONS[[*sublayers, "gate"][min(number - 1, len(sublayers))]] - 0.5, number, 0
    for kind in ("conv", "dense", "body"):
        if number >= 0 and (kind, number) in numbered:
            return _POSITIONS[kind], number, 1
    if present - {"norm"} in ({"attention"}, {"cross_attention"}, {"mlp"}):  # T5: a norm, then one sublayer
        return _POSITIONS["first_norm"], number, 0
    return _POSITIONS["norm"], number, 0


def is_table(name: str) -> bool:
    """Whether the name is that of an embedding table, whose rows are indexed by ids."""
    return any(kind_of(part)[0] in ("table", "input") for part in name.split(".")[-2:]) and not is_norm(name)


def is_position_embedding(name: str) -> bool:
    return is_table(name) and re.search(r"(?i)wpe|(?<![a-z])pos", ".".join(name.split(".")[-2:])) is not None


def is_norm(name: str) -> bool:
    return any((kind_of(part)[0] or "").endswith("norm") for part in name.split(".")[-2:-1])


def layer_of(name: str) -> str:
    """The module that holds the tensor. Each level of a stacked RNN is a layer of its own."""
    module, _, leaf = name.rpartition(".")
    kind, number = kind_of(leaf)
    if kind not in ("weight", "bias"):
        return name
    return module if number < 0 else f"{module}.l{number}"


def block_of(name: str) -> str:
    """The numbered block that holds the tensor, or else the module above its layer."""
    parts = name.split(".")
    numbered = next((at for at, part in enumerate(parts) if part.isdigit()), None)
    return ".".join(parts[:-2] if numbered is None else parts[: numbered + 1])


def is_adapter_input(name: str) -> bool:
    """Whether the tensor is LoRA's randomly initialised matrix, whose gradient is 0 while the other is 0."""
    return re.search(r"(?i)lora_?(a|down|embedding_b)(\.|$)|lora\.down", name) is not None
