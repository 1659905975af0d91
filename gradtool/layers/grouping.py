"""Groups tensors by block, by kind of layer, or by the first N parts of their dotted names.

A tensor's group depends only on its own name, so it is the same under any filter, on any rank and at any step.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Literal, TypeAlias

Grouping: TypeAlias = Literal["block", "kind"] | int

# The usual names of a layer's parameters and buffers. Any other tensor, such as `cls_token`, is a layer by itself.
_LEAF_TENSOR = re.compile(
    r"(weight|bias)(_\w+)?|kernel|gamma|beta|scale|embedding|[wbg]|running_(mean|var)|num_batches_tracked"
)
_WRAPPER = re.compile(r"base_layer|original_module|_orig_mod|_\w+_wrapped_module")
# After one of these comes the adapter's name, which is the user's choice.
_ADAPTER = re.compile(r"(lora|hada|lokr|oft|boft|vera|ia3|fourierft|hra|vblora)_\w+")
_STAGED = re.compile(r"(\w*_)?(res)?blocks|layers|resnets|attentions")  # Swin's `layers.0.blocks.1`
_NUMBERED_BLOCK = re.compile(r"\w*(layers?|blocks?|stages?|h)_?\d+", re.IGNORECASE)  # `layer3`, `block_3`
_BLOCK_LIST = re.compile(r"(\w*(layers?|blocks?|stages?)|h)(_?\d+)?", re.IGNORECASE)
_NORM = re.compile(r"\w*norm(?!al$)\w*|(\w+_)?(ln|bn|gn)(_\w+|f|\d*)", re.IGNORECASE)
# Names that are ambiguous without their parent's: GPT-2 has `attn.c_proj` and `mlp.c_proj`.
_AMBIGUOUS = re.compile(r"\d+|dense|linear|(c_)?proj(ection)?|conv(olution)?|out(put)?|net|layers?|block|fn")
_MOMENT = re.compile(r"(max_)?exp_avg\w*|momentum_buffer|square_avg")
_EXPERT = re.compile(r"(expert)_?\d+")


def group_of(name: str, by: Grouping) -> str:
    if isinstance(by, int):
        return ".".join(name.split(".")[:by])
    parameter, _, last = name.rpartition(".")
    if parameter and _MOMENT.fullmatch(last):  # moments differ in their units, so they are kept apart
        return f"{group_of(parameter, by)}.{last}"
    return _block(name) if by == "block" else _kind(name)


def grouped(names: Iterable[str], by: Grouping) -> dict[str, list[int]]:
    """The indices into `names` of each group's tensors. Groups are in order of first appearance."""
    groups: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        groups.setdefault(group_of(name, by), []).append(at)
    return groups


def _block(name: str) -> str:
    """The tensor's numbered block, such as `model.layers.3`, or else its layer, such as `lm_head`."""
    parts = name.split(".")
    return ".".join(parts[: _block_length(parts)] or _layer(parts)[0]) or name


def _block_length(parts: list[str]) -> int:
    """The number of leading name parts that make up the numbered block, or 0 if there is none."""
    ends = [at + 1 for at, part in enumerate(parts) if part.isdecimal()]
    end = ends[0] if ends else 0
    if end < 2 or not _BLOCK_LIST.fullmatch(parts[end - 2]):
        # That number may count a block's own layers, as in `layer_3.mlp.0`, or whole models, as in `0.auto_model`.
        numbered = [at + 1 for at, part in enumerate(parts[: end - 1]) if _NUMBERED_BLOCK.fullmatch(part)]
        if numbered or not ends:
            return max(numbered, default=0)
        end = next((later for previous, later in pairwise(ends) if _is_nested(parts, previous, later)), end)
    # In a stage of blocks, go one level deeper. Unlike a block's list of layers, its items have submodules.
    inner = end + 1 if end < len(parts) and _STAGED.fullmatch(parts[end]) else end
    return inner + 1 if inner + 2 < len(parts) and parts[inner].isdecimal() else end


def _is_nested(parts: list[str], previous: int, end: int) -> bool:
    """Whether a name has a block index inside a model index, as in `0.auto_model.encoder.layer.3.output.weight`."""
    return previous + 2 < end < len(parts) - 1 and bool(_BLOCK_LIST.fullmatch(parts[end - 2]))


def _layer(parts: list[str]) -> tuple[list[str], str | None]:
    """The layer's path without wrappers, and the adapter's name (such as `lora_A`) if the tensor belongs to one."""
    parts = [part for part in parts if not _is_wrapper(part)]
    for at, part in enumerate(parts):
        if part in ("modules_to_save", "parametrizations"):
            inside = parts[at + 2 :] if part == "modules_to_save" else []
            return _layer(parts[:at] + inside) if inside else (parts[:at], None)
        if _is_adapter(part):
            return parts[:at], part
    return parts[:-1] if len(parts) > 1 and _LEAF_TENSOR.fullmatch(parts[-1]) else parts, None


@lru_cache(maxsize=4096)
def _is_wrapper(part: str) -> bool:
    return bool(_WRAPPER.fullmatch(part))


@lru_cache(maxsize=4096)
def _is_adapter(part: str) -> bool:
    return bool(_ADAPTER.fullmatch(part))


def is_in_an_expert(name: str) -> bool:
    """Whether the tensor belongs to an expert of a mixture-of-experts layer."""
    return any(part == "experts" or _EXPERT.fullmatch(part) for part in name.split("."))


def _kind(name: str) -> str:
    """The layer's name without its block and expert, such as `q_proj`."""
    parts = name.split(".")
    path, adapter = _layer(parts)
    if adapter or not path:
        return adapter or name
    named = [part for part in path if not part.isdecimal()]
    if not named:  # a bare nn.Sequential
        return parts[-1]
    if _NORM.fullmatch(named[-1]):
        return "norm"
    block = _block_length(parts)
    inside = [
        _EXPERT.sub(r"\1", part)
        for at, part in enumerate(path[block:], block)
        if not (part.isdecimal() and path[at - 1].endswith("experts"))
    ]
    if not inside:  # a list of plain layers, as `features.3`
        return named[-1].rstrip("_0123456789") or name
    start = len(inside) - 1
    while start and _AMBIGUOUS.fullmatch(inside[start]):
        start -= 1
    return re.sub(r"(?<=_proj)_(weight|bias)$", "", ".".join(inside[start:]))
