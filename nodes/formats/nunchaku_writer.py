"""SVDQuant layers, and the dense tensors around them, as Nunchaku stores them. `nunchaku` reads them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import comfy.utils
import torch
from torch import Tensor

from ..kernels.packed_weight import PackedWeight, Segment
from . import diffusers_names, nunchaku_layers, nunchaku_layout
from .nunchaku import COMFY_NAMES, MARKERS
from .nunchaku_layout import Layout, Piece, Shapes

_FLUX_PARTS = {
    "smooth_factor": "smooth",
    "smooth_factor_orig": "smooth_orig",
    "proj_down": "lora_down",
    "proj_up": "lora_up",
}
_CLASSES = {
    "flux": "FluxTransformer2d",
    "flux2": "Flux2Transformer2D",
    "qwen_image": "QwenImageTransformer2D",
    "z_image": "ZImageTransformer2D",
}
# diffusers' name for each setting, where it differs from ComfyUI's.
_FLUX_SETTINGS = {
    "depth": "num_layers", "depth_single_blocks": "num_single_layers", "num_heads": "num_attention_heads",
    "context_in_dim": "joint_attention_dim", "axes_dim": "axes_dims_rope", "guidance_embed": "guidance_embeds",
}  # fmt: skip
_SETTINGS = {
    "flux": _FLUX_SETTINGS | {"vec_in_dim": "pooled_projection_dim"},
    "flux2": _FLUX_SETTINGS | {"mlp_ratio": "mlp_ratio", "theta": "rope_theta", "in_channels": "in_channels"},
    "qwen_image": {name: name for name in ("num_layers", "num_attention_heads", "joint_attention_dim", "in_channels")},
    "z_image": {
        name: name for name in ("dim", "n_layers", "n_heads", "n_kv_heads", "cap_feat_dim", "axes_dims", "axes_lens")
    },
}


def _part(weight: PackedWeight, piece: Piece) -> PackedWeight | None:
    """The one segment that is this piece, as a weight of its own."""
    rows, cols = (range(size)[span] for size, span in zip(weight.shape, piece[1:], strict=True))
    for segment, factors in zip(weight.segments, weight.factors, strict=True):
        if (segment.top, segment.rows, segment.left, segment.cols) == (rows.start, len(rows), cols.start, len(cols)):
            down, up = (factors[0][:, piece.cols], factors[1][piece.rows]) if factors else (None, None)
            return replace(weight, segments=(replace(segment, top=0, left=0),), down=down, up=up)
    return None


def _alike(first: Tensor | None, other: Tensor | None) -> bool:
    return first is other or (first is not None and other is not None and torch.equal(first, other))


def _parts(pieces: list[Piece], weights: dict[str, PackedWeight]) -> list[PackedWeight] | None:
    """None unless they can be one stored layer, which has one smoothing and one first factor."""
    parts = [part for piece in pieces if piece.weight in weights and (part := _part(weights[piece.weight], piece))]
    shared = [(part.down, part.segments[0].col_scale) for part in parts]
    return parts if len(parts) == len(pieces) and all(all(map(_alike, shared[0], own)) for own in shared) else None


def layout_of(config: Any, shapes: Shapes, weights: dict[str, PackedWeight]) -> Layout:
    """Nunchaku's own, if these weights were made for it."""
    with_refiners = any("_refiner." in name for name in weights)
    for layout in (nunchaku_layout.nunchakus_layout(config, shapes, with_refiners), nunchaku_layout.in_place(weights)):
        if (
            layout
            and layout.weights.keys() == weights.keys()
            and all(_parts(p, weights) for p in layout.layers.values())
        ):
            return layout
    raise ValueError(
        "This SVDQuant model's layers are not grouped as Nunchaku's are. Keep the file that it came from, or put "
        "Dyno Quantize before this node."
    )


def _stacked(parts: list[PackedWeight]) -> tuple[Segment, Tensor | None]:
    """Their one segment, and its second factor."""

    def joined(tensors: list[Any]) -> Any:
        return None if tensors[0] is None else torch.cat(tensors)

    segments = [part.segments[0] for part in parts]
    by_row = {
        f: joined([getattr(s, f) for s in segments]) for f in ("codes", "scales", "zeros", "row_scale", "shifted_sums")
    }
    return replace(segments[0], **by_row), joined([part.up for part in parts])


def _layer(layout: Layout, stored: str, parts: list[PackedWeight], bias: Tensor | None) -> dict[str, Tensor]:
    (segment, up), down = _stacked(parts), parts[0].down
    assert segment.scales is not None
    dtype = segment.scales.dtype if down is None else down.dtype
    dtype = dtype if dtype.itemsize == 2 and layout.family is None else nunchaku_layout.DTYPE
    if segment.codec == "uint4":
        tensors = nunchaku_layers.awq_in_tiles(segment, bias, interleaved=layout.is_awq(stored))
        return {part: t.to(dtype) if t.is_floating_point() else t for part, t in tensors.items()}
    if segment.shifted_sums is not None and layout.follows_gelu(stored):
        bias = -segment.shifted_sums if bias is None else bias - segment.shifted_sums
    smooth = torch.ones(segment.cols) if segment.col_scale is None else segment.col_scale.reciprocal()
    factors = (
        (torch.zeros(16, segment.cols), torch.zeros(segment.rows, 16)) if down is None or up is None else (down, up)
    )
    tensors = nunchaku_layers.in_tiles(segment, smooth.to(dtype), factors[0].to(dtype), factors[1].to(dtype), bias)
    return tensors | {"smooth_factor_orig": tensors["smooth_factor"]}


def _dense_names(
    family: str | None, settings: dict[str, Any]
) -> dict[str, tuple[str, Callable[[Tensor], Tensor] | None]]:
    """For each of ComfyUI's names diffusers' own, and a change of the rows that is its own inverse."""
    name_map = comfy.utils.z_image_to_diffusers(settings) if family == "z_image" else {}
    if family in ("flux", "flux2"):
        name_map = comfy.utils.flux_to_diffusers(settings) | (diffusers_names.FLUX2 if family == "flux2" else {})
    entries = ((theirs, *((ours, None) if isinstance(ours, str) else ours), None) for theirs, ours in name_map.items())
    found: dict[Any, Any] = {ours: (theirs, change) for theirs, ours, place, change, *_ in entries if place is None}
    if family == "flux":  # its first engine has no attention module
        return {ours: (theirs.replace(".attn.norm_", ".norm_"), change) for ours, (theirs, change) in found.items()}
    return found


def tensors(
    layout: Layout, config: Any, shapes: Shapes, weights: dict[str, PackedWeight], dense: Callable[[str], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    biases = {name: name.removesuffix("weight") + "bias" for name in weights}
    for stored, pieces in layout.layers.items():
        bias = None
        if biases[pieces[0].weight] in shapes:  # two halves that are summed have half of it each
            bias = torch.cat(
                [dense(biases[p.weight])[p.rows].float() / (1 if p.cols.start is None else 2) for p in pieces]
            )
        for part, tensor in _layer(layout, stored, _parts(pieces, weights) or [], bias).items():
            yield f"{stored}.{_FLUX_PARTS.get(part, part) if layout.family == 'flux' else part}", tensor
    names = _dense_names(layout.family, config.unet_config)
    for name in (name for name in shapes if name not in weights and name not in biases.values()):
        theirs, change = names.get(name, (name, None))
        if layout.family == "z_image" and (
            match := re.fullmatch(r"(.+\.)(attention\.qkv|feed_forward\.w\d)\.weight", name)
        ):
            yield from _dense_refiner(match[1], match[2], dense)
        else:
            yield theirs, change(dense(name)) if change else dense(name)


def _dense_refiner(block: str, layer: str, dense: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Nunchaku gives even those of Z-Image's blocks that it leaves dense the form that diffusers' other blocks have."""
    weight = dense(f"{block}{layer}.weight")
    if layer == "attention.qkv":
        yield from zip((f"{block}attention.to_{x}.weight" for x in "qkv"), weight.chunk(3), strict=True)
    elif layer == "feed_forward.w2":
        yield f"{block}feed_forward.net.2.weight", weight
    elif layer == "feed_forward.w3":
        yield f"{block}feed_forward.net.0.proj.weight", torch.cat([weight, dense(f"{block}feed_forward.w1.weight")])


def metadata(
    layout: Layout, config: Any, weights: dict[str, PackedWeight], markers: dict[str, Tensor]
) -> dict[str, str]:
    """`markers` are the tensors that hold a setting of ComfyUI's, and no weight."""
    fp4 = any(segment.codec == "e2m1" for weight in weights.values() for segment in weight.segments)
    numbers = {"dtype": "fp4_e2m1_all" if fp4 else "int4", "group_size": 16 if fp4 else 64}
    rank = max((weight.down.shape[-2] for weight in weights.values() if weight.down is not None), default=16)
    method: dict[str, Any] = {"method": "svdquant", "weight": numbers, "activation": numbers, "rank": rank}
    if markers:
        method[MARKERS] = {name: bytes(tensor.tolist()).decode() for name, tensor in markers.items()}
    if (family := layout.family) is None:
        return {"quantization_config": json.dumps(method | COMFY_NAMES)}
    ours = {key: value for key, value in config.unet_config.items() if key != "dtype"}
    theirs = {name: ours[key] for key, name in _SETTINGS[family].items() if key in ours}
    if family == "flux":
        theirs |= {key: ours[key] * ours["patch_size"] ** 2 for key in ("in_channels", "out_channels")}
    if family == "z_image":
        method["skip_refiners"] = not any("_refiner." in name for name in weights)
    # ComfyUI-nunchaku knows FLUX.1 Fill as a Flux with more channels, and brings a network of its own.
    comfy_config = {
        "model_class": type(config).__name__.removesuffix("Inpaint"),
        "model_config": ours | {"disable_unet_model_creation": True},
    }
    return {
        "model_class": f"Nunchaku{_CLASSES[family]}Model",
        "config": json.dumps(theirs),
        "comfy_config": json.dumps(comfy_config, default=str),
        "quantization_config": json.dumps(method),
    }
