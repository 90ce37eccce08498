"""Quantises a dense matrix to one of the formats that ComfyUI reads."""

from __future__ import annotations

from torch import Tensor

from ..kernels.packed_weight import PackedWeight
from . import fp8, int8, native, nvfp4
from .marked_layer import MarkedLayer

_ENCODERS = {"int8": int8.encode, "fp8": fp8.encode, "nvfp4": nvfp4.encode}
FORMATS = tuple(_ENCODERS)


def encode(matrix: Tensor, format: str) -> PackedWeight:
    """The result is on the CPU."""
    marker, parts = _ENCODERS[format](matrix)
    tensors = {f"layer.{part}": tensor.cpu() for part, tensor in parts.items()}
    return native.READERS[marker["format"]](MarkedLayer(tensors, "layer", marker["format"], marker))
