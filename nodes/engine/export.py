"""Gives the stock save nodes a packed model as a file that the stock loader opens too."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ..formats import markers, nvfp4
from ..formats.encoding import FORMATS, encode
from ..kernels import dequantise
from ..kernels.packed_weight import PackedWeight
from .binding import Engine
from .layer import PackedLinear
from .storage import packed

_MARKED_AS = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "int8": "int8_tensorwise"}
# Rounding may disturb a patched layer by this share of what its patches changed.
_MAX_ROUNDING = 0.5


def _native_tensors(weight: PackedWeight) -> dict[str, Tensor] | None:
    """The weight as it is, if ComfyUI has a format that holds it."""
    segment = weight.segments[0]
    if weight.format not in FORMATS or len(weight.segments) > 1 or segment.row_scale is None:
        return None
    uniform = bool((segment.row_scale == segment.row_scale[0]).all())
    if (not uniform and weight.format != "int8") or (segment.col_scale is not None and weight.format != "nvfp4"):
        return None
    marker: dict[str, Any] = {"format": _MARKED_AS.get(segment.codec, "nvfp4")}
    if weight.format == "nvfp4":
        codes, scales = nvfp4.in_comfy_layout(segment)
        tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": segment.row_scale[0]}
    else:
        scale = segment.row_scale[:, None] if weight.format == "int8" else segment.row_scale[0]
        tensors = {"weight": segment.codes.view(dequantise.BYTE_TYPES[segment.codec]), "weight_scale": scale}
    if segment.col_scale is not None:
        tensors["pre_quant_scale"] = segment.col_scale
    if weight.input_scale is not None:
        tensors["input_scale"] = torch.tensor(weight.input_scale)
    if weight.rotation:
        marker |= {"convrot": True, "convrot_groupsize": weight.rotation}
    if weight.activations != "intended":
        marker["full_precision_matrix_mult"] = True
    return {name: t.to("cpu", copy=True) for name, t in tensors.items()} | {"comfy_quant": markers.encode(marker)}


def _layer_tensors(layer: PackedLinear, dtype: torch.dtype) -> dict[str, Tensor]:
    adapter = layer.adapter if layer.adapter and layer.adapter.patches else None
    if adapter is None and (tensors := _native_tensors(packed(layer.weight))):
        return tensors
    weight = packed(layer.weight.to(comfy.model_management.get_torch_device()))
    dense = dequantise.dense(weight)
    if adapter:
        base, dense = dense, adapter.merged_into(dense.clone())
        # A LoRA is often smaller than a quantisation step, so take the smallest format that keeps it.
        allowed = _MAX_ROUNDING * float((dense - base).norm()) if dense.shape == base.shape else 0.0
        for format in dict.fromkeys((weight.format, "int8") if weight.format in FORMATS else ()):
            encoded = encode(dense, format)
            if (dequantise.dense(encoded) - dense.cpu()).norm() <= allowed and (tensors := _native_tensors(encoded)):
                return tensors
    return {"weight": dense.to("cpu", dtype)}


def _for_saving(model: Any, layers: Any, original: Callable[..., Any], tensors: dict[str, Any]) -> dict[str, Any]:
    dtype = model().get_dtype_inference()
    for name, layer in layers.items():
        name = name.removeprefix("diffusion_model.")
        del tensors[f"{name}.weight_extras"]
        tensors |= {f"{name}.{part}": tensor for part, tensor in _layer_tensors(layer, dtype).items()}
    return original(tensors)


def install(model: Any, engine: Engine) -> None:
    """Every save node passes the network's tensors through this method of its configuration."""
    config = model.model_config
    original = functools.partial(type(config).process_unet_state_dict_for_saving, weakref.proxy(config))
    layers = weakref.WeakValueDictionary(engine.layers)  # a cycle would keep an unloaded model in memory
    config.process_unet_state_dict_for_saving = functools.partial(_for_saving, weakref.ref(model), layers, original)
