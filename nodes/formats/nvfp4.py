"""NVFP4 in its two layouts, which have the same names and, at real sizes, the same shapes.

ComfyUI's has the even column in the high nibble and tiled scales; ModelOpt's has it in the low nibble
and row-major scales.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor

from ..kernels import quantise
from ..kernels.packed_weight import Segment
from .errors import BadFile

Layout = Literal["comfy", "modelopt"]

# A layout's fit is in standard errors, and is about 0 when wrong. One layer of the smallest size gives 25.
_CLEAR_FIT = 8.0
_SAMPLED_LAYERS = 8


def _tiled_shape(rows: int, groups: int) -> tuple[int, int]:
    return rows + -rows % 128, groups + -groups % 4


def untile(scales: Tensor, rows: int, groups: int) -> Tensor:
    height, width = _tiled_shape(rows, groups)
    tiles = scales.reshape(height // 128, width // 4, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(height, width)[:rows, :groups].contiguous()


def tile(scales: Tensor) -> Tensor:
    rows, groups = scales.shape
    height, width = _tiled_shape(rows, groups)
    padded = torch.nn.functional.pad(scales, (0, width - groups, 0, height - rows))
    return padded.view(height // 128, 4, 32, width // 4, 4).permute(0, 3, 2, 1, 4).reshape(height, width)


def _readings(codes: Tensor, scales: Tensor) -> dict[Layout, Tensor]:
    """The row-major scales under each layout that the shapes allow."""
    rows, groups = codes.shape[0], codes.shape[1] // 8
    readings: dict[Layout, Tensor] = {}
    if scales.dtype in (torch.uint8, quantise.FP8) and codes.shape[1] % 8 == 0:
        height, width = _tiled_shape(rows, groups)
        if scales.numel() == height * width:
            readings["comfy"] = untile(scales.view(torch.uint8), rows, groups)
        if scales.shape == (rows, groups):
            readings["modelopt"] = scales.view(torch.uint8)
    return readings


def _fit(codes: Tensor, scales: Tensor) -> float:
    """A block's scale is set by its largest weight, so the larger the scale, the smaller its other codes.
    That correlation vanishes when scales are paired with the wrong blocks."""
    sizes = ((codes & 7) + ((codes >> 4) & 7)).float().view(*scales.shape, 8).sum(dim=-1)
    a, b = (t - t.mean(dim=1, keepdim=True) for t in (sizes, scales.float()))
    return -float((a * b).sum() / (a.norm() * b.norm()).clamp(min=1e-9)) * a.numel() ** 0.5


def choose_layout(layers: Iterable[tuple[Tensor, Tensor]], marked: bool, header_says_modelopt: bool) -> Layout:
    fits: dict[Layout, list[float]] = {"comfy": [], "modelopt": []}
    for _, (codes, scales) in zip(range(_SAMPLED_LAYERS), layers, strict=False):
        readings = _readings(codes, scales)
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


def segment(name: str, codes: Tensor, scales: Tensor, layout: Layout) -> Segment:
    row_major = _readings(codes, scales).get(layout)
    if row_major is None:
        raise BadFile(f"is damaged: the scales of {name}, {list(scales.shape)}, do not fit its weight")
    return Segment("e2m1_high_first" if layout == "comfy" else "e2m1", codes, codes.shape[1] * 2, scales=row_major)


def in_comfy_layout(segment: Segment) -> tuple[Tensor, Tensor]:
    """The segment's codes and block scales as ComfyUI stores and multiplies them."""
    assert segment.scales is not None
    codes = segment.codes if segment.codec == "e2m1_high_first" else (segment.codes << 4) | (segment.codes >> 4)
    return codes, tile(segment.scales).view(quantise.FP8)
