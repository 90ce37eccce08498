"""FP8, int8 and NVFP4 layers as ComfyUI and ModelOpt write them: `weight` beside `weight_scale`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..kernels.dequantise import BYTE_TYPES
from ..kernels.packed_weight import Activations, PackedWeight, Segment
from ..kernels.quantise import FP8
from . import nvfp4
from .errors import BadFile
from .markers import Markers
from .state import State

CODECS = {
    "float8_e4m3fn": "e4m3",
    "float8_e4m3fn_rowwise": "e4m3",
    "float8_e5m2": "e5m2",
    "int8_tensorwise": "int8",
    "int8_rowwise": "int8",
    "nvfp4": "nvfp4",
}
_BY_DTYPE = {FP8: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2", torch.int8: "int8_tensorwise"}
_ANOTHER_FILE = "Use another file of this model, or quantise the dense one with Dyno Quantize."


def formats_of(tensors: dict[str, Tensor], markers: Markers) -> dict[str, str]:
    """The format of each quantised layer: its marker's, or else the one that its tensors allow."""
    formats = {}
    for name, weight in tensors.items():
        layer = name.removesuffix(".weight")
        if layer == name or (weight.dtype.itemsize > 1 and weight.is_floating_point()):
            continue
        if stated := markers.get(layer, {}).get("format"):
            formats[layer] = str(stated)
        elif f"{layer}.weight_scale_2" in tensors:
            formats[layer] = "nvfp4"
        elif weight.dtype in _BY_DTYPE and (f"{layer}.weight_scale" in tensors or weight.is_floating_point()):
            formats[layer] = _BY_DTYPE[weight.dtype]
        elif weight.ndim == 2 and weight.dtype != torch.int64:
            raise BadFile(f"holds {name} as {weight.dtype} in a scheme that Dyno does not know", _ANOTHER_FILE)
    return formats


def _vector(name: str, tensor: Tensor, length: int) -> Tensor:
    if tensor.shape not in ((length,), (length, 1)) and tensor.numel() != 1:
        raise BadFile(f"has {name} in the shape {list(tensor.shape)}, a scheme that Dyno does not know", _ANOTHER_FILE)
    if not tensor.is_floating_point() or not tensor.float().isfinite().all():
        raise BadFile(f"is damaged: {name} holds something other than finite numbers")
    return tensor.float().reshape(-1).expand(length).contiguous()


def _rotation(layer: str, marker: dict[str, Any] | None, scale: Tensor, cols: int) -> int:
    if marker is None and scale.numel() > 1:
        raise BadFile(
            f"can be read in two ways: {layer} is int8 by row with no marker, so it may or may not be rotated",
            "Use the file as its quantiser wrote it, with its comfy_quant markers.",
        )
    if not marker or not marker.get("convrot"):
        return 0
    group = marker.get("convrot_groupsize", 256)
    if group not in (4, 16, 64, 256, 1024, 4096) or cols % group:
        raise BadFile(f"is damaged: {layer} has {cols} columns, rotated in groups of {str(group)[:40]}")
    return int(group)


def read_layer(
    tensors: dict[str, Tensor], layer: str, format: str, marker: dict[str, Any] | None, layout: nvfp4.Layout = "comfy"
) -> PackedWeight:
    """Takes the layer's weight and scales out of `tensors`."""

    def take(suffix: str) -> Tensor:
        if f"{layer}.{suffix}" not in tensors:
            raise BadFile(f"lacks {layer}.{suffix}, which {format} needs", _ANOTHER_FILE)
        return tensors.pop(f"{layer}.{suffix}")

    def optional(suffix: str, length: int) -> Tensor | None:
        return _vector(f"{layer}.{suffix}", take(suffix), length) if f"{layer}.{suffix}" in tensors else None

    weight, codec, rotation = take("weight"), CODECS[format], 0
    if codec in ("e4m3", "e5m2") and weight.is_floating_point():
        codec = CODECS[_BY_DTYPE[weight.dtype]]
    if weight.dtype not in (torch.uint8, BYTE_TYPES.get(codec, torch.int8)) or not weight.numel():
        raise BadFile(
            f"can be read in two ways: {layer} is marked {format} but stored as {weight.dtype}", _ANOTHER_FILE
        )
    codes = weight.view(torch.uint8)
    if codec == "nvfp4":
        segment = nvfp4.segment(layer, codes, take("weight_scale"), layout)
        scale = take("weight_scale_2")
    else:
        segment = Segment(codec, codes, codes.shape[1])
        unscaled = codec != "int8" and marker is None and f"{layer}.weight_scale" not in tensors
        scale = torch.ones(()) if unscaled else take("weight_scale")
        rotation = _rotation(layer, marker, scale, segment.cols) if codec == "int8" else 0
    col_scale = optional("pre_quant_scale", segment.cols)
    if rotation and col_scale is not None:
        raise BadFile(
            f"can be read in two ways: {layer} may scale its input before or after rotating it", _ANOTHER_FILE
        )
    input_scale = optional("input_scale", 1)

    activations: Activations = "intended"
    if marker and marker.get("full_precision_matrix_mult"):
        activations = "never"
    elif codec != "nvfp4" and unscaled:  # a plain cast to FP8, made to save memory
        activations = "allowed"
    return PackedWeight(
        "fp8" if codec in ("e4m3", "e5m2") else codec,
        (replace(segment, row_scale=_vector(f"{layer}'s scale", scale, segment.rows), col_scale=col_scale),),
        activations,
        rotation,
        input_scale=None if input_scale is None else float(input_scale),
    )


def read(
    tensors: dict[str, Tensor],
    formats: dict[str, str],
    markers: Markers,
    metadata: dict[str, Any],
    after_layer: Callable[[], None],
) -> State:
    layout: nvfp4.Layout = "comfy"
    if four_bit := [
        name for name, format in formats.items() if format == "nvfp4" and f"{name}.weight_scale" in tensors
    ]:
        layout = nvfp4.choose_layout(
            ((tensors[f"{name}.weight"].view(torch.uint8), tensors[f"{name}.weight_scale"]) for name in four_bit),
            marked=any(name in markers for name in four_bit),
            header_says_modelopt=str(metadata.get("quantization", "")).lower() == "nvfp4",
        )
    state = State({})
    for layer, format in formats.items():
        if tensors[f"{layer}.weight"].ndim == 2:
            state.values[f"{layer}.weight"] = read_layer(tensors, layer, format, markers.get(layer), layout)
            after_layer()
    for name, tensor in tensors.items():
        layer, _, kind = name.rpartition(".")
        if kind in ("weight_scale", "input_scale") and f"{layer}.weight" in tensors:
            continue
        if kind == "weight" and f"{layer}.weight_scale" in tensors:  # a convolution, or a layer left wide
            scale = _vector(f"{layer}.weight_scale", tensors[f"{layer}.weight_scale"], len(tensor))
            tensor = tensor if (scale == 1).all() else tensor.float() * scale.view(-1, *[1] * (tensor.ndim - 1))
        state.values[name] = tensor.to(torch.bfloat16) if tensor.dtype in (FP8, torch.float8_e5m2) else tensor
    return state
