"""The formats that ComfyUI itself reads and writes: which one each layer of a file is in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..kernels.packed_weight import PackedWeight
from . import convrot_w4a4, fp8, int8, markers, mxfp8, nvfp4
from .errors import ANOTHER_FILE, BadFile
from .marked_layer import MarkedLayer, Written, as_vector
from .markers import Markers
from .state import State

# By a marker's name for the format.
READERS: dict[str, Callable[[MarkedLayer], PackedWeight]] = {
    "float8_e4m3fn": fp8.read,
    "float8_e4m3fn_rowwise": fp8.read,
    "float8_e5m2": fp8.read,
    "int8_tensorwise": int8.read,
    "int8_rowwise": int8.read,
    "nvfp4": nvfp4.read,
    "mxfp8": mxfp8.read,
    "convrot_w4a4": convrot_w4a4.read,
}
# By a packed weight's.
_WRITERS: dict[str, Callable[[PackedWeight], Written | None]] = {
    "fp8": fp8.write,
    "int8": int8.write,
    "nvfp4": nvfp4.write,
    "mxfp8": mxfp8.write,
    "convrot_w4a4": convrot_w4a4.write,
    "convrot_w4a8": convrot_w4a4.write,
}
_BY_DTYPE = fp8.MARKED_AS | {torch.int8: "int8_tensorwise"}


def formats_of(tensors: dict[str, Tensor], found: Markers) -> dict[str, str]:
    """The format of each quantised layer: its marker's, or else the one that its tensors allow."""
    formats = {}
    for name, weight in tensors.items():
        layer = name.removesuffix(".weight")
        if layer == name or (weight.dtype.itemsize > 1 and weight.is_floating_point()):
            continue
        if stated := found.get(layer, {}).get("format"):
            formats[layer] = str(stated)
        elif f"{layer}.weight_scale_2" in tensors:
            formats[layer] = "nvfp4"
        elif weight.dtype in _BY_DTYPE and (f"{layer}.weight_scale" in tensors or weight.is_floating_point()):
            formats[layer] = _BY_DTYPE[weight.dtype]
        elif weight.ndim == 2 and weight.dtype != torch.int64:
            raise BadFile(f"holds {name} as {weight.dtype} in a scheme that Dyno does not know", ANOTHER_FILE)
    return formats


def read(
    tensors: dict[str, Tensor],
    formats: dict[str, str],
    found: Markers,
    metadata: dict[str, Any],
    after_layer: Callable[[], None],
) -> State:
    for name, format in formats.items():
        if tensors[f"{name}.weight"].ndim != 2 and format in ("nvfp4", "mxfp8", "convrot_w4a4"):
            raise BadFile(f"is damaged: {name} is marked {format}, and is not a matrix")
    layers = [
        MarkedLayer(tensors, name, format, found.get(name))
        for name, format in formats.items()
        if tensors[f"{name}.weight"].ndim == 2
    ]
    readers = READERS | {"nvfp4": partial(nvfp4.read, layout=nvfp4.choose_layout(layers, metadata))}
    state = State({})
    for marked in layers:
        state.values[f"{marked.name}.weight"] = readers[marked.format](marked)
        after_layer()
    for name, tensor in tensors.items():
        layer, _, kind = name.rpartition(".")
        if kind in ("weight_scale", "input_scale") and f"{layer}.weight" in tensors:
            continue
        if kind == "weight" and f"{layer}.weight_scale" in tensors:  # a convolution, or a layer left wide
            scale = as_vector(f"{layer}.weight_scale", tensors[f"{layer}.weight_scale"], len(torch.atleast_1d(tensor)))
            tensor = tensor if (scale == 1).all() else tensor.float() * scale.view(-1, *[1] * (tensor.ndim - 1))
        state.values[name] = tensor.to(torch.bfloat16) if tensor.dtype in fp8.MARKED_AS else tensor
    return state


def unpadded(weight: PackedWeight, shape: tuple[int, ...]) -> PackedWeight | None:
    """The weight cut to `shape`, if it is larger only because its encoder filled up its blocks."""
    group = {"nvfp4": nvfp4.GROUP, "mxfp8": mxfp8.GROUP}.get(weight.format, 1)
    if weight.shape == shape or weight.shape != tuple(n + -n % group for n in shape) or len(weight.segments) > 1:
        return None
    segment = weight.segments[0].take_rows(slice(shape[0]))
    col_scale = None if segment.col_scale is None else segment.col_scale[: shape[1]]
    return replace(weight, segments=(replace(segment, cols=shape[1], col_scale=col_scale),))


def _written(weight: PackedWeight) -> Written | None:
    is_scaled = weight.segments[0].col_scale is not None and weight.format != "nvfp4"
    if weight.format not in _WRITERS or len(weight.segments) > 1 or is_scaled:
        return None
    return _WRITERS[weight.format](weight)


def can_write(weight: PackedWeight) -> bool:
    return _written(weight) is not None


def write(weight: PackedWeight) -> dict[str, Tensor] | None:
    """The layer's tensors, by the last part of their names, if ComfyUI has a format that holds it as it is."""
    col_scale = weight.segments[0].col_scale
    if (written := _written(weight)) is None:
        return None
    marker, tensors = written
    if col_scale is not None:
        tensors["pre_quant_scale"] = col_scale
    if weight.input_scale is not None:
        tensors["input_scale"] = torch.tensor(weight.input_scale)
    if weight.activations != "intended":
        marker["full_precision_matrix_mult"] = True
    return {part: t.to("cpu", copy=True) for part, t in tensors.items()} | {"comfy_quant": markers.encode(marker)}
