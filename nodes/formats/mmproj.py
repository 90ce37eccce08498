"""llama.cpp keeps an encoder's vision tower in a file of its own. This puts one back under ComfyUI's names."""

from __future__ import annotations

import re

import torch
from comfy.text_encoders.qwen3vl import QWEN3VL_CONFIGS, QWEN3VL_VISION
from torch import Tensor

from .diffusers_names import renamed
from .errors import BadFile
from .state import Value, as_dense, concatenate

PREFIXES = ("visual.", "vision_model.", "multi_modal_projector.")

_QWEN = {
    r"^v\.patch_embd\.": "visual.patch_embed.proj.",
    r"^v\.blk\.": "visual.blocks.",
    r"\.attn_qkv\.": ".attn.qkv.",
    r"\.attn_out\.": ".attn.proj.",
    r"\.ln([12])\.": r".norm\1.",
}
_QWEN_2 = _QWEN | {
    r"\.ffn_(gate|up|down)\.": r".mlp.\1_proj.",
    r"^mm\.": "visual.merger.mlp.",
    r"^v\.post_ln\.": "visual.merger.ln_q.",
}
_QWEN_3 = _QWEN | {
    r"\.ffn_up\.": ".mlp.linear_fc1.",
    r"\.ffn_down\.": ".mlp.linear_fc2.",
    r"^mm\.0\.": "visual.merger.linear_fc1.",
    r"^mm\.2\.": "visual.merger.linear_fc2.",
    r"^v\.post_ln\.": "visual.merger.norm.",
    r"^v\.position_embd\.": "visual.pos_embed.",
    r"\.fc([12])\.": r".linear_fc\1.",
}
_GEMMA = {
    r"^mm\.input_projection\.weight": "multi_modal_projector.mm_input_projection_weight",
    r"^mm\.soft_emb_norm\.": "multi_modal_projector.mm_soft_emb_norm.",
    r"^v\.(patch|position)_embd\.": r"vision_model.embeddings.\1_embedding.",
    r"^v\.post_ln\.": "vision_model.post_layernorm.",
    r"^v\.blk\.": "vision_model.encoder.layers.",
    r"\.attn_(q|k|v|out)\.": r".self_attn.\1_proj.",
    r"\.ln([12])\.": r".layer_norm\1.",
}


def is_mmproj(values: dict[str, Value]) -> bool:
    return "v.patch_embd.weight" in values


def _qwen(values: dict[str, Value]) -> dict[str, Value]:
    frames = [as_dense(values.pop(name)) for name in ("v.patch_embd.weight", "v.patch_embd.weight.1")]
    values["v.patch_embd.weight"] = torch.stack(frames, dim=2)
    for name in [name for name in values if ".attn_q." in name]:
        parts = [values.pop(part, None) for part in (name.replace(".attn_q.", f".attn_{x}.") for x in "qkv")]
        values[name.replace(".attn_q.", ".attn_qkv.")] = concatenate([part for part in parts if part is not None])
    # DeepStack's mergers are numbered by the block that feeds each, and ComfyUI's in order.
    taps = sorted({int(match[1]) for name in values if (match := re.match(r"v\.deepstack\.(\d+)\.", name))})
    mergers = {rf"^v\.deepstack\.{tap}\.": f"visual.deepstack_merger_list.{i}." for i, tap in enumerate(taps)}
    rules = _QWEN_3 | mergers if taps else _QWEN_2
    return {renamed(name, rules): value for name, value in values.items()}


def _gemma(values: dict[str, Value]) -> dict[str, Value]:
    values["mm.soft_emb_norm.weight"] = as_dense(values["mm.soft_emb_norm.weight"]).float() - 1
    up = values.get("v.blk.0.ffn_up.weight")
    swapped = up is not None and up.shape[0] < up.shape[-1]  # as in the first of these files
    rules = _GEMMA | {r"\.ffn_up\.": f".mlp.fc{1 + swapped}.", r"\.ffn_down\.": f".mlp.fc{2 - swapped}."}
    return {renamed(name, rules): value for name, value in values.items()}


def to_comfy(values: dict[str, Value]) -> dict[str, Value]:
    if "mm.soft_emb_norm.weight" in values:
        return _gemma(values)
    if "v.patch_embd.weight.1" in values and any(".ffn_gate." in name or ".deepstack." in name for name in values):
        return _qwen(values)
    raise BadFile("is an mmproj file, but not that of Qwen2.5-VL, Qwen3-VL or Gemma 3", "Leave it out.")


def _qwen3vl_size(width: int) -> str | None:
    return next((size for size, config in QWEN3VL_CONFIGS.items() if config().hidden_size == width), None)


def qwen3vl_stand_ins(width: int) -> dict[str, Value]:
    """ComfyUI tells Qwen3-VL from Qwen3, which it runs differently, by two tensors of the tower."""
    if (size := _qwen3vl_size(width)) is None:
        raise BadFile(f"is a Qwen3-VL of width {width}, which this ComfyUI does not know", "Use another size of it.")
    merged, prefix = 4 * QWEN3VL_VISION[size]["hidden_size"], "" if size == "qwen3vl_32b" else "model."
    return {
        f"{prefix}visual.deepstack_merger_list.0.norm.weight": torch.zeros(merged),
        f"{prefix}visual.merger.linear_fc2.weight": torch.zeros(()).expand(width, merged),
    }


def attach(tower: dict[str, Tensor], encoder: dict[str, Tensor]) -> bool:
    """Adds the tower to the encoder, if it is of the right family."""
    telltale = "visual.deepstack_merger_list.0.norm.weight"
    if telltale in tower:
        prefix = next((prefix for prefix in ("model.", "") if prefix + telltale in encoder), None)
    elif "visual.merger.ln_q.weight" in tower:
        prefix = "" if "model.layers.0.self_attn.k_proj.bias" in encoder else None
    else:
        gemma_3 = {"model.layers.0.post_feedforward_layernorm.weight", "model.layers.0.self_attn.q_norm.weight"}
        prefix = "" if gemma_3 <= encoder.keys() else None
    if prefix is not None:
        encoder |= {prefix + name: tensor for name, tensor in tower.items()}
    return prefix is not None
