"""Quantise a dense matrix, with the host's own encoders, into the tensors of a ComfyUI file."""

from __future__ import annotations

from typing import Any

from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from ..kernels import quantise
from ..kernels.packed_weight import PackedWeight
from . import native

FORMATS = ("int8", "fp8", "nvfp4")
ROTATION = 256


def encode(matrix: Tensor, format: str) -> PackedWeight:
    """The result is on the CPU."""
    marker: dict[str, Any]
    if format == "int8":
        # Rotating spreads outliers over their neighbours, which is what lets eight bits hold the activations.
        marker = {"format": "int8_tensorwise", "convrot": matrix.shape[1] % ROTATION == 0}
        layout, options = "TensorWiseINT8Layout", {"per_channel": True, "convrot": marker["convrot"]}
    elif format == "fp8":
        marker, layout, options = {"format": "float8_e4m3fn"}, "TensorCoreFP8E4M3Layout", {"scale": "recalculate"}
    else:
        matrix = quantise.for_nvfp4(matrix)
        marker, layout, options = {"format": "nvfp4"}, "TensorCoreNVFP4Layout", {}
    # The encoders divide by the largest weight.
    matrix = matrix if matrix.any() else matrix + 1e-20
    tensors = QuantizedTensor.from_float(matrix.contiguous(), layout, **options).state_dict("layer.weight")
    return native.read_layer({name: t.cpu() for name, t in tensors.items()}, "layer", marker["format"], marker)
