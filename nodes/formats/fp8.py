"""FP8: a byte a weight, with a scale for the layer, for each row, or none."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.dequantise import BYTE_TYPES
from ..kernels.packed_weight import PackedWeight, Segment
from .marked_layer import MarkedLayer, Written, by_the_host, one_scale

MARKED_AS = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2"}


def read(layer: MarkedLayer) -> PackedWeight:
    stored_as = MARKED_AS.get(layer.tensors[f"{layer.name}.weight"].dtype, layer.format)
    codec = "e5m2" if stored_as == "float8_e5m2" else "e4m3"
    codes = layer.codes(BYTE_TYPES[codec])
    plain_cast = layer.marker is None and layer.get("weight_scale") is None  # made only to save memory
    scale = torch.ones(len(codes)) if plain_cast else layer.vector("weight_scale", len(codes))
    weight = layer.weight("fp8", Segment(codec, codes, codes.shape[1], row_scale=scale))
    return replace(weight, activations="allowed") if plain_cast else weight


def write(weight: PackedWeight) -> Written | None:
    (segment,) = weight.segments
    if (scale := one_scale(segment)) is None:
        return None
    codes = segment.codes.view(BYTE_TYPES[segment.codec])
    return Written({"format": MARKED_AS[codes.dtype]}, {"weight": codes, "weight_scale": scale})


def encode(matrix: Tensor) -> Written:
    return by_the_host(matrix, {"format": "float8_e4m3fn"}, "TensorCoreFP8E4M3Layout", scale="recalculate")
