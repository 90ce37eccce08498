"""Nunchaku's files: which stored layers make up each of ComfyUI's.

Nunchaku Lite's have the same tensors in the same tiles, but each stands for one of diffusers' own layers:
q, k and v are not fused, no input is shifted, and a modulation layer's rows are in plain order.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.packed_weight import PackedWeight, join
from .containers.safetensors_file import parse_json
from .errors import BadFile
from .nunchaku_layers import Layer, read_layer
from .state import State

_OLD_NAMES = {"smooth": "smooth_factor", "lora_down": "proj_down", "lora_up": "proj_up"}
# In `quantization_config`: each layer is stored in place, under ComfyUI's name. Only Dyno writes that.
COMFY_NAMES = {"dyno_names": "comfyui"}
# Also there, since Nunchaku refuses a tensor that it does not know: ComfyUI's markers by name, each as its text.
MARKERS = "dyno_markers"
_UNUSED = ("smooth_orig", "smooth_factor_orig")
_AFTER_GELU = re.compile(r"transformer_blocks\.\d+\.(mlp_fc2|mlp_context_fc2|(ff|ff_context|\w+_mlp)\.net\.2)$")
_FUSED = ("qkv_proj", "qkv_proj_context", "to_qkv", "to_added_qkv", "add_qkv_proj")

# Stored name within a block -> ComfyUI's. A tuple shares the rows out in order.
_FLUX_DOUBLE = {
    "qkv_proj attn.to_qkv": "img_attn.qkv",
    "qkv_proj_context attn.to_added_qkv attn.add_qkv_proj": "txt_attn.qkv",
    "out_proj attn.to_out.0": "img_attn.proj",
    "out_proj_context attn.to_add_out": "txt_attn.proj",
    "mlp_fc1 ff.linear_in ff.net.0.proj": "img_mlp.0",
    "mlp_fc2 ff.linear_out ff.net.2": "img_mlp.2",
    "mlp_context_fc1 ff_context.linear_in ff_context.net.0.proj": "txt_mlp.0",
    "mlp_context_fc2 ff_context.linear_out ff_context.net.2": "txt_mlp.2",
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
}
_FLUX_NAMES = {stored: ours for names, ours in _FLUX_DOUBLE.items() for stored in names.split()}
_QWEN_NAMES = {
    "attn.to_qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "attn.add_qkv_proj": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
}
_Z_IMAGE_NAMES = {
    "attention.to_qkv": ("attention.qkv",),
    "attention.to_out.0": ("attention.out",),
    "feed_forward.net.0.proj": ("feed_forward.w3", "feed_forward.w1"),
    "feed_forward.net.2": ("feed_forward.w2",),
}
# A single block's two wide layers are stored in halves: (ComfyUI's name, the axis to join, which half).
_FLUX_SINGLE = {
    "qkv_proj": ("linear1", 0, 0),
    "mlp_fc1": ("linear1", 0, 1),
    "out_proj": ("linear2", 1, 0),
    "mlp_fc2": ("linear2", 1, 1),
    "norm.linear": ("modulation.lin", 0, 0),
}


def is_nunchaku(tensors: dict[str, Tensor]) -> bool:
    return any(name.endswith(".qweight") and f"{name[:-8]}.wscales" in tensors for name in tensors)


def _destinations(layer: str, flux: bool) -> list[tuple[str, int, int]]:
    match = re.fullmatch(r"(\w+)\.(\d+)\.(.+)", layer)
    if match is None:
        return [(layer, 0, 0)]
    blocks, index, inner = match.groups()
    if flux and blocks == "single_transformer_blocks" and inner.removeprefix("attn.") in _FLUX_SINGLE:
        name, axis, half = _FLUX_SINGLE[inner.removeprefix("attn.")]
        return [(f"single_blocks.{index}.{name}", axis, half)]
    if flux and blocks == "transformer_blocks" and inner in _FLUX_NAMES:
        return [(f"double_blocks.{index}.{_FLUX_NAMES[inner]}", 0, 0)]
    names = {} if flux else _QWEN_NAMES | _Z_IMAGE_NAMES
    return [(f"{blocks}.{index}.{name}", 0, 0) for name in names.get(inner, (inner,))]


def _joined(name: str, halves: list[Layer], axis: int) -> Layer:
    if len(halves) == 1:
        return halves[0]
    weights: list[PackedWeight] = [weight for weight, _ in halves]
    if len({weight.shape[1 - axis] for weight in weights}) > 1:
        raise BadFile(f"is damaged: the parts of {name} do not fit together")
    if all(bias is None for _, bias in halves):
        return join(weights, axis), None
    biases = [torch.zeros(weight.shape[0]) if bias is None else bias for weight, bias in halves]
    return join(weights, axis), torch.cat(biases) if axis == 0 else torch.stack(biases).sum(dim=0)


def _lite_destination(layer: str) -> list[tuple[str, int, int]]:
    """Lite may store a single block's wide layers in parts too."""
    whole, _, part = layer.rpartition(".linears.")
    return [(whole, int("qkv" not in whole), int(part))] if whole and part.isdecimal() else [(layer, 0, 0)]


def _lite_modulations(config: dict[str, Any]) -> set[str]:
    """The layers that a Lite file stores interleaved after all, which only its manifest can say."""
    match config:
        case {"runtime_manifest": {"version": 1, "nunchaku_format_version": 1, "targets": list(targets)}}:
            known = [target for target in targets if isinstance(target, dict)]
            return {str(t.get("checkpoint_prefix")) for t in known if t.get("nunchaku_op") == "adanorm_awq_w4a16"}
        case {"runtime_manifest": _}:
            raise BadFile("has a Nunchaku Lite manifest of a version that Dyno does not know", "Update Dyno.")
        case {"activation": {"enabled": _}}:  # Lite's quantiser, which leaves the manifest out if it did not tile
            raise BadFile(
                "can be read in two ways: it has no Nunchaku Lite manifest, so its weights may or may not be tiled",
                "Export it again in Nunchaku's layout.",
            )
    return set()


def _dense_parts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Under diffusers' names. Nunchaku rebuilds Z-Image's feed-forward layers even where it leaves them dense."""
    if match := re.fullmatch(r"(.+\.)(feed_forward\.net\.(?:0\.proj|2))\.weight", name):
        names = [f"{match[1]}{inner}.weight" for inner in _Z_IMAGE_NAMES[match[2]]]
        return dict(zip(names, torch.atleast_1d(tensor).tensor_split(len(names)), strict=True))
    return {re.sub(r"(blocks\.\d+)\.(norm_(added_)?[qk]\.)", r"\1.attn.\2", name): tensor}


def _markers(config: dict[str, Any]) -> dict[str, Tensor]:
    texts = config.get(MARKERS, {})
    if not isinstance(texts, dict) or not all(isinstance(text, str) for text in texts.values()):
        raise BadFile(f"is damaged: {MARKERS} in its quantisation header is not a list of texts")
    return {name: torch.tensor(list(text.encode(errors="replace")), dtype=torch.uint8) for name, text in texts.items()}


def read(
    tensors: dict[str, Tensor], metadata: dict[str, Any], device: torch.device, after_layer: Callable[[], None]
) -> State:
    """Nunchaku's quantised layers come out under ComfyUI's names, all else under diffusers'."""
    flux = "context_embedder.weight" in tensors
    config = parse_json(metadata.get("quantization_config", "{}"), "its quantisation header")
    state, in_place = State({**_markers(config)}), COMFY_NAMES.items() <= config.items()
    stored: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        if f"{layer}.qweight" not in tensors:
            state.values |= {name: tensor} if in_place else _dense_parts(name, tensor)
        elif part not in _UNUSED:
            stored[layer][_OLD_NAMES.get(part, part)] = tensor
    lite = in_place or not any(layer.endswith(_FUSED) for layer in stored)
    interleaved = _lite_modulations(config) if lite else stored.keys()

    found: dict[tuple[str, int], dict[int, Layer]] = defaultdict(dict)
    for layer, parts in stored.items():
        shifted = not lite and bool(_AFTER_GELU.search(layer))
        weight, bias = read_layer(layer, parts, layer in interleaved, shifted, device)
        destinations = _lite_destination(layer) if lite else _destinations(layer, flux)
        height = weight.shape[0] // len(destinations)
        for i, (name, axis, half) in enumerate(destinations):
            rows = slice(i * height, (i + 1) * height)
            found[name, axis][half] = weight.take_rows(rows), None if bias is None else bias[rows]
        after_layer()

    for (name, axis), halves in found.items():
        state.values[f"{name}.weight"], bias = _joined(name, [halves[i] for i in sorted(halves)], axis)
        if bias is not None:
            state.values[f"{name}.bias"] = bias
    return state
