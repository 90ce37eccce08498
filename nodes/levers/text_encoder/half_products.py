"""The host runs a text encoder in float32, and so casts every weight in every call. Here a linear layer's input is
rounded to the weight's own 16 bits instead. Norms, attention and the residual stream stay in float32."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor
from torch.nn import Module

from ...engine.layer import PackedLinear
from ...host import cards
from ...host.module_hooks import Hook
from ...kernels.quantise import SMALLEST_PEAK
from ...kernels.selfcheck import MAX_KERNEL_ERROR, Trial, Verdict, random_source, self_check

_TOKENS = 256


def linear_layers(modules: Iterable[Module]) -> list[Any]:
    return [m for m in modules if hasattr(m, "in_features") and getattr(m, "weight", None) is not None]


def half_of(layer: Any, device: torch.device) -> torch.dtype | None:
    """The type that holds this layer's weight whole, or that it is unpacked to. None leaves the layer in float32."""
    weight = layer.weight
    is_quantised = isinstance(weight, QuantizedTensor) or hasattr(weight, "tensor_type")
    # Under dynamic VRAM a dense weight has its file's type until it is on the card.
    held = getattr(layer, "weight_comfy_model_dtype", None) or weight.dtype
    half = torch.bfloat16 if is_quantised or held.itemsize == 1 else held
    return half if half in cards.sixteen_bit_products(device) else None


def _rounded(half: torch.dtype, proceed: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return proceed(x.to(half), *args, **kwargs).to(x.dtype)


def _scaled(half: torch.dtype, proceed: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """T5's activations are beyond float16's range, so each token is scaled to a peak of 1 and back."""
    peaks = torch.linalg.vector_norm(x, torch.inf, dim=-1, keepdim=True).clamp_(min=SMALLEST_PEAK)
    return proceed((x / peaks).to(half), *args, **kwargs) * peaks


def hook_for(layer: Any, half: torch.dtype) -> Hook:
    return partial(_scaled if half == torch.float16 and layer.bias is None else _rounded, half)


def check(layer: Any, half: torch.dtype, device: torch.device) -> Verdict:
    """While the layer can be called. The engine has checked a packed layer's products already."""

    def trial() -> Trial:
        x = random_source(device, torch.float32)(1, _TOKENS, layer.in_features)
        ours, theirs = partial(hook_for(layer, half), layer, x), partial(layer, x)
        return Trial([(ours(), theirs())], ours, theirs)

    if isinstance(layer, PackedLinear):
        return Verdict("16-bit products")
    case = type(layer).__qualname__, layer.in_features, layer.out_features, getattr(layer, "quant_format", None), half
    return self_check("16-bit products", trial, MAX_KERNEL_ERROR, device, case)
