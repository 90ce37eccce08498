"""From diffusers' tensor names to ComfyUI's. The host's own converter cannot fuse packed weights, and
knows neither FLUX.2 nor Wan, so this applies the host's maps itself."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

import comfy.utils
import torch

from .state import Value, concatenate, take_rows

FLUX2 = {
    "time_guidance_embed.timestep_embedder.linear_1.weight": "time_in.in_layer.weight",
    "time_guidance_embed.timestep_embedder.linear_2.weight": "time_in.out_layer.weight",
    "time_guidance_embed.guidance_embedder.linear_1.weight": "guidance_in.in_layer.weight",
    "time_guidance_embed.guidance_embedder.linear_2.weight": "guidance_in.out_layer.weight",
    **{
        f"{name}.linear.weight": f"{name}.lin.weight"
        for name in ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
    },
}
_WAN = {
    r"^condition_embedder\.time_embedder\.linear_1": "time_embedding.0",
    r"^condition_embedder\.time_embedder\.linear_2": "time_embedding.2",
    r"^condition_embedder\.text_embedder\.linear_1": "text_embedding.0",
    r"^condition_embedder\.text_embedder\.linear_2": "text_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^condition_embedder\.image_embedder\.norm1": "img_emb.proj.0",
    r"^condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"^condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
    r"^condition_embedder\.image_embedder\.norm2": "img_emb.proj.4",
    r"^condition_embedder\.image_embedder\.pos_embed": "img_emb.emb_pos",
    r"^scale_shift_table": "head.modulation",
    r"^proj_out": "head.head",
    r"\.scale_shift_table": ".modulation",
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_([qkv])\.": r".\1.",
    r"\.to_out\.0\.": ".o.",
    r"\.add_([kv])_proj\.": r".\1_img.",
    r"\.norm_added_k\.": ".norm_k_img.",
    r"\.ffn\.net\.0\.proj\.": ".ffn.0.",
    r"\.ffn\.net\.2\.": ".ffn.2.",
    r"\.norm2\.": ".norm3.",
}


def renamed(name: str, rules: dict[str, str]) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def _name_map(values: dict[str, Value]) -> dict[str, Any]:
    """In the host's notation: a name, or (name, (axis, start, length) or None, [function])."""

    def depth(blocks: str) -> int:
        # Counts blocks that are already renamed too, since a Nunchaku file is converted in two passes.
        return 1 + max((int(m[1]) for name in values if (m := re.match(rf"{blocks}\.(\d+)\.", name))), default=-1)

    if "condition_embedder.time_proj.weight" in values and "patch_embedding.weight" in values:
        return {name: renamed(name, _WAN) for name in values}
    if "joint_transformer_blocks.0.attn.add_k_proj.weight" in values:
        double = depth("joint_transformer_blocks")
        total = double + depth("single_transformer_blocks")
        return comfy.utils.auraflow_to_diffusers({"n_double_layers": double, "n_layers": total})
    if "adaln_single.emb.timestep_embedder.linear_1.bias" in values and "pos_embed.proj.bias" in values:
        return comfy.utils.pixart_to_diffusers({"depth": depth("transformer_blocks")})
    if "noise_refiner.0.attention.norm_k.weight" in values and "cap_embedder.1.weight" in values:
        width = values["cap_embedder.1.weight"].shape[0]
        return comfy.utils.z_image_to_diffusers({"n_layers": depth("layers"), "dim": width})
    if "x_embedder.weight" in values and "context_embedder.weight" in values:
        config = {"depth": depth("transformer_blocks"), "depth_single_blocks": depth("single_transformer_blocks")}
        return comfy.utils.flux_to_diffusers(config | {"hidden_size": values["x_embedder.weight"].shape[0]}) | FLUX2
    if "transformer_blocks.0.attn.add_q_proj.weight" in values and "pos_embed.proj.weight" in values:
        heads = values["pos_embed.proj.weight"].shape[0] // 64
        return comfy.utils.mmdit_to_diffusers({"depth": heads, "num_blocks": depth("transformer_blocks")})
    return {}


def to_comfy(values: dict[str, Value]) -> dict[str, Value]:
    """Renames and fuses. Names that are not diffusers' pass through."""
    name_map = _name_map(values)
    pieces: dict[str, dict[int, Value]] = defaultdict(dict)
    for name, value in values.items():
        target = name_map.get(name, name)
        new_name, place, *change = (target, None) if isinstance(target, str) else target
        if change:  # always a reordering of rows
            value = take_rows(value, change[0](torch.arange(value.shape[0])))
        pieces[new_name][place[1] if place else 0] = value
    return {name: concatenate([parts[start] for start in sorted(parts)]) for name, parts in pieces.items()}
