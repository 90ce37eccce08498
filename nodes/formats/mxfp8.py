"""MXFP8: E4M3 weights, with a power of two for each 32 of them. Its scales are tiled, as NVFP4's are."""

from __future__ import annotations

import torch
from comfy_kitchen.float_utils import from_blocked, roundup, to_blocked

from ..kernels.packed_weight import PackedWeight, Segment
from ..kernels.quantise import FP8
from .errors import BadFile
from .marked_layer import MarkedLayer, Written

GROUP = 32


def read(layer: MarkedLayer) -> PackedWeight:
    codes, scales = layer.codes(FP8), layer.take("weight_scale")
    rows, cols = codes.shape
    if cols % GROUP or scales.dtype.itemsize != 1 or scales.numel() != roundup(rows, 128) * roundup(cols // GROUP, 4):
        raise BadFile(f"is damaged: the scales of {layer.name}, {list(scales.shape)}, do not fit its weight")
    row_major = from_blocked(scales.view(torch.uint8), rows, cols // GROUP).contiguous()
    return layer.weight("mxfp8", Segment("mxfp8", codes, cols, scales=row_major))


def write(weight: PackedWeight) -> Written:
    (segment,) = weight.segments
    codes = torch.nn.functional.pad(segment.codes, (0, 0, 0, -segment.rows % GROUP))
    scales = to_blocked(segment.scales, flatten=False)
    return Written({"format": "mxfp8"}, {"weight": codes.view(FP8), "weight_scale": scales})
