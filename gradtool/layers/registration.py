"""The order in which well-known models register their parameters, which a safetensors file does not keep."""

from __future__ import annotations

from collections.abc import Collection

from gradtool.names import unwrapped

# Each family's module names, in the order in which siblings are registered. A model with any other name is not
# matched: those that have `out_proj`, for example, mostly register k and v before q.
_FAMILIES = (
    "embed_tokens layers self_attn q_proj k_proj v_proj o_proj q_norm k_norm mlp gate_proj up_proj down_proj "
    "input_layernorm post_attention_layernorm pre_feedforward_layernorm post_feedforward_layernorm norm lm_head score",
    "transformer wte wpe h ln_1 attn c_attn c_fc c_proj ln_2 mlp ln_f lm_head score",
    "bert embeddings word_embeddings position_embeddings token_type_embeddings encoder layer attention self query key "
    "value intermediate output dense LayerNorm pooler classifier",
    "distilbert embeddings word_embeddings position_embeddings LayerNorm transformer layer attention q_lin k_lin v_lin "
    "out_lin sa_layer_norm ffn lin1 lin2 output_layer_norm pre_classifier classifier",
)
_ANYWHERE = ("weight", "bias", "base_model", "model", "base_layer", "lora_A", "lora_B", "default")
# Gemma 2 registers the first of these last in transformers 4.46, and first in later releases.
_REORDERED = {"post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"}


def with_uncertain_order(names: Collection[str]) -> set[str]:
    """The names whose relative order depends on the version of transformers."""
    parts = {part for name in names for part in name.split(".")}
    return (
        {name for name in names if _REORDERED.intersection(name.split("."))} if parts >= _REORDERED else set()
    )


def registered_order(names: Collection[str]) -> list[str] | None:
    """The names in the order of `model.parameters()`, or None unless all belong to one known family."""
    paths = {name: unwrapped(name).split(".") for name in names}
    parts = {part for path in paths.values() for part in path if not part.isdecimal()}
    for family in _FAMILIES:
        places = {part: place for place, part in enumerate((*_ANYWHERE, *family.split()))}
        if parts <= places.keys():
            return sorted(
                names,
                key=lambda name: [places[part] if part in places else int(part) for part in paths[name]],
            )
    return None
