"""Ways round the host's casting of weights, which is slow even when it has nothing to do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from .torch_modules import modules_in, own_parameters


def uncast_weights(module: Any, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias, if the host's casting would not change them."""
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if weight is None or weight.device != device or module.weight_function or "_v" in module.__dict__:
        return None
    ready = bias is None or (bias.device == device and bias.dtype == dtype and not module.bias_function)
    return (weight, bias) if ready else None


def uncast_dense_weights(module: Any, x: Tensor) -> tuple[Tensor, Tensor | None] | None:
    found = None if torch.compiler.is_compiling() else uncast_weights(module, x.device, x.dtype)
    return found if found and found[0].dtype == x.dtype else None


def _has_plain_weights(module: torch.nn.Module) -> bool:
    weights = (weight for part in modules_in(module) for weight in own_parameters(part).values() if weight is not None)
    return all(type(weight) is torch.nn.Parameter and weight.itemsize > 1 for weight in weights)


@contextmanager
def casting_alike(network: torch.nn.Module) -> Iterator[None]:
    """The host flags the layers that it offloads, and compiled code is specialised on that flag. With it set on
    all, one graph serves wherever a layer lies. A cast that has nothing to do changes nothing."""
    unflagged = [module for module in modules_in(network) if getattr(module, "comfy_cast_weights", None) is False]
    plain = [module for module in unflagged if _has_plain_weights(module)]
    for module in plain:
        vars(module)["comfy_cast_weights"] = True
    try:
        yield
    finally:
        for module in plain:
            if "prev_comfy_cast_weights" not in vars(module):  # unless it has been offloaded meanwhile
                vars(module)["comfy_cast_weights"] = False


def cast_vectors(network: torch.nn.Module, dtype: torch.dtype) -> None:
    """Under dynamic VRAM the host leaves a norm's weight in the file's type, and casts it in every call."""
    for module in network.modules():
        for name, vector in list(module.named_parameters(recurse=False)):
            if vector.ndim == 1 and vector.dtype != dtype == getattr(module, f"{name}_comfy_model_dtype", None):
                setattr(module, name, torch.nn.Parameter(vector.to(dtype), False))


class RMSNorm(comfy.ops.manual_cast.RMSNorm):
    def forward(self, input: Tensor) -> Tensor:
        if found := uncast_dense_weights(self, input):
            return torch.rms_norm(input, self.normalized_shape, found[0], self.eps)
        return super().forward(input)
