"""Gives the stock save nodes a packed model as a file that the stock loader opens too."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ..formats import native
from ..formats.encoding import FORMATS, encode
from ..kernels import dequantise
from .binding import Engine
from .layer import PackedLinear
from .storage import packed

# Rounding may disturb a patched layer by this share of what its patches changed.
_MAX_ROUNDING = 0.5


def _layer_tensors(layer: PackedLinear, dtype: torch.dtype) -> dict[str, Tensor]:
    adapter = layer.adapter if layer.adapter and layer.adapter.patches else None
    if adapter is None and (tensors := native.write(packed(layer.weight))):
        return tensors
    weight = packed(layer.weight.to(comfy.model_management.get_torch_device()))
    dense = dequantise.dense(weight)
    if adapter:
        base, dense = dense, adapter.merged_into(dense.clone())
        # A LoRA is often smaller than a quantisation step, so take the smallest format that keeps it.
        allowed = _MAX_ROUNDING * float((dense - base).norm()) if dense.shape == base.shape else 0.0
        for format in dict.fromkeys((weight.format, "int8") if weight.format in FORMATS else ()):
            encoded = encode(dense, format)
            if (dequantise.dense(encoded) - dense.cpu()).norm() <= allowed and (tensors := native.write(encoded)):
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
