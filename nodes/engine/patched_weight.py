"""A packed layer's entry in `state_dict()`, while LoRAs are bound to it.

A loaded stock model has its LoRAs in its weights, and the host builds other networks from those: a Control-LoRA from
the UNet's, SD 3.5's ControlNets from the embedders'. This tensor shares the packed weight's memory, and unpacks to the
weight with its LoRAs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor, register_layout_class
from torch import Tensor

from ..host.custom_ops import NAMESPACE
from ..host.quantised_tensors import codes_of, has_layout
from .layer import PackedLinear
from .lora import Adapter
from .storage import PackedLayout

_LAYOUT = f"{NAMESPACE}_patched"


class _PatchedLayout(PackedLayout):
    @dataclass(frozen=True)
    class Params(PackedLayout.Params):
        adapter: Adapter

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Any) -> Tensor:
        weight = super().dequantize(qdata, replace(params, orig_dtype=torch.float32))
        return params.adapter.merged_into(weight).to(params.orig_dtype)


register_layout_class(_LAYOUT, _PatchedLayout)


def is_one(tensor: object) -> bool:
    return has_layout(tensor, _LAYOUT)


def show_patches(layer: PackedLinear, tensors: dict[str, Any], prefix: str, _: Any) -> None:
    """A hook for the end of the layer's `state_dict()`."""
    if layer.adapter and layer.adapter.patches:
        params = _PatchedLayout.Params(**vars(layer.weight.params), adapter=layer.adapter)
        tensors[f"{prefix}weight"] = QuantizedTensor(codes_of(layer.weight), _LAYOUT, params)
