"""Keeps what differs from one quantised layer to the next out of compiled code, as Dyno's own packed layer does.

Traced, the host's quantised layers break the graph inside its casting, and torch then fails on the pieces.
ComfyUI-GGUF's would be compiled again for every LoRA, strength and block.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import comfy.lora
import comfy.ops
import torch
from comfy.quant_ops import QuantizedTensor
from comfy.weight_adapter import WeightAdapterBase
from torch import Tensor
from torch.nn import Module

from ...engine.layer import PackedLinear
from ...host.custom_ops import opaque_operator
from ...host.torch_modules import own_children, own_parameters

# For the length of one compiled call: layers, and lists of patches. Compiled code knows each by its place alone.
_hidden: ContextVar[list[Any]] = ContextVar("hidden")


def _call_layer(x: Tensor, place: int, out_features: int) -> Tensor:
    return _hidden.get()[place](x).to(x.dtype).contiguous()


def _merge_patches(weight: Tensor, place: int, dtype: torch.dtype) -> None:
    if pairs := _hidden.get()[place]:
        patches = [patch for its_patches, _ in pairs for patch in its_patches]
        weight.copy_(comfy.lora.calculate_weight(patches, weight, pairs[-1][1], dtype))


_layer_op = opaque_operator(
    "stock_linear(Tensor x, int place, int out_features) -> Tensor",
    _call_layer,
    lambda x, _, out_features: x.new_empty((*x.shape[:-1], out_features)),
)
_merge_op = opaque_operator(
    "merge_(Tensor(a!) weight, int place, ScalarType dtype) -> ()", _merge_patches, lambda *_: None
)


class _StandIn(Module):
    """Has a linear layer's sizes. A block that computes with its weight fails to compile, and runs as it is."""

    comfy_force_forward = True

    def __init__(self, place: int, out_features: int, in_features: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.place, self.out_features, self.in_features = place, out_features, in_features
        self.weight = torch.empty((out_features, in_features), dtype=dtype, device="meta")

    def forward(self, x: Tensor) -> Tensor:
        return _layer_op(x, self.place, self.out_features)


_stand_in = functools.cache(_StandIn)


class _AllPatches(WeightAdapterBase):
    """One patch that stands for however many a weight has."""

    def __init__(self, place: int) -> None:
        self.place = place

    def calculate_weight(
        self, weight: Tensor, key: str, strength: float, strength_model: float, offset: Any, function: Any,
        intermediate_dtype: torch.dtype = torch.float32, original_weight: Any = None,
    ) -> Tensor:  # fmt: skip
        _merge_op(weight, self.place, intermediate_dtype)
        return weight


def _is_the_hosts_quantised(layer: Module, weight: Any) -> bool:
    quantised = isinstance(weight, QuantizedTensor) or isinstance(layer, comfy.ops.fp8_ops.Linear)
    return quantised and hasattr(layer, "in_features") and not isinstance(layer, PackedLinear)


def _carries_its_patches(weight: Any) -> bool:
    """ComfyUI-GGUF merges these into the unpacked weight in every call. One that resizes it has to be traced."""
    if getattr(getattr(weight, "tensor_type", None), "name", "F32") in ("F32", "F16") or not hasattr(weight, "patches"):
        return False
    return all(comfy.lora.calculate_shape(patches, weight, key) == weight.shape for patches, key in weight.patches)


@contextmanager
def opaque_layers(module: Module) -> Iterator[None]:
    """Around a compiled call. Each layer still runs its own `forward`, and unpacking a GGUF is still compiled."""
    hidden: list[Any] = []
    with ExitStack() as undo:
        undo.callback(_hidden.reset, _hidden.set(hidden))
        for parent in list(module.modules()):
            for name, layer in own_children(parent).items():
                if layer is None or (weight := own_parameters(layer).get("weight")) is None:
                    continue
                if _is_the_hosts_quantised(layer, weight):
                    undo.callback(own_children(parent).__setitem__, name, layer)
                    own_children(parent)[name] = _stand_in(
                        len(hidden), layer.out_features, layer.in_features, weight.dtype
                    )
                    hidden.append(layer)
                elif _carries_its_patches(weight):
                    undo.callback(setattr, weight, "patches", patches := vars(weight)["patches"])
                    vars(weight)["patches"] = [([(1.0, _AllPatches(len(hidden)), 1.0, None, None)], "")]
                    hidden.append(patches)
        yield
