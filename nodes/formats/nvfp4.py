"""NVFP4 in its two layouts, which have the same names and, at real sizes, the same shapes.

ComfyUI's has the even column in the high nibble and tiled scales; ModelOpt's has it in the low nibble
and row-major scales.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

import torch
from comfy_kitchen.float_utils import from_blocked, roundup, swap_nibbles, to_blocked
from torch import Tensor

from ..kernels import quantise, rounding
from ..kernels.dequantise import E2M1_VALUES
from ..kernels.packed_weight import PackedWeight, Segment
from ..kernels.rounding import Grid, Moments
from ..kernels.w4a4 import nearest_e2m1
from .errors import BadFile
from .marked_layer import MarkedLayer, Written, by_the_host, one_scale

Layout = Literal["comfy", "modelopt"]

# A layout's fit is in standard errors, and is about 0 when wrong. One layer of the smallest size gives 25.
_CLEAR_FIT = 8.0
_SAMPLED_LAYERS = 8
GROUP = 16
_PEAK_CODES = (4.0, 4.5, 5.0, 5.5, 6.0, 6.5, 7.0)  # that a group's largest weight is tried at


def _readings(codes: Tensor, scales: Tensor) -> dict[Layout, Tensor]:
    """The row-major scales under each layout that the shapes allow."""
    rows, groups = codes.shape[0], codes.shape[1] // 8
    readings: dict[Layout, Tensor] = {}
    if scales.dtype in (torch.uint8, quantise.FP8) and codes.shape[1] % 8 == 0:
        if scales.numel() == roundup(rows, 128) * roundup(groups, 4):
            readings["comfy"] = from_blocked(scales.view(torch.uint8), rows, groups).contiguous()
        if scales.shape == (rows, groups):
            readings["modelopt"] = scales.view(torch.uint8)
    return readings


def _fit(codes: Tensor, scales: Tensor) -> float:
    """A block's scale is set by its largest weight, so the larger the scale, the smaller its other codes.
    That correlation vanishes when scales are paired with the wrong blocks."""
    sizes = ((codes & 7) + ((codes >> 4) & 7)).float().view(*scales.shape, 8).sum(dim=-1)
    a, b = (t - t.mean(dim=1, keepdim=True) for t in (sizes, scales.float()))
    return -float((a * b).sum() / (a.norm() * b.norm()).clamp(min=1e-9)) * a.numel() ** 0.5


def choose_layout(layers: list[MarkedLayer], metadata: dict[str, Any]) -> Layout:
    """One for the whole file."""
    layers = [layer for layer in layers if layer.format == "nvfp4" and layer.get("weight_scale") is not None]
    if not layers:
        return "comfy"
    marked = any(layer.marker is not None for layer in layers)
    header_says_modelopt = str(metadata.get("quantization", "")).lower() == "nvfp4"
    fits: dict[Layout, list[float]] = {"comfy": [], "modelopt": []}
    for layer in layers[:_SAMPLED_LAYERS]:
        codes = layer.tensors[f"{layer.name}.weight"].view(torch.uint8)
        readings = _readings(codes, layer.tensors[f"{layer.name}.weight_scale"])
        if len(readings) == 1:
            fits[next(iter(readings))].append(float("inf"))
            continue
        for layout, row_major in readings.items():
            fits[layout].append(_fit(codes[:256], row_major[:256]))
    comfy, modelopt = (sum(fit) / max(1, len(fit)) ** 0.5 for fit in fits.values())
    seen: Layout | None = None
    if max(comfy, modelopt) > max(_CLEAR_FIT, 2 * min(comfy, modelopt)):
        seen = "comfy" if comfy > modelopt else "modelopt"
    claimed: Layout | None = "comfy" if marked else "modelopt" if header_says_modelopt else None
    remedy = "Use the file as its quantiser wrote it, or quantise the dense model with Dyno Quantize."
    if marked and seen == "modelopt":
        raise BadFile(
            "can be read in two ways: its markers say ComfyUI's NVFP4, but its scales lie like ModelOpt's", remedy
        )
    if chosen := seen or claimed:
        return chosen
    raise BadFile("can be read in two ways: nothing in it tells ComfyUI's NVFP4 layout from ModelOpt's", remedy)


def read(layer: MarkedLayer, layout: Layout = "comfy") -> PackedWeight:
    codes, scales = layer.codes(torch.int8), layer.take("weight_scale")
    row_major = _readings(codes, scales).get(layout)
    if row_major is None:
        raise BadFile(f"is damaged: the scales of {layer.name}, {list(scales.shape)}, do not fit its weight")
    codec, row_scale = "e2m1_high_first" if layout == "comfy" else "e2m1", layer.vector("weight_scale_2", len(codes))
    segment = Segment(codec, codes, codes.shape[1] * 2, scales=row_major, row_scale=row_scale)
    return layer.weight("nvfp4", replace(segment, rows_share_scale=one_scale(segment) is not None))


def in_comfy_layout(segment: Segment) -> tuple[Tensor, Tensor]:
    """The segment's codes and block scales as ComfyUI stores and multiplies them."""
    codes = segment.codes if segment.codec == "e2m1_high_first" else swap_nibbles(segment.codes)
    return codes, to_blocked(segment.scales, flatten=False).view(quantise.FP8)


def write(weight: PackedWeight) -> Written | None:
    (segment,) = weight.segments
    if (scale := one_scale(segment)) is None:
        return None
    codes, scales = in_comfy_layout(segment)
    codes = torch.nn.functional.pad(codes, (0, 0, 0, -segment.rows % GROUP))
    return Written({"format": "nvfp4"}, {"weight": codes, "weight_scale": scales, "weight_scale_2": scale})


def encode(matrix: Tensor) -> Written:
    return by_the_host(quantise.for_nvfp4(matrix), {"format": "nvfp4"}, "TensorCoreNVFP4Layout")


def encode_calibrated(matrix: Tensor, moments: Moments) -> PackedWeight:
    """The same layout. Each group takes the best of several scales, and columns make up for each other's errors."""
    groups, whole = matrix.unflatten(1, (-1, GROUP)), quantise.nvfp4_scale(matrix)
    peaks = groups.abs().amax(dim=2) / whole
    choices = [quantise.narrow(peaks / code, quantise.FP8).float() for code in _PEAK_CODES]
    grids = [Grid(scales * whole, None, nearest_e2m1) for scales in choices]
    scales = rounding.picked(choices, rounding.best_of(groups, rounding.importance_of(moments, matrix, GROUP), grids))
    values = rounding.rounded(matrix, Grid(scales * whole, None, nearest_e2m1), moments)
    codes = torch.bucketize(values.abs(), matrix.new_tensor(E2M1_VALUES[:8]), out_int32=True) + 8 * (values < 0)
    segment = Segment(
        "e2m1_high_first", swap_nibbles(rounding.nibbles(codes)), matrix.shape[1], rows_share_scale=True,
        scales=scales.to(quantise.FP8).view(torch.uint8), row_scale=whole.expand(len(matrix)).contiguous(),
    )  # fmt: skip
    return PackedWeight("nvfp4", (segment,))
