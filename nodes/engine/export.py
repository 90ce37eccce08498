"""A packed layer and its LoRAs as tensors that the stock loaders open too."""

from __future__ import annotations

from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ..formats import native
from ..formats.encoding import FORMATS, encode
from ..kernels import dequantise
from .layer import PackedLinear
from .lora import Adapter
from .storage import packed

# Rounding may disturb a patched layer by this share of what its patches changed.
MAX_ROUNDING = 0.5


def layer_tensors(patcher: Any, name: str, layer: PackedLinear) -> dict[str, Tensor]:
    """By the last part of their names. A text encoder's are dense: the host reads markers in only some of those."""
    key = f"{name}.weight"
    adapter = Adapter(key, patcher.patches.get(key, ()), layer.weight.shape)
    if not adapter.patches and not patcher.is_clip and (tensors := native.write(packed(layer.weight))):
        return tensors
    weight = packed(layer.weight.to(comfy.model_management.get_torch_device()))
    dense = dequantise.dense(weight)
    if patcher.is_clip:
        return {"weight": adapter.merged_into(dense).to("cpu", torch.float16)}
    if adapter.patches:
        base, dense = dense, adapter.merged_into(dense.clone())
        # A LoRA is often smaller than a quantisation step, so take the smallest format that keeps it.
        allowed = MAX_ROUNDING * float((dense - base).norm()) if dense.shape == base.shape else 0.0
        for format in dict.fromkeys((weight.format, "int8") if weight.format in FORMATS else ()):
            encoded = encode(dense, format)
            if (dequantise.dense(encoded) - dense.cpu()).norm() <= allowed and (tensors := native.write(encoded)):
                return tensors
    return {"weight": dense.to("cpu", patcher.model.get_dtype_inference())}
