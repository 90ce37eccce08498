"""int8, with a scale for the layer or for each row, and perhaps rotated (ConvRot)."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.packed_weight import PackedWeight, Segment
from .errors import BadFile
from .marked_layer import MarkedLayer, Marker, Written, by_the_host

ROTATION = 256


def read(layer: MarkedLayer) -> PackedWeight:
    codes, scale = layer.codes(torch.int8), layer.get("weight_scale")
    if layer.marker is None and scale is not None and scale.numel() > 1:
        raise BadFile(
            f"can be read in two ways: {layer.name} is int8 by row with no marker, so it may or may not be rotated",
            "Use the file as its quantiser wrote it, with its comfy_quant markers.",
        )
    rows, cols = codes.shape
    rotation = layer.rotation(cols) if layer.marker and layer.marker.get("convrot") else 0
    return layer.weight("int8", Segment("int8", codes, cols, row_scale=layer.vector("weight_scale", rows)), rotation)


def write(weight: PackedWeight) -> Written:
    (segment,) = weight.segments
    assert segment.row_scale is not None
    marker: Marker = {"format": "int8_tensorwise"}
    if weight.rotation:
        marker |= {"convrot": True, "convrot_groupsize": weight.rotation}
    return Written(marker, {"weight": segment.codes.view(torch.int8), "weight_scale": segment.row_scale[:, None]})


def encode(matrix: Tensor) -> Written:
    # Rotating spreads outliers over their neighbours, which is what lets eight bits hold the activations.
    rotated = matrix.shape[1] % ROTATION == 0
    marker = {"format": "int8_tensorwise", "convrot": rotated}
    return by_the_host(matrix, marker, "TensorWiseINT8Layout", per_channel=True, convrot=rotated)
