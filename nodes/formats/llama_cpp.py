"""Text encoders in llama.cpp's names and conventions, put back as ComfyUI knows them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from . import mmproj
from .diffusers_names import renamed
from .errors import BadFile
from .state import Value, as_dense, take_rows
from .tokenizers import gemma_model, sentencepiece_model, tekken_model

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
_DECODER = {
    r"\.ffn_(gate|up|down)\.": r".mlp.\1_proj.",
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
_GEMMA = {
    r"\.ffn_norm\.": ".pre_feedforward_layernorm.",
    r"\.post_attention_norm\.": ".post_attention_layernorm.",
    r"\.post_ffw_norm\.": ".post_feedforward_layernorm.",
}
_MISTRAL_VOCABULARY = 131072
_GEMMA_3_TOKENS, _GEMMA_3_ROWS = 262144, 262208
SUPPORTED = (
    "Dyno opens T5, UMT5, Llama, Mistral, Gemma 2 and 3, Qwen2.5-VL, Qwen3 and Qwen3-VL as GGUF. "
    "For this one use a safetensors file."
)


def _halves_apart(value: Value, heads: int) -> Value:
    """llama.cpp interleaves the two halves of each head, to suit its rotary embedding."""
    if not value.shape or not value.shape[0] or value.shape[0] % (2 * heads):
        raise BadFile(f"is damaged: its {heads} attention heads do not fit a tensor of the shape {list(value.shape)}")
    return take_rows(value, torch.arange(value.shape[0]).view(heads, -1, 2).transpose(1, 2).reshape(-1))


def _llama(values: dict[str, Value], metadata: dict[str, Any]) -> dict[str, Value]:
    setting = f"{metadata['general.architecture']}.attention.head_count"
    heads = metadata.get(setting)
    counts: dict[str, Any] = {".attn_q.": heads, ".attn_k.": metadata.get(f"{setting}_kv", heads)}
    if not all(type(count) is int and count > 0 for count in counts.values()):
        raise BadFile("does not say how many attention heads it has", "Convert it again with llama.cpp.")
    for name, value in values.items():
        for count in (count for part, count in counts.items() if part in name):
            values[name] = _halves_apart(value, count)
    if values["token_embd.weight"].shape[0] == _MISTRAL_VOCABULARY or metadata.get("tokenizer.ggml.pre") == "tekken":
        values["tekken_model"] = tekken_model(metadata)
    return values


def _gemma(values: dict[str, Value], metadata: dict[str, Any]) -> dict[str, Value]:
    for name, value in values.items():
        if name.endswith("norm.weight"):  # Gemma multiplies by 1 + weight, and llama.cpp stores that sum
            values[name] = as_dense(value).float() - 1
    if _GEMMA_3_TOKENS <= (rows := values["token_embd.weight"].shape[0]) < _GEMMA_3_ROWS:  # some drop the spare rows
        table = as_dense(values["token_embd.weight"], torch.float16)
        values["token_embd.weight"] = torch.nn.functional.pad(table, (0, 0, 0, _GEMMA_3_ROWS - rows))
    return {renamed(name, _GEMMA): value for name, value in values.items()} | {"spiece_model": gemma_model(metadata)}


def _qwen3vl(values: dict[str, Value], metadata: dict[str, Any]) -> dict[str, Value]:
    return values | mmproj.qwen3vl_stand_ins(values["token_embd.weight"].shape[1])


# By `general.architecture`. Tensors cannot tell them apart: Llama's and Qwen's differ only in the order of rows.
_DECODERS: dict[str, Callable[[dict[str, Value], dict[str, Any]], dict[str, Value]]] = {
    **dict.fromkeys(("llama", "mistral3"), _llama),
    **dict.fromkeys(("gemma2", "gemma3"), _gemma),
    **dict.fromkeys(("qwen2", "qwen2vl", "qwen3"), lambda values, _: values),
    "qwen3vl": _qwen3vl,
}


def _t5(values: dict[str, Value], metadata: dict[str, Any]) -> dict[str, Value]:
    # UMT5 has a position bias in every block, and ComfyUI ships no tokenizer for it.
    if "enc.blk.1.attn_rel_b.weight" in values:
        values["spiece_model"] = sentencepiece_model(metadata)
    rules = _T5 if "enc.blk.0.ffn_gate.weight" in values else _T5 | {r"\.wi_1\.": ".wi."}  # the first T5s have no gate
    return {renamed(name, rules): value for name, value in values.items() if not name.startswith("dec.")}


def to_comfy(values: dict[str, Value], metadata: dict[str, Any]) -> dict[str, Value]:
    if mmproj.is_mmproj(values):
        return mmproj.to_comfy(values)
    if not any(name.startswith(("token_embd.", "blk.", "enc.blk.")) for name in values):
        return values  # converted with its original names
    if "token_embd.weight" not in values or len(values["token_embd.weight"].shape) != 2:
        raise BadFile("is incomplete: it lacks the table token_embd.weight")
    if any(name.startswith("enc.blk.") for name in values):
        return _t5(values, metadata)
    if (architecture := str(metadata.get("general.architecture"))) not in _DECODERS:
        raise BadFile(f'is a text encoder of the kind "{architecture[:40]}"', SUPPORTED)
    return {renamed(name, _DECODER): value for name, value in _DECODERS[architecture](values, metadata).items()}
