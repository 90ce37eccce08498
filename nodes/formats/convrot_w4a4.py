"""ConvRot W4A4: rotated, signed 4-bit weights with a scale for each row."""

from __future__ import annotations

import torch

from ..kernels.packed_weight import PackedWeight, Segment
from .marked_layer import MarkedLayer, Written


def read(layer: MarkedLayer) -> PackedWeight:
    codes = layer.codes(torch.int8)
    rows, cols = codes.shape[0], codes.shape[1] * 2
    segment = Segment("int4", codes, cols, row_scale=layer.vector("weight_scale", rows))
    # ComfyUI rounds such a layer's input to four bits unless the marker says int8. A saved copy has to say the same.
    eight_bit = (layer.marker or {}).get("linear_dtype") == "int8"
    return layer.weight("convrot_w4a8" if eight_bit else "convrot_w4a4", segment, layer.rotation(cols))


def write(weight: PackedWeight) -> Written:
    (segment,) = weight.segments
    assert segment.row_scale is not None
    marker = {"format": "convrot_w4a4", "convrot_groupsize": weight.rotation}
    if weight.format == "convrot_w4a8":
        marker["linear_dtype"] = "int8"
    return Written(marker, {"weight": segment.codes.view(torch.int8), "weight_scale": segment.row_scale})
