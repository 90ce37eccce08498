"""Text encoders in llama.cpp's names and conventions, put back as ComfyUI knows them."""

from __future__ import annotations

from typing import Any

import torch

from .diffusers_names import renamed
from .errors import BadFile
from .state import Value, as_dense, concatenate, take_rows
from .tokenizers import sentencepiece_model, tekken_model

_T5 = {
    r"^token_embd": "shared",
    r"^enc\.output_norm": "encoder.final_layer_norm",
    r"^enc\.blk\.": "encoder.block.",
    r"\.attn_([qkvo])\.": r".layer.0.SelfAttention.\1.",
    r"\.attn_rel_b\.": ".layer.0.SelfAttention.relative_attention_bias.",
    r"\.attn_norm\.": ".layer.0.layer_norm.",
    r"\.ffn_gate\.": ".layer.1.DenseReluDense.wi_0.",
    r"\.ffn_up\.": ".layer.1.DenseReluDense.wi_1.",
    r"\.ffn_down\.": ".layer.1.DenseReluDense.wo.",
    r"\.ffn_norm\.": ".layer.1.layer_norm.",
}
_FEED_FORWARD = {r"\.ffn_(gate|up|down)\.": r".mlp.\1_proj."}
_DECODER = _FEED_FORWARD | {
    r"^token_embd": "model.embed_tokens",
    r"^output_norm": "model.norm",
    r"^output\.": "lm_head.",
    r"^blk\.": "model.layers.",
    r"\.attn_([qkv])\.": r".self_attn.\1_proj.",
    r"\.attn_([qk])_norm\.": r".self_attn.\1_norm.",
    r"\.attn_output\.": ".self_attn.o_proj.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
}
_VISION = _FEED_FORWARD | {
    r"^mm\.": "visual.merger.mlp.",
    r"^v\.post_ln\.": "visual.merger.ln_q.",
    r"^v\.patch_embd\.": "visual.patch_embed.proj.",
    r"^v\.blk\.": "visual.blocks.",
    r"\.attn_qkv\.": ".attn.qkv.",
    r"\.attn_out\.": ".attn.proj.",
    r"\.ln([12])\.": r".norm\1.",
}
_DECODERS = ("llama", "qwen2", "qwen2vl", "qwen3")
_MISTRAL_VOCABULARY = 131072
SUPPORTED = "Dyno opens T5, UMT5, Qwen3, Qwen2.5-VL and Llama as GGUF. For this one use a safetensors file."


def is_vision_tower(values: dict[str, Value]) -> bool:
    return "v.patch_embd.weight" in values


def _vision_tower(values: dict[str, Value]) -> dict[str, Value]:
    if "v.blk.0.ffn_gate.weight" not in values or "v.patch_embd.weight.1" not in values:
        raise BadFile("is an mmproj file, but not Qwen2.5-VL's", SUPPORTED)
    frames = [as_dense(values.pop(name)) for name in ("v.patch_embd.weight", "v.patch_embd.weight.1")]
    values["v.patch_embd.weight"] = torch.stack(frames, dim=2)
    for name in [name for name in values if ".attn_q." in name]:
        parts = [values.pop(name.replace(".attn_q.", f".attn_{part}.")) for part in "qkv"]
        values[name.replace(".attn_q.", ".attn_qkv.")] = concatenate(parts)
    return {renamed(name, _VISION): value for name, value in values.items()}


def _halves_apart(value: Value, heads: int) -> Value:
    """llama.cpp interleaves the two halves of each head, to suit its rotary embedding."""
    if not value.shape or not value.shape[0] or value.shape[0] % (2 * heads):
        raise BadFile(f"is damaged: its {heads} attention heads do not fit a tensor of the shape {list(value.shape)}")
    return take_rows(value, torch.arange(value.shape[0]).view(heads, -1, 2).transpose(1, 2).reshape(-1))


def _decoder(values: dict[str, Value], metadata: dict[str, Any]) -> dict[str, Value]:
    # Tensors cannot tell these apart: Llama's and Qwen's have the same names, in a different order inside.
    architecture = str(metadata.get("general.architecture"))
    if architecture not in _DECODERS:
        raise BadFile(f'is a text encoder of the kind "{architecture[:40]}"', SUPPORTED)
    if architecture == "llama":
        heads = metadata.get("llama.attention.head_count")
        counts: dict[str, Any] = {".attn_q.": heads, ".attn_k.": metadata.get("llama.attention.head_count_kv", heads)}
        if not all(type(count) is int and count > 0 for count in counts.values()):
            raise BadFile("does not say how many attention heads it has", "Convert it again with llama.cpp.")
        for name, value in values.items():
            for count in (count for part, count in counts.items() if part in name):
                values[name] = _halves_apart(value, count)
        if values["token_embd.weight"].shape[0] == _MISTRAL_VOCABULARY:
            values["tekken_model"] = tekken_model(metadata)
    return {renamed(name, _DECODER): value for name, value in values.items()}


def to_comfy(values: dict[str, Value], metadata: dict[str, Any]) -> dict[str, Value]:
    if is_vision_tower(values):
        return _vision_tower(values)
    if "token_embd.weight" not in values:
        return values  # converted with its original names
    if "enc.blk.0.attn_q.weight" not in values:
        return _decoder(values, metadata)
    # UMT5 has a position bias in every block, and ComfyUI ships no tokenizer for it.
    if "enc.blk.1.attn_rel_b.weight" in values:
        values["spiece_model"] = sentencepiece_model(metadata)
    return {renamed(name, _T5): value for name, value in values.items() if not name.startswith("dec.")}
